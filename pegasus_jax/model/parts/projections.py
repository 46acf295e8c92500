"""Matrices, each declared with the axes along which the devices split it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime.sharding import LogicalAxes

# The name by which a remat policy saves results, so that no product is computed again. Of several
# named in a row, JAX saves only those that the backward pass reads: usually the last.
PROJECTED = "projected"


def table(
    rows: int, width: int, rngs: nnx.Rngs, axes: LogicalAxes, deviation: float | None = None
) -> nnx.Param:
    """With no axes, every device holds it whole."""
    values = jax.random.normal(rngs.params(), (rows, width)) * (deviation or width**-0.5)
    return nnx.Param(values, axes=axes)


class LowRank(nnx.Module):
    """What an adapter adds to a projection."""

    def __init__(self, down: jax.Array, up: jax.Array) -> None:
        self.down, self.up = nnx.Param(down), nnx.Param(up)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.down[...].astype(x.dtype) @ self.up[...].astype(x.dtype)


class Dense(nnx.Module):
    update: LowRank | None = None  # Only while training: all else takes an adapter merged.

    def __init__(
        self,
        shape: tuple[int, int],
        axes: LogicalAxes,
        initializer: jax.nn.initializers.Initializer,
        rngs: nnx.Rngs,
        *,
        bias: bool,
    ) -> None:
        self.kernel = nnx.Param(initializer(rngs.params(), shape), axes=axes)
        self.bias = nnx.Param(jnp.zeros(shape[1])) if bias else None

    def __call__(self, x: jax.Array, runtime: Runtime) -> jax.Array:
        kernel = self.kernel[...]
        copies = kernel.shape[:-2]  # One for each row shard, if a training step has gathered it.
        # Given three axes, XLA's CPU back end copies both operands of the gradient. Given two,
        # its TPU back end copies the result to split the heads.
        rows = x.reshape(*copies, -1, *x.shape[-1 if runtime.platform == "cpu" else 1 :])
        # A narrower kernel is not widened here, or the backward pass would keep the wide copy.
        kernel = kernel.astype(x.dtype) if kernel.dtype == jnp.float32 else kernel
        y = (jax.vmap(jnp.matmul) if copies else jnp.matmul)(rows, kernel)
        if self.update is not None:
            y += self.update(rows)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        return checkpoint_name(y, PROJECTED).reshape(*x.shape[:-1], -1)
