"""flan-t5-base as a checker: its speed beside Transformers', and how often it is right on FRANK.

The test split takes about 45 minutes on two cores, and goes on after a stop:
python -m benchmarks.support test --workdir runs/frank
"""

import argparse
import functools
import gzip
import json
from typing import Any

import numpy as np
import scipy.stats

from benchmarks import turns
from benchmarks.turns import OURS, Round
from benchmarks.whole import data
from pegasus_jax.errors import UserError
from pegasus_jax.metrics import style
from pegasus_jax.metrics.facts import unsupported_facts
from pegasus_jax.metrics.support import DOUBTFUL_BELOW
from pegasus_jax.runtime import paths

NAME, PEER = "google/flan-t5-base", "Transformers"
SUMMARIES, THEIR_BATCH = 40, 4

Trial = tuple[str, str]  # A premise and a claim.


def frank(split: str) -> list[dict[str, Any]]:
    with gzip.open(data(f"faithfulness/{split}")) as lines:
        return list(map(json.loads, lines))


def first_trials() -> list[Trial]:
    from pegasus_jax import Checker
    from pegasus_jax.text.evidence import Evidence, claims_of

    rows, vocabulary = frank("validation"), Checker(NAME).vocabulary
    trials = []
    for row in rows[:: len(rows) // SUMMARIES]:
        evidence = Evidence([row["document"]], vocabulary, "en")
        claims = claims_of(row["summary"], vocabulary, "en")
        trials += [(evidence.text(evidence.nearest(claim)), claim) for claim in claims]
    return list(dict.fromkeys(trials))


def ours(trials: list[Trial]) -> Round:
    from pegasus_jax import Checker
    from pegasus_jax.runtime.memory import keep_freed_memory

    keep_freed_memory()  # As the commands do.
    checker = Checker(NAME)
    return lambda: (len(trials), checker.probabilities(trials))


def peer(trials: list[Trial]) -> Round:
    import torch
    import transformers

    from pegasus_jax.inference.checker import FLAN

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.T5ForConditionalGeneration.from_pretrained(NAME).eval()
    yes, no = ([tokenizer.encode(word)[0] for word in side] for side in (FLAN.yes, FLAN.no))

    @torch.inference_mode()
    def check() -> tuple[float, list[float]]:
        ids = tokenizer([FLAN.parts[0].format(premise=a, claim=b) for a, b in trials]).input_ids
        order, found = np.argsort(list(map(len, ids))), np.zeros(len(ids))
        for part in np.split(order, range(THEIR_BATCH, len(ids), THEIR_BATCH)):
            batch = tokenizer.pad({"input_ids": [ids[at] for at in part]}, return_tensors="pt")
            start = torch.zeros((len(part), 1), dtype=torch.long)
            logits = model(**batch, decoder_input_ids=start, use_cache=False).logits[:, 0]
            found[part] = (logits[:, yes].logsumexp(1) - logits[:, no].logsumexp(1)).sigmoid()
        return len(trials), found.tolist()

    return check


def compare() -> float | None:
    try:
        trials = turns.apart(first_trials)
    except (FileNotFoundError, UserError) as error:
        print(f"\nThe checker is left out. {error}")
        return None
    contenders = {OURS: functools.partial(ours, trials), PEER: functools.partial(peer, trials)}
    records = turns.take_turns(contenders, rounds=2)
    turns.show(f"{NAME}, {len(trials)} sentences", "Sentences", records)
    gap = np.abs(np.subtract(*(each.first_result for each in records.values()))).max()
    print(f"The probabilities differ by at most {gap:.1e}.")
    return turns.speedup(records, PEER)


def auc(scores: np.ndarray, is_faithful: np.ndarray) -> float:
    right, wrong = scores[is_faithful], scores[~is_faithful]
    return 100 * scipy.stats.mannwhitneyu(right, wrong).statistic / len(right) / len(wrong)


def bigram_overlap(rows: list[dict[str, Any]]) -> np.ndarray:
    """A baseline without a model: the percentage of each summary's bigrams in its document."""
    found = style.per_example([row["summary"] for row in rows], [row["document"] for row in rows])
    return 100 - np.array(list(map(style.mean_of, found["novel_2grams"])))


def main() -> None:
    from pegasus_jax import Checker
    from pegasus_jax.inference.saved_checks import SavedChecks
    from pegasus_jax.runtime.memory import keep_freed_memory

    parser = argparse.ArgumentParser(prog="python -m benchmarks.support", description=__doc__)
    parser.add_argument("split", choices=("validation", "test"))
    parser.add_argument("--workdir", type=paths.as_path, required=True)
    options = parser.parse_args()
    paths.make_folder(options.workdir)
    keep_freed_memory()
    checker, saved, rows = Checker(NAME), SavedChecks(options.workdir), frank(options.split)
    for label, name in (1, "faithful"), (0, "other"):
        pairs = ((x["summary"], x["document"]) for x in rows if x["label"] == label)
        share = np.mean([bool(unsupported_facts(*pair)) for pair in pairs])
        print(f"The rules alone fault {share:.0%} of the {name} summaries.")
    print("| | Summaries | Faithful | AUC | Bigram overlap's AUC", end=" ")
    print("| Balanced accuracy | Errors missed | False alarms |\n" + "|---" * 8 + "|")
    for source in sorted({row["source"] for row in rows}):
        own = [row for row in rows if row["source"] == source]
        checks = checker.checks(((x["document"], x["summary"]) for x in own), "en", saved)
        support = np.array([each.support for each in checks])
        is_faithful = np.array([row["label"] == 1 for row in own])
        right, wrong = support[is_faithful], support[~is_faithful]
        areas = f"{auc(support, is_faithful):.1f} | {auc(bigram_overlap(own), is_faithful):.1f}"
        missed, alarms = np.mean(wrong >= DOUBTFUL_BELOW), np.mean(right < DOUBTFUL_BELOW)
        figures = f"{areas} | {100 - 50 * (missed + alarms):.1f} | {missed:.0%} | {alarms:.0%}"
        print(f"| {source} | {len(own)} | {len(right)} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
