"""Which fields to take from a record, and what counts as text in them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pegasus_jax.data.readers import turns
from pegasus_jax.data.readers.open_file import decode
from pegasus_jax.data.readers.records import MAX_RECORD_BYTES, TOO_LARGE, Unreadable
from pegasus_jax.errors import UserError, require, suggest

# A null "text" is empty, and pre-training drops it. A null "document" is a bad row.
Kind = Literal["text", "document", "pair", "scored"]
SINGLE = ("text", "document")

TEXT_UNITS = ("auto", "file", "line", "paragraph")
_PAIRS = (
    ("document", "summary"),
    ("inputs", "targets"),
    ("input", "target"),
    ("article", "highlights"),
    ("article", "abstract"),
    ("text", "summary"),
    ("text", "headline"),
    ("documents", "tldr"),
    ("description", "abstract"),
    ("email_body", "subject_line"),
    *((name, "summary") for name in ("article", "content", "body")),
    ("source", "target"),
)
_RARER_PAIRS = ("src", "tgt"), *((name, "summary") for name in turns.CONVERSATIONS)
_TEXTS = (
    *("text", "document", "inputs", "input", "article", "documents", "email_body"),
    *("content", "body"),
)
# Beside a body these may be a teaser, a count, a publisher or a picture.
_DOUBTFUL_TEXTS = "description", *turns.CONVERSATIONS, "source", "src"
_REMEDIES = {
    **dict.fromkeys(SINGLE, "Name the field that holds the text with --input-field."),
    "pair": "Name the document with --input-field and the summary with --target-field.",
}
_TYPE_NAMES = {bool: "true or false", int: "a number", float: "a number", dict: "an object"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoSuchField(UserError):
    """The file can be read, but not for what was asked."""

    @classmethod
    def of(cls, file_name: str, lacks: str, names: Sequence[str], remedy: str) -> "NoSuchField":
        listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
        return cls(f"{file_name} has no {lacks}. Its fields are: {listed}. {remedy}")


@dataclass(frozen=True)
class Fields:
    """What to take from each record."""

    kind: Kind
    input_field: str | None = None
    target_field: str | None = None
    text_unit: str = "auto"
    encoding: str | None = None
    preferred: tuple[str, ...] = ()  # A checkpoint's document and summary, where a file has them.

    def __post_init__(self) -> None:
        unit = self.text_unit
        require(unit in TEXT_UNITS, f"There is no text unit {unit!r}. {suggest(unit, TEXT_UNITS)}")
        try:
            "".encode(self.encoding or "ascii")
        except LookupError:
            raise UserError(
                f"There is no encoding {self.encoding!r}. Give --encoding one of Python's names, "
                "such as cp1250, mac_roman or shift_jis."
            ) from None

    def with_nested(self, record: Mapping[str, Any]) -> list[str]:
        """Its fields, and those that were asked for and lie inside one, as meta.title does."""
        asked = filter(None, (self.input_field, self.target_field))
        own = (name for name in self.preferred if _may_hold(record, name))
        return [*record, *(each for each in (*asked, *own) if column_of(each, record))]

    def find(self, names: Sequence[str]) -> tuple[str, ...] | None:
        """The wanted fields, spelled as they are in `names`."""
        present = {fold(name): name for name in reversed(names) if name}
        named = self.input_field, self.target_field
        own_document, own_summary = (
            given or (own if fold(own) in present and own not in named else None)
            for given, own in zip(named, self.preferred or ("", ""), strict=True)
        )
        # Half of the checkpoint's pair may be another data set's title or publisher.
        is_meant = (
            self.input_field
            or own_summary
            or fold(own_document or "") not in ("description", "source")
        )
        document = own_document if is_meant else None
        summary = own_summary if document or not all(self.preferred) else self.target_field
        candidates = [*_pairs(document, summary), *_pairs(own_document, own_summary)]
        if self.kind in SINGLE:  # The document that the same row would give in a pair.
            usual = [pair for pair in candidates if pair not in _RARER_PAIRS]
            in_turn = [*usual, *zip(_TEXTS), *candidates, *zip(_DOUBTFUL_TEXTS)]
            candidates = [(document,)] if document else in_turn
        for wanted in candidates:
            if all(fold(name) in present for name in wanted):
                found = tuple(name if name in names else present[fold(name)] for name in wanted)
                return found[:1] if self.kind in SINGLE else found
        return None

    def not_found(self, file_name: str, names: Sequence[str]) -> UserError:
        present = {fold(name) for name in names}
        named = (self.input_field, self.target_field)
        absent = [repr(name) for name in named if name and fold(name) not in present]
        lacks = f"field {' or '.join(absent)}" if absent else "fields with the usual names"
        return NoSuchField.of(file_name, lacks, names, _REMEDIES[self.kind])


def _pairs(document: str | None, summary: str | None) -> Sequence[tuple[str, ...]]:
    known = [*_PAIRS, *_RARER_PAIRS]
    if document and summary:
        return [(document, summary)]
    if document:
        pairs = sorted(known, key=lambda pair: pair[0] != fold(document))
        return [(document, name) for _, name in pairs if name != fold(document)]
    if summary:
        partners = [name for name, usual in known if usual == fold(summary)]
        partners = [name for name in partners if name != "source"]
        names = *partners, *_TEXTS, *_DOUBTFUL_TEXTS
        return [(name, summary) for name in names if name != fold(summary)]
    return known


def _may_hold(record: Mapping[str, Any], name: str) -> bool:
    """Judged by each list's first item, since one record stands for its file."""
    try:
        look_up(record, re.sub(r"\.\d+(?=\.|$)", ".0", name))
    except Unreadable:
        return bool(name) and record.get(column_of(name, record)) is None
    return True


def column_of(name: str, names: Iterable[str]) -> str:
    """The one of `names` that is this field, or that it lies in. Empty if there is none."""
    outer = (each for each in names if f"{fold(name)}.".startswith(f"{fold(each)}."))
    return max(outer, key=lambda each: (each == name, len(fold(each))), default="")


def look_up(record: Any, name: str) -> Any:
    """A dot leads into an object, or with a number from 0 into a list."""
    rest = name
    while isinstance(record, dict | list):
        members = record if isinstance(record, dict) else {str(i): x for i, x in enumerate(record)}
        if not (key := rest if rest in members else column_of(rest, members)):
            break
        if fold(key) == fold(rest):
            return members[key]
        record, rest = members[key], rest.split(".", key.count(".") + 1)[-1]
    raise Unreadable(f"field {name!r} is missing")


def to_texts(
    values: Sequence[Any], names: Sequence[str], kind: Kind, encoding: str | None
) -> tuple[str, ...]:
    """The values of one record as clean text, if they are what this kind of data needs."""
    texts: list[str] = []
    for value, name in zip(values, names, strict=True):
        if is_null(value) and kind != "text":
            raise Unreadable(f"field {name!r} is null")
        text = "" if is_null(value) else _to_text(value, name, encoding)
        is_blank, is_prediction = not text or text.isspace(), kind == "scored" and not texts
        if is_blank and kind not in SINGLE and not is_prediction:
            raise Unreadable(f"field {name!r} is empty")
        texts.append("" if is_blank else text)
    if sum(map(len, texts)) > MAX_RECORD_BYTES:
        raise Unreadable(TOO_LARGE)
    return tuple(texts)


def is_null(value: Any) -> bool:
    """pandas writes NaN where a value is absent."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _to_text(value: Any, name: str, encoding: str | None) -> str:
    if isinstance(value := turns.as_turns(value), list):
        if value and all(isinstance(item, dict) for item in value):
            return "\n".join(filter(None, (_turn_as_line(item, name, encoding) for item in value)))
        if not all(isinstance(item, str | bytes) for item in value):
            raise Unreadable(f"field {name!r} is a list of something other than text or turns")
        return "\n".join(_to_text(item, name, encoding) for item in value)
    if isinstance(value, bytes):
        value = decode(value, encoding, f"field {name!r}")
    elif not isinstance(value, str):
        found = _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")
        raise Unreadable(f"field {name!r} is {found}, not text")
    else:
        value = whole_characters(value)
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def _turn_as_line(turn: Mapping[str, Any], name: str, encoding: str | None) -> str:
    speaker, speech = turns.speaker_and_speech(turn, name)
    speech = "" if is_null(speech) else _to_text(speech, name, encoding)
    return whole_characters(turns.as_line(speaker, speech))


def whole_characters(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()  # Faster than a search.
    except UnicodeEncodeError:  # A JSON escape for half an emoji, left by cutting a string.
        return _SURROGATE.sub("\ufffd", text)
    return text


def fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())
