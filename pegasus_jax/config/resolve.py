"""The one way from what the user gave to a run. It reads no data and writes nothing."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import seqio

from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.config.defaults import complete, settings_of
from pegasus_jax.config.sections import RunConfig, TrainingStage
from pegasus_jax.config.table import rule
from pegasus_jax.data.config import HUB_PREFIX, TFDS_PREFIX, is_saved
from pegasus_jax.data.objectives.examples import check_masks
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.readers.manifest import Manifest
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask, TaskSettings
from pegasus_jax.data.seqio.vocabulary import load_vocabulary, vocabulary_path
from pegasus_jax.decoding.settings import check_decoding
from pegasus_jax.errors import require
from pegasus_jax.loading.opening import check_vocab, open_checkpoint
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.weights import count_parameters
from pegasus_jax.runtime import paths
from pegasus_jax.store import migrate
from pegasus_jax.store.origin import Origin
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.training.candidates import candidates_folder, check_calibration, check_directions
from pegasus_jax.training.step import check_batch_size, check_trainable
from pegasus_jax.training.trackers import check_trackers


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a run is to train, and how much of that can be seen from this process."""

    row_shards: int = 1  # The groups of devices that share a batch's rows.
    hosts: int = 1
    workdir: paths.Path | None = None
    resumed: Checkpoint | None = None  # The latest in the work directory.
    manifest: Manifest = dataclasses.field(default_factory=Manifest)
    can_read: Callable[[str], bool] = lambda path: True  # What cannot be read goes unchecked.
    open_checkpoint: Callable[..., Checkpoint] = open_checkpoint


@dataclasses.dataclass(frozen=True)
class Run:
    stage: TrainingStage
    config: RunConfig
    tasks: tuple[BoundTask, ...]
    vocabulary: Vocabulary | None  # None if it is yet to be trained, or cannot be read from here.
    source: Checkpoint | None  # To take weights from, in a new run.

    @property
    def layout(self) -> Layout:
        """Of the global batch."""
        layout = registry.batch_layout(self.tasks, self.config.training.batch_size)
        return layout._replace(candidates=self.config.calibration.candidates)

    @property
    def given_language(self) -> str | None:
        """Of a new run. None if it is left to the data."""
        if "Data.language" in self.config.bound:
            return self.config.data.language
        return self.source.about.given_language if self.source else None

    def with_vocabulary(self, vocabulary: Vocabulary, rows: int = 0) -> "Run":
        """`rows` are those of a checkpoint's embedding, which may have some to spare."""
        registry.check_vocabularies(self.tasks, vocabulary)
        config = self.config.with_defaults({"Model.vocab_size": rows or vocabulary.size})
        require(
            config.model.vocab_size == (rows or vocabulary.size),
            f"Model.vocab_size is {config.model.vocab_size}, but the vocabulary has "
            f"{vocabulary.size} ids. Remove that binding: the size is taken from the vocabulary.",
        )
        check_decoding(config.decoding, config.model, vocabulary.ids)
        config.data.window(vocabulary)  # Refuses a prefix that leaves no room.
        for objective in (each for task in self.tasks for each in task.objectives):
            check_masks(objective, vocabulary)
        tasks = tuple(registry.rebind(task, vocabulary=vocabulary) for task in self.tasks)
        return dataclasses.replace(self, config=config, tasks=tasks, vocabulary=vocabulary)


def resolve_run(stage: TrainingStage, config: RunConfig, site: Site) -> Run:
    """Fills in what `config` leaves out, and refuses what training could not do.

    Only what follows from the data's text or size is left, for `fitting.fit_to_data`.
    """
    resumed, init_from = site.resumed, config.training.init_from
    if site.workdir:
        check_apart(site.workdir, init_from)
    tasks = registry.find_tasks(TaskSettings(config.data), pairs=stage == "finetune")
    is_warm = init_from and not resumed and site.can_read(init_from)
    if is_warm and site.workdir and site.can_read(str(site.workdir)):
        init_from = candidates_folder(site.workdir).weights.standing_for(str(init_from))
        if candidates_folder(site.workdir).began_by_cutting():
            config = migrate.go_on_cutting(config, site.workdir)
    vocab = config.data.vocab if config.data.vocab and site.can_read(config.data.vocab) else None
    source = site.open_checkpoint(str(init_from), vocab=vocab) if is_warm else None
    makes_gaps = all(task.makes_gaps for task in tasks)
    config = complete(
        config, stage, source, resumed, row_shards=site.row_shards, makes_gaps=makes_gaps
    )

    _check_stage(stage, config, tasks)
    _check_rows(config)
    check_batch_size(config.training.batch_size, config.step.microbatches, site.row_shards)

    settings = TaskSettings(config.data, config.objective, None, site.manifest)
    # A task's own objective, such as T5X's span corruption, asks for no summary.
    as_made = dataclasses.replace(
        config.data, prefix="", truncation_side="right", long_documents="cut"
    )
    unprefixed = dataclasses.replace(settings, data=as_made)
    bound = tuple(
        registry.bind(
            task.registered,
            settings if stage == "finetune" or task.seeks or task.objectives else unprefixed,
        )
        for task in tasks
    )
    _check_splits(bound, config, bool(resumed))
    run = Run(stage, config, bound, None, source)
    if resumed:
        changes_since(resumed, run)
    parent = resumed or source
    vocabulary = _given_vocabulary(run, parent, site)
    if source:
        kept, trains_decoder = config.training.kept_layers, run.layout.target_length > 0
        warm_start.check_source(source, config.model, kept, trains_decoder=trains_decoder)
    _check_method(config, source)
    if config.calibration.candidates and not resumed:
        least = config.given.get("Decoding.min_length", 0)
        check_calibration(bound, source, least, config.data.target_length)
        check_directions(config.calibration, config.training)
    require(
        bool(resumed or config.decoding.max_length)
        or config.given.get("Decoding.min_length", 0) <= config.data.target_length,
        f"Decoding.min_length is above the target length, {config.data.target_length}, at which "
        "summaries end. Lower it, or raise --target-length or Decoding.max_length.",
    )
    rows = parent.about.model.vocab_size if parent else 0
    return run.with_vocabulary(vocabulary, rows) if vocabulary else run


def changes_since(earlier: Checkpoint, run: Run) -> list[str]:
    """Describes how a run differs from its checkpoint, and refuses what would corrupt it."""
    old, then = settings_of(earlier), earlier.about.origin[-1]
    changes: list[str] = []
    fixed: dict[str, tuple[Any, Any]] = {
        "Command": (then["stage"], run.stage),
        "Tasks": (then["tasks"], [task.name for task in run.tasks]),
    }
    for key, value in run.config.values().items():
        on_resume = rule(key).on_resume
        if old[key] != value and on_resume != "hashed":
            has_moved = on_resume == "moves" and _last_names(old[key]) == _last_names(value)
            # An adapter's base may move, since its weights are checked.
            has_moved |= key == "Training.init_from" and run.config.lora.rank > 0
            if on_resume == "free" or has_moved:
                is_news = not (is_saved(old[key]) and is_saved(value))
                changes += [f"{key}: {old[key]!r} -> {value!r}"] * is_news
            else:
                fixed[key] = old[key], value
    workdir = earlier.path.parent.parent
    before, now = (Origin(settings={key: fixed[key][side] for key in fixed}) for side in (0, 1))
    now.require_same(
        before,
        f"{workdir} holds a run",
        f"These cannot change. Resume with --gin_file {workdir / 'config.gin'}, or choose a new "
        f"--workdir (--init-from {earlier.path} starts it from these weights).",
    )
    return changes


def _check_stage(stage: TrainingStage, config: RunConfig, tasks: Sequence[BoundTask]) -> None:
    require(
        stage == "pretrain" or not all(task.makes_gaps for task in tasks),
        f"{', '.join(task.name for task in tasks)} is registered for pre-training, so no "
        "summaries would be read. Give your pairs another name in Data.sources, or go on "
        "pre-training with `pegasus-jax pretrain --init-from`.",
    )
    require(
        not config.calibration.candidates
        or (stage == "finetune" and bool(config.training.init_from)),
        "Calibration ranks the summaries of a fine-tuned model. Give --candidates to `finetune`, "
        "with that model as --init-from.",
    )
    require(
        stage == "finetune" or not config.checks,
        "Support is checked only in `finetune`. Leave out --checker, --drop-unsupported and "
        "--best-metric support.",
    )


def _check_rows(config: RunConfig) -> None:
    for name, length in config.data.sequence_length.items():
        config.model.check_length(f"--{name.removesuffix('s')}-length", length)
    require(
        not (config.data.pack and config.calibration.candidates),
        "In calibration a row holds one document, with its candidates. Leave out Data.pack.",
    )
    require(
        not (config.data.pack and pattern_of(config.model).is_local),
        "Data.pack cannot be exact with Model.block_size or Model.chunk_size: the documents of a "
        "row would shift each other's blocks or chunks. Leave out Data.pack.",
    )
    require(
        not config.data.pack or config.data.length_groups == 1,
        "Data.length_groups applies only to rows that are not packed. Set Data.pack to False, or "
        "leave it out.",
    )


def _check_method(config: RunConfig, source: Checkpoint | None) -> None:
    """What is trained and how. The user's modules, which may register some, are imported by now."""
    require(
        not config.training.kept_layers
        or (bool(config.training.init_from) and not config.lora.rank),
        "--keep-encoder-layers and --keep-decoder-layers make a smaller model from --init-from, "
        "and an adapter needs its base whole. Give --init-from, and no --lora-rank.",
    )
    config.decoding.check_n_best(1)
    if config.lora.rank:
        require(
            config.training.init_from is not None,
            "--lora-rank trains an adapter over weights that stay as they are. Name those with "
            "--init-from.",
        )
        if source:
            warm_start.check_base(source, config.model, config.lora)
    count_parameters(config.model)  # Its parts refuse the settings that they cannot follow.
    check_trainable(config.model, config.optimizer, config.lora)
    check_trackers(config.training.trackers, installed=False)


def _check_splits(tasks: Sequence[BoundTask], config: RunConfig, resumed: bool) -> None:
    """Those that a task declares. Our own tasks, and TFDS's, find theirs in the data."""
    for task in tasks:
        if not (task.seeks or isinstance(task.task.source, seqio.TfdsDataSource)):
            task.open()
    is_chosen = resumed or "Training.eval_every" in config.bound
    validates = config.training.eval_every or not is_chosen
    require(
        not (config.data.validation_files and validates) or any(task.seeks for task in tasks),
        "--validation-data cannot be read by a SeqIO task that our helpers did not make. "
        "Give that task a validation split.",
    )


def _given_vocabulary(run: Run, parent: Checkpoint | None, site: Site) -> Vocabulary | None:
    """The checkpoint's, else --vocab's, else PEGASUS_VOCAB's, else a task's own."""
    flag = run.config.data.vocab
    own = [each.path for task in run.tasks for each in task.named_vocabularies()]
    is_inherited = bool(parent or run.config.training.init_from)
    files = [file for file in (flag if is_inherited else vocabulary_path(flag), *own) if file]
    if not all(map(site.can_read, files)):
        return None
    if parent:
        if flag:
            check_vocab(parent, flag)
        return parent.about.vocabulary
    require(
        bool(files) or is_inherited or site.hosts == 1,
        "A job on several hosts needs a vocabulary. Make one with `pegasus-jax vocab`, and pass "
        "it as --vocab.",
    )
    return load_vocabulary(files[0]) if files else None


def check_apart(workdir: paths.Path, init_from: str | None) -> None:
    if not init_from:
        return
    ours, theirs = paths.real(workdir), paths.real(paths.as_path(init_from))
    written = (ours / "checkpoints", ours / "best")
    require(
        theirs != ours
        and not any(theirs.is_relative_to(folder) for folder in written)
        and not any(ours.is_relative_to(theirs / name) for name in ("checkpoints", "best")),
        f"--init-from {init_from} and --workdir {workdir} are the same run, and a source is "
        "never written to. Choose a new --workdir, or leave out --init-from to resume.",
    )


def _last_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _last_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_last_names, value))
    is_a_path = value and not re.match(f"{TFDS_PREFIX}|{HUB_PREFIX}(?!/)", value)
    return value.rpartition("/")[2] if is_a_path else value
