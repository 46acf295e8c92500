"""An open file as bytes, chunks or lines, whatever its compression and encoding."""

import codecs
import gzip
import hashlib
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from pegasus_jax.data.files.encoding import UTF_8, WIDE_ENCODINGS, EncodingCensus
from pegasus_jax.data.files.records import MAX_RECORD_BYTES
from pegasus_jax.errors import UserError
from pegasus_jax.paths import Path

BLANKS = b" \t\r\n"
CHUNK_BYTES = 64 << 10
_FINGERPRINT_BYTES = 64 << 10


class Line(NamedTuple):
    offset: int
    number: int
    size: int
    # With its line end. Of a line over the limit, only a quote mark that lacks a partner is kept.
    text: bytes

    def is_blank(self) -> bool:
        return self.size <= MAX_RECORD_BYTES and not self.text.lstrip(BLANKS)


@dataclass
class Source:
    """Offsets count bytes after decompressing, and after recoding UTF-16 and UTF-32 to UTF-8.

    Every way of reading moves the one file position, so only the latest may be continued.
    """

    name: str
    file: Any  # Local, fsspec and TensorFlow files have only read, seek and tell in common.
    size: int
    gzipped: bool = False
    encoding: str = UTF_8
    census: EncodingCensus | None = None

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for offset in (0, max(0, self.size - _FINGERPRINT_BYTES)):
            self.file.seek(offset)
            digest.update(self.file.read(_FINGERPRINT_BYTES))
        return digest.hexdigest()[:32]

    def binary(self, offset: int = 0) -> io.BufferedIOBase:
        self.file.seek(0 if self.gzipped else offset)
        if not self.gzipped:
            return self.file
        stream = gzip.GzipFile(fileobj=self.file, mode="rb")
        stream.seek(offset)
        return stream

    def chunks(self, offset: int) -> Iterator[bytes]:
        if self.encoding in WIDE_ENCODINGS:
            yield from self._recoded_chunks(offset)
            return
        stream = self.binary(offset)
        while True:
            chunk = stream.read(CHUNK_BYTES)
            if self.census:
                self.census.add(chunk)
            if not chunk:
                return
            yield chunk

    def lines(self, offset: int, number: int = 1) -> Iterator[Line]:
        """Lines end at LF, CRLF or CR, and nowhere else."""
        parts: list[bytes] = []
        size = 0
        for part in _line_parts(self.chunks(offset)):
            parts.append(part)
            size += len(part)
            if size > MAX_RECORD_BYTES:
                parts = [b'"' * (sum(kept.count(b'"') for kept in parts) % 2)]
            if part.endswith((b"\n", b"\r")):
                yield Line(offset, number, size, b"".join(parts))
                offset, number, size, parts = offset + size, number + 1, 0, []
        if size:
            yield Line(offset, number, size, b"".join(parts))

    def first_lines(self, offset: int, count: int) -> Iterator[Line]:
        """A sample to detect things in: `count` lines, or as many as begin in the first MiB."""
        lines = itertools.islice(self.lines(offset), count)
        return itertools.takewhile(lambda line: line.offset < 1 << 20, lines)

    def _recoded_chunks(self, offset: int) -> Iterator[bytes]:
        stream = self.binary()
        chunks = iter(lambda: stream.read(CHUNK_BYTES), b"")
        try:
            # Unpaired surrogates pass, to be refused with their line when that is decoded.
            for text in codecs.iterdecode(chunks, self.encoding, "surrogatepass"):
                chunk = text.encode(UTF_8, "surrogatepass")
                if offset < len(chunk):
                    yield chunk[offset:]
                offset = max(0, offset - len(chunk))
        except UnicodeDecodeError as error:
            raise UserError(
                f"{self.name} is damaged {self.encoding} ({error.reason}). Save it again as UTF-8."
            ) from None


@contextmanager
def open_source(path: Path, name: str) -> Iterator[Source]:
    try:
        with path.open("rb") as file:
            yield Source(name, file, path.stat().length)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{name} is a gzip file that is cut short or damaged ({error}). Copy it again."
        ) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None


def _line_parts(chunks: Iterator[bytes]) -> Iterator[bytes]:
    held = b""  # A final CR may be half of a CRLF.
    for chunk in chunks:
        parts = (held + chunk).splitlines(keepends=True)
        held = parts.pop() if chunk.endswith(b"\r") else b""
        yield from parts
    if held:
        yield held
