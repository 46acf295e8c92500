"""What every file format provides."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from pegasus_jax.data.readers.fields import Fields, look_up
from pegasus_jax.data.readers.open_file import OpenFile
from pegasus_jax.data.readers.records import RawRecord, Unreadable
from pegasus_jax.errors import UserError

BLOCK_RECORDS = 256
BLOCK_BYTES = 1 << 20
_SAMPLE_RECORDS = 100


@dataclass(frozen=True)
class Format(ABC):
    """How to read one file. `key` and the attributes are stored in work directories for good."""

    key: ClassVar[str]
    title: ClassVar[str]
    counts_in: ClassVar[str] = "record"
    seeks: ClassVar[bool] = True  # Whether `split` can begin at any record's offset.

    names: tuple[str, ...]  # The chosen fields, as the file spells them.

    def describe(self) -> str:
        return self.title

    def partner(self, name: str) -> str | None:
        """Another file that is read with this one."""
        return None

    @abstractmethod
    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        """Finds records, as cheaply as possible, and the same ones from any record's start."""

    def blocks(self, source: OpenFile, records: Iterator[RawRecord]) -> Iterator[tuple[int, ...]]:
        """The offset and the line at which each begins, and the number of its records."""
        offset = line = count = previous = 0
        for record in records:
            is_full = count >= BLOCK_RECORDS or record.offset - offset >= BLOCK_BYTES
            if count and is_full and record.offset != previous:
                yield offset, line, count
                count = 0
            if not count:
                offset, line = record.offset, record.line
            count, previous = count + 1, record.offset
        if count:
            yield offset, line, count

    def to_object(self, content: Any, encoding: str | None) -> Mapping[str, Any]:
        return content

    def parse(self, content: Any, encoding: str | None) -> Sequence[Any]:
        """A value for each of `names`. Raises Unreadable."""
        record = self.to_object(content, encoding)
        return [look_up(record, name) for name in self.names]


class Detected(NamedTuple):
    """A file's format, and where its records begin."""

    format: Format
    offset: int = 0
    line: int = 1
    header: Sequence[str] = ()  # Of a table.

    def records(self, source: OpenFile) -> Iterator[RawRecord]:
        return self.format.split(source, self.offset, self.line)


def choose_fields(found: Detected, source: OpenFile, fields: Fields) -> Detected:
    """Names the fields of a format without a header, after the first record that has them."""
    seen: list[str] | None = None
    problem = None
    for record in itertools.islice(found.records(source), _SAMPLE_RECORDS):
        try:
            members = found.format.to_object(record.readable_content(), source.encoding)
        except Unreadable as cause:
            problem = problem or f"{source.name}, {found.format.counts_in} {record.line}: {cause}"
            continue
        if names := fields.find(fields.with_nested(members)):
            return found._replace(format=replace(found.format, names=names))
        seen = list(dict.fromkeys([*(seen or ()), *members]))
    if seen is not None:
        raise fields.not_found(source.name, seen)
    if problem:
        raise UserError(f"{problem}. Mend that, or save the file again.")
    return found
