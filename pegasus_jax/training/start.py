"""From a configuration to a running loop: a new run, a warm start, or a resumed one."""

import contextlib
import logging
from collections.abc import Iterable

import jax
import seqio
from jax.sharding import Mesh

from pegasus_jax import hosts, paths
from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.compilation_cache import keep_compiled_programs
from pegasus_jax.data import registry, settings
from pegasus_jax.data.stream import Stream
from pegasus_jax.data.tasks import PegasusTask, makes_gaps
from pegasus_jax.errors import require
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.model.weights import init_weights
from pegasus_jax.training import devices, overview, stop
from pegasus_jax.training.config import RunConfig, Stage
from pegasus_jax.training.lease import leasing
from pegasus_jax.training.logs import log_changes
from pegasus_jax.training.loop import Loop
from pegasus_jax.training.prefetch import Prefetcher
from pegasus_jax.training.preparation import Prepared, changes_since, prepare, stop_if_asked
from pegasus_jax.training.step import (
    State,
    abstract_state,
    check_batch_size,
    initial_state,
    make_train_step,
)
from pegasus_jax.training.validation import Validator, validation_cases
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)


def train(stage: Stage, config: RunConfig, path: paths.Path) -> None:
    with stop.listening():
        mesh = devices.start_devices(config)
        config = config.for_mesh(mesh)
        _check_apart(path, config.training.init_from)
        with settings.use(settings.Settings(config.data)):
            tasks = hosts.together(lambda: registry.find_tasks(pairs=stage == "finetune"))
        if all(map(makes_gaps, tasks)):
            require(
                stage == "pretrain",
                f"{', '.join(task.name for task in tasks)} is registered for pre-training, so no "
                "summaries would be read. Give your pairs another name in Data.sources, or go on "
                "pre-training with `pegasus-jax pretrain --init-from`.",
            )
            config = config.for_documents()
        with leasing(path) as lease:
            keep_compiled_programs(path)
            workdir = WorkDirectory(path, lease)
            run = prepare(stage, config, workdir, tasks)
            with settings.use(run.settings):
                _start(run, workdir, mesh)


def _start(run: Prepared, workdir: WorkDirectory, mesh: Mesh) -> None:
    config, training = run.config, run.config.training
    # A resumed run may have taken a batch size from its checkpoint.
    check_batch_size(training.batch_size, config.step.microbatches, mesh)
    reader = hosts.reader_of(mesh)
    cases = hosts.together(lambda: validation_cases(config, run.rates))
    vocabulary = run.settings.resolve_vocabulary()
    overview.log_plan(config, vocabulary, mesh, len(cases), any(map(makes_gaps, run.rates)))
    stop_if_asked()

    lengths = run.layout.input_length, run.layout.target_length
    hosts.together(lambda: check_kernels(config.model, config.compute, *lengths))
    state, resumed = _first_state(run, workdir, mesh)
    saved = resumed.about.run if resumed else {}
    if resumed:
        step = resumed.about.step
        if step >= training.steps and not saved["unvalidated"]:
            log.info("%s is finished, at step %d. Raise --steps to go on.", workdir.path, step)
            return
        log.info("Resuming from %s.", resumed.path)
        if changes := changes_since(resumed, run.stage, config, run.rates, workdir):
            log.info("Changed after step %d:\n  %s", step, "\n  ".join(changes))
            hosts.from_first(lambda: log_changes(workdir.path, step, changes))
    gin_text = config.to_gin().encode()
    hosts.from_first(lambda: paths.write_bytes(workdir.path / "config.gin", gin_text))

    own_rows = run.layout._replace(rows=training.batch_size // reader[1])
    stream = hosts.together(
        lambda: Stream(run.rates, own_rows, config.step.seed, reader, saved.get("positions"))
    )
    position, taken = stream.position(), saved.get("batches", 0)
    rouge = run.stage == "finetune" and run.layout.target_length > 0
    batches = Prefetcher(stream, mesh, training.batch_size, taken, training.skip_batches)
    with contextlib.closing(batches):
        loop = Loop(
            config=config,
            workdir=workdir,
            about=run.describe(resumed),
            state=state,
            train_step=make_train_step(
                config.model, config.compute, config.optimizer, config.step, mesh
            ),
            batches=batches,
            validator=Validator(config, cases, run.layout, mesh, rouge=rouge) if cases else None,
            reader=reader,
            step_flops=training_flops(config.model, run.layout.rows, run.layout.lengths),
            peak_flops=devices.peak_flops(config.hardware, mesh),
            records=_records(config, run.rates),
            batch_number=taken,
            position=position,
            saved_step=resumed.about.step if resumed else None,
            unvalidated=saved.get("unvalidated"),
        )
        loop.run()
    log.info("Done: step %d is in %s.", loop.step, workdir.path / "checkpoints")


def _first_state(
    run: Prepared, workdir: WorkDirectory, mesh: Mesh
) -> tuple[State, Checkpoint | None]:
    """The state to train from, and the checkpoint that it resumes, if any."""
    model = run.config.model
    if workdir.latest():
        abstract = abstract_state(model, mesh)
        counter = abstract.pop("step")
        checkpoint, state = workdir.restore_latest(abstract)
        step = jax.make_array_from_callback(
            (), counter.sharding, lambda _: counter.dtype.type(checkpoint.about.step)
        )
        return state | {"step": step}, checkpoint
    if run.source:
        log.info("Starting from the weights of %s.", run.source.path)
        trains_decoder = run.layout.target_length > 0
        weights = warm_start.load_weights(run.source, mesh, trains_decoder=trains_decoder)
    else:
        weights = init_weights(model, mesh, run.config.step.seed)
    return initial_state(weights, model, mesh), None


def _check_apart(workdir: paths.Path, init_from: str | None) -> None:
    if init_from:
        ours, theirs = (
            path if paths.is_remote(path) else path.resolve()
            for path in (workdir, paths.as_path(init_from))
        )
        written = (ours / "checkpoints", ours / "best")
        require(
            theirs != ours
            and not any(theirs.is_relative_to(folder) for folder in written)
            and not any(ours.is_relative_to(theirs / name) for name in ("checkpoints", "best")),
            f"--init-from {init_from} and --workdir {workdir} are the same run, and a source is "
            "never written to. Choose a new --workdir, or leave out --init-from to resume.",
        )


def _records(config: RunConfig, tasks: Iterable[seqio.Task]) -> int | None:
    split = config.data.train_split
    sizes = [
        len(task.source.open(split))
        if isinstance(task, PegasusTask)
        else task.num_input_examples(split)
        for task in tasks
    ]
    return None if None in sizes else sum(sizes)
