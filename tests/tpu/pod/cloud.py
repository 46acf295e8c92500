"""A test's own cloud, made of the stand-ins. Its PATH has no other gcloud."""

import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

from tests.tpu.pod import stand_in

LAUNCH = Path(__file__).parents[3] / "launch"
NAME = "pod"


class Cloud:
    def __init__(self, root):
        self.root, self.slice = root, root / "slices" / NAME
        (root / "slices").mkdir(parents=True)
        (tools := root / "bin").mkdir()
        python = os.path.realpath(sys.executable)  # Outside the environment: no library at all.
        (tools / "python3").symlink_to(python)
        for name in ("bash", "dirname", "readlink", "sh"):
            (tools / name).symlink_to(shutil.which(name))
        for name in ("gcloud", "uv", "job"):
            program = shlex.join([python, "-IS", stand_in.__file__, name])
            (tools / name).write_text(f'#!/bin/sh\nexec {program} "$@"\n')
            (tools / name).chmod(0o755)
        self.variables = {"PATH": str(tools), "STAND_IN": str(root)}
        kept = ("JAX_", "TPU_SKIP", "NO_GCE", "TF_CPP", "LD_LIBRARY")
        on_workers = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        on_workers |= {"REAL_PYTHON": sys.executable, "JAX_NUM_CPU_DEVICES": "1"}
        stand_in.write(root / "environment.json", on_workers | self.variables)

    def plan(self, *attempts):
        """Replaces training by `stand_in.job`."""
        stand_in.write(self.root / "plan.json", attempts)

    def faults(self, verb, *faults):
        stand_in.write(self.root / f"{verb}.json", faults)

    def add_foreign_slice(self, **flags):
        theirs = {"accelerator-type": "v4-16", "node-id": NAME, "description": "not ours"}
        stand_in.create(self.slice, theirs | flags, ["ACTIVE"])

    def go(self):
        (self.root / "go").touch()

    def suspend(self, initiator):
        """SERVICE preempts, with no notice. USER deletes the node, and not its queued resource."""
        stand_in.change(self.slice, states=["SUSPENDING", "SUSPENDED"], initiator=initiator)
        stand_in.kill_workers(self.slice)

    def unreachable(self):
        return list(self.slice.glob("*/*/unreachable"))

    def noted(self, name):
        file = self.root / f"{name}.jsonl"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def calls(self, verb):
        return [call for call in self.noted("calls") if call[3:4] == [verb]]

    def starts(self):
        """How often the job was started on each worker."""
        return [len(self.noted(file.stem)) for file in sorted(self.root.glob("starts-*"))]

    def close(self):
        for folder in (self.root / "slices").iterdir():
            stand_in.kill_workers(folder)


def wait_until(condition):
    deadline = time.monotonic() + 600  # Only keeps a hung job from hanging the tests.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
