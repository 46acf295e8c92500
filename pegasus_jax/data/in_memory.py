"""Saves a table as JSON Lines, so that the readers, and resuming, know only files."""

import json
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from pegasus_jax.data.config import TABLE_FOLDER
from pegasus_jax.data.readers.folders import is_only_a_split
from pegasus_jax.errors import WrongArgument, require
from pegasus_jax.runtime.typed import DataTable

_ROWS_AT_A_TIME = 4096


class SavedTable(str):
    """The path of a private copy, which is removed when nothing holds this object any longer."""


def saved(table: Any, name: str) -> SavedTable:
    """A file with the `name` of its keyword, or a folder for a dictionary of tables by split."""
    folder = tempfile.mkdtemp(prefix=TABLE_FOLDER)
    is_split = isinstance(table, Mapping)
    path = SavedTable(os.path.join(folder, name if is_split else f"{name}.jsonl"))
    weakref.finalize(path, shutil.rmtree, folder, ignore_errors=True)
    if not is_split:
        _write(table, name, path)
        return path
    require(bool(table), f"{name} is an empty dictionary. Give it a table for each split.")
    os.mkdir(path)
    for split, own in table.items():
        require(
            isinstance(split, str) and split.isidentifier() and is_only_a_split(split),
            f"{name} has the key {split!r}, which is not train, validation or test. Rename that "
            "split, or leave it out. A dictionary of columns becomes a table by pandas.DataFrame.",
        )
        _write(own, f"{name}[{split!r}]", os.path.join(path, f"{split}.jsonl"))
    return path


def are_files(data: Any, name: str) -> bool:
    """Refuses texts, which would pass for the names of files."""
    names = data if isinstance(data, list | tuple) else [data]
    if not (names and all(isinstance(each, str | os.PathLike) for each in names)):
        return False
    for each in map(os.fspath, names):
        is_a_name = len(each.split()) < 5 or re.search(r"/|\.\w+$", each) or os.path.exists(each)
        require(
            bool(is_a_name) and "\n" not in each,
            f"{name} has {each[:60]!r}, which is no file. Give texts as rows, such as "
            "[{'text': ...}] or [{'document': ..., 'summary': ...}].",
        )
    return True


def _write(table: Any, name: str, file: str) -> None:
    if isinstance(table, str | bytes | Mapping) or not isinstance(table, DataTable):
        raise WrongArgument(f"{name} is a {type(table).__name__}. {DataTable.__doc__} will do.")
    require(len(table) > 0, f"{name} has no rows. Give it at least one.")
    with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as lines:
        for number, row in enumerate(_rows(table, name), 1):
            if not isinstance(row, Mapping):
                raise WrongArgument(
                    f"Row {number:,} of {name} is a {type(row).__name__}. Give each row as a "
                    "dictionary, such as {'text': ...} or {'document': ..., 'summary': ...}, or "
                    "give a whole data frame."
                )
            fields = {str(key): value for key, value in row.items()}
            lines.write(json.dumps(fields, default=_as_json, skipkeys=True) + "\n")


def _rows(table: Any, name: str) -> Iterator[Any]:
    if hasattr(table, "with_format"):  # A Dataset may be set to give tensors, or some columns.
        yield from table if table.format["type"] == "custom" else table.with_format(None)
    elif hasattr(table, "iloc") and hasattr(table, "columns"):
        require(table.columns.is_unique, f"Two columns of {name} have one name. Rename one.")
        if named := [x for x in table.index.names if x is not None and x not in table.columns]:
            table = table.reset_index(named)
        for start in range(0, len(table), _ROWS_AT_A_TIME):
            rows = table.iloc[start : start + _ROWS_AT_A_TIME].astype(object)
            yield from rows.where(rows.notna(), None).to_dict("records")
    else:
        yield from table


def _as_json(value: Any) -> Any:
    """A date or an id is spelled as in a file. Nothing may differ from one call to the next."""
    if (kind := type(value).__name__) in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        text = value.decode(errors="replace")
        return text if text.encode() == value else {kind: zlib.crc32(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return {kind: None} if type(value).__str__ is object.__str__ else str(value)
