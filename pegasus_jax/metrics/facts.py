"""The numbers, dates and names in a summary that its document lacks. This needs no model."""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal

import regex
import simplemma
import stopwordsiso
from simplemma.strategies import DefaultDictionaryFactory
from simplemma.strategies.dictionaries.dictionary_factory import SUPPORTED_LANGUAGES

from pegasus_jax.metrics.numbers import Number, numbers_in
from pegasus_jax.text.words import language_code

Span = tuple[int, int]  # Of characters.

_WORD = regex.compile(r"(?:\p{L}\.){2,}|\p{L}[\p{L}\p{M}\d]*")
_OPENS_A_SENTENCE = regex.compile(r"""(?:^|[.?!:\n•…]|["“‘«(]|\s')[^\p{L}\d,;]*""", regex.REVERSE)
_AFTER_A_TITLE = regex.compile(r"\b(?:Mrs?|Ms|Dr|Prof|St|Sen|Rep|Gov|Gen)\. ", regex.REVERSE)
_NAMES_ONLY_WITH_CAPITALS = {"sat", "sun", "wed", "mar", "march", "may", "us", "who"}
_NOT_NAMES = frozenset(
    ("i", "mr", "mrs", "ms", "miss", "dr", "prof", "sir", "st", "unk", "lrb", "rrb")
)
_JOINERS = frozenset(("of", "and", "the", "for"))  # Which initials leave out.
_OF_A_PEOPLE = re.compile(r"(?:ian|ean|an|ese|t?ish|i)s?$")
_PLACE_ENDINGS = "", "a", "e", "o", "y", "ia", "ea", "ey", "ain", "tain", "land", "tland"
_PLACE_OF = {
    "german": "germany",
    "french": "france",
    "spanish": "spain",
    "polish": "poland",
    "irish": "ireland",
    "english": "england",
    "welsh": "wales",
    "dutch": "netherlands",
    "belgian": "belgium",
    "greek": "greece",
    "swiss": "switzerland",
    "danish": "denmark",
    "american": "us",
    "usa": "us",
    "british": "uk",
    "norwegian": "norway",
    "swedish": "sweden",
}
_CAPITALIZE_NOUNS = "de", "lb"

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_MONTH_OF = {"sept": 9} | {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, None)
}
_IN_FULL = {day[:length]: day for day in _WEEKDAYS.split() for length in (3, 4, 5)}
_IN_FULL |= {name: _MONTHS.split()[number - 1] for name, number in _MONTH_OF.items()}
_DATE_IN_DIGITS = re.compile(
    r"(?<![\d.])(?:\d{4}[-/](\d\d)[-/](\d\d)|(\d\d?)[./-](\d\d?)[./-]\d\d(?:\d\d)?)(?!\d)"
)
_MONTH = re.compile(rf"(?ai)\b(?:{'|'.join(_MONTH_OF)})\b")
_BY_A_MONTH = re.compile(r"(?i)(?:st|nd|rd|th)?(?: of)?\.? ")
_NEAR_A_MONTH = 20  # Characters, as in "from 3 to 5 March".
_AFTER_A_LETTER = re.compile(r"(?<=[A-Za-z])\d[\w.,]*")  # As in "Q3" and "USD4m".
# A list's marker, the minutes of "3:00", and the end of "2019-20".
_NO_FACT = re.compile(r"(?m)^ *\d\d?[.)] |:00\b|(?<=\b\d{4})[-–/]\d\d\b(?![-/])")
_DAY = re.compile(r"(?<!\d)\d\d?(?!\d)")

_ROUGHLY = regex.compile(
    r"(?i)\b(?:about|around|roughly|approximately|some|nearly|almost|over|under|up to|at least"
    r"|(?:more|less|fewer) than|close to) \p{Sc}? ?",
    regex.REVERSE,
)
_ROUGH_SHARE, _YEARS = Decimal("0.1"), (1800, 2100)
_ABOVE = "over", "more", "at least"
_IMPLIED = {"both": 2, "pair": 2, "couple": 2, "twice": 2, "dozen": 12, "decade": 10}


def unsupported_facts(summary: str, document: str, language: str = "en") -> list[Span]:
    known = _Document(document, language_code(language))
    numbers, spans = numbers_in(summary, known.language), list[Span]()
    names = (x for x in _names(summary, known) if not any(a <= x[0] < b for a, b, *_ in numbers))
    for start, end in sorted({*_numbers(numbers, summary, known), *names}):
        if spans and summary[spans[-1][1] : start] in ("", " ", "-"):  # One name of several words.
            start, end = spans[-1][0], max(spans.pop()[1], end)
        spans.append((start, end))
    return spans


class _Document:
    """Each kind of fact is gathered when a summary first has one."""

    def __init__(self, text: str, language: str) -> None:
        self.text, self.language = text, language

    @functools.cached_property
    def words(self) -> set[str]:
        spelled = set(_WORD.findall(self.text))
        if not self.text.islower():
            spelled -= _NAMES_ONLY_WITH_CAPITALS
        words = set(map(_folded, spelled))
        months = (_MONTHS.split()[month - 1] for month, _ in _dates_in_digits(self.text))
        return words | {_IN_FULL.get(word, word) for word in words}.union(months)

    @functools.cached_property
    def stems(self) -> set[str]:
        return {stem for word in self.words for stem in _stems(word, self.language)}

    @functools.cached_property
    def initials(self) -> str:
        """A capital for each word that begins with one, and a space for any other."""
        words = (word for word in _WORD.findall(self.text) if word.lower() not in _JOINERS)
        is_cased = not self.text.islower()
        return "".join(x[0].upper() if x[0].isupper() or not is_cased else " " for x in words)

    @functools.cached_property
    def values(self) -> set[Decimal]:
        in_names = numbers_in("; ".join(_AFTER_A_LETTER.findall(self.text)), self.language)
        stated = (each.values for each in (*self._numbers, *in_names))
        implied = (Decimal(value) for word, value in _IMPLIED.items() if word in self.words)
        dated = map(_parts_of, _DATE_IN_DIGITS.finditer(self.text))
        return set(itertools.chain(*stated, *dated, implied))

    @functools.cached_property
    def dates(self) -> set[tuple[int, int]]:
        """Months with their days."""
        found, names = set(_dates_in_digits(self.text)), list(_MONTH.finditer(self.text))
        starts = [name.start() for name in names]
        for day in (each for each in self._numbers if max(each.values) <= 31):
            at = bisect.bisect(starts, day.start)
            near = [x for x in names[max(at - 1, 0) : at + 1] if _gap(day, x) < _NEAR_A_MONTH]
            months = _months_beside(day, near, self.text) or list(map(_month_of, near))
            found |= {(month, int(min(day.values))) for month in months}
        return found

    @functools.cached_property
    def _numbers(self) -> list[Number]:
        return numbers_in(self.text, self.language)


def _numbers(numbers: Iterable[Number], summary: str, document: _Document) -> Iterator[Span]:
    dates = list(_DATE_IN_DIGITS.finditer(summary))
    yield from (date.span() for date in dates if not _is_dated(date, document))
    passed_over = [*dates, *_NO_FACT.finditer(summary)]
    for number in numbers:
        text = summary[number.start : number.end]
        is_passed_over = any(x.start() <= number.start < x.end() for x in passed_over)
        # "One of them" and "at first" count nothing.
        is_figure = not number.is_spelled or not (
            number.values <= {0, 1} or text.lower() == "second"
        )
        if is_figure and not is_passed_over and not _is_stated(number, summary, document):
            yield number.start, number.end


def _is_dated(date: re.Match[str], document: _Document) -> bool:
    readings, has_its_year = set(_dates_in_digits(date[0])), len(date[0]) > len("01.02.03")
    if has_its_year and max(_parts_of(date)) not in document.values:
        return False
    if document.language != "en":  # Whose months are not known.
        return any(day in document.values for _, day in readings) or date[0] in document.text
    return bool(readings & document.dates) or date[0] in document.text


def _parts_of(date: re.Match[str]) -> list[Decimal]:
    return list(map(Decimal, re.findall(r"\d+", date[0])))


def _is_stated(number: Number, summary: str, document: _Document) -> bool:
    is_a_day = _DAY.fullmatch(summary, number.start, number.end) and max(number.values) <= 31
    names = (name for name in _MONTH.finditer(summary) if name[0] != "may")
    if is_a_day and (months := _months_beside(number, names, summary)):
        return any((month, int(min(number.values))) in document.dates for month in months)
    if number.values & document.values:
        return True
    hedge = _ROUGHLY.match(summary, 0, number.start)
    pairs = itertools.product(number.values, document.values)
    return any(_is_rounded(*pair, hedge[0].lower() if hedge else "") for pair in pairs)


def _is_rounded(ours: Decimal, theirs: Decimal, hedge: str) -> bool:
    if not hedge:  # As "4.2 million" is 4,213,000.
        _, digits, exponent = ours.normalize().as_tuple()
        is_short = ours >= 10**6 and 1 < len(digits) < 4
        return is_short and 2 * abs(ours - theirs) <= Decimal(1).scaleb(int(exponent))
    if _YEARS[0] <= ours <= _YEARS[1] or (hedge.startswith(_ABOVE) and ours > theirs):
        return False
    return abs(ours - theirs) <= _ROUGH_SHARE * theirs


def _months_beside(day: Number, names: Iterable[re.Match[str]], text: str) -> list[int]:
    beside = ((x, min(x.end(), day.end), max(x.start(), day.start)) for x in names)
    return [_month_of(name) for name, *gap in beside if _BY_A_MONTH.fullmatch(text, *gap)]


def _gap(day: Number, name: re.Match[str]) -> int:
    return max(name.start() - day.end, day.start - name.end())


def _month_of(name: re.Match[str]) -> int:
    return _MONTH_OF[name[0].lower()]


def _dates_in_digits(text: str) -> Iterator[tuple[int, int]]:
    """Unless the year comes first, either number may be the month."""
    for date in _DATE_IN_DIGITS.finditer(text):
        one, other = (int(each) for each in date.groups() if each)
        readings = [(one, other)] if date[1] else [(one, other), (other, one)]
        yield from ((month, day) for month, day in readings if 1 <= month <= 12)


def _names(summary: str, document: _Document) -> Iterator[Span]:
    words, language = list(_WORD.finditer(summary)), document.language
    # In a headline, as in German, a capital shows nothing.
    has_small_words = any(len(word[0]) > 3 and word[0].islower() for word in words)
    capitals_tell = has_small_words and language not in _CAPITALIZE_NOUNS

    def is_name(word: regex.Match[str]) -> bool:
        text, before = word[0], (summary, 0, word.start())
        is_inside = _AFTER_A_TITLE.match(*before) or not _OPENS_A_SENTENCE.match(*before)
        if len(text) < 2 or _folded(text) in _NOT_NAMES:
            return False
        if text.lower() != text and (is_inside or text.isupper()) and capitals_tell:
            return True
        return (not text.islower() or summary.islower()) and _is_only_a_name(text, language)

    for is_a_name, group in itertools.groupby(words, is_name):
        run = list(group) if is_a_name else []
        initials = "".join(word[0][0] for word in run).lower()
        abbreviated = {
            at
            for start, stop in itertools.combinations(range(len(run) + 1), 2)
            if 1 < stop - start < 6 and _has_initials(document, initials[start:stop])
            for at in range(start, stop)
        }
        lacked = (x for at, x in enumerate(run) if at not in abbreviated)
        yield from (word.span() for word in lacked if not _is_mentioned(word[0], document))


def _has_initials(document: _Document, initials: str) -> bool:
    spelled = r"\.?".join(map(re.escape, initials.upper()))
    return initials in document.words and bool(re.search(rf"\b{spelled}\b", document.text))


def _is_mentioned(name: str, document: _Document) -> bool:
    word = _IN_FULL.get(_folded(name), _folded(name))
    if word in document.words or not document.stems.isdisjoint(_stems(word, document.language)):
        return True
    return name.isupper() and word.upper() in document.initials


def _stems(word: str, language: str) -> Iterator[str]:
    """Two forms of a name share one, as a people does with its place, but no two places do."""
    yield word.removesuffix("s") if len(word) > 3 else word
    if place := _PLACE_OF.get(word) or _PLACE_OF.get(word.removesuffix("s")):
        yield from _stems(place, language)
    if language != "en":
        if language in SUPPORTED_LANGUAGES:
            yield _folded(simplemma.lemmatize(word.capitalize(), language))
    elif len(stem := _OF_A_PEOPLE.sub("", word)) > 2 and stem != word:
        yield from (stem + end for end in _PLACE_ENDINGS)


def _is_only_a_name(word: str, language: str) -> bool:
    """By the dictionary, where its case does not tell."""
    small, capital = word.lower(), word.capitalize()
    if language not in SUPPORTED_LANGUAGES or small in stopwordsiso.stopwords(language):
        return False
    lemmas = _dictionary(language)
    if small == word.upper():  # A script without capitals.
        return False
    if language in _CAPITALIZE_NOUNS:
        return small not in lemmas and capital not in lemmas
    if small not in lemmas or not lemmas[small].islower():
        return len(word) > 2 and not (word.islower() and not word.isalpha())
    return word == capital and capital in lemmas


@functools.cache
def _dictionary(language: str) -> Mapping[str, str]:
    return DefaultDictionaryFactory().get_dictionary(language)


def _folded(word: str) -> str:
    """Without case, accents and full stops."""
    parts = unicodedata.normalize("NFKD", word.casefold().replace(".", ""))
    return parts if parts.isascii() else "".join(x for x in parts if not unicodedata.combining(x))
