"""Exports for a server: in CTranslate2, used as docs/serving.md shows, and in bfloat16."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from rouge_score import rouge_scorer

from pegasus_jax import Summarizer
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.loading.opening import open_checkpoint
from tests.interop.foreign import copy_without, random_ids, save_ours, update_json
from tests.interop.test_released_bart import released
from tests.jobs import run_job
from tests.model import reference
from tests.model.support import BIASED, MODEL, RELEASED, random_weights
from tests.texts import documents, pairs, read_rows

pytestmark = pytest.mark.medium

PAGE = Path(__file__).parents[2] / "docs" / "serving.md"
TEXTS = documents(6, sentences=(1, 9))


def served(folder, texts, **changes):
    """By the manual's own function."""
    program = re.search(r"(?ms)^```python\n(.*?)^print\(", PAGE.read_text())[1]
    exec(program.replace('"served"', repr(str(folder))), names := {})
    names["settings"]["options"] |= changes
    return names["summarize"](texts)


@pytest.fixture
def ours(vocabulary, tmp_path):
    def save(model, **facts):
        model = dataclasses.replace(model, vocab_size=vocabulary.size)
        weights = random_weights(model)
        return save_ours(tmp_path / "ours", weights, model, vocabulary, **facts), model, weights

    return save


@pytest.fixture
def export(command, tmp_path):
    def run(source, *flags, status=0):
        out = tmp_path / "-".join(["out", *flags[1::2]])
        result = command("export", "--checkpoint", source, "--out", out, *flags, status=status)
        return result.err if status else out

    return run


@pytest.mark.parametrize("model", [BIASED, dataclasses.replace(RELEASED, layer_norm_epsilon=0.01)])
def test_ctranslate2_has_the_log_probabilities_of_plain_numpy(ours, export, model):
    source, model, weights = ours(model)
    out = export(source, "--format", "ctranslate2")
    inputs, targets = (random_ids(model.vocab_size, [length])[0] for length in (40, 12))
    spell = transformers.AutoTokenizer.from_pretrained(out).convert_ids_to_tokens
    translator = ctranslate2.Translator(str(out))
    (found,) = translator.score_batch([spell(inputs.tolist())], [spell(targets[:-1].tolist())])
    expected = reference.log_probabilities(weights, model, inputs, targets[:-1])
    np.testing.assert_allclose(found.log_probs, expected[np.arange(12), targets], atol=1e-4)


@pytest.mark.parametrize("end_bias", [30, -30])
def test_the_settings_of_bart_come_along(bart, export, tmp_path, end_bias):
    """An end that is always or never wanted shows a length that is off by one."""
    source = copy_without(bart, tmp_path / "bart")
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    tensors["final_logits_bias"][0, 1:3] = torch.tensor([30, end_bias])  # Padding, and the end.
    safetensors.torch.save_file(tensors, source / "model.safetensors", {"format": "pt"})
    settings = {"min_length": 6, "max_length": 12, "no_repeat_ngram_size": 2}
    update_json(source / "generation_config.json", **settings, forced_bos_token_id=0)
    expected = Summarizer(source, long_documents="cut").summarize(TEXTS)
    assert all(expected)
    assert served(export(source, "--format", "ctranslate2"), TEXTS) == expected


def test_sampling_settings_come_along_and_int8_is_int8(ours, export):
    decoding = DecodingConfig(temperature=0.7, top_p=0.9, repetition_penalty=1.5)
    out = export(ours(MODEL, decoding=decoding)[0], "--format", "ctranslate2", "--dtype", "int8")
    assert ctranslate2.Translator(str(out)).compute_type.startswith("int8")
    assert len(set(served(out, TEXTS[:1] * 8))) > 1
    options = json.loads((out / "translate_options.json").read_text())["options"]
    expected = {"sampling_temperature": 0.7, "sampling_topp": 0.9, "repetition_penalty": 1.5}
    assert options.items() >= expected.items()


def test_the_converter_takes_a_plain_export(ours, bart, export, tmp_path):
    for source, flags in ((ours(MODEL)[0], ()), (bart, ("--dtype", "float32"))):
        converter = ctranslate2.converters.TransformersConverter(str(export(source, *flags)))
        ctranslate2.Translator(converter.convert(str(tmp_path / "converted"), force=True))


def test_bfloat16_is_what_pytorch_rounds_to_and_comes_back(ours, export):
    source = ours(BIASED, decoder_trained=False)[0]
    whole, half = export(source), export(source, "--dtype", "bfloat16")
    wide, narrow = (safetensors.torch.load_file(x / "model.safetensors") for x in (whole, half))
    torch.testing.assert_close(narrow, {k: x.bfloat16() for k, x in wide.items()}, rtol=0, atol=0)
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(half).dtype == torch.bfloat16
    assert {file.name for file in half.iterdir()} == {file.name for file in whole.iterdir()}
    back, own = open_checkpoint(half).about, open_checkpoint(source).about
    assert (back.model, back.decoder_trained) == (own.model, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype", "int8"], "transformers is not written in int8.*--format ctranslate2"),
        (["--format", "ctranslate2", "--dtype", "bfloat16"], "not written in bfloat16"),
        (["--format", "peft", "--dtype", "bfloat16"], "peft is not written in bfloat16"),
        (["--format", "ctranslate2"], "CTranslate2 cannot hold PEGASUS-X"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(ours, export, tmp_path, flags, message):
    long = {"family": "pegasus_x"} | {
        "block_size": 4,
        "global_tokens": 2,
        "position_frequencies": "tensorflow",
    }
    source = ours(dataclasses.replace(MODEL, logit_bias=False, **long))[0]
    assert re.search(message, export(source, *flags, status=2))
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


def test_a_missing_converter_is_named_with_its_make_target(bart, export, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    assert "`make ctranslate2`" in export(bart, "--format", "ctranslate2", status=2)


def rouge(summaries, references):
    """ROUGE-1, -2 and -L, each as the mean over all references."""
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    found = [
        [100 * score.fmeasure for score in scorer.score(each, summary).values()]
        for summary, own in zip(summaries, references, strict=True)
        for each in own
    ]
    return np.mean(found, axis=0)


@pytest.mark.slow
def test_a_trained_pegasus_writes_the_same(micro, export):
    rows = pairs(200, seed=5)
    texts, references = [row["document"] for row in rows], [[row["summary"]] for row in rows]
    expected = Summarizer(micro.finetuned, beam_size=1, long_documents="cut").summarize(texts)
    assert len(set(expected)) > 3
    exact, small = (
        served(export(micro.finetuned, "--format", "ctranslate2", "--dtype", x), texts, beam_size=1)
        for x in ("float32", "int8")
    )
    assert exact == expected
    np.testing.assert_allclose(rouge(small, references), rouge(expected, references), atol=1)


@pytest.mark.full
def test_bart_large_cnn_writes_the_same(real_data, tmp_path):
    """Each step has a process of its own, which gives its memory back."""
    name, file = released("facebook/bart-large-cnn"), real_data / "scored/bart_cnndm_50.jsonl.gz"
    greedy = ["--beam-size=1", "--batch-size=8", "--out", tmp_path / "ours.jsonl"]
    command = [
        sys.executable,
        "-m",
        "pegasus_jax",
        "summarize",
        "--checkpoint",
        name,
        file,
        *greedy,
    ]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, check=True)
    rows, found = read_rows(file), {}
    for dtype in ("float32", "int8"):
        flags = ["--format=ctranslate2", f"--dtype={dtype}", "--out", tmp_path / dtype]
        (result,) = run_job(["export", "--checkpoint", name, *flags])
        assert result.status == 0, result.err
        texts = [row["document"] for row in rows]
        found[dtype] = served(tmp_path / dtype, texts, beam_size=1, max_batch_size=8)
    expected = [row["summary"] for row in read_rows(tmp_path / "ours.jsonl")]
    scores = {key: rouge(x, [row["references"] for row in rows]) for key, x in found.items()}
    print(scores, {key: sum(map(str.__eq__, x, expected)) for key, x in found.items()})
    assert found["float32"] == expected
    np.testing.assert_allclose(scores["int8"], scores["float32"], atol=1)
