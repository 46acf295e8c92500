"""Checks what stages read from outside the study, and describes it so that a change shows."""

import dataclasses
import functools
import hashlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.readers import Fields
from pegasus_jax.data.readers.detection import detect
from pegasus_jax.data.readers.folders import Listing
from pegasus_jax.data.readers.manifest import Files, Manifest
from pegasus_jax.data.readers.open_file import open_source
from pegasus_jax.data.readers.plain_text import Paired
from pegasus_jax.data.readers.split import Split
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask, TaskSettings
from pegasus_jax.errors import require, suggest
from pegasus_jax.runtime import hashing, paths
from pegasus_jax.store.guard import require_outside

_MOST_BYTES_READ = 1 << 30  # Of a split. Above this, and on gs://, size and time stand for content.
_WRITTEN = (
    "sweep.json",
    "results.csv",
    "stages/vocab/log.txt",
    "stages/evaluate/predictions.jsonl",
)


class Reading(NamedTuple):
    digest: str
    records: int | None  # None if they were not counted.


class Inputs:
    def __init__(self, workdir: paths.Path) -> None:
        self._workdir = workdir
        self._readings: dict[str, Reading] = {}
        self._digest = functools.cache(_digest_of)
        # File names by digest.
        self._tested: dict[str, str] = {}
        self._learned: dict[str, str] = {}

    def read(self, data: DataConfig, split: str, *, pairs: bool) -> Reading:
        key = repr((data, split, pairs))
        if key not in self._readings:
            self._readings[key] = self._read(data, split, pairs)
        return self._readings[key]

    def check_test_is_apart(self) -> None:
        for digest, name in self._tested.items():
            require(
                digest not in self._learned,
                f"The test file {name} is also training or validation data, as "
                f"{self._learned.get(digest)}. Give each split its own files.",
            )

    def _read(self, data: DataConfig, split: str, pairs: bool) -> Reading:
        facts: list[Any] = []
        count: int | None = 0
        tasks = registry.find_tasks(TaskSettings(data), pairs=pairs)
        require(
            split != "test" or len(tasks) == 1,
            f"{data.task} is a mixture, whose tasks are scored apart. Name those in Study.tasks.",
        )
        for task in tasks:
            manifest = _Survey(digest_of=self._digest, workdir=self._workdir)
            size = _open(registry.rebind(task, manifest=manifest), split, pairs)
            count = None if count is None or size is None or manifest.is_partial else count + size
            pinned = [] if manifest.seen else list(manifest.entries.values())
            facts.append([task.name, [digest for digest, _ in manifest.seen], pinned])
            (self._tested if split == "test" else self._learned).update(manifest.seen)
        modules = [self._digest(_file_of(module)) for module in data.modules]
        return Reading(hashing.digest([[facts, modules]]), count)


def _digest_of(file: paths.Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _open(bound: BoundTask, split: str, pairs: bool) -> int | None:
    task = bound.task
    if not bound.seeks:
        require(
            split in task.splits or split == "validation",
            f"Task {task.name} has no split {split!r}. {suggest(split, task.splits)}",
        )
        return None
    require(
        not (bound.makes_gaps and pairs),
        f"{task.name} is a corpus, without summaries. Take it out of Study.tasks.",
    )
    require(
        split != "test" or split in task.splits,
        f"Task {task.name} has no test split. Give its files by split: Data.sources = "
        f"{{{task.name!r}: {{'train': ..., 'validation': ..., 'test': ...}}}}.",
    )
    return task.num_input_examples(split)


@dataclasses.dataclass
class _Survey(Manifest):
    """Notes the files that a task opens. Of large data it reads only the first one's start."""

    digest_of: Callable[[paths.Path], str] = str
    workdir: paths.Path = dataclasses.field(kw_only=True)
    seen: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    is_partial: bool = False

    def listing(self, patterns: tuple[str, ...], *, by_name: bool) -> Listing:
        require_outside(self.workdir, _WRITTEN, patterns)
        return Listing.of(patterns, by_name=by_name)  # Each stage's log says what it holds.

    def files(self, key: str, found: Files, fields: Fields) -> Split:
        summaries = map(paired.partner, found.names) if (paired := Paired.asked_by(fields)) else ()
        files = list(map(paths.Path, [*found.names, *summaries]))
        revisions = [paths.revision(file) for file in files]
        is_large = sum(size for size, _ in revisions) > _MOST_BYTES_READ
        if not is_large and not any(map(paths.is_remote, files)):
            records = super().files(key, found, fields)
            require(len(records) > 0, f"There are no records in {records.description}.")
            self.seen += [(self.digest_of(file), str(file)) for file in files]
            return records
        with open_source(files[0], str(files[0])) as source:
            detect(source, fields)
        self.is_partial = True
        for file, revision in zip(files, revisions, strict=True):
            self.seen.append((hashing.digest([[file.name, revision]]), str(file)))
        return Split((), key)


def _file_of(module: str) -> paths.Path:
    if module.endswith(".py"):
        return paths.as_path(module)
    spec = importlib.util.find_spec(module)
    require(bool(spec and spec.has_location), f"{module} has no code. Name a module that has.")
    return paths.as_path(str(spec and spec.origin))
