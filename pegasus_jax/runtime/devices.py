"""Brings up the devices that a run expects, and checks them before any time is spent on them."""

import os
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from pegasus_jax.errors import require
from pegasus_jax.runtime import hosts, internals
from pegasus_jax.runtime.hardware import (
    GENERATIONS,
    HardwareConfig,
    MeshConfig,
    Slice,
    gpu_peak_flops,
)
from pegasus_jax.runtime.memory import keep_freed_memory
from pegasus_jax.runtime.sharding import make_mesh, mesh_shape

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


def start_devices(hardware: HardwareConfig, mesh: MeshConfig, *, deterministic: bool) -> Mesh:
    set_tpu_flags(hardware.libtpu_flags)
    if deterministic and _DETERMINISTIC not in (flags := os.environ.get("XLA_FLAGS", "")):
        require(
            not (internals.has_jax_started() and jax.default_backend() == "gpu"),
            "Training.deterministic comes too late, since this process has used its GPU already. "
            f"Start a new one, or start it with XLA_FLAGS={_DETERMINISTIC}.",
        )
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC}"
    keep_freed_memory()
    hosts.connect()
    check_expected(hardware, jax.devices())
    return make_mesh(mesh)


def set_tpu_flags(flags: Sequence[str]) -> None:
    """They are read once, when the TPU library starts. The user's own come last, and so win."""
    own = os.environ.get("LIBTPU_INIT_ARGS", "").split()
    if new := [flag for flag in flags if flag not in own]:
        os.environ["LIBTPU_INIT_ARGS"] = " ".join([*new, *own])


def slice_shape(hardware: HardwareConfig, mesh: MeshConfig) -> tuple[int, int]:
    """The row shards and the hosts that a job will have on its TPU slices."""
    chosen = Slice.parse(str(hardware.tpu))
    data, fsdp, _ = mesh_shape(mesh, chosen.devices * hardware.slices, hardware.slices)
    return data * fsdp, chosen.hosts * hardware.slices


def peak_flops(hardware: HardwareConfig, mesh: Mesh) -> float | None:
    """Of the whole mesh, if it is known."""
    if hardware.peak_tflops:
        return hardware.peak_tflops * 1e12 * mesh.size
    kind = mesh.devices.flat[0].device_kind
    known = (each for each in GENERATIONS.values() if kind in each.device_kinds)
    peak = next((each.peak_flops for each in known), gpu_peak_flops(kind))
    return peak and peak * mesh.size


def check_expected(hardware: HardwareConfig, devices: Sequence[jax.Device]) -> None:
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
        count = chosen.devices * hardware.slices
        require(
            len(devices) == count and devices[0].device_kind in chosen.generation.device_kinds,
            f"--tpu {hardware.tpu} on {hardware.slices} slice(s) has {count} devices, but {found}. "
            "Give --tpu and --slices for the hardware that the job runs on.",
        )
