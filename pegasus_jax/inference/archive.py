"""The rows of a batch job, which reads them more than once."""

import collections
import functools
import hashlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from pegasus_jax.data.readers import BadRow, Row
from pegasus_jax.data.readers.detection import is_named_as_records
from pegasus_jax.data.readers.fields import NoSuchField, whole_characters
from pegasus_jax.data.readers.folders import why_unreadable
from pegasus_jax.data.readers.index import is_pipe
from pegasus_jax.data.readers.reading import KeptFields, KeptRow, field_reporter, read_kept
from pegasus_jax.data.readers.records import bad_row_error, doubts_of, warn_of_doubts
from pegasus_jax.errors import UserError, require
from pegasus_jax.inference.documents import STANDARD_INPUT, list_files
from pegasus_jax.inference.grouping import Grouping
from pegasus_jax.runtime import paths

_MARK_BYTES = 8
_CHANGED = "The input has changed while the job ran. Restore it, and run the same command again."


class InputFiles(list[paths.Path]):
    """The files to read."""

    def __init__(self, files: Sequence[str], left_out: Sequence[str]) -> None:
        super().__init__(map(paths.Path, files))
        self.left_out = left_out


def find_files(names: Sequence[str]) -> InputFiles:
    remedy = "--out reads its input more than once, so it takes no pipe. Name the files to read."
    require(bool(names) and STANDARD_INPUT not in names, remedy)
    files = InputFiles(*list_files(names))
    require(not any(map(is_pipe, files)), remedy)
    return files


class Archive:
    """Reads everything once, so that a bad row is refused before any time goes into decoding."""

    def __init__(
        self,
        files: InputFiles,
        fields: KeptFields,
        skip_bad_rows: bool,
        grouping: Grouping | None = None,
    ) -> None:
        self._files, self._fields, self._report = files, fields, field_reporter()
        self._grouping = grouping
        self._marks = tempfile.TemporaryFile()  # noqa: SIM115
        sha, counts = hashlib.sha256(), collections.Counter[str]()
        for row, kept in self._read():
            if isinstance(row, BadRow) and not skip_bad_rows:
                raise bad_row_error(row)
            counts.update(["records", *(doubts_of(row) if isinstance(row, Row) else ["bad"])])
            sha.update(mark := _mark(row, kept))
            self._marks.write(mark)
        warn_of_doubts("The input", counts)
        self.counts = {"rows": counts["records"], "bad_rows": counts["bad"]}  # What --json prints.
        self.counts |= {"skipped_files": len(files.left_out)} if files.left_out else {}
        self.digest = sha.hexdigest()

    def narrowest_mode(self, folder: paths.PathLike) -> int:
        """For a file in `folder` that holds these rows or their summaries."""
        return paths.narrowest_mode(self._files, folder)

    def rows(self) -> Iterator[KeptRow]:
        """The same ones again, or an error in place of the first that differs."""
        self._marks.seek(0)
        for row, kept in self._read():
            require(self._marks.read(_MARK_BYTES) == _mark(row, kept), _CHANGED)
            yield row, kept
        require(not self._marks.read(1), _CHANGED)

    def _read(self) -> Iterator[KeptRow]:
        readers = [(str(file), functools.partial(self._read_file, file)) for file in self._files]
        if self._grouping:
            return self._grouping.rows(readers, self._fields)
        return itertools.chain.from_iterable(read(self._fields) for _, read in readers)

    def _read_file(self, file: paths.Path, fields: KeptFields) -> Iterator[KeptRow]:
        """A file that cannot be opened is one bad row, and so is a document that cannot be read."""
        name, rows = str(file), read_kept(file, fields, self._report)
        kept = [whole_characters(name) if each == "file" else None for each in fields.keep]
        if not paths.is_readable(name):
            yield BadRow(why_unreadable(name)), kept
            return
        try:
            first = list(itertools.islice(rows, 1))
        except UserError as error:
            if isinstance(error, NoSuchField) or is_named_as_records(name):
                raise
            first = [(BadRow(str(error)), kept)]
        yield from itertools.chain(first, rows)


def _mark(row: Row | BadRow, kept: list[Any]) -> bytes:
    """Without the file's name and format, so that the same rows may come from elsewhere."""
    text = "\0".join(row.values) if isinstance(row, Row) else ""
    content = f"{isinstance(row, Row)}{kept!r}{text}".encode()
    return hashlib.sha256(content).digest()[:_MARK_BYTES]
