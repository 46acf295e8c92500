"""Decodes any number of documents. Each that finishes gives its row to the next."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from pegasus_jax.decoding.config import is_whole
from pegasus_jax.decoding.decode import Decoder, LaidOut, Pool, Sizes
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.decoding.shapes import (
    SHORTEST_INPUT_ROW,
    USUAL_INPUT_ROW,
    affordable_rows,
    padded_rows,
    power_of_two,
    snug_length,
)
from pegasus_jax.errors import require
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.sharding import row_shards
from pegasus_jax.text.ids import IdLayout

# Each size is compiled. The encoder's lengths are closer, since it compiles faster than a step.
_ENCODER_LENGTHS, _POOL_LENGTHS, FEWEST_SLOTS = (64, 4), (128, 2), 256
FEWEST_BEAMS = 16  # On a device. With fewer, a step takes as long as reading the weights.


class Decoded(NamedTuple):
    """One document's summaries, best first. Those of an empty one have no tokens, and score 0."""

    tokens_NL: np.ndarray
    scores_N: np.ndarray


class BatchDecoder:
    def __init__(
        self,
        model: ModelConfig,
        compute: ComputeConfig,
        mesh: Mesh,
        batch_size: int,
        input_length: int,
        ids: IdLayout,
    ) -> None:
        require(is_whole(batch_size, 1), f"--batch-size is {batch_size!r}. Set it to 1 or more.")
        model.check_length("--input-length", input_length)
        # A fused kernel may take the rows of short documents, though not the longest row.
        for length in sorted({min(SHORTEST_INPUT_ROW, input_length), input_length}):
            check_kernels(model, compute, length, 0, packed=False, trains=False)
        self._decoder = Decoder(model, compute, mesh, ids)
        self.lay_out, self.keeps_values = self._decoder.lay_out, self._decoder.keeps_values
        self._mesh, self._shards, self._input_length = mesh, row_shards(mesh), input_length
        self.rows = -(-batch_size // self._shards) * self._shards
        self.rows_in_use = self._shards

    def __call__(
        self, weights: LaidOut, inputs: Sequence[np.ndarray], settings: Settings
    ) -> Iterator[dict[int, Decoded]]:
        """Summaries as they finish, by their index in `inputs`, which each host must give whole."""
        # One document should not cost a whole batch. Never shrinking saves compiling for a tail.
        while self.rows_in_use < min(len(inputs), self.rows):
            self.rows_in_use = min(2 * self.rows_in_use, self.rows)

        def rows_for(index: int) -> int:
            affordable = affordable_rows(len(inputs[index]), self.rows, self._shards)
            return min(self.rows_in_use, affordable) if len(inputs[index]) else 0

        shape = settings.n_best, settings.max_length
        nothing = Decoded(np.zeros(shape, np.int32), np.zeros(settings.n_best, np.float32))
        longest_first = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
        for rows, indices in itertools.groupby(longest_first, rows_for):
            if rows:
                yield from self._in_a_pool(weights, inputs, list(indices), rows, settings)
            else:
                yield dict.fromkeys(indices, nothing)

    def _in_a_pool(
        self,
        weights: LaidOut,
        inputs: Sequence[np.ndarray],
        longest_first: list[int],
        rows: int,
        settings: Settings,
    ) -> Iterator[dict[int, Decoded]]:
        waiting = collections.deque(longest_first)
        held = np.full((self._shards, rows // self._shards), -1)  # Each row's document.
        pool, sizes, slots_needed = None, None, settings.width

        def arrivals() -> int:
            """How many documents each shard takes at once: enough to keep the encoder busy."""
            fitting = USUAL_INPUT_ROW // self._snug(inputs[waiting[0]])
            return max(1, min(fitting, held.shape[1] // 2))

        def idle_first() -> np.ndarray:
            return np.argsort(held >= 0, kind="stable").astype(np.int32)

        while waiting or held.max() >= 0:
            present = [*held[held >= 0], *itertools.islice(waiting, 1)]
            # Few rows cost little at any length, so one program serves every single document.
            lengths = [USUAL_INPUT_ROW // held.size, *(len(inputs[index]) for index in present)]
            longest = snug_length(max(lengths), *_POOL_LENGTHS)
            slots = min(power_of_two(max(slots_needed, FEWEST_SLOTS)), settings.most_slots)
            fitting = Sizes(held.size, min(longest, self._input_length), slots)
            if pool is None:
                pool = self._decoder.empty(fitting, settings)
            elif fitting != sizes:
                pool = self._decoder.resized(pool, fitting, settings)
            sizes = fitting
            while waiting and (held < 0).sum(1).min() >= (count := arrivals()):
                new = [waiting.popleft() for _ in range(min(count * self._shards, len(waiting)))]
                places = idle_first()[:, :count].ravel()
                held[np.arange(len(new)) // count, places[: len(new)]] = new
                places[len(new) :] = held.shape[1]
                pool = self._admit(weights, pool, [inputs[each] for each in new], places, settings)

            # The last documents of a long list move to half as many rows, once they fit there.
            share, half = held.shape[1], held.shape[1] // 2
            narrows = len(longest_first) > rows and half * settings.width >= FEWEST_BEAMS
            wanted = arrivals() if waiting else share - half * narrows
            pool, report = self._decoder.advance(weights, pool, settings, np.int32(wanted))
            going, tokens, scores, slots_needed = jax.device_get(report)
            done = np.flatnonzero((held.ravel() >= 0) & ~going)
            yield {
                int(held.flat[row]): Decoded(tokens[row].copy(), scores[row].copy()) for row in done
            }
            held.flat[done] = -1
            if narrows and not waiting and 0 < (held >= 0).sum(1).max() <= half:
                kept = idle_first()[:, share - half :]
                held = np.take_along_axis(held, kept, axis=1)
                pool = self._decoder.narrowed(pool, hosts.spread_rows(kept, self._mesh))
                sizes = fitting._replace(rows=held.size)

    def _admit(
        self,
        weights: LaidOut,
        pool: Pool,
        new: list[np.ndarray],
        rows: np.ndarray,
        settings: Settings,
    ) -> Pool:
        batch = padded_rows(new, len(rows), self._snug(new[0]))
        arriving = self._decoder.encode(weights, hosts.spread_rows(batch, self._mesh), settings)
        places = hosts.spread_rows(rows, self._mesh)
        return pool._replace(documents=self._decoder.admit(pool.documents, arriving, places))

    def _snug(self, ids: np.ndarray) -> int:
        return min(snug_length(len(ids), *_ENCODER_LENGTHS), self._input_length)
