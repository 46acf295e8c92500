"""The tensors of a folder in Transformers' format, in one file or in shards."""

import functools
from pathlib import Path

import numpy as np
import safetensors

from pegasus_jax.checkpoints.foreign.folders import Folder
from pegasus_jax.checkpoints.foreign.pytorch_files import read_pytorch
from pegasus_jax.checkpoints.foreign.tensors import StoredTensor
from pegasus_jax.errors import UserError, require

SAFETENSORS_FILE, _PYTORCH_FILE = "model.safetensors", "pytorch_model.bin"
_FLOATS = ("F16", "BF16", "F32", "F64")  # NumPy knows BF16 once JAX is imported.


def read_weight_files(folder: Folder) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors, and the names of their files. Safetensors come first, as in Transformers."""
    for whole, read in ((SAFETENSORS_FILE, _read_safetensors), (_PYTORCH_FILE, read_pytorch)):
        if files := [whole] if folder.find(whole) else _shards(folder, f"{whole}.index.json"):
            tensors = {
                _full_name(name): tensor
                for file in files
                for name, tensor in read(folder.get(file)).items()
            }
            return tensors, files
    raise UserError(
        f"It has neither {SAFETENSORS_FILE} nor {_PYTORCH_FILE}, whole or in shards. Copy or "
        "download the weights too; tf_model.h5 and flax_model.msgpack are not read."
    )


def _shards(folder: Folder, index_file: str) -> list[str]:
    index = folder.read_json(index_file)
    if index is None:
        return []
    files = index.get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{index_file} has no weight_map. Copy it again.")
    return sorted(set(map(str, files.values())))


def _full_name(name: str) -> str:
    """PegasusModel, which has no head, saves its tensors without the prefix."""
    return f"model.{name}" if name.startswith(("shared.", "encoder.", "decoder.")) else name


def _read_safetensors(file: Path) -> dict[str, StoredTensor]:
    def read(name: str) -> np.ndarray:
        # Opened each time: while it is open, the pages that were read count as this process's.
        with safetensors.safe_open(file, "numpy") as content:
            return content.get_tensor(name)

    try:
        with safetensors.safe_open(file, "numpy") as content:
            headers = {name: content.get_slice(name) for name in content.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"{file.name} is damaged: {error}. Copy it again.") from error
    for name, header in headers.items():
        require(
            header.get_dtype() in _FLOATS,
            f"{name} has the type {header.get_dtype()}, and only {', '.join(_FLOATS)} are read. "
            "Use the model from before it was quantized.",
        )
    return {
        name: StoredTensor(tuple(header.get_shape()), functools.partial(read, name))
        for name, header in headers.items()
    }
