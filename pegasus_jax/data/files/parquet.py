"""Parquet. A block is a row group, and an offset is a row group's number."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pegasus_jax import paths
from pegasus_jax.data.files.fields import Fields
from pegasus_jax.data.files.formats import BLOCK_BYTES, BLOCK_RECORDS, Block, Detected, Format
from pegasus_jax.data.files.records import MAX_RECORD_BYTES, TOO_LARGE, RawRecord, Unreadable
from pegasus_jax.data.files.source import Source
from pegasus_jax.errors import UserError


@dataclass(frozen=True)
class Parquet(Format):
    key = "parquet"
    counts_in = "record"

    def describe(self) -> str:
        return "Parquet"

    def blocks(self, source: Source, offset: int, line: int) -> Iterator[Block]:
        with _open(source) as file:
            for group in range(file.num_row_groups):
                if count := file.metadata.row_group(group).num_rows:
                    yield Block(group, line, count)
                    line += count

    def split(self, source: Source, offset: int, line: int) -> Iterator[RawRecord]:
        with _open(source) as file:
            for group in range(offset, file.num_row_groups):
                metadata = file.metadata.row_group(group)
                rows_in_a_block = BLOCK_BYTES * metadata.num_rows // (metadata.total_byte_size + 1)
                batch_size = min(max(1, rows_in_a_block), BLOCK_RECORDS)
                for batch in file.iter_batches(batch_size, [group], self.names, use_threads=False):
                    columns = [batch.column(name) for name in self.names]
                    for row in range(batch.num_rows):
                        yield RawRecord(group, line, (columns, row))
                        line += 1

    def parse(self, content: tuple[list[Any], int], encoding: str) -> list[Any]:
        columns, row = content
        values = []
        for name, column in zip(self.names, columns, strict=True):
            try:
                values.append(column[row].as_py())
            except UnicodeDecodeError:
                raise Unreadable(f"field {name!r} is not valid UTF-8") from None
        if _byte_size(values) > MAX_RECORD_BYTES:
            raise Unreadable(TOO_LARGE)
        return values


def detect_parquet(source: Source, fields: Fields) -> Detected:
    with _open(source) as file:
        present = file.schema_arrow.names
    if names := fields.find(present):
        return Detected(Parquet(names))
    raise fields.not_found(source.name, present)


def _byte_size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_byte_size, value))
    if isinstance(value, str):
        return len(value.encode())
    return len(value) if isinstance(value, bytes) else 0


class _StandardFile(io.RawIOBase):
    """pyarrow wants more of the file protocol than TensorFlow's gs:// files have."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._path = file, paths.Path(name)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with paths.plain_errors(self._path):
            return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()


@contextmanager
def _open(source: Source) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        file: Any = source.binary()
        if source.gzipped:  # Parquet is read from its end.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source.binary(), file)
        try:
            # Without a buffer size, pyarrow loads a row group's whole column at once.
            yield pyarrow.parquet.ParquetFile(
                _StandardFile(file, source.name),
                buffer_size=BLOCK_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except paths.StorageError:
            raise
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"Cannot read {source.name} as Parquet ({str(error).strip()}). If it is cut short "
                "or damaged, copy it again."
            ) from None
