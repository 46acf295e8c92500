"""Greedy search, sampling and beam search over any step function.

Each returns every row's summaries, best first and padded after the end id, and their scores. A
place for which no summary was found scores -inf. A row that is not `wanted` gets no tokens and
scores 0. Shapes: B rows, W beams, N summaries, C candidates, L length, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.text.ids import END_ID, PAD_ID

# (state, position, tokens_BWL, parents_BW) -> (log_probabilities_BWV, state). The tokens are each
# beam's so far, padded from `position` on. Beam w extends the last call's beam parents_BW[:, w].
Step = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]
# (log_probabilities_BWV, position) -> tokens_BW
Choose = Callable[[jax.Array, jax.Array], jax.Array]
TopK = Callable[[jax.Array, int], Sequence[jax.Array]]


def likeliest(next_BWV: jax.Array, _position: jax.Array) -> jax.Array:
    return next_BWV.argmax(-1)


def _score(
    log_probability: jax.Array, length: jax.Array | int, config: DecodingConfig
) -> jax.Array:
    size = jnp.maximum(jnp.asarray(length, jnp.float32), 1)
    base = (5 + size) / 6 if config.length_penalty == "paper" else size
    return log_probability / base**config.alpha


class _Paths(NamedTuple):
    position: jax.Array
    state: Any
    tokens_BNL: jax.Array
    log_probability_BN: jax.Array
    going_BN: jax.Array


def follow_paths(
    step: Step,
    state: Any,
    wanted_B: jax.Array,
    config: DecodingConfig,
    count: int = 1,
    choose: Choose = likeliest,
) -> tuple[jax.Array, jax.Array]:
    """Writes `count` summaries for each row, and never takes a chosen token back."""
    shape, max_length = (len(wanted_B), count), config.length_limit
    own_BN = jnp.broadcast_to(jnp.arange(count), shape)

    def unfinished(now: _Paths) -> jax.Array:
        return (now.position < max_length) & now.going_BN.any()

    def extend(now: _Paths) -> _Paths:
        next_BNV, state = step(now.state, now.position, now.tokens_BNL, own_BN)
        token_BN = jnp.where(now.going_BN, choose(next_BNV, now.position), PAD_ID)
        gain_BN = jnp.take_along_axis(next_BNV, token_BN[..., None], axis=-1)[..., 0]
        return _Paths(
            position=now.position + 1,
            state=state,
            tokens_BNL=now.tokens_BNL.at[:, :, now.position].set(token_BN),
            log_probability_BN=now.log_probability_BN + jnp.where(now.going_BN, gain_BN, 0),
            going_BN=now.going_BN & (token_BN != END_ID),
        )

    blank_BNL = jnp.full((*shape, max_length), PAD_ID, jnp.int32)
    going_BN = jnp.broadcast_to(wanted_B[:, None], shape)
    start = _Paths(jnp.int32(0), state, blank_BNL, jnp.zeros(shape), going_BN)
    end = jax.lax.while_loop(unfinished, extend, start)
    score_BN = _score(end.log_probability_BN, jnp.sum(end.tokens_BNL != PAD_ID, axis=-1), config)
    order_BN = jnp.argsort(-score_BN)
    return _pick(end.tokens_BNL, order_BN), _pick(score_BN, order_BN)


class _Beams(NamedTuple):
    position: jax.Array
    state: Any
    tokens_BWL: jax.Array
    parents_BW: jax.Array
    log_probability_BW: jax.Array  # In falling order.
    finished_BNL: jax.Array
    score_BN: jax.Array  # In falling order.
    going_B: jax.Array  # A row that has stopped keeps its result, however long the others go on.


def beam_search(
    step: Step,
    state: Any,
    wanted_B: jax.Array,
    config: DecodingConfig,
    count: int = 1,
    top_k: TopK = jax.lax.top_k,
) -> tuple[jax.Array, jax.Array]:
    rows, beam_size, max_length = len(wanted_B), config.beam_size, config.length_limit
    # Transformers waits for a whole beam of summaries, and lets only the W best candidates finish.
    is_paper = config.length_penalty == "paper"
    kept = count if is_paper else beam_size
    may_finish_C = jnp.arange(2 * beam_size) < (2 * beam_size if is_paper else beam_size)

    def unfinished(now: _Beams) -> jax.Array:
        return (now.position < max_length) & now.going_B.any()

    def extend(now: _Beams) -> _Beams:
        next_BWV, state = step(now.state, now.position, now.tokens_BWL, now.parents_BW)
        log_probability_BC, parents_BC, token_BC = _candidates(
            now.log_probability_BW, next_BWV, top_k
        )
        tokens_BCL = _pick(now.tokens_BWL, parents_BC).at[:, :, now.position].set(token_BC)

        length = now.position + 1
        ended_BC = (token_BC == END_ID) | (length == max_length)
        finishes_BC = ended_BC & may_finish_C & now.going_B[:, None]
        score_BC = jnp.where(finishes_BC, _score(log_probability_BC, length, config), -jnp.inf)
        score_BN, best_BN = top_k(jnp.concatenate([now.score_BN, score_BC], axis=1), kept)

        open_BC = jnp.where(ended_BC, -jnp.inf, log_probability_BC)
        log_probability_BW, kept_BW = top_k(open_BC, beam_size)
        hopeful_B = _is_hopeful(log_probability_BW[:, 0], score_BN[:, -1], length, config)
        return _Beams(
            position=length,
            state=state,
            tokens_BWL=_pick(tokens_BCL, kept_BW),
            parents_BW=_pick(parents_BC, kept_BW),
            log_probability_BW=log_probability_BW,
            finished_BNL=_pick(jnp.concatenate([now.finished_BNL, tokens_BCL], axis=1), best_BN),
            score_BN=score_BN,
            going_B=now.going_B & hopeful_B,
        )

    # The beams start out equal, so only the first is alive.
    alive_BW = wanted_B[:, None] & (jnp.arange(beam_size) == 0)
    start = _Beams(
        position=jnp.int32(0),
        state=state,
        tokens_BWL=jnp.full((rows, beam_size, max_length), PAD_ID, jnp.int32),
        parents_BW=jnp.zeros((rows, beam_size), jnp.int32),
        log_probability_BW=jnp.where(alive_BW, 0, -jnp.inf).astype(jnp.float32),
        finished_BNL=jnp.full((rows, kept, max_length), PAD_ID, jnp.int32),
        score_BN=jnp.full((rows, kept), -jnp.inf, jnp.float32),
        going_B=wanted_B,
    )
    end = jax.lax.while_loop(unfinished, extend, start)
    return end.finished_BNL[:, :count], jnp.where(wanted_B[:, None], end.score_BN[:, :count], 0)


def _is_hopeful(
    best_open_B: jax.Array, worst_kept_B: jax.Array, length: jax.Array, config: DecodingConfig
) -> jax.Array:
    """The stop rule: whether a row's likeliest beam may still displace a finished summary."""
    if config.length_penalty == "paper" or config.early_stopping == "never":
        # Exact: log-probabilities only fall, and the longest length has the kindest penalty.
        return _score(best_open_B, config.length_limit, config) > worst_kept_B
    if config.early_stopping:
        return worst_kept_B == -jnp.inf
    return _score(best_open_B, length, config) > worst_kept_B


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
