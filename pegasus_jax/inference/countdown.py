"""How far a long job is, and whether it has been told to stop."""

import logging
import time

from tqdm import tqdm

from pegasus_jax.errors import Preempted
from pegasus_jax.runtime import hosts, stop
from pegasus_jax.runtime.display import progress_bar

log = logging.getLogger(__name__)

_LINE_SECONDS = 15


def heed_a_stop(message: str) -> None:
    """All hosts must call it."""
    if any(hosts.gather(stop.requested())):
        raise Preempted(message)


class Countdown:
    """A bar on a terminal or in a notebook, and plain lines elsewhere."""

    def __init__(self, done: int, total: int, what: str) -> None:
        self._done, self._total, self._what = done, total, what
        self._first: tuple[float, int] | None = None
        self._line_at = time.monotonic()
        is_wanted = hosts.is_first() and log.isEnabledFor(logging.INFO)
        self.bar = progress_bar(done, total, is_wanted=is_wanted, stays=False)

    def add(self, count: int) -> None:
        now, self._done = time.monotonic(), self._done + count
        self.bar.update(count)
        if not self._first:  # The first batch's time is mostly compiling.
            self._first = now, self._done
        elif count:
            rate = (self._done - self._first[1]) / (now - self._first[0])
            left = tqdm.format_interval((self._total - self._done) / rate)
            status = f"{rate:,.1f} a second, {left} left"
            self.bar.set_description_str(status, refresh=False)
            if self.bar.disable and now - self._line_at >= _LINE_SECONDS:
                log.info(f"{self._done:,} of {self._total:,} {self._what}: {status}")
                self._line_at = now
