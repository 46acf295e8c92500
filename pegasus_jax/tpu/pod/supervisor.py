"""Takes a job from a request for a slice to its end, one look at a time.

Each look starts from the saved state and may be repeated, so a supervisor can die anywhere.
"""

import contextlib
import logging
import os
import socket
import time

from pegasus_jax.errors import RunError, UserError
from pegasus_jax.tpu.pod import gcloud
from pegasus_jax.tpu.pod.gcloud import Found, Gcloud, GcloudError
from pegasus_jax.tpu.pod.job import Cause, Outcome
from pegasus_jax.tpu.pod.records import Records
from pegasus_jax.tpu.pod.release import release
from pegasus_jax.tpu.pod.stalls import StallWatch, last_step
from pegasus_jax.tpu.pod.workers import Action, Report, Workers, merged_lines

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 300.0  # Between SIGTERM and SIGKILL.
_EXIT_USER_ERROR, _EXIT_PREEMPTED = 2, 75


class Supervisor:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.job, self.state = records.read()
        self._cloud = Gcloud(self.job.request, self.job.token)
        self._workers = Workers(self.job, records, self._cloud)
        self._unwritten: list[str] = []
        self._last_notice = ""
        self._is_stopping = self._has_backlog = False
        self._heartbeat: object = None
        self._restart_clocks()

    def run(self) -> None:
        """Returns when the job has ended, and its slice is released if it is to be."""
        try:
            if self.state.phase != "ended":
                self._say(f"Supervising from process {os.getpid()} on {socket.gethostname()}.")
            while not self._is_finished_after_a_look():
                pass
        except BaseException as error:
            self._note(f"The supervisor quit: {str(error) or type(error).__name__}")
            with contextlib.suppress(OSError, RunError):
                self._save()
            raise

    def _is_finished_after_a_look(self) -> bool:
        before, self._has_backlog = self.state.phase, False
        try:
            if before == "ended":
                self._settle()
            else:
                self._look()
            self._save()
            if before == "ended":
                return True
        except PermissionError:
            raise
        except (GcloudError, OSError) as error:
            if isinstance(error, GcloudError) and error.trouble == "refused":
                raise gcloud.refusal(error) from error
            self._notify(f"Trying again after: {error}")
            self._answered_at = time.monotonic()  # The silence may be ours, not the workers'.
            with contextlib.suppress(OSError):
                self._save()
        if self.state.phase == before and not self._has_backlog:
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
            self._end("stopped", "Stopped.")
        elif not found.is_active:
            self._notify(f"Waiting for the slice {self.job.request}, which is {found.state}.")
            self._answered_at = time.monotonic()
        elif state.phase == "waiting":
            self._cloud.check_fits(found)
            state.had_slice, state.attempt = True, state.attempt + 1
            self._say(f"Installing on {self.job.request.workers} worker(s) of {self.job.request}.")
            self._begin("install")
        else:
            self._drive(found)

    def _request_slice(self) -> None:
        state, request = self.state, self.job.request
        was_seen, state.slice = state.slice == "seen", "none"
        if was_seen or self._is_stopping:
            # Whoever deleted it did so to stop paying.
            self._end("stopped", f"Stopped: {request} was deleted." if was_seen else "Stopped.")
            return
        self._notify(f"Requesting the {request.capacity} slice {request}.")
        state.phase, state.slice = "waiting", "requested"
        self._save()
        try:
            self._cloud.create()
        except GcloudError as error:
            self._on_not_granted(error)

    def _on_not_granted(self, error: GcloudError) -> None:
        # The quota of a slice that was just deleted comes back late.
        if error.trouble == "passing" or (error.trouble == "quota" and self.state.had_slice):
            self._notify(f"No slice yet, trying again after: {error}")
        elif error.trouble == "unknown":
            self._fail(f"The slice could not be created: {error}")
        else:
            self._end("refused", str(gcloud.refusal(error)))

    def _on_lost(self, found: Found) -> None:
        if not found.is_ours:
            self._end(
                "failed",
                f"The slice {self.job.request} is {found.state}. This job did not create it, and "
                "so does not replace it. Replace it yourself, or launch with another --name.",
            )
            return
        if found.state == "FAILED" and self.state.phase == "waiting":
            self._on_not_granted(GcloudError(found.error or "the request FAILED"))
        else:
            self.state.preemptions += 1
            self._say(f"The slice was preempted ({found.state}). Deleting it, to ask for another.")
        self._discard_slice()

    def _discard_slice(self) -> None:
        self.state.slice = "deleting"
        if self.state.phase != "ended":
            self.state.phase = "waiting"
        self._save()
        self._cloud.delete()

    def _begin(self, kind: str) -> None:
        state = self.state
        state.phase = "installing" if kind == "install" else "training"
        state.task, state.offsets, state.step = f"{self.job.token}-{state.attempt}-{kind}", {}, None
        self._restart_clocks()

    def _drive(self, found: Found) -> None:
        state = self.state
        if self._is_stopping and state.phase != "halting":
            self._halt("stopped", "Stopping, once the job has saved.")
        self._save()  # So that a task is never started under a name that was not recorded.
        action: Action = "start"
        if state.phase == "halting":
            action = "kill" if time.monotonic() - self._halted_at > self._grace else "halt"
        reports = self._workers.ask(found, action, state.task, state.offsets)
        for line in merged_lines(reports):
            self._say(line)
        state.offsets |= {report.worker: report.offset for report in reports}
        state.step = last_step(reports) or state.step
        stalled_for = self._watch.stalled_for(reports, time.monotonic())
        self._has_backlog = any(report.more for report in reports)

        if len(reports) < self.job.request.workers:
            self._on_silence(found, len(reports))
            return
        self._answered_at, self._last_notice = time.monotonic(), ""
        if state.phase != "halting":
            self._judge(reports, stalled_for)
        elif not self._has_backlog and all(
            not report.running or report.runs_another_job(self.job) for report in reports
        ):
            self._on_halted(reports)

    def _judge(self, reports: list[Report], stalled_for: float | None) -> None:
        state = self.state
        statuses = [report.status for report in reports if report.has_ended]
        what = "The install" if state.phase == "installing" else "The job"
        if any(each.runs_another_job(self.job) and not each.has_ended for each in reports):
            self._halt("busy", f"Another job is running on {self.job.request}.")
        elif any(report.rebooted and report.status is None for report in reports):
            self._halt("preempted", "A worker was rebooted.")
        elif _EXIT_PREEMPTED in statuses:
            self._halt("preempted", "The job was told to stop, and saved.")
        elif failed := [report for report in reports if report.has_ended and report.status != 0]:
            how = "was killed" if failed[0].status is None else f"exited with {failed[0].status}"
            self._halt("crashed", f"{what} {how} on {failed[0].host}.")
        elif self._has_backlog:
            return
        elif len(statuses) < len(reports):
            if stalled_for:
                state.stalls += 1
                self._halt("stalled", f"{what} has stalled for {stalled_for / 60:.1f} minutes.")
        elif state.phase == "installing":
            self._say(f"Starting the job (attempt {state.attempt}).")
            self._begin("train")
        else:
            self._end("done", f"The job in {self.job.workdir} is done.")

    def _halt(self, cause: Cause, message: str) -> None:
        """No attempt starts until every worker is known to have ended the one before."""
        self._say(message)
        self.state.phase, self.state.cause, self.state.message = "halting", cause, message
        self._halted_at = time.monotonic()

    def _on_halted(self, reports: list[Report]) -> None:
        state, statuses = self.state, {report.status for report in reports}
        if state.cause == "busy":
            self._end("refused", f"{state.message} Wait for it, or choose another --name.")
        elif _EXIT_USER_ERROR in statuses:
            remedy = f"{self.job.command('logs')} has the cause. Mend it and launch again."
            self._end("refused", f"The workers refused the configuration or the data. {remedy}")
        elif statuses == {0} and state.task.endswith("-train"):
            self._end("done", f"The job in {self.job.workdir} is done.")
        elif self._is_stopping:
            saved = self._records.latest_checkpoint()
            self._end("stopped", f"Stopped. The latest checkpoint is {saved or 'none'}.")
        elif state.cause == "preempted":
            state.phase = "waiting"
        else:
            self._fail(state.message)

    def _on_silence(self, found: Found, answering: int) -> None:
        now = time.monotonic()
        problem = f"{answering} of {self.job.request.workers} worker(s) answer."
        if self._cloud.has_lost_a_node(found):
            self._on_lost(Found("PREEMPTED", found.nodes, found.accelerator_type, found.is_ours))
            return
        self._notify(f"{problem} Trying again. {self._workers.complaint}")
        # A job that trains on is left alone, however long ssh is down.
        if (heartbeat := self._records.training_heartbeat()) != self._heartbeat:
            self._heartbeat, self._answered_at = heartbeat, now
        if self._is_stopping and now - self._halted_at > 2 * self._grace:
            self._end("failed", f"{problem} The job may still be running on the others.")
        elif now - self._answered_at > self._patience:
            if found.is_ours:
                self._fail(f"{problem} {self._workers.complaint}")
                self._discard_slice()
            else:
                self._end("failed", f"{problem} {self._workers.complaint}")

    def _fail(self, message: str) -> None:
        state, retries = self.state, self.job.policy.retries
        checkpoint = self._records.latest_checkpoint()
        state.failures = 1 + (state.failures if checkpoint == state.checkpoint else 0)
        state.checkpoint, state.phase = checkpoint, "waiting"
        if state.failures > retries:
            tries = f"Giving up after {state.failures} failure(s) with no new checkpoint."
            self._end("failed", f"{message} {tries} See {self.job.command('logs')}.")
        else:
            self._say(f"{message} Retry {state.failures} of {retries}.")

    def _end(self, outcome: Outcome, message: str) -> None:
        self.state.phase, self.state.outcome, self.state.message = "ended", outcome, message
        self._note(message)  # The command prints it, last.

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
                self._say(str(error))
            else:
                self.state.slice = "none"
                self._say(f"Deleted the slice {self.job.request}.")

    @property
    def _patience(self) -> float:
        """Doubles with each stall, so that what is only slow gets through in the end."""
        return 60 * self.job.policy.stall_minutes * 2 ** min(self.state.stalls, 3)

    @property
    def _grace(self) -> float:
        return min(_SECONDS_TO_SAVE, self._patience)

    def _restart_clocks(self) -> None:
        self._answered_at = self._halted_at = now = time.monotonic()
        self._watch = StallWatch(self._patience, now, has_stepped=self.state.step is not None)

    def _save(self) -> None:
        if self._unwritten:
            self._records.append_log("".join(self._unwritten))
            self._unwritten.clear()
        self._records.write(self.job, self.state)

    def _note(self, text: str) -> None:
        self._unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%SZ', time.gmtime())} {text}\n")

    def _say(self, text: str) -> None:
        log.info("%s", text)
        self._note(text)

    def _notify(self, text: str) -> None:
        """Says what may be the same at every look."""
        if text != self._last_notice:
            self._say(text)
        self._last_notice = text
