"""The rows of a whole file, of a pipe as they arrive, or with the fields that a job keeps."""

import codecs
import collections
import dataclasses
import io
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from pegasus_jax.data.readers.columns import Parquet
from pegasus_jax.data.readers.detection import detect, is_named_as_records
from pegasus_jax.data.readers.fields import (
    Fields,
    NoSuchField,
    column_of,
    is_null,
    look_up,
    whole_characters,
)
from pegasus_jax.data.readers.formats import Detected, Format
from pegasus_jax.data.readers.index import block_rows, data_records, index_source, is_pipe, to_row
from pegasus_jax.data.readers.json_files import Conversation, JsonLines
from pegasus_jax.data.readers.open_file import BLANKS, OpenFile, open_source, warn_of_guesses
from pegasus_jax.data.readers.plain_text import Aligned, PlainText
from pegasus_jax.data.readers.records import (
    MAX_RECORD_BYTES,
    BadRow,
    RawRecord,
    Row,
    Unreadable,
    doubts_of,
    warn_of_doubts,
)
from pegasus_jax.data.readers.tables import Sheet, Table, detect_table
from pegasus_jax.data.readers.tf_examples import ArrayRecord, TfRecord
from pegasus_jax.data.readers.turns import speaker_field
from pegasus_jax.errors import UserError
from pegasus_jax.runtime.paths import Path, temporary_file

log = logging.getLogger(__name__)

Listener = Callable[[str, Format], None]  # Is told a file's name and its format.
KeptRow = tuple[Row | BadRow, list[Any]]  # With the values of the fields that are kept.

_BINARY_OR_WIDE = re.compile(rb"[\x00-\x08\x0e-\x1f]|^\xff\xfe|^\xfe\xff")
_OF_PLAIN_TEXT = ("file", "line", "text")
_DEEPEST = 200  # Python's own writers give up not far beyond.


def field_reporter() -> Listener:
    """Says which field the documents come from, once for each field."""
    said: set[str] = set()

    def report(name: str, found: Format) -> None:
        has_fields = found.names and not isinstance(found, PlainText | Aligned | Conversation)
        if isinstance(found, Conversation) and found.key not in said:
            said.add(found.key)
            log.info("%s is one conversation. --input-field text reads each turn alone.", name)
        elif has_fields and found.names[0] not in said:
            said.add(found.names[0])
            log.info("Reading the field %r of %s.", found.names[0], name)

    return report


def read_file(
    path: Path, fields: Fields, listener: Listener | None = None, name: str = "", warns: bool = True
) -> Iterator[Row | BadRow]:
    """Every record of a file or pipe. Damage to the file as a whole is raised before the first."""
    name = name or str(path)
    if is_pipe(path):
        with path.open("rb") as pipe:
            yield from read_pipe(pipe, name, fields, listener)
        return
    with open_source(path, name) as source:
        index = index_source(source, fields)
        if listener:
            listener(name, index.format)
        if warns:
            warn_of_guesses({name: index.encoding})
        counts = collections.Counter(records=sum(index.counts))
        for row in block_rows(source, index, 0, 0, counts["records"]) if index.counts else ():
            counts.update(doubts_of(row) if warns and isinstance(row, Row) else ())
            yield row
    warn_of_doubts(name, counts)


def read_pipe(
    pipe: IO[Any], name: str, fields: Fields, listener: Listener | None = None
) -> Iterator[Row | BadRow]:
    with copy_of(pipe) as copy:
        yield from read_file(copy, fields, listener, name)


@contextmanager
def copy_of(pipe: IO[Any]) -> Iterator[Path]:
    """A pipe cannot be read twice."""
    with temporary_file() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


class _Replay:
    """A pipe with its head put back. It gives what has come, and can be read only once."""

    def __init__(self, head: bytes, pipe: Any) -> None:
        self._head, self._pipe = io.BytesIO(head), pipe
        self.seek = self._head.seek

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._pipe.read1(size)


def read_live(
    pipe: Any, name: str, fields: Fields, listener: Listener | None = None
) -> Iterator[Row | BadRow]:
    """JSON Lines and plain text come row by row; other formats once the pipe is closed."""
    head = b""
    while line := pipe.readline(MAX_RECORD_BYTES - len(head)):
        head += line
        if line.removeprefix(codecs.BOM_UTF8).strip(BLANKS + b"[{"):  # Those may open JSON.
            break
    whole: Any = _Replay(head, pipe)
    source = OpenFile(name, io.BytesIO(head), len(head))
    if not (found := _format_by_lines(source, head, fields)):
        yield from read_pipe(whole, name, fields, listener)
        return
    if listener:
        listener(name, found.format)
    source = OpenFile(name, whole, 0, encoding=source.encoding)
    yield from (to_row(each, source, found.format, fields.kind) for each in found.records(source))


def _format_by_lines(source: OpenFile, head: bytes, fields: Fields) -> Detected | None:
    if _BINARY_OR_WIDE.search(head) or not head.endswith(b"\n"):
        return None
    try:
        found = detect(source, fields)
    except UserError:
        return None  # The rest may clear it up.
    if not isinstance(found.format, PlainText):
        return found if type(found.format) is JsonLines and found.format.names else None
    with suppress(UserError):
        detect_table(source, fields, found.offset)
        return None  # It could be a header, which only the rows can bear out.
    return found


@dataclasses.dataclass(frozen=True)
class KeptFields(Fields):
    keep: tuple[str, ...] = ()
    with_speaker: bool = False  # After the others, in a file whose records are turns.

    def with_nested(self, record: Mapping[str, Any]) -> list[str]:
        return [*super().with_nested(record), *(k for k in self.keep if column_of(k, record))]

    def find(self, names: Sequence[str]) -> tuple[str, ...] | None:
        found = [super().find(names), *(Fields("text", name).find(names) for name in self.keep)]
        speaker = filter(None, [speaker_field(names)] * self.with_speaker)
        return (*(each[0] for each in found if each), *speaker) if all(found) else None

    def not_found(self, file_name: str, names: Sequence[str]) -> UserError:
        if not super().find(self.with_nested(dict.fromkeys(names))):
            return super().not_found(file_name, names)
        return _lacking(file_name, self.keep, names)


def _lacking(file_name: str, keep: Sequence[str], names: Sequence[str]) -> UserError:
    absent = [name for name in keep if not column_of(name, names)] or keep
    lacks = f"field {' or '.join(map(repr, absent))} beside its documents"
    return NoSuchField.of(file_name, lacks, names, "Name one of those.")


def read_kept(
    path: Path, fields: KeptFields, listener: Listener | None = None, name: str = ""
) -> Iterator[KeptRow]:
    """A kept field that a row lacks is None. A bad row has those that can be read."""
    with open_source(path, name or str(path)) as source:
        found, is_empty = detect(source, fields), True
        if listener:
            listener(source.name, found.format)
        # The document is the first of the fields, and is read as it is without the others.
        first = {k: v[:1] for k, v in vars(found.format).items() if k in ("names", "columns")}
        alone = dataclasses.replace(found.format, **first)
        for record in data_records(found, source, set()):
            row, is_empty = to_row(record, source, alone, fields.kind), False
            if isinstance(found.format, PlainText):
                yield row, _of_plain_text(source.name, record.line, row, fields.keep)
                continue
            try:
                kept = _values(record, source, found.format) if found.format.names[1:] else []
            except Unreadable as cause:
                kept = [None] * len(fields.keep)
                if isinstance(row, Row):
                    row = BadRow(f"{source.name}, {alone.counts_in} {record.line}: {cause}.")
            yield row, kept
        if is_empty and fields.text_unit == "file" and not is_named_as_records(source.name):
            yield (row := Row(("",), 1)), _of_plain_text(source.name, 1, row, fields.keep)
        warn_of_guesses({source.name: source.encoding})


def _of_plain_text(name: str, line: int, row: Row | BadRow, keep: Sequence[str]) -> list[Any]:
    if not set(keep) <= set(_OF_PLAIN_TEXT):
        raise _lacking(name, keep, _OF_PLAIN_TEXT)
    values = whole_characters(name), line, row.values[0] if isinstance(row, Row) else None
    return [values[_OF_PLAIN_TEXT.index(each)] for each in keep]


def _values(record: RawRecord, source: OpenFile, layout: Format) -> list[Any]:
    content, names = record.readable_content(), layout.names[1:]
    if isinstance(layout, Table | Sheet):
        return layout.parse(content, source.encoding)[1:]
    members = layout.to_object(content, source.encoding)
    is_example = isinstance(layout, TfRecord | ArrayRecord) and content[:1] != b"{"
    if is_example:
        members = {name: _of_feature(values) for name, values in members.items()}
    if isinstance(layout, Parquet):
        _require_whole_times(members, *content)
    is_json = not (is_example or isinstance(layout, Parquet))
    return [_writable(_member(members, name), name, is_json) for name in names]


def _require_whole_times(members: Mapping[str, Any], columns: Mapping[str, Any], row: int) -> None:
    import pyarrow

    for name, column in columns.items():
        is_fine = "time64[ns]" not in str(column.type)  # Python's time of day has microseconds.
        if not (is_fine or pyarrow.scalar(members[name], column.type) == column[row]):
            raise Unreadable(f"field {name!r} has a time of day with nanoseconds")


def _of_feature(values: list[Any] | None) -> Any:
    """A tf.train.Example has a list of one where it means a value, and bytes for text."""
    own = list(values or ())
    for at, value in enumerate(own):
        with suppress(UnicodeDecodeError):
            own[at] = value.decode() if isinstance(value, bytes) else value
    return own[0] if len(own) == 1 else own or None


def _member(members: Any, name: str) -> Any:
    try:
        return look_up(members, name)
    except Unreadable:
        return None


def _writable(value: Any, name: str, is_json: bool, depth: int = 0) -> Any:
    """In JSON, as for a document, NaN is how pandas writes null, and half an emoji is U+FFFD."""
    if depth > _DEEPEST:
        raise Unreadable(f"field {name!r} is nested more than {_DEEPEST} deep")
    if isinstance(value, dict):
        members = ((whole_characters(key), each) for key, each in value.items())
        return {key: _writable(each, name, is_json, depth + 1) for key, each in members}
    if isinstance(value, list):
        return [_writable(each, name, is_json, depth + 1) for each in value]
    if is_json and is_null(value):
        return None
    return whole_characters(value) if isinstance(value, str) else value
