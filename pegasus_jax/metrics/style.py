"""What summaries are like, whatever their references say: how long, repetitive and inventive."""

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pegasus_jax.metrics.facts import unsupported_facts
from pegasus_jax.text.words import split_words

NOVEL_SIZES = (1, 2, 3, 4)


def describe(
    summaries: Collection[str], documents: Iterable[str] | None = None, language: str = "en"
) -> dict[str, float]:
    values = per_example(summaries, documents, language)
    return {name: mean_of(own) for name, own in values.items()}


def per_example(
    summaries: Collection[str], documents: Iterable[str] | None = None, language: str = "en"
) -> dict[str, np.ndarray]:
    """A part and its whole for each summary, as `mean_of` takes them.

    `repetition`, `empty`, `novel_*` and `unsupported_facts` are percentages. All but the first two
    of these need the documents, as do `coverage` and `density`.
    """
    found = collections.defaultdict[str, np.ndarray](lambda: np.ones((len(summaries), 2)))
    sources = itertools.repeat(None, len(summaries)) if documents is None else documents
    for at, (summary, document) in enumerate(zip(summaries, sources, strict=True)):
        words = split_words(summary, language)
        found["length"][at, 0] = len(words)
        found["repetition"][at, 0] = 100 * _repeats_a_trigram(words)
        found["empty"][at, 0] = 100 * (not summary.strip())
        if document is not None:
            matches = longest_matches(words, split_words(document, language))
            found["coverage"][at, 0], found["density"][at, 0] = coverage_and_density(matches)
            for n in NOVEL_SIZES:
                found[f"novel_{n}grams"][at] = np.multiply(novel_ngrams(matches, n), (100, 1))
            lacked = unsupported_facts(summary, document, language)
            found["unsupported_facts"][at, 0] = 100 * bool(lacked)
    return dict(found)


def mean_of(parts_and_wholes: np.ndarray) -> float:
    part, whole = parts_and_wholes.reshape(-1, 2).sum(0)
    return float(part / max(whole, 1))


def _repeats_a_trigram(words: list[str]) -> bool:
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)


class Fragment(NamedTuple):
    """A run of words that summary and document share (Grusky, Naaman and Artzi, 2018)."""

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
