"""The results as Markdown, to read, and as records and CSV, to compute with."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pegasus_jax.evaluation.paper import rouge_l_variant
from pegasus_jax.metrics.rouge import ROUGE_TYPES
from pegasus_jax.studies.spreadsheets import to_csv
from pegasus_jax.studies.sweep.rows import Row
from pegasus_jax.studies.sweep.statistics import Estimate
from pegasus_jax.studies.sweep.study import Size, Study


def shown_types(task: str) -> dict[str, str]:
    return {
        name: name.replace("rouge", "ROUGE-")
        for name in ("rouge1", "rouge2", rouge_l_variant(task))
    }


def size_text(size: Size) -> str:
    return size if size == "all" else f"{size:,}"


def records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [_record(row) for row in rows]


def _record(row: Row) -> dict[str, Any]:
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


def as_csv(rows: Sequence[Row]) -> bytes:
    table = records(rows)
    return to_csv([list(table[0]), *(list(map(_rounded, each.values())) for each in table)])


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def as_markdown(study: Study, rows: Sequence[Row]) -> str:
    blocks = ["# Results"]
    for task in study.config.tasks:
        blocks += _task_blocks(study, task, [row for row in rows if row.task == task])
    return "\n\n".join([*blocks, "## Method", _method(study)]) + "\n"


def _task_blocks(study: Study, task: str, rows: Sequence[Row]) -> Iterator[str]:
    types, has_sizes = shown_types(task), study.config.sizes != ("all",)
    keys = ["Arm", *["Examples"] * has_sizes]

    def key(row: Row) -> list[str]:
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
            pairs = ((_interval(row.differences[n], "+"), _p(row.adjusted_p.get(n))) for n in types)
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


def _p(value: float | None) -> str:
    return "" if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"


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
