"""Sentence splitting that remembers what stood between the sentences.

sentencex knows the stops and abbreviations of each language. It also keeps whole whatever stands
between two quotes or brackets, or after a list's marker, so that one stray mark can join a page.
So it is shown a copy of the text without those marks, which are placed afterwards.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import regex
import sentencex

from pegasus_jax.text.lines import LIST_MARKER, block_ends
from pegasus_jax.text.words import language_code

# sentencex takes time quadratic in a paragraph's quotes, so long texts go to it in sections.
_SECTION_CHARACTERS = 50_000

# A quoted title, or speech in Chinese or Japanese: short, and closed as it was opened.
_ASCII_QUOTATION = re.compile(r'"(?<!\S")\w[^".?!]{0,40}+[.?!][^"]{0,40}[^\W\d]"')
_OTHER_QUOTATION = re.compile(
    r""" “[^“”.?!]{0,40}+[.?!][^“”]{0,40}\w” | “[^“”。！？]{0,200}+[。！？][^“”]{0,200}+”
    |「[^「」]{0,200}+」 | 『[^『』]{0,200}+』 | （[^（）]{0,200}+） | 《[^《》]{0,200}+》 """,
    re.VERBOSE,
)
_INNER_STOP = re.compile(r"[.?!。！？](?=\W*+\w)")
# Also the wide spaces: one of them between a capital and a full stop makes sentencex panic.
_MARK = re.compile(
    r"""["'`‘’‚‛“”„‟«»‹›(\[{<（「」『』《》\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]
    (?!(?<=\w['’])\w)  # But for an apostrophe,
    (?!(?<=\()(?<![:;].)[^()]{0,200}+(?<![.?!])\) | (?<=\[)[^][]{0,200}+\])  # or a short aside.""",
    re.VERBOSE,
)
# French and tokenized text put a space before them.
_CLOSERS = re.compile(
    r"""(?:["'’”»)\]）」』》]|[“‘«‹›](?!\w)|[^\S\n](?:''?|[’”»)\]]|-rrb-|-RRB-)(?!\w))*"""
)
_SPACED_QUOTATION = re.compile(r'("(?<!\S") [^"]*+)(?<= )"')
# Punctuation, or a Japanese or Korean particle, that ties a quotation to what follows.
_GOES_ON = re.compile(r"\s*+[,;:，、]|[.?!。とをがのにへ가-힣]|は(?!い)|って|など|なんて")
_SMALL_LETTER = regex.compile(r"\s*+\p{Ll}")

# A short word before the stop may be an abbreviation.
_LETTER_AFTER_STOP = re.compile(r"[.?!](?<=\w{3}[\w ].)\s++([^\W\d])")
_OPENING = 600  # Characters.
# Tokenizers leave an abbreviation its full stop, or most do.
_TOKENIZED_STOP = re.compile(r"\.(?<=[^. ]{2} \.)(?<!\b[md]r \.)(?<!mrs \.)(?=\s[^.])")
# Thai has no full stop. A space ends a sentence, but also sets off names, numbers and clauses.
_THAI_END = re.compile(
    r"[ก-์](?=\s++(?!ๆ|และ|หรือ|ซึ่ง|เพื่อ(?!น)|โดย|เพราะ|จึง)(?: ?ๆ ?|[ก-์]){8})"
    r"(?<![ๆฯ])(?<!ว่า|คือ|และ)(?<!เช่น|หรือ)(?<!ได้แก่)"
)
_SHORTEST_THAI_SENTENCE = 12


class Sentence(NamedTuple):
    before: str  # A space, one or more newlines, or nothing, as between Chinese sentences.
    text: str


def split_sentences(text: str, language: str = "en") -> list[Sentence]:
    text = text.strip().replace("\r\n", "\n")
    sentences = []
    gap = " "
    for segment in _mended(text, language):
        body = segment.strip()
        if not body:
            gap += segment
            continue
        start = segment.index(body[0])
        gap += segment[:start]
        sentences.append(Sentence(gap if gap == " " else separator(gap), body))
        gap = segment[start + len(body) :]
    return sentences


def whole_sentences(text: str, most: int, language: str, *, is_broken_off: bool) -> str:
    """The first so many, without a last one that was broken off before its end."""
    kept = split_sentences(text, language)
    # Only more text shows whether a stop ends a sentence, and none shows it of the point in 3.5.
    goes_on = len(split_sentences(f"{text} Smith left", language)) == len(kept)
    if is_broken_off and (goes_on or re.search(r"\d\.$", text)):
        kept = kept[:-1]
    return "".join(itertools.chain.from_iterable(kept[:most])).strip()


def separator(whitespace: str) -> str:
    return "\n" * whitespace.count("\n") or (" " if whitespace else "")


def _segments(text: str, language: str) -> Iterator[str]:
    start, size = 0, _SECTION_CHARACTERS
    while start + size < len(text):
        # The last segment may be incomplete, so the next section starts with it.
        whole = sentencex.segment(language, text[start : start + size])[:-1]
        yield from whole
        start += sum(map(len, whole))
        size = _SECTION_CHARACTERS if whole else 2 * size
    yield from sentencex.segment(language, text[start:])


def _mended(text: str, language: str) -> Iterator[str]:
    language, is_cased = language_code(language), _is_cased(text)
    view = _without_marks(text)
    stops = [stop.end() for stop in _TOKENIZED_STOP.finditer(view)]
    if not is_cased:
        view = _awaiting_a_capital(language).sub("X", view)
    ends = [0, *block_ends(text, is_cased)]
    for start, end in itertools.pairwise(ends):
        stops += _inner_stops(view[start:end], language, start)
    # With a space on each side, only its turn tells a closing quote from an opening one.
    quoted = _SPACED_QUOTATION.sub(r"\1”", text) if ' " ' in text else text
    for stop in stops:
        end = _CLOSERS.match(quoted, stop).end()  # type: ignore[union-attr]
        # Blanking the quote in "...and so" makes sentencex end a sentence there.
        is_plain = end == stop and not text[end].islower()
        if is_plain or not _goes_on(text, end, is_cased or text[stop - 1] != "."):
            ends.append(end)
    if "า" in text or "เ" in text:  # Thai's commonest vowels, found faster than any pattern.
        ends += _thai_ends(text)
    return (text[start:end] for start, end in itertools.pairwise(sorted(set(ends))))


def _without_marks(text: str) -> str:
    """Of the same length, so that a place in one is that place in the other."""
    text = _ASCII_QUOTATION.sub(_without_inner_stops, text)
    if not text.isascii():
        text = _OTHER_QUOTATION.sub(_without_inner_stops, text)
    text = _MARK.sub(" ", text).replace("\n", " ")
    return text.replace("Ms. ", "Ms_ ")  # sentencex lacks this title.


def _without_inner_stops(quotation: re.Match[str]) -> str:
    return _INNER_STOP.sub("_", quotation[0])


def _is_cased(text: str) -> bool:
    """Whether its first sentences begin with capitals."""
    letters = [text.lstrip("\"'“‘„`( ")[:1], *_LETTER_AFTER_STOP.findall(text, 0, _OPENING)]
    return sum(map(str.isupper, letters)) >= sum(map(str.islower, letters))


@functools.cache
def _awaiting_a_capital(language: str) -> regex.Pattern[str]:
    """The characters before which sentencex ends no sentence, though it would at a capital."""
    after_full_stop = len(sentencex.segment(language, "wwww wwww. wwww wwww")) == 1
    # Not after an ellipsis, or an ordinal number, which is "3." in German and elsewhere.
    stop = r"[.?!](?<!\b\d\d?\.|\. ?\.)" if after_full_stop else "[?!]"
    return regex.compile(rf"{stop}\s++\K[\p{{Ll}}\d-]")


def _inner_stops(block: str, language: str, start: int) -> list[int]:
    stops = []
    for segment in _segments(block, language):
        # sentencex would leave the rest of a list whole, and takes "1." for a sentence.
        if marker := LIST_MARKER.match(segment):
            start += marker.end()
        for part in _segments(segment[marker.end() :], language) if marker else (segment,):
            if body := part.rstrip():
                stops.append(start + len(body))
            start += len(part)
    return stops[:-1]


def _goes_on(text: str, end: int, by_small_letter: bool) -> bool:
    """Whether the sentence goes on after a closing quote or bracket, as in: "Why?" she asked."""
    return bool(_GOES_ON.match(text, end) or (by_small_letter and _SMALL_LETTER.match(text, end)))


def _thai_ends(text: str) -> Iterator[int]:
    start = 0
    for letter in _THAI_END.finditer(text):
        if letter.end() - start >= _SHORTEST_THAI_SENTENCE:
            yield (start := letter.end())
