"""Which format a file has: by its content where that is telling, else by its name."""

import codecs
import os
import re

from pegasus_jax.data.files.encoding import UTF_8, evident_encoding, looks_binary
from pegasus_jax.data.files.fields import Fields
from pegasus_jax.data.files.formats import Detected
from pegasus_jax.data.files.json_files import JsonLines, detect_json
from pegasus_jax.data.files.parquet import detect_parquet
from pegasus_jax.data.files.plain_text import detect_plain_text
from pegasus_jax.data.files.source import BLANKS, Source
from pegasus_jax.data.files.tables import detect_table, detect_unnamed_table
from pegasus_jax.data.files.tfrecord import detect_tfrecord, is_tfrecord
from pegasus_jax.errors import UserError

_HEAD_BYTES = 8 << 10
_UNPACK = "Unpack it, and leave the files as they are or compress each with gzip."
_EXPORT = "Save it as CSV, JSON Lines, Parquet or plain text."
_UNSUPPORTED = (
    (rb"PK\x03\x04.*(xl/|opendocument\.spread)", "a spreadsheet", "Save it as CSV (UTF-8)."),
    (rb"PK\x03\x04.*(word/|opendocument\.text)|\{\\rtf", "a formatted document", _EXPORT),
    (rb"PK\x03\x04", "a zip archive or an Office file", f"{_EXPORT} Unpack an archive."),
    (rb"\xd0\xcf\x11\xe0", "an old Excel or Word file", _EXPORT),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"BZh\d1AY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ|7z\xbc\xaf", "compressed with xz or 7-Zip", _UNPACK),
    (rb"\x1f\x8b", "compressed twice", _UNPACK),
    (rb".{257}ustar(\x0000|  \x00)", "a tar archive", _UNPACK),
    (rb"%PDF-", "a PDF file", "Save its text as plain text."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", "Save its text as plain text."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
)
# The extension may be followed by a shard's number and by .gz.
_EXTENSION = re.compile(r"\.([a-z]+)(?:[-_.]\d+(?:-of-\d+)?)?(?:\.gz)?(?:-\d+-of-\d+)?$")
_JSON_EXTENSIONS = ("json", "jsonl", "ndjson", "jsonlines")
_TABLE_EXTENSIONS = {"csv": ",", "tsv": "\t", "tab": "\t"}
_BINARY_EXTENSIONS = {"parquet": "Parquet", "tfrecord": "TFRecord", "tfrecords": "TFRecord"}
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\]\s*$')


def detect(source: Source, fields: Fields) -> tuple[Detected, bool]:
    """Sets the source's compression and encoding, and says whether that encoding is certain."""
    # One TFRecord file in 65,536 begins with the same two bytes as gzip.
    head = source.binary().read(_HEAD_BYTES)
    if head.startswith(b"\x1f\x8b") and not is_tfrecord(head):
        source.gzipped = True
        head = source.binary().read(_HEAD_BYTES)
    if is_tfrecord(head):
        return detect_tfrecord(source, fields), True
    if head.startswith(b"PAR1\x15"):
        return detect_parquet(source, fields), True
    for signature, what, remedy in _UNSUPPORTED:
        if re.match(signature, head, re.DOTALL):
            raise UserError(f"{source.name} is {what}, which cannot be read. {remedy}")
    encoding = evident_encoding(head)
    source.encoding = encoding or UTF_8
    return _detect_text_format(source, fields), encoding is not None


def is_named_as_records(name: str) -> bool:
    return _extension(name) in (*_JSON_EXTENSIONS, *_TABLE_EXTENSIONS, *_BINARY_EXTENSIONS)


def _extension(name: str) -> str:
    match = _EXTENSION.search(os.path.basename(name).lower())
    return match[1] if match else ""


def _detect_text_format(source: Source, fields: Fields) -> Detected:
    extension = _extension(source.name)
    head = next(source.chunks(0), b"")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    head = head[start:]

    if not any(chunk.strip(BLANKS) for chunk in source.chunks(start)):
        return Detected(JsonLines(()), start)
    if _JSON_START.match(head):
        return detect_json(source, fields, head, start)
    if extension in _BINARY_EXTENSIONS:
        raise UserError(
            f"{source.name} is named as {_BINARY_EXTENSIONS[extension]} but does not begin as that "
            "does. Copy it again, or give it the extension of its real format."
        )
    if looks_binary(head[:_HEAD_BYTES].decode("latin-1")):
        raise UserError(f"{source.name} is binary, in a format that cannot be read. {_EXPORT}")
    if extension in _TABLE_EXTENSIONS:
        return detect_table(source, fields, start, _TABLE_EXTENSIONS[extension])
    if table := detect_unnamed_table(source, fields, start):
        return table
    if extension in _JSON_EXTENSIONS:
        return detect_json(source, fields, head, start)
    return detect_plain_text(source, fields, start)
