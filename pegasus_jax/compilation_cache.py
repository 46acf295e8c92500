"""Keeps compiled programs on disk, so that a job's second start does not compile again."""

import contextlib
import os

import jax

from pegasus_jax import paths


def keep_compiled_programs(workdir: paths.Path | None = None) -> None:
    """Turns on JAX's cache, unless the user has placed it already. Join the hosts first.

    Hosts must share one cache, and those in a cloud come and go, so theirs is in the workdir.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if workdir and (paths.is_remote(workdir) or jax.process_count() > 1):
        jax.config.update("jax_compilation_cache_dir", str(workdir / "compiled"))
    elif jax.process_count() == 1:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.join(home, "pegasus-jax", "compiled")
        with contextlib.suppress(OSError):  # Without a cache, starting is only slower.
            os.makedirs(folder, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", folder)
