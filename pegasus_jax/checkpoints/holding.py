"""Copies of a run's step, for what must outlive that run's removal of its old steps.

On one file system a copy is made of hard links, and takes no room while the step exists.
"""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator

from pegasus_jax.checkpoints.checkpoint import ABOUT, Checkpoint, DamagedCheckpoint, is_whole_step
from pegasus_jax.errors import RunError, require
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.internals import COMMIT_FILE, UNFINISHED_SUFFIX


def held_at(copy: paths.Path) -> Checkpoint | None:
    with contextlib.suppress(DamagedCheckpoint):
        return Checkpoint.read(copy) if is_whole_step(copy) else None
    return None


def hold(step: Checkpoint, copy: paths.Path) -> None:
    """Without the optimizer. The copy looks whole only once it is."""
    if (held := held_at(copy)) and held.digest == step.digest:
        return
    release(copy)
    require(not paths.exists(copy), f"{copy} is in the way. Move it, and run the command again.")
    partial = copy if paths.is_remote(copy) else copy.with_name(copy.name + UNFINISHED_SUFFIX)
    for file in files_in(step.path / step.about.trained):
        _link_or_copy(file, partial / file.relative_to(step.path))
    if not is_whole_step(step.path):
        raise RunError(f"{step.path} was removed while it was copied. Run the command again.")
    about = dataclasses.replace(step.about, run=step.about.run | {"held_from": step.name})
    paths.make_folder(partial / ABOUT)
    for name, content in about.to_files(step.checksums).items():
        paths.write_bytes(partial / ABOUT / name, content)
    paths.write_bytes(partial / COMMIT_FILE, b"")
    if partial != copy:
        partial.rename(copy)


def release(copy: paths.Path) -> None:
    """Also what a kill has left of it."""
    from pegasus_jax.checkpoints.saver import remove_step  # Orbax is slow to load.

    for name in paths.names_in(copy.parent):
        if name.partition(UNFINISHED_SUFFIX)[0] == copy.name:
            remove_step(copy.parent / name)


def files_in(path: paths.Path) -> Iterator[paths.Path]:
    """A checkpoint's description is last, so that a part of one is never taken for whole."""
    if paths.is_file(path):
        yield path
    for name in sorted(paths.names_in(path), key=lambda name: name == ABOUT):
        yield from files_in(path / name)


def _link_or_copy(file: paths.Path, copy: paths.Path) -> None:
    if not paths.is_remote(copy):
        paths.make_folder(copy.parent)
    if paths.is_remote(file) or paths.is_remote(copy):
        with paths.plain_errors(file if paths.is_remote(file) else copy):
            file.copy(copy, overwrite=True)
        return
    try:
        os.link(file, copy)
    except OSError:  # Another file system, or another user's file.
        shutil.copy(file, copy)
