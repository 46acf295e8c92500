"""A supervised job's state and log, on their way to the work directory."""

import logging
import time

from pegasus_jax.tpu.pod.job import Outcome
from pegasus_jax.tpu.pod.records import Records

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.job, self.state = records.read()
        self.last_notice = ""
        self._unwritten: list[str] = []

    def fail(self, message: str) -> None:
        """Sets the job up for another attempt, if it has a retry left."""
        state, retries = self.state, self.job.policy.retries
        checkpoint = self.records.latest_checkpoint()
        state.failures = 1 + (state.failures if checkpoint == state.checkpoint else 0)
        state.checkpoint, state.phase = checkpoint, "waiting"
        if state.failures > retries:
            tries = f"Giving up after {state.failures} failure(s) with no new checkpoint."
            self.end("failed", f"{message} {tries} See {self.job.command('logs')}.")
        else:
            self.say(f"{message} Retry {state.failures} of {retries}.")

    def end(self, outcome: Outcome, message: str) -> None:
        self.state.phase, self.state.outcome, self.state.message = "ended", outcome, message
        self.note(message)  # The command prints it, last.

    def save(self) -> None:
        if self._unwritten:
            self.records.append_log("".join(self._unwritten))
            self._unwritten.clear()
        self.records.write(self.job, self.state)

    def note(self, text: str) -> None:
        self._unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%SZ', time.gmtime())} {text}\n")

    def say(self, text: str) -> None:
        log.info("%s", text)
        self.note(text)

    def notify(self, text: str) -> None:
        """Says what may be the same at every look."""
        if text != self.last_notice:
            self.say(text)
        self.last_notice = text
