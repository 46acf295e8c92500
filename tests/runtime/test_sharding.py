import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from pegasus_jax.errors import UserError
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import (
    batch_sharding,
    make_mesh,
    mesh_shape,
    row_shards,
    stored_sharding,
)
from tests.model.support import mesh_of


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (MeshConfig(), (1, 8, 1)),
        (MeshConfig(tensor=2), (1, 4, 2)),
        (MeshConfig(data=2), (2, 4, 1)),
        (MeshConfig(fsdp=2, tensor=2), (2, 2, 2)),
        (MeshConfig(data=8, fsdp=1), (8, 1, 1)),
    ],
)
def test_an_unset_axis_takes_the_remaining_devices(config, shape):
    mesh = make_mesh(config)
    assert mesh.axis_names == ("data", "fsdp", "tensor")
    assert mesh.devices.shape == shape
    assert set(mesh.axis_types) == {AxisType.Auto}


@pytest.mark.parametrize(
    "config", [MeshConfig(data=3), MeshConfig(data=2, fsdp=2), MeshConfig(tensor=16)]
)
def test_a_mesh_that_does_not_fit_is_refused(config):
    with pytest.raises(UserError, match=r"--mesh .* 8 device.* product is 8"):
        make_mesh(config)


@pytest.mark.parametrize(
    ("config", "devices", "slices", "shape"),
    [
        (MeshConfig(), 256, 1, (16, 16, 1)),
        (MeshConfig(), 6, 1, (3, 2, 1)),
        (MeshConfig(), 16, 2, (2, 8, 1)),
        (MeshConfig(), 768, 3, (48, 16, 1)),
        (MeshConfig(tensor=4), 32, 2, (2, 4, 4)),
        (MeshConfig(data=1), 256, 1, (1, 256, 1)),
    ],
)
def test_large_jobs_get_a_narrow_fsdp_axis_inside_a_slice(config, devices, slices, shape):
    assert mesh_shape(config, devices, slices) == shape


@pytest.mark.parametrize("config", [MeshConfig(fsdp=32), MeshConfig(data=1), MeshConfig(tensor=32)])
def test_only_the_data_axis_may_join_slices(config):
    with pytest.raises(UserError, match="only the data axis can join the 2 slices"):
        mesh_shape(config, 32, 2)


def test_an_empty_axis_is_refused():
    with pytest.raises(UserError, match="--mesh has fsdp=0"):
        MeshConfig(fsdp=0)


def test_rows_are_split_over_data_and_fsdp():
    mesh = mesh_of(2, 2, 2)
    rows = jax.device_put(np.zeros((12, 5)), batch_sharding(mesh))
    assert row_shards(mesh) == 4
    assert {shard.data.shape for shard in rows.addressable_shards} == {(3, 5)}


@pytest.mark.parametrize(
    ("shape", "hidden", "shard"),
    [((1, 4, 2), 16, 2), ((1, 4, 2), 12, 6), ((1, 3, 2), 16, 8), ((2, 3, 1), 16, 16)],
)
def test_mesh_axes_that_do_not_divide_are_left_out(shape, hidden, shard):
    sharding = stored_sharding(mesh_of(*shape), (None, "stored_embedding"), (131, hidden))
    assert sharding.shard_shape((131, hidden)) == (131, shard)
