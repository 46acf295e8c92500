"""evaluate, score and compare."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from pegasus_jax.api import settings
from pegasus_jax.api.keywords import Options, as_options, gin_options, with_keywords
from pegasus_jax.api.options import Bindings, CompareFlags, EvaluateFlags, GinFiles, Path
from pegasus_jax.errors import require
from pegasus_jax.evaluation.shown import Differences, Evaluation, RougeScores
from pegasus_jax.runtime.typed import DataTable, checking_arguments

if TYPE_CHECKING:
    from pegasus_jax.evaluation.comparison import OwnMetrics
    from pegasus_jax.evaluation.prediction_files import Places

System = Evaluation | Path | DataTable


@with_keywords
def evaluate(
    checkpoint: Path,
    *,
    gin_files: GinFiles = (),
    gin_bindings: Bindings = (),
    **flags: Unpack[EvaluateFlags],
) -> Evaluation:
    """Summarizes data that has references, and returns the dictionary of its scores.

    That also has the `predictions`, and `compare` takes it. `data` may be a list of dictionaries,
    a data frame, a Dataset or a DatasetDict. The keywords are the command's flags:
    """
    gin = gin_options(gin_files, gin_bindings)
    return evaluation(as_options(EvaluateFlags, flags, checkpoint=checkpoint, **gin))


@checking_arguments
def score(
    predictions: Iterable[str],
    references: Iterable[str | Sequence[str]],
    language: str | None = None,
    *,
    intervals: bool = False,
) -> RougeScores:
    """Mean ROUGE-1, -2, -L and -Lsum F1, from 0 to 100, and if asked for, their 95% intervals.

    A list in place of a reference holds several, and the best counts. With no language given it
    is English, unless most of the references' letters are outside a to z.
    """
    from pegasus_jax.metrics import rouge
    from pegasus_jax.text.window import require_list

    require_list(predictions, "predictions")
    require_list(references, "references")
    given = list(predictions), list(references), language
    return RougeScores(rouge.score(*given, with_intervals=intervals))


@with_keywords
def compare(*systems: System | Mapping[str, System], **flags: Unpack[CompareFlags]) -> Differences:
    """Sets each system against the first, with paired differences, intervals and p-values.

    A system is what `evaluate` returned, its folder, a file of predictions, or a table with
    `prediction` and `reference`. A dictionary of systems names them. The keywords are the flags:
    """
    from pegasus_jax.data.in_memory import saved

    named: list[tuple[str, Evaluation | str]] = []
    for each in systems:
        is_several = isinstance(each, Mapping) and not isinstance(each, Evaluation)
        for name, system in each.items() if is_several else [("", each)]:  # type: ignore[union-attr]
            if isinstance(system, str | os.PathLike):
                named.append((str(name) or os.fspath(system), os.fspath(system)))
            elif isinstance(system, Evaluation):
                named.append((str(name) or system.checkpoint, system))
            else:
                usual = f"system_{len(named) + 1}"
                named.append((str(name) or usual, saved(system, usual)))
    return differences(named, as_options(CompareFlags, flags))


def evaluation(options: Options) -> Evaluation:
    unfinished = None if options.overwrite else options.out
    checkpoint, run, load_writer = settings.open_model(options, unfinished)

    from pegasus_jax.evaluation import evaluator

    return evaluator.evaluate(
        checkpoint,
        load_writer,
        run.data,
        objective=run.objective,
        split=options.split,
        limit=options.limit,
        references=options.references,
        out=options.out or None,
        overwrite=bool(options.overwrite),
        allow_trained=bool(options.allow_trained),
        is_language_given="Data.language" in run.bound,
        checker=settings.open_checker(options, run),
    )


def scores_of_file(options: Options) -> dict[str, Any]:
    from pegasus_jax.evaluation import scores

    write_report, metrics = _report_writer(options, [options.file]), _own_metrics(options)
    given = scores.read_predictions(options.file, _places(options)).with_language(options.language)
    own = metrics(list(given.rows)) if metrics else {}
    if checker := settings.open_checker(options):
        given = given.checked_by(checker)
    scored = scores.score(given)
    source = scored.setup.source if scored.setup else options.file
    write_report(lambda report: report.render(scored, source, own))
    return scored.scores | ({"task_metrics": own} if own else {})


def differences(systems: Sequence[tuple[str, Evaluation | str]], options: Options) -> Differences:
    """Of the systems, each with its name."""
    from pegasus_jax.evaluation import comparison, scores

    write_report, metrics = _report_writer(options, [x for _, x in systems]), _own_metrics(options)
    given, places = dict[str, scores.Predictions](), _places(options)
    for number, (name, system) in enumerate(systems, 1):
        label = f"{name} ({number})" if name in given else name
        if isinstance(system, str):
            given[label] = scores.read_predictions(system, places, is_for_others=True)
        else:
            given[label] = system.given
    found = comparison.compare(given, options.language, settings.open_checker(options), metrics)
    write_report(lambda report: report.render_comparison(found))
    return Differences(found.as_json())


def _places(options: Options) -> "Places":
    from pegasus_jax.evaluation.prediction_files import Places

    return Places(
        tuple(options.references or ()),
        options.prediction_field,
        tuple(options.reference_field or ()),
        options.input_field,
        options.encoding,
    )


def _own_metrics(options: Options) -> "OwnMetrics | None":
    if options.task is None:
        require(not options.module, "--module is for a task's own metrics. Name it with --task.")
        return None

    from pegasus_jax.evaluation.task_metrics import metrics_of_task

    return metrics_of_task(options.task, options.module or ()).of_rows


def _report_writer(
    options: Options, inputs: Sequence[Any]
) -> Callable[[Callable[[Any], bytes]], None]:
    """Refuses a file in the way before anything is scored."""
    if not options.report:
        return lambda render: None

    from pegasus_jax.evaluation import report, results
    from pegasus_jax.runtime import paths
    from pegasus_jax.store.guard import require_ours

    file = paths.as_path(options.report)
    require_ours(file, results.is_report, "a report by pegasus-jax", "--report")

    def write(render: Callable[[Any], bytes]) -> None:
        paths.make_folder(file.parent)
        mode = paths.PRIVATE
        if all(isinstance(each, str) for each in inputs):
            sources = paths.expand([*inputs, *(options.references or ())])
            mode = paths.narrowest_mode(sources, file.parent)
        paths.write_bytes(file, render(report), mode=mode)

    return write
