"""The device mesh, and one table from logical axes to mesh axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from pegasus_jax.errors import require

MESH_AXES = ("data", "fsdp", "tensor")

# A dimension that is named None is never split.
LOGICAL_TO_MESH: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "stored_hidden": ("fsdp",),
    "stored_embedding": ("fsdp", "tensor"),  # The hidden axis: vocabulary sizes are often odd.
    "heads": ("tensor",),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
}

LogicalAxes = tuple[str | None, ...]


@dataclass(frozen=True)
class MeshConfig:
    """Devices along each axis. An unset axis takes the rest; fsdp does if both are unset."""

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


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else list(devices)
    sizes = {axis: size for axis in MESH_AXES if (size := getattr(config, axis)) is not None}
    asked = ",".join(f"{axis}={size}" for axis, size in sizes.items())
    rest, left_over = divmod(len(devices), math.prod(sizes.values()))
    unset = [axis for axis in ("fsdp", "data") if axis not in sizes]
    require(
        left_over == 0 and (rest == 1 or bool(unset)),
        f"--mesh {asked} does not fit the {len(devices)} device(s) found. Choose sizes whose "
        f"product is {len(devices)}, or leave out data or fsdp to give it the remaining devices.",
    )
    if unset:
        sizes[unset[0]] = rest
    shape = [sizes.get(axis, 1) for axis in MESH_AXES]
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in LOGICAL_TO_MESH["rows"])


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(LOGICAL_TO_MESH["rows"]))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def stored_sharding(mesh: Mesh, axes: LogicalAxes, shape: Sequence[int]) -> NamedSharding:
    """The table's sharding, less the mesh axes that do not divide the array: none is padded."""
    spec = []
    for axis, size in zip(axes, shape, strict=True):
        dividing = []
        for mesh_axis in LOGICAL_TO_MESH[axis] if axis else ():
            if size % mesh.shape[mesh_axis] == 0:
                dividing.append(mesh_axis)
                size //= mesh.shape[mesh_axis]
        spec.append(tuple(dividing) or None)
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    """Shards a value inside a jitted function, where the compiler splits uneven sizes too."""
    spec = PartitionSpec(*(LOGICAL_TO_MESH[axis] if axis else None for axis in axes))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
