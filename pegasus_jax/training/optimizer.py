"""Adafactor with the paper's schedule, and its state as a plain dict.

The state mirrors the weights. In place of a matrix it holds the running mean squared gradient of
its `rows` and `columns`; in place of a vector, that of its `elements`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from pegasus_jax.errors import require
from pegasus_jax.model.weights import Weights

Moments = dict[str, Any]


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float = 0.01
    warmup_steps: int = 0
    flat_steps: int = 10000
    decay_exponent: float = 0.8

    def __post_init__(self) -> None:
        require(
            0 < self.learning_rate < float("inf"),
            f"Optimizer.learning_rate is {self.learning_rate}. Set it above 0, as in 0.01.",
        )
        require(
            self.warmup_steps >= 0,
            f"Optimizer.warmup_steps is {self.warmup_steps}. Set it to 0 (no warm-up) or more.",
        )
        require(
            self.flat_steps >= 1,
            f"Optimizer.flat_steps is {self.flat_steps}. Set it to 1 or more.",
        )
        require(
            0 < self.decay_exponent <= 1,
            f"Optimizer.decay_exponent is {self.decay_exponent}. Set it above 0 and at most 1; "
            "the paper uses 0.8.",
        )


def learning_rate(config: OptimizerConfig, step: jax.typing.ArrayLike) -> jax.Array:
    """The rate at a step, counted from 1."""
    step = jnp.asarray(step, jnp.float32)
    warmup = jnp.minimum(1, step / max(config.warmup_steps, 1))
    decay = jnp.minimum(1, jnp.sqrt(max(config.flat_steps, config.warmup_steps) / step))
    return config.learning_rate * warmup * decay


def abstract_moments(weights: Weights) -> Moments:
    """The state's shapes for sharded abstract weights. It starts as zeros."""

    def describe(path: jax.tree_util.KeyPath, weight: Any) -> Moments:
        def without(axis: int) -> jax.ShapeDtypeStruct:
            shape, spec = list(weight.shape), list(weight.sharding.spec)
            del shape[axis], spec[axis]
            sharding = NamedSharding(weight.sharding.mesh, PartitionSpec(*spec))
            return jax.ShapeDtypeStruct(shape, weight.dtype, sharding=sharding)

        if weight.ndim - _is_stacked(path) == 1:
            return {"elements": weight}
        return {"rows": without(-1), "columns": without(-2)}

    return jax.tree.map_with_path(describe, weights)


def apply_gradients(
    config: OptimizerConfig,
    steps_done: jax.Array,
    weights: Weights,
    gradients: Weights,
    moments: Moments,
) -> tuple[Weights, Moments]:
    rate = learning_rate(config, steps_done + 1)
    update_one = functools.partial(_update, config.decay_exponent, rate, steps_done)

    def update(path: jax.tree_util.KeyPath, *arguments: Any) -> tuple[jax.Array, Moments]:
        # Adafactor clips and scales an array as a whole, so each layer must be its own array.
        return (jax.vmap(update_one) if _is_stacked(path) else update_one)(*arguments)

    pairs = jax.tree.map_with_path(update, weights, gradients, moments)
    return (
        jax.tree.map(lambda _, pair: pair[0], weights, pairs),
        jax.tree.map(lambda _, pair: pair[1], weights, pairs),
    )


@functools.partial(jax.jit, static_argnums=0)  # Traced once for all arrays of one shape.
def _update(
    decay_exponent: float,
    rate: jax.Array,
    steps_done: jax.Array,
    weight: jax.Array,
    gradient: jax.Array,
    moments: Moments,
) -> tuple[jax.Array, Moments]:
    adafactor = optax.adafactor(rate, min_dim_size_to_factor=1, decay_rate=decay_exponent)
    if weight.ndim == 1:
        fields = {"elements": "v"}
    elif weight.shape[0] <= weight.shape[1]:
        fields = {"rows": "v_row", "columns": "v_col"}
    else:  # Optax's "row" is the shorter axis.
        fields = {"rows": "v_col", "columns": "v_row"}
    known = {field: moments[name] for name, field in fields.items()}
    state = optax.tree_utils.tree_set(adafactor.init(weight), count=steps_done, **known)
    change, state = adafactor.update(gradient, state, weight)
    moments = {name: optax.tree_utils.tree_get(state, field) for name, field in fields.items()}
    return weight + change, moments


def _is_stacked(path: jax.tree_util.KeyPath) -> bool:
    return jax.tree_util.DictKey("layers") in path
