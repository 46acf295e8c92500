import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from pegasus_jax.errors import UserError
from pegasus_jax.interop.weight_files import read_safetensors


def test_safetensors_of_mixed_types_and_shapes_are_read_as_they_were_saved(tmp_path):
    rng, types = np.random.default_rng(0), (np.float16, np.float64, jnp.bfloat16, np.float32)
    saved = {
        f"{rng.integers(1000)}-{number}": rng.normal(size=shape).astype(types[number % 4])
        for number, shape in enumerate([(3,), (), (5, 7), (1,), (2, 3, 3), (9,), (1, 1)])
    }
    safetensors.numpy.save_file(saved | {"empty": np.zeros((0, 4))}, tmp_path / "file")
    found = read_safetensors(tmp_path / "file")
    for name, tensor in saved.items():
        np.testing.assert_array_equal(np.asarray(found[name]), tensor, strict=True)


def test_a_file_that_is_saved_again_before_it_is_read_is_refused(tmp_path):
    tensors = {"weight": np.arange(4.0)}
    safetensors.numpy.save_file(tensors, tmp_path / "file")
    found = read_safetensors(tmp_path / "file")
    safetensors.numpy.save_file(tensors, tmp_path / "file", {"a longer": "header"})
    with pytest.raises(UserError, match="changed while it was read"):
        np.asarray(found["weight"])
