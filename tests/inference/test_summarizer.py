"""The Summarizer and the summarize command, on a tiny model with random weights."""

import dataclasses
import gzip
import io
import itertools
import json
import os
import re
import shutil
import sys
import threading

import jax
import numpy as np
import pytest

from pegasus_jax import Summarizer, UserError
from pegasus_jax.checkpoints.checkpoint import Description
from pegasus_jax.checkpoints.saver import Saver
from pegasus_jax.cli import console
from pegasus_jax.data.readers import Fields, read_file
from pegasus_jax.data.readers.reading import read_live
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import RunError
from pegasus_jax.inference.documents import read_documents
from pegasus_jax.inference.writer import Writer
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.runtime import internals
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.paths import as_path
from pegasus_jax.text.ids import PEGASUS_IDS
from tests.decoding.oracle import END
from tests.decoding.test_decode import uncached, weights_for
from tests.interop.foreign import save_ours
from tests.jobs import run_job
from tests.model.support import MODEL
from tests.texts import documents, write_rows

INPUT_LENGTH = 24
OWN = DecodingConfig(beam_size=3, alpha=2.0, max_length=6, no_repeat_ngram_size=1)
TEXTS = [*documents(19, sentences=(1, 4)), " \n"]


@pytest.fixture(scope="module")
def model(vocabulary):
    return dataclasses.replace(
        MODEL, vocab_size=vocabulary.size, encoder_layers=1, decoder_layers=1
    )


@pytest.fixture(scope="module")
def weights(model):
    weights = weights_for(model)
    weights["logit_bias"][[2, 3]] = 5  # It would like to write masks, and newlines.
    weights["logit_bias"][[END, PEGASUS_IDS.newline]] = 1.5, 2
    return weights


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, model, weights, vocabulary):
    folder, saver = tmp_path_factory.mktemp("random"), Saver()
    about = Description(1, model, vocabulary, "en", INPUT_LENGTH, 8, OWN, True, [], {})
    about = dataclasses.replace(about, long_documents="cut")
    saver.save(as_path(folder), {"weights": jax.device_put(weights)}, about, keep=list)
    saver.wait()
    return folder


@pytest.fixture(scope="module")
def summarizer(checkpoint):
    return Summarizer(checkpoint, n_best=2, batch_size=8)


@pytest.fixture(scope="module")
def results(summarizer):
    return list(summarizer.results(TEXTS))


def test_results_are_in_order_and_equal_plain_numpy(results, model, weights, vocabulary):
    for text, result in zip(TEXTS[:-1], results[:-1], strict=True):
        ids = vocabulary.encode(text)
        tokens, score = uncached(model, weights, [*ids[: INPUT_LENGTH - 1], END], OWN)
        assert result.summary == vocabulary.decode(tokens).strip()
        assert result.score == pytest.approx(score, rel=1e-4)
        assert (result.truncated, result.unfinished) == (
            len(ids) >= INPUT_LENGTH,
            END not in tokens,
        )
        best, second = result.n_best
        assert (best.summary, best.score) == (result.summary, result.score)
        assert second.score < best.score
    assert {result.truncated for result in results[:-1]} == {True, False}
    assert {result.unfinished for result in results[:-1]} == {True, False}
    assert any("\n" in result.summary for result in results)
    assert not any(re.search("<n>|mask", result.summary, re.IGNORECASE) for result in results)
    assert (results[-1].summary, results[-1].score, len(results[-1].n_best)) == ("", 0, 1)


def test_settings_hold_for_one_call(summarizer, results, model, weights, vocabulary):
    given = {"alpha": 0.0, "min_length": 4, "force_end": True}
    other = list(summarizer.results(TEXTS[:8], **given))
    for text, result in zip(TEXTS, other, strict=False):
        ids = [*vocabulary.encode(text)[: INPUT_LENGTH - 1], END]
        tokens, score = uncached(model, weights, ids, dataclasses.replace(OWN, **given))
        assert result.summary == vocabulary.decode(tokens).strip()
        assert result.score == pytest.approx(score, rel=1e-4)
    assert other != results[:8]
    assert summarizer.summarize(TEXTS) == [result.summary for result in results]
    for wrong, message in ({"top_p": 0.5}, "only to sampling"), ({"n_best": 4}, "more than a beam"):
        with pytest.raises(UserError, match=message):
            summarizer.results(TEXTS, **wrong)


def test_a_document_that_just_fits_is_not_truncated(summarizer, vocabulary):
    texts = ["7" * count for count in (INPUT_LENGTH - 2, INPUT_LENGTH - 1)]  # After a space's id.
    assert len(vocabulary.encode(texts[1])) == INPUT_LENGTH
    fits, cut = summarizer.results(texts)
    assert (fits.truncated, cut.truncated, fits.summary) == (False, True, cut.summary)


def test_truncation_is_reported_to_a_caller_that_stops_early(summarizer, caplog):
    next(summarizer.results(["7" * 99]))
    assert "1 of 1 documents were cut" in caplog.text


def test_the_first_summary_needs_only_one_batch_of_an_endless_stream(summarizer, results):
    numbers = itertools.count()
    assert next(summarizer.results(TEXTS[0] for _ in numbers)).summary == results[0].summary
    assert next(numbers) <= 8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a text", "in a list"),
        (None, "in a list"),
        (["a", 5], "Document 2 is int"),
        (["a\ud83d"], "half a surrogate"),
    ],
)
def test_what_is_not_a_list_of_texts_is_refused(summarizer, given, message):
    with pytest.raises(UserError, match=message):
        summarizer.summarize(given)


def test_a_diverged_model_is_reported(model, weights, vocabulary, tmp_path):
    save_ours(tmp_path, jax.tree.map(lambda array: array * np.nan, weights), model, vocabulary)
    summarizer = Summarizer(tmp_path, max_length=4)
    with pytest.raises(RunError, match="not finite"):
        summarizer.summarize(TEXTS[:1])


def test_unfinished_summaries_are_counted(summarizer, results, caplog):
    caplog.set_level("INFO", "pegasus_jax")
    summarizer.summarize(TEXTS)
    assert f"{sum(each.unfinished for each in results)} of 20 summaries were ended" in caplog.text


def test_a_program_that_has_started_jax_goes_on_only_if_no_host_is_missing(checkpoint, monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax.distributed, "initialize", None)  # It must not be called.
    variables = {"COORDINATOR_ADDRESS": "127.0.0.1:1", "NUM_PROCESSES": "2", "PROCESS_ID": "0"}
    with monkeypatch.context() as job:
        for name, value in variables.items():
            job.setenv(f"JAX_{name}", value)
        with pytest.raises(UserError, match="JAX has started without the others"):
            Summarizer(checkpoint)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "127.0.0.1,127.0.0.2")  # As on a TPU VM.
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")  # JAX has started, and does not read it again.
    monkeypatch.setattr(internals, "count_tpu_chips", lambda: 4)
    assert Summarizer(checkpoint).summarize([""]) == [""]


@pytest.mark.parametrize(
    ("name", "content", "unit", "expected"),
    [
        ("a.txt", "", "file", [""]),
        ("a.txt", "", "line", []),
        ("a.txt", "One.\n\nTwo.\n", "line", ["One.", "Two."]),
        ("a.jsonl", "", "file", []),
        ("a.json", "[]", "file", []),
        ("a.csv", "id,text\n", "file", []),
    ],
)
def test_only_a_text_file_is_a_document_when_empty(tmp_path, name, content, unit, expected):
    (tmp_path / name).write_text(content)
    assert list(read_documents([str(tmp_path / name)], Fields("text", text_unit=unit))) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--n-best", 4], "Give --beam-size 4 or more"),
        (["--temperature", 1, "--beam-size", 3], "Give --beam-size 1 to sample"),
        (["--top-p", 0.9], "Add --temperature"),
        (["--early-stopping", "true"], "Add --length-penalty transformers"),
        (["--min-length", 7, "--max-length", 6], "is above Decoding.max_length"),
        (["--min-length", 99, "--max-length", 99], "could run out"),
        (["missing.txt"], "does not exist"),
    ],
)
def test_the_command_refuses_with_a_remedy(command, checkpoint, arguments, message):
    assert (
        message
        in command("summarize", "--checkpoint", checkpoint, *arguments, __file__, status=2).err
    )


@pytest.mark.parametrize(
    ("flags", "meaning"),
    [
        (["--max-length", 3], {"max_length": 3, "min_length": 3}),
        (["--min-length", 8], {"max_length": 8, "min_length": 8}),
        (["--temperature", 1], {"temperature": 1.0, "beam_size": 1}),
    ],
)
def test_a_flag_outranks_the_checkpoints_setting_that_clashes_with_it(
    command, checkpoint, tmp_path, flags, meaning
):
    """The oracle is a checkpoint whose own settings are those that the flags should mean."""
    inherited = dataclasses.replace(OWN, min_length=5)
    file = write_rows(tmp_path / "a.jsonl", TEXTS[:4])

    def summaries(name, own, *more):
        open_checkpoint(copy := shutil.copytree(checkpoint, tmp_path / name)).amend(own)
        return command("summarize", "--checkpoint", copy, file, "--json", *more).json_lines

    meant = dataclasses.replace(inherited, **meaning)
    assert summaries("inherited", inherited, *flags) == summaries("meant", meant)


def test_a_summarizer_has_only_the_members_in_the_manual(summarizer):
    public = {name for name in dir(summarizer) if not name.startswith("_")}
    assert public == {"summarize", "results", "log_likelihood"}


def test_the_command_prints_n_best_and_all_that_precedes_a_bad_row(
    command, checkpoint, results, tmp_path
):
    write_rows(file := tmp_path / "a.jsonl", TEXTS)
    arguments = ["summarize", "--checkpoint", checkpoint, "--batch-size", 8, "--n-best", 2, file]
    printed = command(*arguments, "--json")
    assert printed.json_lines == json.loads(json.dumps(list(map(dataclasses.asdict, results))))
    assert f"{sum(result.truncated for result in results)} of 20 documents were cut" in printed.err

    file.write_text(file.read_text() + "{broken\n")
    printed = command(*arguments, status=2)
    assert "a.jsonl, line 21" in printed.err
    assert [line.split("\t") for line in printed.out.splitlines()] == [
        [str(number), f"{each.score:.4f}", " ".join(each.summary.split())]
        for number, result in enumerate(results, 1)
        for each in result.n_best
    ]


def test_a_pipe_is_answered_line_by_line(command, checkpoint, results, monkeypatch):
    reading, writing = os.pipe()
    answered, in_time, shown = threading.Semaphore(0), [], []

    def converse():
        with open(writing, "w") as pipe:
            for text in TEXTS[:3]:
                print(json.dumps({"text": text}), file=pipe, flush=True)
                in_time.append(answered.acquire(timeout=120))  # The limit only ends a deadlock.

    monkeypatch.setattr(console, "show_json", lambda row: (shown.append(row), answered.release()))
    threading.Thread(target=converse, daemon=True).start()
    with open(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        command("summarize", "--checkpoint", checkpoint, "--json")
    assert in_time == [True] * 3
    assert [row["summary"] for row in shown] == [result.summary for result in results[:3]]
    assert list(shown[0]) == "summary score unfinished truncated input_tokens read_tokens".split()  # noqa: SIM905


PROSE = "\nDéjà vu.\nTwo.\n\nThree, 3.\n"
JSON_LINES = '{"id": 1, "text": "Déjà vu."}\n\n{"text": "Two."}\n{broken\n{"text": null}'


@pytest.mark.parametrize("unit", ["line", "paragraph", "file"])
@pytest.mark.parametrize(
    "content",
    [
        *(
            text.encode(encoding)
            for text in (PROSE, JSON_LINES, JSON_LINES.replace("\n", "\r\n"))
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")
        ),
        gzip.compress(JSON_LINES.encode(), mtime=0),
        PROSE.replace("\n", "\r").encode(),
        json.dumps([{"text": "One."}, {"text": "Two."}], indent=1).encode(),
        json.dumps({"text": "One."}, indent=1).encode(),
        b'{"note": "no document"}\n{"text": "One."}\n',
        b'id,text\n1,"One.\nTwo."\n2,Three.\n',
        b"Text, images and sound\nare all there.\n",
        b"",
    ],
    ids=itertools.count(),
)
def test_a_pipe_reads_as_a_file_does(content, unit, tmp_path):
    (file := as_path(tmp_path / "input")).write_bytes(content)
    fields = Fields("text", text_unit=unit)
    assert list(read_live(io.BytesIO(content), str(file), fields)) == list(read_file(file, fields))


SAMPLING = {"beam_size": 1, "temperature": 1.0, "seed": 7}


@pytest.mark.slow
def test_a_sample_depends_on_neither_order_batch_size_nor_mesh(checkpoint):
    summaries = Summarizer(checkpoint, **SAMPLING).summarize(TEXTS)
    other = Writer(open_checkpoint(checkpoint), SAMPLING, batch_size=3, mesh=MeshConfig(1, 2, 4))
    assert [each.summary for each in other.results(TEXTS[4:5])] == summaries[4:5]
    assert [each.summary for each in other.results(TEXTS[::-1])] == summaries[::-1]
    assert len(set(summaries)) > 15


@pytest.mark.slow
def test_of_several_hosts_only_the_first_needs_the_input(checkpoint, results, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    write_rows(file := folders[0] / "a.jsonl", TEXTS)
    file.write_text(file.read_text() + "{broken\n")
    arguments = ["summarize", "--checkpoint", checkpoint, "--json", "--batch-size", 8, "a.jsonl"]
    first, second = run_job(arguments, processes=2, devices=2, folders=folders)
    assert [(row["summary"], row["truncated"]) for row in first.json_lines] == [
        (result.summary, result.truncated) for result in results
    ]
    assert (first.status, second.status, second.out) == (2, 2, "")
    assert "On host 0" in second.err
    assert "line 21" in second.err


PROGRAM = """
import json, os, sys
from pegasus_jax import Summarizer, UserError

host, run, other, texts = int(os.environ["JAX_PROCESS_ID"]), *sys.argv[1:]
# The first host sees step 1, and the second comes when step 2 is saved.
found = [Summarizer([run + "/1", run][host], batch_size=8).summarize(json.loads(texts))]
for name, settings in [
    (other, {}),
    (run, {"beam_size": 2, "batch_size": 4, "input_length": 9, "n_best": 2}),
    (run, {"beam_size": 0}),
]:
    try:
        Summarizer(name, **settings) if host else Summarizer(run)
    except UserError as error:
        found.append(str(error))
print(json.dumps(found))
"""


@pytest.mark.slow
def test_python_hosts_join_take_one_step_and_must_agree(checkpoint, weights, results, tmp_path):
    run, other = shutil.copytree(checkpoint, tmp_path / "run"), tmp_path / "other"
    about, saver = dataclasses.replace(open_checkpoint(run).about, step=2), Saver()
    for folder, factor in ((run, -1), (other, 2)):
        changed = jax.device_put(jax.tree.map(lambda array, by=factor: array * by, weights))
        saver.save(as_path(folder), {"weights": changed}, about, keep=list)
        saver.wait()
    for host in run_job([run, other, json.dumps(TEXTS[:8])], processes=2, program=("-c", PROGRAM)):
        assert host.status == 0, host.err
        summaries, *refusals = json.loads(host.out.splitlines()[-1])
        assert summaries == [result.summary for result in results[:8]]
        assert "differ in checkpoint." in refusals[0]
        assert "differ in input_length, batch_size, n_best, beam_size." in refusals[1]
        assert "--beam-size is 0" in refusals[2]


def test_a_call_does_not_undo_a_clashing_setting_of_the_constructor(checkpoint):
    with pytest.raises(UserError, match=r"min_length \(30\) is above"):
        Summarizer(checkpoint, max_length=5).results(TEXTS, min_length=30)
