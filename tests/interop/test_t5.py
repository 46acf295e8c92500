"""T5, v1.1 and mT5 with random weights, against Transformers, and through every command."""

import json

import ctranslate2
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from pegasus_jax import Summarizer
from pegasus_jax.decoding import batches
from pegasus_jax.errors import UserError
from pegasus_jax.loading.conversion import export_model
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.runtime.paths import as_path
from pegasus_jax.training.config import OptimizerConfig
from tests.interop import barts
from tests.interop.foreign import copy_without, update_json
from tests.interop.t5s import FORMS, save_small_t5
from tests.interop.test_serving import served
from tests.jobs import metrics, outcome
from tests.model.support import mesh_of
from tests.texts import documents, pairs, read_rows

TEXTS = documents(12, seed=3, sentences=(2, 12))
ROWS = [{"document": text, "summary": text[:60]} for text in TEXTS[:4]]
PREFIX = "tell: "
TASK = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}


@pytest.fixture(scope="module", params=FORMS)
def any_t5(request, tmp_path_factory):
    return save_small_t5(tmp_path_factory.mktemp("t5"), request.param)


@pytest.fixture(scope="module")
def flan(tmp_path_factory):
    """With its prefix and settings where the released ones have them."""
    folder = save_small_t5(tmp_path_factory.mktemp("flan"), "v1.1")
    task = TASK | {"prefix": PREFIX, "max_length": 20}
    update_json(folder / "config.json", task_specific_params={"summarization": task})
    return folder


def generated(folder, texts, **settings):
    return barts.generate(folder, [PREFIX + text for text in texts], **settings)


def test_logits_equal_those_of_transformers_before_and_after_export(any_t5, tmp_path):
    assert barts.largest_logit_error(any_t5, ROWS, mesh_of(1, 2, 2), relative=True) < 1e-5
    export_model(any_t5, as_path(out := tmp_path / "out"))
    assert barts.largest_logit_error(any_t5, ROWS, loaded=barts.load(out), relative=True) < 1e-5
    assert open_checkpoint(out).about.model == open_checkpoint(any_t5).about.model
    np.testing.assert_equal(
        *(safetensors.numpy.load_file(each / "model.safetensors") for each in (out, any_t5))
    )
    # Transformers 4 knows only this key, for both the table and the scale.
    config = json.loads((out / "config.json").read_text())
    assert config["tie_word_embeddings"] == (config["feed_forward_proj"] == "relu")


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_config_from_before_transformers_5_is_read(flan, tmp_path, is_tied):
    file = copy_without(flan, tmp_path / "old") / "config.json"
    newer = "scale_decoder_outputs", "tie_word_embeddings", "dense_act_fn", "is_gated_act"
    config = {key: x for key, x in json.loads(file.read_text()).items() if key not in newer}
    file.write_text(json.dumps(config | ({} if is_tied else {"tie_word_embeddings": False})))
    assert open_checkpoint(file.parent).about.model.scale_output == is_tied
    assert barts.largest_logit_error(file.parent, ROWS, relative=True) < 1e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "umt5"),
        ("feed_forward_proj", "gated-silu"),
        ("dense_act_fn", "gelu"),
        ("is_gated_act", False),
        ("layer_norm_epsilon", "small"),
        ("d_kv", 0),
    ],
)
def test_settings_that_cannot_come_along_are_named(flan, tmp_path, key, value):
    folder = copy_without(flan, tmp_path / "model", "model.safetensors")
    update_json(folder / "config.json", **{key: value})
    with pytest.raises(UserError, match=f"Cannot use {folder}. .*{key}"):
        open_checkpoint(folder)


@pytest.mark.medium
def test_beams_equal_those_of_generate_while_slots_and_rows_are_used_again(flan, monkeypatch):
    monkeypatch.setattr(batches, "FEWEST_SLOTS", 8)
    expected = generated(flan, TEXTS, **TASK, max_length=20, suppress_tokens=[0])
    assert Summarizer(flan, batch_size=3, long_documents="cut").summarize(TEXTS) == expected
    assert len(set(expected)) > 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [OptimizerConfig(0.001), OptimizerConfig(0.003, name="adamw")], ids=lambda x: x.name
)
def test_twenty_losses_equal_those_of_pytorch(flan, config):
    """At higher rates, rounding grows with each step of Adafactor."""
    batches = [pairs(4, seed) for seed in range(20)]
    ours, theirs = barts.losses_of_both(flan, batches, config, (40, 12))
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)
    assert ours[-1] < ours[0] - 0.3


@pytest.mark.medium
def test_ctranslate2_has_the_log_probabilities_of_transformers(any_t5, command, tmp_path):
    command("export", "--checkpoint", any_t5, "--format=ctranslate2", "--out", tmp_path / "out")
    tokenizer, peer = barts.load(any_t5)
    inputs = tokenizer(TEXTS[0], text_target=TEXTS[0][:60], return_tensors="pt")
    with torch.no_grad():
        expected = peer(**inputs).logits[0].log_softmax(-1).gather(1, inputs.labels.T)[:, 0]
    spell = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").convert_ids_to_tokens
    tokens = [spell(inputs.input_ids[0])], [spell(inputs.labels[0, :-1])]
    (found,) = ctranslate2.Translator(str(tmp_path / "out")).score_batch(*tokens)
    np.testing.assert_allclose(found.log_probs, expected, atol=1e-4)


@pytest.mark.slow
def test_from_gap_sentences_through_a_resumed_finetuning_to_both_exports(
    flan, micro, command, tmp_path
):
    pre = ["pretrain", "--data", micro.corpus, "--init-from", flan, "--eval-every", 0]
    pre += ["--input-length", 64, "--target-length", 32]
    command(*pre, "--workdir", tmp_path / "pre", "--steps", 30, "--batch-size", 8)
    losses = [row["loss"] for row in metrics(tmp_path / "pre")]
    assert losses[-1] < losses[0] - 0.3

    tune = [*micro.finetune, "--init-from", tmp_path / "pre", "--mesh", "data=2,fsdp=2,tensor=2"]
    tune += ["--eval-every", 20, "--learning-rate", 0.03]
    for workdir, steps in (("whole", 40), ("resumed", 20), ("resumed", 40)):
        command(*tune, "--workdir", tmp_path / workdir, "--steps", steps)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")

    run, texts = ["--checkpoint", tmp_path / "whole"], [x["document"] for x in pairs(20, seed=1)]
    command("export", *run, "--out", tmp_path / "out")
    command("export", *run, "--format=ctranslate2", "--out", tmp_path / "served")
    command("summarize", *run, micro.held_out, "--out", tmp_path / "summaries.jsonl")
    found = [row["summary"] for row in read_rows(tmp_path / "summaries.jsonl")]
    assert found == generated(tmp_path / "out", texts) == served(tmp_path / "served", texts)
    assert any(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--lora-rank=4", "--gin.Lora.targets=['query', 'gate']", "--learning-rate=0.03"],
        ["--candidates=2", "--learning-rate=0.03"],
        ["--keep-encoder-layers", 0, 2, "--keep-decoder-layers=1", "--learning-rate=0.03"],
        ["--gin.Optimizer.name='muon'", "--learning-rate=0.01"],
    ],
    ids=lambda flags: flags[0],
)
def test_each_method_trains_a_model_that_transformers_runs(flan, micro, command, tmp_path, flags):
    run = [*micro.finetune, "--init-from", flan, "--workdir", tmp_path / "run", "--eval-every=0"]
    command(*run, *flags, "--steps=12", "--gin.Optimizer.warmup_steps=0")
    losses = [row["loss"] for row in metrics(tmp_path / "run")]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
    command("export", "--checkpoint", tmp_path / "run", "--out", tmp_path / "out")
    loaded = barts.load(tmp_path / "out")
    assert barts.largest_logit_error(tmp_path / "run", ROWS, loaded=loaded, relative=True) < 1e-5


@pytest.mark.slow
def test_one_from_nothing_with_a_vocabulary_of_its_own_is_exported(micro, command, tmp_path):
    sizes = {
        "hidden_size": 16,
        "ffn_size": 24,
        "heads": 2,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    run = ["pretrain", "--data", micro.corpus, "--model=t5_small", "--workdir", tmp_path / "run"]
    run += [f"--gin.Model.{name}={size}" for name, size in sizes.items()]
    command(*run, "--objective=span_corruption", "--input-length=64", "--steps=2", "--eval-every=0")
    command("export", "--checkpoint", tmp_path / "run", "--out", tmp_path / "out")
    assert isinstance(barts.load(tmp_path / "out")[1], transformers.T5ForConditionalGeneration)
    assert barts.largest_logit_error(tmp_path / "out", ROWS, relative=True) < 1e-5
    assert barts.load(tmp_path / "out")[1].generation_config.suppress_tokens == [0, *range(2, 105)]


@pytest.mark.parametrize(
    ("size", "released"), [("small", 60_506_624), ("base", 222_903_552), ("large", 737_668_096)]
)
def test_the_sizes_are_those_of_the_released_models(command, size, released):
    flags = [f"--model=t5_{size}", "--tpu=v5e-64", "--rough", "--json"]
    facts = command("plan", *flags).json
    width = {"small": 512, "base": 768, "large": 1024}[size]
    assert facts["parameters"] + (32_128 - 32_103) * width == released
