"""Keeps compiled programs on disk, so that a job's second start does not compile again."""

import contextlib
import os
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from pegasus_jax.runtime import paths
from pegasus_jax.runtime.home import users_cache

_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"


def keep_compiled_programs(workdir: paths.Path | None = None) -> None:
    """Turns on JAX's cache, unless the user has placed it already. Join the hosts first."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _place_cache(workdir)
    if paths.is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        # On a GPU, XLA keeps caches of its own in that folder, and can open only local files.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@contextlib.contextmanager
def placed_for_a_while() -> Iterator[None]:
    """Afterwards the cache is where it was, so that no run writes into another's folder."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches", _LEAST_SECONDS
    earlier = {name: jax.config.values[name] for name in names}
    reset_cache()  # JAX looks for its cache only once.
    try:
        yield
    finally:
        for name, value in earlier.items():
            jax.config.update(name, value)
        reset_cache()


def _place_cache(workdir: paths.Path | None) -> None:
    """Hosts must share one cache, and those in a cloud come and go, so theirs is in the workdir."""
    if workdir and (paths.is_remote(workdir) or jax.process_count() > 1):
        jax.config.update("jax_compilation_cache_dir", str(workdir / "compiled"))
    elif jax.process_count() == 1:
        folder = str(users_cache() / "compiled")
        with contextlib.suppress(OSError):  # Without a cache, starting is only slower.
            os.makedirs(folder, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", folder)
            if _LEAST_SECONDS.upper() not in os.environ:  # A disk is faster than any compiling.
                jax.config.update(_LEAST_SECONDS, 0)
