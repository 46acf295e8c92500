"""How far a long job is, and whether it has been told to stop."""

import logging
import sys
import time

from tqdm import tqdm

from pegasus_jax.errors import Preempted
from pegasus_jax.runtime import hosts, stop

log = logging.getLogger(__name__)

_LINE_SECONDS = 15


def heed_a_stop(message: str) -> None:
    """All hosts must call it."""
    if any(hosts.gather(stop.requested())):
        raise Preempted(message)


class Countdown:
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(self, done: int, total: int, what: str) -> None:
        self._done, self._total, self._what = done, total, what
        self._first: tuple[float, int] | None = None
        self._line_at = time.monotonic()
        shown = hosts.is_first() and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        layout = "{n_fmt}/{total_fmt} |{bar}| {desc}"
        self.bar = tqdm(
            initial=done, total=total, disable=not shown, leave=False, bar_format=layout
        )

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
