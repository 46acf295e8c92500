"""What readers yield."""

from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_RECORD_BYTES = 8 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"


@dataclass(frozen=True, slots=True)
class Row:
    values: tuple[str, ...]
    line: int  # From 1. The record's number, in formats that do not go by lines.


@dataclass(frozen=True, slots=True)
class BadRow:
    message: str


class Unreadable(Exception):
    """Why one record cannot be used. Whoever catches it adds the file and the line."""


class RawRecord(NamedTuple):
    """A record that is found but not parsed. A reader can start again at its offset and line."""

    offset: int
    line: int
    content: Any  # The format's own, or Unreadable.

    def readable_content(self) -> Any:
        if isinstance(self.content, Unreadable):
            raise self.content
        return self.content
