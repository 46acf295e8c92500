"""What readers yield, and what happens to the rows that are bad or doubtful."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pegasus_jax.errors import UserError

log = logging.getLogger(__name__)

MAX_RECORD_BYTES = 8 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
_MISSING = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null", "\\N"}
_DOUBTS = {
    "missing_marks": "have a text such as NA, NULL or \\N, which marks a missing value. Remove "
    "those rows, or empty the cells and pass --skip-bad-rows.",
    "sentence_tags": "have <S> tags around their sentences, which are read as text. Remove the "
    "tags, and give each sentence a line.",
    "printed_lists": "have a list that was saved as text, such as ['a', 'b'], so its brackets "
    "and quote marks are read too. Save the data as JSON Lines or Parquet, which keep lists.",
    "joined_lists": "have a list as their summary, whose items are read as its lines. If they are "
    "alternatives, take one, by adding .0 to the field's name in --target-field or "
    "--reference-field. To score against all, name the field `references`.",
}


@dataclass(frozen=True, slots=True)
class Row:
    values: tuple[str, ...]
    line: int  # From 1. The record's number, in formats that do not go by lines.
    is_joined: bool = field(default=False, compare=False)  # The last value was a list of several.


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


def good_rows(records: Iterable[Row | BadRow], skip: bool | None) -> Iterator[Row]:
    """`skip` is None for a command that cannot skip rows."""
    for record in records:
        if isinstance(record, Row):
            yield record
        elif skip is None:
            raise UserError(f"{record.message} Mend or remove that row.")
        elif not skip:
            raise bad_row_error(record)


def bad_row_error(row: BadRow) -> UserError:
    return UserError(f"{row.message} Mend it, or pass --skip-bad-rows to skip and count such rows.")


def doubts_of(row: Row) -> list[str]:
    """Signs that a row is not what was meant. Such rows are counted, never changed."""
    texts = [text.strip() for text in row.values]
    found = (
        any(text in _MISSING for text in texts),
        any(text.startswith(("<S>", "<s>", "<t>")) for text in texts),
        any(text[:2] in ("['", '["', "[{") and text[-2:] in ("']", '"]', "}]") for text in texts),
        row.is_joined and len(texts) > 1,
    )
    return [name for name, is_found in zip(_DOUBTS, found, strict=True) if is_found]


def warn_of_doubts(source: str, counts: Mapping[str, int]) -> None:
    for name, text in _DOUBTS.items():
        if counts.get(name):
            log.warning(
                "%s: %d of %d records read %s", source, counts[name], counts["records"], text
            )
