"""Where each of our weights lies among another format's named tensors."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig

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


Layout = dict[str, Place]  # By our names, as in encoder/layers/feed_forward/expand/kernel.


def layer_weights(model: ModelConfig, stack: str) -> Iterator[tuple[str, str, str, Shape]]:
    """The block, part, kind and shape of each weight in one layer of the encoder or decoder."""
    hidden, ffn = model.hidden_size, model.ffn_size
    projections = dict.fromkeys(("query", "key", "value", "output"), (hidden, hidden))
    blocks = {"self_attention": projections}
    if stack == "decoder":
        blocks["cross_attention"] = projections
    blocks["feed_forward"] = {"expand": (hidden, ffn), "contract": (ffn, hidden)}
    for block, kernels in blocks.items():
        yield block, "norm", "scale", (hidden,)
        yield block, "norm", "bias", (hidden,)
        for part, shape in kernels.items():
            yield block, part, "kernel", shape
            if model.attention_bias or block == "feed_forward":
                yield block, part, "bias", shape[1:]


def depths(model: ModelConfig) -> dict[str, int]:
    return {"encoder": model.encoder_layers, "decoder": model.decoder_layers}


def check_tensors(layout: Layout, tensors: Tensors, accounted_for: Collection[str] = ()) -> None:
    """Refuses tensors that are missing, have another shape, or would be left behind."""
    shapes = {name: place.shape for place in layout.values() for name in place.names}
    missing = shapes.keys() - tensors.keys()
    require(not missing, f"It lacks {listed(missing)}. Save or copy the whole model again.")
    unknown = tensors.keys() - shapes.keys() - set(accounted_for)
    require(
        not unknown,
        f"It holds {listed(unknown)}, for which this model has no place. Save it as a plain "
        "PEGASUS model, with any adapters merged.",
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
    weight = np.empty((len(place.names), *shape), np.float32)
    for layer, name in zip(weight, place.names, strict=True):
        tensor = np.asarray(tensors[name])
        layer[...] = tensor.T if place.transposed else tensor
        require(
            bool(np.isfinite(layer).all()),
            f"{name} holds NaN or infinity. Use a checkpoint from before its training diverged.",
        )
    # A vector may be stored as a matrix of one row.
    return weight if place.stacked else weight[0].squeeze()


def scatter_weight(place: Place, weight: np.ndarray) -> dict[str, np.ndarray]:
    """Views of one of our weights, as the other format names and shapes them."""
    layers = weight if place.stacked else [weight.reshape(place.shape)]
    return {
        name: layer.T if place.transposed else layer
        for name, layer in zip(place.names, layers, strict=True)
    }


def listed(names: Collection[str], most: int = 3) -> str:
    first = ", ".join(sorted(names)[:most])
    return first if len(names) <= most else f"{first} and {len(names) - most:,} more"
