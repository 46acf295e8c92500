"""Every score of a set of predictions, with a record of how it was computed."""

import dataclasses
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pegasus_jax.evaluation.results import Prediction, Setup
from pegasus_jax.metrics import bootstrap, rouge, style
from pegasus_jax.metrics.bleu import corpus_bleu
from pegasus_jax.text.sentences import split_sentences
from pegasus_jax.text.words import language_code

log = logging.getLogger(__name__)

_MOST_LEAD_SENTENCES = 3
_LEAD_CHARACTERS = 5000  # Bounds the lead of a document without full stops.


@dataclasses.dataclass(frozen=True)
class Scored:
    rows: Sequence[Prediction]
    setup: Setup | None  # Of the evaluation that made the rows, where that is known.
    f1: dict[str, list[float]]  # By ROUGE type, for each row.
    scores: dict[str, Any]  # What --json prints.


def score_rows(rows: Sequence[Prediction], language: str, setup: Setup | None = None) -> Scored:
    """Copying and the lead baseline are there only if every row has its document."""
    language = language_code(language)
    predictions, references = [r.prediction for r in rows], [r.reference for r in rows]
    documents = [row.document for row in rows if row.document is not None]
    sources = documents if len(documents) == len(rows) else None
    f1 = rouge.f1_per_example(predictions, references, language)
    bleu, signature = corpus_bleu(predictions, references, language)
    scores: dict[str, Any] = {
        "examples": len(rows),
        **_means_and_intervals(f1),
        "bleu": bleu,
        **style.describe(predictions, sources),
        "references": style.describe(references, sources),
    }
    if sources:
        scores["lead"] = _lead_baseline(sources, references, language)
    scores["method"] = {
        "format": 1,
        "language": language,
        "stemming": rouge.is_stemmed(language),
        "ignored_letters": rouge.warn_of_ignored_letters([*predictions, *references], language),
        "sentences": "lines",
        "references": setup.references if setup else "as given",
        "skipped": setup.skipped if setup else 0,
        "bootstrap": {
            "confidence": bootstrap.CONFIDENCE,
            "resamples": bootstrap.RESAMPLES,
            "seed": bootstrap.SEED,
        },
        "bleu": signature,
    }
    rouge.warn_of_spelled_tokens([*predictions, *references])
    if _share_with_lines(references) > 0.5 and not _share_with_lines(predictions):
        log.warning(
            "Most references have several lines and no prediction does. ROUGE-Lsum takes lines "
            "as sentences, so it is lower than with each predicted sentence on its own line. "
            "A list of references is read as the lines of one: give one reference to a row."
        )
    return Scored(rows, setup, f1, scores)


def _means_and_intervals(f1: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    intervals = {name: bootstrap.mean_interval(values) for name, values in f1.items()}
    percent = {name: ends and [100 * end for end in ends] for name, ends in intervals.items()}
    return {**rouge.mean_scores(f1), "intervals": percent}


def _lead_baseline(documents: list[str], references: list[str], language: str) -> dict[str, Any]:
    """Each document's first sentences: as many as a reference has on average, up to three."""
    usual = statistics.fmean(len(split_sentences(text, language)) for text in references)
    count = min(max(1, round(usual)), _MOST_LEAD_SENTENCES)
    leads = [
        "\n".join(
            " ".join(sentence.text.split())
            for sentence in split_sentences(document[:_LEAD_CHARACTERS], language)[:count]
        )
        for document in documents
    ]
    f1 = rouge.f1_per_example(leads, references, language)
    return {"sentences": count, **_means_and_intervals(f1)}


def _share_with_lines(texts: Sequence[str]) -> float:
    return statistics.fmean("\n" in text.strip() for text in texts)
