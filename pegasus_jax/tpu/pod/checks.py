"""What can be found wrong with a job before a slice is paid for."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import cast

import jax

from pegasus_jax.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from pegasus_jax.config import parsing as configuration
from pegasus_jax.config.arranging import arrange
from pegasus_jax.config.defaults import to_use
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.config.sections import RunConfig, TrainingStage
from pegasus_jax.data.readers import Fields
from pegasus_jax.data.readers.detection import detect
from pegasus_jax.data.readers.folders import Listing
from pegasus_jax.data.readers.hub import is_on_hub
from pegasus_jax.data.readers.manifest import Files, Manifest
from pegasus_jax.data.readers.open_file import open_source
from pegasus_jax.data.readers.reading import read_kept
from pegasus_jax.data.readers.split import Split
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask
from pegasus_jax.decoding.settings import check_decoding
from pegasus_jax.errors import UserError, require
from pegasus_jax.inference.archive import find_files
from pegasus_jax.inference.batch_job import BatchJob
from pegasus_jax.inference.checker import checker_source
from pegasus_jax.inference.job_folder import JobFolder
from pegasus_jax.interop.folders import is_hub_name
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.metrics.support import DEFAULT_CHECKER
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.devices import slice_shape
from pegasus_jax.tpu.pod.bundle import Cargo
from pegasus_jax.tpu.pod.records import JobRecords
from pegasus_jax.training.ownership import check_workdir
from pegasus_jax.training.step import check_batch_size

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Checks:
    cargo: Cargo
    gin_inputs: tuple[Sequence[str], Sequence[str]]  # Files and bindings.
    offline: bool  # Nothing on Cloud Storage or the hub is touched.
    unchecked: list[str] = dataclasses.field(default_factory=list)
    _is_partial: bool = False  # Whether the configuration or its tasks could not all be read.
    _hub_model: str | None = None  # Which each worker downloads for itself.

    def __post_init__(self) -> None:
        jax.config.update("jax_platforms", "cpu")  # This machine may be one of the workers.
        try:
            with configuration.skipping_files(self._skips):
                self.config = configuration.load(*self.gin_inputs)
        except UserError as error:
            if self._is_partial:
                raise UserError(f"{error} A dry run does not read gin files on gs://.") from error
            raise
        self.skips_gin_files = self._is_partial  # If so, the configuration is not the job's.
        registry.import_tasks([name for name in self.config.data.modules if not self._skips(name)])

    def run(self) -> bool:
        """Returns whether anything is left to train."""
        stage, config = cast(TrainingStage, self.cargo.stage), self.config
        workdir, init_from = paths.as_path(self.cargo.workdir), config.training.init_from
        self._check_visible("The work directory", self.cargo.workdir)
        if self.can_read(self.cargo.workdir):
            check_workdir(workdir)
            JobRecords(workdir).check_ours()
        shards, hosts = slice_shape(config.hardware, config.mesh)
        if self._is_partial:
            if "Training.batch_size" in config.bound:
                check_batch_size(config.training.batch_size, config.step.microbatches, shards)
            self.unchecked.append("the tasks, data and vocabulary, which depend on the above")
            return True
        resumed = None
        if self.can_read(self.cargo.workdir):
            with contextlib.suppress(DamagedCheckpoint):  # Training falls back on an earlier one.
                resumed = Checkpoint.latest_in(workdir / "checkpoints")
        if init_from and is_hub_name(init_from):
            self._hub_model = init_from
        elif init_from and not resumed:
            self._check_visible("--init-from", init_from)
        if config.checks and not resumed:
            self._check_checker(
                DEFAULT_CHECKER if (own := config.training.checker) is None else own
            )
        site = Site(shards, hosts, workdir, resumed, _Sample(self), self.can_read)
        run = resolve_run(stage, config, site)
        for task in run.tasks:
            self._check_task(task)
        if not (arrangement := arrange(run.config, run.layout)).fits:
            log.warning(
                "A step may need %.0f GiB of each chip's memory. Run `pegasus-jax plan` with the "
                "same flags, to see whether it fits.",
                arrangement.memory / 2**30,
            )
        return not (
            resumed and run.config.training.is_finished(resumed.about.step, resumed.about.run)
        )

    def readable_data(self, patterns: Sequence[str]) -> tuple[str, ...]:
        for pattern in patterns:
            require(
                not is_on_hub(pattern),
                f"A pod's workers do not read {pattern} from the hub. Save it once, as with "
                "datasets.load_dataset(NAME).save_to_disk('gs://BUCKET/NAME'), and give that.",
            )
            self._check_visible("The data", pattern)
        return tuple(filter(self.can_read, patterns))

    def _check_task(self, task: BoundTask) -> None:
        for vocabulary in task.named_vocabularies():
            self._check_visible(f"Task {task.name}'s vocabulary", str(vocabulary.path))
        if not task.seeks:
            self.unchecked.append(f"the data of {task.name}, a SeqIO task with its own source")
            return
        source = task.task.source
        if name := source.supply().tfds_name:
            folder = task.data.tfds_dir or os.environ.get("TFDS_DATA_DIR")
            folder = folder or "~/tensorflow_datasets"
            flag = """--gin.Data.tfds_dir="'gs://BUCKET/FOLDER'\""""
            self._check_visible(f"The TFDS folder of {name},", folder, f", and pass {flag}")
            if not self.can_read(folder):
                return
        source.open(task.data.train_split)
        source.open("validation")

    def _check_checker(self, name: str) -> None:
        if name and not is_hub_name(name):
            self._check_visible("--checker", name)
        if self.offline and is_hub_name(name):
            self.unchecked.append(f"the checker {name}")
        elif self.can_read(name):
            checker_source(name, open_checkpoint)

    def _check_visible(self, what: str, path: str, then: str = "") -> None:
        require(
            paths.is_remote(path) or self.cargo.shared_filesystem,
            f"{what} {path} is on this machine, where the workers cannot see it. Put it on "
            f"gs://{then}. If every worker mounts it at that path, pass --shared-filesystem.",
        )

    def can_read(self, path: str) -> bool:
        is_on_hub = path == self._hub_model
        if not (self.offline and (is_on_hub or paths.is_remote(path))):
            return True
        name = f"{path}, which is taken for a model on the hub" if is_on_hub else path
        if name not in self.unchecked:
            self.unchecked.append(name)
        return False

    def _skips(self, gin_file_or_module: str) -> bool:
        is_skipped = not self.can_read(gin_file_or_module)
        self._is_partial |= is_skipped
        return is_skipped


class _Sample(Manifest):
    """Has a task's files checked where a run would index them, which can take hours."""

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks

    def listing(self, patterns: tuple[str, ...], *, by_name: bool) -> Listing:
        return super().listing(self._checks.readable_data(patterns), by_name=by_name)

    def files(self, key: str, found: Files, fields: Fields) -> Split:
        """Finds the format and the fields at the start of the first."""
        if found.names and key not in self.entries:
            with open_source(paths.Path(found.names[0]), found.names[0]) as source:
                detect(source, fields)
            self.entries[key] = None
        return Split.of_files([])


@dataclasses.dataclass(kw_only=True)
class BatchChecks(Checks):
    checkpoint: str
    checker: str | None
    describe: Callable[[RunConfig], BatchJob]

    def run(self) -> bool:
        """Returns whether the output is still to be written."""
        config, job = self.config, self.describe(self.config)
        self._check_visible("The work directory", self.cargo.workdir)
        self._check_visible("--out", str(job.out))
        if self.can_read(self.cargo.workdir):
            JobRecords(self.cargo.workdir).check_ours()
        slice_shape(config.hardware, config.mesh)
        if is_hub_name(self.checkpoint):
            self._hub_model = self.checkpoint
        else:
            self._check_visible("--checkpoint", self.checkpoint)
        if self.checker is not None:
            self._check_checker(self.checker)
        is_known = self.can_read(self.checkpoint)
        if is_known:
            name = self.checkpoint
            if self.can_read(str(job.out)):
                name = JobFolder(job.out).weights.standing_for(name)
            vocab = config.data.vocab
            about = open_checkpoint(
                name, vocab=vocab if vocab and self.can_read(vocab) else None
            ).about
            decoding = about.decoding_with(config.given_decoding())
            decoding.check_n_best(job.n_best or 1)
            check_decoding(decoding, about.model, about.vocabulary.ids)
            if "Data.input_length" in config.bound:
                about.model.check_length("--input-length", config.data.input_length)
            config = config.with_defaults(to_use(about, config))
            config.data.window(about.vocabulary)  # Refuses a prefix that leaves no room.
        # Without the checkpoint, which fields it prefers is not known.
        if (inputs := self.readable_data(job.inputs)) and (is_known or config.data.input_field):
            job = self.describe(config)
            next(read_kept(find_files(inputs)[0], job.kept_fields), None)
        if not self.can_read(str(job.out)):
            return True
        job.check_out()
        return not paths.exists(job.out)
