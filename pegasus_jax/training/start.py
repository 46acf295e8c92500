"""From a configuration to a running loop: a new run, a warm start, or a resumed one."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import seqio
from jax.sharding import Mesh

from pegasus_jax import hosts, paths
from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.checkpoint import Checkpoint, Description, json_digest
from pegasus_jax.data import registry, settings
from pegasus_jax.data.manifest import Manifest, map_in_threads
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.stream import Stream
from pegasus_jax.data.tasks import PegasusTask, makes_gaps
from pegasus_jax.errors import require
from pegasus_jax.model.weights import init_weights
from pegasus_jax.sharding import make_mesh, row_shards
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.training import defaults, overview, stop
from pegasus_jax.training.changes import allowed_changes
from pegasus_jax.training.config import RunConfig, Stage, section_values
from pegasus_jax.training.lease import leasing
from pegasus_jax.training.logs import log_changes
from pegasus_jax.training.loop import Loop
from pegasus_jax.training.prefetch import Prefetcher
from pegasus_jax.training.step import (
    State,
    abstract_state,
    check_batch_size,
    initial_state,
    make_train_step,
)
from pegasus_jax.training.validation import Validator, validation_cases
from pegasus_jax.training.vocabulary import choose_vocabulary
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)


def train(stage: Stage, config: RunConfig, workdir: paths.PathLike) -> None:
    if config.training.deterministic:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true"
    path = paths.as_path(workdir)
    with stop.listening():
        hosts.connect()
        mesh = make_mesh(config.mesh)
        rows = defaults.ROWS_PER_DEVICE * row_shards(mesh) * config.step.microbatches
        config = config.with_defaults({"Training.batch_size": rows})
        check_batch_size(config.training.batch_size, config.step.microbatches, mesh)
        _check_apart(path, config.training.init_from)
        with settings.use(settings.Settings(config.data)):
            tasks = hosts.together(lambda: registry.find_tasks(pairs=stage == "finetune"))
        with leasing(path) as lease:
            _run(stage, config, WorkDirectory(path, lease, config.checkpoints), tasks, mesh)


def _run(
    stage: Stage, config: RunConfig, workdir: WorkDirectory, tasks: list[seqio.Task], mesh: Mesh
) -> None:
    resumed = workdir.latest()
    init_from = None if resumed else config.training.init_from
    source = hosts.together(lambda: Checkpoint.find(init_from) if init_from else None)
    parent = resumed or source
    config = _inherit(config, parent, resumed)
    _check_hosts_agree(config)
    if resumed:
        _changes(stage, config, resumed, workdir, tasks)

    manifest = Manifest(workdir.read_manifest() if resumed else {}, _map_on_hosts)
    with settings.use(settings.Settings(config.data, config.objective, None, manifest)):
        for task in tasks:
            _open_splits(task, config)
        rates = registry.mixing_rates(tasks)
        vocabulary = choose_vocabulary(rates, parent, workdir.path)
    config = config.with_defaults({"Model.vocab_size": vocabulary.size})
    require(
        config.model.vocab_size == vocabulary.size,
        f"Model.vocab_size is {config.model.vocab_size}, but the vocabulary has "
        f"{vocabulary.size} ids. Remove that binding: the size is taken from the vocabulary.",
    )

    with settings.use(settings.Settings(config.data, config.objective, vocabulary, manifest)):
        registry.check_vocabularies(tasks, vocabulary)
        reader = hosts.reader_of(mesh)
        layout = registry.batch_layout(tasks, config.training.batch_size // reader[1])
        if source:
            warm_start.check_source(source, config.model, trains_decoder=layout.target_length > 0)
        overview.log_data(config, rates)
        if not resumed:
            whole_batch = layout._replace(rows=config.training.batch_size)
            rows = hosts.from_first(lambda: defaults.rows_per_epoch(config, rates, whole_batch))
            config = defaults.scale_to_data(config, stage, rows)
            if workdir.best:  # Left by a start that was killed before its first checkpoint.
                _changes(stage, config, workdir.best, workdir, tasks)
        cases = []
        if config.training.eval_every:
            cases = hosts.together(lambda: validation_cases(config, rates))
        overview.log_plan(config, vocabulary, mesh, len(cases), any(map(makes_gaps, tasks)))

        state, resumed = _first_state(config, workdir, source, mesh, layout)
        saved = resumed.about.run if resumed else {}
        require(
            saved.get("manifest", json_digest(manifest.entries)) == json_digest(manifest.entries),
            f"The data is not what {workdir.path} was started on. Put it back as it was, or start "
            "a new --workdir with --init-from this one.",
        )
        about = _describe(stage, config, vocabulary, resumed, source, layout, tasks)
        about.run["manifest"] = json_digest(manifest.entries)
        if resumed:
            if about.step >= config.training.steps and not saved["unvalidated"]:
                log.info(
                    "%s is finished, at step %d. Raise --steps to go on.", workdir.path, about.step
                )
                return
            log.info("Resuming from %s.", resumed.path)
            if changes := _changes(stage, config, resumed, workdir, tasks):
                log.info("Changed after step %d:\n  %s", about.step, "\n  ".join(changes))
                hosts.from_first(lambda: log_changes(workdir.path, about.step, changes))
        hosts.from_first(lambda: workdir.write_start(config.to_gin(), manifest.entries))

        stream = hosts.together(
            lambda: Stream(rates, layout, config.step.seed, reader, saved.get("positions"))
        )
        position, taken = stream.position(), saved.get("batches", 0)
        batches = Prefetcher(
            stream, mesh, config.training.batch_size, taken, config.training.skip_batches
        )
        with contextlib.closing(batches):
            rouge = stage == "finetune" and layout.target_length > 0
            loop = Loop(
                config=config,
                workdir=workdir,
                about=about,
                state=state,
                train_step=make_train_step(
                    config.model, config.compute, config.optimizer, config.step, mesh
                ),
                batches=batches,
                validator=Validator(config, cases, layout, mesh, rouge=rouge) if cases else None,
                reader=reader,
                records=_records(config, tasks),
                batch_number=taken,
                position=position,
                saved_step=resumed.about.step if resumed else None,
                unvalidated=saved.get("unvalidated"),
            )
            loop.run()
        log.info("Done: step %d is in %s.", loop.step, workdir.path / "checkpoints")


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


def _inherit(config: RunConfig, parent: Checkpoint | None, resumed: Checkpoint | None) -> RunConfig:
    """Takes what was not given from the checkpoint that the run starts on."""
    if parent:
        model = section_values("Model", parent.about.model)
        config = config.with_defaults(model | {"Data.language": parent.about.language})
    if resumed:
        earlier = resumed.about.run["config"]
        config = config.with_defaults({key: earlier[key] for key in defaults.SCALED})
    return config


def _check_hosts_agree(config: RunConfig) -> None:
    ours = config.values()
    differing = sorted(
        {key for each in hosts.gather(ours) for key in ours if each[key] != ours[key]}
    )
    require(
        not differing,
        f"The hosts were given different values of {', '.join(differing)}. Run the same command "
        "on each, with the same paths.",
    )


def _changes(
    stage: Stage,
    config: RunConfig,
    earlier: Checkpoint,
    workdir: WorkDirectory,
    tasks: Sequence[seqio.Task],
) -> list[str]:
    then = earlier.about.origin[-1]
    old = earlier.about.run["config"] | {"Command": then["stage"], "Tasks": then["tasks"]}
    new = config.values() | {"Command": stage, "Tasks": [task.name for task in tasks]}
    return allowed_changes(old, new, workdir.path)


def _map_on_hosts(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    count = jax.process_count()
    own = hosts.together(lambda: map_in_threads(function, items[jax.process_index() :: count]))
    shares = hosts.gather(own)
    return [shares[index % count][index // count] for index in range(len(items))]


def _open_splits(task: seqio.Task, config: RunConfig) -> None:
    """Indexes or verifies the files now, while all hosts are here to share that work."""
    if isinstance(task, PegasusTask):
        records = task.source.open(config.data.train_split)
        require(len(records) > 0, f"There are no records in {records.description}. Check --data.")
        task.source.open("validation")


def _records(config: RunConfig, tasks: Sequence[seqio.Task]) -> int | None:
    split = config.data.train_split
    sizes = [
        len(task.source.open(split))
        if isinstance(task, PegasusTask)
        else task.num_input_examples(split)
        for task in tasks
    ]
    return None if None in sizes else sum(sizes)


def _first_state(
    config: RunConfig, workdir: WorkDirectory, source: Checkpoint | None, mesh: Mesh, layout: Layout
) -> tuple[State, Checkpoint | None]:
    """The state to train from, and the checkpoint that it resumes, if any."""
    if workdir.latest():
        abstract = abstract_state(config.model, mesh)
        counter = abstract.pop("step")
        checkpoint, state = workdir.restore_latest(abstract)
        step = jax.make_array_from_callback(
            (), counter.sharding, lambda _: counter.dtype.type(checkpoint.about.step)
        )
        return state | {"step": step}, checkpoint
    if source:
        log.info("Starting from the weights of %s.", source.path)
        weights = warm_start.load_weights(source, mesh, trains_decoder=layout.target_length > 0)
    else:
        weights = init_weights(config.model, mesh, config.step.seed)
    return initial_state(weights, config.model, mesh), None


def _describe(
    stage: Stage,
    config: RunConfig,
    vocabulary: Vocabulary,
    resumed: Checkpoint | None,
    source: Checkpoint | None,
    layout: Layout,
    tasks: Sequence[seqio.Task],
) -> Description:
    parent = resumed or source
    origin = list(parent.about.origin) if parent else []
    if not resumed:
        names = [task.name for task in tasks]
        origin.append({"stage": stage, "tasks": names, "init_from": source and str(source.path)})
    return Description(
        step=resumed.about.step if resumed else 0,
        model=config.model,
        vocabulary=vocabulary,
        language=config.data.language,
        input_length=config.data.input_length,
        target_length=config.data.target_length,
        decoding=config.decoding,
        decoder_trained=layout.target_length > 0 or bool(parent and parent.about.decoder_trained),
        origin=origin,
        run={"config": config.values()},
    )
