"""Saves that overlap with training, and the removal of old ones."""

import dataclasses
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import orbax.checkpoint as ocp

from pegasus_jax import hosts, paths
from pegasus_jax.checkpoints.arrays import Tree, checksums
from pegasus_jax.checkpoints.checkpoint import ABOUT, COMMIT_FILE, Description, whole_steps
from pegasus_jax.errors import RunError

Keep = Callable[[list[int]], Collection[int]]  # From the whole steps in a folder, those to keep.

_TIMEOUT_SECONDS = 1800


class _FilesHandler(ocp.CheckpointHandler):
    """Writes plain files as part of a checkpoint, so that they are committed with its arrays."""

    def save(self, directory: paths.Path, args: "_Files") -> None:
        if hosts.is_first():
            for name, content in args.files.items():
                paths.write_bytes(directory / name, content)

    def restore(self, directory: paths.Path, *args: Any, **kwargs: Any) -> dict[str, bytes]:
        return {name: (directory / name).read_bytes() for name in paths.names_in(directory)}


@ocp.args.register_with_handler(_FilesHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Files(ocp.args.CheckpointArgs):
    files: dict[str, bytes]


class Saver:
    """One save at a time, so that checkpoints become whole in the order they were asked for."""

    def __init__(self) -> None:
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.AsyncOptions(
                timeout_secs=_TIMEOUT_SECONDS, create_directories_asynchronously=False
            ),
        )
        self._finisher = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._saving: tuple[paths.Path, Future[None]] | None = None

    def save(self, folder: paths.Path, arrays: Tree, about: Description, keep: Keep) -> None:
        """Returns once the arrays are copied off the devices. All hosts must call it."""
        self.wait()
        path = folder / str(about.step)
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        items[ABOUT] = _Files(about.to_files(checksums(arrays)))
        try:
            self._checkpointer.save(path, args=ocp.args.Composite(**items), force=True)
        except Exception as error:  # Storage clients raise their own kinds.
            raise _failure(path, error) from error
        self._saving = path, self._finisher.submit(self._finish, path, keep)

    def check(self) -> None:
        """Raises the error of a save that has failed meanwhile."""
        if self._saving and self._saving[1].done():
            self.wait()

    def wait(self) -> None:
        if self._saving:
            (path, finished), self._saving = self._saving, None
            if error := finished.exception():
                raise _failure(path, error) from error

    def _finish(self, path: paths.Path, keep: Keep) -> None:
        self._checkpointer.wait_until_finished()
        if hosts.is_first():
            steps = whole_steps(path.parent)
            if int(path.name) not in steps:
                raise FileNotFoundError("it is not there after saving")
            for step in set(steps) - set(keep(steps)):
                _remove(path.parent / str(step))


def remove_unfinished(folder: paths.Path) -> None:
    """Clears away the saves that a killed job left half done."""
    whole = set(map(str, whole_steps(folder)))
    for name in paths.names_in(folder):
        if name not in whole and name.partition(".orbax-checkpoint-tmp")[0].isdecimal():
            _remove(folder / name)


def _remove(path: paths.Path) -> None:
    # The marker goes first, so that a half-removed checkpoint never looks whole.
    if paths.is_remote(path):
        (path / COMMIT_FILE).unlink(missing_ok=True)
    elif path.name.isdecimal():
        path = path.rename(path.with_name(f"{path.name}.orbax-checkpoint-tmp-removed"))
    path.rmtree(missing_ok=True)


def _failure(path: paths.Path, error: BaseException) -> RunError:
    cause = str(error.__cause__ or error).partition("[source locations")[0]
    return RunError(
        f"Saving {path} failed: {cause}\nEarlier checkpoints are untouched. Free some space or "
        "mend the folder, then run the same command again."
    )
