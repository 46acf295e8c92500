"""From weights and documents' ids to summaries' ids, in one jitted function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pegasus_jax.decoding.cached import cached_step
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.search import Step, TopK, beam_search, greedy_search
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import Weights, abstract_weights, bind, gather_matrices, shardings_of
from pegasus_jax.sharding import batch_sharding, replicated
from pegasus_jax.text.ids import END_ID, PAD_ID, UNKNOWN_ID


def make_decoder(
    model_config: ModelConfig, compute: ComputeConfig, decoding_config: DecodingConfig, mesh: Mesh
) -> jax.stages.Wrapped:
    """A jitted `(weights, inputs) -> (tokens, scores)`. Every host can read its results."""
    runtime = Runtime.resolve(compute, mesh)
    beam_size, alpha = decoding_config.beam_size, decoding_config.alpha
    max_length = decoding_config.max_length
    if max_length is None:
        raise ValueError("make_decoder needs a DecodingConfig whose max_length is set")

    def decode(weights: Weights, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = bind(model_config, gather_matrices(weights, mesh, runtime.dtype))
        step, state = cached_step(model, inputs, beam_size, max_length, runtime)
        step = _only_text(step, decoding_config.min_length)
        wanted = (inputs != PAD_ID).any(axis=1)
        if beam_size == 1:
            return greedy_search(step, state, wanted, max_length, alpha)
        return beam_search(step, state, wanted, max_length, alpha, beam_size, _local_top_k(mesh))

    return jax.jit(
        decode,
        in_shardings=(shardings_of(abstract_weights(model_config, mesh)), batch_sharding(mesh)),
        out_shardings=replicated(mesh),
    )


def _only_text(step: Step, min_length: int) -> Step:
    """Rules out the pad, mask and reserved ids, and an end that comes too soon."""

    def restricted(
        state: Any, position: jax.Array, tokens: jax.Array, parents: jax.Array
    ) -> tuple[jax.Array, Any]:
        log_probabilities, state = step(state, position, tokens, parents)
        ids = jnp.arange(log_probabilities.shape[-1])
        allowed = (ids >= UNKNOWN_ID) | ((ids == END_ID) & (position + 1 >= min_length))
        return jnp.where(allowed, log_probabilities, -jnp.inf), state

    return restricted


def _local_top_k(mesh: Mesh) -> TopK:
    """Left to itself, the compiler gathers every row's logits onto every device for a top-k."""
    rows = batch_sharding(mesh).spec

    def top_k(x: jax.Array, k: int) -> Any:
        return jax.shard_map(
            lambda x: jax.lax.top_k(x, k), mesh=mesh, in_specs=rows, out_specs=rows
        )(x)

    return top_k
