"""What every file format provides."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from pegasus_jax.data.files.fields import Fields
from pegasus_jax.data.files.records import RawRecord, Unreadable
from pegasus_jax.data.files.source import Source
from pegasus_jax.errors import UserError

BLOCK_RECORDS = 256
BLOCK_BYTES = 1 << 20
_SAMPLE_RECORDS = 100


class Block(NamedTuple):
    offset: int
    line: int
    records: int


@dataclass(frozen=True)
class Format(ABC):
    """How to read one file. `key` and the attributes are stored in work directories for good."""

    key: ClassVar[str]
    counts_in: ClassVar[str] = "line"

    names: tuple[str, ...]  # The chosen fields, as the file spells them.

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        """Finds records, as cheaply as possible, and the same ones from any record's start."""

    @abstractmethod
    def parse(self, content: Any, encoding: str) -> Sequence[Any]:
        """A value for each of `names`. Raises Unreadable."""

    def blocks(self, source: Source, offset: int, line: int) -> Iterator[Block]:
        count = 0
        for record in self.split(source, offset, line):
            if count == BLOCK_RECORDS or (count and record.offset - offset >= BLOCK_BYTES):
                yield Block(offset, line, count)
                count = 0
            if not count:
                offset, line = record.offset, record.line
            count += 1
        if count:
            yield Block(offset, line, count)


class Detected(NamedTuple):
    """A file's format, and where its records begin."""

    format: Format
    offset: int = 0
    line: int = 1


def choose_fields(
    found: Detected, source: Source, fields: Fields, keys_of: Callable[[Any], Iterable[str]]
) -> Detected:
    """Names the fields of a format without a header, after the first record that has them."""
    seen: list[str] | None = None
    problem = None
    records = found.format.split(source, found.offset, found.line)
    for record in itertools.islice(records, _SAMPLE_RECORDS):
        try:
            keys = list(keys_of(record.readable_content()))
        except Unreadable as cause:
            problem = problem or f"{source.name}, {found.format.counts_in} {record.line}: {cause}"
            continue
        if names := fields.find(keys):
            return found._replace(format=replace(found.format, names=names))
        seen = list(dict.fromkeys([*(seen or ()), *keys]))
    if seen is not None:
        raise fields.not_found(source.name, seen)
    if problem:
        raise UserError(f"{problem}. Mend that, or save the file again.")
    return found
