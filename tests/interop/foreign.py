"""Small models in Transformers' format, saved by Transformers, and our logits for any source."""

import json
import shutil

import jax.numpy as jnp
import numpy as np

from pegasus_jax.checkpoints.checkpoint import Description
from pegasus_jax.checkpoints.saver import Saver
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.loading.weights import load_weights
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import bind
from pegasus_jax.runtime.paths import as_path
from tests.model.support import mesh_of, run

SMALL = {
    "d_model": 16,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "max_position_embeddings": 64,
    "activation_function": "relu",
    "scale_embedding": True,
}


def small_peer(vocabulary, **settings):
    from tests.interop.peers import random_transformers_model

    return random_transformers_model(SMALL | {"vocab_size": vocabulary.size} | settings)


def save_peer(peer, vocabulary, folder, **options):
    peer.save_pretrained(folder, **options)
    (folder / "spiece.model").write_bytes(vocabulary.model)
    return folder


def copy_without(source, folder, *names):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*names))


def update_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def save_ours(folder, weights, model, vocabulary, **facts):
    facts = {
        "step": 7,
        "language": "en",
        "input_length": 40,
        "target_length": 12,
        "decoding": DecodingConfig(),
        "decoder_trained": True,
        "origin": [],
        "run": {},
    } | facts
    saver = Saver()
    about = Description(model=model, vocabulary=vocabulary, **facts)
    saver.save(as_path(folder), {"weights": weights}, about, keep=lambda steps: steps)
    saver.wait()
    return folder


def weights_at(name, mesh=None):
    return load_weights(open_checkpoint(name), mesh or mesh_of())


def random_ids(size, lengths, seed=0):
    """Rows of these lengths, ended and padded."""
    rng = np.random.default_rng(seed)
    rows = np.zeros((len(lengths), max(lengths)), np.int32)
    for row, length in zip(rows, lengths, strict=True):
        row[:length] = [*rng.integers(105, size, length - 1), 1]
    return rows


def our_logits(name, inputs, targets, mesh=None):
    config, mesh = open_checkpoint(name).about.model, mesh or mesh_of()
    runtime = Runtime.resolve(ComputeConfig(), mesh)

    def features(ids):
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        return jnp.asarray(ids), jnp.asarray(ids != 0, jnp.int32), jnp.asarray(positions)

    def forward(weights):
        model, source = bind(config, weights), features(inputs)
        encoded = model.encode(*source, runtime)
        states = model.decode(*features(targets), encoded, source[1], runtime)
        table, bias = model.output_weights(runtime)
        return model.for_logits(states) @ table.T + (0 if bias is None else bias)

    return run(forward, weights_at(name, mesh))
