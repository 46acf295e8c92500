import functools

import jax
import numpy as np
import pytest

from pegasus_jax.errors import UserError
from pegasus_jax.training.optimizer import OptimizerConfig, apply_gradients, learning_rate
from pegasus_jax.training.step import abstract_state
from tests.model.support import MODEL, assert_trees_close, compile_quickly, mesh_of, random_weights


@pytest.mark.parametrize(
    ("config", "rates"),
    [
        (OptimizerConfig(), {1: 0.01, 10_000: 0.01, 40_000: 0.005, 1_000_000: 0.001}),
        (OptimizerConfig(1.0, warmup_steps=10, flat_steps=100), {1: 0.1, 10: 1, 100: 1, 400: 0.5}),
        (OptimizerConfig(1.0, warmup_steps=100, flat_steps=10), {50: 0.5, 100: 1, 400: 0.5}),
    ],
)
def test_schedule(config, rates):
    assert {step: float(learning_rate(config, step)) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 0.0},
        {"learning_rate": float("nan")},
        {"warmup_steps": -1},
        {"flat_steps": 0},
        {"decay_exponent": -0.8},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=f"Optimizer.{next(iter(settings))} is"):
        OptimizerConfig(**settings)


def published_adafactor(weight, gradients, rates, exponent):
    """Shazeer and Stern's algorithms 4 and 5, for one matrix or vector."""

    def rms(x):
        return np.sqrt(np.mean(x**2))

    weight, rows, columns, elements = weight.astype(np.float64), 0, 0, 0
    for step, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), start=1):
        decay, squared = 1 - step**-exponent, gradient.astype(np.float64) ** 2 + 1e-30
        if weight.ndim == 2:
            rows = decay * rows + (1 - decay) * squared.sum(1)
            columns = decay * columns + (1 - decay) * squared.sum(0)
            estimate = np.outer(rows, columns) / rows.sum()
            moments = {"rows": rows / len(columns), "columns": columns / len(rows)}
        else:
            estimate = elements = decay * elements + (1 - decay) * squared
            moments = {"elements": elements}
        update = gradient / np.sqrt(estimate)
        weight = weight - max(1e-3, rms(weight)) * rate * update / max(1, rms(update))
    return {"weight": weight, **moments}


def test_each_layer_follows_the_published_algorithm():
    config = OptimizerConfig(0.1, warmup_steps=2, flat_steps=2, decay_exponent=0.7)
    rates = [0.05, 0.1, 0.1 * (2 / 3) ** 0.5, 0.1 * (2 / 4) ** 0.5]
    rng = np.random.default_rng(0)

    def uneven(x):  # Layers of unlike sizes show up any statistic that is shared between them.
        return (x.T * 10 ** rng.uniform(-1, 1, len(x))).T.astype(np.float32)

    start = jax.tree.map(uneven, random_weights(MODEL))
    start["logit_bias"] *= 0
    history = [jax.tree.map(uneven, random_weights(MODEL, seed)) for seed in range(1, 5)]
    shapes = abstract_state(MODEL, mesh_of())["optimizer"]
    weights, moments = start, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    update = compile_quickly(functools.partial(apply_gradients, config), 0, start, start, moments)
    for done, gradients in enumerate(history):
        weights, moments = jax.device_get(update(done, weights, gradients, moments))

    def check(path, first, last, state, *gradients):
        for layer in range(len(first)) if "layers" in jax.tree_util.keystr(path) else [...]:
            expected = published_adafactor(first[layer], [g[layer] for g in gradients], rates, 0.7)
            actual = {name: x[layer] for name, x in {"weight": last, **state}.items()}
            assert_trees_close(actual, expected, 2e-6)

    jax.tree.map_with_path(check, start, weights, moments, *history)
