"""Saved predictions, joined with their references."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from pegasus_jax.errors import UserError, require
from pegasus_jax.evaluation.prediction_records import (
    KEYS,
    SEVERAL,
    Names,
    Record,
    Wanted,
    read_records,
)
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import stable_hash
from pegasus_jax.runtime.spool import spooled
from pegasus_jax.text.words import split_words

log = logging.getLogger(__name__)

_PREDICTIONS = (
    *("prediction", "predictions", "generated_summary", "generated_text", "summary_text"),
    *("hypothesis", "output"),
)
_REFERENCES = "reference", "target", "highlights"
_DOCUMENTS_BESIDE_REFERENCES = "article", "text", "dialogue"


@dataclasses.dataclass(frozen=True)
class Places:
    """Where the texts are. A field that is not named has a usual name."""

    reference_files: Sequence[str] = ()
    prediction_field: str | None = None
    reference_fields: Sequence[str] = ()
    input_field: str | None = None
    encoding: str | None = None
    # By file, since several systems may share a pipe, which can be read only once.
    references: dict[str, list[Record]] = dataclasses.field(default_factory=dict, compare=False)

    def wanted(self, prediction: Names, references: Names, documents: Names = ()) -> Wanted:
        """The usual names, unless others were given. A side without any is not read."""
        given = self.prediction_field
        return Wanted(
            "scored",
            encoding=self.encoding,
            prediction=(given,) if given and prediction else prediction,
            references=(tuple(zip(self.reference_fields)) or (references,)) * bool(references),
            document=(self.input_field,) if self.input_field else ("document", *documents),
            hint=() if references else (*_REFERENCES, SEVERAL),
        )


@dataclasses.dataclass(frozen=True)
class FileRow(Prediction):
    alternatives: tuple[str, ...] = ()  # To the reference.
    keys: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def references(self) -> tuple[str, ...]:
        return self.reference, *self.alternatives


def read_rows(name: paths.PathLike, places: Places) -> Collection[FileRow]:
    ours = places.wanted(_PREDICTIONS, (*_REFERENCES, SEVERAL))
    if places.reference_files:  # In a file of its own, `summary` is whichever side that holds.
        ours = places.wanted((*_PREDICTIONS, "summary"), ())
    usual = *_REFERENCES, "summary", "abstract", SEVERAL
    theirs = places.wanted((), usual, _DOCUMENTS_BESIDE_REFERENCES)
    records = spooled(read_records(name, ours))
    require(bool(records), f"{name} has no rows. Give it a prediction in each.")
    for other in places.reference_files:
        if other not in places.references:
            places.references[other] = list(read_records(other, theirs))
        records = spooled(_joined(records, places.references[other], (str(name), other)))
    lacking = sum(each.document is None for each in records)
    require(
        lacking < len(records) or not places.input_field,
        f"No row has a document in the field {places.input_field!r}. Check --input-field.",
    )
    if 0 < lacking < len(records):
        log.warning(
            "%d of %d rows have no document, so the scores that need one are left out.",
            *(lacking, len(records)),
        )
    if places.reference_files and all(x.prediction == x.references[0] for x in records):
        log.warning("Every prediction of %s is its reference. Check --prediction-field.", name)
    return spooled(
        FileRow(index, x.prediction, x.references[0], x.document, x.references[1:], x.keys)
        for index, x in enumerate(records)
    )


def in_order_of(
    ours: Sequence[Hashable],
    theirs: Sequence[Hashable],
    names: tuple[str, str],
    what: Callable[[Any], str] = str,
) -> list[int]:
    """Where each of our keys is among theirs. Equal ones are paired in their order."""
    for (one, other), (name, lacking) in ((ours, theirs), names), ((theirs, ours), names[::-1]):
        if extra := collections.Counter(one) - collections.Counter(other):
            key = next(iter(extra))
            raise UserError(
                f"{name} has {extra.total():,} example(s) that {lacking} lacks, such as "
                f"{what(key)}{', repeated' * (key in other)}. Give files of the same examples."
            )
    by_key = collections.defaultdict[Hashable, list[int]](list)
    for place in reversed(range(len(theirs))):
        by_key[theirs[place]].append(place)
    return [by_key[key].pop() for key in ours]


@dataclasses.dataclass(frozen=True)
class Likeness:
    """Equal for two tools' copies of a text, which may differ in case, spaces and punctuation."""

    letters: int
    start: str = dataclasses.field(compare=False)

    @classmethod
    def of(cls, text: str) -> "Likeness":
        return cls(stable_hash("".join(split_words(text))), text[:60])

    def __repr__(self) -> str:
        return repr(self.start)


def _joined(
    ours: Collection[Record], theirs: Sequence[Record], names: tuple[str, str]
) -> Iterator[Record]:
    order = _order(ours, theirs, names)
    for number, (own, other) in enumerate(zip(ours, (theirs[at] for at in order), strict=True), 1):
        require(
            not (own.document and other.document)
            or Likeness.of(own.document) == Likeness.of(other.document),
            f"Row {number:,} of {names[0]} has another document than its row in {names[1]}. Give "
            "files of the same examples.",
        )
        document = own.document or other.document
        references = own.references + other.references
        yield Record(own.prediction, references, document, other.keys | own.keys)


def _order(ours: Collection[Record], theirs: Sequence[Record], names: tuple[str, str]) -> list[int]:
    """By the first thing that tells the examples apart in both files."""
    marks = [_marks(x, x.hint) for x in ours], [_marks(x, x.references[0]) for x in theirs]
    for kind in (*KEYS, "document", "reference"):
        keys = [[each.get(kind) for each in side] for side in marks]
        if not all(map(any, keys)):
            continue
        for name, own in zip(names, keys, strict=True):
            require(
                all(own) or kind not in KEYS,
                f"Row {1 + [*own, None].index(None):,} of {name} has no {kind}, by which the "
                "files are joined. Give it one.",
            )
        if all(map(all, keys)):
            log.info("%s and %s are joined by their %s.", *names, kind)
            return in_order_of(keys[0], keys[1], names, f"{kind} {{!r:.70}}".format)
    require(
        len(ours) == len(theirs),
        f"{names[0]} has {len(ours):,} rows, and {names[1]} has {len(theirs):,}. Give the same "
        "examples in the same order, or an `id` in both.",
    )
    level = logging.WARNING if any(x.keys for x in (*ours, *theirs)) else logging.INFO
    log.log(level, "%s and %s share no `id`, so they are joined in their order.", *names)
    return list(range(len(theirs)))


def _marks(record: Record, reference: str | None) -> dict[str, Hashable]:
    texts = {"document": record.document, "reference": reference}
    return {**record.keys, **{kind: Likeness.of(text) for kind, text in texts.items() if text}}
