"""Sentence splitting that remembers what stood between the sentences."""

from collections.abc import Iterator
from typing import NamedTuple

import sentencex

# sentencex takes time quadratic in a paragraph's quotes, so long texts go to it in sections.
_SECTION_CHARACTERS = 50_000


class Sentence(NamedTuple):
    before: str  # A space, one or more newlines, or nothing, as between Chinese sentences.
    text: str


def split_sentences(text: str, language: str = "en") -> list[Sentence]:
    sentences = []
    gap = " "
    for segment in _segments(text.strip().replace("\r\n", "\n"), language):
        body = segment.strip()
        if not body:
            gap += segment
            continue
        start = len(segment) - len(segment.lstrip())
        sentences.append(Sentence(separator(gap + segment[:start]), body))
        gap = segment[start + len(body) :]
    return sentences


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
