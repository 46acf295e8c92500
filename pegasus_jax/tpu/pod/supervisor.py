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
from pegasus_jax.tpu.pod.release import cost_notice, release, unknown_cost_notice
from pegasus_jax.tpu.pod.workers import Workers

_SSH_REFUSALS = 3  # The first may only mean that a new key has not reached the workers yet.
_SSH_REMEDY = (
    "ssh has never worked. Check this account's roles (TPU Admin and Service Account User, and "
    "with OS Login its role too), the firewall for port 22, and whether you need --internal-ip."
)


class Supervisor:
    def __init__(self, records: Records) -> None:
        self._records, self._journal = records, Journal(records)
        self.job, self.state = self._journal.job, self._journal.state
        self._cloud = Gcloud(self.job.request, self.job.token)
        self._workers = Workers(self.job, records, self._cloud)
        self._attempts = Attempts(self._journal, self._workers)
        self._is_stopping = False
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
            if self.state.slice != "none":
                self._journal.note(unknown_cost_notice(self.job))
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
        except (GcloudError, OSError) as error:
            self._on_error(error)
            self._answered_at = time.monotonic()  # The silence may be ours, not the workers'.
            with contextlib.suppress(OSError):
                self._journal.save()
        if self.state.phase == before and not self._attempts.has_backlog:
            time.sleep(self.job.policy.poll_seconds)
        return False

    def _on_error(self, error: Exception) -> None:
        """Credentials can be renewed, so a refusal is final only while no slice is at stake."""
        state = self.state
        if isinstance(error, GcloudError) and error.trouble == "refused":
            error = gcloud.refusal(error)
        was_denied = state.slice == "requested" and state.outcome == "refused"
        is_at_stake = state.had_slice or not (state.slice == "none" or was_denied)
        if isinstance(error, UserError | PermissionError) and not is_at_stake:
            raise error
        self._journal.notify(f"Trying again after: {error}")

    def _look(self) -> None:
        state = self.state
        self._is_stopping = self._records.stop_is_requested()
        found = self._cloud.find()
        if not found:
            self._request_slice()
            return
        if state.slice == "deleting" and found.is_ours:
            if not found.is_going:
                self._cloud.delete()
            return
        if state.slice not in ("granted", "kept"):
            state.slice = "queued"
        if found.is_deleted_by_hand and (found.is_ours or state.had_slice):
            self._on_deleted()
        elif found.is_lost:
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
            if state.slice == "queued":
                state.slice = "granted"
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
        was_seen, state.slice = state.slice in ("queued", "granted", "kept"), "none"
        if was_seen:
            self._on_deleted()
            return
        if self._is_stopping:
            self._journal.end("stopped", "Stopped.")
            return
        self._journal.notify(f"Requesting the {request.capacity} slice {request}.")
        state.phase, state.slice = "waiting", "requested"
        self._journal.save()
        try:
            self._cloud.create()
        except GcloudError as error:
            self._on_not_granted(error)

    def _on_deleted(self) -> None:
        """Whoever deleted it did so to stop paying."""
        self._journal.end("stopped", f"Stopped: {self.job.request} was deleted.")

    def _on_not_granted(self, error: GcloudError) -> None:
        # A request that was granted once is sound, and its quota may only be late in coming back.
        if error.trouble == "passing" or self.state.had_slice:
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

    def _on_silence(self, found: Found, answering: int) -> None:
        """Silence alone ends no attempt: a job that trains on is left alone while ssh is down."""
        state, journal = self.state, self._journal
        if self._cloud.has_lost_a_node(found):
            self._on_lost(dataclasses.replace(found, state="PREEMPTED"))
            return
        problem = f"{answering} of {self.job.request.workers} worker(s) answer."
        problem = f"{problem} {self._workers.complaint}".strip()
        journal.notify(f"Trying again after: {problem}")
        is_long = time.monotonic() - self._answered_at > 60 * self.job.policy.stall_minutes
        may_delete = found.is_ours and state.slice != "kept"
        if not state.had_answer:
            if self._is_stopping:
                journal.end("stopped", "Stopped.")
            elif is_long or self._workers.refusals >= _SSH_REFUSALS:
                journal.end("refused", f"{problem}\n{_SSH_REMEDY}")
            if state.phase == "ended" and may_delete:
                self._discard_slice()
        elif not self._attempts.is_halt_overdue or self._attempts.end_if_decided():
            return
        elif self._is_stopping or (is_long and not may_delete):
            journal.end("failed", f"The job may still be running on some workers: {problem}")
        elif is_long:
            journal.fail(problem)
            self._discard_slice()

    def _settle(self) -> None:
        """A request that the job never used goes too, even if it was granted in the meantime.

        Google Cloud refuses to delete it while it is PROVISIONING, so this may be tried often.
        """
        state = self.state
        if state.slice == "none":
            return
        if not (found := self._cloud.find()):
            state.slice = "none"
            return
        is_wanted = state.slice in ("granted", "kept") and not self.job.policy.release
        if found.is_ours and not (is_wanted and found.is_active):
            try:
                was_kept = state.slice == "kept"
                release(self.job, self._cloud, self._workers, found, was_kept=was_kept)
            except UserError as error:
                self._journal.say(str(error))
            else:
                state.slice = "none"
                self._journal.say(f"Deleted the slice {self.job.request}.")
                return
        state.slice = "kept"
        self._journal.note(cost_notice(self.job, found))  # For those who only read the log.
