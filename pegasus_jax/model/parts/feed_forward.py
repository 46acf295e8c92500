"""Feed-forward blocks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.norms import Sublayer
from pegasus_jax.model.parts.projections import PROJECTED, Dense
from pegasus_jax.model.runtime import Runtime


@jax.custom_jvp
def _relu(x: jax.Array, factors: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) * factors


@_relu.defjvp
def _relu_by_its_result(arguments: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    """The next product's gradient needs the result anyway, and then nothing needs the input."""
    result = checkpoint_name(_relu(*arguments), PROJECTED)
    return result, jnp.where(result > 0, changes[0] * arguments[1], 0)


# Each takes dropout's factors too.
_ACTIVATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "relu": _relu,
    "gelu": lambda x, factors: jax.nn.gelu(x, approximate=False) * factors,
    "gated_gelu": lambda x, factors: jax.nn.gelu(x, approximate=True) * factors,
}


class FeedForward(Sublayer):
    """With a gate, the activation is the gate's, and multiplies what `expand` gives."""

    def __init__(
        self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs, *, bias: bool = True
    ) -> None:
        super().__init__(config, parts)
        self.activation = config.activation
        shape, axes = (config.hidden_size, config.ffn_size), ("stored_hidden", "ffn")
        dense = functools.partial(Dense, initializer=parts.first_kernel, rngs=rngs, bias=bias)
        self.expand = dense(shape, axes)
        self.contract = dense(shape[::-1], axes[::-1])
        self.gate = dense(shape, axes) if config.activation.startswith("gated") else None

    @jax.named_scope("feed_forward")
    def __call__(self, x_BTD: jax.Array, runtime: Runtime) -> jax.Array:
        normal_BTD, activate = self._enter(x_BTD), _ACTIVATIONS[self.activation]

        def widened(dense: Dense) -> jax.Array:
            return runtime.constrain(dense(normal_BTD, runtime), "rows", None, "ffn")

        x_BTF = widened(self.expand)
        factors = runtime.dropout.factors(x_BTF, shared_axis=1)
        if self.gate is None:
            x_BTF = activate(x_BTF, factors)
        else:
            x_BTF *= activate(widened(self.gate), factors)
        return self._leave(x_BTD, self.contract(x_BTF, runtime), runtime)
