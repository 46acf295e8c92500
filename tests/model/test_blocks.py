"""Attention in blocks. Transformers is its oracle, in tests/interop/test_pegasus_x.py."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pegasus_jax.data.packing import Example, Layout, pack_all
from pegasus_jax.errors import UserError
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.loss import on_shortest_rows
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import loss_gradients
from tests.model.support import MODEL, assert_trees_close, mesh_of, random_weights, run
from tests.model.test_flops import traced_flops

pytestmark = pytest.mark.medium

LONG = dataclasses.replace(MODEL, block_size=8, global_tokens=3, encoder_layers=3)


def batch_of(lengths, row=None):
    rng = np.random.default_rng(0)
    examples = [Example(*(rng.integers(105, 131, n) for n in (length, 4))) for length in lengths]
    return next(pack_all(examples, Layout(4, row or max(lengths), 5, pack=False)))


def differentiate(model, mesh=(1, 1, 1), shorter=(), **compute):
    runtime = Runtime.resolve(ComputeConfig(**compute), mesh_of(*mesh))

    def gradients(weights, batch):
        def of(rows):
            found = loss_gradients(model, weights, rows, None, StepConfig(0), runtime)
            return found, rows["inputs"].shape[1]

        return on_shortest_rows(of, batch, shorter)

    return gradients


@functools.cache
def plainly():
    return run(differentiate(LONG), random_weights(LONG), batch_of([21, 8, 3]))[0]


def test_one_block_without_globals_is_dense_attention():
    one_block = dataclasses.replace(MODEL, block_size=13, stagger_blocks=False)
    arguments = random_weights(MODEL), batch_of([13, 2, 7])
    dense, blocks = (run(differentiate(model), *arguments) for model in (MODEL, one_block))
    assert_trees_close(blocks, dense, 1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        {"mesh": (2, 2, 2), "attention": "plain", "remat": "save_attention"},
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                {"attention": "splash", "mesh": (2, 1, 2)},
                {"attention": "cudnn"},
                {"scan_layers": False, "mesh": (1, 4, 1)},
            )
        ),
    ],
    ids=str,
)
def test_kernels_meshes_and_scanning_change_nothing(layout):
    found = run(differentiate(LONG, **layout), random_weights(LONG), batch_of([21, 8, 3]))[0]
    assert_trees_close(found, plainly(), 1e-4)


def test_a_batch_takes_the_shortest_rows_that_hold_it_and_loses_nothing():
    gradients, weights = jax.jit(differentiate(LONG, shorter=(20, 21))), random_weights(LONG)
    found, length = gradients(weights, batch_of([21, 8, 3], row=50))
    assert length == 21
    assert_trees_close(found, plainly(), 1e-5)
    assert [gradients(weights, batch_of([2, n], row=50))[1] for n in (20, 22)] == [20, 50]


def test_the_counted_work_is_the_traced_work_and_is_linear():
    model = dataclasses.replace(LONG, stagger_blocks=False)
    counts = []
    for length in 16, 32, 48:
        traced = jax.make_jaxpr(differentiate(model))(random_weights(model), batch_of([length]))
        counts.append(training_flops(model, 4, {"inputs": length, "targets": 5}))
        masked_half = 6 * 4 * model.decoder_layers * 5**2 * model.hidden_size
        assert counts[-1] == traced_flops(traced.jaxpr) - masked_half
    assert counts[2] - counts[1] == counts[1] - counts[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_tokens": 4}, "Set Model.block_size too"),
        ({"stagger_blocks": False}, "Set Model.block_size too"),
        ({"block_size": 7}, "Make it even"),
        ({"block_size": -2}, "from 0 to 16,384"),
        ({"block_size": 8, "global_tokens": 10**9}, "from 0 to 16,384"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(**settings)
