"""From the data settings to SeqIO tasks and their rates."""

import copy
import dataclasses
import importlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Iterable, Sequence
from typing import Any

import seqio

from pegasus_jax.data.config import DataConfig, module_file
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.seqio.bound import BoundTask, TaskSettings
from pegasus_jax.data.seqio.replaying import ReplayingTask
from pegasus_jax.data.seqio.seeking import SeekingTask
from pegasus_jax.data.seqio.source import Supply
from pegasus_jax.data.seqio.tasks import is_ours, make_task
from pegasus_jax.data.seqio.vocabulary import SeqioVocabulary, difference, lending
from pegasus_jax.errors import UserError, require, suggest
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import stable_hash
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
    file = module_file(module)
    if not paths.is_remote(file):
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # Last, so that its neighbours hide no library.
        importlib.invalidate_caches()
        spec = file.stem.isidentifier() and importlib.util.find_spec(file.stem)
        if spec and spec.origin == str(file):  # A neighbour that imports it gets this one copy.
            importlib.import_module(file.stem)
            return
    name = f"pegasus_user_tasks_{stable_hash(str(file))}"
    if name not in sys.modules:
        code = compile(paths.read_bytes(file), str(file), "exec")
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__file__ = str(file)
        try:
            exec(code, vars(sys.modules[name]))  # Not importlib, which cannot read gs://.
        except BaseException:
            del sys.modules[name]
            raise


def registered_names() -> list[str]:
    return sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])


def describe(name: str) -> tuple[str, str]:
    """A registered task's or mixture's kind and source, without reading it."""
    provider = seqio.get_mixture_or_task(name)
    if isinstance(provider, seqio.Mixture):
        return "mixture", " + ".join(task.name for task in provider.tasks)
    task = bind(provider, TaskSettings())
    if not task.seeks:
        return "SeqIO task", type(provider.source).__name__
    kind = "pre-training" if task.makes_gaps else "summarization"
    return kind, str(provider.source.registered_supply.location)


def bind(task: seqio.Task, settings: TaskSettings) -> BoundTask:
    """Other preprocessors than ours may keep state, so only the task that we made can seek."""
    return (SeekingTask if is_ours(task) else ReplayingTask)(task, settings)


def rebind(task: BoundTask, **changes: Any) -> BoundTask:
    return bind(task.registered, dataclasses.replace(task.settings, **changes))


def find_tasks(settings: TaskSettings, *, pairs: bool) -> list[BoundTask]:
    """The tasks that the settings name. Unregistered files hold pairs, or else documents."""
    data = settings.data
    with lending(SeqioVocabulary(settings.vocabulary or data.vocab)):
        import_tasks(data.modules)
    tasks = [bind(task, settings) for task in _named_tasks(data, pairs)]
    require(bool(tasks), "No data is given. Pass --data FILE or --task NAME.")
    names = [task.name for task in tasks]
    require(
        not data.mixture or sorted(data.mixture) == sorted(names),
        f"Data.mixture weighs {', '.join(data.mixture)}, but the run's tasks are "
        f"{', '.join(names)}. Give each of those a weight.",
    )
    takes_files = [task.name for task in tasks if task.seeks]
    require(
        not (data.task and data.files) or takes_files == [data.task],
        f"--data cannot replace the source of {data.task}. Pass --task or --data alone, or "
        "give a mixture's tasks their files in Data.sources.",
    )
    for name in data.sources:
        require(
            name in takes_files,
            f"Data.sources names {name!r}, which this run would not read. Remove it, or add it "
            "to Data.mixture. Files can be given for: "
            f"{', '.join(takes_files) or 'no task of this run'}.",
        )
    return tasks


def _named_tasks(data: DataConfig, pairs: bool) -> list[seqio.Task]:
    def member(name: str) -> seqio.Task:
        if name in seqio.TaskRegistry.names():
            return seqio.TaskRegistry.get(name)
        require(
            name in data.sources,
            f"Data.mixture names {name!r}, which is neither a task nor in Data.sources. "
            f"{suggest(name, [*seqio.TaskRegistry.names(), *data.sources])}",
        )
        return make_task(name, Supply(data.sources[name]), pairs=pairs)

    if data.task:
        require(
            data.task in registered_names(),
            f"There is no task {data.task!r}. {suggest(data.task, registered_names())} "
            "`pegasus-jax tasks` lists them, and --module FILE imports your own.",
        )
        return list(map(_latest, seqio.get_subtasks(seqio.get_mixture_or_task(data.task))))
    if data.files:
        return [make_task(FILES_TASK, Supply(data.files), pairs=pairs)]
    return [member(name) for name in sorted(data.mixture or data.sources)]


def _latest(task: seqio.Task) -> seqio.Task:
    """A mixture keeps the tasks that it was made with, though one may have been replaced."""
    return seqio.TaskRegistry.get(task.name) if is_ours(task) else task


def mixing_rates(tasks: Sequence[BoundTask]) -> dict[BoundTask, float]:
    """Data.mixture's weights, else the registered mixture's, else the tasks' sizes."""
    data = tasks[0].data
    names = [task.name for task in tasks]
    if data.mixture:
        rates = [data.mixture[name] for name in names]
    elif len(tasks) == 1:
        rates = [1.0]
    elif data.task:
        # A rate may be a function of its task, at any depth, and must get the bound one.
        mixture, bound = seqio.MixtureRegistry.get(data.task), {x.name: x.task for x in tasks}
        mixture = copy.deepcopy(mixture, {id(each): bound[each.name] for each in mixture.tasks})
        with lending(tasks[0].vocabulary):
            rates = [mixture.get_rate(each.task) for each in tasks]
    else:
        rates = [each.task.num_input_examples(data.train_split) for each in tasks]
    require(sum(rates) > 0, f"The tasks {', '.join(names)} are empty or have no weight.")
    return {task: rate / sum(rates) for task, rate in zip(tasks, rates, strict=True)}


def batch_layout(tasks: Sequence[BoundTask], rows: int) -> Layout:
    data, objective = tasks[0].data, tasks[0].settings.objective
    makes_gaps = [task.makes_gaps for task in tasks]
    has_targets = objective.strategy is not None or not all(makes_gaps)
    return Layout(
        rows=rows,
        input_length=data.input_length,
        target_length=data.target_length if has_targets else 0,
        pack=data.pack,
        mlm=objective.mlm_rate > 0 and any(makes_gaps),
        length_groups=data.length_groups,
    )


def check_vocabularies(tasks: Iterable[BoundTask], vocabulary: Vocabulary) -> None:
    remedy = "Register it with output_features=pegasus_jax.output_features()."
    for task in (each.registered for each in tasks):
        for key in ("inputs", "targets"):
            require(key in task.output_features, f"Task {task.name} has no {key}. {remedy}")
            theirs = task.output_features[key].vocabulary
            if isinstance(theirs, seqio.SentencePieceVocabulary):
                cause = difference(theirs, vocabulary)
                require(
                    not cause,
                    f"Task {task.name} encodes its {key} with a SentencePieceVocabulary, which is "
                    f"another vocabulary: {cause}. {remedy}",
                )
                continue
            require(
                isinstance(theirs, SeqioVocabulary),
                f"Task {task.name} encodes its {key} with a {type(theirs).__name__}, which is "
                f"another vocabulary: its ids are not laid out as the model's are. {remedy}",
            )
            used = theirs.resolve() if theirs.path else vocabulary
            require(
                used.encodes_like(vocabulary),
                f"Task {task.name} encodes its {key} with another vocabulary ({used}) "
                f"than the run's ({vocabulary}). {remedy}",
            )
