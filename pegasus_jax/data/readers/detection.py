"""Which format a file has: by its content where that is telling, else by its name."""

import codecs
import os
import re

from pegasus_jax.data.readers import columns, json_files, plain_text, tables, tf_examples
from pegasus_jax.data.readers.fields import Fields
from pegasus_jax.data.readers.formats import Detected, Format, choose_fields
from pegasus_jax.data.readers.open_file import BLANKS, CHUNK_BYTES, EXPORT, OpenFile
from pegasus_jax.errors import UserError

FORMATS: tuple[type[Format], ...] = (
    *(json_files.JsonLines, json_files.JsonValues, json_files.JsonObject, json_files.Conversation),
    *(tables.Table, tables.Sheet, columns.Parquet, columns.Arrow),
    *(plain_text.PlainText, plain_text.Aligned, plain_text.Paired),
    *(tf_examples.TfRecord, tf_examples.ArrayRecord),
)
_SPREADSHEET = re.compile(
    rb"(?s)PK\x03\x04.*?(xl/|opendocument\.spread)|\xd0\xcf\x11\xe0"  # The last is Excel 97.
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
# The extension may be followed by a shard's number and by that of its compression.
_EXTENSION = re.compile(
    r"\.([a-z]+)(?:[-_.]\d+(?:-of-\d+)?)?(?:\.(?:gz|bz2|xz|zstd?))?(?:-\d+-of-\d+)?$"
)
_LINES_EXTENSIONS = ("jsonl", "ndjson", "jsonlines")
_TABLE_EXTENSIONS = {"csv": ",", "tsv": "\t", "tab": "\t"}
_BINARY_EXTENSIONS = ("parquet", "tfrecord", "tfrecords", "arrow", "xlsx")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\]\s*$')


def detect(source: OpenFile, fields: Fields) -> Detected:
    """Also sets the source's compression and encoding."""
    head = source.binary().read(CHUNK_BYTES)
    # One TFRecord file in 65,536 begins with the same two bytes as gzip.
    head = head if tf_examples.is_tfrecord(head) else source.unpack()
    if tf_examples.is_tfrecord(head):
        return choose_fields(Detected(tf_examples.TfRecord(())), source, fields)
    if head.startswith(tf_examples.RIEGELI):
        return choose_fields(Detected(tf_examples.ArrayRecord(())), source, fields)
    if head.startswith((b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return columns.detect_columns(source, fields, head)
    if _SPREADSHEET.match(head):
        return tables.detect_sheet(source, fields)
    source.take_as_text(head, fields.encoding)
    return _detect_text_format(source, fields)


def is_named_as_records(name: str) -> bool:
    return _extension(name) in ("json", *_LINES_EXTENSIONS, *_TABLE_EXTENSIONS, *_BINARY_EXTENSIONS)


def _extension(name: str) -> str:
    match = _EXTENSION.search(os.path.basename(name).lower())
    return match[1] if match else ""


def _detect_text_format(source: OpenFile, fields: Fields) -> Detected:
    extension = _extension(source.name)
    head = next(source.chunks(0), b"")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    head = head[start:]

    if in_two_folders := plain_text.Paired.asked_by(fields):
        return Detected(in_two_folders)
    if plain_text.partner_of(source.name):
        return choose_fields(Detected(plain_text.Aligned((), fields.encoding)), source, fields)
    if not any(chunk.strip(BLANKS) for chunk in source.chunks(start)):
        return Detected(json_files.JsonLines(()), start)
    if not _JSON_START.match(head):
        if extension in _BINARY_EXTENSIONS:
            raise UserError(
                f"{source.name} is named as {extension} but does not begin as that does. Copy it "
                "again, or give it the extension of its real format."
            )
        if len(_CONTROL.findall(head)) > 2 + len(head) // 30:
            raise UserError(f"{source.name} is binary, or needs --encoding. {EXPORT}")
        if extension in _TABLE_EXTENSIONS:
            return tables.detect_table(source, fields, start, _TABLE_EXTENSIONS[extension])
        if table := tables.detect_unnamed_table(source, fields, start):
            return table
        if extension not in ("json", *_LINES_EXTENSIONS):
            return plain_text.detect_plain_text(source, fields, start)
    return json_files.detect_json(source, fields, head, start, extension in _LINES_EXTENSIONS)
