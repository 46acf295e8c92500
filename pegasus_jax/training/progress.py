"""The callbacks that show how a run goes: to the console, a supervisor and a profiler."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

from pegasus_jax.data.stream.stream import records_done
from pegasus_jax.runtime import heartbeat, hosts, paths
from pegasus_jax.runtime.display import progress_bar
from pegasus_jax.training.loop import Callback, MetricsRow, StepReport
from pegasus_jax.training.step import TrainState

log = logging.getLogger(__name__)

_LINE_SECONDS, _BEAT_SECONDS = 15, 1
_ACTIVITIES = ("compiling", "waiting for data", "saving", "evaluating")


class Stopwatch:
    """Splits wall time by activity. Whatever is not named is training."""

    def __init__(self, waited_for_data: Callable[[], float]) -> None:
        self._started, self._waited_for_data = time.monotonic(), waited_for_data
        self._seconds = dict.fromkeys(_ACTIVITIES, 0.0)

    @contextlib.contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[activity] += time.monotonic() - start

    def seconds(self) -> dict[str, float]:
        elapsed = time.monotonic() - self._started
        named = self._seconds | {"waiting for data": self._waited_for_data()}
        return named | {"training": elapsed - sum(named.values())}

    def __str__(self) -> str:
        return ", ".join(f"{name} {spent:.1f} s" for name, spent in self.seconds().items())


class Progress(Callback):
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(
        self,
        steps: range,
        step_flops: Callable[[MetricsRow], int],
        peak_flops: float | None,
        epoch_size: float | None,
    ) -> None:
        """`epoch_size` is in records, for this host. The others are taken to be as far."""
        step, self._steps, self._epoch_size = steps[0] - 1, steps[-1], epoch_size
        self._step_flops, self._peak_flops = step_flops, peak_flops
        self._recent = collections.deque([(time.monotonic(), step, 0.0, 0)], maxlen=200)
        self._last_line = -float("inf")
        is_wanted = hosts.is_first() and log.isEnabledFor(logging.INFO)
        self._bar = progress_bar(step, self._steps, is_wanted=is_wanted, stays=True)

    def after_step(self, report: StepReport) -> None:
        step, row = report.step, report.row
        now, (*_, tokens, done) = time.monotonic(), self._recent[-1]
        tokens += row["input_tokens"] + row["target_tokens"]
        done += self._step_flops(row)
        since, first_step, first_tokens, first_done = self._recent[0]
        self._recent.append((now, step, tokens, done))
        rate, flops = (tokens - first_tokens) / (now - since), (done - first_done) / (now - since)
        left = (self._steps - step) * (now - since) / (step - first_step)
        report.rates = rates = {"tokens_per_second": rate, "model_tflops": flops / 1e12}
        status = f"loss {row['loss']:.3f}, {rate:,.0f} tokens/s"
        if self._peak_flops:
            rates["utilization"] = flops / self._peak_flops
            status += f", {rates['utilization']:.0%} utilization"
        status += f", {row['examples']:,.0f} examples a step"
        if self._epoch_size:
            status += f", epoch {records_done(report.position) / self._epoch_size:.2f}"
        status += f", {tqdm.format_interval(left)} left"
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._last_line >= _LINE_SECONDS or step == self._steps:
            log.info("step %d/%d: %s", step, self._steps, status)
            self._last_line = now

    def close(self) -> None:
        self._bar.close()


class Heartbeat(Callback):
    def __init__(self) -> None:
        self._written_at = -float("inf")

    def after_step(self, report: StepReport) -> None:
        if report.state or time.monotonic() - self._written_at >= _BEAT_SECONDS:
            self._written_at = time.monotonic()
            heartbeat.beat(report.step)


class Profiler(Callback):
    """Records a trace of some steps on the first host, for TensorBoard's profile plugin."""

    def __init__(self, steps: tuple[int, int] | None, workdir: paths.Path) -> None:
        self._steps = range(steps[0], steps[1] + 1) if steps and hosts.is_first() else range(0)
        self._folder = workdir / "tensorboard"
        self._recording = False

    def before_step(self, step: int, state: TrainState) -> None:
        if (step in self._steps) == self._recording:
            return
        jax.block_until_ready(state)  # Steps are sent ahead, and the trace is to hold whole ones.
        if self._recording:
            self.close()
        else:
            jax.profiler.start_trace(str(self._folder))
            self._recording = True

    def close(self) -> None:
        if self._recording:
            self._recording = False
            jax.profiler.stop_trace()
            log.info("The profile is in %s.", self._folder / "plugins" / "profile")
