"""An evaluation's folder: what was run, its predictions so far, and what may be replaced."""

import dataclasses
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.errors import require
from pegasus_jax.inference.saved_checks import CHECKS, SavedChecks, are_checks, key_of
from pegasus_jax.metrics.support import Checked
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.store.folder import ResumableFolder, json_bytes
from pegasus_jax.store.guard import Recognizer, any_file, head, is_replaceable
from pegasus_jax.store.journal import Journal
from pegasus_jax.store.migrate import Facts
from pegasus_jax.store.origin import Origin

log = logging.getLogger(__name__)

SETUP, PREDICTIONS = "evaluation.json", "predictions.jsonl"
SCORES, REPORT = "scores.json", "report.html"
_LINE_START = b'{"index": '
_REPORT_SIGNATURE = b'<meta name="generator" content="pegasus-jax'


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A row of predictions.jsonl."""

    index: int
    prediction: str
    reference: str
    document: str | None

    @property
    def references(self) -> tuple[str, ...]:
        return (self.reference,)


@dataclasses.dataclass(frozen=True)
class Setup:
    """evaluation.json. Nothing in it depends on the batch size, the hosts or interruptions."""

    checkpoint: str
    step: int
    task: str
    files: list[str]  # Empty if the task read its own source.
    split: str
    limit: int | None
    examples: int
    skipped: int
    inputs_cut: int
    language: str
    references: str  # "raw" or "cut".
    target_length: int
    rows: str  # A digest of predictions.jsonl without the predictions.
    # What decides the predictions: two digests, and the settings.
    model: str
    data: str
    input_length: int
    dtype: str
    decoding: dict[str, Any]
    # The `index` of each row whose document the checkpoint was fine-tuned on.
    trained_on: list[int] = dataclasses.field(default_factory=list)
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)  # The Writer's.
    inputs_condensed: int = 0  # To their principal sentences.

    @property
    def origin(self) -> Origin:
        """Of the predictions."""
        settings = {"input_length": self.input_length, "dtype": self.dtype, **self.decoding}
        return Origin(self.model, self.data, settings | self.rules)

    @property
    def source(self) -> str:
        return ", ".join(self.files) or f"{self.task}, {self.split}"


def digest_rows(rows: Iterable[Any]) -> str:
    return digest([row.index, row.document, row.reference] for row in rows)


def read_setup(folder: paths.Path) -> Setup | None:
    """None if the folder has no evaluation.json of ours."""
    return Results(folder).read()


def read_checks(folder: paths.Path, rows: Iterable[Prediction]) -> Checked | None:
    """Those that the finished evaluation scored, if it checked all of these rows."""
    if not (paths.exists(folder / SCORES) and is_replaceable(folder / SCORES, _are_scores)):
        return None
    method = json.loads(paths.read_bytes(folder / SCORES))["method"]
    if not (checker := method.get("checker")):
        return None
    saved, asked = SavedChecks(folder), (checker["digest"], method["language"])
    found = [saved.get(key_of(*asked, [row.document or ""], row.prediction)) for row in rows]
    return Checked(**checker, checks=list(filter(None, found))) if all(found) else None


def read_predictions(folder: paths.Path) -> list[Prediction] | None:
    """The saved rows, but for a last line that a kill tore. None if it is not as we write it."""
    *lines, last = b"".join(Journal(folder / PREDICTIONS).lines()).split(b"\n")
    try:
        lines += [] if _is_torn(last) else [last]
        rows = [Prediction(**json.loads(line)) for line in lines if line.strip()]
    except (ValueError, TypeError):
        return None
    texts = (text for row in rows for text in (row.prediction, row.reference, row.document))
    return rows if all(isinstance(text, str) for text in texts) else None


def _is_torn(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:  # After a power cut, a file may end in zeros.
        return _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)])
    return False


def is_report(file: paths.Path) -> bool:
    return _REPORT_SIGNATURE in head(file)


def _are_scores(file: paths.Path) -> bool:
    return {"intervals", "method"} <= set(json.loads(paths.read_bytes(file)))


class Results(ResumableFolder[Setup]):
    """The folder stays as it was until there is a prediction to save."""

    kind, record, rows = "evaluation", SETUP, PREDICTIONS
    what = "part of an evaluation by pegasus-jax"

    def parse(self, facts: Facts) -> Setup:
        return Setup(**facts)

    def files(self, record: Setup | None) -> dict[str, Recognizer]:
        return {PREDICTIONS: any_file, SCORES: _are_scores, REPORT: is_report, CHECKS: are_checks}

    def products(self) -> list[paths.Path]:
        return [self.path / SCORES, self.path / REPORT]

    def resume(
        self, setup: Setup, examples: Sequence[Any], checkpoint: Checkpoint, *, overwrite: bool
    ) -> list[str]:
        """The predictions that an earlier start left for the first of these examples."""
        earlier = self.earlier_origin(checkpoint)
        if not earlier or (overwrite and setup.origin.differences(earlier)):
            return []
        remedy = "Choose another --out, or pass --overwrite to replace them."
        setup.origin.require_same(earlier, f"{self.path} holds predictions", remedy)
        rows = read_predictions(self.path)
        if rows is None or _are_edited(rows, self.read() or setup, examples, setup):
            require(
                overwrite,
                f"{self.path / PREDICTIONS} was edited or damaged, and going on would replace "
                "it. Choose another --out, or pass --overwrite to decode it all again.",
            )
            return []
        log.info(
            "%s holds %d of the %d predictions already. They are kept, and all are scored anew.",
            *(self.path, len(rows), len(examples)),
        )
        self.saved = len(rows)
        return [row.prediction for row in rows]

    def rewrite(self, setup: Setup, rows: Sequence[Prediction]) -> None:
        """Leaves these rows alone in the folder. Further ones can then be saved."""
        self.lease.check(now=True)
        earlier = self.check_ours()  # Again, since hours may have passed.
        if earlier and earlier.data != setup.data:
            Journal(self.path / CHECKS).remove()  # It quotes the other data.
        for file in filter(paths.exists, self.products()):
            file.unlink()
        self.start(vars(setup))
        self.journal.replace(json_bytes(vars(row)) for row in rows)
        self.saved = len(rows)

    def finish(self, scores: dict[str, Any], report: bytes) -> None:
        """scores.json comes last, so a folder that has it is complete."""
        paths.write_bytes(self.path / REPORT, report, mode=self.journal.mode)
        paths.write_bytes(self.path / SCORES, json_bytes(scores, indent=2))
        log.info("The report is %s.", self.path / REPORT)


def _are_edited(
    rows: Sequence[Prediction], earlier: Setup, examples: Sequence[Any], setup: Setup
) -> bool:
    if len(rows) >= earlier.examples:
        return digest_rows(rows) != earlier.rows
    same_references = earlier.rows == setup.rows  # Not after another --references.
    return any(
        (row.index, row.document) != (example.index, example.document)
        or (same_references and row.reference != example.reference)
        for row, example in zip(rows, examples, strict=False)
    )
