import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pegasus_jax import register_optimizer
from pegasus_jax.errors import UserError
from pegasus_jax.model.config import NO_LORA, LoraConfig
from pegasus_jax.model.weights import by_name
from pegasus_jax.training.config import OptimizerConfig
from pegasus_jax.training.optimizer import apply_gradients, initial_moments, learning_rate
from pegasus_jax.training.step import abstract_state, check_trainable, count_trained
from tests.model.support import MODEL, assert_trees_close, compile_quickly, mesh_of, random_weights

ENDING = {"learning_rate": 2.0, "warmup_steps": 4, "flat_steps": 1, "decay_steps": 11}


@pytest.mark.parametrize(
    ("config", "rates"),
    [
        (OptimizerConfig(), {1: 0.01, 10_000: 0.01, 40_000: 0.005, 1_000_000: 0.001}),
        (OptimizerConfig(1.0, warmup_steps=10, flat_steps=100), {1: 0.1, 10: 1, 100: 1, 400: 0.5}),
        (OptimizerConfig(1.0, warmup_steps=100, flat_steps=10), {50: 0.5, 100: 1, 400: 0.5}),
        (OptimizerConfig(2.0, 4, schedule="constant"), {1: 0.5, 4: 2, 1_000_000: 2}),
        (OptimizerConfig(**ENDING, schedule="linear"), {2: 1, 4: 2, 6: 1.5, 11: 0.25, 12: 0}),
        (OptimizerConfig(**ENDING, schedule="cosine"), {4: 2, 6: 1 + 0.5**0.5, 8: 1, 12: 0}),
        (OptimizerConfig(**ENDING, schedule="linear", final_share=0.1), {8: 1.1, 99: 0.2}),
        (OptimizerConfig(**ENDING, schedule="cosine", final_share=0.1), {8: 1.1, 99: 0.2}),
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
        {"weight_decay": -0.1},
        {"clip_norm": 0.0},
        {"decay_steps": 0},
        {"final_share": 1.5},
        {"options": {"weight_decay": 0.1}, "name": "adamw"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=f"Optimizer.{next(iter(settings))} is"):
        OptimizerConfig(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.01},
        {"options": {"b1": 0.8}},
        {"decay_exponent": 0.7, "name": "adamw"},
        {"flat_steps": 5, "schedule": "constant"},
        {"decay_steps": 5},
        {"final_share": 0.1, "schedule": "constant"},
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings):
    with pytest.raises(UserError, match=f"Optimizer.{next(iter(settings))} would do nothing"):
        OptimizerConfig(**settings)


def widening(rate):
    def update(gradients, state, weights):
        return gradients, state + 0.5

    return optax.GradientTransformation(lambda _: jnp.int32(0), update)


register_optimizer("widening", widening)
register_optimizer("injected", optax.inject_hyperparams(optax.adam))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "adam"}, "Did you mean 'adamw'"),
        ({"name": "optax.loin"}, "Did you mean 'optax.lion'"),
        ({"name": "adamw", "options": {"beta1": 0.8}}, "TypeError.*beta1"),
        ({"name": "optax.sgd", "weight_decay": 0.1}, "TypeError.*weight_decay"),
        ({"name": "optax.lbfgs"}, "needs only gradients and weights"),
        ({"name": "optax.constant_schedule"}, "must return an Optax transformation"),
        ({"name": "widening"}, "changes the shape or type of state"),
        ({"name": "injected"}, "keeps the learning rate in its state"),
        ({"frozen": ("encodr",)}, "'encodr', which matches nothing.*Did you mean 'encoder'"),
        ({"frozen": ("enc",)}, "matches nothing"),
        ({"frozen": ("*",)}, "leaves nothing to train"),
    ],
)
def test_what_could_not_train_is_refused_beforehand(settings, message):
    with pytest.raises(UserError, match=message):
        check_trainable(MODEL, OptimizerConfig(**settings), NO_LORA)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        *((name, optax.sgd, "is taken") for name in ("adafactor", "adamw", "optax.mine")),
        ("made", optax.sgd(0.1), "must be a function"),
    ],
)
def test_a_wrong_registration_is_refused(name, make, message):
    with pytest.raises(UserError, match=message):
        register_optimizer(name, make)


def one_step(config, gradients):
    weights = {"kernel": np.float32([1, 1]), "bias": np.float32([1])}
    moments = initial_moments(config, weights)
    gradients = {"kernel": np.float32(gradients[:2]), "bias": np.float32(gradients[2:])}
    moved = apply_gradients(config, jnp.int32(0), weights, gradients, moments)[0]
    return [*moved["kernel"].tolist(), *moved["bias"].tolist()]


@pytest.mark.parametrize(("limit", "share"), [(None, 1), (14.0, 1), (6.5, 0.5)])
def test_clipping_goes_by_the_norm_of_all_gradients(limit, share):
    moved = one_step(OptimizerConfig(0.1, name="optax.sgd", clip_norm=limit), [3, 4, 12])
    assert moved == pytest.approx([1 - 0.1 * share * each for each in (3, 4, 12)], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "decay", "expected"),
    [
        ("adamw", 0.5, [0.95, 0.95, 1]),
        ("optax.lion", 0.5, [0.95] * 3),
        ("optax.lion", 0.0, [1] * 3),  # Optax's own default is not 0.
    ],
)
def test_the_weight_decay_is_the_setting(name, decay, expected):
    moved = one_step(OptimizerConfig(0.1, name=name, weight_decay=decay), [0, 0, 0])
    assert moved == pytest.approx(expected, abs=1e-7)


def test_state_exists_only_for_what_is_trained_and_is_split_as_that_is():
    mesh, frozen = mesh_of(1, 4, 2), ("encoder", "cross_*/norm", "*bias")
    config = OptimizerConfig(name="adamw", frozen=frozen)
    state = abstract_state(MODEL, mesh, config)
    trained = {
        name: leaf
        for name, leaf in by_name(state["weights"]).items()
        if not (name.startswith("encoder") or name.endswith(("bias", "cross_attention/norm/scale")))
    }
    assert count_trained(MODEL, config, NO_LORA) == sum(leaf.size for leaf in trained.values())
    adapted = abstract_state(MODEL, mesh, OptimizerConfig(name="adamw"), LoraConfig(2))
    for whole, expected in (state, trained), (adapted, by_name(adapted["adapter"])):
        assert not all(leaf.sharding.is_fully_replicated for leaf in expected.values())
        moments = whole["optimizer"]["state"]["0"]
        assert by_name(moments["mu"]) == by_name(moments["nu"]) == expected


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


def test_muon_orthogonalizes_each_layers_matrix_apart():
    rng = np.random.default_rng(0)
    shapes = {"kernel": (2, 8, 32), "bias": (2, 32), "embedding": (9, 8)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    gradients = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    gradients["kernel"][1] *= 1000
    config = OptimizerConfig(0.01, name="muon", weight_decay=0.5)
    moments = initial_moments(config, weights)
    moved = apply_gradients(config, jnp.int32(0), weights, gradients, moments)[0]
    for after, gradient in zip(moved["kernel"], np.float64(gradients["kernel"]), strict=True):
        left, values, right = np.linalg.svd(gradient, full_matrices=False)
        values /= np.linalg.norm(values)
        for _ in range(5):  # The published Newton-Schulz polynomial.
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        expected = 1 - 0.01 * (0.2 * 32**0.5 * left * values @ right + 0.5)
        np.testing.assert_allclose(after, expected, atol=1e-6)
    for name in ("bias", "embedding"):  # Adam's first step is against the sign, with no decay.
        steps = (1 - moved[name]) / np.sign(gradients[name])
        np.testing.assert_allclose(steps, steps.mean(), rtol=1e-3)
        assert 0.01 <= steps.mean() < 0.02
