"""A run from start to end. Each part gets its own section of the settings."""

import contextlib
import logging

from jax.sharding import Mesh

from pegasus_jax import starting
from pegasus_jax.config.description import describe, log_plan
from pegasus_jax.config.fitting import settle
from pegasus_jax.config.resolve import Run, check_apart
from pegasus_jax.config.sections import RunConfig, TrainingStage
from pegasus_jax.runtime import devices, hosts, paths, stop
from pegasus_jax.runtime.sharding import make_mesh, row_shards
from pegasus_jax.training import loop
from pegasus_jax.training.candidates import candidates_folder
from pegasus_jax.training.exhaustion import advising_on_memory
from pegasus_jax.training.logs import RunLogs, log_counts
from pegasus_jax.training.ownership import leasing
from pegasus_jax.training.progress import Heartbeat, Profiler, Stopwatch
from pegasus_jax.training.saving import BlowUpGuard, Describer, Saving
from pegasus_jax.training.trackers import tracking
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)


def train(stage: TrainingStage, given: RunConfig, path: paths.Path) -> None:
    """Starts a run in the work directory `path`, or resumes the one that is there."""
    with stop.listening():
        deterministic = given.training.deterministic
        mesh = devices.start_devices(given.hardware, given.mesh, deterministic=deterministic)
        check_apart(path, given.training.init_from)  # Before the lease, which is a write.
        with leasing(path) as lease:
            workdir = WorkDirectory(path, lease)

            # The settings. Nothing changes them after this.
            run, rates = settle(stage, given, workdir, row_shards(mesh))
            config = run.config
            mesh = make_mesh(config.mesh)  # A slice's may be another, with the same row shards.
            with advising_on_memory(config.data, run.layout.rows, config.step.microbatches, mesh):
                _train_to_end(run, rates, workdir, mesh)

            # Only an unfinished run needs these copies.
            hosts.from_first(run.tasks[0].settings.manifest.remove_copies)
            hosts.from_first(candidates_folder(path).weights.release)


def _train_to_end(run: Run, rates: starting.Rates, workdir: WorkDirectory, mesh: Mesh) -> None:
    config, training, path = run.config, run.config.training, workdir.path

    # The plan, and what may yet refuse it.
    first = starting.first_documents(run, rates)
    cases = starting.cases_to_validate(run, workdir.latest(), first)
    log_plan(run, mesh, sum(map(len, cases.values())))
    loop.stop_if_asked()
    checker = starting.checker_of(run) if cases and config.validates_support else None
    starting.check_attention(run, validates=bool(cases))

    # The state, after what needs its memory for a while.
    workdir.verify_best(mesh)
    dropped = starting.unsupported_of(run, workdir) if training.drop_unsupported else None
    left_out, candidates = dropped.keys if dropped else (), None
    if run.layout.candidates:
        candidates = starting.candidates_of(run, workdir, mesh, left_out)
    state, resumed, adaptation = starting.first_state(run, workdir, mesh)
    files = {"candidates": candidates, "unsupported": dropped}
    digests = {name: each.digest for name, each in files.items() if each}
    about = describe(run, resumed, adaptation, first, digests)
    saved = resumed.about.run if resumed else {}
    if resumed and training.is_finished(about.step, saved):
        flag = "--steps" if about.step >= training.steps else "--patience"
        log.info(f"{path} is finished, at step {about.step}. Raise {flag} to go on.")
        return
    starting.note_start(run, about, resumed, workdir)

    with contextlib.ExitStack() as stack:
        # The batches, from where the run stands.
        batches, position = starting.batches_of(
            run, rates, mesh, saved, cases, candidates, left_out
        )
        stack.callback(batches.close)
        report = loop.StepReport.at_start(about.step, state, position, saved)
        report.is_last = training.is_at_end(about.step, saved)

        # What records the steps.
        clock = Stopwatch(lambda: batches.seconds_waited)
        track = stack.enter_context(tracking(training.trackers, path, config.values()))
        weight = config.calibration.cross_entropy_weight if candidates else 1.0
        guard = BlowUpGuard(workdir, config.model.vocab_size, weight)
        describer = Describer(about, notes_documents=run.stage == "finetune")
        saving = Saving(config.checkpoints, workdir, describer, guard, clock, hosts.reader_of(mesh))
        logs = RunLogs(
            workdir, training.log_every, clock, track, starting.events_mode(run, cases, path)
        )
        logs.forget_after(report.step - report.is_unfinished)
        validation = starting.validation_of(run, cases, saving, mesh, checker) if cases else None
        recorders: list[loop.Callback] = [validation, logs] if validation else [logs]
        stack.enter_context(saving.finishing(logs))

        # What is owed for the step that the run stands at.
        if report.is_unfinished:
            loop.finish_step(report, recorders)
            workdir.note_validated(report.step)
        elif report.is_last:  # With --steps 0.
            saving.after_step(report)

        # The steps.
        if not report.is_last:
            steps = range(report.step + 1, training.steps + 1)
            step = starting.compiled_step(run, report, batches, mesh, clock)
            if validation and training.init_from and not report.step:
                validation.score_start(report)
            progress = starting.progress_of(run, steps, mesh)
            profiler = Profiler(training.profile_steps, path)
            # In this order, a resumed run logs and saves just what an unbroken one does.
            callbacks = [guard, describer, progress, Heartbeat(), profiler, *recorders, saving]
            report = loop.train(step, state, batches, steps, callbacks)
            if report.is_unfinished or not report.is_last:
                raise report.preempted()

    log_counts(saving.positions(report))
    log.info("Done: step %d is in %s.", report.step, path / "checkpoints")
