import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import sentencepiece

import pegasus_jax
from pegasus_jax.cli import data_commands, demo
from pegasus_jax.text.vocabulary import Vocabulary
from tests.jobs import metrics
from tests.texts import (
    OBSTACLES,
    assert_refused,
    documents,
    everything_in,
    pairs,
    put_in_the_way,
    read_rows,
    write_rows,
)

WORKED = "Cats chase mice. Birds sing loudly. Cats chase dogs daily. Dogs sleep."


def modules_loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stderr.split())


def test_help_loads_no_heavy_library():
    loaded = modules_loaded_by("from pegasus_jax.cli.main import *; build_parser().format_help()")
    assert not loaded & {"jax", "tensorflow", "numpy"}


def test_a_summarizer_loads_no_tensorflow(micro):
    code = (
        f"from pegasus_jax import Summarizer; Summarizer({str(micro.finetuned)!r}).summarize(['a'])"
    )
    assert "tensorflow" not in modules_loaded_by(code)


def test_every_public_name_exists():
    released = {
        *("Preempted", "RunError", "UserError", "SeqioVocabulary", "Summarizer", "score"),
        *("pretrain", "finetune", "output_features"),
        *("register_pretraining_task", "register_summarization_task"),
    }
    assert released <= set(pegasus_jax.__all__)
    assert all(callable(getattr(pegasus_jax, name)) for name in pegasus_jax.__all__)


def test_vocab(command, tmp_path):
    texts = documents(2000)
    data, out = write_rows(tmp_path / "a.jsonl", texts), tmp_path / "new" / "spiece.model"
    arguments = ["vocab", "--data", data, "--size", 55, "--out", out, "--json"]
    result = command(*arguments, "--sample-characters", 20_000)
    assert "on 20,000 characters" in result.err
    assert result.json["ids"] == Vocabulary.load(out).size == 158
    assert result.json["unknown_rate"] == 0
    assert command(*arguments, "--sample-characters", 20_000).json == result.json
    assert "--overwrite" in command(*arguments, "--type", "bpe", status=2).err
    assert Vocabulary.load(out).digest == result.json["sha256"]
    replaced = command(*arguments, "--type", "bpe", "--overwrite").json
    assert Vocabulary.load(out).digest == replaced["sha256"] != result.json["sha256"]


def test_vocab_reports_what_it_changes_or_loses_anywhere_in_the_sample(command, tmp_path):
    texts = documents(1200)
    texts[7] += " The ﬁne ☃."
    data = write_rows(tmp_path / "a.jsonl", texts)
    arguments = ["vocab", "--data", data, "--size", 55, "--out", tmp_path / "spiece.model"]
    report = command(*arguments, "--json").json
    assert report["changed_characters"] == {"ﬁ": {"to": "fi", "count": 1}}
    assert report["lost_characters"] == {"☃": 1}
    assert "changed characters: 'ﬁ' to 'fi' (1)." in command(*arguments).out


@pytest.mark.parametrize("kind", OBSTACLES)
def test_vocab_replaces_only_its_own_and_says_so_before_it_reads(
    command, tmp_path, vocab_file, kind
):
    (out := tmp_path / "spiece.model").write_bytes(vocab_file.read_bytes())
    put_in_the_way(out, kind)
    (tmp_path / "broken.jsonl").write_text("{")
    arguments = ["vocab", "--data", tmp_path / "broken.jsonl", "--out", out, "--overwrite"]
    assert_refused(command, tmp_path, out, *arguments)


def test_vocab_spares_its_corpus_and_a_vocabulary_trained_elsewhere(command, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(documents(50)))
    sentencepiece.SentencePieceTrainer.train(
        f"--input={corpus} --model_prefix={tmp_path}/theirs --vocab_size=40 --minloglevel=2 "
        "--pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1 --user_defined_symbols=<n>"
    )
    assert Vocabulary.load(tmp_path / "theirs.model")
    for out in (corpus, tmp_path / "theirs.model"):
        arguments = ["vocab", "--data", corpus, "--size", 40, "--out", out, "--overwrite"]
        assert_refused(command, tmp_path, out, *arguments)


@pytest.mark.parametrize("name", ["import", "export"])
@pytest.mark.parametrize(
    ("obstacle", "kind", "out"),
    [
        ("out/.notes", "file", "out"),
        ("out", "broken link", "out"),
        ("above", "file", "above/out"),
    ],
)
def test_conversions_name_what_is_in_the_way_before_they_load(
    command, tmp_path, name, obstacle, kind, out
):
    (tmp_path / "no model").mkdir()
    source = ["--checkpoint"] * (name == "export") + [tmp_path / "no model"]
    obstacle = put_in_the_way(tmp_path / obstacle, kind)
    obstacle.with_name(f".mine-{obstacle.name}").unlink()
    assert_refused(command, tmp_path, obstacle, name, *source, "--out", tmp_path / out)


@pytest.fixture
def demo_data(command, tmp_path, monkeypatch):
    """Runs the demo on a few docstrings, as far as its first command."""

    def vocab(options):
        """Interrupts."""
        raise KeyboardInterrupt

    texts = [demo.Docstring(f"Summary {n}.", f"Body {n}.") for n in range(520)]
    monkeypatch.setattr(demo, "read_docstrings", lambda: texts)
    monkeypatch.setattr(data_commands, "vocab", vocab)
    return lambda: command("demo", "--workdir", tmp_path, status=130)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("data/train.jsonl", kind) for kind in OBSTACLES),
        ("data/corpus.jsonl", "file"),
        ("data/test.jsonl", "file"),
        ("spiece.model", "file"),
        ("pretrain", "file"),
        ("finetune/metrics.jsonl", "file"),
        ("test", "file"),
        ("test/scores.json", "file"),
    ],
)
def test_the_demo_leaves_a_users_folder_alone(command, tmp_path, demo_data, name, kind):
    obstacle = put_in_the_way(tmp_path / name, kind)
    assert_refused(command, tmp_path, obstacle, "demo", "--workdir", tmp_path)


def test_the_demo_does_not_take_over_a_users_run(command, tmp_path, demo_data):
    run = shutil.copytree(
        Path(__file__).parents[1] / "checkpoints/format_1/run", tmp_path / "pretrain"
    )
    assert_refused(command, tmp_path, run / "config.gin", "demo", "--workdir", tmp_path)


def test_the_demo_goes_on_in_its_own_folder(command, tmp_path, demo_data, monkeypatch):
    for name in ("data/mine.jsonl", "test/test_mine.py", "pretrain/notes.txt"):
        put_in_the_way(tmp_path / name, "file")
    demo_data()
    whole = everything_in(tmp_path)
    for name in ("validation", "test"):  # As a kill leaves it.
        (tmp_path / "data" / f"{name}.jsonl").unlink()
    demo_data()
    monkeypatch.setattr(demo, "read_docstrings", list)  # Other libraries, other docstrings.
    demo_data()
    assert everything_in(tmp_path) == whole
    obstacle = put_in_the_way(tmp_path / "test" / "report.html", "file")
    assert_refused(command, tmp_path, obstacle, "demo", "--workdir", tmp_path)


def test_tasks(command):
    listed = {row["name"]: row for row in command("tasks", "--json").json_lines}
    assert listed["c4_news"] == {"name": "c4_news", "kind": "mixture", "source": "c4 + news"}
    assert listed["xsum"]["source"] == "tfds:xsum:1.1.0"


def test_preview_shows_the_worked_case(command, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", ["", WORKED, "One sentence only."])
    result = command("preview", "--data", data, "--gap-ratio", 0.5, "--json")
    assert result.json["selected"] == [0, 2]
    assert result.json["scores"] == [1 / 3, 0, 1 / 2, 1 / 6]
    assert result.json["inputs"] == "[MASK1] Birds sing loudly. [MASK1] Dogs sleep."
    assert result.json["targets"] == "Cats chase mice. Cats chase dogs daily."
    assert "3 records gave 1 examples; dropped 2 (66.7%)" in result.err
    assert "Packing fill" in result.err


def test_preview_shows_the_windows_that_a_tiny_model_would_get(command, tmp_path, vocab_file):
    data = write_rows(tmp_path / "long.jsonl", documents(1, sentences=(40, 40)))
    arguments = ["preview", "--data", data, "--vocab", vocab_file, "--json"]
    assert [len(row["sentences"]) for row in command(*arguments).json_lines] == [40]
    windows = command(*arguments, "--model", "tiny").json_lines
    assert len(windows) == 3
    assert all(len(row["sentences"]) < 10 for row in windows)


def test_preview_is_in_colour_and_text_stays_text(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text(
        "The [red]cat[/red] quits.\n\nThe \x1b[2J cat is here."
    )
    shown = command("preview", "--data", tmp_path / "texts", "--objective", "lead").out
    assert "\x1b[1;33mThe [red]cat[/red] quits." in shown
    assert "\x1b[2J" not in shown


def test_preview_warns_where_summaries_equal_their_documents(command, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"a": text, "b": text} for text in documents(5)])
    result = command("preview", "--data", data, "--input-field", "a", "--target-field", "b")
    assert "in 5 of 5 records the summary equals its document" in result.err


def test_the_model_learns_and_evaluate_score_and_summarize_agree(micro, command, tmp_path):
    rows = pairs(37, seed=3)
    data = write_rows(tmp_path / "test.jsonl", rows)
    model = ["--checkpoint", micro.finetuned, "--json"]
    scores = command("evaluate", *model, "--data", data, "--out", tmp_path / "out").json
    assert list(scores)[:5] == ["examples", "rouge1", "rouge2", "rougeL", "rougeLsum"]
    assert scores["examples"] == 37
    assert scores["rouge2"] > 80  # Only by naming the document's own subject.
    assert command("score", tmp_path / "out" / "predictions.jsonl", "--json").json == scores

    saved = read_rows(tmp_path / "out" / "predictions.jsonl")
    assert [row["reference"] for row in saved] == [row["summary"] for row in rows]
    summaries = command("summarize", *model, data, "--batch-size", 3).json_lines
    assert [row["summary"] for row in summaries] == [row["prediction"] for row in saved]


def test_validation_is_never_what_the_checkpoint_trained_on(micro, command):
    arguments = ["evaluate", "--checkpoint", micro.finetuned, "--data", micro.pairs, "--json"]
    assert command(*arguments, "--split", "validation").json["examples"] == 20
    assert "fine-tuned on 20 of these 20" in command(*arguments, "--limit", 20, status=2).err


def test_text_files_of_many_documents_get_a_warning(command, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("\n".join(documents(500)))
    assert "--text-unit line" in command("preview", "--data", tmp_path, "--json").err
    by_line = command("preview", "--data", tmp_path, "--text-unit", "line", "--json")
    assert "warning" not in by_line.err


def test_a_broken_module_is_named_with_its_line(command, tmp_path):
    (tmp_path / "mine.py").write_text("import pegasus_jax\n\npegasus_jax.register_tusk()\n")
    assert "mine.py, line 3" in command("tasks", "--module", tmp_path / "mine.py", status=2).err


def test_summarize_gives_a_line_for_each_text_file(micro, command, tmp_path):
    (tmp_path / "a.txt").write_text("")
    (tmp_path / "b.txt").write_text("The lazy bird finds the cat.\n\nThe kind bird quits the dog.")
    assert command("summarize", "--checkpoint", micro.finetuned, tmp_path).out == "\nThe bird\n"


def test_summarize_reads_standard_input_and_reports_long_documents(micro, command, monkeypatch):
    texts = [" ".join(documents(9)), "", "The lazy bird finds the cat. " * 2]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    result = command("summarize", "--checkpoint", micro.finetuned / "best", "--beam-size", 3)
    expected = pegasus_jax.Summarizer(micro.finetuned / "best", beam_size=3).summarize(texts)
    assert result.out.splitlines() == expected
    assert [bool(summary) for summary in expected] == [True, False, True]
    assert "1 of 3 documents do not fit" in result.err


def test_the_best_checkpoint_has_the_highest_validation_rouge(micro):
    rows = [row for row in metrics(micro.finetuned) if "validation_rouge1" in row]
    best = max(rows, key=lambda row: sum(row[f"validation_rouge{kind}"] for kind in "12L"))
    assert best in rows[1:-1]  # So neither the first nor the last would do.
    assert [path.name for path in (micro.finetuned / "best").iterdir()] == [str(best["step"])]


def test_inspect(micro, command):
    facts = command("inspect", micro.finetuned, "--json").json
    attention, feed_forward, norm = 4 * 16 * 16, 2 * 16 * 32 + 16 + 32, 2 * 16
    assert facts["parameters"] == 191 * 16 + 3 * attention + 2 * feed_forward + 7 * norm
    assert [(each["stage"], each["steps"]) for each in facts["origin"]] == [
        ("pretrain", 24),
        ("finetune", 450),
    ]
    assert command("inspect", micro.finetuned / "checkpoints" / "450", "--json").json == facts
    assert command("inspect", micro.pretrained, "--json").json["digest"] != facts["digest"]


@pytest.mark.medium
def test_a_users_own_tasks_and_metrics(micro, command, tmp_path):
    rows = "".join(f"{row['document']};{row['summary']}\n" for row in pairs(30))
    (tmp_path / "mail.csv").write_text(f"Body;Subject\n{rows}", encoding="utf-16")
    (tmp_path / "mine.py").write_text(f"""
import pegasus_jax, seqio, tensorflow as tf

def shortest(targets, predictions):
    return {{"shortest": min(map(len, targets))}}

pegasus_jax.register_summarization_task(
    "mail", {{"train": "{tmp_path}/mail.csv", "test": "{tmp_path}/mail.csv"}},
    input_field="body", target_field="subject", metric_fns=[shortest],
)
seqio.TaskRegistry.add(
    "lines",
    seqio.TextLineDataSource({{"train": "{micro.pairs}", "test": "{micro.held_out}"}}),
    pegasus_jax.output_features(),
    [
        seqio.map_over_dataset(lambda line: {{"inputs": line, "targets": "The cat"}}),
        seqio.preprocessors.tokenize_and_append_eos,
    ],
    metric_fns=[shortest],
)
""")
    for task, examples in (("mail", 30), ("lines", 20)):
        own = ["--module", tmp_path / "mine.py", "--task", task]
        log = command(
            *("finetune", *micro.rows, *own, "--init-from", micro.finetuned),
            *("--workdir", tmp_path / task, "--steps", 2, "--learning-rate", 0.03),
        ).err
        assert ("its own tf.data pipeline" in log) == (task == "lines")
        given = [*own, "--json", "--allow-trained"]
        scores = command("evaluate", "--checkpoint", tmp_path / task, *given).json
        assert (scores["examples"], scores["task_metrics"]["shortest"]) == (examples, 7)


@pytest.mark.slow
def test_pretraining_from_python_needs_only_data(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", documents(120))
    lengths = ["Data.input_length = 32", "Data.target_length = 16", "Training.batch_size = 8"]
    pegasus_jax.pretrain(tmp_path / "run", gin_bindings=[f"Data.files = {data!r}", *lengths])
    rows = metrics(tmp_path / "run")
    assert len(rows) == 100
    assert rows[99]["validation_loss"] < rows[0]["loss"] / 2
    assert Vocabulary.load(tmp_path / "run/checkpoints/100/about/spiece.model").size < 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gin.Training.stepz=3"], "Did you mean 'Training.steps'"),
        (["--task", "xsun"], "Did you mean 'xsum'"),
        (["--data", "absent.jsonl"], "absent.jsonl does not exist"),
        (["--data", "*.absent"], "No file matches"),
        (["--gin.Compute.dtype='float16'"], "Use 'bfloat16'"),
        (["--batch-size", 12], "such as 8 or 16"),
        (["--mesh", "data=3"], "does not fit the 8 device(s)"),
        (["--mesh", "model=2"], "data, fsdp or tensor"),
        (
            ["--model", "huge"],
            "Choose from: base, chunks, large, long, long_base",
        ),
        (["--objective", "ind-orig"], "Did you mean 'ind_orig'"),
        (["--vocab", "absent.model"], "no vocabulary file"),
        (["--module", "absent.py"], "does not exist"),
        (["--gin_file", "absent.gin"], "no gin file absent.gin"),
        (["--input-field", "body"], "Its fields are: 'text'"),
        (["--steps", "many"], "invalid int value"),
        (["--step", "3"], "unrecognized arguments"),
    ],
)
def test_wrong_input_exits_2_before_anything_compiles(micro, command, tmp_path, arguments, message):
    compiled = []

    def listener(event, seconds, **details):
        compiled.extend([event] if "/compile/" in event and "trace" not in event else [])

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listener)
    data = [] if "--task" in arguments else ["--data", micro.corpus]
    result = command("pretrain", "--workdir", tmp_path, *micro.model, *data, *arguments, status=2)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert not compiled
    assert not list(tmp_path.iterdir())


def test_a_run_that_never_validated_has_no_best_and_says_so(micro, command, tmp_path):
    shutil.copytree(micro.pretrained / "checkpoints", tmp_path / "checkpoints")
    refusal = command("inspect", tmp_path / "best", status=2).err
    assert f"has not validated. Give {tmp_path} for" in refusal


def test_a_warning_about_data_names_its_split(micro, command, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"document": "The storm", "summary": "Ж"}] * 3)
    other = write_rows(tmp_path / "b.jsonl", [{"document": "The cat", "summary": "Ж"}] * 2)
    files = ["--data", data, "--validation-data", other, "--workdir", tmp_path / "run"]
    err = command("finetune", *micro.model, *micro.rows, *files, "--steps", 0).err
    assert "data (train): 3 tokens in the targets are unknown" in err
    assert "data (validation): in 2 of 2 records the document is only a few words" in err
    assert err.count("are unknown to the vocabulary") == 1  # Validation's targets are not learned.


def test_pairs_that_are_all_skipped_are_refused_as_bad_rows(micro, command, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"document": "Rain fell.", "summary": ""}] * 20)
    arguments = ["finetune", "--workdir", tmp_path / "run", *micro.model, "--data", data]
    assert "are all bad rows" in command(*arguments, "--skip-bad-rows", status=2).err


def test_a_corpus_of_single_sentences_is_refused(micro, command, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", documents(20, sentences=(1, 1)))
    result = command(
        "pretrain", "--workdir", tmp_path / "run", *micro.model, "--data", data, status=2
    )
    assert "two sentences or more" in result.err
