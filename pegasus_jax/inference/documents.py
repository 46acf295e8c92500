"""The documents that summarize reads, from files and pipes."""

import collections
import contextlib
import queue
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from pegasus_jax.data.readers import BadRow, Fields, Row, folders, read_file
from pegasus_jax.data.readers.detection import is_named_as_records
from pegasus_jax.data.readers.index import is_pipe
from pegasus_jax.data.readers.reading import (
    KeptFields,
    Listener,
    copy_of,
    field_reporter,
    read_kept,
    read_live,
    read_pipe,
)
from pegasus_jax.data.readers.records import doubts_of, good_rows, warn_of_doubts
from pegasus_jax.errors import UserError, require
from pegasus_jax.inference.grouping import Grouping, Read
from pegasus_jax.inference.writer import Pause
from pegasus_jax.runtime import paths
from pegasus_jax.text.window import Document

STANDARD_INPUT = "-"
_READ_AHEAD = 64
_PAUSE_SECONDS = 0.2


def find_sources(names: Sequence[str]) -> list[str]:
    """Every file, so that a wrong name is refused before the model loads."""
    is_piped = bool(sys.stdin) and not sys.stdin.isatty()
    require(
        bool(sys.stdin) if STANDARD_INPUT in names else bool(names) or is_piped,
        "There is nothing to summarize. Name some files, or pipe text into the command.",
    )
    sources, _ = list_files(names or [STANDARD_INPUT])
    for source in sources:
        if source != STANDARD_INPUT and not paths.is_readable(source):
            raise UserError(
                f"{folders.why_unreadable(source)} Mend it, or pass --out FILE and "
                "--skip-bad-rows to record it and go on."
            )
    return sources


def list_files(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those to summarize, and those that are left out, which it names."""
    found = [([n], []) if n == STANDARD_INPUT else folders.find_documents(n) for n in names]
    files = [file for own, _ in found for file in own]
    left_out = sorted({file for _, others in found for file in others} - set(files))
    folders.report_left_out(left_out)
    return files, left_out


def read_documents(sources: Sequence[str], fields: Fields) -> Iterator[str | Pause]:
    report = field_reporter()
    for source in sources:
        if source == STANDARD_INPUT:
            given = sys.stdin.buffer, "standard input", fields, report
            if sys.stdin.buffer.seekable():
                yield from _texts(read_pipe(*given))
            else:
                yield from _with_pauses(_texts(read_live(*given)))
        elif is_pipe(path := paths.Path(source)):
            records = _read_named_pipe(source, fields, report)
            yield from _with_pauses(_file_texts(records, source, fields))
        else:
            yield from _file_texts(read_file(path, fields, report), source, fields)


def read_groups(
    sources: Sequence[str], fields: KeptFields, grouping: Grouping
) -> Iterator[tuple[Document, list[Any]]]:
    """Each group's sources, with what is kept of it."""
    report, counts = field_reporter(), collections.Counter[str]()

    def reader(source: str) -> tuple[str, Read]:
        name, path = "standard input" if source == STANDARD_INPUT else source, paths.Path(source)
        if source == STANDARD_INPUT:
            path = copies.enter_context(copy_of(sys.stdin.buffer))
        elif is_pipe(path):
            path = copies.enter_context(copy_of(copies.enter_context(path.open("rb"))))
        return name, lambda wanted: read_kept(path, wanted, report, name)

    with contextlib.ExitStack() as copies:
        for row, kept in grouping.rows(map(reader, sources), fields):
            for good in good_rows([row], skip=None):
                counts.update(["records", *doubts_of(good)])
                yield good.values, kept
    warn_of_doubts("The input", counts)


def _read_named_pipe(name: str, fields: Fields, listener: Listener) -> Iterator[Row | BadRow]:
    with open(name, "rb") as pipe:
        yield from read_live(pipe, name, fields, listener)


def _texts(records: Iterator[Row | BadRow]) -> Iterator[str]:
    return (row.values[0] for row in good_rows(records, skip=None))


def _file_texts(records: Iterator[Row | BadRow], name: str, fields: Fields) -> Iterator[str]:
    """Where a file is a document, an empty one is too, so that the lines still match the files."""
    texts = _texts(records)
    if fields.text_unit == "file" and not is_named_as_records(name):
        yield next(texts, "")
    yield from texts


def _with_pauses(texts: Iterator[str]) -> Iterator[str | Pause]:
    """Reads in a thread. Pauses go on while the pipe is idle, so other hosts do not time out."""
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        try:
            for text in texts:
                arrived.put(text)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = arrived.get(timeout=_PAUSE_SECONDS)
        except queue.Empty:
            yield Pause.PAUSE
            continue
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item
