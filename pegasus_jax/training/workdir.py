"""A run's work directory: what was saved there before, and saving there now."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from pegasus_jax import hosts, paths
from pegasus_jax.checkpoints.arrays import Tree, restore
from pegasus_jax.checkpoints.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    Description,
    json_digest,
    whole_steps,
)
from pegasus_jax.checkpoints.saver import Saver, remove_unfinished
from pegasus_jax.errors import RunError, require
from pegasus_jax.training.config import CheckpointsConfig
from pegasus_jax.training.lease import Lease

log = logging.getLogger(__name__)

MANIFEST_FORMAT = 1


class WorkDirectory:
    def __init__(self, path: paths.Path, lease: Lease) -> None:
        self.path, self.lease = path, lease
        self._checkpoints, self._best = path / "checkpoints", path / "best"
        self._saver = Saver()
        self._steps = hosts.from_first(self._tidy)
        self._damaged: set[paths.Path] = set()
        self.best = max(
            self._readable(self._best), key=lambda best: best.about.run["merit"], default=None
        )
        self._best_merit = self.best.about.run["merit"] if self.best else -math.inf

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint not known to be damaged. None only for a new run."""
        latest = next(self._readable(self._checkpoints), None)
        if latest is None and self._steps["checkpoints"]:
            raise RunError(
                f"Every checkpoint in {self._checkpoints} is damaged, for the reasons above. "
                "Put back a good copy, or choose another --workdir to train from the start."
            )
        return latest

    def restore_latest(self, abstract: Tree) -> tuple[Checkpoint, Tree]:
        while checkpoint := self.latest():
            try:
                return checkpoint, restore(checkpoint, abstract)
            except DamagedCheckpoint as damage:
                self._skip(checkpoint.path, damage)
        raise RunError(f"There is no checkpoint in {self._checkpoints}.")

    def read_manifest(self) -> dict[str, Any]:
        """Empty if it is lost, so that it is made again; the checkpoint has its digest."""
        try:
            stored = json.loads((self.path / "manifest.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        require(
            stored["format"] <= MANIFEST_FORMAT,
            f"{self.path} was written by a later release. Upgrade pegasus-jax.",
        )
        return stored["entries"]

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        if json_digest(self.read_manifest()) != json_digest(manifest):
            content = json.dumps({"format": MANIFEST_FORMAT, "entries": manifest})
            paths.write_bytes(self.path / "manifest.json", content.encode())

    def save(self, arrays: Tree, about: Description, policy: CheckpointsConfig) -> None:
        self.lease.check(now=True)
        self._saver.save(
            self._checkpoints, arrays, about, lambda steps: self._kept(steps, about.step, policy)
        )

    def save_if_best(self, weights: Tree, about: Description, merit: float) -> None:
        if merit > self._best_merit:
            self.lease.check(now=True)
            self._best_merit = merit
            about = dataclasses.replace(about, run=about.run | {"merit": merit})
            self._saver.save(self._best, {"weights": weights}, about, lambda _: [about.step])

    def check(self) -> None:
        """Raises what has gone wrong in the background. Quick enough for every step."""
        self.lease.check()
        self._saver.check()

    def wait(self) -> None:
        self._saver.wait()

    def _kept(self, steps: list[int], current: int, policy: CheckpointsConfig) -> list[int]:
        self._damaged.discard(self._checkpoints / str(current))
        # A damaged checkpoint must not take a good one's place among the latest.
        sound = [step for step in steps if self._checkpoints / str(step) not in self._damaged]
        return policy.kept(sound) + [step for step in steps if step > current]

    def _tidy(self) -> dict[str, list[int]]:
        for folder in (self._checkpoints, self._best):
            remove_unfinished(folder)
        return {folder.name: whole_steps(folder) for folder in (self._checkpoints, self._best)}

    def _readable(self, folder: paths.Path) -> Iterator[Checkpoint]:
        for step in reversed(self._steps[folder.name]):
            if (path := folder / str(step)) not in self._damaged:
                try:
                    yield Checkpoint.read(path)
                except DamagedCheckpoint as damage:
                    self._skip(path, damage)

    def _skip(self, path: paths.Path, damage: DamagedCheckpoint) -> None:
        log.warning("%s\nSkipping it for the one before.", damage.summary)
        self._damaged.add(path)
