"""Rows from one block of an indexed file, or from a whole file."""

import itertools
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from typing import IO, Any

from pegasus_jax.data.files.fields import Fields, to_texts
from pegasus_jax.data.files.index import FileIndex, index_source, is_pipe
from pegasus_jax.data.files.records import BadRow, RawRecord, Row, Unreadable
from pegasus_jax.data.files.source import Source, open_source
from pegasus_jax.errors import UserError
from pegasus_jax.paths import Path, is_remote


def read_block(index: FileIndex, block: int, skip: int = 0) -> Generator[Row | BadRow, None, None]:
    """The records of a block after the first `skip`, bad ones included."""
    with open_source(Path(index.path), index.path) as source:
        # In a bucket, the fingerprint would triple the requests that a block costs.
        if source.size != index.size or not (
            is_remote(index.path) or source.fingerprint() == index.fingerprint
        ):
            raise _changed(index)
        source.gzipped, source.encoding = index.gzipped, index.encoding
        yield from _rows(source, index, block, skip, index.counts[block])


def read_file(path: Path, fields: Fields) -> Iterator[Row | BadRow]:
    """Every record of a file or pipe. Damage to the file as a whole is raised before the first."""
    if is_pipe(path):
        with path.open("rb") as pipe:
            yield from read_pipe(pipe, str(path), fields)
    else:
        with open_source(path, str(path)) as source:
            yield from _read_source(source, fields)


def read_standard_input(fields: Fields) -> Iterator[Row | BadRow]:
    return read_pipe(sys.stdin.buffer, "standard input", fields)


def read_pipe(pipe: IO[Any], name: str, fields: Fields) -> Iterator[Row | BadRow]:
    # The encoding may show only in the last byte, and a pipe cannot be read twice.
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        with open_source(Path(copy.name), name) as source:
            yield from _read_source(source, fields)


def _read_source(source: Source, fields: Fields) -> Iterator[Row | BadRow]:
    index = index_source(source, fields)
    if index.counts:
        yield from _rows(source, index, 0, 0, sum(index.counts))


def _rows(
    source: Source, index: FileIndex, block: int, start: int, stop: int
) -> Iterator[Row | BadRow]:
    records = index.format.split(source, index.offsets[block], index.lines[block])
    position = start
    for record in itertools.islice(records, start, stop):
        yield _row(record, index)
        position += 1
    if position < stop:
        raise _changed(index)


def _row(record: RawRecord, index: FileIndex) -> Row | BadRow:
    try:
        values = index.format.parse(record.readable_content(), index.encoding)
        return Row(to_texts(values, index.format.names, index.kind, index.encoding), record.line)
    except Unreadable as cause:
        return BadRow(f"{index.path}, {index.format.counts_in} {record.line}: {cause}.")


def _changed(index: FileIndex) -> UserError:
    return UserError(
        f"{index.path} has changed since it was first read. Restore it, or start a new run."
    )
