"""Four ROUGE types, stemmed, beside rouge-score's own scorer."""

import functools
from typing import Any

from benchmarks import turns
from benchmarks.data import Data, read_pairs
from benchmarks.turns import OURS, Round
from pegasus_jax.metrics.rouge import ROUGE_TYPES, f1_per_example
from pegasus_jax.text.sentences import split_sentences

PAIRS = 200


def ours(predictions: list[str], references: list[str]) -> Round:
    """Nothing is remembered from one round to the next."""
    return lambda: (len(references), f1_per_example(predictions, references))


def peer(predictions: list[str], references: list[str]) -> Round:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGE_TYPES, use_stemmer=True)

    def score() -> tuple[float, Any]:
        rows = list(map(scorer.score, references, predictions))
        return len(rows), {name: [row[name].fmeasure for row in rows] for name in ROUGE_TYPES}

    return score


def compare(data: Data) -> float:
    def lines(text: str, most: int | None) -> str:
        return "\n".join(sentence.text for sentence in split_sentences(text)[:most])

    pairs = read_pairs(data.summaries)[:PAIRS]
    texts = [lines(document, 3) for document, _ in pairs], [lines(each, None) for _, each in pairs]
    contenders: dict[str, turns.Contender] = {
        OURS: functools.partial(ours, *texts),
        "rouge-score": functools.partial(peer, *texts),
    }
    records = turns.take_turns(contenders, rounds=7)
    turns.show(
        "ROUGE-1, -2, -L and -Lsum of each article's first three sentences", "Pairs", records
    )
    if records[OURS].first_result != records["rouge-score"].first_result:
        raise SystemExit("Our scores differ from rouge-score's.")
    print("Every value is identical.")
    return turns.speedup(records, "rouge-score")
