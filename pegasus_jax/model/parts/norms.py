"""Norms, and their place around a block."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.projections import PROJECTED
from pegasus_jax.model.runtime import Runtime


class LayerNorm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.epsilon = config.layer_norm_epsilon
        self.scale = nnx.Param(jnp.ones(config.hidden_size))
        self.bias = nnx.Param(jnp.zeros(config.hidden_size))

    @jax.named_scope("norms")
    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        # Both moments in one pass, which fuses into the product that made x.
        mean, mean_square = (
            checkpoint_name(each.mean(-1), PROJECTED)[..., None]
            for each in (wide, jnp.square(wide))
        )
        variance = jnp.maximum(mean_square - jnp.square(mean), 0)
        normal = (wide - mean) * jax.lax.rsqrt(variance + self.epsilon)
        return (normal * self.scale[...] + self.bias[...]).astype(x.dtype)


class RootMeanSquareNorm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.epsilon = config.layer_norm_epsilon
        self.scale = nnx.Param(jnp.ones(config.hidden_size))

    @jax.named_scope("norms")
    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        mean_square = checkpoint_name(jnp.square(wide).mean(-1), PROJECTED)[..., None]
        return (wide * jax.lax.rsqrt(mean_square + self.epsilon) * self.scale[...]).astype(x.dtype)


class Sublayer(nnx.Module):
    """The norm and the residual connection around attention, or around a feed-forward block."""

    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        self.norms_input = config.norm == "before"
        self.norm = parts.norm(config)

    def _normalize(self, x_BTD: jax.Array) -> jax.Array:
        return self.norm(x_BTD)

    def _enter(self, x_BTD: jax.Array) -> jax.Array:
        return self._normalize(x_BTD) if self.norms_input else x_BTD

    def _leave(self, x_BTD: jax.Array, update_BTD: jax.Array, runtime: Runtime) -> jax.Array:
        update_BTD = runtime.constrain(update_BTD, "rows", None, None)
        x_BTD = checkpoint_name(x_BTD + runtime.dropout(update_BTD, shared_axis=1), PROJECTED)
        return x_BTD if self.norms_input else self._normalize(x_BTD)
