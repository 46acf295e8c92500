"""Bounded, seeded samples of the training data, and what they show."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Mapping

from pegasus_jax.data.packing import Example, Layout, pack_all
from pegasus_jax.data.readers.records import good_rows, warn_of_doubts
from pegasus_jax.data.seqio.bound import BoundTask, Counts
from pegasus_jax.model.config import LONG_DOCUMENTS
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.vocabulary_training import train_vocabulary

log = logging.getLogger(__name__)

SURVEY_RECORDS = 1000
_CHARACTERS_IN_TEN_TOKENS = 45


def vocabulary_sample_size(pieces: int) -> int:
    """In characters. The trainer needs some 20 bytes of memory for each."""
    return max(20_000_000, 2500 * pieces)


def sample_texts(rates: Mapping[BoundTask, float], characters: int, seed: int) -> list[str]:
    """Random texts, each task's up to its share of `characters`, none of them twice."""
    texts = []
    for task, rate in rates.items():
        left = int(characters * rate)
        rows = good_rows(task.records(task.data.train_split, seed), task.data.skip_bad_rows)
        for text in (text for row in rows for text in row.values):
            if left <= 0:
                break
            texts.append(text.strip()[:left])
            left -= len(text)
    return texts


def vocabulary_from_sample(rates: Mapping[BoundTask, float], characters: int) -> Vocabulary:
    data, texts = next(iter(rates)).data, sample_texts(rates, characters, seed=0)
    return train_vocabulary(
        texts, data.vocab_pieces, data.vocab_type, lowercase=data.vocab_lowercase, exact_size=False
    )


@dataclasses.dataclass(frozen=True)
class Survey:
    counts: Counts
    rows: int  # That the sample's examples fill.
    input_fill: float
    target_fill: float
    summaries: list[str]  # As they were written, where that is known.


def survey(task: BoundTask, layout: Layout) -> Survey:
    data = task.data
    counts: Counts = collections.Counter()
    examples: list[Example] = []
    summaries: list[str] = []
    for outcome in itertools.islice(task.one_pass(data.train_split, shuffle=True), SURVEY_RECORDS):
        outcome.count(counts, task)
        examples += outcome.examples
        summaries += filter(None, outcome.texts[1:])
        if len(examples) >= 4 * SURVEY_RECORDS:
            break
    batches = pack_all(examples, layout._replace(rows=min(layout.rows, 256)))
    rows = sum(int(batch["inputs"].any(axis=1).sum()) for batch in batches)
    input_fill = counts["input_tokens"] / max(1, rows * layout.input_length)
    target_fill = counts["target_tokens"] / max(1, rows * layout.target_length)
    return Survey(counts, rows, input_fill, target_fill, summaries)


def describe_counts(counts: Counts) -> str:
    def share(key: str, whole: str) -> str:
        return f"{counts[key]:,} ({counts[key] / max(1, counts[whole]):.1%})"

    condensed = f"inputs reduced to principal sentences {share('inputs_condensed', 'examples')}, "
    return (
        f"{counts['records']:,} records gave {counts['examples']:,} examples; "
        f"dropped {share('dropped', 'records')}, bad rows skipped {counts['bad_rows']:,}, "
        f"{condensed * bool(counts['inputs_condensed'])}"
        f"inputs cut {share('inputs_cut', 'examples')}, "
        f"targets cut {share('targets_cut', 'examples')}, "
        f"unknown tokens {counts['unknown_tokens'] / max(1, counts['input_tokens']):.2%} of "
        f"the inputs and {counts['unknown_in_targets']:,} in the targets"
    )


def warn_of_suspect_records(task: str, counts: Counts) -> None:
    warn_of_doubts(task, counts)
    if counts["only_a_name"] > counts["records"] / 2:
        log.warning(
            "%s: in %d of %d records the document is only a few words. Check --input-field.",
            *(task, counts["only_a_name"], counts["records"]),
        )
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


def warn_of_suspect_data(task: str, counts: Counts) -> None:
    """For training, which also depends on how the records become examples."""
    warn_of_suspect_records(task, counts)
    if counts["unknown_in_targets"] > 0.001 * counts["target_tokens"]:
        log.warning(
            "%s: %d tokens in the targets are unknown to the vocabulary, so the model can never "
            "write them. Rewrite those targets, or train a vocabulary with `pegasus-jax vocab`.",
            *(task, counts["unknown_in_targets"]),
        )
    if counts["dropped"] > counts["records"] / 2:
        log.warning(
            "%s: %d of %d records are dropped, as empty, under two sentences or under any "
            "Objective.min_characters. In plain text files, --text-unit says what a document is.",
            *(task, counts["dropped"], counts["records"]),
        )
    if counts["document_characters"] > _CHARACTERS_IN_TEN_TOKENS * counts["input_tokens"]:
        log.warning(
            "%s: the documents are so long that the inputs hold a tenth of their text, or less. "
            "Objective.long_documents = 'window' uses all of it. If a text file holds many "
            "documents, pass --text-unit line or paragraph.",
            task,
        )
    for side in ("input", "target"):
        if counts[f"{side}s_cut"] > counts["examples"] / 2:
            log.warning(
                "%s: %.1f%% of the %ss are cut, and the model sees only part of them. A larger "
                "Data.%s_length (--%s-length) keeps more.%s",
                *(task, 100 * counts[f"{side}s_cut"] / counts["examples"], side, side, side),
                f" {LONG_DOCUMENTS}" * (side == "input"),
            )
