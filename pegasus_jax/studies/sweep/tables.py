"""From saved predictions to the results: as rows, as Markdown to read, and as records and CSV."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pegasus_jax.evaluation import paper, results
from pegasus_jax.metrics.intervals import Estimate, estimate, p_text, paired
from pegasus_jax.metrics.rouge import ROUGE_TYPES, f1_per_example
from pegasus_jax.runtime import hashing
from pegasus_jax.studies.sweep.cells import CellResult
from pegasus_jax.studies.sweep.stages import Stage
from pegasus_jax.studies.sweep.study import Size, Study, describe
from pegasus_jax.text.cells import to_csv


@dataclasses.dataclass
class ResultRow:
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
    f1_SN: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # By seed and example.
    scores: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    differences: dict[str, Estimate] = dataclasses.field(default_factory=dict)  # From the baseline.
    adjusted_p: dict[str, float | None] = dataclasses.field(default_factory=dict)
    paper: dict[str, float] = dataclasses.field(default_factory=dict)
    caveats: list[str] = dataclasses.field(default_factory=list)


class _TestScores(NamedTuple):
    setup: results.Setup
    documents: str  # A digest.
    f1: dict[str, list[float]]
    empty_share: float


def tabulate(study: Study, outcomes: Sequence[CellResult]) -> list[ResultRow]:
    rows = [_row(study, outcome) for outcome in outcomes]
    done = [row for row in rows if row.tests]
    baselines = {(row.task, row.size): row for row in done if row.arm == study.baseline}
    first: dict[tuple[object, ...], ResultRow] = {}
    compared: dict[str, list[tuple[ResultRow, ResultRow]]] = {}  # By task.
    for row in done:
        if (twin := first.setdefault((row.task, row.size, *row.tests), row)) is not row:
            row.notes.append(f"This is the same run as {twin.label}.")
        baseline = baselines.get((row.task, row.size), row)
        if baseline.tests != row.tests and _note_unlikeness(row, baseline):
            compared.setdefault(row.task, []).append((row, baseline))
    for pairs in compared.values():
        found = paired([(row.f1_SN, baseline.f1_SN) for row, baseline in pairs])
        for (row, _), own in zip(pairs, found, strict=True):
            row.differences = {name: each.estimate for name, each in own.items()}
            row.adjusted_p = {name: each.adjusted_p for name, each in own.items()}
    return rows


def _row(study: Study, outcome: CellResult) -> ResultRow:
    cell, arm = outcome.cell, study.arm(outcome.cell.arm)
    notes = [str(each) for each in outcome.obstacles if each.state == "failed"]
    notes += [f"Not chosen from: {each}" for each in outcome.passed_over]
    row = ResultRow(cell.arm, arm.label, cell.task, cell.size, "done", notes)
    if cell.why_empty:
        return dataclasses.replace(row, state="not applicable", notes=[cell.why_empty])
    if outcome.obstacles or not outcome.chosen:  # A mean over some of the seeds would mislead.
        states = [obstacle.state for obstacle in outcome.obstacles]
        return dataclasses.replace(row, state="failed" if "failed" in states else states[0])
    row.chosen, row.tests = describe(outcome.chosen.choice), outcome.chosen.tests
    seeds = list(map(_score, row.tests))
    setup, row.examples = seeds[0].setup, seeds[0].setup.examples
    for name in ROUGE_TYPES:
        row.f1_SN[name] = 100 * np.array([seed.f1[name] for seed in seeds])
        found = estimate(row.f1_SN[name])
        if found.low is not None and found.high is not None:
            found = Estimate(found.mean, max(found.low, 0), min(found.high, 100))
        row.scores[name] = found
    if (empty := np.mean([seed.empty_share for seed in seeds])) >= 0.01:
        row.notes.append(f"{empty:.0%} of the summaries are empty.")
    row.paper = paper.arm_figures(arm.paper, cell.size, setup)
    row.caveats = paper.arm_caveats(arm.paper, setup) if row.paper else []
    return row


def _note_unlikeness(row: ResultRow, baseline: ResultRow) -> bool:
    """Returns whether the two can be compared all the same."""
    if obstacle := _unlike(_score(row.tests[0]), _score(baseline.tests[0])):
        row.notes.append(f"Not compared: the baseline was scored {obstacle}.")
        return False
    ours, theirs = _budgets(row.tests[0]), _budgets(baseline.tests[0])
    row.notes += [
        f"{name} took {ours[name]}; the baseline's took {theirs[name]}."
        for name in ours
        if theirs.get(name, ours[name]) != ours[name]
    ]
    return True


def _unlike(ours: _TestScores, theirs: _TestScores) -> str | None:
    """Why the two scores of an example are not of the same thing."""
    if ours.documents != theirs.documents:
        return "on other examples"
    if ours.setup.language != theirs.setup.language:
        return "with the ROUGE of another language"
    if ours.setup.rows != theirs.setup.rows:
        return "against other references. Cut ones depend on the vocabulary and the target length"
    return None


@functools.cache
def _budgets(test: Stage) -> dict[str, str]:
    names = {"pretrain": "Pre-training", "finetune": "Fine-tuning"}
    rounds: dict[str, list[str]] = {}
    stage = test.parent
    while stage and stage.kind in names:
        count = "an unknown number of" if (steps := stage.steps()) is None else f"{steps:,}"
        rows = stage.settings["Training.batch_size"]
        rounds.setdefault(names[stage.kind], []).insert(0, f"{count} steps of {rows:,} rows")
        stage = stage.parent
    return {name: ", then ".join(each) for name, each in rounds.items()}


@functools.cache  # The tables are written again after each cell.
def _score(test: Stage) -> _TestScores:
    setup, rows = results.read_setup(test.folder), results.read_predictions(test.folder)
    assert setup
    assert rows
    texts = [row.prediction for row in rows], [row.reference for row in rows]
    documents = hashing.digest([row.index, row.document] for row in rows)
    empty_share = sum(not row.prediction for row in rows) / len(rows)
    return _TestScores(setup, documents, f1_per_example(*texts, setup.language), empty_share)


def shown_types(task: str) -> dict[str, str]:
    return {
        name: name.replace("rouge", "ROUGE-")
        for name in ("rouge1", "rouge2", paper.rouge_l_variant(task))
    }


def size_text(size: Size) -> str:
    return size if size == "all" else f"{size:,}"


def as_record(row: ResultRow) -> dict[str, Any]:
    record = {key: getattr(row, key) for key in ("task", "arm", "label", "size", "state")}
    record |= {"seeds": len(row.tests) or None, "examples": row.examples}
    for name in ROUGE_TYPES:
        score, difference = (of.get(name) or (None,) * 4 for of in (row.scores, row.differences))
        ends = ("", "_low", "_high", "_diff", "_diff_low", "_diff_high", "_p", "_p_holm", "_paper")
        values = (*score[:3], *difference, row.adjusted_p.get(name), row.paper.get(name))
        record |= {name + end: value for end, value in zip(ends, values, strict=True)}
    return record | {
        "chosen": row.chosen,
        "notes": " ".join(row.notes),
        "evaluations": " ".join(test.folder.name for test in row.tests),
        "models": " ".join(test.parent.folder.name for test in row.tests if test.parent),
    }


def as_csv(rows: Sequence[ResultRow]) -> bytes:
    table = list(map(as_record, rows))
    return to_csv([list(table[0]), *(list(map(_rounded, each.values())) for each in table)])


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def as_markdown(study: Study, rows: Sequence[ResultRow]) -> str:
    blocks = ["# Results"]
    for task in study.config.tasks:
        blocks += _task_blocks(study, task, [row for row in rows if row.task == task])
    return "\n\n".join([*blocks, "## Method", _method(study)]) + "\n"


def _task_blocks(study: Study, task: str, rows: Sequence[ResultRow]) -> Iterator[str]:
    types, has_sizes = shown_types(task), study.config.sizes != ("all",)
    keys = ["Arm", *["Examples"] * has_sizes]

    def key(row: ResultRow) -> list[str]:
        return [_text(row.label), *[size_text(row.size)] * has_sizes]

    yield f"## {_text(task)}"
    if counts := sorted({row.examples for row in rows if row.examples}):
        yield f"Scored on {' or '.join(f'{count:,}' for count in counts)} test examples."
    table = [[*keys, *types.values(), "Seeds", "Chosen on validation", "Paper"]]
    for row in rows:
        scores = (
            [_interval(row.scores[name]) for name in types] if row.scores else [row.state, "", ""]
        )
        theirs = "/".join(f"{row.paper[name]:.2f}" for name in types if name in row.paper)
        table.append([*key(row), *scores, str(len(row.tests) or ""), _text(row.chosen), theirs])
    yield _table(table)
    if compared := [row for row in rows if row.differences]:
        yield f"Differences from {_text(study.arm(study.baseline).label)}:"
        table = [[*keys, *(cell for title in types.values() for cell in (title, "p"))]]
        for row in compared:
            pairs = (
                (_interval(row.differences[n], "+"), p_text(row.adjusted_p.get(n))) for n in types
            )
            table.append([*key(row), *(cell for pair in pairs for cell in pair)])
        yield _table(table)
    if notes := [f"- {', '.join(key(row))}: {_text(note)}" for row in rows for note in row.notes]:
        yield "\n".join(notes)
    if systems := {row.label: study.arm(row.arm).paper for row in rows if row.paper}:
        named = "; ".join(f"{system} for {_text(label)}" for label, system in systems.items())
        yield f"The paper's figures are for its own models and budgets: {named}."
    if caveats := dict.fromkeys(caveat for row in rows for caveat in row.caveats):
        yield "Where the measurement here differs:\n\n" + "\n".join(f"- {c}" for c in caveats)


def _method(study: Study) -> str:
    seeds = len(study.config.seeds)
    if seeds == 1:
        covered = (
            "the sampling of test examples only: with one seed, the luck of training is unknown"
        )
    elif study.config.pretrain_each_seed:
        covered = "the sampling of test examples, and the seed of pre-training and fine-tuning"
    else:
        covered = (
            "the sampling of test examples and the seed of fine-tuning, but not of pre-training, "
            "which each arm did once"
        )
    rough = " So few seeds make them wide and rough." if 1 < seeds < 5 else ""
    return (
        f"Scores are mean F1 against {study.config.references} references. In brackets are 95% "
        f"intervals, which cover {covered}.{rough} Differences are paired by example and by seed. "
        "Their p values are two-sided, and adjusted by Holm's method for the comparisons in their "
        "column; their intervals are not adjusted."
    )


def _interval(value: Estimate, sign: str = "") -> str:
    mean = f"{value.mean:{sign}.2f}"
    return mean if value.low is None else f"{mean} ({value.low:.2f} to {value.high:.2f})"


def _table(table: Sequence[Sequence[str]]) -> str:
    """Without its empty columns, and aligned for a terminal."""
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    widths = [max(3, *map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True)
    lines = [head, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _text(text: str) -> str:
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    marks = r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=^\d)[.)](?= )"
    return re.sub(marks, r"\\\g<0>", line)
