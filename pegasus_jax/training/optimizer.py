"""The optimizer that a run names, its schedule, and its state as a plain dict of arrays."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from pegasus_jax.errors import UserError, require, some_of, suggest
from pegasus_jax.model.weights import Weights, by_name, nested
from pegasus_jax.training.adafactor import AVERAGED_AXES, adafactor
from pegasus_jax.training.config import OptimizerConfig

Moments = dict[str, Any]
Maker = Callable[..., optax.GradientTransformation]  # Given the rate, and options by name.


def _adamw(rate: jax.Array, weight_decay: float = 0.0, **options: Any) -> Any:
    def is_decayed(weights: Weights) -> Weights:
        spared = ("bias", "scale")
        return nested({name: not name.endswith(spared) for name in by_name(weights)})

    return optax.adamw(rate, weight_decay=weight_decay, mask=is_decayed, **options)


def _muon(rate: jax.Array, **options: Any) -> Any:
    """For the layers' matrices, with Adam for the rest. Both take steps of AdamW's size."""

    def axes(weights: Weights) -> Weights:
        stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        return jax.tree.map(lambda x: stacked if x.ndim == 3 else None, weights)

    given = {"consistent_rms": 0.2} | options
    return optax.contrib.muon(rate, muon_weight_dimension_numbers=axes, **given)


_MAKERS: dict[str, Maker] = {"adamw": _adamw, "muon": _muon}
_BUILT_IN = "adafactor", *_MAKERS


def register_optimizer(name: str, make: Maker) -> None:
    """Lets `Optimizer.name` choose `make(learning_rate, **options)`, an Optax transformation."""
    require(
        name not in _BUILT_IN and not name.startswith("optax."),
        f"Cannot register the optimizer {name!r}: the name is taken. Choose another.",
    )
    require(
        callable(make),
        f"The optimizer {name!r} must be a function that takes the learning rate and returns an "
        "Optax transformation, as in: lambda rate: optax.lion(rate).",
    )
    _MAKERS[name] = make


def learning_rate(config: OptimizerConfig, step: jax.typing.ArrayLike) -> jax.Array:
    """The rate at a step, counted from 1."""
    step = jnp.asarray(step, jnp.float32)
    warmup = jnp.minimum(1, step / max(config.warmup_steps, 1))
    peak_until = max(config.flat_steps, config.warmup_steps)
    # One more, so that the last step still learns.
    fall = max((config.decay_steps or 0) - peak_until, 0) + 1
    decay = {
        "inverse_sqrt": lambda _: jnp.minimum(1, jnp.sqrt(peak_until / step)),
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, config.final_share, fall),
        "cosine": optax.cosine_decay_schedule(1.0, fall, config.final_share),
    }[config.schedule]
    return config.learning_rate * warmup * decay(jnp.maximum(step - peak_until, 0))


def check_optimizer(config: OptimizerConfig, weights: Weights) -> None:
    """Traces a step on abstract weights, so that a user's own fails before any data is read."""

    def step(weights: Weights) -> Any:
        moments = initial_moments(config, weights)
        return moments, apply_gradients(config, jnp.int32(0), weights, weights, moments)[1]

    try:
        before, after = (
            {name: (leaf.shape, leaf.dtype) for name, leaf in by_name(moments).items()}
            for moments in jax.eval_shape(step, weights)
        )
    except UserError:
        raise
    except Exception as error:  # It is the user's code, and may raise anything.
        raise UserError(
            f"The optimizer {config.name!r} failed: {type(error).__name__}: {error}. It is called "
            "with the learning rate, Optimizer.options and any Optimizer.weight_decay, and must "
            "return an Optax transformation that needs only gradients and weights."
        ) from error
    changed = sorted({name for name, _ in before.items() ^ after.items()})
    require(
        not changed,
        f"The optimizer {config.name!r} changes the shape or type of {some_of(changed)} in a step. "
        "Have its `init` give the state in the form that its `update` returns.",
    )
    require(
        not any(name.endswith("hyperparams/learning_rate") for name in before),
        f"The optimizer {config.name!r} keeps the learning rate in its state, so the schedule "
        "would do nothing. Leave out optax.inject_hyperparams.",
    )


def initial_moments(config: OptimizerConfig, weights: Weights) -> Moments:
    return _plain(_transformation(config, jnp.int32(0)).init(weights))


def abstract_moments(config: OptimizerConfig, weights: Weights) -> Moments:
    """For sharded abstract weights. What is kept for a weight is split as that weight is."""
    named = by_name(weights)
    mesh = next(iter(named.values())).sharding.mesh

    def describe(name: str, leaf: Any) -> jax.ShapeDtypeStruct:
        spec: list[Any] = []
        for weight in (each for key, each in named.items() if f"/{key}/" in f"/{name}/"):
            shape, axes = list(weight.shape), list(weight.sharding.spec)
            if averaged := AVERAGED_AXES.get(name.rpartition("/")[2]):
                del shape[averaged], axes[averaged]
            spec = axes if tuple(shape) == leaf.shape else spec
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    moments = by_name(jax.eval_shape(lambda each: initial_moments(config, each), weights))
    return nested({name: describe(name, leaf) for name, leaf in moments.items()})


@jax.named_scope("optimizer")
def apply_gradients(
    config: OptimizerConfig,
    steps_done: jax.Array,
    weights: Weights,
    gradients: Weights,
    moments: Moments,
) -> tuple[Weights, Moments]:
    if config.clip_norm:
        gradients, _ = optax.clip_by_global_norm(config.clip_norm).update(gradients, ())
    transformation, stored = _transformation(config, steps_done), by_name(moments)
    form = jax.eval_shape(transformation.init, weights)
    state = jax.tree.unflatten(jax.tree.structure(form), map(stored.get, by_name(_boxed(form))))
    changes, state = transformation.update(gradients, state, weights)
    return optax.apply_updates(weights, changes), _plain(state)


def _transformation(config: OptimizerConfig, steps_done: jax.Array) -> optax.GradientTransformation:
    """Made at each step with that step's rate, so a schedule has no state and may change."""
    rate = learning_rate(config, steps_done + 1)
    if config.name == "adafactor":
        return adafactor(rate, steps_done, config.decay_exponent)
    of_optax = {f"optax.{name}": each for name, each in vars(optax).items() if callable(each)}
    makers = of_optax | _MAKERS
    if config.name not in makers:
        near = makers if config.name.startswith("optax.") else ["adafactor", *_MAKERS]
        raise UserError(
            f"There is no optimizer {config.name!r}. {suggest(config.name, near)} Optax's go by "
            "names such as 'optax.lion', and --module FILE registers your own."
        )
    make = makers[config.name]
    # Some of Optax's decay the weights unless they are told not to.
    has_default = config.name in of_optax and "weight_decay" in inspect.signature(make).parameters
    decay = {"weight_decay": config.weight_decay} if config.weight_decay or has_default else {}
    return make(rate, **config.options, **decay)


def _plain(state: optax.OptState) -> Moments:
    """Without Optax's classes, so that a checkpoint does not depend on them."""
    return nested(by_name(_boxed(state)))


def _boxed(state: optax.OptState) -> Any:
    return state if isinstance(state, dict) else {"state": state}
