"""JSON Lines, arrays of objects, and files that are one object with all the records in it."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pegasus_jax.data.readers.fields import Fields, look_up, whole_characters
from pegasus_jax.data.readers.formats import Detected, Format, choose_fields
from pegasus_jax.data.readers.open_file import BLANKS, CHUNK_BYTES, OpenFile, decode
from pegasus_jax.data.readers.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.data.readers.turns import TURNS, is_turn
from pegasus_jax.errors import UserError, require

MAX_OBJECT_BYTES = 1 << 30
_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is harmless.
_GAP = re.compile(r"[ \t\r\n,]*")
_IN_A_NUMBER = b"0123456789.eE+-"  # One at the end of a chunk may be only the start of one.
_MEND = "Mend or remove that record."
_OPENS_A_LIST = re.compile(rb"\s*\{[^\r\n]*\[[ \t]*[\r\n]")
_SPLIT_NAMES = {"train", "validation", "valid", "dev", "val", "test"}


@dataclass(frozen=True)
class JsonLines(Format):
    key, title, counts_in = "jsonl", "JSON Lines", "line"

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        for found in source.lines(offset, line):
            if found.size > MAX_RECORD_BYTES:
                yield RawRecord(found.offset, found.number, Unreadable(TOO_LARGE))
            elif not found.is_blank():
                yield RawRecord(found.offset, found.number, found.text)

    def to_object(self, content: bytes, encoding: str | None) -> dict[str, Any]:
        return parse_object(content, encoding)


@dataclass(frozen=True)
class JsonValues(JsonLines):
    """Objects laid out in any way: in an array, or one after another."""

    key, title, counts_in = "json", "JSON", "record"

    in_array: bool

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        # The streaming parsers refuse NaN or half a surrogate pair, so `json` finds each end.
        chunks, unread, more = source.chunks(offset), b"", b"..."
        while more and len(unread) <= MAX_RECORD_BYTES:
            # Doubles what is unread, so that parsing a long record again stays linear.
            more = b"".join(itertools.islice(chunks, 1 + len(unread) // CHUNK_BYTES))
            unread += more
            text = source.text(unread.rstrip(_IN_A_NUMBER) if more else unread)
            end = used = 0
            try:
                while True:
                    start = _GAP.match(text, end).end()  # type: ignore[union-attr]
                    first, end = used + start - end, _DECODER.raw_decode(text, start)[1]
                    used = first + source.size_of(text[start:end])
                    if used - first > MAX_RECORD_BYTES:
                        raise _TooLarge(f"{source.name}, record {line}: {TOO_LARGE}. {_MEND}")
                    yield RawRecord(offset + first, line, unread[first:used])
                    line += 1
            except (ValueError, RecursionError) as error:  # More of the file may clear it up.
                offset, unread, problem = offset + used, unread[used:], _not_json(error)
                # A string that is merely cut off is reported at its start.
                is_early = getattr(error, "pos", len(text)) < len(text) - CHUNK_BYTES
                is_early &= "Unterminated" not in str(error)
        rest = text[start:].rstrip()
        if rest == ("]" if self.in_array else ""):
            return
        require(bool(rest), f"{source.name} ends before its JSON array does. Copy it again.")
        require(
            not (self.in_array and rest.startswith("]")),
            f"{source.name} goes on after its JSON array. Save one array of objects, or one "
            "object on each line.",
        )
        if more and not is_early:
            raise _TooLarge(f"{source.name}, record {line}: {TOO_LARGE}, or {problem}. {_MEND}")
        raise UserError(f"{source.name}, record {line}: {problem}. {_MEND}")


class _TooLarge(UserError):
    pass


@dataclass(frozen=True)
class JsonObject(Format):
    """One object that holds all the records, and so is loaded whole."""

    key, seeks = "json_object", False

    layout: str
    member: str | None = None  # That has the list of records.

    def describe(self) -> str:
        return f"JSON {self.layout}" + (f" in {self.member!r}" if self.member else "")

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        whole = _load(source)
        rows = whole[self.member] if self.member else whole.values()
        if self.layout == "by column":
            columns = {name: _cells(look_up(whole, name)) for name in self.names}
            keys = dict.fromkeys(key for cells in columns.values() for key in cells)
            rows = ({name: cells.get(key) for name, cells in columns.items()} for key in keys)
        elif self.layout == "rows":
            rows = (dict(zip(whole["columns"], row, strict=False)) for row in rows)
        for number, row in enumerate(rows, 1):
            is_object = isinstance(row, dict)
            yield RawRecord(0, number, row if is_object else Unreadable("it is not an object"))


@dataclass(frozen=True)
class Conversation(JsonValues):
    """An array of turns, which is one document."""

    key, title, seeks = "conversation", "a conversation in JSON", False

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        turns, size = [], 0
        for turn in super().split(source, offset, line):
            turns.append(turn.content)
            if (size := size + len(turn.content)) > MAX_RECORD_BYTES:
                remedy = "--input-field text reads each of its turns alone"
                yield RawRecord(offset, line, Unreadable(f"{TOO_LARGE} ({remedy})"))
                return
        yield RawRecord(offset, line, turns)

    def to_object(self, content: Any, encoding: str | None) -> dict[str, Any]:
        return {TURNS: [parse_object(turn, encoding) for turn in content]}


def _opens_a_conversation(first: Any, fields: Fields, name: str = "") -> bool:
    """Not if the turns have summaries of their own, or fields that were asked for."""
    if not is_turn(first, name) or Fields("pair").find(list(first)):
        return False
    return bool(fields.find([TURNS]) or not fields.find(fields.with_nested(first)))


def detect_json(
    source: OpenFile, fields: Fields, head: bytes, start: int, is_named_as_lines: bool
) -> Detected:
    first = head.lstrip(BLANKS)[:1]
    is_wrapped = not is_named_as_lines and _OPENS_A_LIST.match(head)
    is_spread = first == b"{" and (is_wrapped or not _has_object_line(source, start))
    found = Detected(JsonValues((), in_array=False) if is_spread else JsonLines(()), start)
    if first == b"[":
        found = Detected(JsonValues((), in_array=True), start + head.index(b"[") + 1)
        for record in itertools.islice(found.records(source), fields.kind == "document"):
            with contextlib.suppress(Unreadable):
                item = parse_object(record.content, source.encoding)
                if fields.find([TURNS]) and _opens_a_conversation(item, fields):
                    return found._replace(format=Conversation((TURNS,), in_array=True))
    elif first == b"{" and not is_named_as_lines:
        records = []
        with contextlib.suppress(_TooLarge):
            records = list(itertools.islice(found.records(source), 2))
        if len(records) < 2 and (layout := _layout(source, fields, found)):
            found = layout
    return found if found.format.names else choose_fields(found, source, fields)


def _has_object_line(source: OpenFile, start: int) -> bool:
    return any(
        line.size > MAX_RECORD_BYTES or (line.text[:1] == b"{" and line.text.rstrip()[-1:] == b"}")
        for line in source.first_lines(start, 100)
    )


def _layout(source: OpenFile, fields: Fields, as_record: Detected) -> Detected | None:
    """None if the file's one object is itself a record with the usual fields."""
    whole = _load(source)
    lists = {
        k: rows[0]
        for k, rows in whole.items()
        if isinstance(rows, list) and _is_list_of(rows[:1], dict)
    }
    spoken = [k for k, first in lists.items() if _opens_a_conversation(first, fields, k)]
    wrapping = [k for k, first in lists.items() if fields.find(fields.with_nested(first))]
    # Beside a list of records, these two describe the data set.
    keys = [k for k in whole if not (wrapping and k in (*wrapping, "description", "source"))]
    if (names := fields.find(keys)) and _are_columns(whole) and not spoken:
        return Detected(JsonObject(names, "by column"))
    if fields.find(fields.with_nested({key: whole[key] for key in keys})):
        return None
    is_conversation = fields.kind == "document" and len(spoken) == 1 and set(wrapping) <= {*spoken}
    if is_conversation and not fields.input_field:
        named = replace(fields, input_field=spoken[0])
        return choose_fields(as_record, source, named)
    if _is_list_of(whole.get("columns"), str) and _is_list_of(whole.get("data"), list):
        return Detected(JsonObject((), "rows", "data"))  # As pandas writes with orient="split".
    is_keyed = _is_list_of(list(whole.values()), dict)
    parts = [k for k in whole if is_keyed and (k in _SPLIT_NAMES or _are_columns(whole[k]))]
    require(
        len(wrapping) < 2 and (len(parts) < len(whole) or not parts),
        f"{source.name} has a table under each of {(wrapping or parts)[:9]}. Save each as a file "
        "of its own, or as JSON Lines if each is one record.",
    )
    if lists:
        return Detected(JsonObject((), "wrapped", [*wrapping, *lists][0]))
    return Detected(JsonObject((), "by id")) if is_keyed else None


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, kind) for x in value)


def _are_columns(members: dict[str, Any]) -> bool:
    sizes = {len(_cells(column)) for column in members.values()}
    return len(sizes) == 1 and sizes != {0}


def _cells(column: Any) -> dict[Any, Any]:
    if isinstance(column, list):
        return dict(enumerate(column))
    return column if isinstance(column, dict) else {}


def _load(source: OpenFile) -> dict[str, Any]:
    content = bytearray()
    for chunk in source.chunks(0):
        content += chunk
        require(
            max(source.size, len(content)) <= MAX_OBJECT_BYTES,
            f"{source.name} is one JSON object of over {MAX_OBJECT_BYTES >> 30} GiB, which would "
            "have to be loaded whole. Save it as JSON Lines.",
        )
    try:
        return parse_object(bytes(content), source.encoding)
    except Unreadable as cause:
        raise UserError(f"{source.name}: {cause}. Mend that, or save the file again.") from None


def parse_object(content: bytes, encoding: str | None) -> dict[str, Any]:
    try:
        # Files joined with `cat` keep their byte-order marks.
        record = _DECODER.decode(decode(content, encoding).removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from None
    if not isinstance(record, dict):
        raise Unreadable("the record is not a JSON object")
    return record


def _not_json(error: Exception) -> Unreadable:
    detail = str(error)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
        detail = f"{error.msg.removesuffix(' at').removesuffix(' starting')} near {near!a}"
        if whole_characters(near) != near:
            detail += "; the file may need --encoding"
    return Unreadable(f"the record is not valid JSON ({detail})")
