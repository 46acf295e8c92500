"""CSV and TSV. Cells are split as Latin-1, where a character is a byte, and decoded afterwards."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pegasus_jax.data.files.encoding import decode_names
from pegasus_jax.data.files.fields import Fields
from pegasus_jax.data.files.formats import Detected, Format
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.data.files.source import Line, Source
from pegasus_jax.errors import UserError

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_EXCEL_HINT = re.compile(rb'"?sep=([,\t;|])', re.IGNORECASE)
_QUOTED_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*"')
_HEADER_LINES = 30
_HEADER_BYTES = 64 << 10
_QUOTING_SAMPLE_LINES = 1000


@dataclass(frozen=True)
class Table(Format):
    key = "table"

    columns: tuple[int, ...]
    width: int
    named_width: int  # Without the nameless columns at the end.
    delimiter: str
    padded: bool  # A space follows each delimiter.
    quoted: bool = True

    def describe(self) -> str:
        if self.delimiter == "\t":
            return "TSV" if self.quoted else "TSV without quoting"
        return "CSV" if self.delimiter == "," else f"CSV with {_DELIMITERS[self.delimiter]}"

    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        fresh = source.lines(offset, line)
        returned: deque[Line] = deque()

        def next_line() -> Line | None:
            return returned.popleft() if returned else next(fresh, None)

        while first := next_line():
            lines = iter(next_line, None)
            taken: list[Line] = []
            content: list[str] | Unreadable
            try:
                content = self._cells(_take(itertools.chain([first], lines), taken))
                if not any(cell.strip(" \t") for cell in content):
                    continue
            except csv.Error:
                content = Unreadable(
                    'a quote mark opens a cell and is not closed at its end (write "" for a '
                    "quote mark inside a quoted cell)"
                )
                returned.extendleft(reversed(taken[1:]))  # They are likely rows of their own.
            except Unreadable as too_large:
                content = too_large
                if self.quoted and not _skip_to_closing_quote(taken, lines):
                    raise UserError(
                        f"{source.name}, line {first.number}: a quote mark is never closed, or "
                        f"{TOO_LARGE}. Mend or remove that row."
                    ) from None
            yield RawRecord(first.offset, first.number, content)

    def parse(self, content: list[str], encoding: str) -> list[bytes]:
        count = len(content)
        is_surplus = count != self.width and any(map(str.strip, content[self.named_width :]))
        if count < self.named_width or is_surplus:
            absent = [n for n, at in zip(self.names, self.columns, strict=True) if at >= count]
            hint = f"; field {absent[0]!r} is missing" if absent else ""
            if is_surplus:
                hint = f"; put quote marks around text that holds {_DELIMITERS[self.delimiter]}"
            cells = "1 cell" if count == 1 else f"{count} cells"
            raise Unreadable(f"the row has {cells} and the header has {self.width}{hint}")
        return [content[column].encode("latin-1") for column in self.columns]

    def _cells(self, lines: Iterable[str]) -> list[str]:
        rows = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        return next(rows)


def detect_table(source: Source, fields: Fields, start: int, usual: str = ",") -> Detected:
    """Finds the header, below any title. `usual` is the delimiter that the file's name implies."""
    delimiters = [usual, *_DELIMITERS]
    likely_header: list[str] = []
    follows_blank = False
    for line in source.first_lines(start, _HEADER_LINES):
        if hint := _EXCEL_HINT.match(line.text):
            delimiters = [hint[1].decode()]
            continue
        splits = {delimiter: _header_cells(line, delimiter) for delimiter in delimiters}
        delimiter = max(splits, key=lambda it: (bool(fields.find(splits[it])), len(splits[it])))
        cells = splits[delimiter]
        named = [cell for cell in cells if cell.strip()]
        names = fields.find(cells)
        # Under a header that lacks the field, a row might hold a cell that reads "text".
        could_be_data = len(likely_header) >= max(2, len(named)) and not follows_blank
        if names and (len(names) > 1 or not could_be_data):
            return _table_under(line, cells, names, delimiter, source)
        if len(likely_header) < 2:  # A row of one cell may be a title.
            likely_header = max(likely_header, named, key=len)
        follows_blank = not named
    raise fields.not_found(source.name, likely_header)


def detect_unnamed_table(source: Source, fields: Fields, start: int) -> Detected | None:
    """A table in a file that is not named as one, such as Excel's "Unicode text"."""
    try:
        found = detect_table(source, fields, start)
    except UserError:
        return None
    if fields.kind != "text" or fields.input_field:
        return found  # Plain text could not serve anyway.
    # Prose may begin "Text, images and sound", so the rows have to bear the header out.
    table = found.format
    assert isinstance(table, Table)
    records = itertools.islice(table.split(source, found.offset, found.line), _HEADER_LINES)
    fits = [isinstance(row, list) and len(row) == table.width for _, _, row in records]
    is_table = table.width > 1 and not table.padded and 2 * sum(fits) > len(fits)
    return found if is_table else None


def _table_under(
    header: Line, cells: list[str], names: tuple[str, ...], delimiter: str, source: Source
) -> Detected:
    for name in names:
        if cells.count(name) > 1:
            raise UserError(f"{source.name} has two columns named {name!r}. Rename one of them.")
    table = Table(
        names=names,
        columns=tuple(cells.index(name) for name in names),
        width=len(cells),
        named_width=max(at for at, cell in enumerate(cells, 1) if cell.strip()),
        delimiter=delimiter,
        padded=f"{delimiter} ".encode() in header.text,
    )
    start = header.offset + header.size
    if delimiter == "\t" and b'"' not in header.text:
        table = replace(table, quoted=_is_quoted(source.lines(start), table.width))
    return Detected(table, start, header.number + 1)


def _header_cells(line: Line, delimiter: str) -> list[str]:
    text = decode_names(line.text[:_HEADER_BYTES])
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_quoted(lines: Iterable[Line], width: int) -> bool:
    """Whether a TSV file's quote marks come from a CSV writer or belong to the text."""
    votes = 0
    with_quotes = (line.text for line in lines if b'"' in line.text)
    for text in itertools.islice(with_quotes, _QUOTING_SAMPLE_LINES):
        cells = text.rstrip(b"\r\n").split(b"\t")
        if len(cells) != width:
            votes += 2  # Outweighs the line that closes the cell, which looks like a stray.
        elif not all(_QUOTED_CELL.fullmatch(cell) for cell in cells if b'"' in cell):
            votes -= 1
        elif b'""' in text:
            votes += 2
    return votes >= 0


def _take(lines: Iterable[Line], taken: list[Line]) -> Iterator[str]:
    """Feeds the CSV reader one record, noting the lines that it asks for."""
    for line in lines:
        taken.append(line)
        if line.offset + line.size - taken[0].offset > MAX_RECORD_BYTES:
            raise Unreadable(TOO_LARGE)
        yield line.text.decode("latin-1")


def _skip_to_closing_quote(taken: list[Line], lines: Iterator[Line]) -> bool:
    quotes = sum(line.text.count(b'"') for line in taken)
    while quotes % 2 and (line := next(lines, None)):
        quotes += line.text.count(b'"')
    return quotes % 2 == 0
