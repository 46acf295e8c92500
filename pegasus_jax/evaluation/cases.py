"""The examples of a split, each with its place, its document and its reference."""

import collections
import dataclasses
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pegasus_jax.checkpoints.checkpoint import Description
from pegasus_jax.data.config import TFDS_PREFIX, DataConfig
from pegasus_jax.data.fingerprints import NO_DOCUMENTS, Fingerprints, fingerprint
from pegasus_jax.data.packing import Example
from pegasus_jax.data.readers.folders import Listing
from pegasus_jax.data.seqio.bound import BoundTask, Counts, Outcome
from pegasus_jax.data.seqio.registry import FILES_TASK
from pegasus_jax.data.stream.sampling import describe_counts, warn_of_suspect_records
from pegasus_jax.errors import require
from pegasus_jax.model.config import LONG_DOCUMENTS

log = logging.getLogger(__name__)

_NOT_ITS_OWN = (
    "--data is not the checkpoint's own training files, so what it held out of them is unknown. "
    "Give the validation files as --data and leave out --split"
)


@dataclasses.dataclass(frozen=True)
class Case:
    index: int  # In the split, from 0. A skipped record leaves a gap.
    example: Example
    # The raw texts where there are any: neither cut nor tokenized.
    document: str
    reference: str
    features: dict[str, Any]  # For a replayed task's postprocessor.
    fingerprint: int  # Of the record's document.


def collect_cases(
    task: BoundTask, outcomes: Iterable[Outcome], limit: int | None = None
) -> tuple[list[Case], Counts]:
    decode = task.vocabulary.resolve().decode
    cases: list[Case] = []
    counts: Counts = collections.Counter()
    for outcome in outcomes:
        outcome.count(counts, task)
        features = outcome.record if isinstance(outcome.record, dict) else {}
        text, summary = [None, None] if task.makes_gaps else outcome.texts
        for example in outcome.examples:
            whole, index = task.document_of(outcome), len(cases) + skipped(counts)
            document = task.window.document_in(example.inputs) if text is None else whole
            reference = decode(example.targets) if summary is None else summary
            cases.append(
                Case(
                    index,
                    example,
                    document.strip(),
                    reference.strip(),
                    features,
                    fingerprint(whole),
                )
            )
        if limit and len(cases) >= limit:
            break
    return cases[:limit], counts


def untrained(
    task: BoundTask, outcomes: Iterable[Outcome], trained_on: Fingerprints, left_out: Counts
) -> Iterator[Outcome]:
    """Counts the others in `left_out`, under the task's name."""
    for outcome in outcomes:
        if outcome.examples and fingerprint(task.document_of(outcome)) in trained_on:
            left_out[task.name] += 1
        else:
            yield outcome


def skipped(counts: Counts) -> int:
    return counts["bad_rows"] + counts["dropped"]


def load_cases(
    task: BoundTask, split: str, limit: int | None, trained_on: Fingerprints = NO_DOCUMENTS
) -> tuple[list[Case], Counts]:
    """A share that is held out of the training files has nothing that was trained on."""
    outcomes, left_out = task.one_pass(split, shuffle=False), Counts()
    if task.seeks:
        records = task.task.source.open(split)
        log.info("Reading %s.", records.description)
        if records.is_held_out and trained_on:
            is_own = not task.data.files or any(
                fingerprint(document) in trained_on for document in task.first_documents()
            )
            require(is_own, f"{_NOT_ITS_OWN}.")
            outcomes = untrained(task, outcomes, trained_on, left_out)
    cases, counts = collect_cases(task, outcomes, limit)
    if left_out:
        log.info("%d records are not held out, since they were trained on.", left_out.total())
    require(bool(cases), f"Task {task.name} has no examples in {split}. Check --data or --split.")
    log.info("%s, %s: %s.", task.name, split, describe_counts(counts))
    warn_of_suspect_records(f"{task.name} ({split})", counts)
    if counts["inputs_cut"] > counts["examples"] / 2:
        log.warning(
            "%d of %d documents are cut to their %s. A larger --input-length keeps more. %s",
            *(counts["inputs_cut"], counts["examples"], task.window.kept, LONG_DOCUMENTS),
        )
    if skipped(counts):
        log.warning("%d broken or empty records are left out of the scores.", skipped(counts))
    return cases, counts


def data_to_score(
    data: DataConfig, split: str | None, about: Description | None, *, allow_trained: bool = False
) -> tuple[DataConfig, str | None]:
    """Settings under which the split means what the user means, given the checkpoint's run.

    Paths tell what it trained on only where it has no fingerprints, as after pre-training.
    """
    trained: dict[str, Any] = about.run.get("config", {}) if about else {}
    knows_documents = bool(about and about.documents)
    is_trained_on = _is_data_of(trained, data)
    has_files = bool(data.files) and not data.files[0].startswith(TFDS_PREFIX)
    listing = Listing.of(data.files if has_files else (), by_name=data.splits_by_name)
    is_split = any(listing.splits.values())
    split = split or (listing.split_to_score() if has_files else None)
    name = (split or "").partition("[")[0]
    knew_splits = is_trained_on and trained["Data.splits_by_name"]
    if is_trained_on:
        # What that run held out is the only validation data that it never trained on.
        data = dataclasses.replace(
            data,
            validation_files=data.validation_files or tuple(trained["Data.validation_files"]),
            validation_share=trained["Data.validation_share"],
            splits_by_name=data.splits_by_name and (knew_splits or (has_files and name == "test")),
        )
    if not has_files:
        return data, split
    if name == "validation":
        if data.validation_files or listing.named("validation") or is_trained_on:
            return data, split
        own = ", ".join(trained.get("Data.files", ()))
        require(
            knows_documents,
            _NOT_ITS_OWN
            + (f", or give the files by the paths that its run used: {own}." if own else "."),
        )
        share = trained.get("Data.validation_share")
        return dataclasses.replace(data, validation_share=share), split
    if is_trained_on and not knows_documents and not (is_split and knew_splits and name == "test"):
        message = "The checkpoint trained on these files. --split validation is what it held out."
        is_tuned = bool(about and any(stage["stage"] == "finetune" for stage in about.origin))
        require(allow_trained or not is_tuned, f"{message} --allow-trained scores them anyway.")
        log.warning(message)
    elif data.validation_files and not is_split:
        log.warning("All of --data is scored. For Data.validation_files, add --split validation.")
    # The files are the split, with nothing held out.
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
