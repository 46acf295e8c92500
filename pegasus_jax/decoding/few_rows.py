"""Products of large weights with a few rows, as a step of decoding has, on a CPU.

XLA's CPU back end repacks a product's right operand at every call. With few rows, that takes
longer than the arithmetic, so here the weights go on the left.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from pegasus_jax.model.parts.projections import Dense
from pegasus_jax.model.runtime import Runtime

TRANSPOSED = "kernel_OI"
_keep_layout = jax.lax.optimization_barrier  # Or the compiler would undo the transposes.


def applies(runtime: Runtime) -> bool:
    return runtime.platform == "cpu"


def product(x: jax.Array, kernel_OI: jax.Array, bias_O: jax.Array | None) -> jax.Array:
    """In fp32."""
    x_IR = _keep_layout(x.reshape(-1, x.shape[-1]).T)
    y_OR = _keep_layout(jnp.matmul(kernel_OI, x_IR, preferred_element_type=jnp.float32))
    y = y_OR.T.reshape(*x.shape[:-1], -1)
    return y if bias_O is None else y + bias_O


class _WeightsFirst(nnx.Module):
    def __init__(self, dense: Dense) -> None:
        self.kernel_OI, self.bias = dense.kernel, dense.bias

    def __call__(self, x: jax.Array, _runtime: Runtime) -> jax.Array:
        bias_O = None if self.bias is None else self.bias[...]
        return product(x, self.kernel_OI[...], bias_O).astype(x.dtype)


def put_weights_first(layer: nnx.Module) -> None:
    """Replaces each projection. The caller transposes the weights that are named `TRANSPOSED`."""
    for _, block in list(nnx.iter_children(layer)):
        for name, part in list(nnx.iter_children(block)):
            if isinstance(part, Dense):
                setattr(block, str(name), _WeightsFirst(part))
