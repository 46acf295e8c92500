"""From the data settings to SeqIO tasks and their rates."""

import importlib
import sys
import traceback
import types
from collections.abc import Iterable

import seqio

from pegasus_jax import paths
from pegasus_jax.data import settings
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.seqio_vocabulary import SeqioVocabulary
from pegasus_jax.data.source import Origin
from pegasus_jax.data.tasks import PegasusTask, makes_gaps
from pegasus_jax.errors import UserError, require, suggest
from pegasus_jax.text.vocabulary import Vocabulary

FILES_TASK = "data"  # The task that --data makes.


def import_tasks(modules: Iterable[str]) -> None:
    """Registers the built-in tasks, then those in the user's files and modules."""
    importlib.import_module("pegasus_tasks")
    for module in modules:
        try:
            _import_file(module) if module.endswith(".py") else importlib.import_module(module)
        except (UserError, paths.StorageError):
            raise
        except Exception as error:  # It is the user's code, and may raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            inside = [frame for frame in frames if frame.name == "<module>"]
            where = f" ({inside[0].filename}, line {inside[0].lineno})" if inside else ""
            raise UserError(
                f"Cannot import {module}: {type(error).__name__}: {error}{where}. --module takes "
                "a .py file that runs, or the name of a module on PYTHONPATH."
            ) from error


def _import_file(module: str) -> None:
    file = paths.as_path(module)
    require(paths.exists(file), f"The module {module} does not exist. Check the path in --module.")
    name = f"pegasus_user_tasks_{stable_hash(str(file))}"
    if name not in sys.modules:
        code = compile(paths.read_bytes(file), str(file), "exec")
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__file__ = str(file)
        exec(code, vars(sys.modules[name]))  # Not importlib, which cannot read gs://.


def registered_names() -> list[str]:
    return sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])


def describe(name: str) -> tuple[str, str]:
    """A registered task's or mixture's kind and source, without reading it."""
    provider = seqio.get_mixture_or_task(name)
    if isinstance(provider, seqio.Mixture):
        return "mixture", " + ".join(task.name for task in provider.tasks)
    if not isinstance(provider, PegasusTask):
        return "SeqIO task", type(provider.source).__name__
    kind = "pre-training" if makes_gaps(provider) else "summarization"
    return kind, str(provider.source.registered_origin.location)


def find_tasks(*, pairs: bool) -> list[seqio.Task]:
    """The tasks that the settings name. Unregistered files hold pairs, or else documents."""
    data = settings.current().data
    import_tasks(data.modules)

    def member(name: str) -> seqio.Task:
        if name in seqio.TaskRegistry.names():
            return seqio.TaskRegistry.get(name)
        require(
            name in data.sources,
            f"Data.mixture names {name!r}, which is neither a task nor in Data.sources. "
            f"{suggest(name, [*seqio.TaskRegistry.names(), *data.sources])}",
        )
        require(
            name.replace(".", "_").replace("_", "a").isalnum(),
            f"Data.sources has the name {name!r}. Use only letters, digits, underscores and dots.",
        )
        return PegasusTask(name, Origin(data.sources[name]), pairs=pairs)

    if data.task:
        require(
            data.task in registered_names(),
            f"There is no task {data.task!r}. {suggest(data.task, registered_names())} "
            "`pegasus-jax tasks` lists them, and --module FILE imports your own.",
        )
        tasks = seqio.get_subtasks(seqio.get_mixture_or_task(data.task))
        require(
            not data.files or (tasks[0].name == data.task and isinstance(tasks[0], PegasusTask)),
            f"--data cannot replace the source of {data.task}. Pass --task or --data alone, or "
            "give a mixture's tasks their files in Data.sources.",
        )
    elif data.files:
        tasks = [PegasusTask(FILES_TASK, Origin(data.files), pairs=pairs)]
    else:
        tasks = [member(name) for name in sorted(data.mixture or data.sources)]
    require(bool(tasks), "No data is given. Pass --data FILE or --task NAME.")

    ours = [task.name for task in tasks if isinstance(task, PegasusTask)]
    for name in data.sources:
        require(
            name in ours,
            f"Data.sources names {name!r}, which this run would not read. Remove it, or add it "
            f"to Data.mixture. Files can be given for: {', '.join(ours) or 'no task of this run'}.",
        )
    return tasks


def mixing_rates(tasks: list[seqio.Task]) -> dict[seqio.Task, float]:
    """Data.mixture's weights, else the registered mixture's, else the tasks' sizes."""
    data = settings.current().data
    names = [task.name for task in tasks]
    if data.mixture:
        require(
            sorted(data.mixture) == sorted(names),
            f"Data.mixture weighs {', '.join(data.mixture)}, but the run's tasks are "
            f"{', '.join(names)}. Give each of those a weight.",
        )
        rates = [data.mixture[name] for name in names]
    elif len(tasks) == 1:
        rates = [1.0]
    elif data.task:
        rates = [seqio.MixtureRegistry.get(data.task).get_rate(task) for task in tasks]
    else:
        rates = [task.num_input_examples(data.train_split) for task in tasks]
    require(sum(rates) > 0, f"The tasks {', '.join(names)} are empty or have no weight.")
    return {task: rate / sum(rates) for task, rate in zip(tasks, rates, strict=True)}


def batch_layout(tasks: list[seqio.Task], rows: int) -> Layout:
    data, objective = settings.current().data, settings.current().objective
    has_targets = objective.strategy is not None or not all(map(makes_gaps, tasks))
    return Layout(
        rows=rows,
        input_length=data.input_length,
        target_length=data.target_length if has_targets else 0,
        pack=data.pack,
        mlm=objective.mlm_rate > 0 and any(map(makes_gaps, tasks)),
    )


def own_vocabulary(tasks: Iterable[seqio.Task]) -> Vocabulary | None:
    """The vocabulary file that a task names itself, if one does."""
    for task in tasks:
        for feature in task.output_features.values():
            vocabulary = getattr(feature, "vocabulary", None)
            if isinstance(vocabulary, SeqioVocabulary) and vocabulary.path:
                return vocabulary.resolve()
    return None


def check_vocabularies(tasks: Iterable[seqio.Task], vocabulary: Vocabulary) -> None:
    remedy = "Register it with output_features=pegasus_jax.output_features()."
    for task in tasks:
        for key in ("inputs", "targets"):
            require(key in task.output_features, f"Task {task.name} has no {key}. {remedy}")
            theirs = task.output_features[key].vocabulary
            require(
                isinstance(theirs, SeqioVocabulary),
                f"Task {task.name} encodes its {key} with a {type(theirs).__name__}, which is "
                f"another vocabulary: its ids are not laid out as PEGASUS's are. {remedy}",
            )
            require(
                theirs.resolve().digest == vocabulary.digest,
                f"Task {task.name} encodes its {key} with another vocabulary ({theirs.resolve()}) "
                f"than the run's ({vocabulary}). {remedy}",
            )
