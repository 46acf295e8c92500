"""Tells a run's own files from the user's, and holds its work directory for one job."""

import contextlib
import re
from collections.abc import Iterator

from pegasus_jax.checkpoints.checkpoint import ABOUT, DESCRIPTION_FILE, STEP_FOLDERS
from pegasus_jax.checkpoints.saver import foreign_part, step_names
from pegasus_jax.errors import require
from pegasus_jax.inference.saved_checks import CHECKS, are_checks
from pegasus_jax.interop.reading import foreign_model_in
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.store.folder import OwnedFolder
from pegasus_jax.store.guard import Recognizer, head, in_the_way, require_folder
from pegasus_jax.store.lease import Lease, check_lease_file
from pegasus_jax.store.migrate import Facts
from pegasus_jax.training.trackers import TrackerId

UNSUPPORTED = "unsupported.jsonl"
_ADDED_TO = ("tensorboard", "compiled", "cache")  # Under names that no other file has.
_MANIFEST_START = b'{"format": 1, "entries": {'
_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.[0-9a-f]{8}")
_METRICS_LINE = re.compile(rb'\{"step": \d+, "loss": .*"gradient_norm": .*"batch": \d+')
_BINDING = re.compile(rb"(?:# For this slice: )?([A-Z][a-z]+)\.\w+ = .+")
_SECTIONS_OF_EVERY_RECORD = {b"Model", b"Data", b"Training", b"Step", b"Checkpoints"}


class RunFolder(OwnedFolder[Facts]):
    kind, record, indent = "manifest", "manifest.json", None
    what = "part of a run by pegasus-jax"

    def parse(self, facts: Facts) -> Facts | None:
        return facts if type(facts["entries"]) is dict else None

    def has_begun(self, record: Facts | None) -> bool:
        """A manifest is a run's first file, but it may be lost, and not every release wrote one."""
        return (
            record is not None
            or any(map(_is_described, _steps_in(self.path)))
            or any(map(_EVENTS.fullmatch, paths.names_in(self.path / "tensorboard")))
        )

    def files(self, record: Facts | None) -> dict[str, Recognizer]:
        return {
            self.record: lambda file: record or _begins_as(head(file), _MANIFEST_START),
            "config.gin": _are_settings,
            "metrics.jsonl": _are_metrics,
            "changes.log": lambda file: _begins_as(head(file), b"after step "),
            CHECKS: are_checks,
            UNSUPPORTED: lambda file: _begins_as(head(file), b'{"example": "'),
        }


def check_workdir(workdir: paths.Path) -> None:
    """Refuses a folder in which training would replace or remove what it did not write."""
    check_lease_file(workdir)
    require(
        not _holds_a_model(workdir),
        f"{workdir} holds a model, so it cannot be a work directory. To train that model, give it "
        "as --init-from, and choose a new --workdir. Nothing was changed.",
    )
    folder = RunFolder(workdir, "--workdir")
    has_run = folder.has_begun(folder.check_ours())
    TrackerId(workdir, folder.flag).check_ours()
    for name in (*STEP_FOLDERS, *_ADDED_TO):
        require_folder(workdir / name, folder.flag)
    for step in _steps_in(workdir):
        is_spelled_as_ours = not re.match(r"0\d", step.name) and step.name.isascii()
        # What a user has put inside our checkpoint is safe: the saver leaves that step alone.
        is_save = has_run and (_is_described(step) or not foreign_part(step))
        if not (is_spelled_as_ours and is_save):
            raise in_the_way(step, folder.what, folder.flag)


@contextlib.contextmanager
def leasing(workdir: paths.Path) -> Iterator[Lease]:
    """Holds the work directory, which must be ours to write and seen by every host."""
    hosts.from_first(lambda: check_workdir(workdir))
    lease = Lease(workdir)
    try:
        token = hosts.from_first(lease.acquire)
        hosts.together(
            lambda: require(
                (lease.read() or {}).get("token") == token,
                f"The hosts do not share the work directory {workdir}. Give them all one "
                "gs:// path, or one folder on a shared file system.",
            )
        )
        yield lease
    finally:
        lease.release()


def _holds_a_model(folder: paths.Path) -> bool:
    """A run's steps would hide it from --checkpoint."""
    names = paths.names_in(folder)
    of_trainer = (folder / name for name in names if re.fullmatch(r"checkpoint-\d+", name))
    ours = (folder, *(folder / name for name in names if name.isdecimal()))
    holds_one = any(map(foreign_model_in, (folder, *of_trainer))) or any(map(_is_described, ours))
    return holds_one and not any(map(_is_described, _steps_in(folder)))


def _steps_in(workdir: paths.Path) -> Iterator[paths.Path]:
    for folder in (workdir / name for name in STEP_FOLDERS):
        yield from (folder / name for name in step_names(folder))


def _is_described(step: paths.Path) -> bool:
    return DESCRIPTION_FILE in paths.names_in(step / ABOUT)


def _begins_as(content: bytes, start: bytes) -> bool:
    """Also if a kill cut it short, or a power cut left zeros."""
    return start.startswith(content.rstrip(b"\0")[: len(start)])


def _are_settings(file: paths.Path) -> bool:
    """Its values may have been edited. A user's comment or an include would be lost."""
    lines = filter(bytes.strip, paths.read_bytes(file).splitlines())
    bindings = list(map(_BINDING.fullmatch, lines))
    sections = {binding[1] for binding in bindings if binding}
    return not bindings or (all(bindings) and sections >= _SECTIONS_OF_EVERY_RECORD)


def _are_metrics(file: paths.Path) -> bool:
    *lines, last = paths.read_bytes(file).split(b"\n")
    return all(map(_METRICS_LINE.match, lines)) and _begins_as(last, b'{"step": ')
