"""Takes a job from a request for a slice to its end, one look at a time.

Each look starts from the saved state and may be repeated, so a supervisor can die anywhere.
"""

import contextlib
import dataclasses
import os
import socket
import time

from pegasus_jax.errors import UserError
from pegasus_jax.tpu.pod import gcloud
from pegasus_jax.tpu.pod.attempts import Attempts
from pegasus_jax.tpu.pod.gcloud import Found, Gcloud, GcloudError
from pegasus_jax.tpu.pod.journal import Journal
from pegasus_jax.tpu.pod.records import Records
from pegasus_jax.tpu.pod.release import release
from pegasus_jax.tpu.pod.workers import Workers


class Supervisor:
    def __init__(self, records: Records) -> None:
        self._records, self._journal = records, Journal(records)
        self.job, self.state = self._journal.job, self._journal.state
        self._cloud = Gcloud(self.job.request, self.job.token)
        self._workers = Workers(self.job, records, self._cloud)
        self._attempts = Attempts(self._journal, self._workers)
        self._is_stopping = False
        self._heartbeat: object = None
        self._answered_at = time.monotonic()

    def run(self) -> None:
        """Returns when the job has ended, and its slice is released if it is to be."""
        try:
            if self.state.phase != "ended":
                self._journal.say(
                    f"Supervising from process {os.getpid()} on {socket.gethostname()}."
                )
            while not self._is_finished_after_a_look():
                pass
        except BaseException as error:
            self._journal.note(f"The supervisor quit: {str(error) or type(error).__name__}")
            with contextlib.suppress(OSError, UserError):
                self._journal.save()
            raise

    def _is_finished_after_a_look(self) -> bool:
        before, self._attempts.has_backlog = self.state.phase, False
        try:
            self._records.check_held()  # This machine may have slept, and been replaced.
            if before == "ended":
                self._settle()
            else:
                self._look()
            self._journal.save()
            if before == "ended":
                return True
        except PermissionError:
            raise
        except (GcloudError, OSError) as error:
            if isinstance(error, GcloudError) and error.trouble == "refused":
                raise gcloud.refusal(error) from error
            self._journal.notify(f"Trying again after: {error}")
            self._answered_at = time.monotonic()  # The silence may be ours, not the workers'.
            with contextlib.suppress(OSError):
                self._journal.save()
        if self.state.phase == before and not self._attempts.has_backlog:
            time.sleep(self.job.policy.poll_seconds)
        return False

    def _look(self) -> None:
        state = self.state
        self._is_stopping = self._records.stop_is_requested()
        found = self._cloud.find()
        if not found:
            self._request_slice()
            return
        if state.slice == "deleting" and found.is_ours:
            if found.state != "DELETING":
                self._cloud.delete()
            return
        state.slice = "seen"
        if found.is_lost:
            self._on_lost(found)
        elif self._is_stopping and (state.phase == "waiting" or not found.is_active):
            self._journal.end("stopped", "Stopped.")
        elif not found.is_active:
            self._journal.notify(
                f"Waiting for the slice {self.job.request}, which is {found.state}."
            )
            self._answered_at = time.monotonic()
        elif state.phase == "waiting":
            self._cloud.check_fits(found)
            state.had_slice, state.attempt = True, state.attempt + 1
            self._journal.say(
                f"Installing on {self.job.request.workers} worker(s) of {self.job.request}."
            )
            self._attempts.begin("install")
            self._answered_at = time.monotonic()
        else:
            answering = self._attempts.drive(found, is_stopping=self._is_stopping)
            if answering < self.job.request.workers:
                self._on_silence(found, answering)
            else:
                self._answered_at, self._journal.last_notice = time.monotonic(), ""

    def _request_slice(self) -> None:
        state, request = self.state, self.job.request
        was_seen, state.slice = state.slice == "seen", "none"
        if was_seen or self._is_stopping:
            # Whoever deleted it did so to stop paying.
            self._journal.end(
                "stopped", f"Stopped: {request} was deleted." if was_seen else "Stopped."
            )
            return
        self._journal.notify(f"Requesting the {request.capacity} slice {request}.")
        state.phase, state.slice = "waiting", "requested"
        self._journal.save()
        try:
            self._cloud.create()
        except GcloudError as error:
            self._on_not_granted(error)

    def _on_not_granted(self, error: GcloudError) -> None:
        # The quota of a slice that was just deleted comes back late.
        if error.trouble == "passing" or (error.trouble == "quota" and self.state.had_slice):
            self._journal.notify(f"No slice yet, trying again after: {error}")
        elif error.trouble == "unknown":
            self._journal.fail(f"The slice could not be created: {error}")
        else:
            self._journal.end("refused", str(gcloud.refusal(error)))

    def _on_lost(self, found: Found) -> None:
        if not found.is_ours:
            self._journal.end(
                "failed",
                f"The slice {self.job.request} is {found.state}. This job did not create it, and "
                "so does not replace it. Replace it yourself, or launch with another --name.",
            )
            return
        if found.state == "FAILED" and self.state.phase == "waiting":
            self._on_not_granted(GcloudError(found.error or "the request FAILED"))
        else:
            self.state.preemptions += 1
            self._journal.say(
                f"The slice was preempted ({found.state}). Deleting it, to ask for another."
            )
        self._discard_slice()

    def _discard_slice(self) -> None:
        self.state.slice = "deleting"
        if self.state.phase != "ended":
            self.state.phase = "waiting"
        self._journal.save()
        self._cloud.delete()

    def _on_silence(self, found: Found, answering: int) -> None:
        now = time.monotonic()
        problem = f"{answering} of {self.job.request.workers} worker(s) answer."
        if self._cloud.has_lost_a_node(found):
            self._on_lost(dataclasses.replace(found, state="PREEMPTED"))
            return
        self._journal.notify(f"{problem} Trying again. {self._workers.complaint}")
        # A job that trains on is left alone, however long ssh is down.
        if (heartbeat := self._records.training_heartbeat()) != self._heartbeat:
            self._heartbeat, self._answered_at = heartbeat, now
        if self._is_stopping and self._attempts.is_halt_overdue:
            self._journal.end("failed", f"{problem} The job may still be running on the others.")
        elif now - self._answered_at > self._attempts.patience:
            if found.is_ours:
                self._journal.fail(f"{problem} {self._workers.complaint}")
                self._discard_slice()
            else:
                self._journal.end("failed", f"{problem} {self._workers.complaint}")

    def _settle(self) -> None:
        """A request that is left in the queue would be granted, and paid for, with no job."""
        if self.state.slice == "none":
            return
        found = self._cloud.find()
        is_unwanted = self.job.policy.release or self.state.slice == "deleting"
        if not found:
            self.state.slice = "none"
        elif found.is_ours and (is_unwanted or not found.is_active):
            try:
                release(self.job, self._cloud, self._workers, found)
            except UserError as error:
                self._journal.say(str(error))
            else:
                self.state.slice = "none"
                self._journal.say(f"Deleted the slice {self.job.request}.")
