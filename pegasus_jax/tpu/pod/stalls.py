"""Telling a job that hangs from one that is slow."""

import re
from collections.abc import Iterable

from pegasus_jax.tpu.pod.workers import Report

_STEP = re.compile(r"^step (\d+)(?:/\d+:|, validation:)", re.MULTILINE)
_BUSY_CORES = 0.1
# Workers that compute get this many times longer: indexing and compiling report no step.
_BUSY_BEFORE_FIRST_STEP, _BUSY_LATER = 16, 4


def last_step(reports: Iterable[Report]) -> int | None:
    return max((int(n) for each in reports for n in _STEP.findall(each.log)), default=None)


class StallWatch:
    """Watches one task. Before its first step any output is progress; afterwards only a step."""

    def __init__(self, seconds: float, now: float, *, has_stepped: bool) -> None:
        self._seconds, self._since, self._has_stepped = seconds, now, has_stepped
        self._cpu_seconds: dict[str, float] = {}

    def stalled_for(self, reports: list[Report], now: float) -> float | None:
        stepped = last_step(reports) is not None
        self._has_stepped |= stepped
        spoke = any(report.log for report in reports)
        if stepped or (spoke and not self._has_stepped):
            self._since, self._cpu_seconds = now, {}
        used = [
            report.cpu_seconds - self._cpu_seconds.setdefault(report.worker, report.cpu_seconds)
            for report in reports
        ]
        quiet, limit = now - self._since, self._seconds
        if max(used, default=0) > _BUSY_CORES * quiet:
            limit *= _BUSY_LATER if self._has_stepped else _BUSY_BEFORE_FIRST_STEP
        return quiet if quiet > limit else None
