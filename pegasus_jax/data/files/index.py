"""All that one pass over a file finds out: its format, its encoding and its blocks."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pegasus_jax.data.files.detection import detect
from pegasus_jax.data.files.encoding import UTF_8, WIDE_ENCODINGS, EncodingCensus
from pegasus_jax.data.files.fields import Fields, Kind
from pegasus_jax.data.files.formats import Format
from pegasus_jax.data.files.json_files import JsonLines, JsonValues
from pegasus_jax.data.files.parquet import Parquet
from pegasus_jax.data.files.plain_text import PlainText
from pegasus_jax.data.files.source import Source, open_source
from pegasus_jax.data.files.tables import Table
from pegasus_jax.data.files.tfrecord import TfRecord
from pegasus_jax.errors import UserError, require
from pegasus_jax.paths import Path

_VERSION = 1
_FORMATS: tuple[type[Format], ...] = (JsonLines, JsonValues, Parquet, PlainText, Table, TfRecord)


@dataclass(frozen=True)
class FileIndex:
    path: str
    size: int
    fingerprint: str
    gzipped: bool
    encoding: str
    kind: Kind
    format: Format
    # For each block: where its first record is, and how many it has.
    offsets: tuple[int, ...]
    lines: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def seekable(self) -> bool:
        return _is_seekable(self)

    @property
    def description(self) -> str:
        if not self.counts:
            return "no records"
        traits = [self.format.describe()]
        traits += [self.encoding] * (self.encoding != UTF_8) + ["gzip"] * self.gzipped
        if isinstance(self.format, PlainText):
            return ", ".join(traits)
        noun = "field" if self.kind == "text" else "fields"
        return f"{', '.join(traits)}; {noun} {' and '.join(self.format.names)}"

    def is_current(self) -> bool:
        """Whether the file still has the size, start and end that it was indexed with."""
        try:
            with open_source(Path(self.path), self.path) as source:
                return source.size == self.size and source.fingerprint() == self.fingerprint
        except UserError:
            return False

    def to_json(self) -> dict[str, Any]:
        options = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self.format).items()
        }
        return vars(self) | {
            "version": _VERSION,
            "format": {"key": self.format.key, **options},
            "offsets": _differences(self.offsets),
            "lines": _differences(self.lines),
            "counts": list(self.counts),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FileIndex":
        values = dict(stored)
        require(
            values.pop("version") == _VERSION,
            f"The index of {stored.get('path')} is from a newer pegasus-jax. Upgrade to read it.",
        )
        options: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["format"].items()
        }
        format_class = {known.key: known for known in _FORMATS}[options.pop("key")]
        values.update(
            format=format_class(**options),
            offsets=tuple(itertools.accumulate(stored["offsets"])),
            lines=tuple(itertools.accumulate(stored["lines"])),
            counts=tuple(stored["counts"]),
        )
        return cls(**values)


def index_file(path: Path, fields: Fields) -> FileIndex:
    require(
        not is_pipe(path),
        f"{path} is a pipe or a device, and this data is read more than once. Save it to a file.",
    )
    with open_source(path, str(path)) as source:
        return index_source(source, fields)


def index_source(source: Source, fields: Fields) -> FileIndex:
    (file_format, offset, line), is_encoding_certain = detect(source, fields)
    source.census = None if is_encoding_certain else EncodingCensus()
    blocks = file_format.blocks(source, offset, line)
    if not _is_seekable(source) and (first := next(blocks, None)):
        blocks = iter([first._replace(records=first.records + sum(it.records for it in blocks))])
    offsets, lines, counts = tuple(zip(*blocks, strict=True)) or ((), (), ())
    if source.census:
        source.encoding, source.census = source.census.verdict(), None
    return FileIndex(
        path=source.name,
        size=source.size,
        fingerprint=source.fingerprint(),
        gzipped=source.gzipped,
        encoding=source.encoding,
        kind=fields.kind,
        format=file_format,
        offsets=offsets,
        lines=lines,
        counts=counts,
    )


def is_pipe(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _is_seekable(file: Source | FileIndex) -> bool:
    return not file.gzipped and file.encoding not in WIDE_ENCODINGS


def _differences(rising: Sequence[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise([0, *rising])]
