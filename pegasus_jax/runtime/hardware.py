"""TPUs and their slices, the rates of GPUs, and what a run expects. Imports without JAX."""

import dataclasses
import math
import re
from typing import Literal, Self

from pegasus_jax.errors import UserError, require

MESH_AXES = ("data", "fsdp", "tensor")


@dataclasses.dataclass(frozen=True)
class Generation:
    """By Google Cloud's documentation. Speeds and memory are those of one of JAX's devices."""

    name: str
    gcloud_name: str
    gke_name: str
    runtime_version: str | None  # In the Cloud TPU API. None if that does not have these chips.
    device_kinds: tuple[str, ...]  # As JAX reports them.
    cores_counted: int  # For each chip, in the number that ends a slice's name.
    peak_flops: float  # In bfloat16.
    matrix_unit_width: int
    clock_hertz: float  # The peak, over what the matrix units do in a cycle.
    hbm_gib: int
    link_bytes_per_second: float  # One link to a neighbour, one way.
    shapes: tuple[tuple[int, ...], ...]
    devices_per_chip: int = 1


_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_CUBIC = (
    *((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8)),
    *((4, 8, 8), (8, 8, 8), (8, 8, 16), (8, 16, 16), (16, 16, 16)),
)
GENERATIONS = {
    each.name: each
    for each in (
        Generation("v4", "v4", "tpu-v4-podslice", "tpu-ubuntu2204-base", ("TPU v4",),
                   2, 275e12, 128, 1.05e9, 32, 45e9, _CUBIC),
        Generation("v5e", "v5litepod", "tpu-v5-lite-podslice", "v2-alpha-tpuv5-lite",
                   ("TPU v5 lite", "TPU v5e"),
                   1, 197e12, 128, 1.5e9, 16, 45e9, _FLAT),
        Generation("v5p", "v5p", "tpu-v5p-slice", "v2-alpha-tpuv5", ("TPU v5", "TPU v5p"),
                   2, 459e12, 128, 1.75e9, 95, 90e9, _CUBIC),
        Generation("v6e", "v6e", "tpu-v6e-slice", "v2-alpha-tpuv6e", ("TPU v6 lite", "TPU v6e"),
                   1, 918e12, 256, 1.75e9, 32, 90e9, _FLAT),
        # A chip is two devices, so each has half of its peak, memory and links.
        Generation("tpu7x", "tpu7x", "tpu7x", None, ("TPU7x",),
                   2, 2307e12 / 2, 256, 2.2e9, 192 // 2, 90e9 / 2, _CUBIC, devices_per_chip=2),
    )
}  # fmt: skip

# By the name that the driver reports, which is JAX's device_kind. The rates are for dense bfloat16
# products summed in fp32: NVIDIA's headline figures assume sparsity, and are twice these.
_GPU_TFLOPS = {
    r"GB[23]00": 2500,
    r"B[23]00( SXM.*)?": 2250,
    r"H100 80GB HBM3|H200|GH200 .*": 989,
    r"H[12]00 NVL": 835,
    r"H100 PCIe": 756,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
    r"A100[ -].*": 312,
    r"A40": 149.7,
    r"A30": 165,
    r"A10": 125,
    r"GeForce RTX 5090": 209.5,
    r"GeForce RTX 4090": 165.2,
    r"GeForce RTX 3090": 71,
}


def gpu_peak_flops(device_kind: str) -> float | None:
    if "MIG" in device_kind:  # A part of a GPU.
        return None
    name = device_kind.removeprefix("NVIDIA ")
    return next((x * 1e12 for names, x in _GPU_TFLOPS.items() if re.fullmatch(names, name)), None)


@dataclasses.dataclass(frozen=True)
class Slice:
    generation: Generation
    shape: tuple[int, ...]  # Chips along each side.

    @classmethod
    def parse(cls, name: str) -> Self:
        """Takes our names and gcloud's, which differ only for v5e."""
        family, _, _ = name.lower().partition("-")
        known = [each for each in GENERATIONS.values() if family in (each.name, each.gcloud_name)]
        require(
            bool(known) and re.fullmatch(r"\w+-\d+", name) is not None,
            f"--tpu is {name!r}. Name a slice of {', '.join(GENERATIONS)}, such as v5e-256.",
        )
        slices = [cls(known[0], shape) for shape in known[0].shapes]
        for each in slices:
            if name.lower() in (each.name, each.accelerator_type):
                return each
        names = ", ".join(each.name for each in slices)
        raise UserError(f"There is no slice {name}. Choose one of {names}; --slices joins several.")

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def hosts(self) -> int:
        # A two-dimensional slice of 8 chips is one machine. Every other has 4 chips on each.
        return 1 if len(self.shape) == 2 and self.chips <= 8 else self.chips // 4

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.cores_counted}"

    @property
    def accelerator_type(self) -> str:
        return f"{self.generation.gcloud_name}-{self.chips * self.generation.cores_counted}"


@dataclasses.dataclass(frozen=True)
class HardwareConfig:
    tpu: str | None = None
    slices: int = 1
    # A run that finds other devices stops at once. None takes whatever JAX finds.
    platform: Literal["tpu", "gpu", "cpu"] | None = None
    libtpu_flags: tuple[str, ...] = ()  # For the TPU compiler. LIBTPU_INIT_ARGS overrides them.
    peak_tflops: float | None = None  # Of one device, for the log. Known for TPUs.

    def __post_init__(self) -> None:
        if self.tpu is not None:
            Slice.parse(self.tpu)
        require(self.slices >= 1, f"--slices is {self.slices}. Set it to 1 or more.")
        require(
            self.slices == 1 or self.tpu is not None,
            f"--slices is {self.slices}, but no slice is named. Add --tpu, as in --tpu v5e-256.",
        )
        for flag in self.libtpu_flags:
            require(
                re.fullmatch(r"--\w+(=\S+)?", flag) is not None,
                f"Hardware.libtpu_flags has {flag!r}. Give a list of '--name=value' flags.",
            )
        require(
            self.peak_tflops is None or self.peak_tflops > 0,
            f"Hardware.peak_tflops is {self.peak_tflops}. Set it above 0.",
        )


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. An unset axis takes the rest; if both are, fsdp takes up to 16."""

    data: int | None = None
    fsdp: int | None = None
    tensor: int = 1

    def __post_init__(self) -> None:
        for axis in MESH_AXES:
            size = getattr(self, axis)
            require(
                size is None or size >= 1,
                f"--mesh has {axis}={size}. Give each axis 1 or more devices, or leave it out.",
            )
