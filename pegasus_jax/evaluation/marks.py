"""Texts in pieces, so that a page can mark what a summary copied."""

from collections.abc import Iterable
from typing import NamedTuple

import regex

from pegasus_jax.metrics.copying import fragments, longest_matches
from pegasus_jax.text.words import split_words

_RUN = regex.compile(r"[\p{L}\p{M}\p{N}]+")

Span = tuple[int, int]


class Piece(NamedTuple):
    text: str
    copied: int = 0  # The words of its fragment.


def mark_copies(summary: str, document: str, shown: int) -> tuple[list[Piece], list[Piece]]:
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


def _pieces(text: str, spans: list[Span], runs: Iterable[tuple[int, int]]) -> list[Piece]:
    pieces, at = [], 0
    for first, length in sorted(runs):
        start, end = max(at, spans[first][0]), spans[first + length - 1][1]
        if start < end:
            pieces += [Piece(text[at:start]), Piece(text[start:end], length)]
            at = end
    return [piece for piece in (*pieces, Piece(text[at:])) if piece.text]
