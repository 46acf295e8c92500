"""Exported folders, as Transformers' Auto classes load them."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers

from benchmarks import parity
from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.families import pegasus
from pegasus_jax.inference.summarizer import Summarizer
from pegasus_jax.interop.generation import generation_settings, read_generation, write_generation
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.text.ids import PEGASUS_IDS
from tests.interop.foreign import (
    copy_without,
    random_ids,
    save_ours,
    save_peer,
    small_peer,
    weights_at,
)
from tests.interop.peers import transformers_logits
from tests.model import reference
from tests.model.support import BIASED, MODEL, RELEASED, random_weights
from tests.texts import documents, pairs

MODELS = {
    "plain": dataclasses.replace(MODEL, logit_bias=False),
    "biased": BIASED,
    "released": dataclasses.replace(RELEASED, layer_norm_epsilon=1e-5),
}


@pytest.fixture
def export(command, vocabulary, tmp_path):
    def run(model, **facts):
        model = dataclasses.replace(model, vocab_size=vocabulary.size)
        weights = random_weights(model)
        ours = save_ours(tmp_path / "ours", weights, model, vocabulary, **facts)
        return (
            model,
            weights,
            command("export", "--checkpoint", ours, "--out", tmp_path / "out").err,
        )

    return run


@pytest.mark.parametrize("name", MODELS)
def test_transformers_gives_our_logits_and_the_model_comes_back(export, tmp_path, name):
    model, weights, _ = export(MODELS[name], input_length=20, target_length=30, language="de")
    peer, problems = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(problems.values())
    inputs, targets = (random_ids(model.vocab_size, [length]) for length in (20, 30))
    np.testing.assert_allclose(
        reference.log_softmax(transformers_logits(peer, inputs, targets)[0]),
        reference.log_probabilities(weights, model, inputs[0], targets[0, :-1]),
        rtol=0,
        atol=1e-4,
    )

    # Saved once more by Transformers, which leaves only tokenizer.json of the vocabulary.
    peer.save_pretrained(tmp_path / "again")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "again")
    for folder in (tmp_path / "out", tmp_path / "again"):
        about = open_checkpoint(folder).about
        assert (about.model, digest(weights_at(folder))) == (model, digest(weights))
        assert (about.input_length, about.target_length, about.language) == (20, 30, "de")


def test_export_says_what_is_not_exact(export):
    notes = export(RELEASED, decoder_trained=False)[2]
    for words in ("newlines", "length penalty", "epsilon", "untied", "frequencies", "MLM"):
        assert words in notes


def test_an_untrained_decoder_comes_back_as_such_until_transformers_trains_it(export, tmp_path):
    export(MODEL, decoder_trained=False)
    out = tmp_path / "out"
    assert not open_checkpoint(out).about.decoder_trained
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(out)
    for name, step in (("saved", 0), ("trained", 0.01)):
        peer.model.decoder.layers[0].self_attn.q_proj.weight.data += step
        peer.save_pretrained(copy_without(out, tmp_path / name, "model.safetensors"))
        assert open_checkpoint(tmp_path / name).about.decoder_trained == (name == "trained")


def test_export_is_quiet_about_the_rest_and_overwrites_nothing(export, command, tmp_path):
    notes = export(MODEL, decoding=DecodingConfig(length_penalty="transformers"))[2]
    assert notes.count("note:") == 1
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert len({file.stat().st_mode for file in before}) == 1
    for out in (tmp_path / "out", tmp_path / "out" / "config.json"):
        arguments = ["--checkpoint", tmp_path / "ours", "--out", out]
        assert "nothing is overwritten" in command("export", *arguments, status=2).err
    assert before == {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize(
    "settings",
    [
        {"beam_size": 4, "alpha": 0.6, "early_stopping": "never", "force_end": True},
        {"min_length": 3, "no_repeat_ngram_size": 2},
        {"temperature": 0.7, "top_k": 0, "top_p": 0.9},
    ],
)
def test_generation_settings_come_back(settings):
    base = {"length_penalty": "transformers", "alpha": 1.0, "max_length": 9}
    decoding = DecodingConfig(**base | settings)
    written = transformers.GenerationConfig(**write_generation(decoding, 30, MODEL, PEGASUS_IDS))
    written.validate(strict=True)
    assert read(json.loads(written.to_json_string())) == (decoding, {})


def read(generation, **config):
    return read_generation(
        generation_settings(config, generation), pegasus.FAMILY.transformers, PEGASUS_IDS
    )


def test_sampling_takes_transformers_defaults_and_no_beam():
    decoding, _ = read({"do_sample": True})
    assert (decoding.temperature, decoding.top_k, decoding.top_p) == (1, 50, 1)
    assert read({"temperature": 0.5, "typical_p": 0.5}) == (read({})[0], {})
    decoding, unfollowed = read({"do_sample": True, "num_beams": 4})
    assert (decoding.beam_size, decoding.temperature, *unfollowed) == (4, 0, "temperature")


def test_the_tasks_settings_lie_between_the_config_and_the_generation_config():
    config = {"num_beams": 1, "max_length": 20, "min_length": 2}
    config["task_specific_params"] = {"summarization": {"num_beams": 4, "max_length": 200}}
    old, tuned = (read(each, **config)[0] for each in (None, {"max_length": 16}))
    assert (old.beam_size, old.max_length, old.min_length) == (4, 199, 2)
    assert (tuned.beam_size, tuned.max_length, tuned.min_length) == (4, 15, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end_bias", "settings"),
    [
        (30, {"min_length": 5, "max_length": 12}),
        (30, {"min_new_tokens": 5, "max_new_tokens": 12}),
        (-30, {"max_new_tokens": 7, "forced_eos_token_id": None}),
        (-30, {"max_length": 8, "num_beams": 3, "no_repeat_ngram_size": 2}),
    ],
)
def test_imported_settings_decode_as_generate_does(vocabulary, tmp_path, end_bias, settings):
    """An end that is always or never wanted shows a length that is off by one."""
    peer = small_peer(vocabulary)
    peer.final_logits_bias[0, :107] = -100  # No special id and no newline, which decode to nothing.
    peer.final_logits_bias[0, 1] = end_bias
    peer.generation_config.update(**settings)
    texts = documents(3, sentences=(1, 1))
    rows = [torch.tensor([[*vocabulary.encode(text), 1]]) for text in texts]
    expected = [vocabulary.decode(peer.generate(row)[0].tolist()).strip() for row in rows]
    assert all(expected)
    assert (
        Summarizer(save_peer(peer, vocabulary, tmp_path), long_documents="cut").summarize(texts)
        == expected
    )


@pytest.mark.slow
def test_a_trained_model_generates_the_same(micro):
    texts = [row["document"] for row in pairs(40, seed=5)]
    found = parity.compare(micro.finetuned, texts)
    assert found["ids"] == {"same": 40}
    for search in ("greedy", "beam_8"):
        assert found[search]["same"] == 40
        assert found[search]["distinct_summaries"] > 3
