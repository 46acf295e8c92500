"""The training loop. Every decision in it is taken by all hosts at the same step."""

import dataclasses
import enum
import logging
import math
import time
from typing import Any

import jax
import numpy as np

from pegasus_jax import hosts
from pegasus_jax.checkpoints.checkpoint import Description
from pegasus_jax.data.sampling import describe_counts
from pegasus_jax.data.stream import Position, total_counts
from pegasus_jax.errors import Preempted, RunError, UserError
from pegasus_jax.training import stop
from pegasus_jax.training.config import RunConfig
from pegasus_jax.training.logs import Row, RunLogs
from pegasus_jax.training.prefetch import DeviceBatch, Prefetcher
from pegasus_jax.training.profiler import Profiler
from pegasus_jax.training.progress import Progress, Stopwatch
from pegasus_jax.training.step import Metrics, State
from pegasus_jax.training.validation import Validator, merit
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)


class Ballot(enum.IntEnum):
    """What a host asks for after a step. The highest wins."""

    GO_ON = 0
    SAVE = 1
    STOP = 2
    NO_DATA = 3


@dataclasses.dataclass
class Loop:
    config: RunConfig
    workdir: WorkDirectory
    about: Description  # For the checkpoints, with the step that the run starts from.
    state: State
    train_step: jax.stages.Wrapped
    batches: Prefetcher
    validator: Validator | None
    reader: tuple[int, int]
    step_flops: int
    peak_flops: float | None  # Of all the devices.
    records: int | None  # In one epoch of all the tasks.
    batch_number: int
    position: Position
    saved_step: int | None
    # The last step's row of metrics.jsonl, if a stop came before its validation was done.
    unvalidated: Row | None

    def __post_init__(self) -> None:
        self.step = self.about.step
        self._clock = Stopwatch()
        self._saved_at = time.monotonic()
        self._rates: dict[str, float] = {}
        logged = self.step - bool(self.unvalidated)
        self._logs = hosts.together(lambda: RunLogs(self.workdir.path, logged, self.workdir.lease))

    def run(self) -> None:
        try:
            if self.unvalidated:
                self._finish_step(self.unvalidated, Ballot.GO_ON, validate=True)
            if self.step < self.config.training.steps:
                self._train()
            if self.saved_step != self.step:
                self._save()
        except (Preempted, RunError, UserError):
            # Any other error may mean a dead host, without which a save can never finish.
            self._finish_writing()
            raise
        self._finish_writing()
        self._report_data()

    def _finish_writing(self) -> None:
        with self._clock("saving"):
            self.workdir.wait()
        self._logs.flush()
        log.info("Time: %s.", self._clock)

    def _train(self) -> None:
        training = self.config.training
        with self._clock("waiting for data"):
            batch = hosts.together(self.batches.next().result)
        if _all_agree_to_stop():
            raise Preempted(f"Stopped before training, at step {self.step}.")
        with self._clock("compiling"):
            train_step = hosts.together(self.train_step.lower(self.state, batch.arrays).compile)

        progress = Progress(self.step, training.steps, self.step_flops, self.peak_flops)
        profiler = Profiler(training.profile_steps, self.workdir.path)
        try:
            # Metrics are read one step late, so that the devices never wait for the host.
            unread: tuple[int, DeviceBatch, Metrics] | None = None
            while True:
                is_last = self.step + 1 == training.steps
                with self._clock("waiting for data"):
                    following = self.batches.next()
                    failure = None if is_last else following.exception()
                votes = hosts.start_vote(Ballot.NO_DATA if failure else self._ballot())
                profiler.before_step(self.step + 1, self.state)
                with jax.transfer_guard("disallow"):
                    self.state, metrics = train_step(self.state, batch.arrays)
                self.step, self.batch_number, self.position = self.step + 1, *batch[1:]
                if unread:
                    self._finish_step(self._read(*unread, progress), Ballot.GO_ON, validate=False)
                unread = self.step, batch, metrics

                verdict = Ballot(int(jax.device_get(votes)))
                if is_last or self.config.checkpoints.is_due(self.step):
                    verdict = max(verdict, Ballot.SAVE)
                validate = self.validator is not None and (
                    is_last or self.step % training.eval_every == 0
                )
                if verdict or validate:
                    row, unread = self._read(*unread, progress), None
                    self._finish_step(row, verdict, validate=validate)
                if verdict == Ballot.NO_DATA:
                    log.info("Saved step %d before stopping.", self.step)
                    hosts.share_failure(failure)
                if is_last:
                    return
                self.workdir.check()
                batch = following.result()
        finally:
            progress.close()
            profiler.close()

    def _ballot(self) -> Ballot:
        if stop.requested():
            return Ballot.STOP
        minutes = self.config.checkpoints.every_minutes
        is_time = minutes and time.monotonic() - self._saved_at >= 60 * minutes
        return Ballot.SAVE if is_time and hosts.is_first() else Ballot.GO_ON

    def _read(self, step: int, batch: DeviceBatch, metrics: Metrics, progress: Progress) -> Row:
        values = {key: _plain(value) for key, value in jax.device_get(metrics).items()}
        row = {"step": step, "loss": values.pop("loss"), **values, "batch": batch.number}
        if not all(map(math.isfinite, row.values())):
            raise self._divergence(
                f"Step {step} (batch {batch.number}) has loss {row['loss']} "
                f"and gradient norm {row['gradient_norm']}"
            )
        # The other hosts are taken to be as far as this one.
        read = self.reader[1] * sum(
            task["counts"].get("records", 0) for task in batch.position["tasks"].values()
        )
        epoch = read / self.records if self.records else None
        tokens = row["input_tokens"] + row["target_tokens"]
        self._rates = progress.update(step, row["loss"], tokens, row["examples"], epoch)
        return row

    def _finish_step(self, row: Row, verdict: Ballot, *, validate: bool) -> None:
        """Validates, logs, saves and stops, in the order that makes a resumed run the same."""
        self.unvalidated = None
        if validate and self.validator:
            scores = None if verdict >= Ballot.STOP else self._validate(self.validator)
            if scores is None:
                self.unvalidated, verdict = row, max(verdict, Ballot.STOP)
            row = row | (scores or {})
        training = self.config.training
        is_logged = (
            validate or row["step"] % training.log_every == 0 or row["step"] == training.steps
        )
        if is_logged and not self.unvalidated:
            timings = {f"seconds/{name}": spent for name, spent in self._clock.seconds().items()}
            self._logs.write(row, timings | self._rates)
        if verdict and self.saved_step != self.step:
            self._save()
        if verdict == Ballot.STOP and (self.unvalidated or self.step < training.steps):
            raise Preempted(f"Stopped, and saved step {self.step}.")

    def _validate(self, validator: Validator) -> dict[str, float] | None:
        with self._clock("evaluating"):
            scores = validator(self.state["weights"], _all_agree_to_stop)
        if scores:
            if not math.isfinite(scores["validation_loss"]):
                raise self._divergence(f"The validation loss of step {self.step} is not finite")
            listed = (f"{key.removeprefix('validation_')} {x:.3f}" for key, x in scores.items())
            log.info("step %d, validation: %s", self.step, ", ".join(listed))
            with self._clock("saving"):
                self.workdir.save_if_best(self.state["weights"], self._describe(), merit(scores))
        return scores

    def _save(self) -> None:
        with self._clock("saving"):
            arrays = {name: self.state[name] for name in ("weights", "optimizer")}
            if not jax.device_get(_all_finite(arrays)):
                raise self._divergence(f"The weights of step {self.step} are not finite")
            self._logs.flush()  # First, so that no saved step lacks its metrics.
            about = self._describe(
                batches=self.batch_number, positions=self._positions(), unvalidated=self.unvalidated
            )
            self.workdir.save(arrays, about, self.config.checkpoints)
        self.saved_step, self._saved_at = self.step, time.monotonic()

    def _describe(self, **run: Any) -> Description:
        origin = [*self.about.origin[:-1], self.about.origin[-1] | {"steps": self.step}]
        return dataclasses.replace(
            self.about, step=self.step, origin=origin, run=self.about.run | run
        )

    def _positions(self) -> list[Position]:
        by_reader = dict(hosts.gather([self.reader[0], self.position]))
        return [by_reader[reader] for reader in range(self.reader[1])]

    def _report_data(self) -> None:
        for task, counts in total_counts(self._positions()).items():
            log.info("%s so far: %s.", task, describe_counts(counts))

    def _divergence(self, what: str) -> RunError:
        saved = "Nothing" if self.saved_step is None else f"Nothing after step {self.saved_step}"
        return RunError(
            f"{what}, so the run stops. {saved} was saved. Resume with a lower "
            "Optimizer.learning_rate, or pass over the batch with Training.skip_batches."
        )


def _all_agree_to_stop() -> bool:
    return bool(jax.device_get(hosts.start_vote(stop.requested())))


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jax.numpy.stack([jax.numpy.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def _plain(value: np.ndarray) -> float:
    """An int, or the shortest decimal that is exactly this float32."""
    return int(value) if value.dtype.kind == "i" else float(str(value))
