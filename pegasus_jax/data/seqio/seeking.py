"""Tasks that our helpers made. Any record can be made again, so a run resumes at once."""

import collections
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Literal

import seqio
import tensorflow as tf

from pegasus_jax.data.packing import Example
from pegasus_jax.data.readers import Row
from pegasus_jax.data.readers.split import (
    Cursor,
    Record,
    ShuffledRecords,
    Split,
    one_shuffled_pass,
    redeal,
)
from pegasus_jax.data.seqio.bound import BoundTask, Feed, Outcome, Reader, TaskSettings, example_of
from pegasus_jax.data.seqio.source import RecordSource
from pegasus_jax.errors import RunError, require
from pegasus_jax.runtime.hashing import stable_hash
from pegasus_jax.text.vocabulary import cut_and_end
from pegasus_jax.text.window import Input, without_prefix

log = logging.getLogger(__name__)

CHUNK = 128  # Records preprocessed in one call.
_FIRST_RECORDS, _FIRST_CHARACTERS = 20_000, 20_000_000  # A fraction of a second.

Chunk = Sequence[Record | Literal["held_out"]]


class SeekingTask(BoundTask):
    seeks = True

    def __init__(self, registered: seqio.Task, settings: TaskSettings) -> None:
        super().__init__(registered, settings)
        feature = seqio.Feature(self.vocabulary, add_eos=True)
        self.task = self.task.replace(output_features={"inputs": feature, "targets": feature})
        self.source: RecordSource = self.task.source
        self.makes_gaps = not self.source.pairs

    def open(self) -> None:
        records = self.training()
        require(len(records) > 0, f"There are no records in {records.description}. Check --data.")
        self.source.open("validation")

    def report(self, share: str) -> None:
        records = self.training()
        if records.validation_share:
            share += f"; {records.validation_share:.1%} held out for validation"
        size = f"{len(records):,}"
        log.info("Task %s: %s records from %s%s.", self.name, size, records.description, share)
        self.source.report_left_out(self.data.train_split)

    def epoch_size(self) -> int:
        return len(self.training())

    def fields(self) -> tuple[str, ...]:
        return self.training().fields

    def first_documents(self) -> Iterator[str]:
        left = _FIRST_CHARACTERS
        for record in itertools.islice(self.training().in_order(), _FIRST_RECORDS):
            if isinstance(record, Row):
                yield without_prefix(record.values[0], self.data.prefix)
                if (left := left - len(record.values[0])) <= 0:
                    return

    def records(self, split: str, seed: int | None = None) -> Iterator[Record]:
        records = self.source.open(split)
        return records.in_order() if seed is None else one_shuffled_pass(records, seed)

    def one_pass(self, split: str, *, shuffle: bool) -> Iterator[Outcome]:
        records = self.records(split, 0 if shuffle else None)
        preprocess = self.preprocessor()
        seeds = (stable_hash(self.name, split, index) for index in itertools.count())
        chunks = iter(lambda: list(itertools.islice(records, CHUNK)), [])
        return (
            outcome
            for chunk in chunks
            for outcome in preprocess(chunk, list(itertools.islice(seeds, len(chunk))))
        )

    def feed(self, seed: int, reader: Reader, state: Any, pool: Executor, ahead: int) -> Feed:
        return _SeekingFeed(self, stable_hash(seed, self.name), reader, state, pool, ahead)

    def redeal(self, states: list[Any], readers: int) -> list[Any]:
        return redeal(states, self.epoch_size(), readers)

    def training(self) -> Split:
        return self.source.open(self.data.train_split)

    def preprocessor(self) -> Callable[[Chunk, Sequence[int]], list[Outcome]]:
        """From records and their seeds."""
        return _Pipeline(self) if self.makes_gaps else self._pairs

    def _pairs(self, records: Chunk, seeds: Sequence[int]) -> list[Outcome]:
        """As the task's preprocessors make them for other programs, but through the window."""
        rows = [record.values for record in records if isinstance(record, Row)]
        encode = self.vocabulary.encode_as_in_a_graph
        inputs = self.window.inputs([document for document, _ in rows], encode)
        targets = encode([summary.strip() for _, summary in rows])
        length = self.data.target_length
        examples = (
            example_of(one, Input(cut_and_end(ids, length), len(ids) >= length))
            for one, ids in zip(inputs, targets, strict=True)
        )
        return [
            Outcome(each, [next(examples)] if isinstance(each, Row) else []) for each in records
        ]


class _Pipeline:
    """A task's tf.data pipeline, traced once, as a function from records to examples.

    A call holds no state, so calls can run in parallel and any record can be made again.
    """

    def __init__(self, bound: SeekingTask) -> None:
        task, lengths, self._keys = bound.task, bound.data.sequence_length, bound.source.keys

        def run(records: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            dataset = tf.data.Dataset.from_tensor_slices(records)
            dataset = task.preprocess_postcache(task.preprocess_precache(dataset), lengths)
            wanted = {*Example._fields, "index"} & set(dataset.element_spec)
            dataset = dataset.map(lambda example: {key: example[key] for key in wanted})
            # One blank example goes last, so that there is a batch even if all were dropped.
            specs = dataset.element_spec
            blank = {key: tf.zeros([0] * len(s.shape), s.dtype) for key, s in specs.items()}
            dataset = dataset.concatenate(tf.data.Dataset.from_tensors(blank))
            dataset = dataset.map(
                lambda example: (example, tf.nest.map_structure(tf.size, example))
            )
            # One batch holds them all, as no record has more examples than bytes.
            most = tf.reduce_sum(tf.strings.length(records[self._keys[0]]) + 1) + 1
            return dataset.padded_batch(tf.cast(most, tf.int64)).get_single_element()

        signature = {key: tf.TensorSpec((None,), tf.string) for key in self._keys}
        signature |= {key: tf.TensorSpec((None,), tf.int64) for key in ("index", "seed")}
        self._run = tf.function(run, autograph=False).get_concrete_function(signature)

    def __call__(self, records: Chunk, seeds: Sequence[int]) -> list[Outcome]:
        rows = {index: row for index, row in enumerate(records) if isinstance(row, Row)}
        columns = {
            key: tf.constant([row.values[column].strip() for row in rows.values()], tf.string)
            for column, key in enumerate(self._keys)
        }
        columns["index"] = tf.constant(list(rows), tf.int64)
        columns["seed"] = tf.constant([seeds[index] for index in rows], tf.int64)
        try:
            padded, sizes = tf.nest.map_structure(lambda tensor: tensor.numpy(), self._run(columns))
        except tf.errors.UnknownError as error:  # Of what Python raised, only the text is left.
            if found := re.search(rf"{RunError.__name__}: (.*)", error.message):
                raise RunError(found[1]) from error
            raise

        examples: list[list[Example]] = [[] for _ in records]
        for row, index in enumerate(padded.pop("index")[:-1]):
            features: dict[str, Any] = {
                key: column[row, : sizes[key][row]] if column.ndim > 1 else bool(column[row])
                for key, column in padded.items()
            }
            examples[index].append(Example(**features))
        return [Outcome(*pair) for pair in zip(records, examples, strict=True)]


class _SeekingFeed:
    def __init__(
        self, task: SeekingTask, seed: int, reader: Reader, state: Any, pool: Executor, ahead: int
    ) -> None:
        self._split, self._preprocess = task.training(), task.preprocessor()
        self._seed, size = seed, len(self._split)
        self._records = ShuffledRecords(self._split, seed)
        self._pool, self._chunks_ahead = pool, ahead
        # One cursor runs ahead with the reading. The other follows what was taken, and is saved.
        self._read, self._taken = Cursor(size, *reader, state), Cursor(size, *reader, state)
        self._chunks: collections.deque[Future[list[Outcome]]] = collections.deque()
        self._ready: collections.deque[Outcome] = collections.deque()

    def take(self) -> tuple[int, Outcome]:
        if not self._ready:
            while len(self._chunks) <= self._chunks_ahead:
                self._chunks.append(self._submit(list(itertools.islice(self._read, CHUNK))))
            self._ready.extend(self._chunks.popleft().result())
        return next(self._taken), self._ready.popleft()

    def recall(self, positions: Sequence[int]) -> dict[int, Outcome]:
        return dict(zip(positions, self._submit(positions).result(), strict=True))

    def state(self) -> Any:
        return self._taken.state()

    def close(self) -> None:
        self._records.close()

    def _submit(self, positions: Sequence[int]) -> Future[list[Outcome]]:
        records: Chunk = [
            record if self._split.includes(record) else "held_out"
            for record in map(self._records.__getitem__, positions)
        ]
        seeds = [stable_hash(self._seed, position) for position in positions]
        return self._pool.submit(self._preprocess, records, seeds)
