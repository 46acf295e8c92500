"""The files, sizes and record counts that a run was started on. Its position refers to these."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pegasus_jax import paths
from pegasus_jax.data.files import Fields, FileIndex, index_file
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
    entries: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON, by "task/split".
    mapper: Mapper = map_in_threads
    _checked: dict[str, list[FileIndex]] = dataclasses.field(default_factory=dict)

    def files(
        self, key: str, patterns: Sequence[str], fields_for: Callable[[list[paths.Path]], Fields]
    ) -> list[FileIndex]:
        """Indexes the files the first time. Later they must be unchanged, and new ones wait."""
        if key not in self._checked:
            if key in self.entries:
                self._checked[key] = self._verify(key, patterns)
            else:
                found = paths.expand(patterns)
                fields = fields_for(found)
                self.entries[key] = self.mapper(lambda file: _index(file, fields), found)
                self._checked[key] = [FileIndex.from_json(each) for each in self.entries[key]]
            _warn_of_slow_files(self._checked[key])
        return self._checked[key]

    def pin(self, key: str, facts: Any) -> None:
        """Records what is known of data that we do not index, and refuses a later change."""
        require(
            self.entries.setdefault(key, facts) == facts,
            f"The data of {key} has changed since this run began. {_START_AFRESH}",
        )

    def _verify(self, key: str, patterns: Sequence[str]) -> list[FileIndex]:
        indexes = [FileIndex.from_json(each) for each in self.entries[key]]
        intact = self.mapper(
            lambda each: paths.Path(each.path).exists() and each.is_current(), indexes
        )
        changed = [index.path for index, ok in zip(indexes, intact, strict=True) if not ok]
        require(
            not changed,
            f"{_some(changed)} changed or went missing since this run began. {_START_AFRESH}",
        )
        known = {index.path for index in indexes}
        if new := [str(file) for file in paths.expand(patterns) if str(file) not in known]:
            log.warning("%s came after this run began, and will not be read.", _some(new))
        return indexes


def _index(file: paths.Path, fields: Fields) -> dict[str, Any]:
    return _index_once(file, fields, paths.revision(file))


@functools.lru_cache(maxsize=4096)
def _index_once(file: paths.Path, fields: Fields, revision: tuple[int, int]) -> dict[str, Any]:
    return index_file(file, fields).to_json()


def _warn_of_slow_files(indexes: list[FileIndex]) -> None:
    slow = [i.path for i in indexes if not i.seekable and i.size > LARGE_UNSEEKABLE_BYTES]
    if slow:
        log.warning(
            "%s can be read only from the start, which slows every start and epoch. "
            "Save large corpora as uncompressed JSON Lines, or in smaller files.",
            _some(slow),
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
