"""The files that record a run: metrics.jsonl and TensorBoard events. Trackers get the same."""

import dataclasses
import json
import logging
import textwrap
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pegasus_jax.data.readers.records import warn_of_doubts
from pegasus_jax.data.stream.sampling import describe_counts
from pegasus_jax.data.stream.stream import Position, total_counts
from pegasus_jax.evaluation.cases import Case
from pegasus_jax.runtime import hosts, internals, paths
from pegasus_jax.training.loop import Callback, StepReport
from pegasus_jax.training.progress import Stopwatch
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)

_FLUSH_SECONDS = {False: 1.0, True: 60.0}  # By whether the path is remote.
_SHOWN_CHARACTERS = 2000


@dataclasses.dataclass
class RunLogs(Callback):
    """Written by the first host alone."""

    workdir: WorkDirectory
    every: int
    clock: Stopwatch
    track: Callable[[int, Mapping[str, float]], None]
    mode: int  # Of the events, which may hold samples of the data.

    def __post_init__(self) -> None:
        self._metrics = self.workdir.path / "metrics.jsonl"
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        self._events = self.workdir.path / "tensorboard" / name
        self._new_rows: list[str] = []
        self._new_events: list[dict[str, Any]] = []
        self._flushed_at = time.monotonic()

    def forget_after(self, last: int) -> None:
        """The later steps will be trained again. All hosts must call it, before any step."""

        def forget() -> None:
            paths.make_folder(self._events.parent)
            lines = self._metrics.read_bytes().splitlines(True) if self._metrics.exists() else []
            kept = [line for line in lines if (step := _step_of(line)) and step <= last]
            paths.write_bytes(self._metrics, b"".join(kept))
            self._add_event(file_version="brain.Event:2")
            self._add_event(step=last + 1, session_log={"status": "START"})

        hosts.from_first(forget)

    def after_step(self, report: StepReport) -> None:
        is_due = (
            report.scores or report.is_last or report.is_overdue or not report.step % self.every
        )
        if is_due and not report.is_unfinished and hosts.is_first():
            self._write(report)
        if report.state:  # A save may follow, and no saved step may lack its metrics.
            with self.clock("saving"):
                self.flush()

    def flush(self) -> None:
        rows, self._new_rows = self._new_rows, []
        events, self._new_events = self._new_events, []
        self.workdir.lease.check(now=True)
        if rows:
            paths.append_bytes(self._metrics, "".join(rows).encode())
        if events:
            paths.append_bytes(self._events, internals.tensorboard_records(events), mode=self.mode)
        self._flushed_at = time.monotonic()

    def _write(self, report: StepReport) -> None:
        row = report.row | report.scores
        self._new_rows.append(json.dumps(row) + "\n")
        # Timings differ from run to run, so they stay out of metrics.jsonl.
        timings = {f"seconds/{name}": spent for name, spent in self.clock.seconds().items()}
        scalars = row | timings | report.rates
        del scalars["step"]
        self.track(report.step, scalars)
        curves = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        texts = [
            _text(f"samples/{task}", _page(own)) for task, own in report.samples.items() if own
        ]
        self._add_event(step=report.step, summary={"value": curves + texts})
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS[paths.is_remote(self._metrics)]:
            self.flush()

    def _add_event(self, **fields: Any) -> None:
        self._new_events.append({"wall_time": time.time(), **fields})


def _text(tag: str, markdown: str) -> dict[str, Any]:
    tensor = {"dtype": "DT_STRING", "string_val": [markdown.encode(errors="replace")]}
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}


def _page(samples: Sequence[tuple[Case, str]]) -> str:
    """Each text is an indented block, in which Markdown and HTML mean nothing."""

    def block(title: str, text: str) -> str:
        shown = text[:_SHOWN_CHARACTERS] + " …" * (len(text) > _SHOWN_CHARACTERS)
        lines = [part for line in shown.splitlines() for part in textwrap.wrap(line, 100)]
        return f"**{title}**\n\n" + "".join(f"    {line}\n" for line in lines)

    return "\n---\n\n".join(
        "\n".join(map(block, ("Document", "Reference", "Summary"), texts))
        for texts in ((case.document, case.reference, summary) for case, summary in samples)
    )


def log_changes(workdir: paths.Path, step: int, changes: list[str]) -> None:
    """Adds to changes.log, once even if the job is killed and repeats this start."""
    file = workdir / "changes.log"
    entry = "".join(f"after step {step}: {change}\n" for change in changes).encode()
    if not (file.exists() and file.read_bytes().endswith(entry)):
        paths.append_bytes(file, entry)


def log_counts(positions: Sequence[Position]) -> None:
    """On the console, as a run ends."""
    for task, counts in total_counts(positions).items():
        log.info("%s, as read so far: %s.", task, describe_counts(counts))
        if passed := counts["in_validation"]:
            log.info("%d of them were passed over, since validation has their documents.", passed)
        if passed := counts["unsupported"]:
            log.info("%d of them were passed over as unsupported.", passed)
        warn_of_doubts(task, counts)  # The sample at the start may have missed a rare one.


def _step_of(line: bytes) -> int | None:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else None
    except ValueError:  # Cut short by a kill.
        return None
