"""However a step is laid out, it computes the same thing."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import abstract_weights, shardings_of
from pegasus_jax.runtime.sharding import batch_sharding
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.step import abstract_state, initial_state, loss_gradients, make_train_step
from tests.model import reference
from tests.model.support import (
    MODEL,
    assert_trees_close,
    compile_quickly,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)

pytestmark = pytest.mark.medium

SMOOTHING = 0.1
EXAMPLES = [random_examples(14, seed) for seed in range(3)]


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: tuple = (1, 1, 1)
    rows: int = 16
    per_row: int = 1
    microbatches: int = 1
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)
    dropout: float = 0.0

    @property
    def step_config(self):
        return StepConfig(self.dropout, SMOOTHING, self.microbatches)


LAYOUTS = {
    "data": Layout(mesh=(8, 1, 1)),
    "fsdp": Layout(mesh=(1, 8, 1)),
    "data_fsdp_tensor": Layout(mesh=(2, 2, 2)),
    "packed": Layout(rows=5, per_row=3),
    "unscanned": Layout(compute=ComputeConfig(scan_layers=False)),
    "accumulated": Layout(microbatches=4),
    "chunked": Layout(compute=ComputeConfig(loss_chunk_tokens=7)),
    "more_tensor_shards_than_heads": Layout(mesh=(1, 1, 8)),
    "six_devices": Layout(mesh=(1, 3, 2), rows=18),
    "three_devices": Layout(mesh=(1, 1, 3)),
    "sharded_and_accumulated": Layout(mesh=(2, 4, 1), microbatches=2),
    "gathered_for_every_pass": Layout(
        (2, 2, 1), microbatches=2, compute=ComputeConfig(remat="full", keep_gathered=False)
    ),
    "everything": Layout((2, 2, 2), 8, 2, 2, ComputeConfig(remat="full", loss_chunk_tokens=3)),
}
DROPOUT_LAYOUTS = {
    name: Layout(dropout=0.1, compute=ComputeConfig(remat=name))
    for name in ("save_matmuls", "save_attention", "full")
} | {
    "unscanned": Layout(dropout=0.1, compute=ComputeConfig(remat="full", scan_layers=False)),
    "sharded": Layout(dropout=0.1, mesh=(2, 2, 2)),
}


def each_of(layouts, quick):
    """Every layout is compiled anew, so all but the quick ones run with the slow tests."""
    cases = [
        pytest.param(layout, id=name, marks=() if name in quick else pytest.mark.slow)
        for name, layout in layouts.items()
    ]
    return pytest.mark.parametrize("layout", cases)


@functools.cache
def gradients_and_losses(layout):
    mesh = mesh_of(*layout.mesh)
    runtime = Runtime.resolve(layout.compute, mesh)

    def differentiate(weights, batch):
        return loss_gradients(
            MODEL,
            weights,
            batch,
            jax.random.key(0),
            layout.step_config,
            runtime,
        )

    shardings = shardings_of(abstract_weights(MODEL, mesh)), batch_sharding(mesh)
    batch = pack(EXAMPLES[0], layout.rows, layout.per_row)
    return run(jax.jit(differentiate, in_shardings=shardings), random_weights(MODEL), batch)


@functools.cache
def three_steps(layout):
    mesh = mesh_of(*layout.mesh)
    batches = [pack(examples, layout.rows, layout.per_row) for examples in EXAMPLES]
    state = initial_state({"weights": random_weights(MODEL)}, abstract_state(MODEL, mesh))
    step = make_train_step(MODEL, layout.compute, OptimizerConfig(), layout.step_config, mesh)
    step, history = compile_quickly(step, state, batches[0]), []
    for batch in batches:
        state, metrics = jax.block_until_ready(step(state, batch))
        history.append(metrics)
    return jax.device_get((state, history))


def test_loss_and_gradients_match_finite_differences_of_numpy():
    gradients, losses = gradients_and_losses(Layout())
    weights = jax.tree.map(np.float64, random_weights(MODEL))
    loss = reference.mean_loss(weights, MODEL, EXAMPLES[0], SMOOTHING)
    assert losses["targets"] == pytest.approx(loss, rel=1e-6)
    rng = np.random.default_rng(0)
    for weight, gradient in zip(*map(jax.tree.leaves, (weights, gradients)), strict=True):
        nudge = 1e-8 * rng.standard_normal(weight.shape)
        weight += nudge
        before, loss = loss, reference.mean_loss(weights, MODEL, EXAMPLES[0], SMOOTHING)
        error = abs(loss - before - np.vdot(gradient, nudge))
        assert error < 1e-4 * 1e-8 * np.linalg.norm(gradient)


def test_metrics_describe_the_batch():
    state, (first, *_) = three_steps(Layout())
    gradients, losses = gradients_and_losses(Layout())
    assert state["step"] == 3
    assert first == pytest.approx(
        {
            "loss": float(losses["targets"]),
            "gradient_norm": np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(gradients))),
            "learning_rate": 0.01,
            "examples": 14,
            "input_tokens": sum(len(example["inputs"]) for example in EXAMPLES[0]),
            "target_tokens": sum(len(example["targets"]) for example in EXAMPLES[0]),
        },
        rel=1e-6,
    )


@each_of(LAYOUTS, quick=["data", "fsdp", "data_fsdp_tensor", "packed", "unscanned", "chunked"])
def test_loss_and_gradients_agree(layout):
    assert_trees_close(gradients_and_losses(layout), gradients_and_losses(Layout()), 5e-6)


@each_of(LAYOUTS, quick=["data_fsdp_tensor", "accumulated"])
def test_optimizer_steps_agree(layout):
    (state, metrics), (expected, expected_metrics) = three_steps(layout), three_steps(Layout())
    assert_trees_close(metrics, expected_metrics, 2e-6)
    assert_trees_close(state["weights"], expected["weights"], 5e-6)
    assert_trees_close(state["optimizer"], expected["optimizer"], 2e-5)


@each_of(DROPOUT_LAYOUTS, quick=["full"])
def test_remat_scanning_and_the_mesh_change_nothing_even_with_dropout(layout):
    actual = gradients_and_losses(layout)
    assert_trees_close(actual, gradients_and_losses(Layout(dropout=0.1)), 5e-6)


@pytest.mark.parametrize(("mesh", "parts"), [((1, 1, 1), 1), ((2, 4, 1), 2)])
def test_bfloat16_is_close_to_float32_and_gives_float32_gradients(mesh, parts):
    layout = Layout(mesh, microbatches=parts, compute=ComputeConfig(dtype="bfloat16"))
    gradients, losses = gradients_and_losses(layout)
    expected, expected_losses = gradients_and_losses(Layout())
    assert losses["targets"] == pytest.approx(expected_losses["targets"], rel=2e-3)
    for got, wanted in zip(*map(jax.tree.leaves, (gradients, expected)), strict=True):
        assert got.dtype == np.float32
        assert 1e-4 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.1
