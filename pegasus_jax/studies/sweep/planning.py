"""From a study to its cells. Everything is checked here, and nothing is run or written."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import seqio

from pegasus_jax.checkpoints import warm_start
from pegasus_jax.config import parsing
from pegasus_jax.config.defaults import ROWS_PER_DEVICE, STAGE_DEFAULTS
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.config.sections import RunConfig, TrainingStage, in_section, section_values
from pegasus_jax.config.table import rule
from pegasus_jax.data.config import Location
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.vocabulary import load_vocabulary
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import UserError, require, suggest
from pegasus_jax.evaluation import paper
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.devices import slice_shape
from pegasus_jax.store import migrate
from pegasus_jax.studies.sweep.cells import Cell, Trial
from pegasus_jax.studies.sweep.inputs import Inputs
from pegasus_jax.studies.sweep.stages import SHARED_BY_DECODINGS, Stage, Start
from pegasus_jax.studies.sweep.study import Choice, Size, Study, describe, size_scope
from pegasus_jax.training.step import check_batch_size

log = logging.getLogger(__name__)

_FAMILY = "Model.family"


def plan(study: Study, workdir: paths.Path) -> list[Cell]:
    planner, wanted = _Planner(study, workdir), study.config
    keys = list(itertools.product(wanted.arms, wanted.tasks, wanted.sizes))
    cells = list(itertools.starmap(planner.cell, keys))
    if planner.began_by_cutting():
        log.info("An earlier release began this sweep by cutting long documents, as it still does.")
        planner = _Planner(study, workdir, migrate.CUT)
        cells = list(itertools.starmap(planner.cell, keys))
    planner.inputs.check_test_is_apart()
    planner.check_sources_are_read()
    planner.report_reuse()
    _check_arms_differ(cells)
    return cells


def _check_arms_differ(cells: list[Cell]) -> None:
    tests: dict[str, set[tuple[str, Size, Stage]]] = {}
    for cell in cells:
        for trial in (trial for row in cell.trials for trial in row):
            tests.setdefault(cell.arm, set()).update((cell.task, cell.size, t) for t in trial.tests)
    for first, second in itertools.combinations(tests, 2):
        require(
            tests[first] != tests[second],
            f"The arms {first} and {second} would be one and the same run. Leave one out, or look "
            "for what overrides their difference: a binding on the command line, or Data.vocab or "
            "Training.init_from, with which no vocabulary is trained.",
        )


class _Planner:
    def __init__(self, study: Study, workdir: paths.Path, usual: Choice | None = None) -> None:
        """`usual` holds for each task, unless the study says otherwise."""
        self._usual = usual or {}
        self._study, self._home, self.inputs = study, workdir / "stages", Inputs(workdir)
        self._begun = set(paths.names_in(self._home))
        self._stages: dict[str, Stage] = {}  # By name.
        self._runs: dict[Stage, RunConfig] = {}  # Of those that train.
        self._given_sources: set[str] = set()
        self._read_sources = set(study.config.tasks)
        self._checkpoint = functools.cache(open_checkpoint)
        self._corpus = functools.cache(self._for_corpus)
        registry.import_tasks(study.every("Data.modules"))
        study.check_scopes([*registry.registered_names(), *study.every("Data.sources")])

    def cell(self, arm: str, task: str, size: Size) -> Cell:
        scopes = ["finetune", arm, task, size_scope(size)]
        with _naming(f"arm {arm}, task {task}, size {size}"):
            paper.check_system(self._study.arm(arm).paper)
            if self._study.arm(arm).start_from and not size:
                return Cell(arm, task, size, [], "no fine-tuned model to start from")
            trainings, decodings = self._study.choices([*scopes, "evaluate"])
            trials = []
            for training in trainings if size else [{}]:
                run = self._for_task(scopes, task, training)
                models = self._starts(arm, task, size, run)
                if size:
                    title = _title(arm, task, f"size {size}", describe(training))
                    models = self._finetuned(title, run, size, models)
                elif not models[0].can_write:
                    return Cell(arm, task, size, [], "no trained decoder to evaluate")
                trials.append([self._trial(scopes, training, each, models) for each in decodings])
            require(
                sum(map(len, trials)) == 1
                or self.inputs.read(run.data, "validation", pairs=True).records != 0,
                "Stage.choices needs validation data, and there is none. Give the task some.",
            )
        return Cell(arm, task, size, trials)

    def began_by_cutting(self) -> bool:
        """Then further arms must too, or they would not compare."""
        return any(
            stage.kind in ("finetune", "evaluate")
            and stage.folder.name in stage.names[1:]
            and not migrate.CUT.keys() <= stage.settings.keys()
            for stage in self._stages.values()
        )

    def report_reuse(self) -> None:
        for stage in self._stages.values():
            migrate.report_stage(stage.kind, stage.folder.name, stage.names)
        trained = {name for name in self._begun if name.startswith(("pretrain-", "finetune-"))}
        if trained and trained.isdisjoint(stage.folder.name for stage in self._stages.values()):
            log.warning(
                "None of the models in %s has this study's data and settings, so all are trained "
                "anew. If they read every file of a folder, add --gin.Data.splits_by_name=False.",
                self._home,
            )

    def check_sources_are_read(self) -> None:
        """Those of registered tasks may serve other studies, or arms that are left out."""
        known = {*self._read_sources, *registry.registered_names()}
        for name in sorted(self._given_sources):
            require(
                name in known | self._study.scopes,
                f"Data.sources names {name!r}, which no stage reads. {suggest(name, known)}",
            )

    def _starts(self, arm: str, task: str, size: Size, finetuning: RunConfig) -> list[Start]:
        """What fine-tuning starts from, for each seed."""
        if not (earlier := self._study.arm(arm).start_from):
            return [self._start(arm, finetuning, seed) for seed in self._study.config.seeds]
        trials = self.cell(earlier, task, size).trials
        require(
            len(trials) == 1,
            f"Arm.start_from needs one model, and {earlier} has several to choose from. Bind the "
            "chosen training settings for that arm, in place of its Stage.choices.",
        )
        return [test.start for test in trials[0][0].tests]

    def _start(self, arm: str, finetuning: RunConfig, seed: int) -> Start:
        if self._study.arm(arm).pretrain:
            start = self._pretrained(arm, seed)
            for name, value in in_section("Model", finetuning.given).items():
                require(
                    value == getattr(start.model, name),
                    f"Model.{name} differs between pre-training and fine-tuning. Bind it under "
                    "pretrain/.",
                )
            return start
        if finetuning.training.init_from:
            return self._given_checkpoint(finetuning)
        # From random weights, but with the model and vocabulary that pre-training would have.
        run = self._corpus("pretrain", arm)
        shared = {
            key: value
            for key, value in run.given.items()
            if key.startswith(("Model.", "Data.language")) and key not in finetuning.given
        }
        start = self._vocabulary(arm, finetuning if finetuning.data.vocab else run)
        return start._replace(settings=shared | start.settings)

    def _pretrained(self, arm: str, seed: int) -> Start:
        run, title = self._corpus("pretrain", arm), arm
        is_warm = run.training.init_from
        start = self._given_checkpoint(run) if is_warm else self._vocabulary(arm, run)
        if self._study.config.pretrain_each_seed:
            run, title = run.with_bound({"Step.seed": seed}), f"{arm}, seed {seed}"
        with _naming("pre-training"):
            return self._trained("pretrain", title, run, start)

    def _finetuned(
        self, title: str, run: RunConfig, size: Size, starts: list[Start]
    ) -> list[Start]:
        run = run.with_bound(SHARED_BY_DECODINGS | dict(run.given))
        if run.calibration.candidates:  # Else it takes these from its source, unlike its scoring.
            run = _with_lengths_and_decoding(run, run.decoding)
        if size != "all":
            available = self.inputs.read(run.data, "train", pairs=True).records
            require(
                available is None or size <= available,
                f"The task has only {available} training examples. In Study.sizes, use 'all'.",
            )
            run = run.with_bound({"Data.train_split": f"train[:{size}]"})
        return [
            self._trained(
                "finetune", f"{title}, seed {seed}", run.with_bound({"Step.seed": seed}), start
            )
            for seed, start in zip(self._study.config.seeds, starts, strict=True)
        ]

    def _given_checkpoint(self, run: RunConfig) -> Start:
        source = self._checkpoint(str(run.training.init_from))
        kept = run.training.kept_layers
        model = warm_start.shortened(source, kept)
        wanted = run.with_defaults(section_values("Model", model)).model
        warm_start.check_source(source, wanted, kept, trains_decoder=True)
        given = {"Training.init_from": run.training.init_from}
        return Start(given, source=source, model=model, can_write=source.about.decoder_trained)

    def _vocabulary(self, arm: str, run: RunConfig) -> Start:
        if path := run.data.vocab:  # Never PEGASUS_VOCAB, which is no part of the study.
            given = {"Data.vocab": str(paths.as_path(path))}
            return Start(given, vocabulary=load_vocabulary(path).digest)
        run = self._corpus("vocab", "pretrain", arm)
        data = run.data
        require(
            bool(data.task or data.files or data.sources),
            "There is no text to pre-train on, or to learn a vocabulary from. Bind "
            "pretrain/Data.files, or for an arm without pre-training Data.vocab.",
        )
        with _naming("the vocabulary's data"):
            text = self.inputs.read(data, data.train_split, pairs=False).digest
        stage = self._stage("vocab", arm, run, Start({}), [text], {})
        return Start({"Data.vocab": str(stage.product)}, stage)

    def _trained(self, kind: TrainingStage, title: str, run: RunConfig, start: Start) -> Start:
        require(
            not run.hardware.tpu
            or paths.is_remote(self._home)
            or "--shared-filesystem" in self._study.config.launch_flags,
            f"Hardware.tpu is {run.hardware.tpu}, and a pod cannot see {self._home.parent}. Give "
            "a --workdir on gs://, or train on this machine with --gin.Hardware.tpu=None.",
        )
        run = run.with_bound(start.settings)
        data, pairs = dataclasses.replace(run.data, vocab=None), kind == "finetune"
        splits = (data.train_split, "validation")
        read = [self.inputs.read(data, split, pairs=pairs).digest for split in splits]
        stage = self._stage(kind, title, run, start, read, {})
        if stage not in self._runs:
            self._runs[stage] = self._resolved(kind, run, start.model)
        model = self._runs[stage].model
        can_write = pairs or start.can_write or run.objective.strategy is not None
        require(
            can_write or model.decoder_layers <= model.encoder_layers,
            "After MLM alone the decoder starts from the encoder, which has too few layers. "
            "Give Model.encoder_layers as many as Model.decoder_layers.",
        )
        settings = {"Training.init_from": str(stage.folder), "Data.vocab": None}
        return Start(settings, stage, model=model, can_write=can_write)

    def _resolved(
        self, kind: TrainingStage, run: RunConfig, inherited: ModelConfig | None
    ) -> RunConfig:
        """Refuses what training would. What other stages will write cannot be read yet."""
        if inherited:  # It stands in for the checkpoint, so its family's defaults must not win.
            given = {k: x for k, x in run.given.items() if (k, x) != (_FAMILY, inherited.family)}
            run = RunConfig(given, {**run.defaults, **section_values("Model", inherited)})
        site = Site(
            can_read=lambda path: not paths.as_path(path).is_relative_to(self._home),
            open_checkpoint=self._checkpoint,
        )
        return resolve_run(kind, run, site).config

    def _trial(
        self, scopes: list[str], training: Choice, decoding: Choice, models: list[Start]
    ) -> Trial:
        study, (_, arm, task, _) = self._study.config, scopes
        run = self._for_task([*scopes, "evaluate"], task, training | decoding)
        # Binds what `evaluate` would take from the checkpoint.
        if (stage := models[0].stage) and stage.kind == "finetune":
            run = run.with_defaults(_lengths(self._runs[stage]))
        values = dataclasses.asdict(run.decoding)
        values["max_length"] = run.decoding.max_length or run.data.target_length
        if run.decoding.beam_size == 1 and not run.decoding.temperature:
            values["alpha"] = DecodingConfig.alpha  # Greedy decoding is the same for any.
        run = _with_lengths_and_decoding(run, DecodingConfig().override(values))

        def scored(model: Start, split: str, limit: int | None) -> Stage:
            flags = {
                "--split": split,
                "--limit": limit,
                "--references": study.references,
                "--batch-size": study.decode_batch_size,
            }
            read = [self.inputs.read(run.data, split, pairs=True).digest]
            is_tuned = model.stage and model.stage.kind == "finetune"
            source = model.stage.title if model.stage else arm
            title = _title(source, "" if is_tuned else f"{task}, size 0", describe(decoding), split)
            return self._stage("evaluate", title, run, model, read, flags)

        tests = dict.fromkeys(scored(model, "test", study.test_limit) for model in models)
        validation = scored(models[0], "validation", study.validation_limit)
        return Trial(training | decoding, validation, tuple(tests))

    def _stage(
        self,
        kind: str,
        title: str,
        run: RunConfig,
        start: Start,
        read: list[str],
        flags: dict[str, Any],
    ) -> Stage:
        """Two that would give the same result are one."""
        new = Stage(kind, title, run, start, read, flags, self._home, self._begun)
        stage = self._stages.setdefault(new.names[0], new)
        if stage is new and stage.folder.name in self._begun:
            stage.check_folder()
        return stage

    def _for_corpus(self, *scopes: str) -> RunConfig:
        """Of the study's Data.sources, a stage keeps those that it reads."""
        run = self._load(scopes, {})
        data = run.data
        if data.task in registry.registered_names():
            names = [task.name for task in seqio.get_subtasks(seqio.get_mixture_or_task(data.task))]
        elif data.files:
            names = []
        else:
            names = list(data.mixture) or [
                name for name, place in data.sources.items() if not self._is_downstream(name, place)
            ]
        self._read_sources.update(names)
        kept = {name: data.sources[name] for name in names if name in data.sources}
        # With no objective bound, `pretrain` would give a tiny model defaults of its own.
        return run.with_bound({"Data.sources": kept, "Objective.strategy": run.objective.strategy})

    def _for_task(self, scopes: Sequence[str], task: str, choice: Choice) -> RunConfig:
        run = self._load(scopes, choice).with_defaults(STAGE_DEFAULTS["finetune"])
        run = run.with_bound({**self._usual, **run.given})
        known = [*registry.registered_names(), *run.data.sources]
        require(
            task in known,
            f"There is no task {task!r}. {suggest(task, known)} Data.sources makes a task of "
            "your files.",
        )
        require(
            not run.data.files and not run.data.mixture,
            "Data.files and Data.mixture are for the scope pretrain/. Give a task's files by "
            "split, in Data.sources.",
        )
        sources = {name: place for name, place in run.data.sources.items() if name == task}
        is_registered = task in registry.registered_names()
        return run.with_bound(
            {"Data.task": task if is_registered else None, "Data.sources": sources}
        )

    def _is_downstream(self, name: str, place: Location) -> bool:
        """A task that Study.tasks leaves out must not become a corpus."""
        if isinstance(place, dict) and "test" in place:
            return True
        is_task = name in seqio.TaskRegistry.names()
        return name in self._study.config.tasks or (
            is_task and registry.describe(name)[0] == "summarization"
        )

    def _load(self, scopes: Sequence[str], choice: Choice) -> RunConfig:
        files, values = self._study.gin_inputs(scopes)
        bindings = parsing.as_bindings({**values, **choice})
        run = parsing.load(files, bindings)
        shards, unit = 1, run.step.microbatches
        if (tpu := run.hardware.tpu) and not {"vocab", "evaluate"} & set(scopes):
            presets = parsing.with_hardware_presets(files, tpu, run.hardware.slices)
            launched = parsing.load(presets, bindings)  # The launcher adds the presets.
            shards = slice_shape(launched.hardware, launched.mesh)[0]
            unit = launched.step.microbatches
            if "Training.batch_size" in launched.bound:
                check_batch_size(launched.training.batch_size, unit, shards)
        registry.import_tasks(run.data.modules)
        self._given_sources.update(run.data.sources)
        if "Training.batch_size" in run.bound:
            return run
        # Training would choose by the devices that it finds, which a stage's identity cannot know.
        return run.with_bound({"Training.batch_size": ROWS_PER_DEVICE * shards * unit})


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {what}: {error}") from error


def _title(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _with_lengths_and_decoding(run: RunConfig, decoding: DecodingConfig) -> RunConfig:
    """Binds the settings that a command may take from its checkpoint, except what a model needs."""
    values = section_values("Decoding", decoding)
    free = {key: value for key, value in values.items() if rule(key).inherited != "always"}
    return run.with_bound(_lengths(run) | free)


def _lengths(run: RunConfig) -> dict[str, int]:
    return {f"Data.{k}_length": run.data.sequence_length[f"{k}s"] for k in ("input", "target")}
