"""Rows from a pipe as they arrive, where its first line shows that this is safe."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pegasus_jax.data.files.detection import detect
from pegasus_jax.data.files.encoding import UTF_8, EncodingCensus
from pegasus_jax.data.files.fields import Fields, to_texts
from pegasus_jax.data.files.formats import Detected
from pegasus_jax.data.files.json_files import JsonLines
from pegasus_jax.data.files.plain_text import PlainText
from pegasus_jax.data.files.reading import read_pipe
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, BadRow, Row, Unreadable
from pegasus_jax.data.files.source import BLANKS, Source
from pegasus_jax.data.files.tables import detect_table
from pegasus_jax.errors import UserError

_BINARY_OR_WIDE = re.compile(rb"[\x00-\x08\x0e-\x1f]|^\xff\xfe|^\xfe\xff")


class _Replay:
    """A pipe with its head put back. It gives what has come, and can be read only once."""

    def __init__(self, head: bytes, pipe: Any) -> None:
        self._head, self._pipe = io.BytesIO(head), pipe

    def seek(self, offset: int) -> None:
        self._head.seek(offset)

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._pipe.read1(size)


def read_live(pipe: Any, name: str, fields: Fields) -> Iterator[Row | BadRow]:
    """JSON Lines and plain text come row by row; other formats once the pipe is closed."""
    head = bytearray()
    while line := pipe.readline(MAX_RECORD_BYTES - len(head)):
        head += line
        if line.removeprefix(codecs.BOM_UTF8).strip(BLANKS + b"[{"):  # Those may open JSON.
            break
    whole: Any = _Replay(bytes(head), pipe)
    found = _format_by_lines(bytes(head), name, fields)
    if not found:
        yield from read_pipe(whole, name, fields)
        return
    layout, census = found.format, EncodingCensus()
    for record in layout.split(Source(name, whole, 0), found.offset, found.line):
        try:
            content = record.readable_content()
            census.add(content + b"\n")
            encoding = UTF_8 if head.startswith(codecs.BOM_UTF8) else census.verdict()
            values = layout.parse(content, encoding)
            yield Row(to_texts(values, layout.names, fields.kind, encoding), record.line)
        except Unreadable as cause:
            yield BadRow(f"{name}, line {record.line}: {cause}.")


def _format_by_lines(head: bytes, name: str, fields: Fields) -> Detected | None:
    if _BINARY_OR_WIDE.search(head) or not head.endswith(b"\n"):
        return None
    source = Source(name, io.BytesIO(head), len(head))
    try:
        found, _ = detect(source, fields)
    except UserError:
        return None  # The rest may clear it up.
    if not isinstance(found.format, PlainText):
        return found if type(found.format) is JsonLines and found.format.names else None
    with suppress(UserError):
        detect_table(source, fields, found.offset)
        return None  # It could be a header, which only the rows can bear out.
    return found
