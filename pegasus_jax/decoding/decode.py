"""From weights and documents' ids to summaries' ids, in one jitted function."""

from typing import Any

import jax
from jax.sharding import Mesh

from pegasus_jax.decoding.cached import cached_step
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.rules import with_rules
from pegasus_jax.decoding.sampling import sampler
from pegasus_jax.decoding.search import TopK, beam_search, follow_paths, likeliest
from pegasus_jax.errors import require
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import Weights, abstract_weights, bind, gather_matrices, shardings_of
from pegasus_jax.sharding import batch_sharding, replicated
from pegasus_jax.text.ids import PAD_ID, UNKNOWN_ID


def make_decoder(
    model_config: ModelConfig,
    compute: ComputeConfig,
    decoding_config: DecodingConfig,
    mesh: Mesh,
    n_best: int = 1,
) -> jax.stages.Wrapped:
    """A jitted `(weights, inputs) -> (tokens, scores)`. Every host can read its results.

    They have `n_best` rows for each document, best first.
    """
    config, runtime = decoding_config, Runtime.resolve(compute, mesh)
    config.check_n_best(n_best)
    pieces = model_config.vocab_size - UNKNOWN_ID
    require(
        not config.no_repeat_ngram_size or config.min_length <= pieces + 1,
        f"With n-grams blocked, the vocabulary's {pieces} pieces could run out before "
        f"--min-length {config.min_length}. Lower that, or give --no-repeat-ngram-size 0.",
    )
    width = n_best if config.temperature else config.beam_size
    top_k = _local_top_k(mesh)

    def decode(weights: Weights, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = bind(model_config, gather_matrices(weights, mesh, runtime.dtype))
        step, state = cached_step(model, inputs, width, config.length_limit, runtime)
        step = with_rules(step, config)
        wanted = (inputs != PAD_ID).any(axis=1)
        if config.beam_size > 1:
            tokens, scores = beam_search(step, state, wanted, config, n_best, top_k)
        else:
            choose = sampler(inputs, config, top_k) if config.temperature else likeliest
            tokens, scores = follow_paths(step, state, wanted, config, n_best, choose)
        return tokens.reshape(-1, config.length_limit), scores.reshape(-1)

    return jax.jit(
        decode,
        in_shardings=(shardings_of(abstract_weights(model_config, mesh)), batch_sharding(mesh)),
        out_shardings=replicated(mesh),
    )


def _local_top_k(mesh: Mesh) -> TopK:
    """Left to itself, the compiler gathers every row's logits onto every device for a top-k."""
    rows = batch_sharding(mesh).spec

    def top_k(x: jax.Array, k: int) -> Any:
        return jax.shard_map(
            lambda x: jax.lax.top_k(x, k), mesh=mesh, in_specs=rows, out_specs=rows
        )(x)

    return top_k
