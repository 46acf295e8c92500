"""How one pass through the model runs: the compute settings, resolved for a mesh, and dropout."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.runtime import sharding

TPU_LOSS_CHUNK = 2048
_DEFAULTS = {
    "cpu": ("float32", "auto", 512),
    "tpu": ("bfloat16", "save_attention", TPU_LOSS_CHUNK),
    "gpu": ("bfloat16", "save_attention", 4096),
}
# In activations that a GPU passes through a stack: 24,000 steps of LARGE's 32 rows of 512 tokens.
_UNROLLING_PAYS = 4e11


class Dropout:
    """Masks are shared along one axis, which takes few random bits.

    Each call draws a new mask from the key. Without a key, nothing is dropped.
    """

    def __init__(self, rate: float = 0.0, key: jax.Array | None = None) -> None:
        self.rate = rate
        self._key = key if rate > 0 else None
        self._draws = itertools.count()

    def __call__(self, x: jax.Array, shared_axis: int) -> jax.Array:
        return x * self.factors(x, shared_axis)

    def factors(self, x: jax.Array, shared_axis: int) -> jax.Array:
        """What to multiply `x` by."""
        if self._key is None:
            return jnp.ones([1] * x.ndim, x.dtype)
        shape = list(x.shape)
        shape[shared_axis] = 1
        key = jax.random.fold_in(self._key, next(self._draws))
        kept = jax.random.bernoulli(key, 1 - self.rate, shape)
        # Or the compiler would make each factor from its bits anew, for all that it multiplies.
        return jax.lax.optimization_barrier((kept / (1 - self.rate)).astype(x.dtype))

    def split(self, count: int) -> jax.Array | None:
        """Keys for `count` independent streams, such as one for each layer."""
        if self._key is None:
            return None
        return jax.random.split(jax.random.fold_in(self._key, next(self._draws)), count)


@dataclass(frozen=True)
class Runtime:
    mesh: Mesh
    platform: str
    dtype: jnp.dtype
    attention: str
    remat: str
    scan_layers: bool | None
    loss_chunk_tokens: int
    keep_gathered: bool | None
    packed: bool  # If not, a row holds at most one example, and any padding comes after it.
    fits_remat: bool  # Whether `remat` gives way to the policy that suits the device's memory.
    passes: int = 1  # How often the compiled pass will run.
    dropout: Dropout = field(default_factory=Dropout)
    # When a stack gathers each layer's matrices. None: they are at hand, or left to the compiler.
    gathers_layers: Literal["once", "in_both_passes"] | None = None

    @classmethod
    def resolve(cls, compute: ComputeConfig, mesh: Mesh, *, packed: bool = True) -> Self:
        # Not the default backend: a CPU host may be compiling for a TPU.
        platform = mesh.devices.flat[0].platform
        dtype, remat, chunk = _DEFAULTS.get(platform, _DEFAULTS["gpu"])
        return cls(
            mesh=mesh,
            platform=platform,
            attention=compute.attention,
            dtype=jnp.dtype(dtype if compute.dtype == "auto" else compute.dtype),
            remat=remat if compute.remat == "auto" else compute.remat,
            scan_layers=compute.scan_layers,
            loss_chunk_tokens=compute.loss_chunk_tokens or chunk,
            keep_gathered=compute.keep_gathered,
            packed=packed,
            fits_remat=platform == "gpu" and compute.remat == "auto",
        )

    def scans(self, depth: int, activations: int) -> bool:
        """A scan's stacking of what the backward pass needs takes about a tenth of the step.

        Unrolling avoids that, and takes longer to compile. On a CPU that pays for a few layers of
        some size, and on a GPU in a long run.
        """
        if self.scan_layers is not None:
            return self.scan_layers
        if self.platform == "gpu":
            return self.passes * activations / sharding.row_shards(self.mesh) < _UNROLLING_PAYS
        return self.platform != "cpu" or depth > 6 or activations < 2**18

    def remat_for(self, depth: int, activations: int) -> str:
        """A CPU keeps all that the backward pass needs, until that would take some 10 GiB."""
        if self.remat != "auto":
            return self.remat
        return "none" if depth * activations < 10**8 else "save_attention"

    def with_dropout(self, rate: float, key: jax.Array | None) -> Self:
        return replace(self, dropout=Dropout(rate, key))

    def constrain(self, x: jax.Array, *axes: str | None) -> jax.Array:
        return sharding.constrain(x, self.mesh, *axes)
