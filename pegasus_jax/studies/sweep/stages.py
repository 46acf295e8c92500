"""A stage: one command, with a folder that is named after all that decides its result."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import shlex
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pegasus_jax.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint, whole_steps
from pegasus_jax.checkpoints.holding import files_in
from pegasus_jax.config import parsing
from pegasus_jax.config.defaults import STAGE_DEFAULTS
from pegasus_jax.config.sections import RunConfig, default_values
from pegasus_jax.config.table import rule
from pegasus_jax.errors import RunError, UserError
from pegasus_jax.evaluation import results
from pegasus_jax.inference.saved_checks import CHECKS
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.store import migrate
from pegasus_jax.store.guard import any_file, head, require_ours
from pegasus_jax.store.lease import Lease
from pegasus_jax.store.origin import Origin
from pegasus_jax.text.window import unusual
from pegasus_jax.training import candidates
from pegasus_jax.training.config import TrainingConfig
from pegasus_jax.training.ownership import UNSUPPORTED, check_workdir

log = logging.getLogger(__name__)

# So that one fine-tuned model serves every way of decoding that a study compares.
SHARED_BY_DECODINGS = {"Training.greedy_validation": True}
_DEFAULTS = default_values()
_STEPS = "Training.steps"
_DECISIVE_FLAGS = "--split", "--limit", "--references"
# From a shorter run. The manifest is first, since it marks the folder as a run's.
_CARRIED = (
    *("manifest.json", "config.gin", "metrics.jsonl", "tensorboard", "best"),
    *(candidates.FILE, UNSUPPORTED, CHECKS),
)
_PLACES = "Training.init_from", "Data.sources", "Data.files", "Data.validation_files"


class Start(NamedTuple):
    """Where a stage's weights or vocabulary come from: a stage, or something outside the study."""

    settings: dict[str, Any]
    stage: "Stage | None" = None
    vocabulary: str | None = None  # The digest of a given file.
    source: Checkpoint | None = None  # A given checkpoint.
    model: ModelConfig | None = None  # The stage's, or the part of the checkpoint's that is kept.
    can_write: bool = False

    @property
    def digest(self) -> str | None:
        if self.source:
            about = self.source.about
            reading = unusual(about.prefix, about.truncation_side)
            reading |= {"long_documents": "cut"} if about.long_documents == "cut" else {}
            return digest([self.source.digest, about.language, *reading.items()])
        return self.stage.names[0] if self.stage else self.vocabulary


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A plan has one for each distinct result, so stages are compared by identity."""

    kind: str  # The command's name.
    title: str  # By the first arm that needs it.
    run: RunConfig
    start: Start
    read: Sequence[str]  # The digest of each split that it reads.
    flags: Mapping[str, Any]
    home: paths.Path  # The folder of all stages,
    begun: Collection[str]  # and the names that were in it.

    @property
    def parent(self) -> "Stage | None":
        return self.start.stage

    @property
    def tpu(self) -> str | None:
        return None if self.kind == "vocab" else self.run.hardware.tpu

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """For its gin file, as JSON would give them back. Its command fills in the rest."""
        keys = [k for k in _DEFAULTS if k in self.run.given and self.kind[0] in rule(k).used_by]
        if self.kind == "evaluate" and self.tpu:  # That mesh is the training slice's.
            keys = [key for key in keys if not key.startswith("Mesh.")]
        return json.loads(json.dumps({key: self.run.given[key] for key in keys}))

    @functools.cached_property
    def decisive(self) -> dict[str, Any]:
        """The settings that affect its result."""
        searches = self.kind == "finetune" and not self.run.training.greedy_validation
        return {
            key: value
            for key, value in self.settings.items()
            if self.kind[0] in rule(key).digest or (searches and key.startswith("Decoding."))
        }

    @functools.cached_property
    def names(self) -> list[str]:
        """That of its origin, and then those that earlier releases gave it."""
        return self._names_with_steps(self.decisive.get(_STEPS))

    def _names_with_steps(self, steps: int | None) -> list[str]:
        """If it had so many, or left them to its data."""
        defaults = _DEFAULTS | STAGE_DEFAULTS.get(self.kind, {})
        defaults |= SHARED_BY_DECODINGS if self.kind == "finetune" else {}
        # Without defaults, so that a setting from a later release renames no stage.
        named = {
            key: value
            for key, value in self.decisive.items()
            if key != _STEPS and (rule(key).is_derived or value != defaults[key])
        }
        named |= {} if steps is None else {_STEPS: steps}
        flags = {flag: value for flag, value in self.flags.items() if flag in _DECISIVE_FLAGS}
        origin = Origin(self.start.digest, digest(self.read), named | flags)
        earlier = migrate.stage_names(self.kind, named, self.read, flags, self.start)
        return [f"{self.kind}-{origin.digest[:12]}", *earlier]

    @functools.cached_property
    def folder(self) -> paths.Path:
        return self.home / next((name for name in self.names if name in self.begun), self.names[0])

    @property
    def earlier_names(self) -> list[str]:
        """Those by which an earlier release may have known it as a parent."""
        earlier = self.names[1:]
        return [self.folder.name] if self.folder.name in earlier else earlier

    @property
    def log(self) -> paths.Path:
        return self.folder / "log.txt"

    @property
    def gin_file(self) -> paths.Path:
        return self.folder / "stage.gin"

    @property
    def product(self) -> paths.Path:
        """What the next stage reads. Fine-tuning has a best step unless it never validated."""
        if self.kind == "vocab":
            return self.folder / "spiece.model"
        has_best = self.kind == "finetune" and whole_steps(self.folder / "best")
        return self.folder / "best" if has_best else self.folder

    @property
    def checkpoint(self) -> str | None:
        """That it starts from or scores. Its settings cannot know if that has a best step."""
        if self.parent and self.parent.kind != "vocab":
            return str(self.parent.product)
        return self.start.settings.get("Training.init_from")

    def steps(self) -> int | None:
        """Of a training stage. None if it chose them from its data, and was since deleted."""
        return self.settings.get(_STEPS, _steps_in(self.folder / "config.gin"))

    def check_folder(self) -> None:
        """For the sweep's own two files. The stage's command looks after the rest."""
        require_ours(self.gin_file, lambda file: head(file)[:2] == b"# ", "a sweep's", "--workdir")
        require_ours(self.log, any_file, "a log", "--workdir")  # It only grows.

    def prepare(self) -> None:
        """The gin file comes last, so a copy that a kill cut short is made again."""
        if _STEPS in self.settings and not paths.exists(self.gin_file):
            self._copy_shorter_run()
        paths.make_folder(self.folder)
        lines = [f"# {self.title}", *parsing.as_bindings(self.settings), ""]
        paths.write_bytes(self.gin_file, "\n".join(lines).encode())

    def arguments(self) -> list[str]:
        if self.kind == "vocab":
            places: dict[str, Any] = {"--out": self.product}
        elif self.kind == "evaluate":
            places = {"--checkpoint": self.checkpoint, "--out": self.folder}
        else:
            places = {"--init-from": self.checkpoint, "--workdir": self.folder}
        flags = {"--gin_file": self.gin_file, **self.flags, **places}
        given = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
        # Predictions that are half done may be those of a parent that was since made again.
        return [self.kind, *given, *["--overwrite"] * (self.kind == "evaluate")]

    def shell_command(self, launch_flags: Sequence[str]) -> str:
        """What the user runs for a stage that is too large for this machine."""
        if self.kind == "evaluate" or not self.tpu:
            return shlex.join(["pegasus-jax", *self.arguments()])
        hardware = ["--tpu", self.tpu, "--slices", str(self.run.hardware.slices), *launch_flags]
        command = shlex.join(["pegasus-jax", "pod", *self.arguments(), *hardware])
        has_place = any(flag.partition("=")[0] in ("--zone", "--gke") for flag in launch_flags)
        return command if has_place else f'{command} --zone "$ZONE"'

    def is_finished(self) -> bool:
        """By what the command left, wherever it ran. RunError if that is not this stage's work."""
        if self.kind == "vocab":
            return paths.exists(self.product)
        return self._is_evaluated() if self.kind == "evaluate" else self._is_trained()

    def _is_trained(self) -> bool:
        if not whole_steps(self.folder / "checkpoints"):
            return False
        try:
            about = open_checkpoint(self.folder).about
        except DamagedCheckpoint:  # Training goes back to the one before.
            return False
        found = about.run["config"]
        # One that goes on from a shorter run has that run's steps until it saves.
        steps = max(found[_STEPS], self.settings.get(_STEPS, 0))
        self._require_same(self.decisive, found | {_STEPS: steps}, about.origin[-1].get("weights"))
        patience = found.get("Training.patience")
        return TrainingConfig(steps=steps, patience=patience).is_finished(about.step, about.run)

    def _is_evaluated(self) -> bool:
        if not paths.exists(self.folder / results.SCORES):
            return False
        setup, rows = results.read_setup(self.folder), results.read_predictions(self.folder)
        if not setup or not rows or results.digest_rows(rows) != setup.rows:
            return False
        limit = self.flags["--limit"]
        found = {
            "--split": setup.split,
            "--references": setup.references,
            "--limit": setup.limit or (limit if limit and setup.examples < limit else None),
            "Data.input_length": setup.input_length,
            "Data.prefix": setup.rules.get("prefix", ""),
            "Data.truncation_side": setup.rules.get("truncation_side", "right"),
            "Data.long_documents": setup.rules.get("long_documents", "cut"),
            **{f"Decoding.{name}": value for name, value in setup.decoding.items()},
        }
        self._require_same({**self.settings, **self.flags}, found, setup.model)
        return True

    def _require_same(
        self, wanted: Mapping[str, Any], found: Mapping[str, Any], weights: str | None
    ) -> None:
        """`weights` is the digest that it recorded of its checkpoint, which may be gone since."""
        now = None
        with contextlib.suppress(UserError):
            if weights and self.checkpoint:
                source = open_checkpoint(self.checkpoint)
                weights, now = migrate.weights(weights, source), source.digest
        shared = wanted.keys() & found.keys()
        origin = Origin(now, settings={key: wanted[key] for key in sorted(shared)})
        if causes := origin.differences(Origin(weights, settings={k: found[k] for k in shared})):
            raise RunError(
                f"{self.folder} was made with {'; '.join(causes)}. Delete that folder, and change "
                "settings in the study only."
            )

    def _copy_shorter_run(self) -> None:
        """A stage whose steps have grown goes on from the longest, which stays as it is."""
        if not (last := max(self._shorter_runs(), key=lambda each: each.about.step, default=None)):
            return
        check_workdir(self.folder)
        shorter = last.path.parent.parent
        log.info("%s goes on from step %d of %s.", self.folder.name, last.about.step, shorter.name)
        base = [last.about.adaptation.copy_name] if last.about.adaptation else []
        for source in (*(shorter / name for name in (*_CARRIED, *base)), last.path):
            for file in files_in(source):
                copy = self.folder / file.relative_to(shorter)
                paths.make_folder(copy.parent)
                partial, mode = self.folder / ".copying", paths.narrowest_mode([file], copy.parent)
                with file.open("rb") as old, paths.replacing(copy, partial, mode=mode) as new:
                    shutil.copyfileobj(old, new)

    def _shorter_runs(self) -> Iterator[Checkpoint]:
        """The last steps of the runs that this one begins with, and that no job is writing."""
        for name in paths.names_in(self.home):
            folder = self.home / name
            steps = _steps_in(folder / "stage.gin") if name.startswith(f"{self.kind}-") else None
            if name in self._names_with_steps(steps) and not Lease(folder).running_job():
                with contextlib.suppress(DamagedCheckpoint):
                    if (last := Checkpoint.latest_in(folder)) and self._goes_on_from(last):
                        yield last

    def _goes_on_from(self, last: Checkpoint) -> bool:
        then = last.about.run["config"]
        now = self.settings | {"Training.init_from": self.checkpoint}
        return (
            then[_STEPS] < now[_STEPS]
            # A rate that falls to the run's end differs all along.
            and then.get("Optimizer.decay_steps") == now.get("Optimizer.decay_steps")
            # A stage's name leaves out where files are, but a run is resumed only where it was.
            and all(then[key] == now[key] for key in _PLACES if key in now)
        )


def _steps_in(gin_file: paths.Path) -> int | None:
    text = paths.read_bytes(gin_file) if paths.exists(gin_file) else b""
    found = re.search(rb"(?m)^Training\.steps = (\d+)", text)
    return int(found[1]) if found else None
