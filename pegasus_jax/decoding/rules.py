"""Which tokens may come next. The probabilities of those that may are not renormalized."""

from typing import Any

import jax
import jax.numpy as jnp

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.search import Step
from pegasus_jax.text.ids import END_ID, PAD_ID, UNKNOWN_ID


def with_rules(step: Step, config: DecodingConfig) -> Step:
    """Always rules out the pad, mask and reserved ids. A rule that is off costs nothing."""

    def restricted(
        state: Any, position: jax.Array, tokens_BWL: jax.Array, parents_BW: jax.Array
    ) -> tuple[jax.Array, Any]:
        next_BWV, state = step(state, position, tokens_BWL, parents_BW)
        ids_V, length = jnp.arange(next_BWV.shape[-1]), position + 1
        allowed_V = (ids_V >= UNKNOWN_ID) | ((ids_V == END_ID) & (length >= config.min_length))
        next_BWV = jnp.where(allowed_V, next_BWV, -jnp.inf)
        if config.force_end:
            only_end_V = jnp.where(ids_V == END_ID, 0.0, -jnp.inf)
            next_BWV = jnp.where(length == config.length_limit, only_end_V, next_BWV)
        if 0 < config.no_repeat_ngram_size < config.length_limit:
            repeats_BWS = _repeats(tokens_BWL, position, config.no_repeat_ngram_size)
            next_BWV = jax.vmap(jax.vmap(_rule_out))(next_BWV, repeats_BWS)
        return next_BWV, state

    return restricted


def _repeats(tokens_BWL: jax.Array, position: jax.Array, size: int) -> jax.Array:
    """Each n-gram's last token if the beam now ends with its other tokens, else the pad id.

    Transformers counts the start token too, in vain: it is the pad id, which never comes again.
    """
    starts_S = jnp.arange(tokens_BWL.shape[-1] - size + 1)
    offsets = jnp.arange(size - 1)
    tail = tokens_BWL[..., jnp.maximum(position - size + 1, 0) + offsets]
    heads = tokens_BWL[..., starts_S[:, None] + offsets]
    matches_BWS = (heads == tail[:, :, None]).all(-1)
    # An n-gram that is not yet written in full ends in padding.
    last_BWS = tokens_BWL[..., size - 1 :]
    return jnp.where(matches_BWS, last_BWS, PAD_ID)


def _rule_out(next_V: jax.Array, ids: jax.Array) -> jax.Array:
    return next_V.at[ids].set(-jnp.inf)
