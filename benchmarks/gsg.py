"""Documents a second through the whole input pipeline, beside selection by rouge-score.

python -m benchmarks.gsg --data news.jsonl.gz --vocab spiece.model
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from rouge_score import rouge_scorer

from pegasus_jax import paths
from pegasus_jax.cli import console
from pegasus_jax.data.bad_rows import good_rows
from pegasus_jax.data.files import Fields, read_file
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.examples import ExampleMaker
from pegasus_jax.text.sentences import split_sentences
from pegasus_jax.text.vocabulary import Vocabulary

ROUNDS = 3
PIPELINE_DOCUMENTS, ROUGE_SCORE_DOCUMENTS = 6000, 150


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def score_with_rouge_score(split_documents: list[list[str]]) -> None:
    """Ind-Orig's scores alone: no reading, splitting, tokenizing or packing."""
    scorer = rouge_scorer.RougeScorer(["rouge1"])
    for sentences in split_documents:
        for index, sentence in enumerate(sentences):
            scorer.score(" ".join(sentences[:index] + sentences[index + 1 :]), sentence)


def compare(data: str, vocab: str, documents: list[str]) -> dict[str, list[float]]:
    """Each round times our pipeline, from file to packed 512/256 batches, and then the peer."""
    from pegasus_jax.data import registry, settings
    from pegasus_jax.data.config import DataConfig
    from pegasus_jax.data.stream import Stream

    sample = documents[:: max(1, len(documents) // ROUGE_SCORE_DOCUMENTS)]
    split = [[sentence.text for sentence in split_sentences(text)] for text in sample]
    rates: dict[str, list[float]] = {"pipeline": [], "rouge_score": []}
    with settings.use(settings.Settings(DataConfig(files=data, vocab=vocab, held_out_share=0))):
        tasks = registry.find_tasks(pairs=False)
        for seed in range(ROUNDS + 1):
            stream = Stream(registry.mixing_rates(tasks), registry.batch_layout(tasks, 64), seed)
            start = time.perf_counter()  # From an empty pipeline, so nothing is made beforehand.
            with contextlib.closing(stream):
                taken = (position["tasks"]["data"]["counts"]["records"] for _, position in stream)
                records = next(count for count in taken if count >= PIPELINE_DOCUMENTS)
                rates["pipeline"].append(records / (time.perf_counter() - start))
            rates["rouge_score"].append(len(split) / seconds(score_with_rouge_score, split))
    return {name: each[1:] for name, each in rates.items()}  # The first starts the helpers.


def growth(vocab: str, documents: list[str]) -> dict[str, float]:
    vocabulary = Vocabulary.load(vocab)

    def timed(strategy: Any, texts: list[str]) -> float:
        make = ExampleMaker(ObjectiveConfig(strategy), vocabulary, "en", 512, 256)
        return min(seconds(make, texts, range(len(texts))) for _ in range(2))

    usual = documents[:1000]
    tenfold = ["\n\n".join(usual[start : start + 10]) for start in range(0, len(usual), 10)]
    sentences = (sentence.text for text in documents for sentence in split_sentences(text))
    long = ["\n\n".join(itertools.islice(sentences, count)) for count in (5000, 25_000)]
    return {
        "ind_time_at_10x_length": 10 * timed("ind_orig", tenfold) / timed("ind_orig", usual),
        "seq_seconds_5000_sentences": timed("seq_orig", long[:1]),
        "seq_seconds_25000_sentences": timed("seq_orig", long[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--vocab", required=True)
    parser.add_argument("--cores", type=int, help="measure only the pipeline, on this many cores")
    options = parser.parse_args()
    console.set_up()
    rows = good_rows(read_file(paths.as_path(options.data), Fields.text()), skip=None)
    documents = [row.values[0] for row in rows]
    available = sorted(os.sched_getaffinity(0))
    if options.cores:
        os.sched_setaffinity(0, available[: options.cores])
        print(json.dumps(compare(options.data, options.vocab, documents)))
        return

    results = {}
    for cores in (2**power for power in range(len(available).bit_length())):
        command = [sys.executable, "-m", "benchmarks.gsg", *sys.argv[1:], f"--cores={cores}"]
        rates = json.loads(subprocess.check_output(command))
        medians = {name: statistics.median(each) for name, each in rates.items()}
        results[f"speedup_{cores}_cores"] = medians["pipeline"] / medians["rouge_score"]
        for name, each in rates.items():
            spread = f"{min(each):,.0f} to {max(each):,.0f}"
            print(f"{cores} core(s), {name}: {medians[name]:,.0f} documents/s ({spread})")
    results |= growth(options.vocab, documents)
    print(json.dumps({name: round(value, 2) for name, value in results.items()}))


if __name__ == "__main__":
    main()
