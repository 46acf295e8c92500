"""Attempts at the job on a slice that is up: install, train, and halt on any trouble."""

import time
from typing import Literal

from pegasus_jax.tpu.pod.gcloud import Found
from pegasus_jax.tpu.pod.job import Cause
from pegasus_jax.tpu.pod.journal import Journal
from pegasus_jax.tpu.pod.stalls import StallWatch, last_step
from pegasus_jax.tpu.pod.workers import Action, Report, Workers, merged_lines

_SECONDS_TO_SAVE = 300.0  # Between SIGTERM and SIGKILL.
_EXIT_USER_ERROR, _EXIT_PREEMPTED = 2, 75


class Attempts:
    def __init__(self, journal: Journal, workers: Workers) -> None:
        self._journal, self._job, self._state = journal, journal.job, journal.state
        self._workers, self._stall_seconds = workers, 60 * journal.job.policy.stall_minutes
        self.has_backlog = False  # Whether the workers have more log than they could send.
        self._reports: list[Report] = []  # The latest.
        self._progress: object = None
        self._restart_clocks()

    @property
    def is_halt_overdue(self) -> bool:
        return self._state.phase == "halting" and time.monotonic() > self._kill_at

    def begin(self, kind: Literal["install", "train"]) -> None:
        state = self._state
        state.phase = "installing" if kind == "install" else "training"
        state.task = f"{self._job.token}-{state.attempt}-{kind}"
        state.offsets, state.step = {}, None
        self._restart_clocks()

    def drive(self, found: Found, *, is_stopping: bool) -> int:
        """Asks the workers once, and acts on what they say. Returns how many answered."""
        state = self._state
        if is_stopping and state.phase != "halting":
            self._halt("stopped", "Stopping, once the job has saved.")
        self._journal.save()  # So that no task is started under a name that was not recorded.
        action: Action = "start"
        if state.phase == "halting":
            action = "kill" if self.is_halt_overdue else "halt"
        self._reports = reports = self._workers.ask(found, action, state.task, state.offsets)
        for line in merged_lines(reports):
            self._journal.say(line)
        state.offsets |= {report.worker: report.offset for report in reports}
        state.step = last_step(reports) or state.step
        self.has_backlog = any(report.more for report in reports)
        if reports:
            state.had_answer = True
            state.slice = "kept" if any(map(self._is_another_jobs, reports)) else "granted"

        if state.phase != "halting":
            if state.had_answer:
                self._judge(reports, self._stalled_for(reports))
        elif (
            len(reports) >= self._job.request.workers
            and not self.has_backlog
            and all(not report.running or self._is_another_jobs(report) for report in reports)
        ):
            self._on_halted(is_stopping)
        elif time.monotonic() > self._kill_at + self._stall_seconds:
            return sum(not report.running for report in reports)  # Those beyond SIGKILL are lost.
        return len(reports)

    def end_if_decided(self) -> bool:
        """Ends a halted job if those that answered leave no doubt, whatever the others do."""
        state, statuses = self._state, {report.status for report in self._reports}
        if state.cause == "busy":
            self._journal.end("refused", f"{state.message} Wait for it, or choose another --name.")
        elif _EXIT_USER_ERROR in statuses:
            remedy = f"{self._job.command('logs')} has the cause. Mend it and launch again."
            self._journal.end(
                "refused", f"The workers refused the configuration or the data. {remedy}"
            )
        elif statuses == {0} and state.task.endswith("-train"):
            self._journal.end("done", f"The job in {self._job.workdir} is done.")
        return state.phase == "ended"

    def _is_another_jobs(self, report: Report) -> bool:
        return report.runs_another_job(self._job)

    def _stalled_for(self, reports: list[Report]) -> float | None:
        state, records, now = self._state, self._journal.records, time.monotonic()
        if state.phase == "training":
            if state.stalls and records.latest_checkpoint() != state.checkpoint:
                state.stalls = 0
            # The worker that logs the steps may be a silent one.
            is_partial = len(reports) < self._job.request.workers
            if is_partial and (progress := records.progress()) != self._progress:
                self._progress = progress
                self._watch.restart(now)
        return self._watch.stalled_for(reports, now, state.stalls)

    def _judge(self, reports: list[Report], stalled_for: float | None) -> None:
        state = self._state
        statuses = [report.status for report in reports if report.has_ended]
        what = "The install" if state.phase == "installing" else "The job"
        if any(self._is_another_jobs(each) and not each.has_ended for each in reports):
            self._halt("busy", f"Another job is running on {self._job.request}.")
        elif any(report.rebooted and report.status is None for report in reports):
            self._halt("preempted", "A worker was rebooted.")
        elif _EXIT_PREEMPTED in statuses:
            self._halt("preempted", "The job was told to stop, and saved.")
        elif failed := [report for report in reports if report.has_ended and report.status != 0]:
            how = "was killed" if failed[0].status is None else f"exited with {failed[0].status}"
            self._halt("crashed", f"{what} {how} on {failed[0].host}.")
        elif self.has_backlog:
            return
        elif len(statuses) < max(len(reports), self._job.request.workers):
            if stalled_for:
                state.stalls += 1
                self._halt("stalled", f"{what} has stalled for {stalled_for / 60:.1f} minutes.")
        elif state.phase == "installing":
            self._journal.say(f"Starting the job (attempt {state.attempt}).")
            self.begin("train")
        else:
            self._journal.end("done", f"The job in {self._job.workdir} is done.")

    def _halt(self, cause: Cause, message: str) -> None:
        """No attempt starts until every worker is known to have ended the one before."""
        self._journal.say(message)
        self._state.phase, self._state.cause, self._state.message = "halting", cause, message
        self._restart_clocks()

    def _on_halted(self, is_stopping: bool) -> None:
        state = self._state
        if self.end_if_decided():
            return
        if is_stopping:
            saved = self._journal.records.latest_checkpoint()
            kept = f"Step {saved} is saved." if saved else "No step was saved."
            self._journal.end("stopped", f"Stopped. {kept}")
        elif state.cause == "preempted":
            state.phase = "waiting"
        else:
            self._journal.fail(state.message)

    def _restart_clocks(self) -> None:
        now = time.monotonic()
        self._kill_at = now + _SECONDS_TO_SAVE
        self._watch = StallWatch(self._stall_seconds, now, has_stepped=self._state.step is not None)
