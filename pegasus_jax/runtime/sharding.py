"""The device mesh, and one table from logical axes to mesh axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from pegasus_jax.errors import require
from pegasus_jax.runtime.hardware import MESH_AXES, MeshConfig

# A dimension that is named None is never split.
LOGICAL_TO_MESH: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "stored_hidden": ("fsdp",),
    "stored_embedding": ("tensor", "fsdp"),  # The hidden axis: vocabulary sizes are often odd.
    "heads": ("tensor",),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
}

# Wider saves LARGE under 0.3 GiB a chip, and its shards get thinner than a TPU's tiles, which
# makes the compiler gather them by all-reduce at twice the traffic.
_WIDEST_AUTOMATIC_FSDP = 16

LogicalAxes = tuple[str | None, ...]


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Between TPU slices, whose link is slow, only the data axis runs."""
    devices = jax.devices() if devices is None else list(devices)
    is_tpu = devices[0].platform == "tpu"
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if is_tpu else 1
    data, *others = shape = mesh_shape(config, len(devices), slices)
    if slices == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, *others), (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def mesh_shape(config: MeshConfig, devices: int, slices: int = 1) -> tuple[int, int, int]:
    sizes = {axis: size for axis in MESH_AXES if (size := getattr(config, axis)) is not None}
    asked = ",".join(f"{axis}={size}" for axis, size in sizes.items())
    rest, left_over = divmod(devices, math.prod(sizes.values()))
    require(
        left_over == 0 and (rest == 1 or len(sizes) < len(MESH_AXES)),
        f"--mesh {asked} does not fit the {devices} device(s) found. Choose sizes whose "
        f"product is {devices}, or leave out data or fsdp to give it the remaining devices.",
    )
    automatic = math.gcd(max(rest // slices, 1), _WIDEST_AUTOMATIC_FSDP)
    fsdp = config.fsdp or (rest if config.data else automatic)
    data = devices // (fsdp * config.tensor)
    require(
        data % slices == 0,
        f"--mesh {asked} leaves data={data}, but only the data axis can join the {slices} slices. "
        f"Make fsdp times tensor a divisor of {devices // slices}, and leave out data.",
    )
    return data, fsdp, config.tensor


def partition(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(LOGICAL_TO_MESH[axis] if axis else None for axis in axes))


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in LOGICAL_TO_MESH["rows"])


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, partition("rows"))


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


def unsharded_share(tree: Any) -> float:
    """The share of the elements that lie in arrays which every device holds whole."""
    leaves = jax.tree.leaves(tree)
    whole = sum(leaf.size for leaf in leaves if leaf.sharding.is_fully_replicated)
    return whole / sum(leaf.size for leaf in leaves)


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    """Shards a value inside a jitted function, where the compiler splits uneven sizes too."""
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition(*axes)))
