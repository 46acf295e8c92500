"""From saved predictions to the rows of the table."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pegasus_jax.evaluation import results
from pegasus_jax.metrics.rouge import ROUGE_TYPES, f1_per_example
from pegasus_jax.studies.sweep import paper
from pegasus_jax.studies.sweep.cells import describe
from pegasus_jax.studies.sweep.schedule import Outcome
from pegasus_jax.studies.sweep.stages import Stage
from pegasus_jax.studies.sweep.statistics import Estimate, estimate, holm
from pegasus_jax.studies.sweep.study import Size, Study


@dataclasses.dataclass
class Row:
    arm: str
    label: str
    task: str
    size: Size
    state: str  # "done", "not applicable", or an obstacle's.
    notes: list[str]
    chosen: str = ""
    tests: Sequence[Stage] = ()
    examples: int | None = None
    # By ROUGE type, from 0 to 100.
    by_seed: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    scores: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    differences: dict[str, Estimate] = dataclasses.field(default_factory=dict)  # From the baseline.
    adjusted_p: dict[str, float] = dataclasses.field(default_factory=dict)
    paper: dict[str, float] = dataclasses.field(default_factory=dict)
    caveats: list[str] = dataclasses.field(default_factory=list)


class _Scored(NamedTuple):
    setup: results.Setup
    documents: str  # A digest.
    f1: dict[str, list[float]]
    empty_share: float


class Tabulator:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._scored = functools.cache(_score)
        self._budgets = functools.cache(_budgets)

    def rows(self, outcomes: Sequence[Outcome]) -> list[Row]:
        rows = [self._row(outcome) for outcome in outcomes]
        done = [row for row in rows if row.tests]
        baselines = {(r.task, r.size): r for r in done if r.arm == self._study.baseline}
        first: dict[tuple[object, ...], Row] = {}
        for row in done:
            if (twin := first.setdefault((row.task, row.size, *row.tests), row)) is not row:
                row.notes.append(f"This is the same run as {twin.label}.")
            if (baseline := baselines.get((row.task, row.size), row)) is not row:
                self._compare(row, baseline)
        for task in self._study.config.tasks:
            for name in ROUGE_TYPES:
                tested = [r for r in done if r.task == task and name in r.differences]
                p_values = [
                    (row, p) for row in tested if (p := row.differences[name].p) is not None
                ]
                for (row, _), p in zip(p_values, holm([p for _, p in p_values]), strict=True):
                    row.adjusted_p[name] = p
        return rows

    def _row(self, outcome: Outcome) -> Row:
        cell, arm = outcome.cell, self._study.arm(outcome.cell.arm)
        notes = [
            f"{prefix}{each.stage.kind} ({each.stage.title}) failed: {each.cause}"
            for prefix, found in (
                ("", outcome.obstacles),
                ("Not chosen from: ", outcome.passed_over),
            )
            for each in found
            if each.state == "failed"
        ]
        row = Row(cell.arm, arm.label, cell.task, cell.size, "done", notes)
        if cell.why_empty:
            return dataclasses.replace(row, state="not applicable", notes=[cell.why_empty])
        if outcome.obstacles or not outcome.chosen:  # A mean over some of the seeds would mislead.
            states = [obstacle.state for obstacle in outcome.obstacles]
            return dataclasses.replace(row, state="failed" if "failed" in states else states[0])
        row.chosen, row.tests = describe(outcome.chosen.choice), outcome.chosen.tests
        setup = self._scored(row.tests[0]).setup
        row.examples = setup.examples
        for name in ROUGE_TYPES:
            scores_SN = self._matrix(row, name)
            row.by_seed[name], found = scores_SN.mean(1).tolist(), estimate(scores_SN)
            if found.low is not None and found.high is not None:
                found = Estimate(found.mean, max(found.low, 0), min(found.high, 100))
            row.scores[name] = found
        if (empty := np.mean([self._scored(test).empty_share for test in row.tests])) >= 0.01:
            row.notes.append(f"{empty:.0%} of the summaries are empty.")
        row.paper = paper.figures(arm.paper, cell.size, setup)
        row.caveats = paper.caveats(arm.paper, setup) if row.paper else []
        return row

    def _compare(self, row: Row, baseline: Row) -> None:
        if row.tests == baseline.tests:
            return
        if obstacle := _unlike(*(self._scored(each.tests[0]) for each in (row, baseline))):
            row.notes.append(f"Not compared: the baseline was scored {obstacle}.")
            return
        ours, theirs = (self._budgets(each.tests[0]) for each in (row, baseline))
        row.notes += [
            f"{name} took {ours[name]}; the baseline's took {theirs[name]}."
            for name in ours
            if theirs.get(name, ours[name]) != ours[name]
        ]
        for name in ROUGE_TYPES:
            row.differences[name] = estimate(self._matrix(row, name) - self._matrix(baseline, name))

    def _matrix(self, row: Row, name: str) -> np.ndarray:
        return 100 * np.array([self._scored(test).f1[name] for test in row.tests])


def _unlike(ours: _Scored, theirs: _Scored) -> str | None:
    """Why the two scores of an example are not of the same thing."""
    if ours.documents != theirs.documents:
        return "on other examples"
    if ours.setup.language != theirs.setup.language:
        return "with the ROUGE of another language"
    if ours.setup.rows != theirs.setup.rows:
        return "against other references. Cut ones depend on the vocabulary and the target length"
    return None


def _budgets(test: Stage) -> dict[str, str]:
    names = {"pretrain": "Pre-training", "finetune": "Fine-tuning"}
    budgets, stage = {}, test.parent
    while stage and stage.kind in names:
        count = "an unknown number of" if (steps := stage.steps()) is None else f"{steps:,}"
        rows = stage.settings["Training.batch_size"]
        budgets[names[stage.kind]], stage = f"{count} steps of {rows:,} rows", stage.parent
    return budgets


def _score(test: Stage) -> _Scored:
    setup, rows = results.read_setup(test.folder), results.read_predictions(test.folder)
    assert setup
    assert rows
    texts = [row.prediction for row in rows], [row.reference for row in rows]
    documents = results.digest([row.index, row.document] for row in rows)
    empty_share = sum(not row.prediction for row in rows) / len(rows)
    return _Scored(setup, documents, f1_per_example(*texts, setup.language), empty_share)
