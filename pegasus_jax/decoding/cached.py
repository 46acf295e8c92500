"""The model as a step function for search, with cached keys and values.

A document's beams go through the decoder as the tokens of one row. They therefore share one copy
of its cross-attention keys and values, and one cache, in which each step fills a slot per beam.
Slots never move: each beam keeps a mask of the slots that hold its ancestors.
Shapes: B documents, W beams, L length, S slots, V vocabulary.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pegasus_jax.decoding import few_rows
from pegasus_jax.decoding.search import Step
from pegasus_jax.model.attention import Cache, KeysValues
from pegasus_jax.model.cross_entropy import logits
from pegasus_jax.model.kernels.reference import SegmentMask
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import Transformer, unstack
from pegasus_jax.text.ids import PAD_ID


class History(NamedTuple):
    caches: list[Cache]  # One for each layer.
    ancestors_BWS: jax.Array


def cached_step(
    model: Transformer, inputs: jax.Array, beam_size: int, max_length: int, runtime: Runtime
) -> tuple[Step, History]:
    """Encodes the documents. Returns the step function and its first state."""
    config, rows, slots = model.config, len(inputs), beam_size * max_length
    segments = (inputs != PAD_ID).astype(jnp.int32)
    positions = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape)
    encoded = model.encode(inputs, segments, positions, runtime)
    memory_mask = SegmentMask(jnp.ones((rows, beam_size), jnp.int32), segments).dense()
    # Not scanned: that would copy every layer's weights and cache at every position.
    layers = unstack(model.decoder.layers)
    memories = [layer.cross_attention.keys_values(encoded, runtime) for layer in layers]
    table, bias = model.output_weights(runtime)
    table = runtime.constrain(table, "vocab", None)
    to_logits: Callable[..., jax.Array] = logits
    if few_rows.applies(runtime, rows * beam_size):
        to_logits = few_rows.product
        for layer in layers:
            few_rows.put_weights_first(layer)

    def step(
        history: History, position: jax.Array, tokens_BWL: jax.Array, parents_BW: jax.Array
    ) -> tuple[jax.Array, History]:
        tokens_BW = tokens_BWL[:, :, jnp.maximum(position - 1, 0)]
        own_WS = jnp.arange(slots) == position * beam_size + jnp.arange(beam_size)[:, None]
        inherited_BWS = jnp.take_along_axis(history.ancestors_BWS, parents_BW[..., None], axis=1)
        ancestors_BWS = runtime.constrain(inherited_BWS | own_WS, "rows")
        x_BWD = model.embed_previous(
            tokens_BW, jnp.full_like(tokens_BW, position), max_length, runtime
        )
        caches = []
        for layer, memory, cache in zip(layers, memories, history.caches, strict=True):
            x_BWD, cache = layer(x_BWD, ancestors_BWS, memory, memory_mask, runtime, cache)
            caches.append(cache)
        logits_BWV = to_logits(model.decoder.final_norm(x_BWD), table, bias)
        return jax.nn.log_softmax(runtime.constrain(logits_BWV, "rows")), History(
            caches, ancestors_BWS
        )

    shape = (rows, config.heads, slots, config.hidden_size // config.heads)
    empty = runtime.constrain(jnp.zeros(shape, runtime.dtype), "rows", "heads")
    caches = [Cache(KeysValues(empty, empty), jnp.int32(0)) for _ in layers]
    return step, History(caches, jnp.zeros((rows, beam_size, slots), bool))
