"""What summaries are like, whatever their references say: length, repetition and copying."""

import statistics
from collections.abc import Sequence

from pegasus_jax.metrics import copying
from pegasus_jax.text.words import split_words

NOVEL_SIZES = (1, 2, 3, 4)


def describe(summaries: Sequence[str], documents: Sequence[str] | None = None) -> dict[str, float]:
    """`repetition`, `empty` and `novel_*` are percentages. Copying needs the documents."""
    split = [split_words(summary) for summary in summaries]
    facts = {
        "length": statistics.fmean(map(len, split)),
        "repetition": 100 * statistics.fmean(map(_repeats_a_trigram, split)),
        "empty": 100 * statistics.fmean(not summary.strip() for summary in summaries),
    }
    if documents is None:
        return facts
    extraction, novelty = [], []
    for words, document in zip(split, documents, strict=True):
        matches = copying.longest_matches(words, split_words(document))
        extraction.append(copying.coverage_and_density(matches))
        novelty.append([copying.novel_ngrams(matches, n) for n in NOVEL_SIZES])
    facts["coverage"], facts["density"] = map(statistics.fmean, zip(*extraction, strict=True))
    for n, counts in zip(NOVEL_SIZES, zip(*novelty, strict=True), strict=True):
        novel, total = map(sum, zip(*counts, strict=True))
        facts[f"novel_{n}grams"] = 100 * novel / max(1, total)
    return facts


def _repeats_a_trigram(words: list[str]) -> bool:
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)
