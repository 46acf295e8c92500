"""cuDNN's fused attention, for NVIDIA GPUs. It works on one device's rows and heads."""

import jax
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.kernels.reference import ATTENTION_OUTPUT, SegmentMask


def attend(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: SegmentMask,
    *,
    emulate: bool,
) -> jax.Array:
    read_BTHK = jax.nn.dot_product_attention(
        queries_BHTK.swapaxes(1, 2),
        keys_BHSK.swapaxes(1, 2),
        values_BHSK.swapaxes(1, 2),
        mask=mask.dense()[:, None],
        scale=1.0,
        implementation="xla" if emulate else "cudnn",
    )
    return checkpoint_name(read_BTHK.swapaxes(1, 2), ATTENTION_OUTPUT)
