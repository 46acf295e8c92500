"""Which kernel computes an attention, and how it is spread over the mesh."""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.kernels import cudnn, native, plain, reference, splash
from pegasus_jax.model.kernels.reference import ATTENTION_OUTPUT, Mask, SegmentMask
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime import sharding

FUSED = "splash", "cudnn"
# The fused kernels that failed their check in this process, and that "auto" no longer takes.
failed: set[str] = set()


@jax.named_scope("attention")
def attend(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    mask: Mask,
    runtime: Runtime,
    bias_GHTS: jax.Array | None = None,
) -> jax.Array:
    biases = [] if bias_GHTS is None else [bias_GHTS]
    arguments = queries_BHTK, keys_BHSK, values_BHSK, mask
    _, heads, length, width = queries_BHTK.shape
    if not isinstance(mask, SegmentMask):  # A step of decoding.
        if length <= native.WIDEST_BLOCK and _has_native(runtime, width):
            return native.attend_in_a_step(*arguments[:3], mask, *biases)
        return reference.attend(*arguments, *biases, apart=runtime.platform == "cpu")
    name = kernel_name(runtime, width, length, keys_BHSK.shape[2], bool(biases))
    if name == "native":
        return native.attend(*arguments[:3], mask)
    if name == "reference":
        return checkpoint_name(reference.attend(*arguments, *biases), ATTENTION_OUTPUT)
    whole_heads = heads % runtime.mesh.shape["tensor"] == 0
    split = sharding.partition("rows", "heads" if whole_heads else None)
    return jax.shard_map(
        _kernel(name, runtime),
        mesh=runtime.mesh,
        in_specs=(split, split, split, sharding.partition("rows"), *[split] * len(biases)),
        out_specs=split,
        check_vma=False,
    )(*arguments, *biases)


def kernel_name(runtime: Runtime, width: int, queries: int, keys: int, biased: bool = False) -> str:
    """Splash takes no bias on the scores, and cuDNN would need a copy for each packed row."""
    if not biased and _has_native(runtime, width):
        return "native"
    name = _preferred(runtime, width, queries, keys)
    return "plain" if biased and name in FUSED else name


def _preferred(runtime: Runtime, width: int, queries: int, keys: int) -> str:
    if runtime.attention != "auto":
        return runtime.attention
    if runtime.platform == "cpu":
        return "reference"
    fused = "plain"
    if runtime.platform == "tpu" and queries % splash.LANES == keys % splash.LANES == 0:
        fused = "splash"
    if _has_cudnn(runtime) and width % 8 == queries % 2 == keys % 2 == 0 and width <= 128:
        fused = "cudnn"
    return "plain" if fused in failed else fused


def _has_native(runtime: Runtime, width: int) -> bool:
    is_one_cpu = runtime.platform == "cpu" and runtime.mesh.size == 1
    is_wanted = runtime.attention == "auto" and runtime.dtype == jnp.float32
    return is_one_cpu and is_wanted and native.is_loaded(width)


def _kernel(name: str, runtime: Runtime) -> Callable[..., jax.Array]:
    """Other devices than its own emulate a fused kernel, which is slow and serves tests."""
    if name == "splash":
        return functools.partial(splash.attend, interpret=runtime.platform != "tpu")
    if name == "cudnn":
        emulate = runtime.platform != "gpu"
        return functools.partial(cudnn.attend, masking=_cudnn_masking(runtime), emulate=emulate)
    return functools.partial(plain.attend, for_cublas=runtime.platform == "gpu")


def _has_cudnn(runtime: Runtime) -> bool:
    """Its fused attention needs 16-bit floats and an Ampere GPU or later."""
    return runtime.dtype == jnp.bfloat16 and cuda_generation(runtime) >= 8


def _cudnn_masking(runtime: Runtime) -> cudnn.Masking:
    if not runtime.packed:
        return "lengths"
    # JAX allows offsets from Hopper on. Generation 12, the desktop Blackwell, has other kernels.
    has_offsets = runtime.platform != "gpu" or cuda_generation(runtime) in (9, 10)
    # With offsets, a deterministic backward pass can ask for more workspace than any GPU has.
    is_deterministic = "deterministic_ops" in os.environ.get("XLA_FLAGS", "")
    return "offsets" if has_offsets and not is_deterministic else "dense"


def cuda_generation(runtime: Runtime) -> int:
    """0 for a device that is not NVIDIA's."""
    device = runtime.mesh.devices.flat[0]
    generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(generation) if generation.isdecimal() else 0
