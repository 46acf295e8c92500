"""What the functions return is what the commands print, and a notebook shows it as text."""

import html
import json
import pickle

import pandas as pd
import pytest

import pegasus_jax
from pegasus_jax.metrics.support import Check, CheckedSentence, CheckList
from tests.texts import documents, pairs, read_rows, write_rows

HOSTILE = "<script>alert(1)</script> costs $4 or $5."


def systems():
    rows = pairs(30)
    return [
        [{"prediction": x["document"][:cut], "reference": x["summary"]} for x in rows]
        for cut in (8, 30)
    ]


def test_score_gives_the_intervals_of_the_command(command, tmp_path):
    rows = systems()[1]
    printed = command("score", write_rows(tmp_path / "a.jsonl", rows), "--json").json
    texts = [[row[key] for row in rows] for key in ("prediction", "reference")]
    found = pegasus_jax.score(*texts, intervals=True)
    assert found == {name: printed[name] for name in (*printed["intervals"], "intervals")}
    assert "{:.2f} to {:.2f}".format(*printed["intervals"]["rouge1"]) in found._repr_html_()
    assert list(pegasus_jax.score(*texts)) == ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def test_compare_takes_files_and_tables(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = systems()
    names = write_rows(tmp_path / "a.jsonl", first), write_rows(tmp_path / "b.jsonl", second)
    printed = command("compare", *names, "--json").json
    assert printed["rouge1"]["difference"]
    assert pegasus_jax.compare(*names) == printed
    tables = dict(zip(names, (pd.DataFrame(first), second), strict=True))
    assert pegasus_jax.compare(tables, report="page.html") == printed
    assert "Comparison" in (tmp_path / "page.html").read_text()
    apart = [pd.DataFrame(rows)[["prediction"]] for rows in (first, second)]
    found = pegasus_jax.compare(*apart, references=pd.DataFrame(first)[["reference"]])
    assert found["rouge1"]["interval"] == printed["rouge1"]["interval"]


@pytest.mark.medium
def test_evaluate_compare_and_export_do_as_their_commands(micro, command, tmp_path):
    found, frame = [], pd.read_json(micro.held_out, lines=True)
    for name, model in ("a", micro.pretrained), ("b", micro.finetuned):
        flags = "--data", micro.held_out, "--beam-size", 2, "--out", tmp_path / name, "--json"
        printed = command("evaluate", "--checkpoint", model, *flags).json
        found.append(pegasus_jax.evaluate(model, data=frame, beam_size=2))
        assert json.loads(json.dumps(found[-1])) == printed
        assert found[-1].predictions == read_rows(tmp_path / name / "predictions.jsonl")
    printed = command("compare", tmp_path / "a", tmp_path / "b", "--json").json
    compared = pegasus_jax.compare(found[0], pickle.loads(pickle.dumps(found[1])))
    assert compared["systems"][1] == str(micro.finetuned / "checkpoints" / "450")
    assert compared["rouge1"]["interval"] == printed["rouge1"]["interval"]

    command("export", "--checkpoint", micro.finetuned, "--out", tmp_path / "one")
    assert pegasus_jax.export(micro.finetuned, tmp_path / "other") == str(tmp_path / "other")
    one, other = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("one", "other")
    )
    assert one == other


def test_preview_gives_the_examples_of_the_command(command, tmp_path, vocab_file):
    texts = documents(5)
    flags = "--data", write_rows(tmp_path / "a.jsonl", texts), "--vocab", vocab_file, "--json"
    found = pegasus_jax.preview(data=[{"text": text} for text in texts], vocab=vocab_file)
    assert found == command("preview", *flags).json_lines
    for example in found:
        assert f"<mark>{example['sentences'][example['selected'][0]]}<" in found._repr_html_()


def test_text_stays_text(vocab_file):
    checks = CheckList([Check(0.1, (CheckedSentence(HOSTILE, 0.1, HOSTILE, True),))])
    examples = pegasus_jax.preview(data=[{"text": f"{HOSTILE} A dog. A cat."}], vocab=vocab_file)
    compared = pegasus_jax.compare(dict(zip(("a", HOSTILE), systems(), strict=True)))
    run = pegasus_jax.TrainedRun(HOSTILE, 1, HOSTILE, 1, [{"step": 1, "loss": 2.0}])
    for result in checks, checks[0], examples, compared, run:
        page = result._repr_html_()
        assert html.escape(HOSTILE) in page
        assert "<script" not in page
        assert page.startswith('<div class="tex2jax_ignore mathjax_ignore">')
