"""Plain text: a document in each file, line or paragraph."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from pegasus_jax.data.files.encoding import decode
from pegasus_jax.data.files.fields import Fields
from pegasus_jax.data.files.formats import Detected, Format
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.data.files.source import BLANKS, Line, Source
from pegasus_jax.errors import UserError

_SAMPLE_LINES = 10_000


@dataclass(frozen=True)
class PlainText(Format):
    key = "text"

    unit: str

    def describe(self) -> str:
        return f"plain text by {self.unit}"

    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        lines = source.lines(offset, line)
        for first in lines:
            if first.is_blank():
                continue
            content = bytearray()
            size = 0
            for part in itertools.chain([first], self._rest_of_document(lines)):
                size += part.size
                if size <= MAX_RECORD_BYTES:
                    content += part.text
                elif self.unit == "file":
                    break
            too_large = Unreadable(f"{TOO_LARGE} (--text-unit says where a document ends)")
            yield RawRecord(
                first.offset, first.number, too_large if size > MAX_RECORD_BYTES else bytes(content)
            )
            if self.unit == "file":
                return

    def parse(self, content: bytes, encoding: str) -> list[str]:
        lines = (decode(line.rstrip(BLANKS), encoding) for line in content.splitlines())
        return ["\n".join(lines).removeprefix("\ufeff").rstrip("\n")]

    def _rest_of_document(self, lines: Iterator[Line]) -> Iterator[Line]:
        if self.unit == "paragraph":
            return itertools.takewhile(lambda line: not line.is_blank(), lines)
        return lines if self.unit == "file" else iter(())


def detect_plain_text(source: Source, fields: Fields, start: int) -> Detected:
    if fields.kind != "text":
        header = "prediction and reference" if fields.kind == "scored" else "document and summary"
        raise UserError(
            f"{source.name} is plain text, which has no fields, and two are needed. Save it as "
            f"JSON Lines, or as CSV or TSV with a header, with fields such as {header}."
        )
    unit = fields.text_unit
    if unit == "auto":
        runs = itertools.groupby(source.first_lines(start, _SAMPLE_LINES), Line.is_blank)
        unit = "paragraph" if sum(not is_blank for is_blank, _ in runs) > 1 else "line"
    return Detected(PlainText(("text",), unit), start)
