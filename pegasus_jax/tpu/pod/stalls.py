"""Telling a job that hangs from one that is slow."""

import re
from collections.abc import Iterable

from pegasus_jax.tpu.pod.workers import Report

_STEP = re.compile(r"^step (\d+)(?:/\d+:|, validation:)", re.MULTILINE)
_BUSY_CORES = 0.1
_LONGEST = 4  # Times the usual limit, whatever the excuse.


def last_step(reports: Iterable[Report]) -> int | None:
    return max((int(n) for each in reports for n in _STEP.findall(each.log)), default=None)


class StallWatch:
    """Watches one task for steps. Indexing, compiling and validating show none, so signs of life
    buy time: the use of CPU, and output before the first step. A hang may show both.
    """

    def __init__(self, seconds: float, now: float, *, has_stepped: bool) -> None:
        self._seconds, self._has_stepped = seconds, has_stepped
        self.restart(now)

    def restart(self, now: float) -> None:
        self._advanced_at = self._spoke_at = now
        self._cpu_seconds: dict[str, float] = {}

    def stalled_for(self, reports: list[Report], now: float, stalls: int) -> float | None:
        """Each earlier stall doubles the limit, so that what is only slow gets through."""
        if last_step(reports) is not None:
            self._has_stepped = True
            self.restart(now)
        elif not self._has_stepped and any(report.log for report in reports):
            self._spoke_at = now
        used = [
            report.cpu_seconds - self._cpu_seconds.setdefault(report.worker, report.cpu_seconds)
            for report in reports
        ]
        waited = now - self._advanced_at
        is_idle = max(used, default=0) <= _BUSY_CORES * waited
        is_quiet = now - self._spoke_at > self._seconds * min(2**stalls, _LONGEST)
        return waited if (is_idle and is_quiet) or waited > self._seconds * _LONGEST else None
