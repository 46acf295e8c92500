"""PEGASUS-X against Transformers, on random weights that Transformers draws and saves."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from pegasus_jax import Summarizer
from pegasus_jax.data.packing import Example, Layout, pack_all
from pegasus_jax.interop.transformers_weights import write_tensors
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import loss_gradients
from tests.interop import barts
from tests.interop.foreign import (
    SMALL,
    our_logits,
    random_ids,
    save_ours,
    save_peer,
    update_json,
    weights_at,
)
from tests.interop.peers import transformers_logits
from tests.model.support import mesh_of, random_weights, run
from tests.texts import documents


def make_peer(vocabulary, spread=0.25, **settings):
    usual = {"vocab_size": vocabulary.size, "block_size": 8, "num_global_tokens": 3}
    config = transformers.PegasusXConfig(**SMALL | usual | settings)
    peer = transformers.PegasusXForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in peer.named_parameters():
            tensor.normal_(float(name.endswith("norm.weight")), spread, generator=generator)
    return peer.eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory, vocabulary):
    return save_peer(make_peer(vocabulary), vocabulary, tmp_path_factory.mktemp("pegasus_x"))


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({}, [37, 16, 5, 2]),
        ({"stagger_local_blocks": False, "num_global_tokens": 1, "block_size": 7}, [3, 22]),
        pytest.param(
            {"block_size": 512, "num_global_tokens": 128}, [2500, 1281, 30], marks=pytest.mark.slow
        ),
    ],
    ids=["staggered", "unstaggered", "released"],
)
@pytest.mark.medium
def test_logits_and_gradients_match(vocabulary, tmp_path, settings, lengths):
    peer = make_peer(vocabulary, **settings)
    save_peer(peer, vocabulary, tmp_path)
    peer.double()  # In fp32, its sinusoids lose digits at late positions.
    inputs = random_ids(vocabulary.size, lengths)
    targets = random_ids(vocabulary.size, [6, 2, 4, 3][: len(lengths)], seed=1)
    error = our_logits(tmp_path, inputs, targets) - transformers_logits(peer, inputs, targets)
    assert np.abs(error[targets != 0]).max() < 1e-5

    ids, labels = torch.tensor(inputs).long(), torch.tensor(targets).long()
    peer(ids, attention_mask=ids != 0, labels=labels.masked_fill(labels == 0, -100)).loss.backward()
    examples = (Example(x[x != 0], y[y != 0]) for x, y in zip(inputs, targets, strict=True))
    (batch,) = pack_all(examples, Layout(len(lengths), max(lengths), 6, pack=False))
    model, runtime = (
        open_checkpoint(tmp_path).about.model,
        Runtime.resolve(ComputeConfig(), mesh_of()),
    )
    gradients, _ = run(
        lambda weights: loss_gradients(model, weights, batch, None, StepConfig(0), runtime),
        weights_at(tmp_path),
    )
    ours = write_tensors(gradients, model, 0)
    theirs = {name: tensor.grad.numpy() for name, tensor in peer.named_parameters()}
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        rows = slice(name == "model.shared.weight", None)  # PyTorch skips the pad id's look-ups.
        scale = np.abs(expected).max()
        np.testing.assert_allclose(ours[name][rows], expected[rows], 0, 1e-4 * scale, err_msg=name)


def test_beam_search_writes_the_same(vocabulary, tmp_path, command):
    peer = make_peer(vocabulary, spread=0.5, max_position_embeddings=300)
    for layer in peer.model.decoder.layers:  # So that the summaries depend on the documents.
        layer.encoder_attn.out_proj.weight.data *= 8
    peer.generation_config.update(
        num_beams=4, max_length=12, length_penalty=0.8, no_repeat_ngram_size=2
    )
    command(
        "export",
        "--checkpoint",
        save_peer(peer, vocabulary, tmp_path / "in"),
        "--out",
        tmp_path / "out",
    )
    texts = documents(12, sentences=(1, 14))
    ours = Summarizer(tmp_path / "in", long_documents="cut").summarize(texts)
    assert ours == barts.generate(tmp_path / "out", texts)
    assert len(set(ours)) > 6


def test_import_and_export_give_back_every_tensor(saved, tmp_path, command):
    command("import", saved, "--out", tmp_path / "ours")
    command("export", "--checkpoint", tmp_path / "ours", "--out", tmp_path / "back")
    before, after = (
        safetensors.numpy.load_file(folder / "model.safetensors")
        for folder in (saved, tmp_path / "back")
    )
    jax.tree.map(np.testing.assert_array_equal, after, before)
    config = json.loads((tmp_path / "back" / "config.json").read_text())
    assert [config[key] for key in ("model_type", "block_size", "num_global_tokens")] == [
        *("pegasus_x", 8, 3)
    ]


def test_lengths_left_from_a_dense_parent_or_meant_for_inputs_are_not_taken(vocabulary, tmp_path):
    save_peer(make_peer(vocabulary, max_position_embeddings=16384), vocabulary, tmp_path)
    update_json(tmp_path / "tokenizer_config.json", model_max_length=1024)
    for given, taken in (16384, None), (301, 300):
        update_json(tmp_path / "generation_config.json", max_length=given)
        about = open_checkpoint(tmp_path).about
        assert (about.input_length, about.decoding.max_length) == (16384, taken)
        assert about.target_length == (301 if taken else 256)


@pytest.mark.parametrize(
    "change",
    [{"position_frequencies": "transformers"}, {"attention_bias": True}, {"global_tokens": 0}],
    ids=str,
)
def test_export_names_what_transformers_cannot_hold(saved, vocabulary, tmp_path, command, change):
    model = dataclasses.replace(open_checkpoint(saved).about.model, **change)
    ours = save_ours(tmp_path / "ours", random_weights(model), model, vocabulary)
    err = command("export", "--checkpoint", ours, "--out", tmp_path / "out", status=2).err
    assert f"PEGASUS-X cannot have Model.{next(iter(change))}" in err
