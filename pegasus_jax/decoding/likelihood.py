"""How likely the model finds given summaries, in batches of few compiled shapes."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from pegasus_jax.decoding.decode import LaidOut
from pegasus_jax.decoding.shapes import (
    SHORTEST_INPUT_ROW,
    affordable_rows,
    padded_rows,
    power_of_two,
)
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.cross_entropy import token_losses
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.model.loss import predicting_states, unpacked
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import Weights, bind
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.sharding import replicated, row_shards

Pair = tuple[np.ndarray, np.ndarray]  # The ids of a document and of a summary, each ended.

_SHORTEST_TARGET_ROW = 32


class BatchScorer:
    def __init__(
        self, model: ModelConfig, compute: ComputeConfig, mesh: Mesh, batch_size: int
    ) -> None:
        runtime = Runtime.resolve(compute, mesh, packed=False)
        lengths = SHORTEST_INPUT_ROW, SHORTEST_INPUT_ROW  # Every fused kernel takes these.
        self._check_once = functools.cache(  # Most never score.
            lambda: check_kernels(model, compute, *lengths, packed=False, trains=False)
        )

        def losses(weights: Weights | LaidOut, inputs: jax.Array, targets: jax.Array) -> jax.Array:
            batch = unpacked("input", inputs) | unpacked("target", targets)
            bound = weights.whole() if isinstance(weights, LaidOut) else bind(model, weights)
            states = predicting_states(bound, batch, runtime)["targets"]
            return token_losses(states, *bound.output_weights(runtime), targets, runtime)

        self._losses = jax.jit(losses, out_shardings=replicated(mesh))
        self._model, self._mesh, self._batch_size = model, mesh, batch_size

    def __call__(
        self,
        weights: Weights | LaidOut,
        pairs: Sequence[Pair],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[float]:
        """Each summary's summed natural logs. Every host must give all the pairs."""
        self._check_once()
        shards, sums = row_shards(self._mesh), np.zeros(len(pairs))
        most = min(self._batch_size, power_of_two(len(pairs)))
        most, lengths = -(-most // shards) * shards, [len(document) for document, _ in pairs]
        for indices, rows in batches_by_length(lengths, self._batch_size, most, shards):
            before_batch()
            sides = (
                self._padded([pairs[index][side] for index in indices], rows, is_input=side == 0)
                for side in range(2)
            )
            losses = self._losses(weights, *(hosts.spread_rows(x, self._mesh) for x in sides))
            sums[indices] = -np.asarray(jax.device_get(losses), np.float64)[: len(indices)].sum(1)
        return sums.tolist()

    def _padded(self, sequences: list[np.ndarray], rows: int, *, is_input: bool) -> np.ndarray:
        least = SHORTEST_INPUT_ROW if is_input else _SHORTEST_TARGET_ROW
        length = power_of_two(max(least, *map(len, sequences)))
        return padded_rows(sequences, rows, self._model.within_positions(length, is_input=is_input))


def batches_by_length(
    lengths: Sequence[int], batch_size: int, most_rows: int, shards: int
) -> Iterator[tuple[list[int], int]]:
    """Each batch's indices and its rows."""
    indices: list[int] = []
    rows = most_rows
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        room = min(most_rows, affordable_rows(lengths[index], batch_size, shards))
        if len(indices) >= room:
            yield indices, rows
            indices = []
        indices.append(index)
        rows = room
    if indices:
        yield indices, rows
