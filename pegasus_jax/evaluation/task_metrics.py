"""The metrics that a SeqIO task brings beside ours."""

import inspect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import seqio

from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.packing import Example
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask, TaskSettings
from pegasus_jax.data.seqio.tasks import takes_documents, text_metrics
from pegasus_jax.data.seqio.vocabulary import lending
from pegasus_jax.decoding.likelihood import Pair
from pegasus_jax.errors import UserError, require
from pegasus_jax.evaluation.cases import Case
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.text.vocabulary import cut_and_end

log = logging.getLogger(__name__)

_NO_IDS = Example(np.zeros(0, np.int32), np.zeros(0, np.int32))


class Outputs(NamedTuple):
    """What the model gives for each case. A list that no metric takes may be empty."""

    predictions: Sequence[str]
    target_scores: Sequence[float]  # Log-likelihoods.
    prediction_scores: Sequence[float]


class TaskMetrics:
    def __init__(self, bound: BoundTask, cases: Sequence[Case]) -> None:
        self._bound, self._cases, task = bound, cases, bound.task
        if len(task.metric_fns) < len(task.metric_objs):
            log.warning("%s has metric_objs, which are not run. Give metric_fns.", task.name)
        # Every evaluation has the results of `text_metrics` anyway.
        self._of_predictions = [
            each for each in task.predict_metric_fns if each is not text_metrics
        ]
        self._of_scores, self._of_both = task.score_metric_fns, task.predict_with_aux_metric_fns
        self.need_predictions = bool(self._of_predictions or self._of_both)
        self._left_out: set[str] = set()

    @property
    def digest(self) -> str:
        """Of the files that define them, so that scores from before an edit are not reused."""
        own = *self._of_predictions, *self._of_scores, *self._of_both
        return digest(map(_code_of, (*own, self._bound.task.postprocessor) if own else ()))

    def outputs(
        self, predictions: Sequence[str], log_likelihood: Callable[[list[Pair]], list[float]]
    ) -> Outputs:
        """Runs the model where a metric takes scores, so all hosts must call it."""
        examples = [case.example for case in self._cases]
        targets = [(each.inputs, each.targets) for each in examples if self._of_scores]
        encoded = self._bound.vocabulary.resolve().encode_all(predictions if self._of_both else [])
        written = [
            (each.inputs, cut_and_end(ids, self._bound.data.target_length))
            for each, ids in zip(examples, encoded, strict=False)
        ]
        scores = (log_likelihood(pairs) if pairs else [] for pairs in (targets, written))
        return Outputs(predictions, *scores)

    def perfect_outputs(self) -> Outputs:
        """Made up, to learn the metrics' names without a model."""
        scores = [-1.0] * len(self._cases)
        return Outputs([case.reference for case in self._cases], scores, scores)

    def __call__(self, outputs: Outputs) -> dict[str, Any]:
        """The results, as plain JSON values."""
        if not (self.need_predictions or self._of_scores):
            return {}
        texts = outputs.predictions if self.need_predictions else []
        return self._results(self._cases, texts, outputs)

    def of_texts(self, cases: Sequence[Case], predictions: Sequence[str]) -> dict[str, Any]:
        """The results of the metrics that take nothing but texts."""
        return self._results(cases, predictions, None)

    def of_rows(self, rows: Sequence[Prediction]) -> dict[str, Any]:
        """Likewise, for predictions that were saved."""
        require(
            bool(self._of_predictions),
            f"Task {self._bound.name} has no metric of its own that takes predictions. Leave out "
            "--task, or name another.",
        )
        require(
            all(row.document is not None for row in rows)
            or not any(map(takes_documents, self._of_predictions)),
            f"A metric of {self._bound.name} takes documents. Give each row a field `document`, or "
            "name its field with --input-field.",
        )
        cases = [Case(x.index, _NO_IDS, x.document or "", x.reference, {}, 0) for x in rows]
        return self.of_texts(cases, [row.prediction for row in rows])

    def _results(
        self, cases: Sequence[Case], texts: Sequence[str], scored: Outputs | None
    ) -> dict[str, Any]:
        references = [case.reference for case in cases]

        def run(metric: Callable, *given: Any) -> Any:
            more = {"documents": [x.document for x in cases]} if takes_documents(metric) else {}
            return metric(targets, *given, **more)

        try:
            with lending(self._bound.vocabulary):
                targets = self._postprocessed(references, cases, is_target=True)
                predictions = self._postprocessed(texts, cases, is_target=False)
                results = [run(metric, predictions) for metric in self._of_predictions]
                if scored:
                    aux_values = {"scores": list(scored.prediction_scores)}
                    results += [run(each, [*scored.target_scores]) for each in self._of_scores]
                    results += [run(each, predictions, aux_values) for each in self._of_both]
                found = {name: value for result in results for name, value in result.items()}
        except Exception as error:  # It is the user's code, and may raise anything.
            raise UserError(
                f"A metric or the postprocessor of {self._bound.name} failed: "
                f"{type(error).__name__}: {error}. Mend it, and run this again."
            ) from error
        scores = {}
        for name, value in found.items():
            try:
                scores[str(name)] = _plain(value)
            except TypeError:
                if name not in self._left_out:
                    log.warning("The metric %s is left out: it is neither numbers nor text.", name)
                self._left_out.add(name)
        return scores

    def _postprocessed(
        self, texts: Sequence[str], cases: Sequence[Case], *, is_target: bool
    ) -> list[Any]:
        def example(case: Case) -> dict[str, Any]:
            raw = {"inputs_pretokenized": case.document, "targets_pretokenized": case.reference}
            return case.features or {key: text.encode() for key, text in raw.items()}

        return [
            self._bound.task.postprocess_fn(text, example=example(case), is_target=is_target)
            for text, case in zip(texts, cases, strict=False)
        ]


def metrics_of_task(name: str, modules: Sequence[str]) -> TaskMetrics:
    """For predictions that were saved. None of the task's data is read."""
    data = DataConfig(task=name, modules=tuple(modules))
    task, *others = registry.find_tasks(TaskSettings(data), pairs=True)
    require(not others, f"{name} is a mixture. Give --task one of its tasks.")
    return TaskMetrics(task, [])


def _plain(value: Any) -> Any:
    if isinstance(value, seqio.metrics.Scalar | seqio.metrics.Text):
        value = value.value if isinstance(value, seqio.metrics.Scalar) else value.textdata
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN.
    if not isinstance(value, str | int | float | None):
        raise TypeError(type(value))
    return value


def _code_of(function: Any) -> str | None:
    inner = getattr(function, "func", function)  # Of a partial.
    file = getattr(inspect.getmodule(inner), "__file__", None)
    is_there = file and paths.exists(paths.as_path(file))  # Not so a script on standard input.
    return paths.checksum(paths.as_path(str(file))) if is_there else None
