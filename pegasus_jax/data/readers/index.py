"""A file's format, encoding and blocks, which one pass finds out, and the rows of any block."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pegasus_jax.data.readers import copies, plain_text, tables, tf_examples
from pegasus_jax.data.readers.detection import FORMATS, detect
from pegasus_jax.data.readers.fields import SINGLE, Fields, Kind, to_texts
from pegasus_jax.data.readers.formats import Detected, Format
from pegasus_jax.data.readers.open_file import UTF_8, OpenFile, is_recoded, open_source
from pegasus_jax.data.readers.records import BadRow, RawRecord, Row, Unreadable
from pegasus_jax.errors import Preempted, UserError, require
from pegasus_jax.runtime import stop
from pegasus_jax.runtime.hashing import stable_hash
from pegasus_jax.runtime.paths import Path, is_remote
from pegasus_jax.store import formats

SMALLEST_COPIED = 256 << 10
_CHANGED = "has changed since it was first read. Restore it, or start a new run."


@dataclass(frozen=True)
class FileIndex:
    path: str
    size: int
    fingerprint: str
    gzipped: bool  # Or compressed in any other way.
    encoding: str
    kind: Kind
    format: Format
    # For each block: where its first record is, and how many it has.
    offsets: tuple[int, ...] = ()
    lines: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    headers: frozenset[int] = frozenset()  # The lines that repeat a table's, and are no records.

    @property
    def seekable(self) -> bool:
        needs_a_download = isinstance(self.format, tf_examples.ArrayRecord) and is_remote(self.path)
        is_plain = not self.gzipped and not is_recoded(self.encoding)
        return self.format.seeks and is_plain and not needs_a_download

    @property
    def sources(self) -> list[str]:
        """The files that its text comes from."""
        partner = self.format.partner(self.path)
        return [self.path, partner] if partner else [self.path]

    @property
    def description(self) -> str:
        if not self.counts:
            return "no records"
        traits = [self.format.describe()]
        traits += [self.encoding] * (self.encoding != UTF_8) + ["compressed"] * self.gzipped
        if isinstance(self.format, plain_text.PlainText):
            return ", ".join(traits)
        noun = "field" if self.kind in SINGLE else "fields"
        return f"{', '.join(traits)}; {noun} {' and '.join(self.format.names)}"

    def copy_in(self, cache: Path | None) -> Path | None:
        """Where its rows are kept, if that saves reading it again and again."""
        if not cache or self.seekable or self.size < SMALLEST_COPIED or len(self.counts) > 1:
            return None
        recoded = is_recoded(self.encoding) and self.encoding
        key = self.path, self.size, self.fingerprint, self.kind, recoded
        return cache / f"rows-{stable_hash(*map(ascii, (*key, self.format))):016x}.parquet"

    def is_current(self) -> bool:
        """Whether the file still has the size, start and end that it was indexed with."""
        try:
            with open_source(Path(self.path), self.path) as source:
                return source.size == self.size and source.fingerprint() == self.fingerprint
        except UserError:
            return False

    def to_json(self) -> dict[str, Any]:
        options = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self.format).items()
        }
        headers = {"headers": sorted(self.headers)} if self.headers else {}
        return {key: value for key, value in vars(self).items() if key != "headers"} | {
            **headers,
            "version": formats.VERSIONS["file index"],
            "format": {"key": self.format.key, **options},
            "offsets": _differences(self.offsets),
            "lines": _differences(self.lines),
            "counts": list(self.counts),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FileIndex":
        values = dict(stored)
        formats.version_of("file index", {"format": values.pop("version")}, stored["path"])
        options: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["format"].items()
        }
        format_class = {known.key: known for known in FORMATS}[options.pop("key")]
        values.update(
            format=format_class(**options),
            offsets=tuple(itertools.accumulate(stored["offsets"])),
            lines=tuple(itertools.accumulate(stored["lines"])),
            counts=tuple(stored["counts"]),
            headers=frozenset(stored.get("headers", ())),
        )
        return cls(**values)


def index_file(path: Path, fields: Fields, cache: Path | None = None) -> FileIndex:
    require(
        not is_pipe(path),
        f"{path} is a pipe or a device, and this data is read more than once. Save it to a file.",
    )
    with open_source(path, str(path)) as source:
        return index_source(source, fields, cache)


def index_source(source: OpenFile, fields: Fields, cache: Path | None = None) -> FileIndex:
    found, headers = detect(source, fields), set[int]()
    index = FileIndex(
        *(source.name, source.size, source.fingerprint(), source.compressed),
        *(source.encoding or UTF_8, fields.kind, found.format),
    )
    records, blocks = data_records(found, source, headers), []
    if index.seekable:
        blocks = list(found.format.blocks(source, records))
    elif first := next(records, None):
        records, copy = itertools.chain([first], records), index.copy_in(cache)
        rows = (to_row(record, source, found.format, fields.kind) for record in records)
        count = copies.write(copy, rows, index.sources) if copy else sum(1 for _ in records)
        blocks = [(first.offset, first.line, count)]
    offsets, lines, counts = tuple(zip(*blocks, strict=True)) or ((), (), ())
    index = replace(index, encoding=source.encoding or UTF_8, headers=frozenset(headers))
    return replace(index, offsets=offsets, lines=lines, counts=counts)


def read_block(
    index: FileIndex, block: int, skip: int = 0, cache: Path | None = None
) -> Generator[Row | BadRow, None, None]:
    """The records of a block after the first `skip`, bad ones included."""
    if copy := index.copy_in(cache):
        if not copies.exists(copy):
            copies.write(copy, heeding_a_stop(read_block(index, 0)), index.sources)
        yield from copies.read(copy, skip)
        return
    with open_source(Path(index.path), index.path) as source:
        # In a bucket, the fingerprint would triple the requests that a block costs.
        is_same = is_remote(index.path) or source.fingerprint() == index.fingerprint
        require(is_same and source.size == index.size, f"{index.path} {_CHANGED}")
        source.compressed, source.encoding = index.gzipped, index.encoding
        yield from block_rows(source, index, block, skip, index.counts[block])


def block_rows(
    source: OpenFile, index: FileIndex, block: int, start: int, stop: int
) -> Iterator[Row | BadRow]:
    """From `start` to `stop`, counted from the block's first. They may run on past its end."""
    found = index.format.split(source, index.offsets[block], index.lines[block])
    records = (record for record in found if record.line not in index.headers)
    position = sum(1 for _ in heeding_a_stop(itertools.islice(records, start)))
    for record in itertools.islice(records, stop - start):
        yield to_row(record, source, index.format, index.kind)
        position += 1
    require(position == stop, f"{index.path} {_CHANGED}")


def data_records(found: Detected, source: OpenFile, headers: set[int]) -> Iterator[RawRecord]:
    """All but those that repeat a table's header, whose lines are added to `headers`."""
    for record in heeding_a_stop(found.records(source)):
        if found.header and tables.repeats_header(found, record, source):
            headers.add(record.line)
        else:
            yield record


def to_row(record: RawRecord, source: OpenFile, layout: Format, kind: Kind) -> Row | BadRow:
    try:
        values = layout.parse(record.readable_content(), source.encoding)
        is_joined = isinstance(values[-1], list) and len(values[-1]) > 1
        return Row(to_texts(values, layout.names, kind, source.encoding), record.line, is_joined)
    except Unreadable as cause:
        return BadRow(f"{source.name}, {layout.counts_in} {record.line}: {cause}.")


def heeding_a_stop(records: Iterable[Any]) -> Iterator[Any]:
    """For a long pass over a file. A short one is let finish."""
    for count, record in enumerate(records, 1):
        if count % 2048 == 0 and stop.requested():
            raise Preempted("Stopped while reading the data.")
        yield record


def is_pipe(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _differences(rising: Sequence[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise([0, *rising])]
