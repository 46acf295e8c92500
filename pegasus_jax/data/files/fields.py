"""Which fields to take from a record, and what counts as text in them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pegasus_jax.data.files.encoding import decode
from pegasus_jax.data.files.records import Unreadable
from pegasus_jax.errors import UserError, suggest

Kind = Literal["text", "pair", "scored"]

TEXT_UNITS = ("auto", "file", "line", "paragraph")
_PAIRS = (
    ("document", "summary"),
    ("inputs", "targets"),
    ("input", "target"),
    ("source", "target"),
    ("article", "highlights"),
    ("article", "abstract"),
    ("text", "summary"),
    ("text", "headline"),
    ("documents", "tldr"),
    ("description", "abstract"),
    ("email_body", "subject_line"),
)
# `description` and `source` come last: beside a body they are a teaser and a publisher.
_TEXTS = (
    *("text", "document", "inputs", "input", "article", "documents", "email_body"),
    *("content", "body", "description", "source"),
)
_REMEDIES = {
    "text": "Name the field that holds the text with --input-field.",
    "pair": "Name the document with --input-field and the summary with --target-field.",
    "scored": "Each record needs the fields 'prediction' and 'reference'.",
}
_TYPE_NAMES = {bool: "true or false", int: "a number", float: "a number", dict: "an object"}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Fields:
    """What to take from each record. Made by `text`, `pair` or `scored`."""

    kind: Kind
    input_field: str | None = None
    target_field: str | None = None
    text_unit: str = "auto"

    @classmethod
    def text(cls, input_field: str | None = None, text_unit: str = "auto") -> "Fields":
        if text_unit not in TEXT_UNITS:
            raise UserError(
                f"There is no text unit {text_unit!r}. {suggest(text_unit, TEXT_UNITS)}"
            )
        return cls("text", input_field, text_unit=text_unit)

    @classmethod
    def pair(cls, input_field: str | None = None, target_field: str | None = None) -> "Fields":
        return cls("pair", input_field, target_field)

    @classmethod
    def scored(cls) -> "Fields":
        return cls("scored", "prediction", "reference")

    def find(self, names: Sequence[str]) -> tuple[str, ...] | None:
        """The wanted fields, spelled as they are in `names`."""
        present = {_fold(name): name for name in reversed(names)}
        for wanted in self._candidates():
            if all(_fold(name) in present for name in wanted):
                return tuple(name if name in names else present[_fold(name)] for name in wanted)
        return None

    def not_found(self, file_name: str, names: Sequence[str]) -> UserError:
        present = {_fold(name) for name in names}
        named = (self.input_field, self.target_field)
        absent = [repr(name) for name in named if name and _fold(name) not in present]
        lacks = f"field {' or '.join(absent)}" if absent else "fields with the usual names"
        listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
        return UserError(
            f"{file_name} has no {lacks}. Its fields are: {listed}. {_REMEDIES[self.kind]}"
        )

    def _candidates(self) -> Sequence[tuple[str, ...]]:
        document, summary = self.input_field, self.target_field
        if self.kind == "text":
            return [(document,)] if document else [(name,) for name in _TEXTS]
        if document and summary:
            return [(document, summary)]
        if document:
            pairs = sorted(_PAIRS, key=lambda pair: pair[0] != _fold(document))
            return [(document, name) for _, name in pairs if name != _fold(document)]
        if summary:
            partners = [name for name, usual in _PAIRS if usual == _fold(summary)]
            return [(name, summary) for name in (*partners, *_TEXTS) if name != _fold(summary)]
        return _PAIRS


def look_up(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    for key, value in record.items():
        if _fold(key) == _fold(name):
            return value
    raise Unreadable(f"field {name!r} is missing")


def to_texts(
    values: Sequence[Any], names: Sequence[str], kind: Kind, encoding: str
) -> tuple[str, ...]:
    """The values of one record as clean text, if they are what this kind of data needs."""
    texts: list[str] = []
    for value, name in zip(values, names, strict=True):
        # pandas writes NaN where a value is absent.
        is_null = value is None or (isinstance(value, float) and math.isnan(value))
        if is_null and kind != "text":
            raise Unreadable(f"field {name!r} is null")
        text = "" if is_null else _to_text(value, name, encoding)
        if not text or text.isspace():
            is_prediction = kind == "scored" and not texts
            if kind != "text" and not is_prediction:
                raise Unreadable(f"field {name!r} is empty")
            text = ""
        texts.append(text)
    return tuple(texts)


def _to_text(value: Any, name: str, encoding: str) -> str:
    if isinstance(value, list):
        if not all(isinstance(item, str | bytes) for item in value):
            raise Unreadable(f"field {name!r} is a list of something other than text")
        return "\n".join(_to_text(item, name, encoding) for item in value)
    if isinstance(value, bytes):
        value = decode(value, encoding, f"field {name!r}")
    elif not isinstance(value, str):
        found = _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")
        raise Unreadable(f"field {name!r} is {found}, not text")
    elif not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:  # A JSON escape for half an emoji, left by cutting a string.
            value = _SURROGATE.sub("\ufffd", value)
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def _fold(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())
