"""What a page marks in a summary: what it has copied, and what its document does not support."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import regex

from pegasus_jax.metrics.facts import Span
from pegasus_jax.metrics.style import fragments, longest_matches
from pegasus_jax.metrics.support import Check
from pegasus_jax.text.words import split_words

_RUN = regex.compile(r"[\p{L}\p{M}\p{N}]+")


class MarkedText(NamedTuple):
    text: str
    copied: int = 0  # The words of its fragment.
    is_lacked: bool = False  # A fact that the document lacks.
    is_doubtful: bool = False  # As its whole sentence is.


def mark_doubts(
    pieces: Sequence[MarkedText], lacked: Sequence[Span], check: Check | None
) -> list[MarkedText]:
    summary = "".join(piece.text for piece in pieces)
    doubtful = list(_doubtful_spans(summary, check)) if check else []
    ends = list(itertools.accumulate(len(piece.text) for piece in pieces))
    edges = sorted({0, *ends, *itertools.chain(*lacked, *doubtful)})

    def marked(start: int, stop: int) -> MarkedText:
        is_in = (any(a <= start < b for a, b in spans) for spans in (lacked, doubtful))
        return MarkedText(summary[start:stop], pieces[bisect.bisect(ends, start)].copied, *is_in)

    return list(itertools.starmap(marked, itertools.pairwise(edges)))


def _doubtful_spans(summary: str, check: Check) -> Iterator[Span]:
    end = 0
    for sentence in check.sentences:
        # The splitter may have changed its line ends.
        words = regex.compile(r"\s+".join(map(regex.escape, sentence.text.split())))
        if found := words.search(summary, end):
            end = found.end()
            yield from [found.span()] * sentence.doubtful


def mark_copies(
    summary: str, document: str, shown: int
) -> tuple[list[MarkedText], list[MarkedText]]:
    """The summary, and the document's first `shown` characters with the fragments found there."""
    words, spans = _locate(summary)
    found = fragments(longest_matches(words, split_words(document)))
    in_summary = _pieces(summary, spans, ((each.start, each.length) for each in found))
    start = document[:shown]
    start_words, start_spans = _locate(start)
    nearby = longest_matches(words, start_words)
    sources = [
        (nearby[each.start].source, each.length)
        for each in found
        if nearby[each.start].length == each.length > 1
    ]
    return in_summary, _pieces(start, start_spans, sources)


def _locate(text: str) -> tuple[list[str], list[Span]]:
    """The words as the metrics see them, and where each stands in the text as it was written."""
    words: list[str] = []
    spans: list[Span] = []
    for run in _RUN.finditer(text):
        inside, at = split_words(run[0]), run.start()
        words += inside
        if len(inside) == 1 or sum(map(len, inside)) != len(run[0]):  # Normalizing may resize.
            spans += [run.span()] * len(inside)
            continue
        for word in inside:  # A script without spaces.
            spans.append((at, at + len(word)))
            at += len(word)
    return words, spans


def _pieces(text: str, spans: list[Span], runs: Iterable[tuple[int, int]]) -> list[MarkedText]:
    pieces, at = [], 0
    for first, length in sorted(runs):
        start, end = max(at, spans[first][0]), spans[first + length - 1][1]
        if start < end:
            pieces += [MarkedText(text[at:start]), MarkedText(text[start:end], length)]
            at = end
    return [piece for piece in (*pieces, MarkedText(text[at:])) if piece.text]
