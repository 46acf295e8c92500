"""What the console shows: a bar on a terminal, plain lines elsewhere, and where the time went."""

import collections
import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from pegasus_jax import hosts

log = logging.getLogger(__name__)

_LINE_SECONDS = 15
_ACTIVITIES = ("compiling", "waiting for data", "saving", "evaluating")


class Stopwatch:
    """Splits wall time by activity. Whatever is not named is training."""

    def __init__(self) -> None:
        self._started = time.monotonic()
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
        return self._seconds | {"training": elapsed - sum(self._seconds.values())}

    def __str__(self) -> str:
        return ", ".join(f"{name} {spent:.1f} s" for name, spent in self.seconds().items())


class Progress:
    def __init__(self, step: int, steps: int, step_flops: int, peak_flops: float | None) -> None:
        self._steps, self._step_flops, self._peak_flops = steps, step_flops, peak_flops
        self._recent = collections.deque([(time.monotonic(), step, 0.0)], maxlen=200)
        self._last_line = -float("inf")
        shown = hosts.is_first() and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            initial=step,
            total=steps,
            disable=not shown,
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {desc}",
        )

    def update(
        self, step: int, loss: float, tokens: float, examples: float, epoch: float | None
    ) -> dict[str, float]:
        """Returns the recent rates, by their names in TensorBoard."""
        now, (since, first_step, first_tokens) = time.monotonic(), self._recent[0]
        self._recent.append((now, step, self._recent[-1][2] + tokens))
        rate = (self._recent[-1][2] - first_tokens) / (now - since)
        step_seconds = (now - since) / (step - first_step)
        left, flops = (self._steps - step) * step_seconds, self._step_flops / step_seconds
        rates = {"tokens_per_second": rate, "model_tflops": flops / 1e12}
        status = f"loss {loss:.3f}, {rate:,.0f} tokens/s"
        if self._peak_flops:
            rates["utilization"] = flops / self._peak_flops
            status += f", {rates['utilization']:.0%} utilization"
        status += f", {examples:,.0f} examples a step"
        status += "" if epoch is None else f", epoch {epoch:.2f}"
        status += f", {tqdm.format_interval(left)} left"
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._last_line >= _LINE_SECONDS or step == self._steps:
            log.info("step %d/%d: %s", step, self._steps, status)
            self._last_line = now
        return rates

    def close(self) -> None:
        self._bar.close()
