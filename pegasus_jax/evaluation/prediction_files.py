"""Predictions as any tool saves them, joined with their references and with each other."""

import ast
import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pegasus_jax.data.readers import Fields, Row
from pegasus_jax.data.readers.fields import Kind, NoSuchField, column_of, fold, to_texts
from pegasus_jax.data.readers.folders import data_files
from pegasus_jax.data.readers.formats import Format
from pegasus_jax.data.readers.index import is_pipe
from pegasus_jax.data.readers.plain_text import PlainText
from pegasus_jax.data.readers.reading import KeptFields, copy_of, read_kept
from pegasus_jax.data.readers.records import Unreadable, doubts_of, good_rows, warn_of_doubts
from pegasus_jax.data.readers.turns import as_name
from pegasus_jax.errors import UserError, require
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.spool import spooled

log = logging.getLogger(__name__)

_SEVERAL = "references"  # In any other field, a list is the lines of one text.
_PREDICTIONS = "prediction", "generated_summary", "generated_text", "summary_text", "hypothesis"
_REFERENCES = "reference", _SEVERAL, "target", "highlights", "abstract"
_DOCUMENTS, _KEYS = ("document", "article"), ("id", "index")


@dataclasses.dataclass(frozen=True)
class Reading:
    """Where the texts are. A field that is not named has a usual name."""

    reference_files: Sequence[str] = ()
    prediction_field: str | None = None
    reference_fields: Sequence[str] = ()
    input_field: str | None = None
    encoding: str | None = None


@dataclasses.dataclass(frozen=True)
class FileRow(Prediction):
    alternatives: tuple[str, ...] = ()  # To the reference.
    id: str | None = None

    @property
    def references(self) -> tuple[str, ...]:
        return self.reference, *self.alternatives


class _Record(NamedTuple):
    prediction: str
    references: tuple[str, ...]
    document: str | None
    keys: dict[str, str]


def read_rows(name: paths.PathLike, reading: Reading) -> Collection[FileRow]:
    # In a file of its own, `summary` is whichever side that file holds.
    is_alone, others = not reading.reference_files, ("summary",) * bool(reading.reference_files)
    written = (reading.prediction_field,) if reading.prediction_field else _PREDICTIONS + others
    wanted = tuple(reading.reference_fields) or _REFERENCES + others
    records = spooled(_records(name, reading, written, wanted if is_alone else ()))
    require(bool(records), f"{name} has no rows. Give it a prediction in each.")
    for other in reading.reference_files:
        theirs = list(_records(other, reading, (), wanted))
        records = spooled(_joined(records, theirs, (str(name), other)))
    if 0 < (lacking := sum(each.document is None for each in records)) < len(records):
        log.warning(
            "%d of %d rows have no document, so the scores that need one are left out.",
            *(lacking, len(records)),
        )
    return spooled(
        FileRow(
            index, x.prediction, x.references[0], x.document, x.references[1:], x.keys.get("id")
        )
        for index, x in enumerate(records)
    )


def in_order_of(
    ours: Sequence[Hashable],
    theirs: Sequence[Hashable],
    names: tuple[str, str],
    what: Callable[[Any], str],
) -> list[int]:
    """Where each of our keys is among theirs. Equal ones are paired in their order."""
    for (one, other), (name, lacking) in ((ours, theirs), names), ((theirs, ours), names[::-1]):
        if extra := collections.Counter(one) - collections.Counter(other):
            raise UserError(
                f"{name} has {extra.total():,} example(s) that {lacking} lacks, such as "
                f"{what(next(iter(extra)))}. Give files of the same examples."
            )
    places = collections.defaultdict[Hashable, list[int]](list)
    for place in reversed(range(len(theirs))):
        places[theirs[place]].append(place)
    return [places[key].pop() for key in ours]


def squeezed(text: str) -> str:
    """Two tools' copies of a text may differ in their spaces."""
    return "".join(text.split())


def _joined(
    ours: Collection[_Record], theirs: Sequence[_Record], names: tuple[str, str]
) -> Iterator[_Record]:
    order: Sequence[int] = range(len(theirs))
    if key := next((k for k in _KEYS if all(k in x.keys for x in (*ours, *theirs))), None):
        keys = ([each.keys[key] for each in side] for side in (ours, theirs))
        order = in_order_of(next(keys), next(keys), names, lambda value: f"{key} {value[:60]!r}")
    require(
        len(ours) == len(theirs),
        f"{names[0]} has {len(ours):,} rows, and {names[1]} has {len(theirs):,}. Give the same "
        "examples in the same order, or an `id` in both.",
    )
    for number, (own, other) in enumerate(zip(ours, (theirs[at] for at in order), strict=True), 1):
        require(
            not (own.document and other.document)
            or squeezed(own.document) == squeezed(other.document),
            f"Row {number:,} of {names[0]} has another document than its row in {names[1]}. Give "
            "the same examples in the same order, or an `id` in both.",
        )
        document = own.document or other.document
        references = own.references + other.references
        yield _Record(own.prediction, references, document, other.keys | own.keys)


@dataclasses.dataclass(frozen=True)
class _Wanted(KeptFields):
    """The first field that a file has of each group. It must have one of each that is `needed`."""

    needed: tuple[tuple[str, ...], ...] = ()
    optional: tuple[tuple[str, ...], ...] = ()

    def with_nested(self, record: Mapping[str, Any]) -> list[str]:
        asked = (name for group in (*self.needed, *self.optional) for name in group)
        return [*record, *(name for name in asked if column_of(name, record))]

    def find(self, names: Sequence[str]) -> tuple[str, ...] | None:
        """The first comes twice: as the row's text, and as it was stored."""
        needed = [_first_of(group, names) for group in self.needed]
        optional = (_first_of(group, names) for group in self.optional)
        return (needed[0], *needed, *filter(None, optional)) if all(needed) else None

    def not_found(self, file_name: str, names: Sequence[str]) -> UserError:
        absent = " or ".join(repr(x[0]) for x in self.needed if not _first_of(x, names))
        remedy = "Name the two with --prediction-field and --reference-field."
        return NoSuchField.of(file_name, f"field {absent or 'to score'}", names, remedy)


def _first_of(group: Sequence[str], names: Sequence[str]) -> str:
    return next((found[0] for each in group if (found := Fields("text", each).find(names))), "")


def _records(
    name: paths.PathLike, reading: Reading, written: tuple[str, ...], wanted: tuple[str, ...]
) -> Iterator[_Record]:
    """`written` and `wanted` name the prediction and the references, if it is to give them."""
    references = [(each,) for each in wanted] if reading.reference_fields else [wanted]
    documents = (reading.input_field,) if reading.input_field else _DOCUMENTS
    needed = tuple(filter(None, (written, *references)))
    fields = _Wanted(
        "document",
        text_unit="line",
        encoding=reading.encoding,
        needed=needed,
        optional=(documents, *zip(_KEYS)),
    )
    for file in data_files(name):
        counts = collections.Counter[str]()
        for place, values in _values(paths.Path(file), fields):
            try:
                first = values[: bool(written)]
                prediction = _text(*first[0], "document") if first else ""
                own = [x for each in values[len(first) : len(needed)] for x in _references(*each)]
            except Unreadable as cause:
                raise UserError(f"{place}: {cause}. Mend or remove that row.") from None
            rest, document = dict(values[len(needed) :]), None
            with contextlib.suppress(Unreadable, KeyError):
                document = _text(field := _first_of(documents, list(rest)), rest[field], "pair")
            keys = {fold(k): as_name(x) for k, x in rest.items() if fold(k) in _KEYS and as_name(x)}
            is_joined = any(_is_a_list_of_lines(*x) for x in values[len(first) : len(needed)])
            counts.update(["records", *doubts_of(Row((prediction, *own), 0, is_joined))])
            yield _Record(prediction, tuple(own), document, keys)
        warn_of_doubts(file, counts)


def _values(file: paths.Path, fields: _Wanted) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Each row's place, and the names and values of its fields."""
    layouts: list[Format] = []
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(copy_of(file.open("rb"))) if is_pipe(file) else file
        line = 0
        for row, kept in read_kept(path, fields, lambda _, x: layouts.append(x), str(file)):
            (row,), layout = good_rows([row], None), layouts[0]
            if not isinstance(layout, PlainText):
                values = list(zip(layout.names[1:], kept, strict=True))
                yield f"{file}, {layout.counts_in} {row.line}", values
                continue
            if len(fields.needed) > 1:
                raise fields.not_found(str(file), [])
            while (line := line + 1) <= row.line:  # A blank line is an empty prediction.
                yield f"{file}, line {line}", [("text", row.values[0] * (line == row.line))]
            line = row.line


def _references(field: str, value: Any) -> list[str]:
    if fold(field) != _SEVERAL:
        return [_text(field, value, "pair")]
    if isinstance(value, str) and value.startswith("["):  # A table holds a list as text.
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            value = ast.literal_eval(value)
    several = value if isinstance(value, list) and value else [value]
    return [_text(field, each, "pair") for each in several]


def _is_a_list_of_lines(field: str, value: Any) -> bool:
    return fold(field) != _SEVERAL and isinstance(value, list) and len(value) > 1


def _text(field: str, value: Any, kind: Kind) -> str:
    return to_texts([value], [field], kind, None)[0]
