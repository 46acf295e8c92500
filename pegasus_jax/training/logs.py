"""The files that record a run: metrics.jsonl and TensorBoard events."""

import io
import json
import time
import uuid
from collections.abc import Mapping

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pegasus_jax import hosts, paths
from pegasus_jax.training.lease import Lease

Row = dict[str, float]

_FLUSH_SECONDS = {False: 1.0, True: 60.0}  # By whether the path is remote.


class RunLogs:
    """Written by the first host alone."""

    def __init__(self, workdir: paths.Path, last_step: int, lease: Lease) -> None:
        """Forgets the steps after `last_step`, since they will be trained again."""
        self._lease = lease
        self._metrics = workdir / "metrics.jsonl"
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        self._events = workdir / "tensorboard" / name
        self._new_rows: list[str] = []
        self._new_events: list[Event] = []
        self._flushed_at = time.monotonic()
        if hosts.is_first():
            paths.make_folder(self._events.parent)
            lines = self._metrics.read_bytes().splitlines(True) if self._metrics.exists() else []
            kept = [line for line in lines if (step := _step_of(line)) and step <= last_step]
            paths.write_bytes(self._metrics, b"".join(kept))
            restart = SessionLog(status=SessionLog.START)
            self._new_events += [
                Event(wall_time=time.time(), file_version="brain.Event:2"),
                Event(wall_time=time.time(), step=last_step + 1, session_log=restart),
            ]

    def write(self, row: Row, timings: Mapping[str, float]) -> None:
        """Timings differ from run to run, so they go only to TensorBoard."""
        if not hosts.is_first():
            return
        self._new_rows.append(json.dumps(row) + "\n")
        scalars = {key: value for key, value in row.items() if key != "step"} | dict(timings)
        summary = Summary(value=[{"tag": k, "simple_value": v} for k, v in scalars.items()])
        self._new_events.append(Event(wall_time=time.time(), step=row["step"], summary=summary))
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS[paths.is_remote(self._metrics)]:
            self.flush()

    def flush(self) -> None:
        rows, self._new_rows = self._new_rows, []
        events, self._new_events = self._new_events, []
        self._lease.check(now=True)
        if rows:
            paths.append_bytes(self._metrics, "".join(rows).encode())
        if events:
            records = io.BytesIO()
            for event in events:
                RecordWriter(records).write(event.SerializeToString())
            paths.append_bytes(self._events, records.getvalue())
        self._flushed_at = time.monotonic()


def log_changes(workdir: paths.Path, step: int, changes: list[str]) -> None:
    """Adds to changes.log, once even if the job is killed and repeats this start."""
    file = workdir / "changes.log"
    entry = "".join(f"after step {step}: {change}\n" for change in changes).encode()
    if not (file.exists() and file.read_bytes().endswith(entry)):
        paths.append_bytes(file, entry)


def _step_of(line: bytes) -> int | None:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else None
    except ValueError:  # Cut short by a kill.
        return None
