"""CSV, TSV and spreadsheets."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pegasus_jax.data.readers.fields import SINGLE, Fields, fold
from pegasus_jax.data.readers.formats import Detected, Format
from pegasus_jax.data.readers.open_file import EXPORT, Line, OpenFile, checked
from pegasus_jax.data.readers.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.errors import UserError, require

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_EXCEL_HINT = re.compile(r'^"?sep=([,\t;|])', re.IGNORECASE)
_QUOTED_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*"')
_HEADER_LINES = 30
_HEADER_BYTES = 64 << 10
_LONGEST_NAME = 200
_QUOTING_SAMPLE_LINES = 1000


@dataclass(frozen=True)
class Table(Format):
    key, counts_in = "table", "line"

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

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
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
                content = self._cells(
                    map(source.text, _take(itertools.chain([first], lines), taken))
                )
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

    def parse(self, content: list[str], encoding: str | None) -> list[str]:
        count = len(content)
        is_surplus = count != self.width and any(map(str.strip, content[self.named_width :]))
        if count < self.named_width or is_surplus:
            absent = [n for n, at in zip(self.names, self.columns, strict=True) if at >= count]
            hint = f"; field {absent[0]!r} is missing" if absent else ""
            if is_surplus:
                hint = f"; put quote marks around text that holds {_DELIMITERS[self.delimiter]}"
            cells = "1 cell" if count == 1 else f"{count} cells"
            raise Unreadable(f"the row has {cells} and the header has {self.width}{hint}")
        wanted = zip(self.names, self.columns, strict=True)
        return [checked(content[at], encoding, f"field {name!r}") for name, at in wanted]

    def _cells(self, lines: Iterable[str]) -> list[str]:
        rows = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        return next(rows)


@dataclass(frozen=True)
class Sheet(Format):
    key, counts_in, seeks = "sheet", "row", False

    columns: tuple[int, ...]
    sheet: str

    def describe(self) -> str:
        return f"spreadsheet, sheet {self.sheet!r}"

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        rows = itertools.islice(enumerate(_sheets(source)[self.sheet], 1), line - 1, None)
        return (
            RawRecord(0, number, row) for number, row in rows if any(map(str.strip, map(str, row)))
        )

    def parse(self, content: list[Any], encoding: str | None) -> list[Any]:
        return [content[column] for column in self.columns]


def _sheets(source: OpenFile) -> dict[str, list[list[Any]]]:
    """A whole number is its digits, as in CSV. Other numbers and dates stay what they are."""
    import python_calamine

    try:
        book = python_calamine.CalamineWorkbook.from_filelike(source.binary())
        sheets: dict[str, Any] = {
            name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise UserError(f"Cannot read {source.name} as a spreadsheet ({error}). {EXPORT}") from None
    for row in itertools.chain(*sheets.values()):
        row[:] = [f"{x:.0f}" if type(x) in (int, float) and x % 1 == 0 else x for x in row]
    return sheets


def detect_sheet(source: OpenFile, fields: Fields) -> Detected:
    found, refusals = {}, []
    for name, rows in _sheets(source).items():
        headers = [[str(cell).strip() for cell in row] for row in rows[:_HEADER_LINES]]
        try:
            at, cells, names, columns = _find_header(headers, fields, source.name)
            found[name] = Detected(Sheet(names, columns, name), 0, at + 2, cells)
        except UserError as refusal:
            refusals.append(refusal)
    require(
        len(found) < 2,
        f"{source.name} has such data in each of the sheets {list(found)}. Save each as a file.",
    )
    if not found:
        raise refusals[0]
    return found.popitem()[1]


def detect_table(source: OpenFile, fields: Fields, start: int, usual: str = ",") -> Detected:
    """`usual` is the delimiter that the file's name implies, for a header of one cell."""
    lines = list(source.first_lines(start, _HEADER_LINES))
    texts = [source.text(line.text[:_HEADER_BYTES]) for line in lines]
    # The header is known by its fields. csv.Sniffer would split "text;Price, EUR" at the comma.
    allowed = _EXCEL_HINT.findall("".join(texts[:1])) or [usual, *_DELIMITERS]

    def delimiter_of(text: str) -> str:
        splits = {its: _header_cells(text, its) for its in allowed}
        return max(splits, key=lambda its: (bool(fields.find(splits[its])), len(splits[its])))

    rows = (_header_cells(text, delimiter_of(text)) for text in texts)
    at, cells, names, columns = _find_header(rows, fields, source.name)
    header, delimiter = lines[at], delimiter_of(texts[at])
    named_width = max(number for number, cell in enumerate(cells, 1) if cell)
    table = Table(names, columns, len(cells), named_width, delimiter, f"{delimiter} " in texts[at])
    start = header.offset + header.size
    if delimiter == "\t" and b'"' not in header.text:
        table = replace(table, quoted=_is_quoted(source.lines(start), table.width))
    return Detected(table, start, header.number + 1, cells)


def detect_unnamed_table(source: OpenFile, fields: Fields, start: int) -> Detected | None:
    """A table in a file that is not named as one, such as Excel's "Unicode text"."""
    try:
        found = detect_table(source, fields, start)
    except UserError:
        return None
    if fields.kind not in SINGLE or fields.input_field:
        return found  # Plain text could not serve anyway.
    # Prose may begin "Text,Action" too, but a space follows its commas.
    width = len(found.header)
    fits = [
        isinstance(row, list) and len(row) == width and not any(c[:1] == " " for c in row[1:])
        for _, _, row in itertools.islice(found.records(source), _HEADER_LINES)
    ]
    is_padded = isinstance(found.format, Table) and found.format.padded
    return found if width > 1 and not is_padded and 2 * sum(fits) > len(fits) else None


def repeats_header(found: Detected, record: RawRecord, source: OpenFile) -> bool:
    """As files joined with `cat` do. Below other columns every row would be misread."""
    cells, names = record.content, found.format.names
    if not isinstance(cells, list) or any(len(str(cell)) > _LONGEST_NAME for cell in cells):
        return False
    cells, header = (
        [fold(str(cell).strip('\ufeff"')) for cell in row] for row in (cells, found.header)
    )
    wanted = set(map(fold, names))
    if not (wanted <= set(cells) and (len(wanted) > 1 or set(cells) - {""} == set(header) - {""})):
        return False
    require(
        all(cells.index(name) == header.index(name) for name in wanted),
        f"{source.name}, {found.format.counts_in} {record.line}: a second header has the columns "
        "in other places. Give the files that were joined here one by one.",
    )
    return True


def _find_header(
    rows: Iterable[list[str]], fields: Fields, file_name: str
) -> tuple[int, list[str], tuple[str, ...], tuple[int, ...]]:
    """Its row, below any title, its cells, and the fields with their columns."""
    likely: list[str] = []
    above: list[str] = []
    for at, (cells, below) in enumerate(itertools.pairwise(itertools.chain(rows, [[]]))):
        named = list(filter(None, cells))
        if len(named) == 1 < len(list(filter(None, below))) and fields.find(below):
            continue  # A title such as "Transcript".
        # Under a header that lacks the field, a row might hold a cell that reads "text".
        could_be_data = len(likely) >= max(2, len(named)) and bool(above)
        if (names := fields.find(cells)) and (len(names) > 1 or not could_be_data):
            for name in (name for name in names if cells.count(name) > 1):
                raise UserError(f"{file_name} has two columns named {name!r}. Rename one of them.")
            return at, cells, names, tuple(map(cells.index, names))
        if len(likely) < 2:  # A row of one cell may be a title.
            likely = max(likely, named, key=len)
        above = named
    raise fields.not_found(file_name, likely)


def _header_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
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


def _take(lines: Iterable[Line], taken: list[Line]) -> Iterator[bytes]:
    """Feeds the CSV reader one record, noting the lines that it asks for."""
    for line in lines:
        taken.append(line)
        if line.offset + line.size - taken[0].offset > MAX_RECORD_BYTES:
            raise Unreadable(TOO_LARGE)
        yield line.text


def _skip_to_closing_quote(taken: list[Line], lines: Iterator[Line]) -> bool:
    quotes = sum(line.text.count(b'"') for line in taken)
    while quotes % 2 and (line := next(lines, None)):
        quotes += line.text.count(b'"')
    return quotes % 2 == 0
