"""A SeqIO task with a run's settings bound to it, and all that a run asks of any task.

SeqIO registers tasks at import, before any flag is read, so a registered task holds no vocabulary,
objective or files of a run. A run works on a copy that does.
"""

import abc
import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, Protocol

import numpy as np
import seqio

from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.packing import Example
from pegasus_jax.data.readers import BadRow, Row
from pegasus_jax.data.readers.manifest import Manifest
from pegasus_jax.data.readers.records import bad_row_error, doubts_of
from pegasus_jax.data.readers.split import Record
from pegasus_jax.data.seqio.source import RecordSource
from pegasus_jax.data.seqio.tasks import gap_sentences, objective_of
from pegasus_jax.data.seqio.vocabulary import SeqioVocabulary, named_file
from pegasus_jax.errors import require
from pegasus_jax.runtime import paths
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.window import Input, Window, without_prefix

_FIRST = 1000  # Records that come tokenized, and so slowly.
_LONGEST_NAME = 24  # In characters, of a publisher or a category that stands for the document.

Counts = collections.Counter[str]
Reader = tuple[int, int]  # Which share of the data a host reads, and how many shares there are.


@dataclasses.dataclass(frozen=True)
class TaskSettings:
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    objective: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig)
    vocabulary: Vocabulary | None = None  # None: the file that the run or the environment names.
    manifest: Manifest = dataclasses.field(default_factory=Manifest)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one record."""

    record: Record | dict[str, Any] | Literal["held_out"]  # Or a replayed task's features.
    examples: Sequence[Example] = ()

    @property
    def texts(self) -> list[str | None]:
        """The document and the summary, where they are known as they were written."""
        if isinstance(self.record, Row):
            return [*self.record.values, None][:2]
        features = self.record if isinstance(self.record, dict) else {}
        raw = (features.get(f"{key}_pretokenized") for key in ("inputs", "targets"))
        texts = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in raw)
        return [each if isinstance(each, str) else None for each in texts]

    def count(self, counts: Counts, task: "BoundTask") -> None:
        if isinstance(self.record, BadRow) and not task.data.skip_bad_rows:
            raise bad_row_error(self.record)
        counts["records"] += 1
        counts.update(doubts_of(self.record) if isinstance(self.record, Row) else ())
        if isinstance(self.record, BadRow):
            counts["bad_rows"] += 1
        elif self.record == "held_out":
            counts["held_out"] += 1
        elif not self.examples:
            counts["dropped"] += 1
        elif isinstance(self.record, Row) and len(self.record.values) == 2:
            document, summary = self.record.values
            counts["summary_equals_document"] += document.strip() == summary.strip()
            counts["only_a_name"] += len(document) <= _LONGEST_NAME and document.isascii()
        elif isinstance(self.record, Row):
            counts["document_characters"] += len(self.record.values[0])
        for example in self.examples:
            counts["examples"] += 1
            counts["inputs_cut"] += example.inputs_cut
            counts["inputs_condensed"] += example.inputs_condensed
            counts["targets_cut"] += example.targets_cut
            counts["input_tokens"] += len(example.inputs)
            counts["unknown_tokens"] += int(np.count_nonzero(example.inputs == task.unknown_id))
            counts["target_tokens"] += len(example.targets)
            counts["unknown_in_targets"] += int(
                np.count_nonzero(example.targets == task.unknown_id)
            )


class Feed(Protocol):
    """The endless training records of one task, for one reader."""

    def take(self) -> tuple[int, Outcome]:
        """The next record's position, and what became of it."""

    def recall(self, positions: Sequence[int]) -> dict[int, Outcome]:
        """Records taken before the saved state, again. Called once, before any `take`."""

    def state(self) -> Any: ...

    def close(self) -> None: ...


class BoundTask(abc.ABC):
    """`registry.bind` makes one. The two kinds differ in how they reach a saved position."""

    seeks: bool  # Whether a position can be dealt to other readers, and files given in its place.
    makes_gaps = False  # Whether its examples come from the pre-training objective.

    def __init__(self, registered: seqio.Task, settings: TaskSettings) -> None:
        self.registered, self.settings, self.name = registered, settings, registered.name
        self.data = settings.data
        self.vocabulary = SeqioVocabulary(settings.vocabulary or settings.data.vocab)
        self.objectives: list[ObjectiveConfig] = []  # Of each `gap_sentences` in the task.
        # Our source and our preprocessor take the settings, in whichever task they stand.
        changes: dict[str, Any] = {}
        if isinstance(registered.source, RecordSource):
            changes["source"] = registered.source.for_run(settings.data, settings.manifest)
        steps = list(registered.preprocessors)
        for place, step in enumerate(steps):
            if getattr(step, "func", step) is gap_sentences:
                keywords = self._completed(getattr(step, "keywords", {}))
                steps[place] = functools.partial(gap_sentences, **keywords)
                del keywords["language"], keywords["prefix"]
                self.objectives.append(objective_of(keywords))
                changes["preprocessors"] = steps
        self.task = registered.replace(**changes) if changes else registered

    def _completed(self, own: dict[str, Any]) -> dict[str, Any]:
        """The keywords of `gap_sentences`. What the task leaves open is the run's."""
        require(
            "prefix" not in own,
            f"Task {self.name} gives gap_sentences a prefix, which checkpoints would not know of. "
            "Give it to the run, as --prefix.",
        )
        usual = vars(ObjectiveConfig()) | {"language": DataConfig.language}
        given = vars(self.settings.objective)
        given = given | {"language": self.data.language, "prefix": self.data.prefix}
        for name in own.keys() & given.keys():
            require(
                given[name] in (own[name], usual[name]),
                f"Task {self.name} gives gap_sentences {name}={own[name]!r}, and this run sets "
                f"{given[name]!r}. Remove one of them.",
            )
        return given | own

    def named_vocabularies(self) -> list[SeqioVocabulary]:
        """Those for which the task names a file itself."""
        features = self.registered.output_features.values()
        found = (getattr(each, "vocabulary", None) for each in features)
        return list(filter(None, map(named_file, found)))

    @functools.cached_property
    def unknown_id(self) -> int:
        return self.vocabulary.unk_id

    @functools.cached_property
    def window(self) -> Window:
        return self.data.window(self.vocabulary.resolve())

    def has_own_form(self) -> bool:
        """Whether it is a task from T5X whose inputs begin otherwise than with the run's prefix."""
        theirs = self.task.output_features["inputs"].vocabulary
        if not self.data.prefix or isinstance(theirs, SeqioVocabulary):
            return False
        first = itertools.islice(self.one_pass(self.data.train_split, shuffle=False), 1)
        made = (each.record["inputs"] for each in first if isinstance(each.record, dict))
        return not all(map(self.window.has_prefix, made))

    def fields(self) -> tuple[str, ...]:
        """Those that training reads, where we choose them."""
        return ()

    def first_documents(self) -> Iterator[str]:
        """Of the training split, as many as can be read at once. Of most data sets, all."""
        if self.objectives:
            return iter(())
        first = itertools.islice(self.one_pass(self.data.train_split, shuffle=False), _FIRST)
        return (self.document_of(outcome) for outcome in first if outcome.examples)

    def document_of(self, outcome: Outcome) -> str:
        """Of a record that has examples, without the prefix."""
        if text := outcome.texts[0]:
            return without_prefix(text, self.data.prefix)
        return self.window.document_in(outcome.examples[0].inputs)

    @abc.abstractmethod
    def open(self) -> None:
        """Indexes or verifies what training will read."""

    @abc.abstractmethod
    def report(self, share: str) -> None:
        """Logs what training reads. `share` is a clause on its place in a mixture."""

    @abc.abstractmethod
    def epoch_size(self) -> int | None:
        """The records that a feed takes in one epoch, those that it passes over included."""

    @abc.abstractmethod
    def records(self, split: str, seed: int | None = None) -> Iterator[Record]:
        """The raw texts, which need no vocabulary. With a seed they are shuffled."""

    @abc.abstractmethod
    def one_pass(self, split: str, *, shuffle: bool) -> Iterator[Outcome]:
        """Every record of a split once, in an order and with masks that never change."""

    @abc.abstractmethod
    def feed(self, seed: int, reader: Reader, state: Any, pool: Executor, ahead: int) -> Feed:
        """Goes on from `state`, or begins if that is None."""

    @abc.abstractmethod
    def redeal(self, states: list[Any], readers: int) -> list[Any]:
        """From the feeds' states of an earlier run, those for another number of readers."""


def example_of(inputs: Input, targets: Input) -> Example:
    fates = inputs.is_cut, targets.is_cut, inputs.is_condensed
    return Example(inputs.ids, targets.ids, None, *fates)


def narrowest_mode(tasks: Sequence[BoundTask], folder: paths.Path) -> int:
    """For a file with their text. Which files a task's own pipeline reads is not known."""
    is_known = all(task.seeks for task in tasks)
    return tasks[0].settings.manifest.narrowest_mode(folder) if is_known else paths.PRIVATE
