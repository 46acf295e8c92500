"""JAX's Splash attention, a Pallas kernel for TPUs. It works on one device's rows and heads."""

import jax
import jax.numpy as jnp

from pegasus_jax.model.kernels.reference import ATTENTION_OUTPUT, SegmentMask, scaled

LANES = 128  # The kernel takes lengths in multiples of this.
_PADDING_SEGMENT = -1


def attend(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: SegmentMask,
    *,
    interpret: bool,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # It is slow to load.

    heads, length = queries_BHTK.shape[1:3]
    segments = splash.SegmentIds(
        *(_pad(ids, 1, _PADDING_SEGMENT) for ids in (mask.queries_BT, mask.keys_BS))
    )
    shape = segments.q.shape[1], segments.kv.shape[1]
    query_block, key_block = map(_block_size, shape)
    pattern = splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * heads),
        block_sizes=splash.BlockSizes(
            block_q=query_block,
            block_kv=key_block,
            block_q_dkv=query_block,
            block_kv_dkv=key_block,
            use_fused_bwd_kernel=True,
        ),
        residual_checkpoint_name=ATTENTION_OUTPUT,
        interpret=interpret,
    )
    padded = (_pad(x, 2, 0) for x in (scaled(queries_BHTK), keys_BHSK, values_BHSK))
    return jax.vmap(kernel)(*padded, segments)[:, :, :length]


def _pad(x: jax.Array, axis: int, value: int) -> jax.Array:
    widths = [(0, -size % LANES if index == axis else 0) for index, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def _block_size(length: int) -> int:
    return next(size for size in (512, 640, 384, 256, LANES) if length % size == 0)
