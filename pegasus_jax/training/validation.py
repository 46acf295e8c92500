"""Scores weights on held-out examples, keeps the best, and ends a run that no longer improves."""

import contextlib
import itertools
import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from pegasus_jax.checkpoints.checkpoint import Description
from pegasus_jax.data.fingerprints import Fingerprints
from pegasus_jax.data.packing import Layout, pack_all
from pegasus_jax.data.seqio.bound import BoundTask, Counts
from pegasus_jax.data.stream.sampling import warn_of_suspect_records
from pegasus_jax.decoding.batches import BatchDecoder
from pegasus_jax.decoding.likelihood import BatchScorer
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.errors import Preempted, UserError, suggest
from pegasus_jax.evaluation.cases import Case, collect_cases, untrained
from pegasus_jax.evaluation.task_metrics import Outputs, TaskMetrics
from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.saved_checks import SavedChecks
from pegasus_jax.inference.writer import as_text
from pegasus_jax.loading.weights import load_weights
from pegasus_jax.metrics import rouge
from pegasus_jax.metrics.facts import unsupported_facts
from pegasus_jax.metrics.support import FACTS, SUPPORT
from pegasus_jax.model import lora
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.weights import Weights
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.store.origin import Origin
from pegasus_jax.training.config import VALIDATION_PREFIX, TrainingConfig
from pegasus_jax.training.judge import blended
from pegasus_jax.training.loop import Ballot, Callback, StepReport, stop_if_asked
from pegasus_jax.training.saving import Saving
from pegasus_jax.training.step import Metrics, make_loss_step

log = logging.getLogger(__name__)

Cases = Mapping[BoundTask, Sequence[Case]]
Scores = dict[str, float]  # Over all tasks by NAME, and in a mixture for each by TASK/NAME too.
Samples = dict[str, list[tuple[Case, str]]]  # Some cases of each task, with their summaries.

_DECODED_TOGETHER = 32
_RECORDS_FOR_A_LONG_ONE = 100
_MOST_READ = 10  # For each record that is wanted, where others turn out to be trained on.
_OUR_NAMES = ("loss", *rouge.ROUGE_TYPES, FACTS, SUPPORT)


def validation_cases(tasks: Sequence[BoundTask], count: int, trained_on: Fingerprints) -> Cases:
    """The same on every host, and whatever the mixture's weights, so that scores compare.

    Training passes over their documents, so a resumed run finds the same ones.
    """
    has_own_files = bool(tasks[0].data.validation_files)
    tasks = [each for each in tasks if "validation" in each.task.splits]
    if has_own_files:
        tasks = [task for task in tasks if task.seeks][:1]  # All of them read those files.
    found, left_out = {}, Counts()
    for task in tasks:
        share = math.ceil(count / len(tasks))
        is_choosy = any(objective.min_characters for objective in task.objectives)
        records = share * (_RECORDS_FOR_A_LONG_ONE if is_choosy else 1)
        read = itertools.islice(task.one_pass("validation", shuffle=True), _MOST_READ * records)
        outcomes = itertools.islice(untrained(task, read, trained_on, left_out), records)
        cases, counts = collect_cases(task, outcomes, share if is_choosy else None)
        if not (task.seeks and task.task.source.open("validation").is_held_out):
            warn_of_suspect_records(f"{task.name} (validation)", counts)
        if cases:
            found[task] = cases[:share]
    if left_out:
        log.warning(
            "%d validation records are left out, since this run or one before it trains on their "
            "documents.%s",
            left_out.total(),
            "" if found else " None is left to choose best/ by. Give other --validation-data.",
        )
    return found


class Validator:
    """Scores by loss, ROUGE, faithfulness and the tasks' own metrics."""

    def __init__(
        self,
        cases: Cases,
        about: Description,
        training: TrainingConfig,
        compute: ComputeConfig,
        layout: Layout,
        mesh: Mesh,
        *,
        has_rouge: bool,
        checker: Checker | None = None,
        saved: SavedChecks | None = None,
    ) -> None:
        """`layout` is of as many rows as go through the model at once."""
        self._cases, self._about, self.mesh = cases, about, mesh
        self._checker, self._saved = checker, saved
        self._has_rouge, self._samples = has_rouge, training.validation_samples
        self._metrics = {task: TaskMetrics(task, own) for task, own in cases.items()}
        layout = layout._replace(candidates=0)
        if not pattern_of(about.model).is_local:
            layout = layout._replace(pack=True, length_groups=1)
        self._batches = {
            task: list(pack_all((case.example for case in own), layout))
            for task, own in cases.items()
        }
        self._loss_step = make_loss_step(
            about.model, compute, mesh, layout.shorter_inputs, layout.pack
        )
        self._scorer = BatchScorer(about.model, compute, mesh, layout.rows)
        self._decoded = [t for t in cases if has_rouge or self._metrics[t].need_predictions]
        references = {task: [case.reference for case in own] for task, own in cases.items()}
        self._languages = {
            task: about.given_language or rouge.language_for(references[task]) for task in cases
        }
        settings: dict[str, Any] = {"languages": list(self._languages.values())}
        settings["metrics"] = [metrics.digest for metrics in self._metrics.values()]
        settings |= {"checker": checker.digest} if checker else {}
        if self._decoded:
            greedy = {"beam_size": 1, "temperature": 0.0} if training.greedy_validation else {}
            decoding = about.decoding_with(greedy)
            settings |= vars(decoding)
            # Each beam has logits of its own.
            rows = max(layout.rows, _DECODED_TOGETHER) // decoding.beam_size
            rows = min(max(rows, 1), max(map(len, cases.values())))
            prefix_length = None
            if about.run["min_length_gives_way"]:
                prefix_length = settings["prefix_length"] = self._decoded[0].window.prefix_length
            self._settings, ids = Settings.of(decoding, 1, prefix_length), about.vocabulary.ids
            self._decoder = BatchDecoder(about.model, compute, mesh, rows, about.input_length, ids)
            # Or a resumed run would round differently at its first validation.
            self._decoder.rows_in_use = self._decoder.rows
        scored = ([case.fingerprint, case.reference] for own in cases.values() for case in own)
        # Only scores with one measure compare.
        self.measure = Origin(data=digest(scored), settings=settings).digest
        for task in cases if has_rouge else ():
            rouge.warn_of_ignored_letters(references[task], self._languages[task])

    def names(self) -> Iterator[str]:
        """Of the scores. The tasks' own come last: only running their functions tells them."""
        usual = (name for name in _OUR_NAMES if name != SUPPORT or self._checker)
        ours = dict.fromkeys(usual if self._has_rouge else ["loss"], 0.0)
        yield from self._with_tasks(ours, dict.fromkeys(self._cases, ours))
        own = {task: _rehearsed(metrics) for task, metrics in self._metrics.items()}
        yield from self._with_tasks(_means(own), own)

    def __call__(self, weights: Weights) -> tuple[Scores, Samples]:
        """Raises Preempted if told to stop, which is asked before every batch."""
        sums = {task: list(self._loss_sums(weights, task)) for task in self._cases}
        written = {task: self._summaries(weights, task) for task in self._decoded}
        own = {task: self._own(weights, task, written.get(task, [])) for task in self._cases}
        shares = {
            task: self._shares(task, written[task]) for task in self._cases if self._has_rouge
        }

        def ours(tasks: Sequence[BoundTask]) -> Scores:
            def total(key: str) -> float:
                return sum(float(batch.get(key, 0)) for task in tasks for batch in sums[task])

            loss = total("loss_sum") / max(1, total("target_tokens"))
            loss += total("mlm_loss_sum") / max(1, total("mlm_tokens"))
            if not self._has_rouge:
                return {"loss": loss}
            pooled = {n: [x for t in tasks for x in shares[t][n]] for n in shares[tasks[0]]}
            return {"loss": loss, **rouge.mean_scores(pooled)}

        by_task = {task: ours([task]) | (own[task] or {}) for task in own}
        samples = {
            task.name: list(zip(self._cases[task], summaries[: self._samples], strict=False))
            for task, summaries in written.items()
        }
        scores = self._with_tasks(ours(list(self._cases)) | _means(own), by_task)
        return {name: x for name, x in scores.items() if not math.isnan(x)}, samples

    def _shares(self, task: BoundTask, summaries: list[str]) -> dict[str, list[float]]:
        """Each summary's scores, from 0 to 1."""
        cases, language = self._cases[task], self._languages[task]
        pairs = [(case.document, text) for case, text in zip(cases, summaries, strict=True)]
        shares = rouge.f1_per_example(summaries, [case.reference for case in cases], language)
        shares[FACTS] = [bool(unsupported_facts(text, whole, language)) for whole, text in pairs]
        if self._checker:
            shares[SUPPORT] = [
                x.support for x in self._checker.checks(pairs, language, self._saved)
            ]
        return shares

    def _with_tasks(self, overall: Scores, by_task: Mapping[BoundTask, Scores]) -> Scores:
        return overall | {
            f"{task.name}/{name}": value
            for task, scores in by_task.items()
            for name, value in scores.items()
            if len(self._cases) > 1
        }

    def _loss_sums(self, weights: Weights, task: BoundTask) -> Iterator[Metrics]:
        for batch in self._batches[task]:
            stop_if_asked()
            arrays = {key: hosts.spread_rows(rows, self.mesh) for key, rows in batch.items()}
            yield jax.device_get(self._loss_step(weights, arrays))

    def _summaries(self, weights: Weights, task: BoundTask) -> list[str]:
        summaries: dict[int, str] = {}
        inputs = [case.example.inputs for case in self._cases[task]]
        for decoded in self._decoder(self._decoder.lay_out(weights), inputs, self._settings):
            stop_if_asked()
            for index, each in decoded.items():
                summaries[index] = as_text(each.tokens_NL[0], self._settings, task.window)
        return [summaries[index] for index in range(len(summaries))]

    def _own(self, weights: Weights, task: BoundTask, summaries: list[str]) -> Scores | None:
        """From the first host, so that all agree even if a metric is not deterministic."""
        metrics = self._metrics[task]
        outputs = metrics.outputs(
            summaries, lambda pairs: self._scorer(weights, pairs, stop_if_asked)
        )
        return hosts.from_first(lambda: _scores_or_warning(metrics, outputs))


class Validation(Callback):
    """Scores the weights every so many steps and at the last, and acts on the scores."""

    def __init__(
        self,
        validator: Validator,
        training: TrainingConfig,
        saving: Saving,
        *,
        blends: bool = False,
    ) -> None:
        """If it `blends`, support counts beside ROUGE, as it does in ranking the candidates."""
        self._blends = blends
        self._validator, self._training, self._saving = validator, training, saving
        self._workdir, self._metric = saving.workdir, training.best_score
        if self._metric and self._metric not in validator.names():
            raise UserError(
                f"--best-metric is {self._metric!r}, which this run's validation does not give. "
                f"{suggest(self._metric, set(validator.names()))}"
            )

    def score_start(self, report: StepReport) -> None:
        """The weights of --init-from are the ones to beat."""
        if (merit := self._merit(self._score_step(report))) is not None:
            self._saving.save_if_best(report, merit, self._validator.measure)
            self._workdir.streak |= {"merit": merit, "stale": 0, "start": merit}

    def wants_pause(self, step: int) -> bool:
        return step % self._training.eval_every == 0

    def after_step(self, report: StepReport) -> None:
        is_due = report.is_last or report.is_overdue or self.wants_pause(report.step)
        if not (report.state and is_due):
            return
        scores = None
        if report.verdict < Ballot.STOP:
            with contextlib.suppress(Preempted):
                scores = self._score_step(report)
        if scores is None:
            report.is_unfinished, report.verdict = True, max(report.verdict, Ballot.STOP)
            return
        self._saving.guard.check_validation(report.step, scores.get("loss", math.nan))
        report.scores = {VALIDATION_PREFIX + name: value for name, value in scores.items()}
        if (merit := self._merit(scores)) is None:
            log.warning("Step %d has no %s, so it cannot be the best.", report.step, self._metric)
            return
        self._saving.save_if_best(report, merit, self._validator.measure)
        # Not a last step between the regular ones, so that an extended run equals a longer one.
        if self.wants_pause(report.step):
            self._count_streak(report, merit)
        start = self._workdir.streak.get("start")
        if report.is_last and start == max(self._workdir.merits.values()):
            log.warning(
                "Training did not improve on --init-from: no step scored better in validation than "
                "step 0. Try a lower --learning-rate, more data or more steps."
            )

    def _score_step(self, report: StepReport) -> Scores:
        with self._saving.clock("evaluating"):
            self._score_kept_again(report.step)
            weights = report.state["weights"]
            if adaptation := self._saving.describer.about.adaptation:
                weights = lora.merge(weights, report.state["adapter"], adaptation.lora)
            scores, report.samples = self._validator(weights)
        _show(report.step, scores)
        return scores

    def _score_kept_again(self, step: int) -> None:
        """Those that another measure scored, as before a change of Decoding."""
        measure, decoding = self._validator.measure, self._saving.describer.about.decoding
        for best in self._workdir.best_by_another(measure):
            log.info("Validation has changed, so %s is scored again.", best.path)
            scores, _ = self._validator(load_weights(best, self._validator.mesh))
            _show(best.about.step, scores)
            merit = self._merit(scores)
            self._workdir.replace_merit(
                best, -math.inf if merit is None else merit, measure, decoding
            )
        streak, merits = self._workdir.streak, self._workdir.merits
        if streak.get("measure") != measure:
            before = [merit for at, merit in merits.items() if at < step]
            if "merit" in streak and streak["merit"] not in before:
                streak |= {"merit": max(before, default=-math.inf), "stale": 0}
            streak |= {"measure": measure, "start": merits.get(0)}

    def _merit(self, scores: Scores) -> float | None:
        """Higher is better. By default the mean of ROUGE-1, -2 and -L, or else a low loss."""
        if not self._metric and "rouge1" in scores:
            closeness = sum(scores[f"rouge{kind}"] for kind in "12L") / 3
            return blended(closeness, scores[SUPPORT]) if self._blends else closeness
        name = self._metric or "loss"
        if name not in scores:
            return None
        return -scores[name] if self._training.prefers_low(name) else scores[name]

    def _count_streak(self, report: StepReport, merit: float) -> None:
        """By what is saved with each step, since after a kill `best` may be ahead of the run."""
        streak = self._workdir.streak
        is_better = merit > streak.get("merit", -math.inf)
        streak |= {"merit": merit, "stale": 0} if is_better else {"stale": streak["stale"] + 1}
        if self._training.is_out_of_patience(streak):
            report.is_last = True
            log.info(
                "Stopping at step %d: the last %d validation(s) brought no improvement.",
                *(report.step, streak["stale"]),
            )


def _show(step: int, scores: Scores) -> None:
    tasks = {name: name.partition("/")[0] for name in scores if "/" in name}
    for task, names in itertools.groupby(scores, tasks.get):
        listed = (f"{name.removeprefix(f'{task}/')} {scores[name]:.3f}" for name in names)
        of_task = f" of {task}" if task else ""
        log.info("step %d, validation%s: %s", step, of_task, ", ".join(listed))


def _rehearsed(metrics: TaskMetrics) -> Scores:
    return _numbers(hosts.from_first(lambda: metrics(metrics.perfect_outputs())))


def _scores_or_warning(metrics: TaskMetrics, outputs: Outputs) -> Scores | None:
    try:
        return _numbers(metrics(outputs))
    except UserError as error:  # A bug in a metric must not cost the steps since the last save.
        log.warning("%s Training goes on without this task's own metrics for this step.", error)
        return None


def _numbers(found: Mapping[str, Any]) -> Scores:
    """Under names that hide none of ours. None stands for a value that is not finite."""
    return {
        f"task_{name}" if name in _OUR_NAMES else name: math.nan if value is None else float(value)
        for name, value in found.items()
        if isinstance(value, int | float | None)
    }


def _means(by_task: Mapping[BoundTask, Scores | None]) -> Scores:
    """Of each metric, over the tasks that have it. Without one of them, steps would not compare."""
    found = [] if None in by_task.values() else list(filter(None, by_task.values()))
    names = dict.fromkeys(name for scores in found for name in scores)
    return {
        name: statistics.fmean(scores[name] for scores in found if name in scores) for name in names
    }
