"""The files, sizes and record counts that a run was started on. Its position refers to these."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from pegasus_jax.data.readers import Fields, FileIndex, copies, index_file
from pegasus_jax.data.readers.folders import Listing, common_folder, fixed_start
from pegasus_jax.data.readers.hub import HubData, is_on_hub
from pegasus_jax.data.readers.open_file import warn_of_guesses
from pegasus_jax.data.readers.plain_text import Aligned, partner_of
from pegasus_jax.data.readers.split import Split
from pegasus_jax.errors import UserError, require, some_of
from pegasus_jax.runtime import paths

log = logging.getLogger(__name__)

LARGE_UNSEEKABLE_BYTES = 256 << 20
# Among more files than this, a host's readers seldom meet in one, and copies would save little.
MOST_FILES_COPIED = 32
_START_AFRESH = "Put the data back as it was, or start a new --workdir with --init-from this one."

# Applies a function with a JSON result to each item. A job divides the items among its hosts.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


class Files(NamedTuple):
    """The files of one split, and the patterns that found them."""

    patterns: tuple[str, ...]
    names: Sequence[str]


@dataclasses.dataclass
class Manifest:
    """Paths are stored from the data's own folder, so that the data can move."""

    entries: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # JSON, by "task/split" or hf:.
    mapper: Mapper = map_in_threads
    # Entries of a start that never reached a checkpoint. They bind nothing, but save indexing.
    earlier: dict[str, Any] = dataclasses.field(default_factory=dict)
    # By "task/split/path": a file's checksum, and its revision when that was taken.
    contents: dict[str, Any] = dataclasses.field(default_factory=dict)
    cache: paths.Path | None = None  # For what is slow to make again. None: temporary files.
    _listed: dict[tuple[str, ...], Listing | Exception] = dataclasses.field(default_factory=dict)
    _opened: dict[tuple[str, ...], Split] = dataclasses.field(default_factory=dict)
    _paths: dict[str, str] = dataclasses.field(default_factory=dict)  # Keyed as `contents` is.
    _copied: dict[paths.Path, list[str]] = dataclasses.field(default_factory=dict)  # With sources.

    def __post_init__(self) -> None:
        self.pinned = frozenset(self.entries)  # By an earlier start of the run.

    def listing(self, patterns: tuple[str, ...], *, by_name: bool) -> Listing:
        if patterns not in self._listed:
            try:
                self._listed[patterns] = listing = self._list(patterns, by_name)
                listing.report()
            except (UserError, PermissionError) as error:  # The hosts meet once for each listing.
                self._listed[patterns] = error
        if isinstance(known := self._listed[patterns], Exception):
            raise known
        return known

    def _list(self, patterns: tuple[str, ...], by_name: bool) -> Listing:
        if not any(map(is_on_hub, patterns)):
            (found,) = self.mapper(lambda _: vars(Listing.of(patterns, by_name=by_name)), [None])
            return Listing(**found)
        # Each host has a cache of its own.
        return Listing.of([self._pinned(each) for each in patterns])

    def _pinned(self, pattern: str) -> str:
        """A data set of the hub, at the revision that the run began with."""
        if not is_on_hub(pattern) or (data := HubData.of(pattern)).is_a_folder:
            return pattern
        if pattern not in self.entries:
            (self.entries[pattern],) = self.mapper(lambda _: str(data.pinned()), [None])
        log.info("Reading %s.", self.entries[pattern])
        return self.entries[pattern]

    def files(self, key: str, found: Files, fields: Fields) -> Split:
        """Indexes the files the first time. Later they must be unchanged, and new ones wait."""
        if (key, *found.patterns) in self._opened:
            return self._opened[key, *found.patterns]
        is_in_a_cache = any(map(is_on_hub, found.patterns))
        starts = found.names if is_in_a_cache else list(map(fixed_start, found.patterns))
        folder = common_folder(starts)
        if key in self.entries:
            indexes = self._verify(_indexes(self.entries[key], folder), found.names)
        else:
            self.entries[key] = self._index(key, found.names, folder, fields)
            indexes = _indexes(self.entries[key], folder)
        if not (cache := self._cache_for(indexes)):
            _warn_of_slow_files(indexes)
        warn_of_guesses({index.path: index.encoding for index in indexes})
        aligned = [index.path for index in indexes if isinstance(index.format, Aligned)]
        _require_unchanged([f"The partner of {name}" for name in aligned if not partner_of(name)])
        names = [name for index in indexes for name in index.sources]
        partners = (name for index in indexes for name in index.sources[1:])
        _require_unchanged([name for name in partners if not paths.is_readable(name)])
        self._copied |= {copy: i.sources for i in indexes if (copy := i.copy_in(cache))}
        self._paths |= {f"{key}/{name.removeprefix(folder)}": name for name in names}
        return self._opened.setdefault((key, *found.patterns), Split.of_files(indexes, cache))

    def check_contents(self, *, may_differ: bool) -> None:
        """Takes the open files' checksums, which show an edit that an index does not.

        Only a file that was written or moved since the last time is read again. The cache is then
        tidied for these files.
        """

        def content(key: str) -> list[Any]:
            file = paths.Path(self._paths[key])
            if self._is_untouched(key, file):
                return self.contents[key]
            revision = paths.local_revision(file)  # First, so that a write meanwhile shows later.
            return [paths.checksum(file), revision]

        now = dict(zip(self._paths, self.mapper(content, list(self._paths)), strict=True))
        then = {} if may_differ else self.contents
        _require_unchanged([self._paths[k] for k in now if k in then and then[k][0] != now[k][0]])
        self.contents = now
        if cache := self.cache:
            self.mapper(lambda _: copies.tidy(cache, self._copied), [None])

    def narrowest_mode(self, folder: paths.PathLike) -> int:
        """For a file in `folder` that holds text of the files that are open."""
        return paths.narrowest_mode(self._paths.values(), folder)

    def remove_copies(self) -> None:
        """Those in the cache, of this data or any other. One host calls it, once none reads."""
        if self.cache:
            copies.remove_all(self.cache)

    def checksums(self) -> dict[str, str]:
        return {key: content[0] for key, content in self.contents.items()}

    def pin(self, key: str, facts: Any) -> None:
        """Records what is known of data that we do not index, and refuses a later change."""
        require(
            self.entries.setdefault(key, facts) == facts,
            f"The data of {key} has changed since this run began. {_START_AFRESH}",
        )

    def _cache_for(self, files: Sequence[Any]) -> paths.Path | None:
        return None if len(files) > MOST_FILES_COPIED else self.cache or copies.TEMPORARY

    def _is_untouched(self, key: str, file: paths.Path) -> bool:
        """Without reading it: by its revision on a disk, and its checksum in a bucket."""
        checksum, revision = self.contents.get(key, (None, None))
        if paths.is_remote(file):
            return checksum is not None and checksum == paths.checksum(file)
        return revision == paths.local_revision(file)

    def _index(self, key: str, found: Sequence[str], folder: str, fields: Fields) -> dict[str, Any]:
        wanted = vars(fields) | {"preferred": list(fields.preferred)}  # As JSON gives it back.
        earlier, known, cache = self.earlier.get(key, {}), {}, self._cache_for(found)
        if "files" in earlier and earlier["fields"] == wanted:
            known = {index.path: index for index in _indexes(earlier, folder)}

        def index(name: str) -> dict[str, Any]:
            file, own_name = paths.Path(name), name.removeprefix(folder)
            if partner_of(name):  # Which may have changed alone.
                made = index_file(file, fields, cache)
            elif name in known and self._is_untouched(f"{key}/{own_name}", file):
                made = known[name]
            else:
                made = _index_once(file, fields, cache, paths.revision(file))
            return made.to_json() | {"path": own_name}

        return {"fields": wanted, "files": self.mapper(index, found)}

    def _verify(self, indexes: list[FileIndex], found: Sequence[str]) -> list[FileIndex]:
        intact = self.mapper(FileIndex.is_current, indexes)
        _require_unchanged([i.path for i, ok in zip(indexes, intact, strict=True) if not ok])
        if new := sorted(set(found) - {index.path for index in indexes}):
            log.warning("%s came after this run began, and will not be read.", some_of(new))
        return indexes


def _require_unchanged(changed: list[str]) -> None:
    require(
        not changed,
        f"{some_of(changed)} changed or went missing since this run began. {_START_AFRESH}",
    )


def _indexes(entry: dict[str, Any], folder: str) -> list[FileIndex]:
    return [FileIndex.from_json(each | {"path": folder + each["path"]}) for each in entry["files"]]


@functools.lru_cache(maxsize=4096)  # The stages of a sweep are planned over the same files.
def _index_once(file: paths.Path, fields: Fields, cache: Any, revision: Any) -> FileIndex:
    return index_file(file, fields, cache)


def _warn_of_slow_files(indexes: list[FileIndex]) -> None:
    slow = [i.path for i in indexes if not i.seekable and i.size > LARGE_UNSEEKABLE_BYTES]
    if slow:
        log.warning(
            "%s can be read only from the start, which slows every start and epoch. "
            "`pegasus-jax prepare` turns a corpus into shards that can be read from any point; "
            "or save it as uncompressed JSON Lines.",
            some_of(slow),
        )
