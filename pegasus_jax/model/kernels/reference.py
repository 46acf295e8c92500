"""Attention as it is defined, and the masks that it takes."""

import dataclasses

import jax
import jax.numpy as jnp

ATTENTION_OUTPUT = "attention_output"  # The name by which a remat policy saves a kernel's results.
HIDDEN_SCORE = -1e30  # Finite, so that a padding token that sees nothing gives no NaN.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SegmentMask:
    """A token sees the tokens of its own segment. This is the form that fused kernels take.

    Segment 0 is padding. A causal mask has the same segments on both sides.
    """

    queries_BT: jax.Array
    keys_BS: jax.Array
    causal: bool = dataclasses.field(default=False, metadata={"static": True})

    def dense(self) -> jax.Array:
        visible_BTS = self.queries_BT[:, :, None] == self.keys_BS[:, None, :]
        return jnp.tril(visible_BTS) if self.causal else visible_BTS


Mask = SegmentMask | jax.Array  # The array is boolean, (B, T, S).


def scaled(x_BHTK: jax.Array) -> jax.Array:
    """Each kernel scales its own queries, since cuDNN does it for nothing."""
    return x_BHTK * x_BHTK.shape[-1] ** -0.5


def masked_scores(
    queries_BHTK: jax.Array, keys_BHSK: jax.Array, mask: Mask, bias_GHTS: jax.Array | None
) -> jax.Array:
    visible_BTS = mask.dense() if isinstance(mask, SegmentMask) else mask
    scores_BHTS = jnp.einsum(
        "bhtk,bhsk->bhts", queries_BHTK, keys_BHSK, preferred_element_type=jnp.float32
    )
    if bias_GHTS is not None:
        in_runs = scores_BHTS.reshape(len(bias_GHTS), -1, *scores_BHTS.shape[1:])
        scores_BHTS = (in_runs + bias_GHTS[:, None]).reshape(scores_BHTS.shape)
    return scores_BHTS + jnp.where(visible_BTS, 0, HIDDEN_SCORE)[:, None]


def attend(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: Mask,
    bias_GHTS: jax.Array | None = None,
    *,
    apart: bool = False,
) -> jax.Array:
    """The softmax is in fp32. With few queries, a CPU is twice as fast if it is kept `apart`."""
    scores_BHTS = masked_scores(scaled(queries_BHTK), keys_BHSK, mask, bias_GHTS)
    weights_BHTS = jnp.exp(scores_BHTS - jax.lax.stop_gradient(scores_BHTS).max(-1, keepdims=True))
    weights_BHTS = jax.lax.optimization_barrier(weights_BHTS) if apart else weights_BHTS
    dtype = queries_BHTK.dtype
    read_BHTK = jnp.einsum("bhts,bhsk->bhtk", weights_BHTS.astype(dtype), values_BHSK)
    # Dividing last saves passes over the weights, forward and backward.
    return (read_BHTK / weights_BHTS.sum(-1, keepdims=True)).astype(dtype)
