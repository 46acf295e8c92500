"""Summarizes every example of a split once, saves the summaries as they come, and scores them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask, TaskSettings, narrowest_mode
from pegasus_jax.errors import require
from pegasus_jax.evaluation import report, results
from pegasus_jax.evaluation.cases import Case, data_to_score, load_cases, skipped
from pegasus_jax.evaluation.results import Prediction, Results, Setup
from pegasus_jax.evaluation.scores import Predictions, Scored, score
from pegasus_jax.evaluation.shown import Evaluation
from pegasus_jax.evaluation.task_metrics import TaskMetrics
from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.job_folder import HeldWeights
from pegasus_jax.inference.resuming import summarize_rest
from pegasus_jax.inference.saved_checks import SavedChecks
from pegasus_jax.inference.writer import Result, Writer
from pegasus_jax.metrics import rouge
from pegasus_jax.runtime import hosts, paths, stop
from pegasus_jax.text.window import Input
from pegasus_jax.text.words import language_code


def evaluate(
    checkpoint: Checkpoint,
    load_writer: Callable[[], Writer],
    data: DataConfig,
    *,
    objective: ObjectiveConfig | None = None,
    split: str | None = None,
    limit: int | None = None,
    references: Literal["raw", "cut"] = "raw",
    out: paths.PathLike | None = None,
    overwrite: bool = False,
    allow_trained: bool = False,
    is_language_given: bool = False,
    checker: Checker | None = None,
) -> Evaluation:
    """The scores. With `out` it goes on from what that folder holds, and leaves a report there.

    All hosts must call it. The writer loads once the data is read.
    A mixture's tasks are scored apart, each in a folder of its own, and returned under "tasks".
    """
    language, about = language_code(data.language), checkpoint.about
    folder = None if out is None else paths.as_path(out)
    _results_in(folder)
    given_files = data.files
    data, split = hosts.together(
        lambda: data_to_score(data, split, about, allow_trained=allow_trained)
    )
    settings = TaskSettings(data, objective or ObjectiveConfig(), about.vocabulary)
    tasks = registry.find_tasks(settings, pairs=True)
    registry.check_vocabularies(tasks, about.vocabulary)
    is_mixture, held = len(tasks) > 1, HeldWeights(folder) if folder else None

    def prepare(task: BoundTask) -> tuple[list[Case], Setup, Results | None]:
        """The Setup lacks the writer's dtype, decoding settings and rules."""
        saved = _results_in(folder / task.name if folder and is_mixture else folder)
        splits = hosts.together(lambda: task.task.splits)
        chosen = split or ("test" if "test" in splits else "validation")
        cases, counts = hosts.together(lambda: load_cases(task, chosen, limit, about.documents))
        trained_on = [case.index for case in cases if case.fingerprint in about.documents]
        require(
            allow_trained or 2 * len(trained_on) <= len(cases),
            f"{checkpoint.name} was fine-tuned on {len(trained_on):,} of these {len(cases):,} "
            "documents, so its scores on them would say little. Give data that it has not seen, "
            "or --split validation for what its run held out. --allow-trained scores them anyway.",
        )
        data_digest = results.digest_rows(cases)
        require(
            len(set(hosts.gather(data_digest))) == 1,
            "The hosts read different examples. Give them the same files, and a task whose "
            "order is fixed.",
        )
        decided = rouge.language_for((case.reference for case in cases), language)
        if references == "cut":
            decode = about.vocabulary.decode
            cases = [
                dataclasses.replace(case, reference=decode(case.example.targets).strip())
                for case in cases
            ]
        setup = Setup(
            checkpoint=checkpoint.name,
            step=about.step,
            task=task.name,
            files=_files(given_files or data.sources.get(task.name, ()), data, chosen),
            split=chosen,
            limit=limit if len(cases) == limit else None,
            examples=len(cases),
            skipped=skipped(counts),
            inputs_cut=sum(case.example.inputs_cut for case in cases),
            inputs_condensed=sum(case.example.inputs_condensed for case in cases),
            language=language if is_language_given else decided,
            references=references,
            target_length=task.data.target_length,
            rows=results.digest_rows(cases),
            model=checkpoint.digest,
            data=data_digest,
            input_length=task.data.input_length,
            dtype="",
            decoding={},
            trained_on=trained_on,
        )
        if saved:
            saved.journal.mode = narrowest_mode([task], saved.path)
        hosts.from_first(lambda: saved and leases.enter_context(saved.lease.held()))
        return cases, setup, saved

    def finish(task: BoundTask, cases: list[Case], setup: Setup, saved: Results | None) -> Any:
        writer.go_on_from(
            lambda: saved.earlier_origin(checkpoint) if saved and not overwrite else None
        )
        # The language finds the sentences. Otherwise it changes only the scores.
        rules = writer.rules | ({"language": data.language} if setup.inputs_condensed else {})
        decoding = vars(writer.decoding)
        setup = dataclasses.replace(setup, dtype=writer.dtype, decoding=decoding, rules=rules)
        earlier = hosts.from_first(
            lambda: saved.resume(setup, cases, checkpoint, overwrite=overwrite) if saved else []
        )
        if held and len(earlier) < len(cases):
            hosts.from_first(lambda: held.hold(checkpoint))
        rows = _predict(writer, cases, earlier, setup, saved)
        metrics, predictions = TaskMetrics(task, cases), [row.prediction for row in rows]
        outputs = metrics.outputs(predictions, writer.log_likelihood_ids)
        given = Predictions(rows, setup.language, setup)
        if checker:
            checks = hosts.together(
                lambda: SavedChecks(saved.path, saved.journal.mode) if saved else None
            )
            with stop.listening():
                given = given.checked_by(checker, checks)
        scored = hosts.together(lambda: score(given) if hosts.is_first() else None)
        scores = hosts.from_first(lambda: scored and _scores(scored, metrics(outputs), saved))
        return Evaluation(scores, checkpoint.name, given, scored)

    with contextlib.ExitStack() as leases:
        # Whatever the data gives cause to refuse is refused before the first task is decoded.
        prepared = {task.name: (task, *prepare(task)) for task in tasks}
        writer = load_writer()
        scores = {name: finish(*parts) for name, parts in prepared.items()}
        if held:
            hosts.from_first(held.release)
    return Evaluation({"tasks": scores}, checkpoint.name) if is_mixture else scores[tasks[0].name]


def _results_in(folder: paths.Path | None) -> Results | None:
    """For the first host alone. All refuse a folder that has another's files in the way."""
    saved = Results(folder) if folder and hosts.is_first() else None
    hosts.together(lambda: saved and saved.check_ours())
    return saved


def _files(location: Any, data: DataConfig, split: str) -> list[str]:
    """Those that the user gave for the split in place of the task's own."""
    name = split.partition("[")[0]
    if name == "validation" and data.validation_files:
        location = data.validation_files
    elif isinstance(location, dict):
        location = location.get(name) or location["train"]
    return [location] if isinstance(location, str) else list(map(str, location))


def _predict(
    writer: Writer, cases: Sequence[Case], earlier: list[str], setup: Setup, saved: Results | None
) -> list[Prediction]:
    rows: list[Prediction] = []

    def add(summaries: Iterable[str]) -> None:
        for case, summary in zip(cases[len(rows) :], summaries, strict=False):
            rows.append(Prediction(case.index, summary, case.reference, case.document))

    def ids_from(start: int) -> Iterator[Input]:
        return (Input(case.example.inputs) for case in cases[start:])  # Cuts were told already.

    def save(new: list[Result]) -> None:
        is_first_group = len(rows) == len(earlier)
        add(result.summary for result in new)
        if saved and is_first_group:
            saved.rewrite(setup, rows)
        elif saved:
            saved.save(list(map(vars, rows[saved.saved :])))

    add(earlier)
    summarize_rest(writer, ids_from, len(rows), len(cases), save, saved.journal if saved else None)
    # In one piece on Cloud Storage too, and before any metric can fail.
    hosts.from_first(lambda: saved.rewrite(setup, rows) if saved else None)
    return rows


def _scores(scored: Scored, own: dict[str, Any], saved: Results | None) -> dict[str, Any]:
    scores = scored.scores | {"task_metrics": own} if own else scored.scores
    if saved and scored.setup:
        saved.finish(scores, report.render(scored, scored.setup.source, own))
    return scores
