"""The scores by which calibration ranks a document's candidate summaries."""

import math
from collections.abc import Sequence

from pegasus_jax.data.seqio.bound import BoundTask
from pegasus_jax.errors import require, suggest
from pegasus_jax.evaluation.cases import Case
from pegasus_jax.evaluation.task_metrics import TaskMetrics
from pegasus_jax.metrics import rouge
from pegasus_jax.metrics.support import SUPPORT
from pegasus_jax.store.origin import Origin

_USUAL = "rouge1", "rouge2", "rougeL"
_DIGITS = 9  # Scores that differ by rounding alone are a tie.


def blended(closeness: float, support: float) -> float:
    """Of two scores from 0 to 100. Neither a copy nor a good guess does well on one alone."""
    return math.sqrt(closeness * support)


class Judge:
    def __init__(
        self, task: BoundTask, metric: str | None, language: str, checker: str | None
    ) -> None:
        """`checker` is the digest of that whose support it is given."""
        self.language = language
        self._task, self._metric, self._own = task, metric, TaskMetrics(task, [])
        self._is_own = metric not in (None, SUPPORT, *rouge.ROUGE_TYPES)
        code = self._own.digest if self._is_own else checker
        settings = {"metric": metric, "language": language, "code": code}
        self.digest = Origin(settings=settings).digest[:12]  # Of all that decides its scores.

    def __call__(
        self, case: Case, summaries: Sequence[str], supports: Sequence[float] = ()
    ) -> list[float]:
        if self._is_own:
            return [round(self._own_score(case, summary), _DIGITS) for summary in summaries]
        f1 = rouge.f1_per_example(summaries, [case.reference] * len(summaries), self.language)
        columns = [f1[name] for name in ([self._metric] if self._metric in f1 else _USUAL)]
        scores = [100 * sum(row) / len(row) for row in zip(*columns, strict=True)]
        if supports:
            scores = [blended(x, 100 * y) for x, y in zip(scores, supports, strict=True)]
        return [round(each, _DIGITS) for each in scores]

    def _own_score(self, case: Case, summary: str) -> float:
        found = self._own.of_texts([case], [summary])
        # As in validation, a task's metric with a name of ours goes by another.
        name = str(self._metric)
        name = name if name in found else name.removeprefix("task_")
        require(
            name in found,
            f"--rank-by is {self._metric!r}, which task {self._task.name} does not give for a "
            f"target and a prediction. {suggest(name, [*rouge.ROUGE_TYPES, SUPPORT, *found])}",
        )
        require(
            isinstance(found[name], int | float),
            f"The metric {name} gives no finite number for the summary {summary[:80]!r} of example "
            f"{case.index} in {self._task.name}. To rank by it, have it give one for every text.",
        )
        return float(found[name])
