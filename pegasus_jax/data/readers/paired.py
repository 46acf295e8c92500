"""Pairs in two folders: calls/7.txt is a document, and briefs/7.txt its summary."""

import collections
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pegasus_jax.data.readers.fields import Fields
from pegasus_jax.data.readers.formats import Format
from pegasus_jax.data.readers.open_file import OpenFile, open_source, warn_of_guesses
from pegasus_jax.data.readers.plain_text import PlainText
from pegasus_jax.data.readers.records import RawRecord
from pegasus_jax.errors import require, some_of
from pegasus_jax.runtime import paths

log = logging.getLogger(__name__)

_WHOLE_FILE = PlainText(("text",), "file")


@dataclasses.dataclass(frozen=True)
class Paired(Format):
    """Of a document's file. `names` are those of the two folders."""

    key, title, counts_in = "paired", "paired folders", "line"

    encoding: str | None = None  # If one was given.

    def partner(self, name: str) -> str:
        return _moved(name, *self.names)

    def split(self, source: OpenFile, offset: int, line: int) -> Iterator[RawRecord]:
        name = self.partner(source.name)
        with open_source(paths.Path(name), name) as other:
            other.choose_encoding(other.unpack(), self.encoding)
            empty = RawRecord(0, 1, b"")
            both = [(next(_WHOLE_FILE.split(f, 0, 1), empty), f.encoding) for f in (source, other)]
            warn_of_guesses({name: other.encoding})
        yield RawRecord(0, 1, both)

    def parse(self, content: Any, encoding: str | None) -> list[str]:
        return [_WHOLE_FILE.parse(text.readable_content(), its)[0] for text, its in content]


def in_paired_folders(files: list[str], fields: Fields, *, skip: bool) -> tuple[list[str], Fields]:
    """The documents' files and how to read them, if two neighbouring folders are named as fields.

    Otherwise what was given.
    """
    if not (folders := _two_folders(files, fields)):
        return files, fields
    given, above = set(files), os.path.commonpath(files)
    sides = {file: _side_of(os.path.relpath(file, above), folders) for file in files}
    documents, summaries = ([file for file in files if sides[file] == own] for own in folders)
    lonely = [file for file in documents if _moved(file, *folders) not in given]
    paired = [file for file in documents if _moved(file, *folders) in given]
    lonely += [file for file in summaries if _moved(file, *folders[::-1]) not in given]
    problem = f"No file of the same name is in the other folder for {some_of(lonely)}."
    require(not lonely or skip, f"{problem} Add it, or pass --skip-bad-rows to leave such out.")
    if lonely:
        _warn(f"{problem} They are left out.")
    if others := sorted(given - {*documents, *summaries}):
        _warn(f"In neither {' nor '.join(folders)}, and so left out: {some_of(others)}.")
    return paired, Fields("pair", *folders, "file", fields.encoding)


def paired_format(fields: Fields) -> Paired | None:
    """If these are the fields that `in_paired_folders` gives for two folders."""
    folders = str(fields.input_field), str(fields.target_field)
    is_paired = fields.kind == "pair" and fields.text_unit == "file"
    return Paired(folders, fields.encoding) if is_paired else None


@functools.cache  # Once, however often a split is opened.
def _warn(message: str) -> None:
    log.warning(message)


def _two_folders(files: Sequence[str], fields: Fields) -> tuple[str, str] | None:
    inside: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for folder in dict.fromkeys(file.rpartition("/")[0] for file in files):
        while folder:
            folder, _, name = folder.rpartition("/")
            singular = re.sub(r"(?i)ies$", "y", name).removesuffix("s")
            inside[folder] = {singular: name} | inside[folder] | {name: name}
    for names in inside.values():
        if (found := fields.find(list(names))) and names[found[0]] != names[found[1]]:
            return names[found[0]], names[found[1]]
    return None


def _side_of(file: str, folders: Sequence[str]) -> str | None:
    return next((name for name in reversed(file.split("/")[:-1]) if name in folders), None)


def _moved(file: str, folder: str, other: str) -> str:
    above, _, below = file.rpartition(f"/{folder}/")
    return f"{above}/{other}/{below}"
