"""The rows of a file of predictions or references, as any tool saves them."""

import ast
import collections
import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pegasus_jax.data.readers import Fields, Row
from pegasus_jax.data.readers.detection import detect
from pegasus_jax.data.readers.fields import Kind, NoSuchField, column_of, fold, to_texts
from pegasus_jax.data.readers.folders import data_files
from pegasus_jax.data.readers.formats import Format
from pegasus_jax.data.readers.index import is_pipe
from pegasus_jax.data.readers.open_file import open_source
from pegasus_jax.data.readers.plain_text import PlainText
from pegasus_jax.data.readers.reading import KeptFields, copy_of, read_kept
from pegasus_jax.data.readers.records import Unreadable, doubts_of, good_rows, warn_of_doubts
from pegasus_jax.data.readers.turns import as_name
from pegasus_jax.errors import UserError
from pegasus_jax.runtime import paths

log = logging.getLogger(__name__)

Names = tuple[str, ...]  # Of which the first that a file has is read.
Values = list[tuple[str, Any]]  # Each with its field's name.

SEVERAL = "references"  # In any other field, a list is the lines of one text.
KEYS = "id", "example_id", "doc_id", "index", "idx"
_QUOTED = re.compile(r""" '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" """, re.VERBOSE)
# NumPy prints no commas.
_PRINTED_LIST = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern}),?)+\s*\]", re.VERBOSE)


class Record(NamedTuple):
    prediction: str
    references: tuple[str, ...]
    document: str | None
    keys: dict[str, str]  # Those of KEYS that it has.
    hint: str | None = None  # A reference that serves only to tell which example it is.


@dataclasses.dataclass(frozen=True)
class Wanted(KeptFields):
    """A file must have a prediction and each reference, if any names are given for them."""

    prediction: Names = ()
    references: tuple[Names, ...] = ()
    document: Names = ()
    hint: Names = ()

    @property
    def needed(self) -> list[Names]:
        return list(filter(None, (self.prediction, *self.references)))

    @property
    def optional(self) -> list[Names]:
        return [self.document, self.hint, *zip(KEYS)]

    def with_nested(self, record: Mapping[str, Any]) -> list[str]:
        asked = (name for group in (*self.needed, *self.optional) for name in group)
        return [*record, *(name for name in asked if column_of(name, record))]

    def find(self, names: Sequence[str]) -> tuple[str, ...] | None:
        """The first comes twice: as the row's text, and as it was stored."""
        needed = [_first_of(group, names) for group in self.needed]
        others = [name for name in names if name not in needed]
        optional = (_first_of(group, others) for group in self.optional)
        return (needed[0], *needed, *filter(None, optional)) if all(needed) else None

    def not_found(self, file_name: str, names: Sequence[str]) -> UserError:
        absent = " or ".join(repr(x[0]) for x in self.needed if not _first_of(x, names))
        remedy = "Name the two with --prediction-field and --reference-field."
        return NoSuchField.of(file_name, f"field {absent or 'to score'}", names, remedy)


def _first_of(group: Names, names: Sequence[str]) -> str:
    return next((found[0] for each in group if (found := Fields("text", each).find(names))), "")


def read_records(name: paths.PathLike, wanted: Wanted) -> Iterator[Record]:
    """Plain text has a row in each line of one file, or in each of several files."""
    files, said = data_files(name), {"'prediction' and 'reference'"}  # That goes without saying.
    wanted = dataclasses.replace(wanted, text_unit="line" if len(files) == 1 else "file")
    for file in files:
        counts, split = collections.Counter[str](), len(wanted.needed)
        for place, values in _values(paths.Path(file), wanted):
            if (read := " and ".join(repr(field) for field, _ in values[:split])) not in said:
                said.add(read)
                log.info("Reading %s of %s.", read, file)
            try:
                record = _record(values[:split], dict(values[split:]), wanted)
            except Unreadable as cause:
                raise UserError(f"{place}: {cause}. Mend or remove that row.") from None
            lists = (x for k, x in values[bool(wanted.prediction) : split] if fold(k) != SEVERAL)
            is_joined = any(isinstance(each, list) and len(each) > 1 for each in lists)
            row = Row((record.prediction, *record.references), 0, is_joined)
            counts.update(["records", *doubts_of(row)])
            yield record
        warn_of_doubts(file, counts)


def _record(needed: Values, rest: dict[str, Any], wanted: Wanted) -> Record:
    def if_there(names: Names) -> str | None:
        with contextlib.suppress(Unreadable, KeyError):
            return _references([(field := _first_of(names, list(rest)), rest[field])])[0]
        return None

    prediction = _text(*needed.pop(0), "document") if wanted.prediction else ""
    keys = {fold(k): as_name(x) for k, x in rest.items() if fold(k) in KEYS and as_name(x)}
    references = _references(needed)
    return Record(prediction, references, if_there(wanted.document), keys, if_there(wanted.hint))


def _values(file: paths.Path, wanted: Wanted) -> Iterator[tuple[str, Values]]:
    """With each row's place."""
    layouts: list[Format] = []
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(copy_of(file.open("rb"))) if is_pipe(file) else file
        if len(wanted.needed) == 1 and not _has_fields(path, wanted):
            wanted = dataclasses.replace(wanted, kind="document")  # Which plain text can give.
        line = 0
        for found, kept in read_kept(path, wanted, lambda _, x: layouts.append(x), str(file)):
            (row,), layout = good_rows([found], None), layouts[0]
            if not isinstance(layout, PlainText):
                values = list(zip(layout.names[1:], kept, strict=True))
                yield f"{file}, {layout.counts_in} {row.line}", values
            elif wanted.text_unit == "file":
                yield str(file), [("text", row.values[0]), ("id", file.stem)]
            else:
                for number in range(line + 1, row.line + 1):  # A blank line is an empty text.
                    yield f"{file}, line {number}", [("text", row.values[0] * (number == row.line))]
                line = row.line


def _has_fields(path: paths.Path, wanted: Wanted) -> bool:
    with contextlib.suppress(UserError), open_source(path, str(path)) as source:
        return bool(detect(source, wanted))
    return False


def _references(fields: Values) -> tuple[str, ...]:
    """Some of several may be empty."""
    given = [(name, each) for name, value in fields for each in _alternatives(name, value)]
    kept = [pair for pair in given if _text(*pair, "text")] or given
    return tuple(_text(*pair, "pair") for pair in kept)


def _alternatives(field: str, value: Any) -> list[Any]:
    if fold(field) != SEVERAL:
        return [value]
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value):  # A table holds a list as text.
        with contextlib.suppress(ValueError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError):
            return list(map(ast.literal_eval, _QUOTED.findall(value)))
    return value if isinstance(value, list) and value else [value]


def _text(field: str, value: Any, kind: Kind) -> str:
    return to_texts([value], [field], kind, None)[0]
