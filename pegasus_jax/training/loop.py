"""The training loop. Every decision in it is taken by all hosts at the same step."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pegasus_jax.data.stream.prefetch import DeviceBatch, Prefetcher
from pegasus_jax.data.stream.stream import Position
from pegasus_jax.errors import Preempted
from pegasus_jax.evaluation.cases import Case
from pegasus_jax.inference.countdown import heed_a_stop
from pegasus_jax.runtime import hosts, stop
from pegasus_jax.training.step import Metrics, TrainState

MetricsRow = dict[str, float]


class Ballot(enum.IntEnum):
    """What a host asks for after a step. The highest wins."""

    GO_ON = 0
    PAUSE = 1
    STOP = 2
    NO_DATA = 3


@dataclasses.dataclass
class StepReport:
    """A finished step. Each callback sees what those before it have added."""

    step: int
    row: MetricsRow
    batch_number: int
    position: Position  # This host's, after the batch.
    documents: Sequence[int] = ()  # The fingerprints of this host's, in the batch.
    # Empty unless the loop has paused, since the next step has consumed it.
    state: TrainState = dataclasses.field(default_factory=dict)
    verdict: Ballot = Ballot.GO_ON
    is_last: bool = False  # A callback may set it, to end the run.
    is_overdue: bool = False  # It was left unfinished, and this is the resumed run.
    scores: MetricsRow = dataclasses.field(default_factory=dict)
    # By task: some validation cases, each with the summary that was written for it.
    samples: dict[str, list[tuple[Case, str]]] = dataclasses.field(default_factory=dict)
    rates: MetricsRow = dataclasses.field(default_factory=dict)
    is_unfinished: bool = False  # A callback gave way to a stop, and is called again on resume.

    @classmethod
    def at_start(
        cls, step: int, state: TrainState, position: Position, saved: Mapping[str, Any]
    ) -> "StepReport":
        """Of the step that a run stands at, by what it saved there."""
        row = saved.get("unvalidated") or {}  # If a stop came before that step's validation.
        taken = saved.get("batches", 0)
        return cls(step, row, taken, position, (), state, Ballot.PAUSE, is_unfinished=bool(row))

    def preempted(self) -> Preempted:
        return Preempted(f"Stopped, and saved step {self.step}.")


class Callback:
    def before_step(self, step: int, state: TrainState) -> None:
        pass

    def wants_pause(self, step: int) -> bool:
        """Whether the report on this step must come at once, with the state. One host may ask."""
        return False

    def after_step(self, report: StepReport) -> None:
        pass

    def close(self) -> None:
        """Called however the loop ends, so it must not wait for other hosts."""


def train(
    train_step: Callable[..., tuple[TrainState, Metrics]],
    state: TrainState,
    batches: Prefetcher,
    steps: range,
    callbacks: Sequence[Callback],
) -> StepReport:
    """Takes the steps, at least one, or stops early. Returns the last one's report."""

    def tell(report: StepReport) -> StepReport:
        for callback in callbacks:
            callback.after_step(report)
        return report

    # Metrics are read one step late, so that the devices never wait for the host.
    unread: tuple[int, DeviceBatch, Metrics] | None = None
    coming = batches.next()
    try:
        for step in steps:
            batch, coming, is_last = coming.result(), batches.next(), step == steps[-1]
            failure = None if is_last else batches.wait_for(coming)
            for callback in callbacks:
                callback.before_step(step, state)
            pause = is_last or any(callback.wants_pause(step) for callback in callbacks)
            ballot = Ballot.STOP if stop.requested() else Ballot(pause)
            votes = hosts.start_vote(Ballot.NO_DATA if failure else ballot)
            with jax.transfer_guard("disallow"):
                state, metrics = train_step(state, batch.arrays)
            if unread:
                tell(_read(*unread))
            unread = step, batch, metrics

            if verdict := Ballot(int(jax.device_get(votes))):
                report, unread = _read(*unread), None
                report.state, report.verdict, report.is_last = state, verdict, is_last
                if tell(report).verdict == Ballot.NO_DATA:
                    hosts.share_failure(failure)
                if report.verdict == Ballot.STOP or report.is_last:
                    break
        return report
    finally:
        for callback in callbacks:
            callback.close()


def finish_step(report: StepReport, callbacks: Sequence[Callback]) -> None:
    """For a step that was saved before its validation."""
    report.is_unfinished, report.is_overdue = False, True
    for callback in callbacks:
        callback.after_step(report)
    if report.is_unfinished:
        raise report.preempted()


def stop_if_asked(where: str = "") -> None:
    heed_a_stop(f"Stopped before training{where}.")  # Not by a vote, which must be compiled.


def _read(step: int, batch: DeviceBatch, metrics: Metrics) -> StepReport:
    values = {key: _plain(value) for key, value in jax.device_get(metrics).items()}
    row = {"step": step, "loss": values.pop("loss"), **values, "batch": batch.number}
    return StepReport(step, row, batch.number, batch.position, batch.documents)


def _plain(value: np.ndarray) -> float:
    """An int, or the shortest decimal that is exactly this float32."""
    return int(value) if value.dtype.kind == "i" else float(str(value))
