"""Lays examples into rows, with segment ids and positions."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pegasus_jax.text.ids import PAD_ID

Batch = dict[str, np.ndarray]


class Example(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray  # Empty for MLM alone.
    mlm_targets: np.ndarray | None = None
    inputs_cut: bool = False
    targets_cut: bool = False
    inputs_condensed: bool = False


def example_key(inputs: np.ndarray, targets: np.ndarray) -> str:
    sides = (ids[ids != PAD_ID].astype("<i4").tobytes() for ids in (inputs, targets))
    return hashlib.blake2b(bytes(4).join(sides), digest_size=12).hexdigest()


class Layout(NamedTuple):
    rows: int
    input_length: int
    target_length: int  # 0 for MLM alone.
    pack: bool
    mlm: bool = False
    length_groups: int = 1
    candidates: int = 0  # Further targets of each row, for calibration.

    @property
    def decoded_length(self) -> int:
        """The tokens that the decoder takes for a row."""
        return self.target_length * (1 + self.candidates)

    @property
    def shorter_inputs(self) -> tuple[int, ...]:
        """The lengths, rising, to which a step may cut the padding of the input rows."""
        halved = {-(-self.input_length // 2**times) for times in range(1, self.length_groups)}
        return tuple(sorted(halved))

    @property
    def lengths(self) -> dict[str, int]:
        """The arrays of a batch, and the length of each."""
        lengths = dict.fromkeys(("inputs", "input_segments", "input_positions"), self.input_length)
        if self.target_length:
            for key in ("targets", "target_segments", "target_positions"):
                lengths[key] = self.target_length
        if self.candidates:
            lengths["target_candidates"] = self.candidates * self.target_length
            lengths["target_ranks"] = self.candidates
        if self.mlm:
            lengths["mlm_targets"] = self.input_length
        return lengths


class BatchBuilder:
    """Puts each example in the first row that has room for it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.batch = {
            key: np.zeros((layout.rows, length), np.int32) for key, length in layout.lengths.items()
        }
        self._input_ends = np.zeros(layout.rows, np.int32)
        self._target_ends = np.zeros(layout.rows, np.int32)
        self._segments = np.zeros(layout.rows, np.int32)
        self._positions = np.arange(max(layout.input_length, layout.target_length))
        self.examples = 0
        self._misfits = 0

    @property
    def is_done(self) -> bool:
        if not self._layout.pack:
            return self.examples == self._layout.rows
        # Trying more examples fills more, but those that did not fit are part of the position.
        return self._misfits == min(max(self._layout.rows, 16), 128)

    def add(self, example: Example) -> bool:
        """Whether there was room."""
        layout, row = self._layout, self.examples
        if layout.pack:
            fits = self._input_ends <= layout.input_length - len(example.inputs)
            fits &= self._target_ends <= layout.target_length - len(example.targets)
            row = int(fits.argmax())
            if not fits[row]:
                self._misfits += 1
                return False
        self.examples += 1
        self._segments[row] += 1
        if example.mlm_targets is not None:
            start = self._input_ends[row]
            self.batch["mlm_targets"][row, start : start + len(example.inputs)] = (
                example.mlm_targets
            )
        self._write("input", row, self._input_ends, example.inputs)
        if layout.target_length:
            self._write("target", row, self._target_ends, example.targets)
        return True

    def _write(self, side: str, row: int, ends: np.ndarray, ids: np.ndarray) -> None:
        span = slice(ends[row], ends[row] + len(ids))
        self.batch[f"{side}s"][row, span] = ids
        self.batch[f"{side}_segments"][row, span] = self._segments[row]
        self.batch[f"{side}_positions"][row, span] = self._positions[: len(ids)]
        ends[row] += len(ids)


def pack_all(examples: Iterable[Example], layout: Layout) -> Iterator[Batch]:
    """Batches that hold every example once. The last may have empty rows."""
    waiting = list(examples)
    if layout.shorter_inputs:
        waiting.sort(key=lambda example: len(example.inputs))
    while waiting:
        builder = BatchBuilder(layout)
        waiting = [each for each in waiting if builder.is_done or not builder.add(each)]
        yield builder.batch
