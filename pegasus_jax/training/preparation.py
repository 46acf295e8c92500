"""Settles a run's configuration, data and vocabulary, and refuses what is wrong with them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import seqio

from pegasus_jax import hosts, paths
from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.checkpoint import Checkpoint, Description, json_digest
from pegasus_jax.data import registry, settings
from pegasus_jax.data.manifest import Manifest, map_in_threads
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.errors import Preempted, require
from pegasus_jax.training import defaults, overview, stop
from pegasus_jax.training.changes import allowed_changes, settings_of, settings_to_keep
from pegasus_jax.training.config import RunConfig, Stage, section_values
from pegasus_jax.training.vocabulary import given_vocabulary, new_vocabulary
from pegasus_jax.training.workdir import WorkDirectory


@dataclasses.dataclass(frozen=True)
class Prepared:
    stage: Stage
    config: RunConfig  # With nothing left to be chosen.
    settings: settings.Settings
    rates: dict[seqio.Task, float]
    layout: Layout  # Of the global batch.
    source: Checkpoint | None  # To take weights from, in a new run.

    def describe(self, resumed: Checkpoint | None) -> Description:
        parent, data = resumed or self.source, self.config.data
        origin = list(parent.about.origin) if parent else []
        if not resumed:
            tasks = [task.name for task in self.rates]
            origin.append(
                {"stage": self.stage, "tasks": tasks, "init_from": parent and str(parent.path)}
            )
        return Description(
            step=resumed.about.step if resumed else 0,
            model=self.config.model,
            vocabulary=self.settings.resolve_vocabulary(),
            language=data.language,
            input_length=data.input_length,
            target_length=data.target_length,
            decoding=self.config.decoding,
            decoder_trained=self.layout.target_length > 0
            or bool(parent and parent.about.decoder_trained),
            origin=origin,
            run={
                "config": self.config.values(),
                "manifest": json_digest(self.settings.manifest.entries),
            },
        )


def prepare(
    stage: Stage, config: RunConfig, workdir: WorkDirectory, tasks: list[seqio.Task]
) -> Prepared:
    """Cheap checks come first, since indexing a large corpus takes long."""
    resumed = workdir.latest()
    init_from = None if resumed else config.training.init_from
    source = hosts.together(lambda: Checkpoint.find(init_from) if init_from else None)
    config = _inherit(config, resumed or source, resumed)
    if resumed:
        changes_since(resumed, stage, config, tasks, workdir)

    stored = hosts.together(workdir.read_manifest)
    manifest = Manifest(stored if resumed else {}, _map_on_hosts, earlier=stored)
    in_force = settings.Settings(config.data, config.objective, None, manifest)
    with settings.use(in_force):
        vocabulary = hosts.together(lambda: given_vocabulary(tasks, resumed or source))
        hosts.require_agreement(
            config.values() | {"the vocabulary": vocabulary and vocabulary.digest},
            "Run the same command on each, with the same paths and files.",
        )
        layout = registry.batch_layout(tasks, config.training.batch_size)
        if source:
            warm_start.check_source(source, config.model, trains_decoder=layout.target_length > 0)
        if vocabulary:
            with settings.use(dataclasses.replace(in_force, vocabulary=vocabulary)):
                registry.check_vocabularies(tasks, vocabulary)

        stop_if_asked()
        for task in tasks:
            _open_splits(task, config)
        require(
            not resumed or resumed.about.run["manifest"] == json_digest(manifest.entries),
            f"The data is not what {workdir.path} was started on. Put it back as it was, or start "
            "a new --workdir with --init-from this one.",
        )
        hosts.from_first(lambda: workdir.write_manifest(manifest.entries))
        rates = registry.mixing_rates(tasks)
        overview.log_data(config, rates)
        stop_if_asked()
        vocabulary = vocabulary or new_vocabulary(rates)

    # config.gin must name the vocabulary's file, also if the environment gave it.
    file = None if source else in_force.vocabulary_path
    file = settings_of(resumed)["Data.vocab"] if resumed else file and str(paths.as_path(file))
    config = config.with_defaults({"Model.vocab_size": vocabulary.size, "Data.vocab": file})
    require(
        config.model.vocab_size == vocabulary.size,
        f"Model.vocab_size is {config.model.vocab_size}, but the vocabulary has "
        f"{vocabulary.size} ids. Remove that binding: the size is taken from the vocabulary.",
    )
    in_force = dataclasses.replace(in_force, vocabulary=vocabulary)
    if not resumed:
        with settings.use(in_force):
            rows = hosts.from_first(lambda: defaults.rows_per_epoch(config, rates, layout))
        config = defaults.scale_to_data(config, stage, rows)
        if workdir.best:  # Left by a start that was killed before its first checkpoint.
            changes_since(workdir.best, stage, config, tasks, workdir)
    return Prepared(stage, config, in_force, rates, layout, source)


def changes_since(
    earlier: Checkpoint,
    stage: Stage,
    config: RunConfig,
    tasks: Iterable[seqio.Task],
    workdir: WorkDirectory,
) -> list[str]:
    then = earlier.about.origin[-1]
    old = settings_of(earlier) | {"Command": then["stage"], "Tasks": then["tasks"]}
    new = config.values() | {"Command": stage, "Tasks": [task.name for task in tasks]}
    return allowed_changes(old, new, workdir.path)


def stop_if_asked() -> None:
    if any(hosts.gather(stop.requested())):
        raise Preempted("Stopped before training.")


def _inherit(config: RunConfig, parent: Checkpoint | None, resumed: Checkpoint | None) -> RunConfig:
    """Takes what was not given from the checkpoint that the run starts on."""
    if parent:
        model = section_values("Model", parent.about.model)
        config = config.with_defaults(model | {"Data.language": parent.about.language})
    if resumed:
        earlier = settings_of(resumed)
        config = config.with_defaults(settings_to_keep(earlier))
        # Whether a/b is a path or a hub name depends on a folder that may have come or gone.
        then, now = earlier["Training.init_from"], config.training.init_from
        if then and now and paths.as_path(then) == paths.as_path(now):
            training = dataclasses.replace(config.training, init_from=then)
            config = dataclasses.replace(config, training=training)
    return config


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
