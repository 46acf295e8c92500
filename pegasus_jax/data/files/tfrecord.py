"""TFRecord files of tf.train.Example, read without TensorFlow."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import google_crc32c
from google.protobuf import empty_pb2, message, unknown_fields

from pegasus_jax.data.files.fields import Fields, look_up
from pegasus_jax.data.files.formats import Detected, Format, choose_fields
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.data.files.source import Source
from pegasus_jax.errors import UserError

# A record is its length, the length's checksum, the data, and the data's checksum.
_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH.size + _CHECKSUM_BYTES


@dataclass(frozen=True)
class TfRecord(Format):
    key = "tfrecord"
    counts_in = "record"

    def describe(self) -> str:
        return "TFRecord"

    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        stream = source.binary(offset)
        while header := stream.read(_HEADER_BYTES):
            if not is_tfrecord(header):
                raise _damaged(source, line)
            size = _LENGTH.unpack_from(header)[0] + _CHECKSUM_BYTES
            unread = size - 1 if size > MAX_RECORD_BYTES else 0
            if unread:
                stream.seek(offset + _HEADER_BYTES + unread)
            content = stream.read(size - unread)
            if len(content) < size - unread:
                raise _damaged(source, line)
            yield RawRecord(offset, line, Unreadable(TOO_LARGE) if unread else content)
            offset, line = offset + _HEADER_BYTES + size, line + 1

    def parse(self, content: bytes, encoding: str) -> list[Any]:
        features = _features(content)
        return [_value(look_up(features, name), name) for name in self.names]


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEADER_BYTES and _has_valid_checksum(head[:_HEADER_BYTES])


def detect_tfrecord(source: Source, fields: Fields) -> Detected:
    return choose_fields(Detected(TfRecord(())), source, fields, _features)


def _damaged(source: Source, line: int) -> UserError:
    return UserError(f"{source.name} is cut short or damaged at record {line}. Copy it again.")


def _has_valid_checksum(checked: bytes) -> bool:
    crc = google_crc32c.value(checked[:-_CHECKSUM_BYTES])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return masked == int.from_bytes(checked[-_CHECKSUM_BYTES:], "little")


def _features(content: bytes) -> dict[str, bytes]:
    """Example.features (field 1) has a map (1) from a name (1) to a serialized Feature (2)."""
    if not _has_valid_checksum(content):
        raise Unreadable("the record is damaged: its checksum is wrong")
    entries = _field(b"".join(_field(content[:-_CHECKSUM_BYTES], 1)), 1)
    return {
        b"".join(_field(entry, 1)).decode(errors="replace"): b"".join(_field(entry, 2))
        for entry in entries
    }


def _value(feature: bytes, name: str) -> list[bytes] | None:
    """A Feature holds a list of bytes (field 1), floats (2) or integers (3)."""
    if bytes_list := _field(feature, 1):
        return _field(b"".join(bytes_list), 1)
    if feature:
        raise Unreadable(f"field {name!r} holds numbers, not text")
    return None


def _field(serialized: bytes, number: int) -> list[bytes]:
    """The values of one field of a message, whose schema would cost an import of TensorFlow."""
    try:
        present = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(serialized))
    except message.DecodeError:
        raise Unreadable("the record is not a tf.train.Example") from None
    return [it.data for it in present if it.field_number == number and isinstance(it.data, bytes)]
