"""Saves a table as JSON Lines, so that the readers, and resuming, know only files."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from pegasus_jax.data.readers.folders import is_only_a_split
from pegasus_jax.errors import WrongArgument, require
from pegasus_jax.runtime.typed import Table

_FOLDER_PREFIX = "pegasus-jax-table-"
_ROWS_AT_A_TIME = 4096


class SavedTable(str):
    """The path of a private copy, which is removed when nothing holds this object any longer."""


def saved(table: Any, name: str) -> SavedTable:
    """A file with the `name` of its keyword, or a folder for a dictionary of tables by split."""
    folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX)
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


def is_saved(location: Any) -> bool:
    """Of a setting's value. Such a path is another in every call."""
    return f"/{_FOLDER_PREFIX}" in str(location)


def _write(table: Any, name: str, file: str) -> None:
    if isinstance(table, str | bytes | Mapping) or not isinstance(table, Table):
        raise WrongArgument(f"{name} is a {type(table).__name__}. {Table.__doc__} will do.")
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
    """What is no text must not pass for it, nor differ from one call to the next."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes) and (text := value.decode(errors="replace")).encode() == value:
        return text
    return dict(value) if isinstance(value, Mapping) else {"type": type(value).__name__}
