"""What can be found wrong with a job before a slice is paid for."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence

import jax
import seqio

from pegasus_jax import config as configuration
from pegasus_jax import paths
from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint, whole_steps
from pegasus_jax.data import registry, settings
from pegasus_jax.data.files import Fields
from pegasus_jax.data.files.detection import detect
from pegasus_jax.data.files.source import open_source
from pegasus_jax.data.manifest import Manifest
from pegasus_jax.data.seqio_vocabulary import SeqioVocabulary
from pegasus_jax.data.split import Split
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.errors import UserError, require
from pegasus_jax.hardware import Slice
from pegasus_jax.sharding import mesh_shape
from pegasus_jax.tpu.pod.bundle import Cargo
from pegasus_jax.training.changes import allowed_changes, settings_of, settings_to_keep
from pegasus_jax.training.config import RunConfig, section_values
from pegasus_jax.training.vocabulary import given_vocabulary


@dataclasses.dataclass
class Checks:
    cargo: Cargo
    offline: bool  # Nothing on Cloud Storage is touched.
    unchecked: list[str] = dataclasses.field(default_factory=list)
    _is_partial: bool = False  # Whether the configuration or its tasks could not all be read.

    def load(self, files: Sequence[str], bindings: Sequence[str]) -> RunConfig:
        jax.config.update("jax_platforms", "cpu")  # This machine may be one of the workers.
        try:
            with configuration.skipping_files(self._skips):
                config = configuration.load(files, bindings)
        except UserError as error:
            if self._is_partial:
                raise UserError(f"{error} A dry run does not read gin files on gs://.") from error
            raise
        registry.import_tasks([name for name in config.data.modules if not self._skips(name)])
        return config

    def run(self, config: RunConfig) -> bool:
        """Returns whether anything is left to train."""
        workdir, init_from = paths.as_path(self.cargo.workdir), config.training.init_from
        self._check_visible("The work directory", self.cargo.workdir)
        _check_mesh(config)
        if self._is_partial:
            self.unchecked.append("the tasks, data and vocabulary, which depend on the above")
            return True
        resumed = source = None
        if self._can_read(self.cargo.workdir) and whole_steps(workdir / "checkpoints"):
            with contextlib.suppress(DamagedCheckpoint):  # Training falls back on an earlier one.
                resumed = Checkpoint.find(workdir)
        if init_from and not resumed:
            self._check_visible("--init-from", init_from)
            require(
                not paths.as_path(init_from).is_relative_to(workdir),
                f"--init-from {init_from} is inside --workdir. Choose a new --workdir.",
            )
            source = Checkpoint.find(init_from) if self._can_read(init_from) else None
        if parent := resumed or source:
            inherited = section_values("Model", parent.about.model)
            config = config.with_defaults(inherited | {"Data.language": parent.about.language})
        if resumed:
            config = config.with_defaults(settings_to_keep(settings_of(resumed)))
        with settings.use(settings.Settings(config.data, config.objective, None, _Sample(self))):
            tasks = registry.find_tasks(pairs=self.cargo.stage == "finetune")
            for task in tasks:
                self._check_task(task, config)
            self._check_vocabulary(tasks, config, parent)
            if source:
                trains_decoder = registry.batch_layout(tasks, 1).target_length > 0
                warm_start.check_source(source, config.model, trains_decoder=trains_decoder)
        return not resumed or self._check_resume(resumed, config, tasks)

    def check_files(self, patterns: Sequence[str], fields_for: Callable[[int], Fields]) -> None:
        """Lists all the files, and finds the format and the fields at the start of the first."""
        for pattern in patterns:
            self._check_visible("The data", pattern)
        if files := paths.expand(each for each in patterns if self._can_read(each)):
            with open_source(files[0], str(files[0])) as source:
                detect(source, fields_for(len(files)))

    def _check_task(self, task: seqio.Task, config: RunConfig) -> None:
        for feature in task.output_features.values():
            vocabulary = getattr(feature, "vocabulary", None)
            if isinstance(vocabulary, SeqioVocabulary) and vocabulary.path:
                self._check_visible(f"Task {task.name}'s vocabulary", vocabulary.path)
        if not isinstance(task, PegasusTask):
            self.unchecked.append(f"the data of {task.name}, a SeqIO task with its own source")
            return
        if name := task.source.origin().tfds_name:
            folder = config.data.tfds_dir or os.environ.get("TFDS_DATA_DIR")
            folder = folder or "~/tensorflow_datasets"
            flag = """--gin.Data.tfds_dir="'gs://BUCKET/FOLDER'\""""
            self._check_visible(f"The TFDS folder of {name},", folder, f", and pass {flag}")
            if not self._can_read(folder):
                return
        task.source.open(config.data.train_split)
        task.source.open("validation")

    def _check_vocabulary(
        self, tasks: list[seqio.Task], config: RunConfig, parent: Checkpoint | None
    ) -> None:
        path = settings.current().vocabulary_path
        own = [getattr(each.output_features.get("inputs"), "vocabulary", None) for each in tasks]
        named = [each for each in (path, *(getattr(each, "path", None) for each in own)) if each]
        if not all(map(self._can_read, named)):
            return
        if vocabulary := given_vocabulary(tasks, parent):
            with settings.use(dataclasses.replace(settings.current(), vocabulary=vocabulary)):
                registry.check_vocabularies(tasks, vocabulary)
        hosts = Slice.parse(str(config.hardware.tpu)).hosts * config.hardware.slices
        require(
            bool(vocabulary or config.training.init_from) or hosts == 1,
            "A job on several hosts needs a vocabulary. Make one with `pegasus-jax vocab`, and "
            "pass it as --vocab.",
        )

    def _check_resume(self, saved: Checkpoint, config: RunConfig, tasks: list[seqio.Task]) -> bool:
        old, then = settings_of(saved), saved.about.origin[-1]
        # Training fills in the settings that are not given, and checks those itself.
        given = {key: value for key, value in config.values().items() if key in config.bound}
        allowed_changes(
            old | {"Command": then["stage"], "Tasks": then["tasks"]},
            given | {"Command": self.cargo.stage, "Tasks": [task.name for task in tasks]},
            paths.as_path(self.cargo.workdir),
        )
        return saved.about.step < config.training.steps or bool(saved.about.run.get("unvalidated"))

    def _check_visible(self, what: str, path: str, then: str = "") -> None:
        require(
            paths.is_remote(path) or self.cargo.shared_filesystem,
            f"{what} {path} is on this machine, where the workers cannot see it. Put it on "
            f"gs://{then}. If every worker mounts it at that path, pass --shared-filesystem.",
        )

    def _can_read(self, path: str) -> bool:
        if not (self.offline and paths.is_remote(path)):
            return True
        if path not in self.unchecked:
            self.unchecked.append(path)
        return False

    def _skips(self, gin_file_or_module: str) -> bool:
        is_skipped = not self._can_read(gin_file_or_module)
        self._is_partial |= is_skipped
        return is_skipped


class _Sample(Manifest):
    """Has a task's files checked where a run would index them, which can take hours."""

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks

    def files(
        self, key: str, patterns: Sequence[str], fields_for: Callable[[int], Fields]
    ) -> Split:
        if key not in self.entries:
            self._checks.check_files(patterns, fields_for)
            self.entries[key] = None
        return Split.of_files([])


def _check_mesh(config: RunConfig) -> None:
    slices, batch = config.hardware.slices, config.training.batch_size
    chips = Slice.parse(str(config.hardware.tpu)).chips * slices
    data, fsdp, _ = mesh_shape(config.mesh, chips, slices)
    unit = data * fsdp * config.step.microbatches
    require(
        "Training.batch_size" not in config.bound or batch % unit == 0,
        f"--batch-size {batch} does not split into {config.step.microbatches} microbatch(es) on "
        f"{chips} chips. Use a multiple of {unit}.",
    )
