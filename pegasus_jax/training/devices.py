"""Brings up the devices that a run expects, and checks them before any time is spent on them."""

import dataclasses
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pegasus_jax import hosts
from pegasus_jax.errors import RunError, require
from pegasus_jax.hardware import GENERATIONS, HardwareConfig, Slice
from pegasus_jax.model.kernels.choice import attend, kernel_name
from pegasus_jax.model.kernels.reference import SegmentMask
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.sharding import MeshConfig, make_mesh
from pegasus_jax.training.config import RunConfig

_KERNEL_TOLERANCE = 0.03  # Of the relative error. Rounding to bfloat16 gives under 0.01.


def start_devices(config: RunConfig) -> Mesh:
    set_tpu_flags(config.hardware.xla_flags)
    if config.training.deterministic:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true"
    hosts.connect()
    _check_expected(config.hardware, jax.devices())
    return make_mesh(config.mesh)


def set_tpu_flags(flags: Sequence[str]) -> None:
    """They are read once, when the TPU library starts. The user's own come last, and so win."""
    own = os.environ.get("LIBTPU_INIT_ARGS", "").split()
    if new := [flag for flag in flags if flag not in own]:
        os.environ["LIBTPU_INIT_ARGS"] = " ".join([*new, *own])


def peak_flops(hardware: HardwareConfig, mesh: Mesh) -> float | None:
    """Of the whole mesh, if it is known."""
    if hardware.peak_tflops:
        return hardware.peak_tflops * 1e12 * mesh.size
    kind = mesh.devices.flat[0].device_kind
    known = (each for each in GENERATIONS.values() if kind in each.device_kinds)
    return next((each.peak_flops * mesh.size for each in known), None)


def _check_expected(hardware: HardwareConfig, devices: Sequence[jax.Device]) -> None:
    found = f"JAX found {len(devices)} {devices[0].device_kind} device(s)"
    require(
        hardware.platform in (None, devices[0].platform),
        f"This run is set up for {str(hardware.platform).upper()}s, but {found}. Check that JAX is "
        f"installed for them (make ACCELERATOR={hardware.platform}), that no other process holds "
        "them, and JAX_PLATFORMS. To use what is here, leave out --tpu or pass "
        "--gin.Hardware.platform=None.",
    )
    if hardware.tpu and devices[0].platform == "tpu":
        chosen = Slice.parse(hardware.tpu)
        chips = chosen.chips * hardware.slices
        require(
            len(devices) == chips and devices[0].device_kind in chosen.generation.device_kinds,
            f"--tpu {hardware.tpu} on {hardware.slices} slice(s) has {chips} chips, but {found}. "
            "Give --tpu and --slices for the hardware that the job runs on.",
        )


def check_attention_kernel(config: RunConfig) -> None:
    """A fused kernel that disagrees with the reference on this hardware must not train."""
    runtime = Runtime.resolve(config.compute, make_mesh(MeshConfig(), jax.local_devices()[:1]))
    width = config.model.hidden_size // config.model.heads
    inputs, targets = config.data.input_length, config.data.target_length
    cases = (inputs, inputs, False), (targets, targets, True), (targets, inputs, False)
    for queries, keys, causal in cases:
        name = kernel_name(runtime, width, queries, keys)
        if name not in ("splash", "cudnn"):
            continue
        remedy = """Run again with --gin.Compute.attention="'plain'"."""
        try:
            error = float(_kernel_error(runtime, width, queries, keys, causal))
        except (RuntimeError, ValueError, NotImplementedError) as failure:
            raise RunError(f"{name} attention failed here: {failure}\n{remedy}") from failure
        if not error < _KERNEL_TOLERANCE:
            raise RunError(f"{name} attention is off by {error:.1%} on this hardware. {remedy}")


def _kernel_error(runtime: Runtime, width: int, queries: int, keys: int, causal: bool) -> jax.Array:
    """The worst relative error of the output and the three gradients, on packed rows."""

    def worst() -> jax.Array:
        *arguments, d_read = (
            jax.random.normal(jax.random.key(seed), (2, 2, length, width), runtime.dtype)
            for seed, length in enumerate((queries, keys, keys, queries))
        )
        segments = (jnp.arange(n) * jnp.array([[1], [3]]) // n + 1 for n in (queries, keys))
        mask = SegmentMask(next(segments), next(segments), causal)

        def results(runtime: Runtime) -> list[jax.Array]:
            def read(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
                return attend(queries * width**-0.5, keys, values, mask, runtime)

            output, pull_back = jax.vjp(read, *arguments)
            return [x.astype(jnp.float32) for x in (output, *pull_back(d_read))]

        expected = results(dataclasses.replace(runtime, attention="reference"))
        pairs = zip(results(runtime), expected, strict=True)
        return jnp.stack([jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in pairs]).max()

    return jax.jit(worst)()
