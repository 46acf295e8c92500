"""Text in, summaries out."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pegasus_jax import paths
from pegasus_jax.checkpoints.arrays import restore
from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.decoding.batches import BatchDecoder
from pegasus_jax.errors import require
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.weights import abstract_weights
from pegasus_jax.sharding import MeshConfig, make_mesh
from pegasus_jax.text.vocabulary import cut_and_end

log = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 16


class Summarizer:
    """Summarizes with a checkpoint's model and vocabulary. Settings left out are its own."""

    def __init__(
        self,
        checkpoint: paths.PathLike | Checkpoint,
        *,
        input_length: int | None = None,
        batch_size: int = 16,
        mesh: MeshConfig | None = None,
        compute: ComputeConfig | None = None,
        **settings: Any,
    ) -> None:
        source = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.find(checkpoint)
        about = source.about
        require(
            about.decoder_trained,
            f"{source.path} was trained by MLM alone, so it has no decoder to write with. "
            "Fine-tune it first.",
        )
        given = {name: value for name, value in settings.items() if value is not None}
        length = about.decoding.max_length or about.target_length
        self.decoding = about.decoding.override({"max_length": length} | given)
        self._vocabulary = about.vocabulary
        self._input_length = about.input_length if input_length is None else input_length
        require(self._input_length >= 2, f"The input length is {input_length}. Give 2 or more.")

        devices = make_mesh(mesh or MeshConfig())
        self._decoder = BatchDecoder(
            about.model,
            compute or ComputeConfig(),
            self.decoding,
            devices,
            batch_size,
            self._input_length,
        )
        abstract = {"weights": abstract_weights(about.model, devices)}
        self._weights = restore(source, abstract)["weights"]

    def summarize(self, documents: Iterable[str]) -> list[str]:
        """A summary for each document, in order. That of an empty document is empty."""
        return list(self.stream(documents))

    def stream(self, documents: Iterable[str]) -> Iterator[str]:
        """As `summarize`, but reads the documents and yields the summaries a few at a time."""
        require(
            not isinstance(documents, str | bytes),
            "A Summarizer takes a list of documents. Put a single text in a list.",
        )
        total = cut = 0

        def encode(document: str) -> np.ndarray:
            nonlocal total, cut
            require(
                isinstance(document, str),
                f"Document {total + 1} is {type(document).__name__}, not text. Give strings.",
            )
            (ids,) = self._vocabulary.encode_all([document.strip()])
            total, cut = total + 1, cut + (len(ids) >= self._input_length)
            return cut_and_end(ids, self._input_length) if len(ids) else ids

        yield from self.stream_ids(map(encode, documents))
        if cut:
            log.warning(
                "%d of %d documents were cut to their first %d tokens.",
                *(cut, total, self._input_length),
            )

    def stream_ids(self, inputs: Iterable[np.ndarray]) -> Iterator[str]:
        """Summaries of documents that are encoded, cut and ended already."""
        waiting = iter(inputs)
        size = self._decoder.rows * _BATCHES_SORTED_TOGETHER
        while chunk := list(itertools.islice(waiting, size)):
            summaries: dict[int, np.ndarray] = {}
            for batch in self._decoder(self._weights, chunk):
                summaries |= batch
            for index in range(len(chunk)):
                yield self._vocabulary.decode(summaries[index]).strip()
