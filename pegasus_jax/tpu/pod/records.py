"""WORKDIR/pod: all that a supervisor on any machine needs to carry on."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from typing import Any

from pegasus_jax import paths
from pegasus_jax.checkpoints.checkpoint import whole_steps
from pegasus_jax.errors import RunError, UserError, require
from pegasus_jax.tpu.pod.job import Job, Policy, Request, State
from pegasus_jax.training.lease import Lease

FORMAT = 1  # Also of the requests to the agent, which a job keeps from its first launch.
_PART_BYTES = 256 << 10  # On Cloud Storage an append writes the whole file again.


class Supervised(UserError):
    """Another process supervises the job."""


class _SupervisorLease(Lease):
    def check(self, *, now: bool = False) -> None:
        try:
            super().check(now=now)
        except RunError as error:
            raise self.refusal(self.read() or {}) from error

    def refusal(self, other: dict[str, Any]) -> UserError:
        return Supervised(f"The job is supervised by {whereabouts(other)}.")


def whereabouts(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid')} on {holder.get('host')}"


class Records:
    def __init__(self, workdir: paths.PathLike) -> None:
        self.workdir = paths.as_path(workdir)
        self._folder = self.workdir / "pod"
        self._stop = self._folder / "stop"
        self._lease = _SupervisorLease(self._folder)

    def exist(self) -> bool:
        return paths.exists(self._folder / "state.json")

    def read(self) -> tuple[Job, State]:
        require(
            self.exist(),
            f"No pod job was launched in {self.workdir}. Check --workdir, or start one with "
            "launch/tpu_pretrain.sh or launch/tpu_finetune.sh.",
        )
        file = self._folder / "state.json"
        try:
            stored = json.loads(paths.read_bytes(file))
            require(
                stored["format"] <= FORMAT,
                f"{file} was written by a later release. Upgrade pegasus-jax.",
            )
            job = stored["job"]
            parts = {"request": Request(**job["request"]), "policy": Policy(**job["policy"])}
            job, state = Job(**job | parts), State(**stored["state"])
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{file} is damaged ({error!r}). Delete the job's slice with gcloud if it has "
                f"one, remove {self._folder}, and launch again: the checkpoints are not affected."
            ) from error
        if job.workdir != str(self.workdir):
            raise UserError(
                f"{self._folder} belongs to the job in {job.workdir}. Name that --workdir, or, "
                f"if this is a copy, remove {self._folder}."
            )
        return job, state

    def write(self, job: Job, state: State) -> None:
        self.check_held()
        state.updated = time.time()
        stored = {"job": dataclasses.asdict(job), "state": dataclasses.asdict(state)}
        content = json.dumps({"format": FORMAT, **stored}, indent=1).encode()
        paths.write_bytes(self._folder / "state.json", content)

    def register(self, job: Job, state: State, bundle: bytes) -> None:
        paths.make_folder(self._folder / "log")
        paths.write_bytes(self._folder / job.bundle, bundle)
        if self.stop_is_requested():
            self._stop.unlink()
        self.write(job, state)

    def bundle(self, job: Job) -> bytes:
        file = self._folder / job.bundle
        require(paths.exists(file), f"{file} is gone. Run {job.command('stop')} and launch again.")
        return paths.read_bytes(file)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Makes this process the only one that writes here. Raises Supervised if another is."""
        self._lease = _SupervisorLease(self._folder)
        self._lease.acquire()
        try:
            yield
        finally:
            self._lease.release()

    def check_held(self) -> None:
        self._lease.check(now=True)

    def supervisor(self) -> dict[str, Any] | None:
        return self._lease.read()

    def progress(self) -> object:
        """Changes when steps are logged or saved. The job's lease changes in a hang too."""
        metrics = self.workdir / "metrics.jsonl"
        with paths.plain_errors(metrics):
            return metrics.exists() and paths.revision(metrics), self.latest_checkpoint()

    def latest_checkpoint(self) -> int | None:
        with paths.plain_errors(self.workdir):
            return max(whole_steps(self.workdir / "checkpoints"), default=None)

    def request_stop(self) -> None:
        paths.write_bytes(self._stop, b"")

    def stop_is_requested(self) -> bool:
        return paths.exists(self._stop)

    def append_log(self, text: str) -> None:
        self.check_held()
        number, size = self.log_end()
        part = self._folder / "log" / f"{number + (size > _PART_BYTES):06}.txt"
        paths.append_bytes(part, text.encode(errors="backslashreplace"))

    def log_end(self) -> tuple[int, int]:
        parts = self._log_parts()
        return (len(parts) - 1, len(paths.read_bytes(parts[-1]))) if parts else (0, 0)

    def log_from(self, position: tuple[int, int]) -> tuple[str, tuple[int, int]]:
        """The whole lines after a position (a part and an offset), and the position after them."""
        first, offset = position
        text = b""
        for number, part in enumerate(self._log_parts()[first:], first):
            content = paths.read_bytes(part)
            content = content[: content.rfind(b"\n") + 1]
            text += content[offset if number == first else 0 :]
            position = number, len(content)
        return text.decode(errors="replace"), position

    def _log_parts(self) -> list[paths.Path]:
        folder = self._folder / "log"
        return [folder / name for name in paths.names_in(folder) if name.endswith(".txt")]
