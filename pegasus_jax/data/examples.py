"""Runs a task's own preprocessors, and accounts for every record."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import seqio
import tensorflow as tf

from pegasus_jax.data import settings
from pegasus_jax.data.bad_rows import bad_row_error
from pegasus_jax.data.files import BadRow, Row
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.data.order import one_shuffled_pass
from pegasus_jax.data.packing import Example
from pegasus_jax.data.split import Record
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.errors import UserError, require
from pegasus_jax.text.ids import END_ID, UNKNOWN_ID
from pegasus_jax.text.vocabulary import cut_and_end

CHUNK = 128  # Records preprocessed in one call.

Counts = collections.Counter[str]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one record."""

    record: Record | dict[str, Any] | Literal["held_out"]  # A foreign task's is its features.
    examples: Sequence[Example] = ()

    def count(self, counts: Counts, skip_bad_rows: bool) -> None:
        if isinstance(self.record, BadRow) and not skip_bad_rows:
            raise bad_row_error(self.record)
        counts["records"] += 1
        if isinstance(self.record, BadRow):
            counts["bad_rows"] += 1
        elif self.record == "held_out":
            counts["held_out"] += 1
        elif not self.examples:
            counts["dropped"] += 1
        elif isinstance(self.record, Row) and len(self.record.values) == 2:
            document, summary = self.record.values
            counts["summary_equals_document"] += document.strip() == summary.strip()
        elif isinstance(self.record, Row):
            counts["document_characters"] += len(self.record.values[0])
        for example in self.examples:
            counts["examples"] += 1
            counts["inputs_cut"] += example.inputs_cut
            counts["targets_cut"] += example.targets_cut
            counts["input_tokens"] += len(example.inputs)
            counts["unknown_tokens"] += int(np.count_nonzero(example.inputs == UNKNOWN_ID))


class Preprocessor:
    """One of our tasks' tf.data pipeline, traced once, as a function from records to examples.

    A call holds no state, so calls can run in parallel and any record can be made again.
    """

    def __init__(self, task: PegasusTask) -> None:
        self._keys = task.source.keys
        lengths = settings.current().data.sequence_length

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

    def __call__(
        self, records: Sequence[Record | Literal["held_out"]], seeds: Sequence[int]
    ) -> list[Outcome]:
        rows = {index: row for index, row in enumerate(records) if isinstance(row, Row)}
        columns = {
            key: tf.constant([row.values[column].strip() for row in rows.values()], tf.string)
            for column, key in enumerate(self._keys)
        }
        columns["index"] = tf.constant(list(rows), tf.int64)
        columns["seed"] = tf.constant([seeds[index] for index in rows], tf.int64)
        padded, sizes = tf.nest.map_structure(lambda tensor: tensor.numpy(), self._run(columns))

        def sequence(key: str, row: int) -> np.ndarray | None:
            return padded[key][row, : sizes[key][row]] if key in padded else None

        examples: list[list[Example]] = [[] for _ in records]
        for row, index in enumerate(padded["index"][:-1]):
            examples[index].append(
                Example(
                    padded["inputs"][row, : sizes["inputs"][row]],
                    padded["targets"][row, : sizes["targets"][row]],
                    sequence("mlm_targets", row),
                    bool(padded["inputs_cut"][row]),
                    bool(padded["targets_cut"][row]),
                )
            )
        return [Outcome(*pair) for pair in zip(records, examples, strict=True)]


def foreign_outcomes(task: seqio.Task, split: str, **options: Any) -> Iterator[Outcome]:
    """The examples of any other SeqIO task, through its `get_dataset`."""
    lengths = settings.current().data.sequence_length
    require(
        split in task.splits,
        f"Task {task.name} has no split {split!r}. Choose from: {', '.join(task.splits)}.",
    )
    with _blaming(task):
        dataset = task.get_dataset(
            lengths, split, use_cached=task.requires_caching, trim_output_features=False, **options
        )

    def outcome(features: dict[str, Any]) -> Outcome:
        inputs, targets = (_without_end(features[key]) for key in ("inputs", "targets"))
        if not len(inputs) or not len(targets):
            return Outcome(features)
        example = Example(
            cut_and_end(inputs, lengths["inputs"]),
            cut_and_end(targets, lengths["targets"]),
            inputs_cut=len(inputs) >= lengths["inputs"],
            targets_cut=len(targets) >= lengths["targets"],
        )
        return Outcome(features, [example])

    def outcomes() -> Iterator[Outcome]:
        with _blaming(task):
            yield from map(outcome, dataset.as_numpy_iterator())

    return outcomes()


def one_pass(task: seqio.Task, split: str, *, shuffle: bool) -> Iterator[Outcome]:
    """Every record of a split once, in an order and with masks that never change."""
    if not isinstance(task, PegasusTask):
        return foreign_outcomes(task, split, shuffle=shuffle, seed=0, num_epochs=1)
    records = task.source.open(split)
    stream = one_shuffled_pass(records, 0) if shuffle else records.in_order()
    preprocess = Preprocessor(task)
    seeds = (stable_hash(task.name, split, index) for index in itertools.count())
    chunks = iter(lambda: list(itertools.islice(stream, CHUNK)), [])
    return (
        outcome
        for chunk in chunks
        for outcome in preprocess(chunk, list(itertools.islice(seeds, len(chunk))))
    )


def _without_end(ids: np.ndarray) -> np.ndarray:
    return ids[:-1] if len(ids) and ids[-1] == END_ID else ids


@contextlib.contextmanager
def _blaming(task: seqio.Task) -> Iterator[None]:
    try:
        yield
    except (ValueError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        raise UserError(f"Task {task.name} failed. Check its definition. {error}") from error
