"""JSON Lines, JSON arrays and pretty-printed objects."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pegasus_jax.data.files.encoding import decode, decode_names
from pegasus_jax.data.files.fields import Fields, look_up
from pegasus_jax.data.files.formats import Detected, Format, choose_fields
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.data.files.source import BLANKS, Source
from pegasus_jax.errors import UserError

_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is harmless.
_SEPARATORS = re.compile(r"[ \t\r\n,]*")
_SAMPLE_LINES = 100
_LOOKAHEAD = 64  # A number at the end of the buffer may be only the start of one.


@dataclass(frozen=True)
class JsonLines(Format):
    key = "jsonl"

    def describe(self) -> str:
        return "JSON Lines"

    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        for found in source.lines(offset, line):
            if found.size > MAX_RECORD_BYTES:
                yield RawRecord(found.offset, found.number, Unreadable(TOO_LARGE))
            elif not found.is_blank():
                yield RawRecord(found.offset, found.number, found.text)

    def parse(self, content: bytes, encoding: str) -> list[Any]:
        record = _parse_object(decode(content, encoding))
        return [look_up(record, name) for name in self.names]


@dataclass(frozen=True)
class JsonValues(JsonLines):
    """Objects laid out in any way: in an array, or one after another."""

    key = "json"
    counts_in = "record"

    in_array: bool

    def describe(self) -> str:
        return "JSON array" if self.in_array else "JSON"

    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        window = _Window(source.chunks(offset), offset)
        while (first := window.skip_separators()) and not (self.in_array and first == "]"):
            start = window.offset
            try:
                content = window.take_value()
            except Unreadable as cause:
                raise UserError(
                    f"{source.name}, record {line}: {cause}. Mend or remove that record."
                ) from None
            yield RawRecord(start, line, content)
            line += 1
        if self.in_array and not first:
            raise UserError(f"{source.name} ends before its JSON array does. Copy it again.")
        if self.in_array and window.skip_separators(after=1):
            raise UserError(
                f"{source.name} goes on after its JSON array. Save one array of objects, or one "
                "object on each line."
            )


class _Window:
    """The unread part of a JSON stream, as Latin-1 so that a character is a byte."""

    def __init__(self, chunks: Iterator[bytes], offset: int) -> None:
        self.offset = offset
        self._chunks = chunks
        self._text = ""
        self._at = 0

    def skip_separators(self, after: int = 0) -> str:
        """Moves to the next character that matters and returns it, or "" at the end."""
        self._move_to(self._at + after)
        while True:
            separators = _SEPARATORS.match(self._text, self._at)
            assert separators
            self._move_to(separators.end())
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take_value(self) -> bytes:
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                is_cut = isinstance(error, json.JSONDecodeError) and (
                    error.pos + _LOOKAHEAD > len(self._text) or error.msg.startswith("Unterm")
                )
                if is_cut and len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise Unreadable(TOO_LARGE) from None
                if not (is_cut and self._grow()):
                    raise _not_json(error) from None
                continue
            if end - self._at > MAX_RECORD_BYTES:
                raise Unreadable(TOO_LARGE)
            if end + _LOOKAHEAD <= len(self._text) or not self._grow():
                content = self._text[self._at : end].encode("latin-1")
                self._move_to(end)
                return content

    def _move_to(self, position: int) -> None:
        self.offset += position - self._at
        self._at = position

    def _grow(self) -> bool:
        """Doubles what is unread, up to the limit, so that parsing again stays linear."""
        unread = len(self._text) - self._at
        more = bytearray()
        for chunk in self._chunks:
            more += chunk
            if len(more) >= min(unread, MAX_RECORD_BYTES - unread):
                break
        if more:
            self._text, self._at = self._text[self._at :] + more.decode("latin-1"), 0
        return bool(more)


def detect_json(source: Source, fields: Fields, head: bytes, start: int) -> Detected:
    layout: JsonLines = JsonLines(())
    first = head.lstrip(BLANKS)[:1]
    if first == b"[":
        layout, start = JsonValues((), in_array=True), start + head.index(b"[") + 1
    elif first == b"{" and not _has_object_line(source, start):
        layout = JsonValues((), in_array=False)
    found = Detected(layout, start)
    return choose_fields(found, source, fields, lambda it: _parse_object(decode_names(it)))


def _has_object_line(source: Source, start: int) -> bool:
    return any(
        line.size > MAX_RECORD_BYTES
        or (line.text.startswith(b"{") and line.text.rstrip().endswith(b"}"))
        for line in source.first_lines(start, _SAMPLE_LINES)
    )


def _parse_object(text: str) -> dict[str, Any]:
    try:
        # Files joined with `cat` keep their byte-order marks.
        record = _DECODER.decode(text.removeprefix("\ufeff"))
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
    return Unreadable(f"the record is not valid JSON ({detail})")
