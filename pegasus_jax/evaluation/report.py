"""HTML pages that need nothing else: no script, no font, no request."""

import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np

from pegasus_jax.evaluation import paper, plots
from pegasus_jax.evaluation.comparison import Comparison
from pegasus_jax.evaluation.marking import MarkedText, mark_copies, mark_doubts
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.evaluation.scores import Scored
from pegasus_jax.metrics.facts import unsupported_facts
from pegasus_jax.metrics.intervals import p_text
from pegasus_jax.metrics.rouge import ROUGE_TYPES, describe_ignored_letters
from pegasus_jax.metrics.support import SUPPORT

_SHOWN_AT_EACH_END, _SHOWN_OF_A_KIND = 4, 10
_MOST_GROUPS, _SMALLEST_GROUP = 20, 25
# Documents share this many characters, so that the page stays small enough to send.
_DOCUMENT_BUDGET, _LEAST_SHOWN, _MOST_SHOWN = 4_000_000, 300, 20_000


def render(scored: Scored, source: str, task_scores: Mapping[str, Any] | None = None) -> bytes:
    """`source` names the data for the reader."""
    scores, setup = scored.scores, scored.setup
    task, language = setup.task if setup else "", scores["method"]["language"]
    published = paper.rows(task)
    systems = plots.with_lead(scores)
    best = {"Paper's LARGE, C4": published["PEGASUS-LARGE, C4"]} if published else {}
    shown = min(max(_DOCUMENT_BUDGET // len(scored.rows), _LEAST_SHOWN), _MOST_SHOWN)
    trained = set(setup.trained_on if setup else ())
    examples: list[dict[str, Any]] = [
        _example(scored, at, row, shown) | {"is_trained": row.index in trained}
        for at, row in enumerate(scored.rows)
    ]
    doubted = (x for x in examples if x["lacked"] or (x["check"] and x["check"].is_doubtful))
    return _page(
        "report.html",
        title=f"Evaluation on {task if published else source.rstrip('/').rpartition('/')[2]}",
        source=source,
        scores=scores,
        task_scores=task_scores or {},
        setup=setup,
        types=ROUGE_TYPES,
        systems=systems,
        published=published,
        variant=paper.rouge_l_variant(task),
        footnote=paper.footnote(task),
        caveats=paper.caveats(setup, language) if setup and published else [],
        ignored_letters=describe_ignored_letters((row.reference for row in scored.rows), language),
        plots=plots.draw(scored, systems | best),
        groups=_groups(sorted(examples, key=lambda example: example["mean"])),
        doubted=sorted(doubted, key=_doubts)[:_SHOWN_OF_A_KIND],
    )


def render_comparison(comparison: Comparison) -> bytes:
    """With the examples on which the last system and the first differ most."""
    systems, (first, *_, last) = comparison.systems, comparison.values
    rows = [list(each.rows) for each in systems.values()]
    gains = {"ROUGE": np.mean([last[name] - first[name] for name in ROUGE_TYPES[:3]], axis=0)}
    gains |= {SUPPORT: last[SUPPORT] - first[SUPPORT]} if SUPPORT in first else {}

    def examples_at(at: int) -> list[dict[str, Any]]:
        pairs = zip(systems.values(), rows, strict=True)
        return [_example(scored, at, own[at], _MOST_SHOWN) for scored, own in pairs]

    parts = [
        {
            "title": f"Where {list(systems)[winner]} has the better {name}",
            "measure": "the difference in " + (name if name == SUPPORT else "mean ROUGE-1, -2, -L"),
            "examples": [examples_at(at) for at in order[:_SHOWN_OF_A_KIND] if own[at] > 0],
        }
        for name, gain in gains.items()
        for winner, own in ((-1, gain), (0, -gain))
        if own[(order := np.argsort(-own, kind="stable"))[0]] > 0
    ]
    shown = {"result": comparison.as_json(), "names": list(first), "parts": parts}
    return _page("comparison.html", title="Comparison", p_text=p_text, **shown)


def _page(template: str, **values: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0], "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template(template).render(values).encode(errors="replace")


def _example(scored: Scored, at: int, row: Prediction, shown: int) -> dict[str, Any]:
    """`shown` counts the characters of its document."""
    check = scored.checked.checks[at] if scored.checked else None
    prediction, document, lacked = [MarkedText(row.prediction)], None, []
    if row.document is not None:
        prediction, document = mark_copies(row.prediction, row.document, shown)
        lacked = unsupported_facts(
            row.prediction, row.document, scored.scores["method"]["language"]
        )
    f1 = [100 * scored.f1[name][at] for name in ROUGE_TYPES]
    in_spans = sum(len(piece.text) for piece in prediction if piece.copied > 1)
    return {
        "row": row,
        "f1": f1,
        "mean": statistics.fmean(f1[:3]),
        "prediction": mark_doubts(prediction, lacked, check) if row.prediction.strip() else [],
        "document": document,
        "hidden": max(0, len(row.document or "") - shown),
        "lacked": len(lacked),
        "check": check,
        "copied": 100 * in_spans / max(1, len(row.prediction)),
    }


def _doubts(example: Mapping[str, Any]) -> tuple[bool, float, int]:
    """The most doubted first. An empty summary has no support, but nothing to read either."""
    check = example["check"]
    return not example["prediction"], check.support if check else 0, -example["lacked"]


def _groups(examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The two ends are open. A browser lays out a closed group only when it is opened."""
    total, ends = len(examples), _SHOWN_AT_EACH_END
    edges = [0, total]
    if total > 3 * ends:
        size = max(_SMALLEST_GROUP, math.ceil((total - 2 * ends) / _MOST_GROUPS))
        edges = [0, *range(ends, total - ends, size), total - ends, total]
    return [
        {"first": start + 1, "last": stop, "examples": examples[start:stop]}
        for start, stop in itertools.pairwise(edges)
    ]
