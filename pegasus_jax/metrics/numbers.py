"""The numbers in a text, by their values: "$4m", "4 million" and "four million" are one."""

import dataclasses
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex
import text_to_num

_SPELLED_IN = frozenset(("de", "en", "es", "fr", "it", "nl", "pt"))  # What text2num reads.
_ONE = Decimal(1)
# Powers of ten.
_SUFFIXES = {"k": 3, "b": 9, "bn": 9, "mrd": 9, "tn": 12}
_SUFFIXES |= dict.fromkeys(("m", "mm", "mn", "mln", "mio"), 6)
_SCALES = {
    "hundred": 2,
    "thousand": 3,
    "million": 6,
    "billion": 9,
    "trillion": 12,
    "万": 4,
    "亿": 8,
}
_POWERS = _SUFFIXES | _SCALES
_SCALE = regex.compile(rf"(?i)(?:-|\s{{0,9}})((?:{'|'.join(_POWERS)})(?![a-zß-ÿ])|\p{{L}}+)")
# The first has thousands set apart.
_DIGITS = regex.compile(
    r"(?<![A-Za-z\d])(?:\d{1,3}(?P<apart>[,.'’ \xa0\u202f])\d{3}(?:(?P=apart)\d{3}){0,6}(?!\d)"
    r"|\d{1,30}+)(?:[.,]\d{1,30}+(?![.,]\d))?"
)
# Such text is in lower case, and has a space after the comma.
_TOKENIZED_DIGITS = regex.compile(_DIGITS.pattern.replace("<apart>", "<apart>, |"))
_RANGE = re.compile(r"\s?(?:[-–/]|to|and|or)\s?\D?")
_CURRENCY = regex.compile(r"\p{Sc} ?", regex.REVERSE)
_TOKEN = regex.compile(r"\p{L}+|[^\p{L}\p{Cs}\s-]+")


class Number(NamedTuple):
    start: int
    end: int
    values: frozenset[Decimal]  # What it may mean: "4m" is a length too.
    is_spelled: bool = False


def numbers_in(text: str, language: str) -> list[Number]:
    found: list[Number] = []
    for bare in sorted([*_in_digits(text, language), *_in_words(text, language)]):
        last = found[-1] if found else None
        if last and bare.start < last.end:  # Its "million".
            continue
        number, scale = _scaled(bare, text, language)
        if last and scale > 1 and _RANGE.fullmatch(text, last.end, number.start):
            found[-1] = last._replace(values=last.values | {x * scale for x in last.values})
        found.append(number)
    return found


def _in_digits(text: str, language: str) -> Iterator[Number]:
    for match in (_TOKENIZED_DIGITS if text.islower() else _DIGITS).finditer(text):
        apart = match["apart"] or ""
        whole = match[0].replace(apart, "")
        readings = {whole}
        if apart in (".", ",") and len(whole) == len(match[0]) - 1 and whole.isdecimal():
            is_english = language == "en"  # Elsewhere 1,234 and 1.234 may each be either.
            readings = {match[0] if apart == "." else whole} if is_english else {match[0], whole}
        elif apart.endswith(" "):  # It may be a list.
            readings |= set(match[0].split(apart))
        yield Number(
            match.start(), match.end(), frozenset(Decimal(x.replace(",", ".")) for x in readings)
        )


@dataclasses.dataclass
class _Word(text_to_num.Token):
    word: str

    def text(self) -> str:
        return self.word


def _in_words(text: str, language: str) -> Iterator[Number]:
    if language not in _SPELLED_IN:
        return
    words = list(_TOKEN.finditer(text))
    for found in text_to_num.find_numbers([_Word(word[0]) for word in words], language, 0):
        start, end = words[found.start].start(), words[found.end - 1].end()
        if language == "en" and text[end - 1] in "sS":  # "Thousands" is no amount.
            continue
        is_halved = text[max(start - 7, 0) : start].lower() == "half a "
        value = Decimal(str(found.value)) / (1 + is_halved)
        yield Number(start - 7 * is_halved, end, frozenset([value]), is_spelled=True)


def _scaled(number: Number, text: str, language: str) -> tuple[Number, Decimal]:
    """With the "million" or "m" that follows it."""
    if not (match := _SCALE.match(text, number.end)):
        return number, _ONE
    if (word := match[1].lower()) in _POWERS:
        scale = _ONE.scaleb(_POWERS[word])
    else:
        own = (min(each.values) for each in _in_words(word, language))
        scale = next((value for value in own if value in (10**3, 10**6, 10**9, 10**12)), _ONE)
    if scale == 1:
        return number, _ONE
    values = frozenset(value * scale for value in number.values)
    if word in _SUFFIXES and not _CURRENCY.match(text, 0, number.start):
        values |= number.values
    return number._replace(end=match.end(), values=values), scale
