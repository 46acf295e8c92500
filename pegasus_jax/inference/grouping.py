"""Rows that get one summary together."""

import itertools
import operator
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from pegasus_jax.data.readers import BadRow, Row
from pegasus_jax.data.readers.reading import KeptFields, KeptRow
from pegasus_jax.data.readers.turns import as_line, as_name
from pegasus_jax.errors import RunError
from pegasus_jax.text.window import MOST_CHARACTERS

Read = Callable[[KeptFields], Iterator[KeptRow]]  # Of one file.

# SQLite keeps on disk, in a file without a name, what does not fit its small cache.
_TABLE = "CREATE TABLE rows (key TEXT, content BLOB); CREATE INDEX by_key ON rows (key)"
_BY_GROUP = """SELECT coalesce((SELECT min(rowid) FROM rows WHERE key = own.key), rowid) AS first,
    content FROM rows AS own ORDER BY first, rowid"""


@dataclass(frozen=True)
class Grouping:
    is_by_field: bool  # Which is the first of those that are kept. Else all rows are one group.

    def rows(self, files: Iterable[tuple[str, Read]], fields: KeptFields) -> Iterator[KeptRow]:
        """One for each group, where its first stood, with each source among its values.

        The other kept fields become lists. A bad row stays apart.
        """
        wanted = replace(fields, with_speaker=True)
        try:
            with closing(sqlite3.connect("")) as store:
                store.executescript(_TABLE)
                for name, read in files:
                    keyed = (self._keyed(name, *each, fields.keep) for each in read(wanted))
                    store.executemany("INSERT INTO rows VALUES (?, ?)", keyed)
                for _, own in itertools.groupby(store.execute(_BY_GROUP), operator.itemgetter(0)):
                    yield self._joined(pickle.loads(content) for _, content in own)
        except sqlite3.OperationalError as error:
            raise RunError(
                f"Cannot sort the rows into groups: {error}. Set TMPDIR to a folder that has room "
                "for twice the input's text."
            ) from None

    def _keyed(
        self, name: str, row: Row | BadRow, values: list[Any], keep: Sequence[str]
    ) -> tuple[str | None, bytes]:
        kept, speaker = values[: len(keep)], "".join(map(as_name, values[len(keep) :]))
        key = as_name(kept[0]) if self.is_by_field else "all"
        if isinstance(row, Row) and not key:
            row = BadRow(f"{name}, row {row.line}: field {keep[0]!r} names no group.")
        if isinstance(row, Row) and speaker:
            row = replace(row, values=(as_line(speaker, row.values[0]),))
        conversation = name if speaker else None
        return key if isinstance(row, Row) else None, pickle.dumps((row, kept, conversation))

    def _joined(self, members: Iterator[tuple[Any, list[Any], str | None]]) -> KeptRow:
        sources: dict[str | int, list[str]] = {}  # The turns of one file are one source.
        size, all_kept = 0, []
        for row, kept, conversation in members:
            all_kept.append(kept)
            if isinstance(row, Row) and (size := size + len(row.values[0]) + 1) <= MOST_CHARACTERS:
                sources.setdefault(conversation or len(all_kept), []).append(row.values[0])
        own: list[Any] = list(map(list, zip(*all_kept, strict=True)))
        own[: self.is_by_field] = all_kept[0][: self.is_by_field]
        if size > MOST_CHARACTERS:
            what = f"The group {own[0]!r}" if self.is_by_field else "The input"
            row = BadRow(f"{what} is over the limit of {MOST_CHARACTERS:,} characters.")
        elif isinstance(row, Row):
            row = Row(tuple(map("\n".join, sources.values())), row.line)
        return row, own
