"""Bounded, seeded samples of the training data, and what they show."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Mapping

import numpy as np
import seqio

from pegasus_jax.data import settings
from pegasus_jax.data.bad_rows import good_rows
from pegasus_jax.data.examples import Counts, one_pass
from pegasus_jax.data.order import one_shuffled_pass
from pegasus_jax.data.packing import Example, Layout, pack_all
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.errors import require

log = logging.getLogger(__name__)

SURVEY_RECORDS = 1000
_CHARACTERS_IN_TEN_TOKENS = 45


def vocabulary_sample_size(pieces: int) -> int:
    """In characters. The trainer needs some 20 bytes of memory for each."""
    return max(20_000_000, 2500 * pieces)


def sample_texts(rates: Mapping[seqio.Task, float], characters: int, seed: int) -> list[str]:
    """Random texts, each task's up to its share of `characters`, none of them twice."""
    data, texts = settings.current().data, []
    for task, rate in rates.items():
        require(
            isinstance(task, PegasusTask),
            f"The text of task {task.name} cannot be read without a vocabulary. Make one from "
            "its files with `pegasus-jax vocab --data FILE`, and pass it as --vocab.",
        )
        left = int(characters * rate)
        records = one_shuffled_pass(task.source.open(data.train_split), seed)
        for text in (text for row in good_rows(records, data.skip_bad_rows) for text in row.values):
            if left <= 0:
                break
            texts.append(text.strip()[:left])
            left -= len(text)
    return texts


@dataclasses.dataclass(frozen=True)
class Survey:
    counts: Counts
    rows: int  # That the sample's examples fill.
    input_fill: float
    target_fill: float


def survey(task: seqio.Task, layout: Layout) -> Survey:
    data = settings.current().data
    counts: Counts = collections.Counter()
    examples: list[Example] = []
    for outcome in itertools.islice(one_pass(task, data.train_split, shuffle=True), SURVEY_RECORDS):
        outcome.count(counts, data.skip_bad_rows)
        examples += outcome.examples
        if len(examples) >= 4 * SURVEY_RECORDS:
            break
    used = collections.Counter[str]()
    for batch in pack_all(examples, layout._replace(rows=min(layout.rows, 256))):
        used["rows"] += int(batch["inputs"].any(axis=1).sum())
        used.update(
            {key: int(np.count_nonzero(batch.get(key, 0))) for key in ("inputs", "targets")}
        )
    rows = used["rows"]
    return Survey(
        counts,
        rows,
        used["inputs"] / max(1, rows * layout.input_length),
        used["targets"] / max(1, rows * layout.target_length),
    )


def describe_counts(counts: Counts) -> str:
    def share(key: str, whole: str) -> str:
        return f"{counts[key]:,} ({counts[key] / max(1, counts[whole]):.1%})"

    return (
        f"{counts['records']:,} records gave {counts['examples']:,} examples; "
        f"dropped {share('dropped', 'records')}, bad rows skipped {counts['bad_rows']:,}, "
        f"inputs cut {share('inputs_cut', 'examples')}, "
        f"targets cut {share('targets_cut', 'examples')}, "
        f"unknown tokens {counts['unknown_tokens'] / max(1, counts['input_tokens']):.2%}"
    )


def warn_of_suspect_data(task: str, counts: Counts) -> None:
    if counts["summary_equals_document"]:
        log.warning(
            "%s: in %d of %d records the summary equals its document. Check --input-field "
            "and --target-field.",
            *(task, counts["summary_equals_document"], counts["records"]),
        )
    if counts["unknown_tokens"] > 0.02 * counts["input_tokens"]:
        log.warning(
            "%s: %.1f%% of the tokens are unknown to the vocabulary. `pegasus-jax vocab` trains "
            "one that fits this text.",
            *(task, 100 * counts["unknown_tokens"] / counts["input_tokens"]),
        )
    if counts["dropped"] > counts["records"] / 2:
        log.warning(
            "%s: %d of %d records are dropped, as empty or under two sentences. In plain text "
            "files, --text-unit says what a document is.",
            *(task, counts["dropped"], counts["records"]),
        )
    if counts["document_characters"] > _CHARACTERS_IN_TEN_TOKENS * counts["input_tokens"]:
        log.warning(
            "%s: the documents are so long that the inputs hold a tenth of their text, or less. "
            "Objective.long_documents = 'window' uses all of it. If a text file holds many "
            "documents, pass --text-unit line or paragraph.",
            task,
        )
