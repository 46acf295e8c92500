"""Encoding in overlapping chunks. The oracle is the dense model, on one chunk at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pegasus_jax.errors import UserError
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.family import family_named
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import bind
from tests.model.support import MODEL, assert_trees_close, mesh_of, random_weights, run
from tests.model.test_blocks import batch_of, differentiate
from tests.model.test_flops import traced_flops

pytestmark = pytest.mark.medium

SIZE, MARGIN, STRIDE = 16, 2, 12
CHUNKED = dataclasses.replace(MODEL, chunk_size=SIZE)


def encoder_of(model, weights):
    runtime = Runtime.resolve(ComputeConfig(), mesh_of(1, 1, 1))

    @jax.jit
    def encode(weights, ids):
        real = (ids > 0).astype(jnp.int32)
        return bind(model, weights).encode(ids, real, real * jnp.arange(ids.shape[1]), runtime)

    def states(documents, row):
        ids = np.array([np.pad(x, (0, row - len(x))) for x in documents])
        return np.asarray(encode(weights, ids))

    return states


def chunk_by_chunk(dense, document):
    states, start = [], 0
    while len(states) < len(document):
        chunk = document[start : start + SIZE]
        end = len(chunk) if start + SIZE >= len(document) else SIZE - MARGIN
        states.extend(dense([chunk], SIZE)[0, len(states) - start : end])
        start += STRIDE
    return np.array(states)


@pytest.mark.parametrize(
    ("family", "own"), [("pegasus", {}), ("bart", {"learned_positions": SIZE}), ("t5", {})]
)
def test_a_token_has_the_state_that_its_chunk_alone_gives_it_in_any_row(family, own):
    dense = dataclasses.replace(MODEL, family=family, **{**family_named(family).defaults, **own})
    weights = random_weights(dense)
    ours = encoder_of(dataclasses.replace(dense, chunk_size=SIZE), weights)
    oracle, rng = encoder_of(dense, weights), np.random.default_rng(0)
    documents = [rng.integers(105, 131, length) for length in range(1, 46)]
    expected = [chunk_by_chunk(oracle, document) for document in documents]
    for row in 9, 28, 45, 70:
        found = ours(documents[:row], row)
        assert np.isfinite(found).all()
        for states, wanted in zip(found, expected, strict=False):
            np.testing.assert_allclose(states[: len(wanted)], wanted, 0, 2e-5)


@pytest.mark.parametrize(
    "layout",
    [
        {"mesh": (2, 2, 2), "attention": "plain", "remat": "save_attention"},
        pytest.param({"attention": "splash", "mesh": (2, 1, 2)}, marks=pytest.mark.slow),
        pytest.param({"attention": "cudnn"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_kernels_meshes_and_padding_leave_the_gradients_alone(layout):
    weights, lengths = random_weights(MODEL), [31, 17, 3]
    found = run(differentiate(CHUNKED, **layout), weights, batch_of(lengths, 60))[0]
    assert_trees_close(found, run(differentiate(CHUNKED), weights, batch_of(lengths))[0], 1e-4)


@pytest.mark.parametrize("length", [11, 16, 17, 52])
def test_the_counted_work_is_the_traced_work(length):
    traced = jax.make_jaxpr(differentiate(CHUNKED))(random_weights(MODEL), batch_of([length]))
    masked_half = 6 * 4 * MODEL.decoder_layers * 5**2 * MODEL.hidden_size
    counted = training_flops(CHUNKED, 4, {"inputs": length, "targets": 5})
    assert counted == traced_flops(traced.jaxpr) - masked_half


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chunk_size": 7}, "from 8 to 16,384"),
        ({"chunk_size": 65, "learned_positions": 64}, "from 8 to 64"),
        ({"chunk_size": 64, "block_size": 64}, "would do both"),
    ],
)
def test_impossible_chunks_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(**settings)
