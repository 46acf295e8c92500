"""A model in another format as a Checkpoint: where each of our weights lies among its tensors."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from pegasus_jax.checkpoints.checkpoint import Checkpoint, Description
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import UserError, require, some_of
from pegasus_jax.interop.folders import Folder
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import TensorNames
from pegasus_jax.model.weights import abstract_weights, by_name
from pegasus_jax.text.vocabulary import Vocabulary

TARGET_LENGTH = 256
# For a source that does not say. The lengths are those of the paper's pre-training.
_UNSTATED: dict[str, Any] = {
    "language": "en",
    "input_length": 512,
    "target_length": TARGET_LENGTH,
    "decoding": DecodingConfig(),
    "decoder_trained": True,
}
MOST_SPARE_ROWS = 1024  # They round an embedding up. More are a sign of another vocabulary.
ID_TABLES = "embedding", "decoder_embedding", "output_embedding"
_STRIP, _COPIERS, _ALIGNMENT = 16, 2, 64

Vocab = str | Vocabulary | None  # For a model that was saved without one: --vocab, or one at hand.
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. NumPy reads it at each use, so that none stays in memory."""

    shape: Shape
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)


Tensors = Mapping[str, np.ndarray | StoredTensor]


class Place(NamedTuple):
    """One of our weights, and the tensors that hold it: one a layer, if it is stacked."""

    names: tuple[str, ...]
    shape: Shape  # Of each tensor.
    stacked: bool = False
    transposed: bool = False
    first_ids: tuple[int, ...] = ()  # Where our first ids are, if it has an entry for each id.
    lacked_rows: int = 0  # Unused ones, with which ours begins.


TensorMap = dict[str, Place]  # By our names, as in encoder/layers/feed_forward/expand/kernel.


def places_of(
    model: ModelConfig, theirs: TensorNames, first_ids: tuple[int, ...] = ()
) -> TensorMap:
    places = {}
    for name, weight in by_name(abstract_weights(model)).items():
        stack = name.partition("/")[0]
        own = name.removeprefix(f"{stack}/").removeprefix("layers/")
        part, _, kind = own.rpartition("/")
        endings = theirs.norm_endings if part.endswith("norm") else theirs.dense_endings
        template = theirs.names.get(f"{stack}/{part or own}") or theirs.names[part or own]
        template += endings[kind] if part else ""
        stacked, transposed = "/layers/" in name, theirs.transposed and kind == "kernel"
        layers = range(weight.shape[0] if stacked else 1)
        shape = (1, *weight.shape) if name == "logit_bias" else weight.shape[stacked:]
        lacked = theirs.lacked_positions if own == "positions" and model.learned_positions else 0
        shape = (shape[0] - lacked, *shape[1:])
        places[name] = Place(
            tuple(template.format(stack=stack, index=index) for index in layers),
            shape[::-1] if transposed else shape,
            stacked,
            transposed,
            first_ids if name in (*ID_TABLES, "logit_bias") else (),
            lacked,
        )
    return places


def foreign_checkpoint(
    folder: Folder,
    files: list[str],
    tensors: Tensors,
    places: TensorMap,
    origin: dict[str, Any],
    **facts: Any,
) -> Checkpoint:
    """`files` hold the weights, and `facts` are the Description's fields that the source states."""

    def read_weight(name: str) -> np.ndarray:
        with naming(folder):
            return gather_weight(places[name], tensors)

    stage = {"stage": "import", "tasks": [], "init_from": str(folder.path), "steps": 0}
    about = Description(step=0, origin=[stage | origin], run={}, **_UNSTATED | facts)
    checksums = {name: folder.checksum(name) for name in files}
    return Checkpoint(folder.path, about, checksums, read_weight)


def check_vocabulary(
    vocabulary: Vocabulary, model: ModelConfig, spare: int = MOST_SPARE_ROWS
) -> None:
    require(
        0 <= model.vocab_size - vocabulary.size <= spare,
        f"Its vocab_size is {model.vocab_size:,}, but its vocabulary has {vocabulary.size:,} ids. "
        "Check that the vocabulary is this model's, or resize the embeddings to it.",
    )


@contextlib.contextmanager
def naming(folder: Folder) -> Iterator[None]:
    """Says which model "it" is, in the refusals of this package."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot use {folder.path}. {error}") from error


def check_tensors(places: TensorMap, tensors: Tensors, accounted_for: Collection[str] = ()) -> None:
    """Refuses tensors that are missing, have another shape, or would be left behind."""
    shapes = {name: place.shape for place in places.values() for name in place.names}
    missing = sorted(shapes.keys() - tensors.keys())
    require(not missing, f"It lacks {some_of(missing)}. Save or copy the whole model again.")
    unknown = sorted(tensors.keys() - shapes.keys() - set(accounted_for))
    require(
        not unknown,
        f"It holds {some_of(unknown)}, for which this model has no place. Save it as a plain "
        "model of its family, with any adapters merged.",
    )
    for name, shape in shapes.items():
        require(
            tensors[name].shape == shape,
            f"{name} has the shape {tensors[name].shape}, but the model's sizes call for {shape}. "
            "Check that its files belong together.",
        )


def gather_weight(place: Place, tensors: Tensors) -> np.ndarray:
    """One of our weights, in fp32."""
    shape = place.shape[::-1] if place.transposed else place.shape
    weight = _aligned((len(place.names), *shape))

    def fill(layer: np.ndarray, name: str, tensor: np.ndarray) -> None:
        if place.transposed:  # In strips that stay in the cache, which is five times as fast.
            for start in range(0, len(tensor), _STRIP):
                layer[:, start : start + _STRIP] = tensor[start : start + _STRIP].T
        else:
            layer[...] = tensor
        require(
            bool(np.isfinite(layer).all()),
            f"{name} holds NaN or infinity. Use a checkpoint from before its training diverged.",
        )

    with ThreadPoolExecutor(_COPIERS) as pool:  # The tensors are read in this thread, in order.
        list(pool.map(fill, weight, place.names, (np.asarray(tensors[x]) for x in place.names)))
    if not place.stacked:
        weight = weight[0].squeeze()  # A vector may be stored as a matrix of one row.
    weight[: len(place.first_ids)] = weight[list(place.first_ids)]
    return np.pad(weight, [(place.lacked_rows, 0), (0, 0)]) if place.lacked_rows else weight


def _aligned(shape: Shape) -> np.ndarray:
    """An empty array that JAX can take over on a CPU without a copy."""
    size = math.prod(shape)
    room = np.empty(size + _ALIGNMENT, np.float32)
    return room[-room.ctypes.data % _ALIGNMENT // room.itemsize :][:size].reshape(shape)


def scatter_weight(place: Place, weight: np.ndarray) -> dict[str, np.ndarray]:
    """One of our weights, as the other format names and shapes it. Mostly these are views."""
    if place.first_ids:
        ours, weight = weight, weight.copy()
        weight[list(place.first_ids)] = ours[: len(place.first_ids)]
    layers = weight if place.stacked else [weight[place.lacked_rows :].reshape(place.shape)]
    return {
        name: layer.T if place.transposed else layer
        for name, layer in zip(place.names, layers, strict=True)
    }
