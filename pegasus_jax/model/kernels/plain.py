"""Attention in plain XLA operations, arranged to keep the scores out of main memory.

Writing and reading the scores costs several times as much as computing them. So they are made a
few rows at a time, and made again wherever they are needed. It works on one device's rows and
heads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

from pegasus_jax.model.kernels.reference import ATTENTION_OUTPUT, SegmentMask, masked_scores, scaled

Arrays = tuple[jax.Array, ...]
Bias = jax.Array | None

# Two bfloat16 arrays of this many scores stay in a TPU's vector memory.
SCORES_AT_ONCE = 2**24

_einsum_fp32 = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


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
    results, _ = _by_rows(functools.partial(_read, for_cublas, bias_1HTS), for_cublas, *arguments)
    kept = [checkpoint_name(x, ATTENTION_OUTPUT) for x in results]
    return kept[0], (bias_1HTS, *arguments, *kept)


def _backward(for_cublas: bool, saved: Any, d_read: jax.Array) -> Any:
    bias_1HTS, *arrays = saved
    differentiate = functools.partial(_gradients, bias_1HTS)
    gradients, d_bias_1HTS = _by_rows(differentiate, for_cublas, *arrays, d_read)
    return d_bias_1HTS, *gradients, None


_attend.defvjp(_forward, _backward)


def _read(
    for_cublas: bool,
    bias_1HTS: Bias,
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: SegmentMask,
) -> tuple[Arrays, None]:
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
    return (read_BHTK, highest_BHT + jnp.log(sums[..., -1])), None


def _gradients(
    bias_1HTS: Bias,
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: SegmentMask,
    read_BHTK: jax.Array,
    log_total_BHT: jax.Array,
    d_read_BHTK: jax.Array,
) -> tuple[Arrays, Bias]:
    queries_BHTK = scaled(queries_BHTK)
    weights_BHTS = _weights(queries_BHTK, keys_BHSK, mask, bias_1HTS, log_total_BHT)
    d_weights_BHTS = _einsum_fp32("bhtk,bhsk->bhts", d_read_BHTK, values_BHSK)
    mean_BHT = (read_BHTK.astype(jnp.float32) * d_read_BHTK).sum(-1)
    d_scores_BHTS = (weights_BHTS * (d_weights_BHTS - mean_BHT[..., None])).astype(read_BHTK.dtype)
    gradients = (
        scaled(jnp.einsum("bhts,bhsk->bhtk", d_scores_BHTS, keys_BHSK)),
        jnp.einsum("bhts,bhtk->bhsk", d_scores_BHTS, queries_BHTK),
        jnp.einsum("bhts,bhtk->bhsk", weights_BHTS, d_read_BHTK),
    )
    if bias_1HTS is None:
        return gradients, None
    return gradients, d_scores_BHTS.sum(0, bias_1HTS.dtype, keepdims=True)


def _weights(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    mask: SegmentMask,
    bias_1HTS: Bias,
    shift_BHT: jax.Array,
) -> jax.Array:
    scores_BHTS = masked_scores(queries_BHTK, keys_BHSK, mask, bias_1HTS)
    return jnp.exp(scores_BHTS - shift_BHT[..., None]).astype(queries_BHTK.dtype)


def _by_rows(
    function: Callable[..., tuple[Arrays, Bias]], for_cublas: bool, *arguments: Any
) -> tuple[Arrays, Bias]:
    """As `lax.map` in batches, but that copies each batch in and out, and zeroes the results.

    The function's second result is summed over the batches.
    """
    (rows, *sizes, _), keys = arguments[0].shape, arguments[3].keys_BS.shape[1]
    room = max(1, SCORES_AT_ONCE // (math.prod(sizes) * keys))
    size = max(size for size in range(1, min(room, rows) + 1) if rows % size == 0)

    def pinned(arrays: Any) -> Any:
        """Or the compiler would turn the whole arrays after all."""
        in_order = functools.partial(with_layout_constraint, layouts=Layout((0, 1, 2, 3)))
        return _for_heads(in_order, arrays) if for_cublas else arrays

    def on_part(part: Any) -> tuple[Arrays, Bias]:
        results, term = function(*_turned(for_cublas, pinned(part)))
        return pinned(_turned(for_cublas, results)), term

    def fill(index: jax.Array, so_far: tuple[Arrays, Bias]) -> tuple[Arrays, Bias]:
        start = index * size
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), arguments)
        (results, total), (new, term) = so_far, on_part(part)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, new), jax.tree.map(jnp.add, total, term)

    results, total = jax.eval_shape(on_part, arguments)
    blank = tuple(jax.lax.empty(x.shape, x.dtype) for x in results)
    return jax.lax.fori_loop(0, rows // size, fill, (blank, jax.tree.map(jnp.zeros_like, total)))


def _turned(for_cublas: bool, arrays: Any) -> Any:
    return _for_heads(lambda x: x.swapaxes(1, 2), arrays) if for_cublas else arrays


def _for_heads(change: Callable[[jax.Array], jax.Array], arrays: Any) -> Any:
    """Changes all but the mask and the softmax's statistics."""
    return jax.tree.map(lambda x: change(x) if x.ndim == 4 else x, arrays)
