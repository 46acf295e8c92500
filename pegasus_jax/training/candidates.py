"""Calibration's candidates: written once into the work directory, and added to each batch.

They are found by their example's ids, so any task serves, in any order and on any host.
"""

import hashlib
import itertools
import json
import logging
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, Any

import numpy as np

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.packing import Batch, example_key
from pegasus_jax.data.readers.index import heeding_a_stop
from pegasus_jax.data.seqio.bound import BoundTask, narrowest_mode
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import require
from pegasus_jax.evaluation.cases import Case
from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.job_folder import JobFolder
from pegasus_jax.inference.resuming import summarize_rest
from pegasus_jax.inference.saved_checks import open_checks
from pegasus_jax.inference.writer import Result, Writer
from pegasus_jax.metrics import rouge
from pegasus_jax.model.config import CalibrationConfig
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.store.origin import Origin
from pegasus_jax.text.vocabulary import Vocabulary, cut_and_end
from pegasus_jax.text.window import Input
from pegasus_jax.training.config import TrainingConfig
from pegasus_jax.training.examples import not_repeatable, training_cases
from pegasus_jax.training.judge import Judge
from pegasus_jax.training.workdir import WorkDirectory

log = logging.getLogger(__name__)

FILE = "candidates.jsonl"
_RULES = "min_length", "no_repeat_ngram_size", "repetition_penalty", "force_start", "force_end"


def check_calibration(
    tasks: Sequence[BoundTask], source: Checkpoint | None, given_minimum: int, length: int
) -> None:
    for task in tasks:
        require(
            not task.objectives,
            f"{task.name} is a pre-training task, and has no summaries to rank by. Leave it out "
            "of the mixture to calibrate.",
        )
    require(
        not source or source.about.decoder_trained,
        "--init-from was trained by MLM alone, so it cannot write candidates. Fine-tune it first.",
    )
    require(
        given_minimum <= length,
        f"Candidates are cut at {length} tokens, but Decoding.min_length is {given_minimum}. "
        "Lower that, or raise --target-length.",
    )


def check_directions(config: CalibrationConfig, training: TrainingConfig) -> None:
    if (name := training.best_score) == config.rank_by:
        require(
            config.lower_is_better == training.prefers_low(name),
            f"--rank-by and --best-metric are both {name}, but one takes lower for better and the "
            "other higher. Give Calibration.lower_is_better and Training.lower_is_better the "
            "same value.",
        )


def check_no_candidates(workdir: paths.Path) -> None:
    """Until its first save a run has no settings to resume with, and decoding may take hours."""
    require(
        not paths.exists(candidates_folder(workdir).path),
        f"{workdir} holds the candidates of a calibration that has not saved a step yet. To "
        "resume it, give its whole command again, with --candidates. Or choose a new --workdir.",
    )


def candidates_folder(workdir: paths.Path) -> JobFolder:
    """It holds the weights that write the candidates, which training then starts from."""
    return JobFolder(workdir / FILE, "--workdir")


def candidate_search(config: CalibrationConfig, run: DecodingConfig, length: int) -> DecodingConfig:
    """In place of the checkpoint's settings. Only the run's rules carry over."""
    rules = {name: getattr(run, name) for name in _RULES}
    longest = min(run.max_length or length, length)
    # A row's last place is the end id's. A token there would be ranked, but not trained on.
    rules["force_end"] |= longest == length
    rules["min_length"] = min(run.min_length, longest)
    return DecodingConfig(
        **rules,
        max_length=longest,
        beam_size=1 if config.diversity else config.candidates,
        diversity=config.diversity,
    )


def write_candidates(
    source: Checkpoint,
    load_writer: Callable[[], Writer],
    tasks: Sequence[BoundTask],
    config: CalibrationConfig,
    dtype: str,
    language: str | None,
    workdir: WorkDirectory,
    checker: Checker | None,
    left_out: Collection[str],
) -> None:
    """Goes on from where an earlier start ended. All hosts call it, and only the first reads.

    With a `checker` they are ranked by support. `left_out` has the keys of examples to pass over.
    """
    folder = candidates_folder(workdir.path)
    folder.lease = workdir.lease  # It lies inside what the run holds.
    examples: dict[str, tuple[Case, Judge]] = {}
    supports: dict[str, list[float]] = {}

    def read() -> tuple[str, int]:
        for task in tasks:
            own = _examples_of(task, config.rank_by, language, checker.digest if checker else None)
            examples.update({key: each for key, each in own.items() if key not in left_out})
        return digest([key, case.reference] for key, (case, _) in examples.items()), len(examples)

    def ids_from(start: int) -> Iterator[Input]:
        rest = itertools.islice(examples.values(), start, None)
        return (Input(case.example.inputs) for case, _ in rest)  # Cuts were told already.

    def scored(key: str, summaries: list[str]) -> dict[str, Any]:
        case, judge = examples[key]
        row: dict[str, Any] = {"example": key, "reference": case.reference, "summaries": summaries}
        if checker and key not in supports:  # They are checked once all are written.
            return row
        return row | {
            "scores": judge(case, summaries, supports.get(key, ())),
            "judge": judge.digest,
        }

    def save(results: list[Result]) -> None:
        if hosts.is_first():
            pairs = zip(results, unsaved, strict=False)
            folder.save([scored(key, _summaries(result)) for result, key in pairs])

    def is_current(row: dict[str, Any]) -> bool:
        return row.get("judge") == examples[row["example"]][1].digest

    def begin() -> int | None:
        mode = narrowest_mode(tasks, workdir.path)
        if (done := folder.begin(origin, source, mode)) is not None:
            return done
        lines = paths.read_bytes(folder.out).splitlines(keepends=True)
        if all(map(is_current, map(json.loads, lines))):
            return None
        log.info("The candidates were scored by other settings, and are scored again.")
        folder.reopen(lines)
        return folder.begin(origin, source, mode)

    def check(checker: Checker) -> None:
        saved = hosts.together(lambda: open_checks(workdir.path, folder.journal.mode))
        rows = hosts.together(lambda: [*folder.saved_rows()] if hosts.is_first() else [])
        written = [(row["example"], text) for row in rows for text in row["summaries"]]
        spoken = {key: judge.language for key, (_, judge) in examples.items()}
        for each in hosts.from_first(lambda: sorted(set(spoken.values()))):
            own = [pair for pair in written if spoken[pair[0]] == each]
            pairs = ((examples[key][0].document, text) for key, text in own)
            found = [x.support for x in checker.checks(pairs, each, saved, len(own))]
            for (key, _), support in zip(own, found, strict=False):
                supports.setdefault(key, []).append(support)

    def write(file: IO[bytes]) -> None:
        for row in heeding_a_stop(folder.saved_rows()):
            if not is_current(row):
                row |= scored(row["example"], row["summaries"])
            file.write(json.dumps(row).encode() + b"\n")

    (data, total), writer = hosts.from_first(read), load_writer()
    writer.go_on_from(lambda: folder.earlier_origin(source))
    settings = {"candidates": config.candidates, "dtype": dtype} | vars(writer.decoding)
    origin = Origin(source.digest, data, settings | writer.rules)
    if (done := hosts.from_first(begin)) is None:
        return
    log.info(f"Writing {config.candidates} candidates each for {total:,} examples; {done:,} done.")
    unsaved = itertools.islice(examples, done, None)
    summarize_rest(writer, ids_from, done, total, save, folder.journal)
    if checker:
        check(checker)
    hosts.from_first(lambda: folder.finish(write))


class Candidates:
    """Every host holds the whole file."""

    def __init__(
        self,
        workdir: paths.Path,
        config: CalibrationConfig,
        vocabulary: Vocabulary,
        resumed: Checkpoint | None,
    ) -> None:
        file, self._vocabulary = workdir / FILE, vocabulary
        content = paths.read_bytes(file) if paths.exists(file) else b""
        self.digest = hashlib.sha256(content).hexdigest()
        require(
            not resumed or resumed.about.run["candidates"] == self.digest,
            f"{file} is missing, or is not what this run has trained on. Put it back, or start "
            "a new --workdir with --init-from this one.",
        )
        self._sign = -1 if config.lower_is_better else 1
        self._rows = {row["example"]: row for row in map(json.loads, content.splitlines())}
        if not resumed:
            self._report()

    def added_to(self, batch: Batch) -> Batch:
        """Fills in the arrays that model/ranking.py describes."""
        rows, length = batch["targets"].shape
        ids_BNT = batch["target_candidates"].reshape(rows, -1, length)
        opening = np.array(self._vocabulary.ids.opening, np.int32)  # Which empty text is not given.
        for at, pair in enumerate(zip(batch["inputs"], batch["targets"], strict=True)):
            key = example_key(*pair)
            require(key in self._rows, not_repeatable("A task of this run", "calibrate"))
            row = self._rows[key]
            merits_N = self._sign * np.array(row["scores"])
            batch["target_ranks"][at, : len(merits_N)] = 1 + (merits_N > merits_N[:, None]).sum(1)
            for place, ids in enumerate(self._vocabulary.encode_all(row["summaries"])):
                ended = cut_and_end(ids if len(ids) else opening, length)
                ids_BNT[at, place, : len(ended)] = ended
        return batch

    def _report(self) -> None:
        scores = [row["scores"] for row in self._rows.values()]
        ranked = sum(len(set(each)) > 1 for each in scores)
        require(
            ranked > 0,
            "The candidates of every example have equal scores, so there is nothing to rank. "
            "Fine-tune the model first, or give another --rank-by.",
        )
        first = statistics.fmean(each[0] for each in scores)
        best = statistics.fmean(max(each, key=lambda x: self._sign * x) for each in scores)
        log.info(
            f"Candidates: {statistics.fmean(map(len, scores)):.1f} different ones an example, and "
            f"{ranked / len(scores):.0%} of the examples have some to rank. The first choice "
            f"scores {first:.2f}, and the best {best:.2f}."
        )


def _examples_of(
    task: BoundTask, metric: str | None, language: str | None, checker: str | None
) -> dict[str, tuple[Case, Judge]]:
    """The cheap checks come here, before hours of decoding."""
    found = training_cases(task, "calibrate")
    cases = list(found.values())
    language = language or rouge.language_for(case.reference for case in cases)
    judge = Judge(task, metric, language, checker)
    for case in cases[:1]:
        judge(case, [case.reference])
    return {key: (case, judge) for key, case in found.items()}


def _summaries(result: Result) -> list[str]:
    return list(dict.fromkeys(candidate.summary for candidate in result.n_best))
