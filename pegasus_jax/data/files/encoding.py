"""Which encoding a text file has, and decoding that never garbles in silence."""

import codecs
import re

from pegasus_jax.data.files.records import Unreadable

UTF_8 = "UTF-8"
WINDOWS_1252 = "Windows-1252"
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
WIDE_ENCODINGS = ("UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE")

_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
_HIGH_BYTE_RUN = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{3,}")
_ENOUGH_EVIDENCE = 10_000


def evident_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark, or the zero bytes of a wide encoding, give away."""
    for encoding in (UTF_8, *WIDE_ENCODINGS):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if b"\0" not in head:
        return None
    ascii_counts = {}
    for encoding in WIDE_ENCODINGS:
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeDecodeError:
            continue
        count = _ascii_count(text)
        if not looks_binary(text) and (4 * count > len(text) or "\n" in text):
            ascii_counts[encoding] = count
    return max(ascii_counts, key=ascii_counts.__getitem__, default=None)


def looks_binary(text: str) -> bool:
    return len(_CONTROL.findall(text)) > 2 + len(text) // 30


class EncodingCensus:
    """Tells UTF-8 from Windows-1252 by a majority of the characters outside ASCII."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder(UTF_8)("replace")
        self._valid = self._invalid = self._in_runs = 0

    def add(self, chunk: bytes) -> None:
        """Counts the next bytes of the file. An empty chunk ends it."""
        if self._valid + self._invalid > _ENOUGH_EVIDENCE:
            return
        text = self._decoder.decode(chunk, final=not chunk)
        if text.isascii():
            return
        invalid = text.count("\ufffd") - chunk.count("\ufffd".encode())
        self._valid += len(text) - _ascii_count(text) - invalid
        self._invalid += invalid
        if invalid:
            self._in_runs += sum(len(run[0]) for run in _HIGH_BYTE_RUN.finditer(chunk))

    def verdict(self) -> str:
        # Accents stand among ASCII letters. Whole words of high bytes are another script's
        # code page, which is better refused as bad UTF-8 than read as nonsense.
        is_western = 2 * self._in_runs < self._invalid
        return WINDOWS_1252 if is_western and self._invalid > self._valid else UTF_8


def decode(content: bytes, encoding: str, subject: str = "the text") -> str:
    """Decodes one record or cell. Wide encodings arrive here already recoded to UTF-8."""
    try:
        if encoding != WINDOWS_1252 or content.isascii():
            return content.decode()
        if not _is_utf_8(content):
            return content.decode(WINDOWS_1252)
    except UnicodeDecodeError as error:
        before = content[max(0, error.start - 20) : error.start].decode("ascii", "ignore")
        raise Unreadable(
            f"{subject} is not valid {encoding} (byte 0x{content[error.start]:02X} after "
            f"{before!r}); save the file as UTF-8"
        ) from None
    raise Unreadable(f"{subject} is UTF-8 in a Windows-1252 file; save all of the file as UTF-8")


def decode_names(content: bytes) -> str:
    """Decodes field names, which are needed before the file's encoding is known."""
    return content.decode(UTF_8 if _is_utf_8(content) else WINDOWS_1252, "replace")


def _is_utf_8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def _ascii_count(text: str) -> int:
    return len(text.encode("ascii", "ignore"))
