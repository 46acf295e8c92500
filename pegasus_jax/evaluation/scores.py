"""Every score of a set of predictions, with a record of how it was computed."""

import dataclasses
import itertools
import logging
import statistics
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pegasus_jax.errors import require
from pegasus_jax.evaluation import results
from pegasus_jax.evaluation.prediction_files import Places, read_rows
from pegasus_jax.evaluation.results import Prediction, Setup
from pegasus_jax.inference.saved_checks import SavedChecks
from pegasus_jax.metrics import bleu, intervals, rouge, style
from pegasus_jax.metrics.support import Checked
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.spool import mapped
from pegasus_jax.text.sentences import split_sentences
from pegasus_jax.text.words import language_code

if TYPE_CHECKING:
    from pegasus_jax.inference.checker import Checker

log = logging.getLogger(__name__)

_MOST_LEAD_SENTENCES = 3
_LEAD_CHARACTERS = 5000  # Bounds the lead of a document without full stops.


@dataclasses.dataclass(frozen=True)
class Predictions:
    rows: Collection[Prediction]
    language: str | None = None  # None: as the references suggest.
    setup: Setup | None = None  # Of the evaluation that made the rows, where that is known.
    checked: Checked | None = None

    @property
    def has_documents(self) -> bool:
        return all(row.document is not None for row in self.rows)

    def with_language(self, given: str | None = None) -> "Predictions":
        references = (text for row in self.rows for text in row.references)
        language = language_code(given or self.language or rouge.language_for(references))
        is_same = language == (self.language or language)  # It decides what the sentences are.
        return dataclasses.replace(
            self, language=language, checked=self.checked if is_same else None
        )

    def checked_by(self, checker: "Checker", saved: SavedChecks | None = None) -> "Predictions":
        """All hosts must call it."""
        if self.checked and self.checked.digest == checker.digest:
            return self
        require(
            self.has_documents,
            "--check needs each row's document. Give it in a field `document`, or name its field "
            "with --input-field.",
        )
        pairs = ((str(row.document), row.prediction) for row in self.rows)
        checks = checker.checks(pairs, str(self.with_language().language), saved, len(self.rows))
        return dataclasses.replace(self, checked=Checked(checker.name, checker.digest, [*checks]))


@dataclasses.dataclass(frozen=True)
class Scored:
    rows: Collection[Prediction]
    setup: Setup | None
    checked: Checked | None
    f1: dict[str, list[float]]  # By ROUGE type, for each row.
    bleu_counts: np.ndarray
    measures: dict[str, np.ndarray]  # As style.per_example gives them.
    scores: dict[str, Any]  # What --json prints.

    def per_example(self) -> dict[str, np.ndarray]:
        """For each score, values whose mean it is, and whose spread gives its error."""
        values = {name: 100 * np.array(own) for name, own in self.f1.items()}
        values["bleu"] = intervals.pseudo_values(self.bleu_counts, bleu.bleu_of)
        for name, own in self.measures.items():
            is_a_mean = (own[:, 1] == 1).all()
            values[name] = own[:, 0] if is_a_mean else intervals.pseudo_values(own, style.mean_of)
        return values


def score(given: Predictions) -> Scored:
    """What needs the documents is there only if every row has its own."""
    rows, setup, checked = given.rows, given.setup, given.checked
    language = str(given.with_language().language)
    predictions = mapped(lambda row: row.prediction, rows)
    wanted = mapped(lambda row: row.references, rows)
    references = mapped(lambda row: row.reference, rows)
    sources = mapped(lambda row: row.document, rows) if given.has_documents else None
    f1 = rouge.f1_per_example(predictions, wanted, language)
    counts, signature = bleu.counts_per_example(predictions, wanted, language)
    measures = style.per_example(predictions, sources, language)
    if checked:
        measures["support"] = np.array([[100 * each.support, 1] for each in checked.checks])
        measures["doubtful"] = np.array([[100.0 * x.is_doubtful, 1] for x in checked.checks])
    scores: dict[str, Any] = {
        "examples": len(rows),
        **rouge.means_and_intervals(f1),
        "bleu": bleu.bleu_of(counts.sum(0)),
        **{name: style.mean_of(own) for name, own in measures.items()},
        "references": style.describe(references, sources, language),
    }
    if sources:
        scores["lead"] = _lead_baseline(sources, wanted, language)
    if setup:
        scores |= _trained_on(rows, f1, counts, setup)
    is_split = rouge.splits_a_line(itertools.chain(predictions, references), language)
    scores["method"] = {
        "format": 1,
        "language": language,
        "stemming": rouge.is_stemmed(language),
        "ignored_letters": rouge.count_ignored_letters(
            itertools.chain(predictions, references), language
        ),
        "sentences": "lines, else split" if is_split else "lines",
        "references": setup.references if setup else "as given",
        "skipped": setup.skipped if setup else 0,
        "bootstrap": {
            "confidence": intervals.CONFIDENCE,
            "resamples": intervals.RESAMPLES,
            "seed": intervals.SEED,
        },
        "bleu": signature,
    }
    if (most := max(map(len, wanted))) > 1:
        scores["method"]["references"] = f"the best of up to {most}"
    if checked:
        scores["method"]["checker"] = {"name": checked.name, "digest": checked.digest}
    rouge.warn_of_ignored_letters(references, language)
    rouge.warn_of_spelled_tokens(itertools.chain(predictions, references))
    return Scored(rows, setup, checked, f1, counts, measures, scores)


def _trained_on(
    rows: Collection[Prediction],
    f1: Mapping[str, Sequence[float]],
    counts: np.ndarray,
    setup: Setup,
) -> dict[str, Any]:
    """How many rows the checkpoint was fine-tuned on, and the scores of the others."""
    if not setup.trained_on:
        return {"trained_on": 0}
    trained = set(setup.trained_on)
    others = [at for at, row in enumerate(rows) if row.index not in trained]
    found: dict[str, Any] = {"trained_on": len(rows) - len(others)}
    if others:
        found["without_trained"] = {
            "examples": len(others),
            **rouge.means_and_intervals({name: [f1[name][at] for at in others] for name in f1}),
            "bleu": bleu.bleu_of(counts[others].sum(0)),
        }
    return found


def _lead_baseline(
    documents: Collection[str], references: Collection[Sequence[str]], language: str
) -> dict[str, Any]:
    """Each document's first sentences: as many as a reference has on average, up to three."""
    usual = statistics.fmean(len(split_sentences(texts[0], language)) for texts in references)
    count = min(max(1, round(usual)), _MOST_LEAD_SENTENCES)

    def lead(document: str) -> str:
        # English ROUGE reads the two spellings of an accent differently, as the references have it.
        text = document if rouge.is_stemmed(language) else unicodedata.normalize("NFC", document)
        first = split_sentences(text[:_LEAD_CHARACTERS], language)[:count]
        return "\n".join(" ".join(sentence.text.split()) for sentence in first)

    f1 = rouge.f1_per_example(mapped(lead, documents), references, language)
    return {"sentences": count, **rouge.means_and_intervals(f1)}


def read_predictions(
    name: paths.PathLike, places: Places | None = None, *, is_for_others: bool = False
) -> Predictions:
    """An evaluation's folder, or its predictions.jsonl, is read as that evaluation scored it.

    That holds for any `places` if it `is_for_others`, which are not evaluations.
    """
    path, places = paths.as_path(name), places or Places()
    folder = path.parent if path.name == results.PREDICTIONS else path
    setup = results.read_setup(folder) if results.SETUP in paths.names_in(folder) else None
    language = setup.language if setup else None
    if setup and (is_for_others or places == Places(encoding=places.encoding)):
        rows, path = results.read_predictions(folder), folder / results.PREDICTIONS
        if rows and results.digest_rows(rows) == setup.rows:
            return Predictions(rows, language, setup, results.read_checks(folder, rows))
        if rows is not None and len(rows) < setup.examples:
            progress = (
                f"{path} has {len(rows):,} of its {setup.examples:,} rows. If the evaluation is "
                "unfinished, the same `evaluate` command finishes it."
            )
            require(bool(rows), progress)
            log.warning("%s", progress)
            return Predictions(rows, language)
        log.warning("%s was edited, so it is scored as any other file is.", path)
    return Predictions(read_rows(folder / results.PREDICTIONS if setup else name, places), language)
