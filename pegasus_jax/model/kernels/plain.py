"""Attention in plain XLA operations, arranged to keep the scores out of main memory.

Writing and reading the scores costs several times as much as computing them. So they are made for
a few rows and a block of queries at a time, only with the run of keys that this block sees, and
made again wherever they are needed. It works on one device's rows and heads.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

from pegasus_jax.model.kernels.reference import (
    ATTENTION_OUTPUT,
    Mask,
    SegmentMask,
    masked_scores,
    scaled,
)

Arrays = tuple[jax.Array, ...]
Bias = jax.Array | None

# Two bfloat16 arrays of this many scores stay in a TPU's vector memory.
SCORES_AT_ONCE = 2**24
LONGEST_BLOCK = 512  # Of queries. A chip needs long products to be busy.
_MOST_RUNS = 4  # Lengths that a run of keys may have. Each is compiled.

_einsum_fp32 = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Results(NamedTuple):
    of_queries: Arrays
    of_keys: Arrays = ()
    of_bias: Bias = None


def attend(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: SegmentMask,
    bias_1HTS: jax.Array | None = None,
    *,
    for_cublas: bool,
) -> jax.Array:
    """cuBLAS writes every product to memory, and in one layout.

    For it, the scores are made once in each pass, and the whole arrays keep the projections'
    layout, with tokens first. Only the slices are turned, which are copied anyway.
    """
    arrays = _turned(for_cublas, (queries_BHTK, keys_BHSK, values_BHSK))
    return _turned(for_cublas, _attend(for_cublas, bias_1HTS, *arrays, mask))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(*arguments: Any) -> jax.Array:
    return _forward(*arguments)[0]


def _forward(for_cublas: bool, bias_1HTS: Bias, *arguments: Any) -> tuple[jax.Array, Any]:
    results = _by_rows(functools.partial(_read, for_cublas), for_cublas, bias_1HTS, *arguments)
    kept = [checkpoint_name(x, ATTENTION_OUTPUT) for x in results.of_queries]
    return kept[0], (bias_1HTS, *arguments, *kept)


def _backward(for_cublas: bool, saved: Any, d_read: jax.Array) -> Any:
    gradients = _by_rows(_gradients, for_cublas, *saved, d_read)
    return gradients.of_bias, *gradients.of_queries, *gradients.of_keys, None


_attend.defvjp(_forward, _backward)


def _read(
    for_cublas: bool,
    bias_1HTS: Bias,
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: Mask,
) -> _Results:
    """The output, and the logarithm of each softmax's denominator."""
    queries_BHTK = scaled(queries_BHTK)
    highest_BHT = masked_scores(queries_BHTK, keys_BHSK, mask, bias_1HTS).max(-1)
    if not for_cublas:  # Without the barrier, the compiler would store the product for both uses.
        queries_BHTK, highest_BHT = jax.lax.optimization_barrier((queries_BHTK, highest_BHT))
    weights_BHTS = _weights(queries_BHTK, keys_BHSK, mask, bias_1HTS, highest_BHT)
    # A column of ones sums the weights in the same product, on lanes that would be idle.
    with_ones = jnp.concatenate([values_BHSK, jnp.ones_like(values_BHSK[..., :1])], axis=-1)
    sums = _einsum_fp32("bhts,bhsk->bhtk", weights_BHTS, with_ones)
    read_BHTK = (sums[..., :-1] / sums[..., -1:]).astype(queries_BHTK.dtype)
    return _Results((read_BHTK, highest_BHT + jnp.log(sums[..., -1])))


def _gradients(
    bias_1HTS: Bias,
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: Mask,
    read_BHTK: jax.Array,
    log_total_BHT: jax.Array,
    d_read_BHTK: jax.Array,
) -> _Results:
    queries_BHTK = scaled(queries_BHTK)
    weights_BHTS = _weights(queries_BHTK, keys_BHSK, mask, bias_1HTS, log_total_BHT)
    d_weights_BHTS = _einsum_fp32("bhtk,bhsk->bhts", d_read_BHTK, values_BHSK)
    mean_BHT = (read_BHTK.astype(jnp.float32) * d_read_BHTK).sum(-1)
    d_scores_BHTS = (weights_BHTS * (d_weights_BHTS - mean_BHT[..., None])).astype(read_BHTK.dtype)
    return _Results(
        (scaled(jnp.einsum("bhts,bhsk->bhtk", d_scores_BHTS, keys_BHSK)),),
        (
            jnp.einsum("bhts,bhtk->bhsk", d_scores_BHTS, queries_BHTK),
            jnp.einsum("bhts,bhtk->bhsk", weights_BHTS, d_read_BHTK),
        ),
        None if bias_1HTS is None else d_scores_BHTS.sum(0, bias_1HTS.dtype, keepdims=True),
    )


def _weights(
    queries_BHTK: jax.Array, keys_BHSK: jax.Array, mask: Mask, bias_1HTS: Bias, shift_BHT: jax.Array
) -> jax.Array:
    scores_BHTS = masked_scores(queries_BHTK, keys_BHSK, mask, bias_1HTS)
    return jnp.exp(scores_BHTS - shift_BHT[..., None]).astype(queries_BHTK.dtype)


def _by_rows(
    function: Callable[..., _Results], for_cublas: bool, bias_1HTS: Bias, *arguments: Any
) -> _Results:
    """As `lax.map` in batches, but that copies each batch in and out, and zeroes the results."""
    mask, heads = arguments[3], arguments[0].shape[2 if for_cublas else 1]
    (rows, length), keys = mask.queries_BT.shape, mask.keys_BS.shape[1]
    block = _divisor(length, LONGEST_BLOCK)
    block = block if 2 * block > LONGEST_BLOCK else length
    unit = -(-keys // (_MOST_RUNS * LONGEST_BLOCK)) * LONGEST_BLOCK
    runs = (*range(unit, keys - unit // 2, unit), keys)
    size = _divisor(rows, SCORES_AT_ONCE // (heads * block * keys))
    if (block, *runs) != (length, keys):
        function = functools.partial(_by_blocks, function, block, runs)

    def pinned(arrays: Any) -> Any:
        """Fixes the layout, or the compiler would turn the whole arrays after all."""
        in_order = functools.partial(with_layout_constraint, layouts=Layout((0, 1, 2, 3)))
        return _for_heads(in_order, arrays) if for_cublas else arrays

    def on_part(part: Any) -> tuple[Any, Bias]:
        *results, term = function(bias_1HTS, *_turned(for_cublas, pinned(part)))
        return pinned(_turned(for_cublas, results)), term

    def fill(index: jax.Array, so_far: tuple[Any, Bias]) -> tuple[Any, Bias]:
        start = index * size
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), arguments)
        (results, total), (new, term) = so_far, on_part(part)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, new), jax.tree.map(jnp.add, total, term)

    results, total = jax.eval_shape(on_part, arguments)
    blank = jax.tree.map(lambda x: jax.lax.empty(x.shape, x.dtype), results)
    zero = jax.tree.map(jnp.zeros_like, total)
    (of_queries, of_keys), total = jax.lax.fori_loop(0, rows // size, fill, (blank, zero))
    return _Results(of_queries, of_keys, total)


def _by_blocks(
    function: Callable[..., _Results], block: int, runs: tuple[int, ...], *arguments: Any
) -> _Results:
    """Each block of queries gets the shortest of the `runs` of keys that holds all that it sees."""
    bias_1HTS, queries_BHTK, keys_BHSK, values_BHSK, mask, *of_queries = arguments
    cut = jax.lax.dynamic_slice_in_dim

    def add_block(index: jax.Array, totals: _Results) -> _Results:
        start = index * block
        visible_BTS = cut(mask.dense(), start, block, 1)
        is_real_BT = cut(mask.queries_BT, start, block, 1) != 0
        is_seen_S = (visible_BTS & is_real_BT[..., None]).any((0, 1))
        first = is_seen_S.argmax()
        needed = (is_seen_S * jnp.arange(1, runs[-1] + 1)).max() - first
        queries, *others = (cut(x, start, block, 2) for x in (queries_BHTK, *of_queries))

        def with_run(run: int, totals: _Results) -> _Results:
            at = jnp.minimum(first, runs[-1] - run)
            seen = (cut(x, at, run, 2) for x in (keys_BHSK, values_BHSK, visible_BTS))
            bias = jax.tree.map(lambda x: cut(cut(x, start, block, 2), at, run, 3), bias_1HTS)
            found = function(bias, queries, *seen, *others)
            corners = (start, 0), (at, 0), (start, at)
            return _Results(*map(_added_at, corners, totals, found))

        choice = (needed > jnp.array(runs[:-1], jnp.int32)).sum()
        return jax.lax.switch(choice, [functools.partial(with_run, run) for run in runs], totals)

    whole = jax.eval_shape(function, *arguments)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), whole)
    totals = jax.lax.fori_loop(0, queries_BHTK.shape[2] // block, add_block, zeros)
    return jax.tree.map(lambda total, like: total.astype(like.dtype), totals, whole)


def _added_at(corner: tuple[Any, Any], totals: Any, terms: Any) -> Any:
    """The corner is in the axes after the rows and the heads."""

    def add(total: jax.Array, term: jax.Array) -> jax.Array:
        starts = (0, 0, *corner)[: total.ndim]
        so_far = jax.lax.dynamic_slice(total, starts, term.shape)
        return jax.lax.dynamic_update_slice(total, so_far + term, starts)

    return jax.tree.map(add, totals, terms)


def _divisor(number: int, most: int) -> int:
    """The largest up to `most`, or 1."""
    return max(size for size in range(1, max(min(most, number), 1) + 1) if number % size == 0)


def _turned(for_cublas: bool, arrays: Any) -> Any:
    return _for_heads(lambda x: x.swapaxes(1, 2), arrays) if for_cublas else arrays


def _for_heads(change: Callable[[jax.Array], jax.Array], arrays: Any) -> Any:
    """Changes all but the mask and the softmax's statistics."""
    return jax.tree.map(lambda x: change(x) if x.ndim == 4 else x, arrays)
