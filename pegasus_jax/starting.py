"""The parts of a run, each made from the settings that bear on it. All hosts call each of these."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.arrays import abstract_trained, restore
from pegasus_jax.checkpoints.checkpoint import Adaptation, Checkpoint, Description
from pegasus_jax.config.defaults import settings_of
from pegasus_jax.config.description import trained_documents
from pegasus_jax.config.resolve import Run, changes_since
from pegasus_jax.config.sections import RunConfig
from pegasus_jax.data.fingerprints import fingerprint
from pegasus_jax.data.seqio.bound import BoundTask, narrowest_mode
from pegasus_jax.data.stream.prefetch import Prefetcher
from pegasus_jax.data.stream.stream import Position, Stream
from pegasus_jax.errors import require
from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.saved_checks import open_checks
from pegasus_jax.inference.writer import Writer
from pegasus_jax.loading.opening import open_on_all_hosts
from pegasus_jax.loading.weights import load_base, load_weights, with_base_held
from pegasus_jax.metrics.support import SUPPORT
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.model.lora import init_adapter
from pegasus_jax.model.ranking import loss_of
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import init_weights
from pegasus_jax.runtime import devices, hosts, paths
from pegasus_jax.text.window import reading_of
from pegasus_jax.training.candidates import Candidates, candidate_search, write_candidates
from pegasus_jax.training.exhaustion import check_fits
from pegasus_jax.training.logs import log_changes
from pegasus_jax.training.loop import MetricsRow, StepReport, stop_if_asked
from pegasus_jax.training.progress import Progress, Stopwatch
from pegasus_jax.training.saving import Saving
from pegasus_jax.training.step import TrainState, abstract_state, initial_state, make_train_step
from pegasus_jax.training.unsupported import Unsupported, write_unsupported
from pegasus_jax.training.validation import Cases, Validation, Validator, validation_cases
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)

Rates = Mapping[BoundTask, float]


def first_documents(run: Run, rates: Rates) -> list[int]:
    """The fingerprints of those that the run is known from its start to train on."""
    if not run.config.training.eval_every and run.stage != "finetune":
        return []
    documents = (each for task in rates if rates[task] for each in task.first_documents())
    return hosts.from_first(lambda: list(map(fingerprint, documents)))


def cases_to_validate(run: Run, resumed: Checkpoint | None, first: Sequence[int]) -> Cases:
    training = run.config.training
    cases: Cases = {}
    if training.eval_every:
        known, count = trained_documents(resumed or run.source, first), training.validation_examples
        cases = hosts.together(lambda: validation_cases(run.tasks, count, known))
    # A resumed run inherits both and cannot change its best metric, but may stop validating.
    gives_patience = training.patience and "Training.patience" in run.config.bound
    is_only_for_it = not (training.drop_unsupported or run.config.calibration.rank_by == SUPPORT)
    require(
        bool(cases or resumed) or not (training.checker and is_only_for_it),
        "--checker alone checks validation's summaries, and this run has none. Add "
        "--drop-unsupported, give --validation-data, or leave it out.",
    )
    require(
        bool(cases) or not (gives_patience or (training.best_metric and not resumed)),
        "--best-metric and --patience go by validation, and this run has none. Give it "
        "--validation-data and an --eval-every above 0, or leave them out.",
    )
    return cases


def check_attention(run: Run, *, validates: bool) -> None:
    config, layout = run.config, run.layout
    kinds = {(length, layout.pack) for length in (*layout.shorter_inputs, layout.input_length)}
    if validates and not pattern_of(config.model).is_local:  # Validation packs whenever it can.
        kinds.add((layout.input_length, True))
    for length, packed in sorted(kinds):
        lengths = length, layout.target_length
        check_kernels(config.model, config.compute, *lengths, layout.candidates, packed=packed)


def checker_of(run: Run) -> Checker:
    """Its weights load when it first checks, and go when it does."""
    config = run.config
    return Checker(config.training.checker, mesh=config.mesh, compute=config.compute)


def unsupported_of(run: Run, workdir: WorkDirectory) -> Unsupported:
    if not (resumed := workdir.latest()):
        write_unsupported(run.tasks, checker_of(run), run.given_language, workdir.path)
    return hosts.together(lambda: Unsupported(workdir.path, resumed))


def candidates_of(
    run: Run, workdir: WorkDirectory, mesh: Mesh, left_out: Collection[str]
) -> Candidates:
    config, calibration, source = run.config, run.config.calibration, run.source
    if source:  # A run that has saved a step has them all.
        search = candidate_search(calibration, config.decoding, config.data.target_length)
        about = dataclasses.replace(source.about, decoding=search, unfollowed={})
        writer = functools.partial(
            Writer,
            dataclasses.replace(source, about=about),
            {"min_length": search.min_length} if "Decoding.min_length" in config.bound else {},
            n_best=calibration.candidates,
            reading=reading_of(config.data),
            batch_size=config.training.batch_size // config.step.microbatches,
            mesh=config.mesh,
            compute=config.compute,
        )
        dtype = Runtime.resolve(config.compute, mesh).dtype.name
        checker = checker_of(run) if calibration.rank_by == SUPPORT else None
        given = source, writer, run.tasks, calibration, dtype, run.given_language
        write_candidates(*given, workdir, checker, left_out)
    vocabulary, resumed = run.tasks[0].vocabulary.resolve(), workdir.latest()
    return hosts.together(lambda: Candidates(workdir.path, calibration, vocabulary, resumed))


def first_state(
    run: Run, workdir: WorkDirectory, mesh: Mesh
) -> tuple[TrainState, Checkpoint | None, Adaptation | None]:
    """The state to train from, the checkpoint that it resumes, and what its adapter belongs to."""
    config, source = run.config, run.source
    abstract = abstract_state(config.model, mesh, config.optimizer, config.lora)
    state, adaptation = {}, _adaptation(config, workdir.latest(), source)
    if adaptation:
        state["weights"], adaptation = load_base(adaptation, config.model, mesh, run.vocabulary)
        adaptation = with_base_held(adaptation, workdir.path)
    if found := workdir.resume(abstract):
        resumed, saved = found
        return state | saved, resumed, adaptation
    if not source:
        state["weights"] = init_weights(config.model, mesh, config.step.seed)
    elif not adaptation:
        weights, trains_decoder = load_weights(source, mesh), run.layout.target_length > 0
        weights = warm_start.with_decoder(weights, source, trains_decoder=trains_decoder)
        weights = warm_start.with_layers(weights, config.training.kept_layers)
        state["weights"] = warm_start.extended(weights, source, config.model, config.step.seed)
    elif source.about.adaptation:
        state |= restore(source, abstract_trained(source.about, mesh))
    else:
        state["adapter"] = init_adapter(config.model, config.lora, mesh, config.step.seed)
    if source:
        log.info("Starting from the weights of %s.", source.path)
    return initial_state(state, abstract, config.optimizer), None, adaptation


def _adaptation(
    config: RunConfig, resumed: Checkpoint | None, source: Checkpoint | None
) -> Adaptation | None:
    if not config.lora.rank:
        return None

    def begun_on(start: Checkpoint) -> Adaptation:
        copy = None if start.name == str(start.path) else str(start.path)
        return start.about.adaptation or Adaptation(config.lora, start.name, copy=copy)

    init_from = str(config.training.init_from)
    if not (resumed and resumed.about.adaptation):
        return begun_on(source or open_on_all_hosts(init_from))
    if init_from == settings_of(resumed)["Training.init_from"]:
        return resumed.about.adaptation  # That very step, even if its run has gone on since.
    moved = begun_on(open_on_all_hosts(init_from, resumed.about.vocabulary))
    return dataclasses.replace(resumed.about.adaptation, base=moved.base, copy=moved.copy)


def note_start(
    run: Run, about: Description, resumed: Checkpoint | None, workdir: WorkDirectory
) -> None:
    """On the console and in the work directory."""
    if resumed:
        log.info("Resuming from %s.", resumed.path)
        if migrated := resumed.about.run.get("migrated"):
            log.info(migrated)
        if changes := changes_since(resumed, run):
            log.info("Changed after step %d:\n  %s", about.step, "\n  ".join(changes))
            hosts.from_first(lambda: log_changes(workdir.path, about.step, changes))
    # Only a task that we index is known to give the same examples as before.
    elif not (workdir.best_is_of(about.run_id) and all(task.seeks for task in run.tasks)):
        workdir.clear_best()
    gin_text = run.config.to_gin().encode()
    hosts.from_first(lambda: paths.write_bytes(workdir.path / "config.gin", gin_text))


def batches_of(
    run: Run,
    rates: Rates,
    mesh: Mesh,
    saved: Mapping[str, Any],
    cases: Cases,
    candidates: Candidates | None,
    left_out: Collection[str],
) -> tuple[Prefetcher, Position]:
    """From where the run saved, and this host's position there."""
    config, layout, reader = run.config, run.layout, hosts.reader_of(mesh)
    own_rows, positions = layout._replace(rows=layout.rows // reader[1]), saved.get("positions")
    kept_out = {case.fingerprint for own in cases.values() for case in own}
    stream = hosts.together(
        lambda: Stream(rates, own_rows, config.step.seed, reader, positions, kept_out, left_out)
    )
    position = stream.position()  # Before the prefetcher reads ahead.
    taken, skipped = saved.get("batches", 0), config.training.skip_batches
    complete = candidates.added_to if candidates else dict
    return Prefetcher(stream, mesh, layout.rows, taken, skipped, complete), position


def events_mode(run: Run, cases: Cases, workdir: paths.Path) -> int:
    """TensorBoard's files are as private as the data, if they show samples of it."""
    shows_text = cases and run.config.training.validation_samples
    return narrowest_mode(run.tasks, workdir) if shows_text else paths.PUBLIC


def validation_of(
    run: Run, cases: Cases, saving: Saving, mesh: Mesh, checker: Checker | None
) -> Validation:
    config, layout, about = run.config, run.layout, saving.describer.about
    at_once = layout._replace(rows=layout.rows // config.step.microbatches)
    has_rouge = run.stage == "finetune" and layout.target_length > 0
    path, saved = saving.workdir.path, None
    if checker:
        saved = hosts.together(lambda: open_checks(path, narrowest_mode(run.tasks, path)))
    given = cases, about, config.training, config.compute, at_once, mesh
    validator = Validator(*given, has_rouge=has_rouge, checker=checker, saved=saved)
    blends = config.calibration.rank_by == SUPPORT
    return Validation(validator, config.training, saving, blends=blends)


def compiled_step(
    run: Run, start: StepReport, batches: Prefetcher, mesh: Mesh, clock: Stopwatch
) -> jax.stages.Compiled:
    config, first = run.config, hosts.together(batches.peek)
    stop_if_asked(f", at step {start.step}")
    step = make_train_step(
        *(config.model, config.compute, config.optimizer, config.step, mesh, config.lora),
        run.layout.shorter_inputs,
        run.layout.pack,
        loss_of(config.calibration),
        config.training.steps,
    )
    with clock("compiling"):
        compiled = hosts.together(step.lower(start.state, first.arrays).compile)
    hosts.together(lambda: check_fits(compiled))
    return compiled


def progress_of(run: Run, steps: range, mesh: Mesh) -> Progress:
    config, layout, readers = run.config, run.layout, hosts.reader_of(mesh)[1]

    def step_flops(row: MetricsRow) -> int:
        used = layout._replace(input_length=int(row.get("input_length", layout.input_length)))
        return training_flops(config.model, used.rows, used.lengths, is_frozen=config.lora.rank > 0)

    sizes = [task.epoch_size() for task in run.tasks]
    epoch_size = None if None in sizes else sum(filter(None, sizes)) / readers
    return Progress(steps, step_flops, devices.peak_flops(config.hardware, mesh), epoch_size)
