"""Plain text: a document in each file, line or paragraph, or pairs in two files."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pegasus_jax.data.readers.fields import SINGLE, Fields
from pegasus_jax.data.readers.formats import Detected, Format
from pegasus_jax.data.readers.open_file import (
    BLANKS,
    Line,
    OpenFile,
    decode,
    open_source,
    warn_of_guesses,
)
from pegasus_jax.data.readers.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.errors import UserError
from pegasus_jax.runtime import paths

_SAMPLE_LINES = 10_000
_MANY_LINES = 25  # In a paragraph.
_END_BYTES = 2000  # Of a line. They hold more than its last sentence.
_SEVERAL_SENTENCES = re.compile(r"""([.!?…]["'”’»)]*\s|[。！？]).*[.!?…。！？]["'”’»)]*\s*$""")
_TOO_LONG = f"{TOO_LARGE} (--text-unit says where a document ends)"
_PAIRED_FOLDERS = (
    " If documents and summaries lie in two folders, give the folder above them, and their names "
    "as --input-field and --target-field."
)
_PARTNERS = {"source": "target", "src": "tgt"}


@dataclass(frozen=True)
class PlainText(Format):
    key, counts_in = "text", "line"

    unit: str

    def describe(self) -> str:
        return f"plain text by {self.unit}"

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        lines = source.lines(offset, line)
        for first in itertools.filterfalse(Line.is_blank, lines):
            text, size = bytearray(), 0
            for part in itertools.chain([first], self._rest_of_document(lines)):
                size += part.size
                if size <= MAX_RECORD_BYTES:
                    text += part.text
                elif self.unit == "file":
                    break
            content = Unreadable(_TOO_LONG) if size > MAX_RECORD_BYTES else bytes(text)
            yield RawRecord(first.offset, first.number, content)
            if self.unit == "file":
                return

    def parse(self, content: bytes, encoding: str | None) -> list[str]:
        lines = (decode(line.rstrip(BLANKS), encoding) for line in content.splitlines())
        return ["\n".join(lines).removeprefix("\ufeff").rstrip("\n")]

    def _rest_of_document(self, lines: Iterator[Line]) -> Iterator[Line]:
        if self.unit == "paragraph":
            return itertools.takewhile(lambda line: not line.is_blank(), lines)
        return lines if self.unit == "file" else iter(())


@dataclass(frozen=True)
class Aligned(Format):
    """Line N of NAME.source is a document, and line N of NAME.target its summary."""

    key, title, counts_in, seeks = "aligned", "aligned lines", "line", False

    encoding: str | None = None  # If one was given.

    def partner(self, name: str) -> str | None:
        return partner_of(name)

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        name = str(partner_of(source.name))
        with open_source(paths.Path(name), name) as other:
            other.take_as_text(other.unpack(), self.encoding)
            for pair in itertools.zip_longest(source.lines(), other.lines()):
                first = pair[0] or pair[1]
                if all(pair):
                    content = (pair[0], source.encoding), (pair[1], other.encoding)
                    yield RawRecord(0, first.number, content)
                elif not first.is_blank():
                    raise UserError(
                        f"{source.name} and {name} differ in length from line {first.number}, so "
                        "their lines do not match. Mend them: a carriage return inside a line "
                        "ends it too."
                    )
            warn_of_guesses({name: other.encoding})

    def to_object(self, content: Any, encoding: str | None) -> dict[str, str]:
        if any(line.size > MAX_RECORD_BYTES for line, _ in content):
            raise Unreadable(TOO_LARGE)
        texts = (decode(line.text, its).removeprefix("\ufeff").strip() for line, its in content)
        return dict(zip(("source", "target"), texts, strict=True))


_WHOLE_FILE = PlainText(("text",), "file")


@dataclass(frozen=True)
class Paired(Format):
    """calls/7.txt is a document, and briefs/7.txt its summary. `names` are the two folders."""

    key, title, counts_in = "paired", "paired folders", "line"

    encoding: str | None = None  # If one was given.

    @classmethod
    def asked_by(cls, fields: Fields) -> "Paired | None":
        """Only `in_paired_folders` asks for pairs of whole files."""
        folders = str(fields.input_field), str(fields.target_field)
        is_paired = fields.kind == "pair" and fields.text_unit == "file"
        return cls(folders, fields.encoding) if is_paired else None

    def partner(self, name: str) -> str:
        above, _, below = name.rpartition(f"/{self.names[0]}/")
        return f"{above}/{self.names[1]}/{below}"

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        name = self.partner(source.name)
        with open_source(paths.Path(name), name) as other:
            other.take_as_text(other.unpack(), self.encoding)
            empty = RawRecord(0, 1, b"")
            both = [(next(_WHOLE_FILE.split(f, 0, 1), empty), f.encoding) for f in (source, other)]
            warn_of_guesses({name: other.encoding})
        yield RawRecord(0, 1, both)

    def parse(self, content: Any, encoding: str | None) -> list[str]:
        return [_WHOLE_FILE.parse(text.readable_content(), its)[0] for text, its in content]


def partner_of(name: str) -> str | None:
    """The summaries for the lines of this file, if it has such a neighbour."""
    found = re.fullmatch(r"(?s)(.*\.)(source|src)(\.(?:gz|bz2|xz|zst))?", name)
    partner = found and f"{found[1]}{_PARTNERS[found[2]]}{found[3] or ''}"
    return partner if partner and paths.exists(paths.Path(partner)) else None


def detect_plain_text(source: OpenFile, fields: Fields, start: int) -> Detected:
    if fields.kind not in SINGLE:
        header = "prediction and reference" if fields.kind == "scored" else "document and summary"
        raise UserError(
            f"{source.name} is plain text, which has no fields, and two are needed. Save it as "
            f"JSON Lines, or as CSV or TSV with a header, with fields such as {header}."
            + _PAIRED_FOLDERS
            * (fields.kind == "pair")
        )
    unit = _guess_unit(source, start) if fields.text_unit == "auto" else fields.text_unit
    return Detected(PlainText(("text",), unit), start)


def _guess_unit(source: OpenFile, start: int) -> str:
    runs = itertools.groupby(source.first_lines(start, _SAMPLE_LINES), Line.is_blank)
    sizes = [sum(1 for _ in lines) for is_blank, lines in runs if not is_blank]
    if len(sizes) < 2:
        return "line"
    if sum(sizes) < _MANY_LINES * len(sizes):
        return "paragraph"
    # Blank lines are rare. They are strays, unless the lines are single sentences or are wrapped.
    ends = (line.text[-_END_BYTES:] for line in source.first_lines(start, _SAMPLE_LINES))
    whole = sum(bool(_SEVERAL_SENTENCES.search(end.decode(errors="replace"))) for end in ends)
    return "line" if 2 * whole > sum(sizes) else "paragraph"
