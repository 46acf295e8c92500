"""An encoder-decoder of the parts that it is given. Names and shapes are as in parts/."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.gathering import copies_for_rows, declared_axes, narrowed
from pegasus_jax.model.kernels.reference import ATTENTION_OUTPUT, SegmentMask
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.attention import Cache, CrossAttention, KeysValues, SelfAttention
from pegasus_jax.model.parts.patterns import Attend, masked
from pegasus_jax.model.parts.projections import PROJECTED, table
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime.sharding import row_shards

REMAT_POLICIES = {
    "save_matmuls": jax.checkpoint_policies.save_only_these_names(ATTENTION_OUTPUT, PROJECTED),
    "save_attention": jax.checkpoint_policies.save_only_these_names(ATTENTION_OUTPUT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class EncoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        global_tokens = parts.pattern(config).global_tokens
        self.self_attention = SelfAttention(config, parts, rngs, global_tokens)
        self.feed_forward = parts.feed_forward(config, parts, rngs)

    def __call__(self, x_BTD: jax.Array, attend: Attend, runtime: Runtime) -> jax.Array:
        x_BTD, _ = self.self_attention(x_BTD, attend, runtime)
        return self.feed_forward(x_BTD, runtime)


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        self.self_attention = SelfAttention(config, parts, rngs)
        self.cross_attention = CrossAttention(config, parts, rngs)
        self.feed_forward = parts.feed_forward(config, parts, rngs)

    def __call__(
        self,
        x_BTD: jax.Array,
        attend: Attend,
        memory: KeysValues,
        attend_to_memory: Attend,
        runtime: Runtime,
        cache: Cache | None = None,
    ) -> tuple[jax.Array, KeysValues]:
        x_BTD, seen = self.self_attention(x_BTD, attend, runtime, cache)
        x_BTD = self.cross_attention(x_BTD, memory, attend_to_memory, runtime)
        return self.feed_forward(x_BTD, runtime), seen


Layer = TypeVar("Layer", EncoderLayer, DecoderLayer)


class Stack(nnx.Module, Generic[Layer]):
    """Positions, then layers whose weights are stacked on a leading axis, and one more norm."""

    def __init__(
        self, kind: type[Layer], depth: int, config: ModelConfig, parts: Parts, rngs: nnx.Rngs
    ) -> None:
        keys = jax.random.split(rngs.params(), depth)
        self.depth, self.placing = depth, parts.positions(config)
        self.is_causal, self.drops_output = kind is DecoderLayer, parts.drops_output
        self.layers: Layer = nnx.vmap(lambda key: kind(config, parts, nnx.Rngs(key)))(keys)
        self.embedding_norm = parts.norm(config) if config.norm == "after" else None
        self.final_norm = parts.norm(config) if config.norm == "before" else None
        self.positions = self.placing.parameter(rngs)

    def begin(
        self, x_BTD: jax.Array, positions_BT: jax.Array, length: int, runtime: Runtime
    ) -> jax.Array:
        """From embeddings to the first layer's input. Positions are below `length`."""
        x_BTD += self.placing.embed(self.positions, positions_BT, length)
        if self.embedding_norm is not None:
            x_BTD = self.embedding_norm(x_BTD)
        x_BTD = runtime.constrain(x_BTD.astype(runtime.dtype), "rows", None, None)
        return runtime.dropout(x_BTD, shared_axis=1)

    def bias(self, ahead: jax.Array) -> jax.Array | None:
        """As `Positions.bias`."""
        return self.placing.bias(self.positions, ahead, self.is_causal)

    def bias_for_rows(self, ids_BT: jax.Array, runtime: Runtime) -> jax.Array | None:
        """One serves all layers and rows, since packing leaves an example's tokens side by side.

        Each row shard has a copy, so that devices exchange only the gradient of the small table.
        """
        rows, length = ids_BT.shape
        bias_RH = self.bias(jnp.arange(1 - length, length + 1))
        if bias_RH is None:
            return None
        copies = math.gcd(rows, row_shards(runtime.mesh))
        bias_GHR = runtime.constrain(bias_RH.T[None].repeat(copies, axis=0), "rows", "heads")
        # Repeated, and read in lines that are one shorter, it slides along by one in each line.
        # To look up each pair instead would make the gradient a scatter, which is slow on a TPU.
        lines = jnp.tile(bias_GHR, length)[..., :-length].reshape(*bias_GHR.shape[:2], length, -1)
        return runtime.constrain(lines[..., length - 1 :], "rows", "heads")

    def finish(self, x_BTD: jax.Array, runtime: Runtime) -> jax.Array:
        x_BTD = x_BTD if self.final_norm is None else self.final_norm(x_BTD)
        return runtime.dropout(x_BTD, shared_axis=1) if self.drops_output else x_BTD

    @jax.named_scope("stack")
    def __call__(
        self,
        x_BTD: jax.Array,
        apply_layer: Callable[[Layer, jax.Array, jax.Array, Runtime], jax.Array],
        runtime: Runtime,
    ) -> jax.Array:
        """`apply_layer` takes a layer, its index and its input."""
        axes = declared_axes(self.layers)

        def gathered(layer: Layer, when: str) -> Layer:
            is_due = runtime.gathers_layers == when
            return copies_for_rows(layer, axes, runtime.mesh, runtime.dtype) if is_due else layer

        def apply(layer: Layer, index: jax.Array, key: Any, x_BTD: jax.Array) -> jax.Array:
            dropping = runtime.with_dropout(runtime.dropout.rate, key)
            return apply_layer(gathered(layer, "in_both_passes"), index, x_BTD, dropping)

        scans = runtime.scans(self.depth, x_BTD.size)
        if (remat := runtime.remat_for(self.depth, x_BTD.size)) != "none":
            apply = jax.checkpoint(apply, policy=REMAT_POLICIES[remat], prevent_cse=not scans)

        def advance(x_BTD: jax.Array, own: Any) -> tuple[jax.Array, None]:
            layer, index, key = own
            return apply(gathered(layer, "once"), index, key, x_BTD), None

        # Other compilers fuse the casts into the products.
        on_gpu = runtime.platform == "gpu"
        layers = narrowed(self.layers, axes, runtime.dtype) if on_gpu else self.layers
        stacked = (layers, jnp.arange(self.depth), runtime.dropout.split(self.depth))
        if scans:
            x_BTD, _ = jax.lax.scan(advance, x_BTD, stacked)
        else:
            for own in unstack(stacked):
                x_BTD, _ = advance(x_BTD, own)
        return self.finish(x_BTD, runtime)


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, parts: Parts, rngs: nnx.Rngs) -> None:
        self.config, self.pattern = config, parts.pattern(config)
        width, count = config.hidden_size, self.pattern.global_tokens

        def of_ids(is_read: bool) -> nnx.Param:
            deviation = 1.0 if is_read and parts.has_unit_embedding else None
            return table(config.vocab_size, width, rngs, (None, "stored_embedding"), deviation)

        self.embedding = of_ids(is_read=True)
        self.encoder = Stack(EncoderLayer, config.encoder_layers, config, parts, rngs)
        self.decoder = Stack(DecoderLayer, config.decoder_layers, config, parts, rngs)
        self.global_embedding = table(count, width, rngs, axes=()) if count else None
        self.decoder_embedding = of_ids(is_read=True) if config.embeddings == "separate" else None
        self.output_embedding = of_ids(is_read=False) if config.embeddings != "shared" else None
        self.logit_bias = nnx.Param(jnp.zeros(config.vocab_size)) if config.logit_bias else None

    def encode(
        self, ids_BT: jax.Array, segments_BT: jax.Array, positions_BT: jax.Array, runtime: Runtime
    ) -> jax.Array:
        runtime = dataclasses.replace(runtime, packed=runtime.packed and not self.pattern.is_local)
        encode = functools.partial(self._encode_rows, runtime=runtime)
        return self.pattern.over_rows(encode, ids_BT, segments_BT, positions_BT)

    def _encode_rows(
        self, ids_BT: jax.Array, segments_BT: jax.Array, positions_BT: jax.Array, runtime: Runtime
    ) -> jax.Array:
        bias_GHTS = self.encoder.bias_for_rows(ids_BT, runtime)

        def apply_layer(
            layer: EncoderLayer, index: jax.Array, x_BTD: jax.Array, runtime: Runtime
        ) -> jax.Array:
            return layer(x_BTD, self.pattern.in_layer(index, segments_BT, bias_GHTS), runtime)

        x_BTD = self._look_up(self.embedding, ids_BT, runtime)
        x_BTD = self.encoder.begin(x_BTD, positions_BT, ids_BT.shape[1], runtime)
        if self.global_embedding is not None:
            globals_BGD = self.global_embedding[...][None].repeat(len(x_BTD), axis=0)
            x_BTD = jnp.concatenate([globals_BGD.astype(x_BTD.dtype), x_BTD], axis=1)
            x_BTD = runtime.constrain(x_BTD, "rows", None, None)
        return self.encoder(x_BTD, apply_layer, runtime)[:, self.pattern.global_tokens :]

    def decode(
        self,
        targets_BT: jax.Array,
        segments_BT: jax.Array,
        positions_BT: jax.Array,
        encoded_BSD: jax.Array,
        input_segments_BS: jax.Array,
        runtime: Runtime,
    ) -> jax.Array:
        """The states that predict each target from those before it in its segment.

        An input row that is not packed may have several rows of targets, one after another.
        """
        bias_GHTS = self.decoder.bias_for_rows(targets_BT, runtime)
        attend = masked(SegmentMask(segments_BT, segments_BT, causal=True), bias_GHTS)
        readers_BT = segments_BT.reshape(len(encoded_BSD), -1)
        if readers_BT.shape != segments_BT.shape:  # A fused kernel takes padding only at the end.
            readers_BT = jnp.ones_like(readers_BT)
        attend_to_memory = masked(SegmentMask(readers_BT, input_segments_BS))

        def apply_layer(
            layer: DecoderLayer, _: jax.Array, x_BTD: jax.Array, runtime: Runtime
        ) -> jax.Array:
            memory = layer.cross_attention.keys_values(encoded_BSD, runtime)
            return layer(x_BTD, attend, memory, attend_to_memory, runtime)[0]

        previous_BT = jnp.roll(targets_BT, 1, axis=1)
        x_BTD = self.embed_previous(previous_BT, positions_BT, targets_BT.shape[1], runtime)
        return self.decoder(x_BTD, apply_layer, runtime)

    def embed_previous(
        self, previous_BT: jax.Array, positions_BT: jax.Array, length: int, runtime: Runtime
    ) -> jax.Array:
        """The decoder's input, with the start token at position 0. Positions are below `length`."""
        first_BT = positions_BT == 0
        own = self.embedding if self.decoder_embedding is None else self.decoder_embedding
        x_BTD = self._look_up(own, jnp.where(first_BT, self.config.start_id, previous_BT), runtime)
        if self.config.start_token == "zero":
            x_BTD = jnp.where(first_BT[..., None], 0, x_BTD)
        return self.decoder.begin(x_BTD, positions_BT, length, runtime)

    def for_logits(self, x_BTD: jax.Array) -> jax.Array:
        """A stack's result, as `output_weights` take it."""
        return x_BTD * self.config.hidden_size**-0.5 if self.config.scale_output else x_BTD

    def output_weights(self, runtime: Runtime) -> tuple[jax.Array, jax.Array | None]:
        """The table and the bias that turn states into logits."""
        own = self.embedding if self.output_embedding is None else self.output_embedding
        return _whole(own[...], runtime), None if self.logit_bias is None else self.logit_bias[...]

    def _look_up(self, embedding: nnx.Param, ids_BT: jax.Array, runtime: Runtime) -> jax.Array:
        table_VD = _whole(embedding[...], runtime)
        copies = table_VD.shape[:-2]
        take = jax.vmap(operator.getitem) if copies else operator.getitem
        found = take(table_VD, ids_BT.reshape(*copies, -1, ids_BT.shape[1]))
        x_BTD = found.reshape(*ids_BT.shape, -1).astype(jnp.float32)
        return x_BTD * self.config.hidden_size**0.5 if self.config.scale_embedding else x_BTD


def _whole(table_VD: jax.Array, runtime: Runtime) -> jax.Array:
    """It has one more axis in front if each row shard has a copy."""
    return runtime.constrain(table_VD, *["rows"] * (table_VD.ndim - 2), None, None)


def unstack(stacked: Any) -> list[Any]:
    """One tree for each index of the leading axis."""
    leaves, structure = jax.tree.flatten(stacked)
    columns = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]
