"""Summarizes every example of a split once, and scores the summaries with the task's metrics."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
from tqdm import tqdm

from pegasus_jax.data import settings
from pegasus_jax.data.config import TFDS_PREFIX, DataConfig
from pegasus_jax.data.examples import Counts, Outcome, one_pass
from pegasus_jax.data.files import Row
from pegasus_jax.data.packing import Example
from pegasus_jax.data.registry import FILES_TASK
from pegasus_jax.data.sampling import describe_counts, warn_of_suspect_data
from pegasus_jax.data.tasks import rouge
from pegasus_jax.errors import require
from pegasus_jax.summarizer import Summarizer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Case:
    example: Example
    reference: str  # The raw text where there is one: neither cut nor tokenized.
    features: dict[str, Any]  # For a foreign task's postprocessor.


def collect_cases(task: seqio.Task, outcomes: Iterable[Outcome]) -> tuple[list[Case], Counts]:
    current = settings.current()
    vocabulary = current.resolve_vocabulary()
    cases: list[Case] = []
    counts: Counts = collections.Counter()
    for outcome in outcomes:
        outcome.count(counts, current.data.skip_bad_rows)
        features = outcome.record if isinstance(outcome.record, dict) else {}
        raw = features.get("targets_pretokenized", b"").decode(errors="replace")
        if isinstance(outcome.record, Row) and len(outcome.record.values) == 2:
            raw = outcome.record.values[1].strip()
        for example in outcome.examples:
            cases.append(Case(example, raw or vocabulary.decode(example.targets), features))
    warn_of_suspect_data(task.name, counts)
    return cases, counts


def data_to_score(
    data: DataConfig, split: str | None, run: Mapping[str, Any]
) -> tuple[DataConfig, str | None]:
    """Settings under which the split means what the user means, given the checkpoint's run."""
    trained = run.get("config", {})
    same_files = list(data.files) == trained.get("Data.files")
    if same_files and data.task == trained.get("Data.task"):
        # What that run held out is the only validation data that it never trained on.
        data = dataclasses.replace(
            data,
            validation_files=tuple(trained["Data.validation_files"]),
            held_out_share=trained["Data.held_out_share"],
        )
        if split == "validation":
            return data, split
    if not data.files or data.files[0].startswith(TFDS_PREFIX):
        return data, split
    if same_files:
        log.warning(
            "The checkpoint trained on these files. --split validation is what it held out."
        )
    split = split or "test"
    # All of the files are the split, with nothing held out.
    sources: dict[str, Any] = {data.task or FILES_TASK: {split.partition("[")[0]: data.files}}
    whole = dataclasses.replace(
        data, files=(), validation_files=(), held_out_share=0.0, sources=sources
    )
    return whole, split


def load_cases(task: seqio.Task, split: str, limit: int | None) -> list[Case]:
    outcomes = itertools.islice(one_pass(task, split, shuffle=False), limit)
    cases, counts = collect_cases(task, outcomes)
    require(bool(cases), f"Task {task.name} has no examples in {split}. Check --data or --split.")
    log.info("%s, %s: %s.", task.name, split, describe_counts(counts))
    return cases


def evaluate(
    summarizer: Summarizer, task: seqio.Task, cases: Sequence[Case]
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The scores, and each example's prediction and reference."""
    summaries = summarizer.stream_ids(case.example.inputs for case in cases)
    predictions = list(tqdm(summaries, total=len(cases), unit="doc", disable=None, leave=False))
    rows = [
        {"prediction": prediction, "reference": case.reference}
        for prediction, case in zip(predictions, cases, strict=True)
    ]
    return {"examples": len(cases), **_task_scores(task, cases, predictions)}, rows


def _task_scores(task: seqio.Task, cases: Sequence[Case], predictions: list[str]) -> dict[str, Any]:
    """ROUGE, and then whatever else the task measures."""
    scores: dict[str, Any] = rouge([case.reference for case in cases], predictions)
    others = [metric for metric in task.predict_metric_fns if metric is not rouge]
    if others:
        targets = [
            task.postprocess_fn(c.reference, example=c.features, is_target=True) for c in cases
        ]
        outputs = [
            task.postprocess_fn(prediction, example=case.features, is_target=False)
            for prediction, case in zip(predictions, cases, strict=True)
        ]
        for metric in others:
            for name, value in metric(targets, outputs).items():
                plain = value.value if isinstance(value, seqio.metrics.Scalar) else value
                # A task's own rouge1 may be computed otherwise, so it does not replace ours.
                scores[f"task_{name}" if name in scores else name] = np.asarray(plain).tolist()
    if len(task.predict_metric_fns) < len(task.metric_fns):
        log.warning("%s has metrics that need scores or other values; they are not run.", task.name)
    return scores
