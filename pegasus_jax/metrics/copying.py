"""What a summary takes from its document: the fragments of Grusky, Naaman and Artzi (2018)."""

from collections.abc import Sequence
from typing import NamedTuple


class Fragment(NamedTuple):
    """A run of words that the summary and the document share."""

    start: int  # In the summary.
    source: int  # Its first place in the document.
    length: int


def longest_matches(summary: Sequence[str], document: Sequence[str]) -> list[Fragment]:
    """For each word of the summary, the longest run from there that the document has too."""
    places: dict[str, list[int]] = {word: [] for word in summary}
    for place, word in enumerate(document):
        if word in places:
            places[word].append(place)
    matches = []
    lengths: dict[int, int] = {}  # Of the runs from the current word, by place in the document.
    for start in reversed(range(len(summary))):
        lengths = {place: 1 + lengths.get(place + 1, 0) for place in places[summary[start]]}
        source = max(lengths, key=lengths.__getitem__, default=0)
        matches.append(Fragment(start, source, lengths.get(source, 0)))
    return matches[::-1]


def fragments(matches: Sequence[Fragment]) -> list[Fragment]:
    """From left to right, each longest match that starts after the one before has ended."""
    found, end = [], 0
    for match in matches:
        if match.length and match.start >= end:
            found.append(match)
            end = match.start + match.length
    return found


def coverage_and_density(matches: Sequence[Fragment]) -> tuple[float, float]:
    """The share of words in fragments, and the mean length of the fragment that a word is in."""
    lengths, words = [each.length for each in fragments(matches)], max(1, len(matches))
    return sum(lengths) / words, sum(length**2 for length in lengths) / words


def novel_ngrams(matches: Sequence[Fragment], n: int) -> tuple[int, int]:
    """How many of the summary's n-grams the document lacks, and how many there are."""
    count = max(0, len(matches) - n + 1)
    return sum(match.length < n for match in matches[:count]), count
