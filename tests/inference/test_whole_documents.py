"""Long documents, groups and the number of sentences, through the commands."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pegasus_jax import Summarizer, UserError
from pegasus_jax.config import parsing
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.decoding.batches import Decoded
from pegasus_jax.inference import grouping, writer
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.store import lease
from pegasus_jax.text.ids import END_ID
from tests.inference.test_batch_job import CHECKPOINT, Copier, die
from tests.texts import documents, read_rows, write_rows

LONG = " ".join(documents(30))
ROWS = [{"id": n, "story": n % 13, "text": f"The {n}."} for n in range(39)]
STORIES = [f"The {n}.\nThe {n + 13}.\nThe {n + 26}." for n in range(13)]
LENGTH = "--input-length", 80


class Repeater(Copier):
    """Writes all that it reads, up to the maximum length."""

    def __call__(self, weights, inputs, settings):
        for found in super().__call__(weights, inputs, settings):
            ((index, decoded),) = found.items()
            yield {index: Decoded(inputs[index][None, : settings.max_length], decoded.scores_N)}


@pytest.fixture
def decoder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(lease.SETTLE_SECONDS, False, 0)
    monkeypatch.setattr(writer, "BatchDecoder", lambda *_, **__: repeater)
    monkeypatch.setattr(writer, "load_weights", lambda *_: None)
    write_rows(Path("in.jsonl"), ROWS)
    return (repeater := Repeater())


@pytest.fixture
def summarize(command, decoder):
    def run(*more, status=0):
        usual = "--checkpoint", CHECKPOINT, *LENGTH, "--max-length", 99
        return command("summarize", *usual, *more, status=status)

    return run


def spelled(texts):
    """As the checkpoint's small vocabulary gives them back."""
    vocabulary = open_checkpoint(CHECKPOINT).about.vocabulary
    return [vocabulary.decode(vocabulary.encode(text)).strip() for text in texts]


def summaries(rows):
    return [row["summary"] for row in rows]


def test_every_way_in_reads_the_same_sentences(summarize, command):
    vocabulary = open_checkpoint(CHECKPOINT).about.vocabulary
    write_rows(Path("long.jsonl"), [{"document": x, "summary": "The"} for x in (LONG, "The cat.")])
    done = summarize("long.jsonl", "--json")
    long, short = done.json_lines
    assert "1 of 2 documents do not fit the model's 80 tokens" in done.err
    assert long["input_tokens"] == len(vocabulary.encode(LONG)) + 1
    assert long["read_tokens"] == len(vocabulary.encode(long["summary"])) + 1 > 60
    assert (short["input_tokens"], short["truncated"]) == (short["read_tokens"], False)
    cut = summarize("long.jsonl", "--json", "--long-documents", "cut").json_lines[0]
    assert (cut["read_tokens"], cut["input_tokens"]) == (80, long["input_tokens"])
    assert LONG.startswith(cut["summary"])
    assert not LONG.startswith(long["summary"])

    summarize("long.jsonl", "--out", "out.jsonl")
    assert read_rows(Path("out.jsonl"))[0]["summary"] == long["summary"]
    assert Summarizer(CHECKPOINT, input_length=80, max_length=99).summarize([LONG]) == [
        long["summary"]
    ]
    scored = "--data", "long.jsonl", "--out", "scores", "--max-length", 99
    command("evaluate", "--checkpoint", CHECKPOINT, *LENGTH, *scored)
    assert read_rows(Path("scores/predictions.jsonl"))[0]["prediction"] == long["summary"]
    assert "and 1 reduced to their principal" in Path("scores/report.html").read_text()
    given = {"Training.init_from": str(CHECKPOINT), "Data.files": "long.jsonl"}
    config = parsing.load([], parsing.as_bindings(given | {"Data.input_length": 80}))
    (task,) = resolve_run("finetune", config, Site()).tasks
    (example,) = next(task.one_pass("train", shuffle=False)).examples
    assert np.array_equal(example.inputs, [*vocabulary.encode(long["summary"]), END_ID])


@pytest.mark.parametrize("is_batch_job", [True, False])
def test_work_goes_on_as_it_began(summarize, command, decoder, is_batch_job):
    write_rows(Path("long.jsonl"), [{"document": LONG[n:], "summary": "The"} for n in range(9)])

    def run(out, *more, status=0):
        if is_batch_job:
            return summarize("long.jsonl", "--out", f"{out}.jsonl", *more, status=status)
        scored = "--data", "long.jsonl", "--out", out
        return command("evaluate", "--checkpoint", CHECKPOINT, *scored, *more, status=status)

    cut = "--long-documents", "cut"
    run("unbroken", *cut)
    decoder.act_after(2, die)
    run("a", *cut, status=130)
    decoder.act_after(99, die)
    assert "long_documents 'cut', not 'whole'" in run("a", status=2).err

    record = Path(".a.jsonl.job/job.json" if is_batch_job else "a/evaluation.json")
    facts = json.loads(record.read_text())
    del (facts["origin"]["settings"] if is_batch_job else facts["rules"])["long_documents"]
    record.write_text(json.dumps(facts))  # As an earlier release left it.
    run("a", "--long-documents", "whole", status=2)
    for _ in range(2):
        assert "by cutting long documents, and it goes on so" in run("a").err
    name = "{}.jsonl" if is_batch_job else "{}/predictions.jsonl"
    assert Path(name.format("a")).read_bytes() == Path(name.format("unbroken")).read_bytes()


@pytest.mark.medium
def test_a_checkpoint_and_its_export_remember_how_it_read(command, micro, tmp_path):
    def remembered(name):
        return command("inspect", name, "--json").json["long_documents"]

    start = "--init-from", micro.finetuned, "--data", micro.pairs, "--steps", 0
    run = "finetune", "--workdir", tmp_path / "cut", *start
    command(*run, "--long-documents", "cut")
    assert "Data.long_documents" in command(*run, "--long-documents", "whole", status=2).err
    command("export", "--checkpoint", tmp_path / "cut", "--out", tmp_path / "exported")
    names = tmp_path / "cut", tmp_path / "exported", micro.finetuned, CHECKPOINT
    assert list(map(remembered, names)) == ["cut", "cut", "whole", "whole"]
    (tmp_path / "long.txt").write_text(LONG)
    assert "were cut" in command("summarize", "--checkpoint", names[0], tmp_path / "long.txt").err


def test_groups_are_in_the_order_of_their_first_rows_across_files(summarize, monkeypatch):
    write_rows(Path("a.jsonl"), ROWS[:13])
    pd.DataFrame(ROWS[13:26]).astype({"story": float}).to_csv("b.csv", index=False)
    pd.DataFrame(ROWS[26:]).astype({"story": float}).to_parquet("c.parquet")
    rows = summarize("a.jsonl", "b.csv", "c.parquet", "--group-by", "story", "--json").json_lines
    assert [row["group"] for row in rows] == list(range(13))
    assert summaries(rows) == spelled(STORIES)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in.jsonl").read_bytes())))
    assert summarize("--group-by", "story", "--json").json_lines == rows
    sources = [[row["text"] for row in ROWS[n::13]] for n in range(13)]
    assert Summarizer(CHECKPOINT, max_length=99).summarize(sources) == spelled(STORIES)


def test_together_takes_all_files(summarize):
    for name, text in ("a", "The cat. The dog."), ("b", ""), ("c", "The dog. The bird."):
        Path(f"{name}.txt").write_text(text)
    files = "a.txt", "b.txt", "c.txt", "--together"
    assert summarize(*files).out == "The cat. The dog. The bird.\n"
    summarize(*files, "--out", "out.jsonl", "--keep", "file")
    (row,) = read_rows(Path("out.jsonl"))
    assert [Path(file).name for file in row["file"]] == list(files[:3])
    assert row["summary"] == "The cat. The dog.\nThe bird."
    assert "not allowed with" in summarize(*files, "--group-by", "file", status=2).err


@pytest.mark.parametrize("names", [("speaker", "text"), ("role", "content")])
def test_rows_with_a_speaker_are_a_conversation(summarize, names):
    turns = [("cat", "The dog."), ("bird", "The dog."), ("cat", "The dog.")]
    write_rows(Path("t.jsonl"), [{"call": 1, **dict(zip(names, x, strict=True))} for x in turns])
    (row,) = summarize("t.jsonl", "--group-by", "call", "--json").json_lines
    assert [row["summary"]] == spelled(["cat: The dog.\nbird: The dog.\ncat: The dog."])


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_killed_job_of_groups_ends_with_the_same_bytes(summarize, decoder, out):
    job = "in.jsonl", "--group-by", "story", "--keep", "id", "--out"
    assert summarize(*job, f"all-{out}", "--json").json == {"rows": 13, "bad_rows": 0}
    decoder.act_after(6, die)
    summarize(*job, out, status=130)
    decoder.act_after(99, die)
    assert "grouping" in summarize("in.jsonl", "--keep", "story,id", "--out", out, status=2).err
    assert "6 of 13 rows are done" in summarize(*job, out).err
    assert (decoder.seen, Path(out).read_bytes()) == (7, Path(f"all-{out}").read_bytes())
    if out.endswith("jsonl"):
        found = [(row["story"], row["id"], row["summary"]) for row in read_rows(Path(out))]
        assert found == [(n, [n, n + 13, n + 26], x) for n, x in enumerate(spelled(STORIES))]


def test_what_belongs_to_no_group_is_a_bad_row(summarize, monkeypatch):
    rows = [ROWS[0], {**ROWS[1], "story": None}, {**ROWS[13], "text": None}, ROWS[26], ROWS[2]]
    write_rows(Path("in.jsonl"), rows)
    job = "in.jsonl", "--group-by", "story"
    assert "row 2: field 'story' names no group" in summarize(*job, status=2).err
    assert "no field 'tale'" in summarize("in.jsonl", "--group-by", "tale", status=2).err
    summarize(*job, "--out", "out.jsonl", "--skip-bad-rows", "--keep", "id,tale=story")
    assert list(read_rows(Path("out.jsonl"))[0].items())[:2] == [("tale", 0), ("id", [0, 26])]
    first, last = spelled(["The 0.\nThe 26.", "The 2."])
    assert summaries(read_rows(Path("out.jsonl"))) == [first, None, None, last]
    monkeypatch.setattr(grouping, "MOST_CHARACTERS", 12)
    shutil.copy(write_rows(Path("big.jsonl"), ROWS), "in.jsonl")
    assert "The group 0 is over the limit of 12" in summarize(*job, status=2).err


def test_max_sentences_leaves_whole_ones(summarize):
    text = "The cat finds the dog. The bird quits. The storm moves the river."
    Path("a.txt").write_text(text)
    assert summarize("a.txt", "--max-sentences", 2).out == text[:38] + "\n"
    size = len(open_checkpoint(CHECKPOINT).about.vocabulary.encode(text))
    short = "a.txt", "--max-sentences", 5, "--max-length"
    assert summarize(*short, size - 2).out == text[:38] + "\n"
    done = summarize(*short, 2)
    assert (done.out, "Raise --max-length" in done.err) == ("\n", True)
    summarizer = Summarizer(CHECKPOINT, max_length=99)
    assert summarizer.summarize([text], max_sentences=1) == [text[:22]]
    with pytest.raises(UserError, match="max_sentences is 0"):
        summarizer.summarize([text], max_sentences=0)
    with pytest.raises(UserError, match="'whole' or 'cut'"):
        Summarizer(CHECKPOINT, long_documents="all")
