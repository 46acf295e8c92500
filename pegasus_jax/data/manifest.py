"""The files, sizes and record counts that a run was started on. Its position refers to these."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pegasus_jax import paths
from pegasus_jax.data.files import Fields, FileIndex, index_file
from pegasus_jax.data.prepared import expand_finished
from pegasus_jax.data.split import Split
from pegasus_jax.errors import require

log = logging.getLogger(__name__)

LARGE_UNSEEKABLE_BYTES = 256 << 20
_START_AFRESH = "Put the data back as it was, or start a new --workdir with --init-from this one."

# Applies a function with a JSON result to each item. A job divides the items among its hosts.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


@dataclasses.dataclass
class Manifest:
    """Paths are stored from the data's own folder, so that the data can move."""

    entries: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON, by "task/split".
    mapper: Mapper = map_in_threads
    # Entries of a start that never reached a checkpoint. They bind nothing, but save indexing.
    earlier: dict[str, Any] = dataclasses.field(default_factory=dict)
    _opened: dict[tuple[str, ...], Split] = dataclasses.field(default_factory=dict)

    def files(
        self, key: str, patterns: Sequence[str], fields_for: Callable[[int], Fields]
    ) -> Split:
        """Indexes the files the first time. Later they must be unchanged, and new ones wait.

        `fields_for` is given the number of files.
        """
        if (key, *patterns) not in self._opened:
            (found,) = self.mapper(lambda _: expand_finished(patterns), [None])
            folder = _common_folder(patterns)
            if key in self.entries:
                indexes = self._verify(_indexes(self.entries[key], folder), found)
            else:
                self.entries[key] = self._index(key, found, folder, fields_for(len(found)))
                indexes = _indexes(self.entries[key], folder)
            _warn_of_slow_files(indexes)
            self._opened[key, *patterns] = Split.of_files(indexes)
        return self._opened[key, *patterns]

    def pin(self, key: str, facts: Any) -> None:
        """Records what is known of data that we do not index, and refuses a later change."""
        require(
            self.entries.setdefault(key, facts) == facts,
            f"The data of {key} has changed since this run began. {_START_AFRESH}",
        )

    def _index(self, key: str, found: list[str], folder: str, fields: Fields) -> dict[str, Any]:
        wanted, earlier = dataclasses.asdict(fields), self.earlier.get(key, {})
        known = {}
        if "files" in earlier and earlier["fields"] == wanted:
            known = {index.path: index for index in _indexes(earlier, folder)}

        def index(name: str) -> dict[str, Any]:
            file = paths.Path(name)
            is_known = name in known and known[name].is_current()
            made = known[name] if is_known else _index_once(file, fields, paths.revision(file))
            return made.to_json() | {"path": name.removeprefix(folder)}

        return {"fields": wanted, "files": self.mapper(index, found)}

    def _verify(self, indexes: list[FileIndex], found: list[str]) -> list[FileIndex]:
        intact = self.mapper(FileIndex.is_current, indexes)
        changed = [index.path for index, ok in zip(indexes, intact, strict=True) if not ok]
        require(
            not changed,
            f"{_some(changed)} changed or went missing since this run began. {_START_AFRESH}",
        )
        if new := sorted(set(found) - {index.path for index in indexes}):
            log.warning("%s came after this run began, and will not be read.", _some(new))
        return indexes


def _indexes(entry: dict[str, Any], folder: str) -> list[FileIndex]:
    return [FileIndex.from_json(each | {"path": folder + each["path"]}) for each in entry["files"]]


def _common_folder(patterns: Sequence[str]) -> str:
    """What all of the patterns start with, up to a slash and before any wildcard."""
    fixed = [re.split(r"[*?\[]", str(paths.as_path(pattern)))[0] for pattern in patterns]
    shared = os.path.commonprefix(fixed)  # noqa: RUF071 (commonpath would break gs://)
    return shared[: shared.rfind("/") + 1]


@functools.lru_cache(maxsize=4096)
def _index_once(file: paths.Path, fields: Fields, revision: tuple[int, int]) -> FileIndex:
    return index_file(file, fields)


def _warn_of_slow_files(indexes: list[FileIndex]) -> None:
    slow = [i.path for i in indexes if not i.seekable and i.size > LARGE_UNSEEKABLE_BYTES]
    if slow:
        log.warning(
            "%s can be read only from the start, which slows every start and epoch. "
            "`pegasus-jax prepare` turns a corpus into shards that can be read from any point; "
            "or save it as uncompressed JSON Lines.",
            _some(slow),
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
