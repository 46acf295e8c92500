"""Plots, as SVG to put in a report or a notebook. They hold numbers and our own words only."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pegasus_jax.evaluation.scores import Scored
from pegasus_jax.metrics.rouge import ROUGE_TYPES
from pegasus_jax.metrics.style import NOVEL_SIZES
from pegasus_jax.text.words import split_words

_OURS, _REFERENCES, _LEAD, _PAPER = "#2563a8", "#e0a040", "#7cc0b0", "#9aa5b1"
HOUSE_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}
_STYLE = HOUSE_STYLE | {
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "pegasus",  # Else its ids are random, and no two reports are the same.
    "ytick.left": False,
}


def draw(scored: Scored, systems: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """By caption. `systems` are the scores to compare, ours first."""
    with matplotlib.style.context(["default", _STYLE]):
        plots = {
            "Mean ROUGE, with 95% intervals": _comparison(systems),
            "How the examples score": _spread(scored.f1),
            "Length in words": _lengths(scored),
        }
        if "coverage" in scored.scores:
            plots["Word sequences that the document lacks"] = _novelty(scored.scores)
        return {caption: _svg(axes) for caption, axes in plots.items()}


def with_lead(scores: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    lead = scores.get("lead")
    return {"Predictions": scores} | ({f"Lead-{lead['sentences']}": lead} if lead else {})


def draw_differences(found: Mapping[str, Any]) -> dict[str, str]:
    """By caption, for each system of a comparison but the first."""
    plots = {}
    with matplotlib.style.context(["default", _STYLE]):
        for system in found["systems"][1:]:
            axes = _axes("", "F1 gained")
            axes.axhline(0, color=_PAPER)
            for place, name in enumerate(ROUGE_TYPES):
                own = found[name]["against_first"][system]
                axes.plot([place] * 2, own["interval"] or [own["difference"]] * 2, color=_OURS)
                axes.plot(place, own["difference"], "o", color=_OURS)
            axes.set_xticks(range(4), [name.replace("rouge", "ROUGE-") for name in ROUGE_TYPES])
            axes.margins(0.15)
            plots[f"{system}, with 95% intervals"] = _svg(axes, is_from_zero=False)
    return plots


def draw_training(
    losses: Mapping[int, float], validations: Mapping[int, Mapping[str, float]]
) -> dict[str, str]:
    """By caption. Both are by step."""

    def curves(up: str, names: Mapping[str, str]) -> Axes:
        axes = _axes("Step", up)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for (name, label), colour in zip(names.items(), (_REFERENCES, _LEAD, _OURS), strict=False):
            if points := {step: own[name] for step, own in validations.items() if name in own}:
                axes.plot(*zip(*points.items(), strict=True), "o-", color=colour, label=label)
        return axes

    with matplotlib.style.context(["default", _STYLE]):
        loss = curves("", {"loss": "Validation"})
        loss.plot(*zip(*losses.items(), strict=True), color=_OURS, label="Training", zorder=1.9)
        plots = {"Loss": _svg(loss, is_from_zero=False)}
        rouge = curves("F1", {name: name.replace("rouge", "ROUGE-") for name in ROUGE_TYPES})
        return plots | ({"Validation": _svg(rouge)} if rouge.lines else {})


def _comparison(systems: Mapping[str, Mapping[str, Any]]) -> Axes:
    axes = _axes("", "F1")
    types = [name for name in next(iter(systems.values())) if name.startswith("rouge")]
    width = 0.8 / len(systems)
    for order, (label, scores) in enumerate(systems.items()):
        shown = [name for name in types if name in scores]
        places = [types.index(name) + width * (order + 0.5) - 0.4 for name in shown]
        colour = _PAPER if "intervals" not in scores else _LEAD if order else _OURS
        axes.bar(places, [scores[name] for name in shown], 0.92 * width, color=colour, label=label)
        for place, name in zip(places, shown, strict=True):
            if interval := scores.get("intervals", {}).get(name):
                axes.vlines(place, *interval, color="#1c2530")
    axes.set_xticks(range(len(types)), [name.replace("rouge", "ROUGE-") for name in types])
    return axes


def _spread(f1: Mapping[str, Sequence[float]]) -> Axes:
    axes = _axes("ROUGE-1 F1", "Examples")
    axes.hist(100 * np.array(f1["rouge1"]), bins=20, range=(0, 100), color=_OURS, rwidth=0.92)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return axes


def _lengths(scored: Scored) -> Axes:
    lengths = np.array(
        [[len(split_words(text)) for text in (r.prediction, r.reference)] for r in scored.rows]
    )
    longest = int(np.percentile(lengths, 99.5, axis=0, method="higher").max())
    is_clipped = lengths.max() > longest
    axes = _axes("Words" + " (the last bar holds all longer ones)" * int(is_clipped), "Examples")
    step = 1 + longest // 30
    edges = list(np.arange(0, longest + step + 1, step) - 0.5)
    labels = ["Predictions", "References"]
    axes.hist(
        np.minimum(lengths, longest), edges, color=[_OURS, _REFERENCES], label=labels, rwidth=0.85
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _novelty(scores: Mapping[str, Any]) -> Axes:
    axes = _axes("Words in the sequence", "Novel, %")
    for label, facts, shift, colour in (
        ("Predictions", scores, -0.19, _OURS),
        ("References", scores["references"], 0.19, _REFERENCES),
    ):
        shares = [facts[f"novel_{n}grams"] for n in NOVEL_SIZES]
        axes.bar(np.add(NOVEL_SIZES, shift), shares, 0.35, color=colour, label=label)
    axes.set(xticks=NOVEL_SIZES, ylim=(0, 100))
    return axes


def _axes(across: str, up: str) -> Axes:
    return Figure((4.4, 2.7), layout="constrained").add_subplot(xlabel=across, ylabel=up)


def _svg(axes: Axes, *, is_from_zero: bool = True) -> str:
    if is_from_zero:
        axes.set_ylim(bottom=0)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            loc="lower left", bbox_to_anchor=(-0.03, 1), ncols=3, handlelength=1, columnspacing=1
        )
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=unsigned)
    return "<svg" + text.getvalue().partition("<svg")[2]
