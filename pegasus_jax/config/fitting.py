"""Settles a run in its work directory, and adds what follows from the data and the slice."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.config.arranging import arrange
from pegasus_jax.config.defaults import settings_of
from pegasus_jax.config.resolve import Run, Site, resolve_run
from pegasus_jax.config.sections import RunConfig, TrainingStage
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask
from pegasus_jax.data.seqio.vocabulary import vocabulary_path
from pegasus_jax.data.stream import sampling
from pegasus_jax.errors import require
from pegasus_jax.metrics import rouge
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.runtime.compilation_cache import keep_compiled_programs
from pegasus_jax.training.candidates import check_no_candidates
from pegasus_jax.training.loop import stop_if_asked
from pegasus_jax.training.trackers import check_trackers
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)

_EPOCHS = {"pretrain": 3, "finetune": 5}
_FEWEST_STEPS, _MOST_STEPS = 100, 500_000
_PAPER_FLAT_STEPS = 10_000
_LONGEST_WARMUP = 100  # So that a short --steps on large data still gets past it.


def settle(
    stage: TrainingStage, config: RunConfig, workdir: WorkDirectory, row_shards: int
) -> tuple[Run, dict[BoundTask, float]]:
    """The run with nothing left to be chosen, and its tasks' rates. All hosts must call it.

    Cheap checks come first, since indexing a large corpus takes long.
    """
    resumed = workdir.latest()
    if not resumed and not config.calibration.candidates:
        hosts.from_first(lambda: check_no_candidates(workdir.path))
    if workdir.best and not resumed:  # A start that was killed before its first save.
        require(
            paths.exists(workdir.path / "config.gin"),
            f"{workdir.path} holds a run's best weights, and nothing to resume from. A new run "
            "here would replace them. To train on from them, choose a new --workdir, with "
            f"--init-from {workdir.best.path.parent}.",
        )
        log.warning("%s has no checkpoint, so training starts again at step 0.", workdir.path)
    manifest = workdir.open_manifest(is_resumed=bool(resumed))
    site = Site(row_shards, jax.process_count(), workdir.path, resumed, manifest)
    run = hosts.together(lambda: resolve_run(stage, config, site))
    hosts.require_agreement(
        run.config.values() | {"the vocabulary": run.vocabulary and run.vocabulary.digest},
        "Run the same command on each, with the same paths and files.",
    )
    hosts.from_first(lambda: check_trackers(run.config.training.trackers, installed=True))
    keep_compiled_programs(workdir.path)
    run, rates = _fit_to_data(run, workdir, resumed)
    if config.hardware.tpu and config.hardware.platform == "tpu":
        run = dataclasses.replace(run, config=arrange(run.config, run.layout).applied())
    return run, rates


def _fit_to_data(
    run: Run, workdir: WorkDirectory, resumed: Checkpoint | None
) -> tuple[Run, dict[BoundTask, float]]:
    stop_if_asked()
    for task in run.tasks:
        task.open()  # Now, while all hosts are here to share that work.
    workdir.pin(run.tasks[0].settings.manifest, resumed)
    rates = registry.mixing_rates(run.tasks)
    for task, rate in rates.items():
        task.report(f", {rate:.1%} of the mixture" if len(rates) > 1 else "")
    stop_if_asked()
    if not run.vocabulary:
        pieces = run.config.data.vocab_pieces
        log.info(
            f"No --vocab is given, so training up to {pieces:,} pieces. Checkpoints hold them."
        )
        characters = sampling.vocabulary_sample_size(pieces)
        run = run.with_vocabulary(sampling.vocabulary_from_sample(rates, characters))
        rates = dict(zip(run.tasks, rates.values(), strict=True))

    # config.gin must name the vocabulary's file, also if the environment gave it.
    file = None if run.source else vocabulary_path(run.config.data.vocab)
    file = settings_of(resumed)["Data.vocab"] if resumed else file and str(paths.as_path(file))
    config = run.config.with_defaults({"Data.vocab": file})
    if not resumed:
        inherits = run.stage == "finetune" and "Data.prefix" not in config.bound
        if inherits and hosts.from_first(lambda: any(each.has_own_form() for each in run.tasks)):
            log.info("A task from T5X runs unchanged, so the checkpoint's prefix is dropped.")
            config = config.with_defaults({"Data.prefix": ""})
            run, rates = _with_data(run, rates, prefix="")
        rows, language = hosts.from_first(lambda: _survey(rates, run.layout))
        config = _scale_to_data(config, run.stage, rows)
        if run.stage == "finetune" and not run.given_language:
            config = config.with_defaults({"Data.language": language})
    if config.data.language != run.config.data.language:
        log.info("The summaries are mostly outside a to z, so the language is %s.", language)
        run, rates = _with_data(run, rates, language=language)
    optimizer, steps = config.optimizer, config.training.steps
    require(
        optimizer.final_share > 0 or steps <= (optimizer.decay_steps or steps),
        f"The learning rate falls to 0 after step {optimizer.decay_steps}, so the steps from there "
        f"to {steps} would learn nothing. Add --gin.Optimizer.decay_steps={steps}.",
    )
    return dataclasses.replace(run, config=config), rates


def _with_data(
    run: Run, rates: Mapping[BoundTask, float], **changes: Any
) -> tuple[Run, dict[BoundTask, float]]:
    data = dataclasses.replace(run.tasks[0].data, **changes)
    tasks = tuple(registry.rebind(task, data=data) for task in run.tasks)
    return dataclasses.replace(run, tasks=tasks), dict(zip(tasks, rates.values(), strict=True))


def _survey(rates: Mapping[BoundTask, float], layout: Layout) -> tuple[float | None, str]:
    """Reports on a sample of each task. Returns an epoch's rows, if known, and the language."""
    rows, summaries = [], []
    for task in (task for task, rate in rates.items() if rate):
        sample = sampling.survey(task, layout)
        log.info("  %s, a sample: %s.", task.name, sampling.describe_counts(sample.counts))
        require(
            sample.rows > 0 or sample.counts["dropped"] > 0 or not sample.counts["bad_rows"],
            f"The records sampled from {task.name} are all bad rows. Leave out --skip-bad-rows "
            "to see what is wrong with them.",
        )
        least = max((objective.min_characters for objective in task.objectives), default=0)
        require(
            sample.rows > 0 or not least,
            f"None of the {sample.counts['records']:,} records sampled from {task.name} has "
            f"{least:,} characters and two sentences. Lower Objective.min_characters, or give "
            "longer documents.",
        )
        require(
            sample.rows > 0,
            f"None of the {sample.counts['records']:,} records sampled from {task.name} gives an "
            "example: gaps need two sentences or more. Check --data, --input-field and, "
            "for plain text, --text-unit. `pegasus-jax preview` shows what is read.",
        )
        sampling.warn_of_suspect_data(f"{task.name} ({task.data.train_split})", sample.counts)
        size = task.task.num_input_examples(task.data.train_split)
        rows.append(size and size * sample.rows / sample.counts["records"])
        summaries += sample.summaries
    language = rouge.language_for(summaries, next(iter(rates)).data.language)
    return None if None in rows else sum(rows), language


def _scale_to_data(config: RunConfig, stage: TrainingStage, rows: float | None) -> RunConfig:
    """The schedule follows from the data, not from --steps, so a run can be extended exactly.

    Only one that falls to its end must know where that is.
    """
    require(
        rows is not None or "Training.steps" in config.bound,
        "The size of this task is unknown, so the number of steps is too. Pass --steps.",
    )
    steps = config.training.steps
    if rows is not None:
        epochs = 1 if config.calibration.candidates else _EPOCHS[stage]
        steps = math.ceil(epochs * rows / config.training.batch_size)
        steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
    is_warm = config.training.init_from is not None
    rate = _peak_rate(config, is_warm and stage == "finetune")
    config = config.with_defaults(
        {
            "Training.steps": steps,
            "Training.eval_every": min(max(_rounded(steps / 10), 50), 5000),
            "Optimizer.learning_rate": rate / 5 if config.calibration.candidates else rate,
            "Optimizer.warmup_steps": min(_rounded(steps / 20), _LONGEST_WARMUP) if is_warm else 0,
        }
    )
    last = config.training.steps
    by_schedule: dict[str, dict[str, int]] = {
        "inverse_sqrt": {
            "Optimizer.flat_steps": min(max(_rounded(steps / 4), 100), _PAPER_FLAT_STEPS)
        },
        "constant": {},
    }
    ending = {"Optimizer.flat_steps": 1, "Optimizer.decay_steps": max(last, 1)}
    schedule = by_schedule.get(config.optimizer.schedule, ending)
    return config.with_defaults(schedule | {"Training.log_every": 1 if last <= 50_000 else 100})


def _peak_rate(config: RunConfig, is_fine_tuning_weights: bool) -> float:
    """Adafactor's is a share of each weight's size. The others are the size of a step."""
    if config.lora.rank:
        return 3e-4
    if config.optimizer.name != "adafactor":
        return 5e-5 if is_fine_tuning_weights else 3e-4
    # The paper fine-tunes LARGE at 1e-4. Narrower models need, and bear, much more.
    warm_rate = min(0.01, float(f"{1e-4 * (1024 / config.model.hidden_size) ** 2:.1g}"))
    return warm_rate if is_fine_tuning_weights else 0.01


def _rounded(steps: float) -> int:
    return max(1, int(float(f"{steps:.1g}")))
