"""Greedy and beam search over any step function.

Both return each row's tokens, padded after the end id, and its score; a row that is not `wanted`
gets no tokens and scores 0. Shapes: B rows, W beams, C candidates, L length, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pegasus_jax.text.ids import END_ID, PAD_ID

# (state, position, tokens_BW, parents_BW) -> (log_probabilities_BWV, state). Beam w is the last
# call's beam parents_BW[:, w] followed by tokens_BW[:, w]; at position 0 the tokens are padding.
Step = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]
TopK = Callable[[jax.Array, int], Sequence[jax.Array]]


def length_penalty(length: jax.Array | int, alpha: float) -> jax.Array:
    return ((5 + jnp.asarray(length, jnp.float32)) / 6) ** alpha


class _Greedy(NamedTuple):
    position: jax.Array
    state: Any
    tokens_BL: jax.Array
    log_probability_B: jax.Array
    going_B: jax.Array


def greedy_search(
    step: Step, state: Any, wanted_B: jax.Array, max_length: int, alpha: float
) -> tuple[jax.Array, jax.Array]:
    rows = len(wanted_B)

    def unfinished(now: _Greedy) -> jax.Array:
        return (now.position < max_length) & now.going_B.any()

    def extend(now: _Greedy) -> _Greedy:
        last_BW = now.tokens_BL[:, jnp.maximum(now.position - 1, 0), None]
        next_BWV, state = step(now.state, now.position, last_BW, jnp.zeros_like(last_BW))
        token_B = jnp.where(now.going_B, next_BWV[:, 0].argmax(-1), PAD_ID)
        return _Greedy(
            position=now.position + 1,
            state=state,
            tokens_BL=now.tokens_BL.at[:, now.position].set(token_B),
            log_probability_B=now.log_probability_B
            + jnp.where(now.going_B, next_BWV[:, 0].max(-1), 0),
            going_B=now.going_B & (token_B != END_ID),
        )

    blank_BL = jnp.full((rows, max_length), PAD_ID, jnp.int32)
    start = _Greedy(jnp.int32(0), state, blank_BL, jnp.zeros(rows), wanted_B)
    end = jax.lax.while_loop(unfinished, extend, start)
    length_B = jnp.sum(end.tokens_BL != PAD_ID, axis=1)
    return end.tokens_BL, end.log_probability_B / length_penalty(length_B, alpha)


class _Beams(NamedTuple):
    position: jax.Array
    state: Any
    tokens_BWL: jax.Array
    parents_BW: jax.Array
    log_probability_BW: jax.Array  # In falling order.
    best_tokens_BL: jax.Array
    best_score_B: jax.Array


def beam_search(
    step: Step,
    state: Any,
    wanted_B: jax.Array,
    max_length: int,
    alpha: float,
    beam_size: int,
    top_k: TopK = jax.lax.top_k,
) -> tuple[jax.Array, jax.Array]:
    rows = len(wanted_B)

    def can_improve(now: _Beams) -> jax.Array:
        # Log-probabilities only fall, and the longest length has the kindest penalty.
        bound_B = now.log_probability_BW[:, 0] / length_penalty(max_length, alpha)
        return (now.position < max_length) & (bound_B > now.best_score_B).any()

    def extend(now: _Beams) -> _Beams:
        last_BW = now.tokens_BWL[:, :, jnp.maximum(now.position - 1, 0)]
        next_BWV, state = step(now.state, now.position, last_BW, now.parents_BW)
        log_probability_BC, parents_BC, token_BC = _candidates(
            now.log_probability_BW, next_BWV, top_k
        )
        tokens_BCL = _pick(now.tokens_BWL, parents_BC).at[:, :, now.position].set(token_BC)

        length = now.position + 1
        ended_BC = (token_BC == END_ID) | (length == max_length)
        score_BC = jnp.where(ended_BC, log_probability_BC / length_penalty(length, alpha), -jnp.inf)
        winner_BL = _pick(tokens_BCL, score_BC.argmax(1, keepdims=True))[:, 0]
        better_B = score_BC.max(1) > now.best_score_B

        open_BC = jnp.where(ended_BC, -jnp.inf, log_probability_BC)
        log_probability_BW, kept_BW = top_k(open_BC, beam_size)
        return _Beams(
            position=length,
            state=state,
            tokens_BWL=_pick(tokens_BCL, kept_BW),
            parents_BW=_pick(parents_BC, kept_BW),
            log_probability_BW=log_probability_BW,
            best_tokens_BL=jnp.where(better_B[:, None], winner_BL, now.best_tokens_BL),
            best_score_B=jnp.where(better_B, score_BC.max(1), now.best_score_B),
        )

    # The beams start out equal, so only the first is alive.
    alive_BW = wanted_B[:, None] & (jnp.arange(beam_size) == 0)
    start = _Beams(
        position=jnp.int32(0),
        state=state,
        tokens_BWL=jnp.full((rows, beam_size, max_length), PAD_ID, jnp.int32),
        parents_BW=jnp.zeros((rows, beam_size), jnp.int32),
        log_probability_BW=jnp.where(alive_BW, 0, -jnp.inf).astype(jnp.float32),
        best_tokens_BL=jnp.full((rows, max_length), PAD_ID, jnp.int32),
        best_score_B=jnp.where(wanted_B, -jnp.inf, 0).astype(jnp.float32),
    )
    end = jax.lax.while_loop(can_improve, extend, start)
    return end.best_tokens_BL, end.best_score_B


def _candidates(
    log_probability_BW: jax.Array, next_BWV: jax.Array, top_k: TopK
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The 2W likeliest continuations, of which at most W end: log-probability, beam and token."""
    rows, beam_size, vocab_size = next_BWV.shape
    per_beam = min(2 * beam_size, vocab_size)
    top, tokens = top_k(next_BWV.reshape(-1, vocab_size), per_beam)
    totals = (log_probability_BW.reshape(-1, 1) + top).reshape(rows, -1)
    log_probability_BC, index_BC = top_k(totals, 2 * beam_size)
    return log_probability_BC, index_BC // per_beam, _pick(tokens.reshape(rows, -1), index_BC)


def _pick(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes the second axis, row by row."""
    return jax.vmap(lambda row, chosen: row[chosen])(x, indices)
