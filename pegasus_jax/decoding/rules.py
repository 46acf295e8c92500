"""Which tokens may come next. The probabilities of those that may are not renormalized."""

import jax
import jax.numpy as jnp

from pegasus_jax.decoding.settings import Settings
from pegasus_jax.text.ids import END_ID, PAD_ID, IdLayout


def log_probabilities(
    logits_V: jax.Array,
    tokens_L: jax.Array,
    position: jax.Array,
    input_length: jax.Array,
    settings: Settings,
    ids: IdLayout,
    start_id: int,
) -> jax.Array:
    """Of one beam's next token, under the rules. They apply in Transformers' order."""

    def penalized(x_V: jax.Array) -> jax.Array:
        if (penalty := settings.repetition_penalty) is None:
            return x_V
        old = x_V[seen := jnp.append(tokens_L, start_id)]
        return x_V.at[seen].set(jnp.where(old < 0, old * penalty, old / penalty))

    # As Transformers does: beam search penalizes log-probabilities, and the others logits.
    if settings.beam_size > 1:
        next_V = penalized(jax.nn.log_softmax(logits_V))
    else:
        next_V = jax.nn.log_softmax(penalized(logits_V))

    ids_V, length, size = jnp.arange(len(next_V)), position + 1, settings.no_repeat_ngram_size
    may_end = length >= jnp.minimum(settings.min_length, input_length + settings.beyond_input)
    allowed_V = (ids_V >= ids.first_written) | ((ids_V == END_ID) & may_end)
    next_V = jnp.where(allowed_V, next_V, -jnp.inf)

    ends = settings.force_end & (length == settings.max_length)
    is_forced = ends | (settings.force_start & (length == 1))
    forced = jnp.where(ends, END_ID, next(iter(ids.opening), PAD_ID))
    next_V = jnp.where(is_forced, jnp.where(ids_V == forced, 0, -jnp.inf), next_V)
    if 0 < size <= settings.max_length:
        # Transformers counts the start token too.
        repeats_S = _repeats(jnp.append(start_id, tokens_L), length, size)
        next_V = next_V.at[jnp.where(is_forced, PAD_ID, repeats_S)].set(-jnp.inf)
    return next_V


def _repeats(tokens_L: jax.Array, position: jax.Array, size: int) -> jax.Array:
    """Each n-gram's last token if the beam now ends with its other tokens, else the pad id."""
    starts_S, offsets = jnp.arange(len(tokens_L) - size + 1), jnp.arange(size - 1)
    tail = tokens_L[jnp.maximum(position - size + 1, 0) + offsets]
    matches_S = (tokens_L[starts_S[:, None] + offsets] == tail).all(-1)
    # An n-gram that is not yet written in full ends in padding.
    return jnp.where(matches_S, tokens_L[size - 1 :], PAD_ID)
