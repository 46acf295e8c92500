"""Data that is given in memory."""

import datetime
import gc
import os
import stat
import uuid

import datasets
import numpy as np
import pandas as pd
import pytest
import seqio

import pegasus_jax
from pegasus_jax import UserError
from pegasus_jax.data.in_memory import saved
from pegasus_jax.data.readers import Fields, read_file
from pegasus_jax.runtime import paths
from tests.jobs import metrics, outcome
from tests.texts import SCRIPTS, pairs, read_rows, write_rows

ROWS = [{"document": text, "summary": 'A "b",\n\u2028c \\ d'} for text in SCRIPTS]


def read(table):
    path = saved(table, "data")
    rows = read_file(paths.Path(path), Fields("pair"))
    return [getattr(row, "values", None) or row.message for row in rows]


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows, index=[9, 9, 3, 1, 0]).astype("category"),
        lambda rows: pd.DataFrame(rows).convert_dtypes(dtype_backend="pyarrow"),
        lambda rows: pd.DataFrame(rows).set_index("document"),
        lambda rows: pd.DataFrame(rows).assign(at=pd.Timestamp(0), x=np.nan, y=[np.ones(2)] * 5),
        lambda rows: [row | {1: object(), "on": datetime.date.min} for row in rows],
        lambda rows: [{key: text.encode() for key, text in row.items()} for row in rows],
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(4, -1, -1)),
        lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
    ],
)
def test_any_table_gives_its_rows(make):
    assert read(make(ROWS)) == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT, object(), 3, b"\xff"])
def test_what_is_no_text_is_a_bad_row(missing):
    rows = [ROWS[0], {"document": "A dog.", "summary": missing}]
    for table in rows, pd.DataFrame(rows):
        assert "line 2: field 'summary' is" in read(table)[1]


def test_the_copy_is_private_and_goes_with_its_name():
    path = saved(ROWS, "data")
    folder = os.path.dirname(path)
    assert [stat.S_IMODE(os.stat(each).st_mode) for each in (folder, path)] == [0o700, 0o600]
    del path
    assert not os.path.exists(folder)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "has no rows"),
        (pd.DataFrame(), "has no rows"),
        (["The dog follows the bright cat."], "Give texts as rows"),
        (pd.Series(["a"]), "Row 1 of data is a str"),
        ([ROWS[0], None], "Row 2 of data is a NoneType"),
        ({"document": ["a"], "summary": ["b"]}, "pandas.DataFrame"),
        ({"train": ROWS, "holdout": ROWS}, "'holdout', which is not train"),
        ({"train": "train.jsonl"}, "is a str"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "have one name"),
        ([{"a": "b"}], "Its fields are: 'a'"),
    ],
)
def test_what_is_no_table_is_refused(data, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pegasus_jax.finetune(tmp_path / "run", data=data)


@pytest.fixture
def tune(micro, tmp_path):
    def tune(name, **keywords):
        rows, start = micro.folder / "rows.gin", micro.pretrained
        return pegasus_jax.finetune(tmp_path / name, rows, init_from=start, **keywords)

    return tune


@pytest.mark.medium
def test_keywords_with_a_table_give_the_weights_of_flags_with_a_file(
    tune, micro, command, tmp_path
):
    train, held_out = pairs(600), pairs(20, seed=1)  # Three blocks.
    command(
        *("finetune", "--workdir", tmp_path / "flags", *micro.rows, "--steps", 6, "--seed", 3),
        *("--data", write_rows(tmp_path / "a.jsonl", train), "--validation-data", micro.held_out),
        *("--init-from", micro.pretrained, "--learning-rate", 0.02, "--eval-every", 3),
    )
    keywords = {"steps": 6, "seed": 3, "learning_rate": 0.02, "eval_every": 3}
    run = tune("frame", data=pd.DataFrame(train), validation_data=held_out, **keywords)
    splits = {"train": train, "validation": held_out, "test": pairs(9, seed=2)}
    both = datasets.DatasetDict({k: datasets.Dataset.from_list(x) for k, x in splits.items()})
    tune("splits", data=both, **keywords)
    expected = outcome(tmp_path / "flags")
    assert outcome(tmp_path / "frame") == outcome(tmp_path / "splits") == expected
    assert (run.step, run.best_step) == (6, expected["best"][0])
    assert run.metrics == metrics(tmp_path / "flags")
    assert os.fspath(run) == run.best_checkpoint == str(tmp_path / "frame" / "best")


@pytest.mark.medium
def test_a_run_resumes_on_the_same_table_and_refuses_another(tune, tmp_path):
    rows, settings = pairs(40), {"eval_every": 0}
    tune("unbroken", data=rows, steps=4, **settings)
    tune("run", data=rows, steps=2, **settings)
    swapped = [rows[1], rows[0], *rows[2:]]  # Of the same size.
    with pytest.raises(UserError, match=r"data\.jsonl changed"):
        tune("run", data=swapped, steps=4)
    run = tune("run", data=pd.DataFrame(rows), steps=4)
    assert run.metrics == read_rows(tmp_path / "unbroken" / "metrics.jsonl")
    assert run.best_checkpoint == run.workdir


def test_a_task_that_is_registered_again_is_replaced_in_its_mixtures_too():
    sizes = {}

    def size(task):
        sizes[task.name] = task.num_input_examples("train")
        return 1

    def targets(name):
        found = pegasus_jax.preview(task=name, target_field="summary", limit=1)
        return [each["targets"] for each in found]

    pegasus_jax.register_summarization_task(
        "again", [row | {"summary": "cat"} for row in pairs(99)]
    )
    pegasus_jax.register_summarization_task("beside", pairs(99))
    seqio.MixtureRegistry.add("with_again", ["again", "beside"], default_rate=size)
    frame = pd.DataFrame(pairs(80)).assign(summary="dog")
    pegasus_jax.register_summarization_task("again", {"train": frame})
    gc.collect()
    assert targets("again") == targets("with_again") == ["dog"]
    assert sizes == {"again": 80, "beside": 99}


def test_a_task_takes_dev_for_validation_and_replaces_only_its_like():
    task = pegasus_jax.register_summarization_task("dev", {"train": pairs(9), "dev": pairs(4)})
    assert task.num_input_examples("validation") == 4
    seqio.TaskRegistry.add("own", task.source, task.output_features)
    with pytest.raises(UserError, match="name is taken"):
        pegasus_jax.register_summarization_task("own", pairs(9))


def test_a_copy_that_is_gone_is_asked_for_again(command):
    gone = str(saved(ROWS, "data"))
    assert "Give that table again" in command("preview", "--data", gone, status=2).err


@pytest.mark.parametrize("make", [lambda n: uuid.UUID(int=n), datetime.date.fromordinal])
def test_ids_of_any_type_join_the_right_rows(make):
    words = {make(number): word for number, word in enumerate(["cat", "dog", "bird"], 1)}
    written = [{"id": key, "prediction": word} for key, word in words.items()]
    wanted = [{"id": key, "reference": words[key]} for key in reversed(words)]
    found = pegasus_jax.compare(written, written, references=wanted)
    assert found["rouge1"]["scores"]["system_1"] == 100
