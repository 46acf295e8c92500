"""Several systems' predictions for the same examples, and what each gains on the first."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pegasus_jax.errors import require
from pegasus_jax.evaluation.prediction_files import FileRow, Likeness, in_order_of
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.evaluation.scores import Predictions, Scored, score
from pegasus_jax.metrics.intervals import CONFIDENCE, Difference, paired

if TYPE_CHECKING:
    from pegasus_jax.inference.checker import Checker

log = logging.getLogger(__name__)

OwnMetrics = Callable[[Sequence[Prediction]], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Comparison:
    systems: dict[str, Scored]  # With their rows in one order.
    values: list[dict[str, np.ndarray]]  # By system, score and example.
    differences: list[dict[str, Difference]]  # Of each system but the first.

    def as_json(self) -> dict[str, Any]:
        first, *others = self.systems

        def of_score(name: str) -> dict[str, Any]:
            each = {x: _as_json(own[name]) for x, own in zip(others, self.differences, strict=True)}
            means = {x: own[name].mean() for x, own in zip(self.systems, self.values, strict=True)}
            return {**each[others[-1]], "scores": means, "against_first": each}

        method = self.systems[first].scores["method"]
        return {
            "systems": list(self.systems),
            "examples": len(self.systems[first].rows),
            **{name: of_score(name) for name in self.differences[0]},
            "method": {"format": 1, "confidence": CONFIDENCE}
            | {key: method[key] for key in ("language", "checker") if key in method},
        }


def _as_json(found: Difference) -> dict[str, Any]:
    mean, low, high, p = found.estimate
    interval = None if low is None else [low, high]
    return {"difference": mean, "interval": interval, "p": p, "adjusted_p": found.adjusted_p}


def compare(
    given: Mapping[str, Predictions],
    language: str | None = None,
    checker: "Checker | None" = None,
    own_metrics: OwnMetrics | None = None,
) -> Comparison:
    require(len(given) > 1, "There is only one system to compare. Give two or more different ones.")
    languages = {each.language for each in given.values() if each.language}
    require(
        bool(language) or len(languages) < 2,
        f"These were evaluated in different languages ({', '.join(sorted(languages))}), whose "
        "scores do not compare. Choose one with --language.",
    )
    language = language or min(languages, default=None)
    systems = {name: each.with_language(language) for name, each in _joined(given).items()}
    if checker:
        systems = {name: each.checked_by(checker) for name, each in systems.items()}
    if len({each.checked and each.checked.digest for each in systems.values()}) > 1:
        log.warning("Support is left out, since one checker has not checked all. Add --check.")
        systems = {name: dataclasses.replace(x, checked=None) for name, x in systems.items()}
    for name, each in given.items():
        if each.setup and each.setup.trained_on:
            log.warning(
                "%s was fine-tuned on %d of these examples, which favours it.",
                *(name, len(each.setup.trained_on)),
            )
    scored = {name: score(each) for name, each in systems.items()}
    values = [each.per_example() for each in scored.values()]
    if own_metrics:
        theirs = [_per_example(own_metrics, list(each.rows)) for each in scored.values()]
        shared = [name for name in theirs[0] if all(name in each for each in theirs)]
        for ours, own in zip(values, theirs, strict=True):
            ours |= {f"task_{name}": own[name] for name in shared}
    first, *others = ({name: x[None] for name, x in own.items()} for own in values)
    return Comparison(scored, values, paired([(each, first) for each in others]))


def _per_example(metrics: OwnMetrics, rows: Sequence[Prediction]) -> dict[str, np.ndarray]:
    found = [metrics([row]) for row in rows]
    numeric = (x for x in found[0] if all(isinstance(each.get(x), int | float) for each in found))
    values = {name: np.array([each[name] for each in found], float) for name in numeric}
    if left_out := found[0].keys() - values.keys():
        log.warning(
            "Not a number for every example, and left out: %s.", ", ".join(sorted(left_out))
        )
    return values


def _joined(given: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """All get the first's order and references, and the documents of any that has them."""
    first, rows = next(iter(given)), {name: list(each.rows) for name, each in given.items()}
    has_ids = all("id" in _keys(row) for own in rows.values() for row in own)
    holders = [name for name, each in given.items() if each.has_documents]

    def example(row: Prediction) -> _Example:
        document = Likeness.of(row.document or "") if len(holders) == len(given) else None
        references = frozenset(map(Likeness.of, row.references))
        return _Example(_keys(row)["id"] if has_ids else None, references, document)

    # Examples that nothing else tells apart are paired in the order of their `index`.
    by_index = {name: np.argsort(list(map(_index, x)), kind="stable") for name, x in rows.items()}
    examples = {name: [example(rows[name][at]) for at in by_index[name]] for name in given}
    orders = {
        name: by_index[name][in_order_of(examples[first], examples[name], (first, name))]
        for name in given
    }
    ordered = {name: [rows[name][at] for at in orders[name]] for name in given}
    sources = {tuple(Likeness.of(x.document or "") for x in ordered[name]) for name in holders}
    require(
        len(sources) < 2,
        f"{' and '.join(holders)} have different documents. Give files of the same examples.",
    )
    documents = [row.document if holders else None for row in ordered[(*holders, first)[0]]]

    def in_order(name: str, each: Predictions) -> Predictions:
        own = [
            dataclasses.replace(row, prediction=theirs.prediction, document=document)
            for row, theirs, document in zip(ordered[first], ordered[name], documents, strict=True)
        ]
        checked = each.checked and dataclasses.replace(
            each.checked, checks=[each.checked.checks[at] for at in orders[name]]
        )
        return Predictions(own, checked=checked)

    return {name: in_order(name, each) for name, each in given.items()}


def _keys(row: Prediction) -> Mapping[str, str]:
    return row.keys if isinstance(row, FileRow) else {}


def _index(row: Prediction) -> int:
    stored = _keys(row).get("index", "")
    return int(stored) if stored.isdecimal() and len(stored) < 19 else row.index


class _Example(NamedTuple):
    id: str | None
    references: frozenset[Likeness]
    document: Likeness | None

    def __str__(self) -> str:
        named = f"id {self.id[:60]!r}" if self.id else "one"
        reference = min(map(repr, self.references))
        return f"{named} with the reference {reference}{' and its document' * bool(self.document)}"
