"""Records a trace of some steps, for TensorBoard's profile plugin (XProf)."""

import logging
from typing import Any

import jax

from pegasus_jax import hosts, paths

log = logging.getLogger(__name__)


class Profiler:
    """Only the first host records."""

    def __init__(self, steps: tuple[int, int] | None, workdir: paths.Path) -> None:
        self._steps = range(steps[0], steps[1] + 1) if steps and hosts.is_first() else range(0)
        self._folder = workdir / "tensorboard"
        self._recording = False

    def before_step(self, step: int, state: Any) -> None:
        if (step in self._steps) == self._recording:
            return
        jax.block_until_ready(state)  # Steps are sent ahead, and the trace is to hold whole ones.
        if self._recording:
            self.close()
        else:
            jax.profiler.start_trace(str(self._folder))
            self._recording = True

    def close(self) -> None:
        if self._recording:
            self._recording = False
            jax.profiler.stop_trace()
            log.info("The profile is in %s.", self._folder / "plugins" / "profile")
