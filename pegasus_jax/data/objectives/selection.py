"""Chooses the gap sentences of a document.

A score is ROUGE-1 F1, computed as one division of integers. Equal fractions therefore give equal
floats, and a tie goes to the earlier sentence.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pegasus_jax.data.objectives.config import ObjectiveConfig

Words = Sequence[Sequence[str]]  # The words of each sentence.


class Selection(NamedTuple):
    ranked: list[int]  # The chosen sentences, first choice first.
    scores: list[float] | None  # Each sentence against the rest, before noise.


def select(words: Words, objective: ObjectiveConfig, rng: np.random.Generator) -> Selection:
    """Chooses among two or more sentences."""
    given = objective.gap_ratio
    ratio = rng.uniform(*given) if isinstance(given, tuple) else given
    # The epsilon keeps 100 * 0.29 from rounding down to 28.
    count = min(len(words) - 1, max(1, math.floor(len(words) * ratio + 1e-9)))

    if objective.strategy == "lead":
        return Selection(list(range(count)), None)
    if objective.strategy == "random":
        return Selection(rng.permutation(len(words))[:count].tolist(), None)

    unique = objective.strategy in ("ind_uniq", "seq_uniq")
    scores = _independent_scores(words, unique)
    noise = rng.uniform(1 - objective.score_noise, 1 + objective.score_noise, len(words))
    if objective.strategy in ("seq_orig", "seq_uniq"):
        return Selection(_choose_sequentially(words, count, unique, noise), scores)
    return Selection(np.argsort(-noise * scores, kind="stable")[:count].tolist(), scores)


def _independent_scores(words: Words, unique: bool) -> list[float]:
    in_document = collections.Counter(itertools.chain.from_iterable(words))
    total = in_document.total()
    scores = []
    for sentence in words:
        counts = collections.Counter(sentence).items()
        if unique:
            overlap = sum(in_document[word] > count for word, count in counts)
            # The two sets together hold every word once, and the shared words twice.
            both_sizes = len(in_document) + overlap
        else:
            overlap = sum(
                count if count <= (rest := in_document[word] - count) else rest
                for word, count in counts
            )
            both_sizes = total
        scores.append(2 * overlap / both_sizes if overlap else 0.0)
    return scores


def _choose_sequentially(words: Words, count: int, unique: bool, noise: np.ndarray) -> list[int]:
    """Each round scores all candidates at once, by the change that each makes to the overlap."""
    word_ids: dict[str, int] = {}
    entries = [
        (index, word_ids.setdefault(word, len(word_ids)), times)
        for index, sentence in enumerate(words)
        for word, times in collections.Counter(sentence).items()
    ]
    sentence_E, word_E, times_E = np.array(entries, np.int64).reshape(-1, 3).T.copy()
    total_W = np.bincount(word_E, times_E).astype(np.int64)
    total_E = total_W[word_E]
    chosen_W = np.zeros_like(total_W)
    starts = np.searchsorted(sentence_E, np.arange(len(words) + 1))

    def shared(chosen: np.ndarray, total: np.ndarray) -> np.ndarray:
        both = np.minimum(chosen, total - chosen)
        return np.minimum(both, 1) if unique else both

    ranked: list[int] = []
    for _ in range(count):
        shared_W = shared(chosen_W, total_W)
        change_E = shared(chosen_W[word_E] + times_E, total_E) - shared_W[word_E]
        overlap = shared_W.sum() + np.bincount(sentence_E, change_E, len(words))
        both_sizes = len(total_W) + overlap if unique else total_W.sum()
        scores = 2 * overlap / np.maximum(both_sizes, 1) * noise
        scores[ranked] = -np.inf
        best = int(scores.argmax())
        ranked.append(best)
        own = slice(starts[best], starts[best + 1])
        chosen_W[word_E[own]] += times_E[own]
    return ranked
