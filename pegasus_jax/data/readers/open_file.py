"""An open file as bytes, chunks or lines, whatever its compression and encoding."""

import codecs
import hashlib
import io
import itertools
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import chardet
from xopen import xopen

from pegasus_jax.data.readers.records import MAX_RECORD_BYTES, Unreadable
from pegasus_jax.errors import UserError, require, some_of
from pegasus_jax.runtime.display import said_once
from pegasus_jax.runtime.paths import Path, StorageError, is_remote, plain_errors, temporary_file

log = logging.getLogger(__name__)

BLANKS = b" \t\r\n"
CHUNK_BYTES = 64 << 10
_FINGERPRINT_BYTES = 64 << 10

UTF_8, WINDOWS_1252 = "UTF-8", "Windows-1252"
UNICODE = [f"utf-{kind}" for kind in "8 8-sig 16 16-le 16-be 32 32-le 32-be".split()]  # noqa: SIM905
# Of other scripts. They are told from Windows-1252 only to be refused by name.
_FOREIGN = ["cp874", "cp932", "cp949", "cp1251", "cp1253", "cp1255", "cp1256", "gb18030", "koi8-r"]
EXPORT = "Unpack an archive, and save anything else as CSV, JSON Lines, Parquet or plain text."
_NAME_IT = "name its encoding with --encoding, or save it as UTF-8"


def is_recoded(encoding: str | None) -> bool:
    """Whether a file is turned into UTF-8 as it is read."""
    return encoding not in (None, UTF_8, WINDOWS_1252)


def _codec(encoding: str | None) -> str:
    return WINDOWS_1252 if encoding == WINDOWS_1252 else UTF_8


def checked(text: str, encoding: str | None, subject: str = "the text") -> str:
    """One record or cell from `OpenFile.text`, unless it disagrees with the file's encoding."""
    try:
        content = text.encode(_codec(encoding))
    except UnicodeEncodeError as error:
        byte, before = ord(text[error.start]) & 0xFF, text[: error.start][-20:]
        raise Unreadable(
            f"{subject} is not valid {encoding or UTF_8} (byte 0x{byte:02X} after {before!r}); "
            f"{_NAME_IT}"
        ) from None
    may_be_garbled = encoding == WINDOWS_1252 and not text.isascii()
    if may_be_garbled and content.decode(errors="ignore").encode() == content:
        raise Unreadable(f"{subject} is UTF-8 in a file that reads as Windows-1252; {_NAME_IT}")
    return text


def decode(content: bytes, encoding: str | None, subject: str = "the text") -> str:
    return checked(content.decode(_codec(encoding), "surrogateescape"), encoding, subject)


def warn_of_guesses(encodings: Mapping[str, str | None]) -> None:
    """Takes the encoding of each file, by its name."""
    if guessed := [name for name, its in encodings.items() if its == WINDOWS_1252]:
        _warn_of_windows_1252(some_of(guessed))


@said_once
def _warn_of_windows_1252(names: str) -> None:
    log.warning(
        "%s: not Unicode, so read as Windows-1252. Other Latin code pages look the same, and "
        "would get wrong letters: name the encoding, as in --encoding cp1250.",
        names,
    )


class Line(NamedTuple):
    offset: int
    number: int
    size: int
    # With its line end. Of a line over the limit, only a quote mark that lacks a partner is kept.
    text: bytes

    def is_blank(self) -> bool:
        return self.size <= MAX_RECORD_BYTES and not self.text.lstrip(BLANKS)


@dataclass
class OpenFile:
    """Offsets count bytes after decompressing, and after recoding to UTF-8 where that is done.

    Every way of reading moves the one file position, so only the latest may be continued.
    """

    name: str
    file: Any
    size: int
    path: str | None = None  # If it is on a local disk.
    compressed: bool = False
    encoding: str | None = UTF_8  # None while all that was read is ASCII.

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for offset in (0, max(0, self.size - _FINGERPRINT_BYTES)):
            self.file.seek(offset)
            digest.update(self.file.read(_FINGERPRINT_BYTES))
        return digest.hexdigest()[:32]

    def binary(self, offset: int = 0) -> Any:
        self.file.seek(0 if self.compressed else offset)
        if not self.compressed:
            return self.file
        stream = _Unpacked(xopen(self.file, "rb", threads=0), self.name)
        stream.seek(offset)
        return stream

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        """The path of its uncompressed bytes, for a library that needs to jump around in them."""
        if self.path and not self.compressed:
            yield self.path
            return
        with temporary_file() as copy:
            shutil.copyfileobj(self.binary(), copy)
            copy.flush()
            yield copy.name

    def unpack(self) -> bytes:
        """Finds out whether it is compressed, and returns its head."""
        self.compressed = xopen(self.binary(), "rb", threads=0) is not self.file
        stream = self.binary()
        return self._as_sample(stream.read(CHUNK_BYTES), stream)

    def take_as_text(self, head: bytes, encoding: str | None) -> None:
        require(not head.startswith(b"{\\rtf"), f"{self.name} is rich text. {EXPORT}")
        require(
            not head.startswith(b"version https://git-lfs"),
            f"{self.name} is a Git LFS pointer. Fetch the data with `git lfs pull`.",
        )
        self.choose_encoding(head, encoding)

    def choose_encoding(self, sample: bytes, given: str | None = None) -> None:
        # Left to itself, chardet takes UTF-8 with one damaged byte for Windows-1252, and
        # Windows-1252 with a few signs and no accents for Hebrew or Thai.
        text = sample.decode(errors="ignore")
        valid, in_ascii = len(text.encode()), len(text.encode("ascii", "ignore"))
        if valid - in_ascii >= 2 * (len(sample) - valid) and b"\0" not in sample:
            sample = text.encode()
        has_foreign_word = bool(re.search(rb"[\x80-\xff]{4}", sample))
        candidates = [*UNICODE, "cp1252", *_FOREIGN * has_foreign_word]
        guess = chardet.detect(sample, include_encodings=candidates, no_match_encoding=None)
        found = codecs.lookup(guess["encoding"] or "ascii").name
        if not guess["encoding"] and guess["confidence"] == 1:
            raise UserError(f"{self.name} is {guess['mime_type']}, which cannot be read. {EXPORT}")
        if given:
            name = codecs.lookup(given).name
            require(
                name in UNICODE or found not in UNICODE or sample.isascii(),
                f"{self.name} is {found}, not {given}. Save all of the files in one encoding.",
            )
            self.encoding = UTF_8 if name.startswith("utf-8") else name
        elif found.startswith(("utf-16", "utf-32")):
            self.encoding = found.upper()
        elif sample.isascii():
            self.encoding = None
        elif found in (*UNICODE, "cp1252") or not guess["encoding"]:
            self.encoding = WINDOWS_1252 if found == "cp1252" else UTF_8
        else:
            raise UserError(f"{self.name} is neither Unicode nor Windows-1252. Please {_NAME_IT}.")

    def text(self, content: bytes) -> str:
        """Bytes that are not valid pass as surrogates, so that they cost only their own record."""
        return content.decode(_codec(self.encoding), "surrogateescape")

    def size_of(self, text: str) -> int:
        return len(text.encode(_codec(self.encoding), "surrogateescape"))

    def chunks(self, offset: int) -> Iterator[bytes]:
        if is_recoded(self.encoding):
            yield from self._recoded_chunks(offset)
            return
        stream = self.binary(offset)
        while chunk := stream.read(CHUNK_BYTES):
            if not (self.encoding or chunk.isascii()):
                self.choose_encoding(chunk := self._as_sample(chunk, stream))
            yield chunk

    def lines(self, offset: int = 0, number: int = 1) -> Iterator[Line]:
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

    def _as_sample(self, chunk: bytes, stream: Any) -> bytes:
        """It may end inside its only character beyond ASCII. A pipe is not waited for."""
        return chunk + stream.read(CHUNK_BYTES) if self.size and not chunk.isascii() else chunk

    def _recoded_chunks(self, offset: int) -> Iterator[bytes]:
        stream = self.binary()
        chunks = iter(lambda: stream.read(CHUNK_BYTES), b"")
        try:
            # Unpaired surrogates pass, to be refused with their line when that is decoded.
            for text in codecs.iterdecode(chunks, str(self.encoding), "surrogatepass"):
                chunk = text.encode(UTF_8, "surrogatepass")
                if offset < len(chunk):
                    yield chunk[offset:]
                offset = max(0, offset - len(chunk))
        except UnicodeError as error:
            raise UserError(
                f"{self.name} is not {self.encoding} ({error}). Please {_NAME_IT}."
            ) from None


class _Stored(io.RawIOBase):
    """A file without its name, so that only its content says how it is compressed."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name, self._path = file, name, Path(name)

    def readable(self) -> bool:
        return True

    seekable = readable

    def read(self, size: int = -1) -> bytes:
        return self._call(self._file.read, size)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._call(self._file.seek, offset, whence)
        return self._file.tell()

    def _call(self, method: Any, *arguments: int) -> Any:
        with plain_errors(self._path):
            return method(*arguments)


class _Unpacked(_Stored):
    def _call(self, method: Any, *arguments: int) -> Any:
        try:
            return method(*arguments)
        except (StorageError, PermissionError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has its own.
            raise UserError(
                f"{self._name} is compressed, and cut short or damaged ({error}). Copy it again."
            ) from None


@contextmanager
def open_source(path: Path, name: str) -> Iterator[OpenFile]:
    try:
        with plain_errors(path):
            size, opened = path.stat().length, path.open("rb")
        with opened as file:
            local = None if is_remote(path) else str(path)
            yield OpenFile(name, _Stored(file, str(path)), size, local)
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
