"""Multi-head attention, for whole rows and for cached decoding."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.norms import Sublayer
from pegasus_jax.model.parts.patterns import Attend
from pegasus_jax.model.parts.projections import PROJECTED, Dense
from pegasus_jax.model.runtime import Runtime


class KeysValues(NamedTuple):
    keys_BHSK: jax.Array
    values_BHSK: jax.Array


class Cache(NamedTuple):
    """Keys and values of the tokens decoded so far, and the slots for those that come now."""

    held: KeysValues
    slots_BT: jax.Array

    def with_new(self, new: KeysValues) -> KeysValues:
        def write(old_SK: jax.Array, new_TK: jax.Array, slots_T: jax.Array) -> jax.Array:
            return old_SK.at[slots_T].set(new_TK, mode="promise_in_bounds", unique_indices=True)

        # Head by head: to write along an inner axis, the compiler would transpose the cache.
        write_all = jax.vmap(jax.vmap(write, (0, 0, None)))
        return jax.tree.map(lambda old, new: write_all(old, new, self.slots_BT), self.held, new)


class Attention(Sublayer):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        super().__init__(config, parts)
        self.heads = config.heads
        shape = config.hidden_size, config.heads * config.head_size
        axes = "stored_hidden", "heads"
        dense = functools.partial(
            Dense, initializer=parts.first_kernel, rngs=rngs, bias=config.attention_bias
        )
        self.query, self.key, self.value = (dense(shape, axes) for _ in range(3))
        self.output = dense(shape[::-1], axes[::-1])
        # Every kernel scales the scores, so a model that does not must undo it.
        self.query_factor = 1 if parts.scales_scores else config.head_size**0.5
        self.query.kernel[...] /= self.query_factor

    @jax.named_scope("projections")
    def keys_values(self, source_BSD: jax.Array, runtime: Runtime) -> KeysValues:
        keys_BHSK = self._split_heads(self.key(source_BSD, runtime), runtime)
        values_BSD = self.value(source_BSD, runtime)
        # Dropping an attention weight for every query at once is dropping that row of values.
        factors_BSH1 = runtime.dropout.factors(keys_BHSK, shared_axis=3).swapaxes(1, 2)
        values_BSHK = values_BSD.reshape(*values_BSD.shape[:2], self.heads, -1) * factors_BSH1
        values_BSD = checkpoint_name(values_BSHK.reshape(values_BSD.shape), PROJECTED)
        return KeysValues(keys_BHSK, self._split_heads(values_BSD, runtime))

    @jax.named_scope("projections")
    def _read(
        self, normal_BTD: jax.Array, source: KeysValues, attend: Attend, runtime: Runtime
    ) -> jax.Array:
        queries_BHTK = self._split_heads(self.query(normal_BTD, runtime), runtime)
        queries_BHTK *= self.query_factor
        read_BHTK = attend(queries_BHTK, *source, runtime)
        read_BHTK = runtime.constrain(read_BHTK, "rows", "heads", None, None)
        return self.output(read_BHTK.swapaxes(1, 2).reshape(*normal_BTD.shape[:2], -1), runtime)

    def _split_heads(self, x_BTD: jax.Array, runtime: Runtime) -> jax.Array:
        x_BHTK = x_BTD.reshape(*x_BTD.shape[:2], self.heads, -1).swapaxes(1, 2)
        return runtime.constrain(x_BHTK, "rows", "heads", None, None)


class SelfAttention(Attention):
    def __init__(
        self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs, global_tokens: int = 0
    ) -> None:
        super().__init__(config, parts, rngs)
        self.global_tokens = global_tokens
        self.global_norm = parts.norm(config) if global_tokens else None

    def _normalize(self, x_BTD: jax.Array) -> jax.Array:
        if self.global_norm is None:
            return self.norm(x_BTD)
        globals_BGD, tokens_BTD = jnp.split(x_BTD, [self.global_tokens], axis=1)
        return jnp.concatenate([self.global_norm(globals_BGD), self.norm(tokens_BTD)], axis=1)

    def __call__(
        self, x_BTD: jax.Array, attend: Attend, runtime: Runtime, cache: Cache | None = None
    ) -> tuple[jax.Array, KeysValues]:
        normal_BTD = self._enter(x_BTD)
        source = self.keys_values(normal_BTD, runtime)
        if cache is not None:
            source = cache.with_new(source)
        return self._leave(x_BTD, self._read(normal_BTD, source, attend, runtime), runtime), source


class CrossAttention(Attention):
    def __call__(
        self, x_BTD: jax.Array, memory: KeysValues, attend: Attend, runtime: Runtime
    ) -> jax.Array:
        """Neighbouring rows may share a row of the memory. They then read it as one long row."""
        normal_BTD = self._enter(x_BTD).reshape(len(memory.keys_BHSK), -1, x_BTD.shape[-1])
        read_BTD = self._read(normal_BTD, memory, attend, runtime).reshape(x_BTD.shape)
        return self._leave(x_BTD, read_BTD, runtime)
