"""Scores as tables, for a terminal and a notebook. It imports quickly."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pegasus_jax.errors import require
from pegasus_jax.runtime.display import Part, as_html, as_text

if TYPE_CHECKING:
    from pegasus_jax.evaluation.scores import Predictions, Scored


class RougeScores(dict[str, Any]):
    def _repr_html_(self) -> str:
        rows = [[name, *_with_interval(self, name)] for name in self if name != "intervals"]
        return as_html([[["", "F1", "95% interval" * ("intervals" in self)], *rows]])


class Evaluation(dict[str, Any]):
    """What `evaluate --json` prints. That of a mixture has one of these for each of its "tasks"."""

    def __init__(
        self,
        scores: Mapping[str, Any],
        checkpoint: str,
        given: "Predictions | None" = None,
        scored: "Scored | None" = None,
    ) -> None:
        super().__init__(scores)
        self.checkpoint, self._given, self._scored = checkpoint, given, scored

    @property
    def given(self) -> "Predictions":
        remedy = "Take one of them, as in evaluation['tasks'][NAME]."
        require(self._given is not None, f"A mixture's tasks are scored apart. {remedy}")
        assert self._given
        return self._given

    @property
    def predictions(self) -> list[dict[str, Any]]:
        """The rows of predictions.jsonl."""
        return [dict(vars(row)) for row in self.given.rows]

    def _repr_html_(self) -> str:
        from pegasus_jax.evaluation import plots

        drawn = plots.draw(self._scored, plots.with_lead(self)) if self._scored else None
        return as_html(score_tables(self), drawn)


class Differences(dict[str, Any]):
    """What `compare --json` prints."""

    def tables(self) -> Iterator[Part]:
        from pegasus_jax.metrics.intervals import p_text

        first, *others = self["systems"]
        names = [name for name in self if name not in ("systems", "examples", "method")]
        for system in others:
            yield f"{system} against {first}"
            table = [["", "first", "this", "difference", "95% interval", "p"]]
            for name in names:
                means, own = self[name]["scores"], self[name]["against_first"][system]
                ends = " to ".join(f"{end:+.2f}" for end in own["interval"] or ())
                cells = f"{own['difference']:+.2f}", ends, p_text(own["adjusted_p"])
                table.append([name, *(f"{means[each]:.2f}" for each in (first, system)), *cells])
            yield table
        adjusted = f", adjusted for {len(others)} comparisons by Holm's method" * (len(others) > 1)
        yield f"Examples: {self['examples']:,}. p is of a paired t-test{adjusted}."

    def _repr_html_(self) -> str:
        from pegasus_jax.evaluation import plots

        return as_html(self.tables(), plots.draw_differences(self))


def score_tables(scores: Mapping[str, Any]) -> Iterator[Part]:
    if "tasks" in scores:
        for name, own in scores["tasks"].items():
            yield f"Task {name}"
            yield from score_tables(own)
        return
    rest = dict(scores)
    intervals, references, method = map(rest.pop, ("intervals", "references", "method"))
    examples, lead = rest.pop("examples"), rest.pop("lead", None)
    trained, others = rest.pop("trained_on", 0), rest.pop("without_trained", None)
    systems = {"predictions": scores} | ({"not trained on": others} if others else {})
    headings = [cell for name in systems for cell in (name, "95% interval")]
    table = [["", *headings, f"lead-{lead['sentences']}" if lead else ""]]
    for name in (*intervals, "bleu"):
        del rest[name]
        cells = [cell for each in systems.values() for cell in _with_interval(each, name)]
        table.append([name, *cells, as_text(lead[name]) if name in (lead or ()) else ""])
    style = [[name, as_text(rest.pop(name)), as_text(value)] for name, value in references.items()]
    style += [[name, as_text(rest.pop(name))] for name in ("support", "doubtful") if name in rest]
    own = {f"task: {name}": value for name, value in rest.pop("task_metrics", {}).items()}
    table += [[name, as_text(value)] for name, value in (rest | own).items()]
    yield [*table, [""], ["", "predictions", "references"], *style]
    words = "stemmed" if method["stemming"] else f"not stemmed ({method['language']})"
    split = "" if method["sentences"] == "lines" else "; a text of one line is split"
    yield (
        f"Examples: {examples:,}. References: {method['references']}. "
        f"ROUGE: {words}, with lines as sentences{split}."
    )
    if trained:
        remainder = f' "not trained on" scores the other {others["examples"]:,}.' if others else ""
        yield f"The checkpoint was fine-tuned on {trained:,} of these examples.{remainder}"


def _with_interval(scores: Mapping[str, Any], name: str) -> tuple[str, str]:
    ends = scores.get("intervals", {}).get(name)
    return as_text(scores[name]), f"{ends[0]:.2f} to {ends[1]:.2f}" if ends else ""
