"""The examples of a split, each with its place, its document and its reference."""

import collections
import dataclasses
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import seqio

from pegasus_jax.data import settings
from pegasus_jax.data.config import TFDS_PREFIX, DataConfig
from pegasus_jax.data.examples import Counts, Outcome, one_pass
from pegasus_jax.data.files import Row
from pegasus_jax.data.packing import Example
from pegasus_jax.data.registry import FILES_TASK
from pegasus_jax.data.sampling import describe_counts, warn_of_suspect_data
from pegasus_jax.errors import require

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Case:
    index: int  # In the split, from 0. A skipped record leaves a gap.
    example: Example
    # The raw texts where there are any: neither cut nor tokenized.
    document: str
    reference: str
    features: dict[str, Any]  # For a foreign task's postprocessor.


def collect_cases(
    task: seqio.Task, outcomes: Iterable[Outcome], limit: int | None = None
) -> tuple[list[Case], Counts]:
    current = settings.current()
    vocabulary = current.resolve_vocabulary()

    def raw_or_decoded(raw: Any, ids: np.ndarray) -> str:
        text = raw.decode(errors="replace") if isinstance(raw, bytes) else raw
        return (text if isinstance(text, str) else vocabulary.decode(ids)).strip()

    cases: list[Case] = []
    counts: Counts = collections.Counter()
    for outcome in outcomes:
        outcome.count(counts, current.data.skip_bad_rows)
        features = outcome.record if isinstance(outcome.record, dict) else {}
        raw = [features.get(f"{key}_pretokenized") for key in ("inputs", "targets")]
        if isinstance(outcome.record, Row) and len(outcome.record.values) == 2:
            raw = list(outcome.record.values)
        for example in outcome.examples:
            document, reference = map(raw_or_decoded, raw, (example.inputs, example.targets))
            cases.append(Case(len(cases) + skipped(counts), example, document, reference, features))
        if limit and len(cases) >= limit:
            break
    warn_of_suspect_data(task.name, counts)
    return cases[:limit], counts


def skipped(counts: Counts) -> int:
    return counts["bad_rows"] + counts["dropped"]


def load_cases(task: seqio.Task, split: str, limit: int | None) -> tuple[list[Case], Counts]:
    cases, counts = collect_cases(task, one_pass(task, split, shuffle=False), limit)
    require(bool(cases), f"Task {task.name} has no examples in {split}. Check --data or --split.")
    log.info("%s, %s: %s.", task.name, split, describe_counts(counts))
    if skipped(counts):
        log.warning("%d broken or empty records are left out of the scores.", skipped(counts))
    return cases, counts


def data_to_score(
    data: DataConfig, split: str | None, run: Mapping[str, Any]
) -> tuple[DataConfig, str | None]:
    """Settings under which the split means what the user means, given the checkpoint's run."""
    trained = run.get("config", {})
    is_trained_on = _is_data_of(trained, data)
    if is_trained_on:
        # What that run held out is the only validation data that it never trained on.
        data = dataclasses.replace(
            data,
            validation_files=data.validation_files or tuple(trained["Data.validation_files"]),
            validation_share=trained["Data.validation_share"],
        )
    if not data.files or data.files[0].startswith(TFDS_PREFIX):
        return data, split
    split = split or "test"
    name = split.partition("[")[0]
    if name == "validation":
        own = ", ".join(trained.get("Data.files", ()))
        require(
            is_trained_on or bool(data.validation_files),
            "--data is not the checkpoint's own training files, so what it held out of them is "
            "unknown. Give the validation files as --data and leave out --split"
            + (f", or give the files by the paths that its run used: {own}." if own else "."),
        )
        return data, split
    if is_trained_on:
        log.warning(
            "The checkpoint trained on these files. --split validation is what it held out."
        )
    elif data.validation_files:
        log.warning("All of --data is scored. For Data.validation_files, add --split validation.")
    # All of the files are the split, with nothing held out.
    sources: dict[str, Any] = {data.task or FILES_TASK: {name: data.files}}
    whole = dataclasses.replace(
        data, files=(), validation_files=(), validation_share=0.0, sources=sources
    )
    return whole, split


def _is_data_of(trained: Mapping[str, Any], data: DataConfig) -> bool:
    """Whether the run with these settings read this data."""
    if list(data.files) != trained.get("Data.files"):
        return False
    sources = json.loads(json.dumps(data.sources))  # As the run stored its own.
    return bool(data.files) or (
        data.task == trained["Data.task"] and sources.items() <= trained["Data.sources"].items()
    )
