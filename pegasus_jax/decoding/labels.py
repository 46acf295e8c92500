"""How likely a model finds a few tokens as the first of its answer."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pegasus_jax.decoding.shapes import padded_rows, snug_length
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.cross_entropy import logits
from pegasus_jax.model.kernels.reference import scaled
from pegasus_jax.model.loss import unpacked
from pegasus_jax.model.parts.attention import CrossAttention, KeysValues
from pegasus_jax.model.parts.patterns import Attend
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import DecoderLayer, Transformer
from pegasus_jax.model.weights import Weights, bind
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.sharding import replicated, row_shards
from pegasus_jax.text.ids import PAD_ID

_LENGTHS = 32, 4  # Multiples of the first, and so many to each doubling.
_TOKENS_ON_A_CPU, _TOKENS_ON_A_CHIP = 1024, 8192  # In a batch.
_einsum_fp32 = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class BatchLabeller:
    """A prompt's own length decides its batch's shape, so other prompts never change its result."""

    def __init__(
        self, model: ModelConfig, compute: ComputeConfig, mesh: Mesh, labels: Sequence[int]
    ) -> None:
        runtime = Runtime.resolve(compute, mesh, packed=False)

        def log_probabilities(weights: Weights, prompts_BT: jax.Array) -> jax.Array:
            bound = bind(model, weights)
            states_BD = _first_states(bound, prompts_BT, runtime)
            table_VD, bias_V = bound.output_weights(runtime)
            logits_BV = logits(states_BD, table_VD.astype(runtime.dtype), bias_V)
            return jax.nn.log_softmax(logits_BV)[:, np.array(labels)]

        self._log_probabilities = jax.jit(log_probabilities, out_shardings=replicated(mesh))
        self._mesh, self._count, self.dtype = mesh, len(labels), runtime.dtype.name
        self._tokens = _TOKENS_ON_A_CPU if runtime.platform == "cpu" else _TOKENS_ON_A_CHIP

    def rows(self, length: int) -> int:
        return max(self._tokens // length, 1) * row_shards(self._mesh)

    def __call__(
        self,
        weights: Weights,
        prompts: Sequence[np.ndarray],
        after_batch: Callable[[], None] = lambda: None,
    ) -> np.ndarray:
        """Natural logs, by prompt and label. Every host must give all the prompts."""
        found = np.zeros((len(prompts), self._count))
        lengths = [snug_length(len(ids), *_LENGTHS) for ids in prompts]
        shortest_first = sorted(range(len(prompts)), key=lengths.__getitem__)
        for length, alike in itertools.groupby(shortest_first, lengths.__getitem__):
            while indices := list(itertools.islice(alike, rows := self.rows(length))):
                batch = padded_rows([prompts[index] for index in indices], rows, length)
                logs = self._log_probabilities(weights, hosts.spread_rows(batch, self._mesh))
                found[indices] = jax.device_get(logs)[: len(indices)]
                after_batch()
        return found


def _first_states(model: Transformer, prompts_BS: jax.Array, runtime: Runtime) -> jax.Array:
    """Those from which the answer's first token is predicted."""
    _, segments_BS, positions_BS = unpacked("input", prompts_BS).values()
    encoded_BSD = model.encode(prompts_BS, segments_BS, positions_BS, runtime)

    def apply_layer(
        layer: DecoderLayer, _: jax.Array, x_B1D: jax.Array, runtime: Runtime
    ) -> jax.Array:
        memory = KeysValues(encoded_BSD, encoded_BSD)
        attend = _without_projecting(layer.cross_attention, prompts_BS != PAD_ID)
        return layer(x_B1D, _to_itself, memory, attend, runtime)[0]

    zeros_B1 = jnp.zeros_like(prompts_BS[:, :1])
    x_B1D = model.embed_previous(zeros_B1, zeros_B1, 1, runtime)
    return model.for_logits(model.decoder(x_B1D, apply_layer, runtime))[:, 0]


def _to_itself(_: jax.Array, __: jax.Array, values_BH1K: jax.Array, ___: Runtime) -> jax.Array:
    return values_BH1K


def _without_projecting(block: CrossAttention, is_read_BS: jax.Array) -> Attend:
    """Takes the one query to the states, and not every state to a key and a value.

    That saves a seventh of all the arithmetic. A key's bias would not change the softmax.
    """

    def attend(queries_BH1K: jax.Array, states_BSD: jax.Array, *_: object) -> jax.Array:
        heads, width, dtype = block.heads, queries_BH1K.shape[-1], queries_BH1K.dtype
        to_key_DHK, to_value_DHK = (
            each.kernel[...].reshape(-1, heads, width).astype(dtype)
            for each in (block.key, block.value)
        )
        queries_BHD = jnp.einsum("bhk,dhk->bhd", scaled(queries_BH1K)[:, :, 0], to_key_DHK)
        scores_BHS = _einsum_fp32("bhd,bsd->bhs", queries_BHD, states_BSD)
        weights_BHS = jax.nn.softmax(scores_BHS, where=is_read_BS[:, None]).astype(dtype)
        read_BHD = jnp.einsum("bhs,bsd->bhd", weights_BHS, states_BSD)
        read_BHK = jnp.einsum("bhd,dhk->bhk", read_BHD, to_value_DHK)
        if block.value.bias is not None:
            read_BHK += block.value.bias[...].reshape(heads, width).astype(dtype)
        return read_BHK[:, :, None]

    return attend
