"""Multi-head attention, for whole rows and for cached decoding. Shapes are as in layers.py."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.layers import Dense, LayerNorm, add_residual
from pegasus_jax.model.runtime import Runtime

ATTENTION_OUTPUT = "attention_output"  # The name by which a remat policy saves it.


@dataclass(frozen=True)
class SegmentMask:
    """A token sees the tokens of its own segment. This is the form that fused kernels take."""

    queries_BT: jax.Array
    keys_BS: jax.Array
    causal: bool = False

    def dense(self) -> jax.Array:
        visible_BTS = self.queries_BT[:, :, None] == self.keys_BS[:, None, :]
        return jnp.tril(visible_BTS) if self.causal else visible_BTS


Mask = SegmentMask | jax.Array  # The array is boolean, (B, T, S).


class KeysValues(NamedTuple):
    keys_BHSK: jax.Array
    values_BHSK: jax.Array


class Cache(NamedTuple):
    """Keys and values of the tokens decoded so far, in the first `filled` slots."""

    slots: KeysValues
    filled: jax.Array

    def append(self, new: KeysValues) -> "Cache":
        def write(old_BHSK: jax.Array, new_BHTK: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(old_BHSK, new_BHTK, self.filled, axis=2)

        return Cache(jax.tree.map(write, self.slots, new), self.filled + new.keys_BHSK.shape[2])


def attend(queries_BHTK: jax.Array, source: KeysValues, mask: Mask) -> jax.Array:
    """Plain attention, with the softmax in fp32. The queries are already scaled."""
    visible_BTS = mask.dense() if isinstance(mask, SegmentMask) else mask
    scores_BHTS = jnp.einsum(
        "bhtk,bhsk->bhts", queries_BHTK, source.keys_BHSK, preferred_element_type=jnp.float32
    )
    # Finite, so that a padding token that sees nothing gives no NaN.
    scores_BHTS += jnp.where(visible_BTS, 0, -1e30)[:, None]
    weights_BHTS = jnp.exp(scores_BHTS - jax.lax.stop_gradient(scores_BHTS).max(-1, keepdims=True))
    dtype = queries_BHTK.dtype
    read_BHTK = jnp.einsum("bhts,bhsk->bhtk", weights_BHTS.astype(dtype), source.values_BHSK)
    # Dividing last saves passes over the weights, forward and backward.
    return (read_BHTK / weights_BHTS.sum(-1, keepdims=True)).astype(dtype)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        size, bias = config.hidden_size, config.attention_bias
        self.heads = config.heads
        self.norm = LayerNorm(config)
        self.query = Dense(size, size, rngs, bias=bias)
        self.key = Dense(size, size, rngs, bias=bias)
        self.value = Dense(size, size, rngs, bias=bias)
        self.output = Dense(size, size, rngs, bias=bias)

    def keys_values(self, source_BSD: jax.Array, runtime: Runtime) -> KeysValues:
        keys_BHSK = self._split_heads(self.key(source_BSD), runtime)
        values_BHSK = self._split_heads(self.value(source_BSD), runtime)
        # Dropping an attention weight for every query at once is dropping that row of values.
        return KeysValues(keys_BHSK, runtime.dropout(values_BHSK, shared_axis=3))

    def _read(
        self, normal_BTD: jax.Array, source: KeysValues, mask: Mask, runtime: Runtime
    ) -> jax.Array:
        queries_BHTK = self._split_heads(self.query(normal_BTD), runtime)
        read_BHTK = attend(queries_BHTK * queries_BHTK.shape[-1] ** -0.5, source, mask)
        read_BHTK = runtime.constrain(read_BHTK, "rows", "heads", None, None)
        read_BTD = read_BHTK.swapaxes(1, 2).reshape(normal_BTD.shape)
        return self.output(checkpoint_name(read_BTD, ATTENTION_OUTPUT))

    def _split_heads(self, x_BTD: jax.Array, runtime: Runtime) -> jax.Array:
        x_BHTK = x_BTD.reshape(*x_BTD.shape[:2], self.heads, -1).swapaxes(1, 2)
        return runtime.constrain(x_BHTK, "rows", "heads", None, None)


class SelfAttention(Attention):
    def __call__(
        self, x_BTD: jax.Array, mask: Mask, runtime: Runtime, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        normal_BTD = self.norm(x_BTD)
        source = self.keys_values(normal_BTD, runtime)
        if cache is not None:
            cache = cache.append(source)
            source = cache.slots
        return add_residual(x_BTD, self._read(normal_BTD, source, mask, runtime), runtime), cache


class CrossAttention(Attention):
    def __call__(
        self, x_BTD: jax.Array, memory: KeysValues, mask: Mask, runtime: Runtime
    ) -> jax.Array:
        return add_residual(x_BTD, self._read(self.norm(x_BTD), memory, mask, runtime), runtime)
