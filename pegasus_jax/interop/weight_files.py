"""The tensors of a folder in Transformers' format: safetensors or PyTorch's, whole or in shards."""

import collections
import functools
import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import Folder
from pegasus_jax.interop.foreign_model import Shape, StoredTensor
from pegasus_jax.runtime import paths

SAFETENSORS_FILE, _PYTORCH_FILE = "model.safetensors", "pytorch_model.bin"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of a file from before PyTorch 1.6.
_DTYPES: dict[str, np.dtype] = {
    "FloatStorage": np.dtype("<f4"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": np.dtype(jnp.bfloat16),
    "DoubleStorage": np.dtype("<f8"),
}
_FLOATS = dict(zip(("F32", "F16", "BF16", "F64"), _DTYPES.values(), strict=True))
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and of the extra field.

Extents = dict[str, tuple[int, int]]  # Where each storage starts in the file, and its bytes.


def has_weight_files(folder: Folder) -> bool:
    wholes = SAFETENSORS_FILE, _PYTORCH_FILE
    return any(folder.find(whole + ending) for whole in wholes for ending in ("", ".index.json"))


def read_weight_files(folder: Folder) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors, and the names of their files. Safetensors come first, as in Transformers."""
    for whole, read in ((SAFETENSORS_FILE, read_safetensors), (_PYTORCH_FILE, read_pytorch)):
        if files := [whole] if folder.find(whole) else _shards(folder, f"{whole}.index.json"):
            tensors = {
                name: tensor for file in files for name, tensor in read(folder.get(file)).items()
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


def read_safetensors(file: Path) -> dict[str, StoredTensor]:
    """The library checks the file. It would copy each tensor, so they are mapped instead."""
    opened = paths.revision(paths.Path(file))

    def read(dtype: np.dtype, start: int, shape: Shape) -> np.ndarray:
        is_same = paths.revision(paths.Path(file)) == opened
        require(is_same, f"{file.name} changed while it was read. Run the command again.")
        # Mapped each time, since its pages count as this process's for as long as it is.
        return np.memmap(file, dtype, "r", start, shape)

    try:
        with safetensors.safe_open(file, "numpy") as content:
            headers = {name: content.get_slice(name) for name in content.offset_keys()}
    except safetensors.SafetensorError as error:
        raise UserError(f"{file.name} is damaged: {error}. Copy it again.") from error
    tensors, (end, _) = {}, opened
    for name, header in reversed(headers.items()):  # The format allows no gaps.
        require(
            header.get_dtype() in _FLOATS,
            f"{name} has the type {header.get_dtype()}, and only {', '.join(_FLOATS)} are read. "
            "Use the model from before it was quantized.",
        )
        shape, dtype = tuple(header.get_shape()), _FLOATS[header.get_dtype()]
        end -= math.prod(shape) * dtype.itemsize
        tensors[name] = StoredTensor(shape, functools.partial(read, dtype, end, shape))
    return dict(sorted(tensors.items()))


class _View(NamedTuple):
    key: str
    dtype: np.dtype
    offset: int
    shape: Shape
    strides: Shape


class _Unpickler(pickle.Unpickler):
    """Knows the few names that a dictionary of tensors needs, and gives inert stand-ins."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda key, offset, shape, strides, *_: _View(
                    key, self.dtypes[key], offset, tuple(shape), tuple(strides)
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
        raise UserError(
            f"Its pickle asks for {f'{module}.{name}'[:100]!r}, but only floating-point tensors "
            "are read, and no code is run. If you trust the file, load it in Transformers and "
            "save it again as safetensors."
        )

    def persistent_load(self, identity: Any) -> str:
        _, kind, key, _device, _count, *part_of_another = identity
        if any(part_of_another):
            raise ValueError("a storage is part of another")
        self.dtypes[key] = _DTYPES[kind]
        return key


def read_pytorch(file: Path) -> dict[str, StoredTensor]:
    """What torch.save wrote, read without PyTorch and without running any of the file's code."""
    try:
        with file.open("rb") as content:
            is_zip = content.read(4) == b"PK\x03\x04"
            content.seek(0)
            views, extents = _read_zip(content) if is_zip else _read_legacy(content)
        if not isinstance(views, dict):
            raise ValueError("it is not a dictionary of tensors")
        tensors = {}
        for name, view in dict.items(views):
            if not isinstance(name, str) or not isinstance(view, _View):
                raise ValueError(f"its {name!r} is not a tensor")
            read = functools.partial(_map, file, view, *extents[view.key])
            tensors[name] = StoredTensor(read().shape, read)
    except (UserError, PermissionError):
        raise
    except Exception as error:  # Unpickling damaged bytes can raise any kind.
        raise UserError(
            f"{file.name} is damaged, or is not a PyTorch state dictionary: "
            f"{str(error)[:200] or type(error).__name__}. Copy it again."
        ) from error
    return tensors


def _read_zip(file: IO[bytes]) -> tuple[Any, Extents]:
    with zipfile.ZipFile(file) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in members.values()):
            raise ValueError("it is compressed")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
    views, extents = unpickler.load(), {}
    for key in unpickler.dtypes:
        member = members[f"data/{key}"]
        file.seek(member.header_offset)
        skipped = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        extents[key] = file.tell() + skipped, member.file_size
    return views, extents


def _read_legacy(file: IO[bytes]) -> tuple[Any, Extents]:
    """Five pickles, then each storage: its count of elements, and the elements."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start as one")
    _version, _machine = _Unpickler(file).load(), _Unpickler(file).load()
    unpickler = _Unpickler(file)
    views, extents = unpickler.load(), {}
    for key in _Unpickler(file).load():
        size = struct.unpack("<q", file.read(8))[0] * unpickler.dtypes[key].itemsize
        extents[key] = file.tell(), size
        file.seek(size, io.SEEK_CUR)
    return views, extents


def _map(file: Path, view: _View, start: int, size: int) -> np.ndarray:
    """NumPy refuses a storage that leaves the file, and a view that leaves its storage."""
    storage, width = np.memmap(file, np.uint8, "r", start, (size,)), view.dtype.itemsize
    strides = [stride * width for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, storage, view.offset * width, strides)
