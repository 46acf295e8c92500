"""The workers' side of `overlap`: a piece of the corpus against the index of the targets."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np

from pegasus_jax import paths
from pegasus_jax.data.files import BadRow
from pegasus_jax.studies.corpus.bigrams import TargetIndex
from pegasus_jax.studies.corpus.folders import json_line, write_lines
from pegasus_jax.studies.corpus.runner import explaining_errors
from pegasus_jax.studies.corpus.sources import Piece, Reader

DOCUMENTS = "documents"
SHARD_BYTES = 32 << 20
# What is compared at once. These bound the memory, whatever the corpus.
_BATCH_PAIRS = 4 << 20
_BATCH_CHARACTERS = 1 << 19


class Document(NamedTuple):
    file: int
    line: int
    text: str


@dataclasses.dataclass
class Findings:
    # By target: the most bigrams in one document, the first that has them, and its matches.
    shared: np.ndarray
    file: np.ndarray
    line: np.ndarray
    matches: np.ndarray
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    written: dict[str, int] = dataclasses.field(default_factory=dict)  # Lines, by file name.

    @classmethod
    def nothing(cls, targets: int) -> "Findings":
        return cls(*np.zeros((4, targets), np.int64))


class Merge(beam.CombineFn):
    """Gives the same findings in any order."""

    def __init__(self, targets: int) -> None:
        super().__init__()
        self._targets = targets

    def create_accumulator(self) -> Any:
        return Findings.nothing(self._targets)

    def add_input(self, ours: Any, theirs: Any) -> Any:
        earlier = np.where(
            theirs.file == ours.file, theirs.line < ours.line, theirs.file < ours.file
        )
        better = np.where(theirs.shared == ours.shared, earlier, theirs.shared > ours.shared)
        for name in ("shared", "file", "line"):
            setattr(ours, name, np.where(better, getattr(theirs, name), getattr(ours, name)))
        ours.matches = ours.matches + theirs.matches
        ours.counts.update(theirs.counts)
        ours.written.update(theirs.written)
        return ours

    def merge_accumulators(self, parts: Iterable[Any]) -> Any:
        return functools.reduce(self.add_input, parts, self.create_accumulator())

    def extract_output(self, findings: Any) -> Any:
        values = vars(findings).items()
        return {k: v.tolist() if isinstance(v, np.ndarray) else dict(v) for k, v in values}


def fewest_to_match(bigrams: Any) -> Any:
    """For a recall above 0.8."""
    return 4 * bigrams // 5 + 1


@dataclasses.dataclass(frozen=True)
class Scanner:
    reader: Reader
    job_file: str  # Holds the targets and the corpus's file names, too many for a job's graph.
    report_folder: str | None
    clean_folder: str | None

    def scan(self, piece: Piece) -> Any:
        with explaining_errors():
            index, numbers, files = _load(self.job_file)
            found = Findings.nothing(len(numbers))
            matching = _Shards(self.report_folder, f"{DOCUMENTS}/{piece.name}", found.written)
            clean = _Shards(self.clean_folder, f"train-{piece.name}", found.written)
            most = max(1, _BATCH_PAIRS // len(numbers))
            for batch in _batches(self._documents(piece, found.counts), most):
                matched = _compare(index, batch, found)
                found.counts["matching"] += len(matched)
                for at, (file, line, text) in enumerate(batch):
                    if at in matched:
                        targets = sorted(numbers[target] for target in matched[at])
                        matching.add(file=files[file], line=line, targets=targets, text=text)
                    else:
                        clean.add(text=text)
            matching.flush()
            clean.flush()
        return found

    def _documents(self, piece: Piece, counts: collections.Counter[str]) -> Iterator[Document]:
        for file, record in self.reader.read(piece):
            counts["records"] += 1
            if isinstance(record, BadRow):
                counts["bad_row"] += 1
            elif text := record.values[0].strip():
                yield Document(file, record.line, text)
            else:
                counts["empty"] += 1


def _compare(index: TargetIndex, batch: list[Document], found: Findings) -> dict[int, list[int]]:
    """Adds to the findings, and returns the targets that each matching document matches."""
    to_match = fewest_to_match(index.sizes)
    document, target, shared = index.pairs(
        [each.text for each in batch], np.minimum(found.shared + 1, to_match)
    )
    # The most shared bigrams, and among equals the first document.
    rank = np.zeros_like(found.shared)
    np.maximum.at(rank, target, shared * len(batch) + len(batch) - 1 - document)
    most, from_end = np.divmod(rank, len(batch))
    better = most > found.shared
    places = np.array([each[:2] for each in reversed(batch)])[from_end[better]]
    found.shared[better], found.file[better], found.line[better] = most[better], *places.T

    is_match = shared >= to_match[target]
    np.add.at(found.matches, target[is_match], 1)
    matched = collections.defaultdict(list)
    for at, number in zip(document[is_match].tolist(), target[is_match].tolist(), strict=True):
        matched[at].append(number)
    return dict(matched)


def _batches(documents: Iterable[Document], most: int) -> Iterator[list[Document]]:
    batch, characters = [], 0
    for document in documents:
        batch.append(document)
        characters += len(document.text)
        if len(batch) == most or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


@functools.lru_cache(maxsize=1)
def _load(job_file: str) -> tuple[TargetIndex, list[int], list[str]]:
    job = json.loads(paths.read_bytes(paths.Path(job_file)))
    return TargetIndex(job["targets"]), job["numbers"], job["files"]


class _Shards:
    """Writes rows in files of bounded size, or nowhere if there is no folder."""

    def __init__(self, folder: str | None, stem: str, written: dict[str, int]) -> None:
        self._folder, self._stem, self._written = folder, stem, written
        self._lines: list[bytes] = []
        self._size = self._number = 0

    def add(self, **fields: Any) -> None:
        if self._folder:
            self._lines.append(json_line(**fields))
            self._size += len(self._lines[-1])
            if self._size >= SHARD_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._folder and self._lines:
            name = f"{self._stem}-{self._number:05}.jsonl"
            write_lines(self._folder, name, self._lines)
            self._written[name] = len(self._lines)
            self._lines, self._size, self._number = [], 0, self._number + 1
