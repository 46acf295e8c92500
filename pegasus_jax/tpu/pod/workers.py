"""Asking every worker's agent to act, and reading the answers."""

import base64
import contextlib
import dataclasses
import json
import re
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pegasus_jax.tpu.pod.agent import MARK
from pegasus_jax.tpu.pod.gcloud import Found, Gcloud
from pegasus_jax.tpu.pod.job import Job
from pegasus_jax.tpu.pod.records import Records

Action = Literal["start", "report", "halt", "kill"]

_NO_BUNDLE = "pegasus-needs-bundle"
# From ssh, the TPU API, and the Compute Engine and OS Login APIs, which hold the keys.
_REFUSAL = re.compile(
    r"^.*(Permission denied \(|PERMISSION_DENIED|Required '\S+' permission|not have permission).*",
    re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Report:
    worker: str
    host: str
    running: str | None  # A task, perhaps of another job.
    started: bool
    rebooted: bool
    status: int | None
    cpu_seconds: float
    log: str
    offset: int
    more: bool  # Of the log.

    @property
    def has_ended(self) -> bool:
        return self.status is not None or (self.started and not self.running)

    def runs_another_job(self, job: Job) -> bool:
        return self.running is not None and not self.running.startswith(f"{job.token}-")


def remote_command(job: Job, action: Action, task: str, offsets: Mapping[str, int]) -> str:
    """No word of it is the user's, so there is nothing to quote. Their words are in the bundle."""
    read = [f"{worker}={offset}" for worker, offset in offsets.items() if offset]
    return " ".join(["python3", job.bundle, action, task, *read, "||", "echo", _NO_BUNDLE])


class Workers:
    def __init__(self, job: Job, records: Records, cloud: Gcloud) -> None:
        self._job, self._records, self._cloud = job, records, cloud
        self.complaint = ""  # Why some did not answer.
        self.refusals = 0  # In a row.

    def ask(
        self, found: Found, action: Action, task: str, offsets: Mapping[str, int]
    ) -> list[Report]:
        """The reports of those that answer. New workers are sent the bundle first."""
        remote = remote_command(self._job, action, task, offsets)
        answers, copies = self._cloud.ssh(found, remote), []
        if any(_NO_BUNDLE in answer.out for answer in answers):
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, self._job.bundle)
                file.write_bytes(self._records.bundle(self._job))
                copies = self._cloud.copy(found, str(file))
            answers = self._cloud.ssh(found, remote)
        troubled = [each for each in (*copies, *answers) if each.status or _NO_BUNDLE in each.out]
        refusal = _REFUSAL.search("\n".join(each.err for each in troubled))
        self.refusals = self.refusals + 1 if refusal else 0
        self.complaint = (
            refusal[0].strip() if refusal else troubled[0].complaint if troubled else ""
        )
        reports = {}  # A command that gcloud repeated may have answered twice.
        for line in (line for answer in answers for line in answer.out.splitlines()):
            if line.startswith(MARK):
                with contextlib.suppress(TypeError, ValueError, zlib.error):  # It was cut short.
                    facts = json.loads(line.removeprefix(MARK))
                    log = zlib.decompress(base64.b64decode(facts["log"])).decode(errors="replace")
                    reports[facts["worker"]] = Report(**facts | {"log": log})
        return sorted(reports.values(), key=lambda report: report.host)


def merged_lines(reports: list[Report]) -> list[str]:
    """What several workers said alike is shown once."""
    hosts: dict[str, list[str]] = {}
    for report in reports:
        hosts.setdefault(report.log, []).append(report.host)
    lines = []
    for text, (first, *others) in hosts.items():
        # A TPU VM's name ends in w-NUMBER, as --worker counts.
        who = first[first.rfind("-w-") + 1 :] + (f" +{len(others)}" if others else "")
        lines += [f"[{who}] {line}" for line in text.splitlines()]
    return lines
