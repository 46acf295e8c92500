"""What is saved, resumed and refused. An echo stands in for the model, except in slow tests."""

import contextlib
import dataclasses
import json
import signal
import types

import pytest

from pegasus_jax import UserError
from pegasus_jax.config import parsing
from pegasus_jax.data.config import DataConfig
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import RunError
from pegasus_jax.evaluation import paper, plots, results
from pegasus_jax.evaluation.evaluator import evaluate
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import stable_uniform
from pegasus_jax.store import journal, lease
from tests.evaluation.scoring import score_file
from tests.jobs import run_job
from tests.texts import OBSTACLES, everything_in, pairs, put_in_the_way, read_rows, write_rows

CHECKPOINT = open_checkpoint(paths.as_path(__file__).parents[1] / "checkpoints/format_1/run")
ROWS = pairs(10)


class Echo:
    """Works in chunks, as a Writer does, and gives the start of each document."""

    def __init__(self, before_chunk=lambda seen: None, dtype="float32", **decoding):
        self.dtype, self.log_likelihood_ids = dtype, None
        self.decoding, self.seen, self.before_chunk = DecodingConfig(**decoding), 0, before_chunk

    rows, input_length = 3, 1 << 16  # So long that a group is one batch: ten rows are 3, 3 and 4.

    def go_on_from(self, earlier):
        self.rules = {}

    def stream_ids(self, chunks, after_batch):
        for chunk in chunks:
            self.before_chunk(self.seen)
            self.seen += len(chunk)
            for ids, *_ in chunk:
                yield types.SimpleNamespace(summary=CHECKPOINT.about.vocabulary.decode(ids[:12]))


def interrupt_at(count):
    def before_chunk(seen):
        if seen == count:
            raise KeyboardInterrupt

    return before_chunk


def contents(folder):
    return {file.name: file.is_dir() or file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: {})  # They are slow, and tested with the report.
    monkeypatch.setitem(lease.SETTLE_SECONDS, False, 0)

    def start(model=None, rows=ROWS, checkpoint=CHECKPOINT, data=(), out="out", **options):
        files = (write_rows(tmp_path / "test.jsonl", rows),)
        given = DataConfig(**{"files": files, **dict(data)})
        return evaluate(checkpoint, lambda: model or Echo(), given, out=tmp_path / out, **options)

    return start


RELEASED_DIGEST = "e151f449e745e1a3cf1dc3914bc5c11e27f6ef5ea8f966b5157f4540e0af38ae"
RELEASED = {"format": 1, "model": RELEASED_DIGEST}


@pytest.mark.parametrize("stored", [RELEASED, {}], ids=["earlier format", "this format"])
def test_a_released_evaluation_is_known_for_the_same_one(run, tmp_path, stored):
    """A new setting, of the model or of decoding, must not count while it is at its default."""
    run()
    setup = results.read_setup(paths.as_path(tmp_path / "out"))
    assert (setup.model[:12], setup.data[:12]) == ("bfb9a89c4d58", "a7c5e1c01bb9")
    file = tmp_path / "out" / "evaluation.json"
    released = stored | {"decoding": {"beam_size": 1}}
    file.write_text(json.dumps(json.loads(file.read_text()) | released))
    run(Echo(interrupt_at(0)))
    with pytest.raises(UserError, match="made with force_end False, not True"):
        run(Echo(force_end=True))


def test_rows_are_saved_before_more_are_decoded(run, tmp_path):
    folder, saved = paths.as_path(tmp_path / "out"), []
    scores = run(Echo(lambda seen: saved.append(len(results.read_predictions(folder)))))
    assert saved == [0, 3, 6]
    rows = read_rows(tmp_path / "out" / "predictions.jsonl")
    assert [(row["index"], row["document"], row["reference"]) for row in rows] == [
        (index, row["document"], row["summary"]) for index, row in enumerate(ROWS)
    ]
    assert all(row["prediction"] and row["document"].startswith(row["prediction"]) for row in rows)
    assert json.loads((tmp_path / "out" / "scores.json").read_text()) == scores
    assert score_file(tmp_path / "out").scores == scores


@pytest.mark.parametrize(
    ("damage", "left"),
    [
        (lambda saved: saved, 4),
        (lambda saved: saved[:-1], 4),
        (lambda saved: saved[:-20], 7),
        (lambda saved: saved + b'{"index": 6, "prediction": "\xe4\xbb', 4),
        (lambda saved: saved + bytes(50), 4),
        (lambda saved: saved + b'{"ind', 4),
        (lambda saved: saved.replace(b"\n", b"\r\n"), 4),
    ],
)
def test_an_interrupted_evaluation_ends_with_the_same_files(run, tmp_path, damage, left):
    run(out="whole")
    with pytest.raises(KeyboardInterrupt):
        run(Echo(interrupt_at(6)))
    file = tmp_path / "out" / "predictions.jsonl"
    file.write_bytes(damage(file.read_bytes()))
    with contextlib.suppress(KeyboardInterrupt):
        run(second := Echo(interrupt_at(3)))
    run(third := Echo())
    assert second.seen + third.seen == left
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("limit", [6, None], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda saved: saved.replace(b"}\n", b', "rating": 5}\n'),
        lambda saved: saved[:-2] + b', "rating": 5}',
        lambda saved: saved.replace(b'"index": 2', b'"index": 1'),
        lambda saved: saved.replace(b'"reference": "The', b'"reference": "A', 1),
        lambda saved: saved.partition(b"\n")[2],
        lambda saved: saved.replace(b"}\n", b"\n", 1),
        lambda saved: saved + b"my note",
        lambda saved: saved.decode().encode("utf-16"),
    ],
)
def test_edited_predictions_are_replaced_only_with_overwrite(run, tmp_path, edit, limit):
    with contextlib.suppress(KeyboardInterrupt):
        run(Echo(interrupt_at(6)), limit=limit)
    file = tmp_path / "out" / "predictions.jsonl"
    file.write_bytes(edit(saved := file.read_bytes()))
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match=r"was edited.*--overwrite"):
        run(limit=limit)
    assert contents(tmp_path / "out") == before
    run(model := Echo(), limit=limit, overwrite=True)
    assert model.seen == (limit or 10)
    assert file.read_bytes().startswith(saved)


def test_score_reads_edited_predictions_and_does_not_send_them_to_evaluate(run, tmp_path, caplog):
    scores, file = run(), tmp_path / "out" / "predictions.jsonl"
    write_rows(file, [row | {"rating": 5} for row in read_rows(file)])
    assert score_file(tmp_path / "out").scores["rouge1"] == scores["rouge1"]
    assert "was edited" in caplog.text
    assert "`evaluate`" not in caplog.text


def trained_with(**data):
    values = parsing.load().with_bound({f"Data.{name}": x for name, x in data.items()}).values()
    about = dataclasses.replace(CHECKPOINT.about, run={"config": values} if data else {})
    return dataclasses.replace(CHECKPOINT, about=about)


@pytest.mark.parametrize("task", [None, "xsum"])
def test_validation_is_what_the_run_held_out_with_or_without_a_slice(run, tmp_path, task):
    rows = pairs(40)
    own = trained_with(files=(str(tmp_path / "test.jsonl"),), validation_share=0.3, task=task)
    documents = [row["document"] for row in rows]
    held_out = [text for text in documents if stable_uniform("held out", text) < 0.3]
    assert held_out[:3] != documents[:3]
    for split, expected in (("validation", held_out), ("validation[:3]", held_out[:3])):
        run(rows=rows, checkpoint=own, split=split, overwrite=True)
        saved = read_rows(tmp_path / "out" / "predictions.jsonl")
        assert [row["document"] for row in saved] == expected


@pytest.mark.parametrize("split", ["validation", "validation[:100]"])
def test_validation_of_other_files_is_refused_unless_it_is_given(run, tmp_path, split):
    moved, imported = trained_with(files=("/old/train.jsonl",)), trained_with()
    for checkpoint, remedy in ((moved, "/old/train.jsonl"), (imported, "leave out --split")):
        with pytest.raises(UserError, match=remedy):
            run(checkpoint=checkpoint, split=split)
    given = {"validation_files": (write_rows(tmp_path / "given.jsonl", pairs(3, seed=1)),)}
    own = trained_with(files=(str(tmp_path / "test.jsonl"),), validation_files=("/old/v.jsonl",))
    for checkpoint in (moved, imported, own):
        assert run(checkpoint=checkpoint, split=split, data=given)["examples"] == 3


def test_a_run_on_other_sources_does_not_lend_its_validation_files(run, tmp_path):
    files = {"validation": write_rows(tmp_path / "given.jsonl", pairs(3, seed=1))}
    other = trained_with(sources={"a": "/old/a.jsonl"}, validation_files=("/old/v.jsonl",))
    assert run(checkpoint=other, data={"files": (), "sources": {"b": files}})["examples"] == 3


def test_cloud_storage_is_written_seldom_but_at_an_interruption(run, tmp_path, monkeypatch):
    rows = pairs(15)
    run(rows=rows, out="whole")
    as_remote = {**vars(paths), "is_remote": lambda path: True, "append_bytes": None}
    monkeypatch.setattr(journal, "paths", types.SimpleNamespace(**as_remote))
    monkeypatch.setattr(journal, "time", types.SimpleNamespace(monotonic=lambda: 0))
    folder, saved = paths.as_path(tmp_path / "out"), []

    def watch(seen):
        saved.append(len(results.read_predictions(folder)))
        interrupt_at(12)(seen)

    with pytest.raises(KeyboardInterrupt):
        run(Echo(watch), rows=rows)
    assert (saved, len(results.read_predictions(folder))) == ([0, 3, 6, 6, 6], 12)
    run(last := Echo(), rows=rows)
    assert (last.seen, contents(tmp_path / "out")) == (3, contents(tmp_path / "whole"))


def test_an_unfinished_evaluation_is_scored_with_a_warning(run, tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        run(Echo(interrupt_at(6)))
    with (tmp_path / "out" / "predictions.jsonl").open("a") as file:
        file.write('{"index": 6, "predic')
    assert score_file(tmp_path / "out").scores["examples"] == 6
    assert "unfinished" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"checkpoint": dataclasses.replace(CHECKPOINT, checksums={"a": 1})}, "other weights"),
        ({"rows": [*ROWS[:9], ROWS[0]]}, "other data"),
        ({"limit": 5}, "other data"),
        ({"data": {"input_length": 8}}, "input_length 512, not 8"),
        ({"model": Echo(dtype="bfloat16")}, "dtype 'float32', not 'bfloat16'"),
        ({"model": Echo(beam_size=2)}, "beam_size 1, not 2"),
    ],
)
def test_another_evaluations_folder_is_refused_and_kept(run, tmp_path, change, cause):
    run()
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match=f"{cause}.*--overwrite"):
        run(**change)
    assert contents(tmp_path / "out") == before
    run(**change, overwrite=True)
    run(**change, out="fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh") != before


def test_files_of_unknown_origin_and_newer_formats_are_refused(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "predictions.jsonl").write_text("mine")
    with pytest.raises(UserError, match=r"predictions\.jsonl is in the way"):
        run(overwrite=True)
    (tmp_path / "out" / "evaluation.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="Upgrade"):
        run()
    assert (tmp_path / "out" / "predictions.jsonl").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "kind", "is_beside_ours"),
    [
        *((name, "file", False) for name in ("evaluation.json", "scores.json", "report.html")),
        *(("scores.json", kind, True) for kind in OBSTACLES),
        ("report.html", "file", True),
        ("predictions.jsonl", "link", True),
        ("evaluation.json", "folder", True),
        ("", "file", False),
    ],
)
def test_overwrite_replaces_only_ours_and_says_so_before_any_work(
    run, tmp_path, name, kind, is_beside_ours
):
    if is_beside_ours:
        run()
    obstacle = put_in_the_way(tmp_path / "out" / name, kind)
    before, absent = everything_in(tmp_path), DataConfig(files=(str(tmp_path / "absent.jsonl"),))
    with pytest.raises(UserError, match=f"{obstacle} is in the way.*choose another --out"):
        evaluate(CHECKPOINT, Echo, absent, out=tmp_path / "out", overwrite=True)
    assert everything_in(tmp_path) == before


def test_unrelated_files_stay_and_one_that_comes_during_the_work_is_spared(run, tmp_path):
    notes, report = put_in_the_way(tmp_path / "out" / "notes.txt", "file"), "out/report.html"
    run()
    run(Echo(beam_size=2), overwrite=True)
    assert "Mine." in notes.read_text()
    with pytest.raises(UserError, match=f"{report} is in the way"):
        run(Echo(lambda _: (tmp_path / report).write_text("mine")), overwrite=True)
    assert (tmp_path / report).read_text() == "mine"


@pytest.mark.parametrize("beam_size", [1, 2])
def test_a_second_job_in_the_folder_is_refused(run, tmp_path, monkeypatch, beam_size):
    def other_job(seen):
        with pytest.raises(UserError, match=r"Another job is running .* another --out"):
            run(Echo(beam_size=beam_size), overwrite=True)

    monkeypatch.setattr(lease, "DYING_SECONDS", 0)
    run(Echo(other_job))
    run(out="alone")
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")
    assert "lease.json" not in contents(tmp_path / "out")


def test_a_job_does_not_write_over_one_that_took_the_folder_while_it_decoded(run, tmp_path):
    def other_job(seen):
        (tmp_path / "out" / "lease.json").unlink()
        run(Echo(beam_size=2))

    with pytest.raises(RunError, match="another job has taken it over"):
        run(Echo(other_job))
    assert results.read_setup(paths.as_path(tmp_path / "out")).decoding["beam_size"] == 2


def test_overwrite_keeps_the_earlier_evaluation_until_it_has_a_prediction(run, tmp_path):
    run()
    before = contents(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        run(Echo(interrupt_at(0), beam_size=2), overwrite=True)
    assert contents(tmp_path / "out") == before | {".weights": True}


def test_cut_references_rescore_the_same_predictions(run, tmp_path):
    rows = [{"document": row["document"], "summary": row["document"]} for row in ROWS]
    short = {"target_length": 13}  # The echo's 12 ids, and the end.
    raw = run(rows=rows, data=short)
    cut = run(model := Echo(), rows=rows, data=short, references="cut")
    assert (raw["method"]["references"], cut["method"]["references"]) == ("raw", "cut")
    assert raw["rouge1"] < 60
    assert (cut["rouge1"], model.seen) == (100, 0)
    assert score_file(tmp_path / "out" / "predictions.jsonl").scores == cut


def test_skipped_records_are_counted_and_keep_their_index(run, tmp_path):
    rows = [ROWS[0], {"document": "No summary."}, *ROWS[1:]]
    with pytest.raises(UserError, match="--skip-bad-rows"):
        run(rows=rows)
    scores = run(rows=rows, data={"skip_bad_rows": True}, limit=3)
    assert (scores["examples"], scores["method"]["skipped"]) == (3, 1)
    assert [row["index"] for row in read_rows(tmp_path / "out" / "predictions.jsonl")] == [0, 2, 3]


def test_one_example_has_scores_and_no_interval(run):
    scores = run(rows=ROWS[:1])
    assert (scores["examples"], set(scores["intervals"].values())) == (1, {None})
    assert scores["rouge1"] > 0


def test_the_papers_rows_come_with_its_tasks_only(run, tmp_path):
    run(data={"task": "cnn_dailymail"}, limit=4)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<td>43.90</td><td>21.20</td><td>–</td><td>40.76</td>" in page
    assert "is ROUGE-Lsum." in page
    assert all(caveat in page for caveat in ("first 4 examples", "from files", "are raw"))
    run(out="own")
    assert "In the paper" not in (tmp_path / "own" / "report.html").read_text()


def test_only_the_papers_own_settings_have_no_caveat(run, tmp_path):
    run()
    ours = results.read_setup(paths.as_path(tmp_path / "out"))

    def caveats(task, decoding=(), **changes):
        recipe = parsing.load([f"tasks/{task}.gin"]).data
        search = ours.decoding | {"beam_size": 8, "max_length": recipe.target_length}
        facts = {
            "task": task,
            "files": [],
            "references": "cut",
            "decoding": search | dict(decoding),
        }
        facts |= {"input_length": recipe.input_length, "target_length": recipe.target_length}
        return paper.caveats(dataclasses.replace(ours, **facts | changes), "en")

    recipes = list((paths.as_path(__file__).parents[2] / "gin" / "tasks").glob("*.gin"))
    assert [caveats(file.stem) for file in recipes] == [[]] * 12
    for change, words in (
        ({"decoding": {"length_penalty": "transformers"}}, "Transformers' length penalty"),
        ({"decoding": {"no_repeat_ngram_size": 3}}, "repeated n-grams"),
        ({"decoding": {"max_length": 32}}, "at most 32 tokens; the task's target length is 64"),
        ({"input_length": 1024}, "1,024 tokens; the task's is 512"),
        ({"target_length": 128}, "cut to 128 tokens"),
    ):
        (caveat,) = caveats("xsum", **change)
        assert words in caveat


def test_a_tasks_own_metrics_and_their_failure(run, tmp_path, caplog):
    (tmp_path / "mine.py").write_text("""
import numpy, pegasus_jax, seqio

def mine(targets, predictions):
    return {"rouge1": numpy.float32(2), "share": 1 / (len(targets) - 2), "odd": object(),
            "scalar": seqio.metrics.Scalar(float("nan")), "text": seqio.metrics.Text(targets[0])}

pegasus_jax.register_summarization_task("own_metrics", "absent.jsonl", metric_fns=[mine])
""")
    own = {"task": "own_metrics", "modules": (str(tmp_path / "mine.py"),)}
    scores = run(data=own)
    expected = {"rouge1": 2, "share": 1 / 8, "scalar": None, "text": ROWS[0]["summary"]}
    assert scores["task_metrics"] == expected
    assert "odd is left out" in caplog.text
    with pytest.raises(UserError, match="ZeroDivisionError"):
        run(data=own, limit=2, out="failed")
    assert len(read_rows(tmp_path / "failed" / "predictions.jsonl")) == 2


KILL = """
import os, signal
from pegasus_jax.runtime import paths
append = paths.append_bytes

def tear_and_die(path, content, mode):
    append(path, content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

paths.append_bytes = tear_and_die
"""


@pytest.mark.slow
def test_a_killed_evaluation_goes_on_with_other_hosts_and_batches(micro, command, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", pairs(41, seed=5))
    arguments = ["evaluate", "--checkpoint", micro.finetuned, "--data", data, "--json"]
    whole = command(*arguments, "--out", tmp_path / "whole").json
    (tmp_path / "kill.py").write_text(KILL)
    arguments += ["--out", tmp_path / "out"]
    (killed,) = run_job([*arguments, "--batch-size", 1, "--module", tmp_path / "kill.py"])
    assert killed.status == -signal.SIGKILL
    kept = len(results.read_predictions(paths.as_path(tmp_path / "out")))
    assert 0 < kept < 41
    first, second = run_job([*arguments, "--batch-size", 6], processes=2)
    assert (first.status, second.status, second.out) == (0, 0, ""), first.err + second.err
    assert f"holds {kept} of the 41" in first.err
    assert first.json == whole
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_fewer_examples_than_hosts(micro, command, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", pairs(1, seed=5))
    arguments = ["evaluate", "--checkpoint", micro.finetuned, "--data", data, "--json"]
    first, second = run_job([*arguments, "--out", tmp_path / "out"], processes=2)
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert first.json == command(*arguments, "--batch-size", 1).json
    assert len(read_rows(tmp_path / "out" / "predictions.jsonl")) == 1
