"""Runs that train against what a summary invents."""

import math
import os
import signal
import statistics
from pathlib import Path

import pytest
import seqio
from rouge_score.rouge_scorer import RougeScorer

from pegasus_jax import Checker, Summarizer, register_summarization_task
from pegasus_jax.data.stream.stream import Stream
from pegasus_jax.inference.saved_checks import SavedChecks
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.training.config import TrainingConfig
from tests.jobs import metrics, outcome, run_job
from tests.texts import pairs, read_rows, write_rows

pytestmark = pytest.mark.medium

SOUND = list({row["document"]: row for row in pairs(30, seed=3)}.values())
INVENTED = [row | {"summary": "The zebra"} for row in SOUND[:6]]  # Of the same documents.
RANKING = ["--candidates", 4, "--gin.Calibration.diversity=3", "--rank-by", "support"]


@pytest.fixture
def start(micro, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", INVENTED + SOUND)
    return [
        *("finetune", "--init-from", micro.finetuned, "--data", data, "--target-length", 8),
        *("--validation-data", micro.held_out, "--batch-size", 8, "--steps", 6, "--eval-every", 3),
    ]


def test_unsupported_pairs_are_counted_listed_and_never_trained_on(
    start, literal, tmp_path, command, monkeypatch
):
    batches, take = [], Stream.__next__
    monkeypatch.setattr(Stream, "__next__", lambda x: batches.append(take(x)) or batches[-1])
    dropping = ["--drop-unsupported", "--checker", literal.name, "--gin.Data.pack=False"]
    err = command(*start, *dropping, "--workdir", tmp_path / "run").err
    assert f"6 of {len(SOUND) + 6} pairs" in err
    listed = read_rows(tmp_path / "run/unsupported.jsonl")
    assert [(row["reference"], row["support"]) for row in listed] == [("The zebra", 0.3)] * 6
    decode = open_checkpoint(tmp_path / "run").about.vocabulary.decode
    seen = {decode(ids) for batch, _ in batches for ids in batch["targets"]}
    assert seen == {row["summary"] for row in SOUND}
    assert "validation_support" not in metrics(tmp_path / "run")[-1]

    (tmp_path / "run/unsupported.jsonl").write_text("")
    more = ["--workdir", tmp_path / "run", "--steps", 7]
    assert "Put it back" in command(*start, *dropping, *more, status=2).err


def test_candidates_are_ranked_by_support_and_closeness_together(
    start, literal, tmp_path, command, monkeypatch
):
    checked, check = [], Checker._checked
    monkeypatch.setattr(Checker, "_checked", lambda *x: checked.extend(x[1]) or check(*x))
    given = [*start, *RANKING, "--drop-unsupported", "--checker", literal.name]
    command(*given, "--workdir", tmp_path / "run")
    saved = {row["check"] for row in read_rows(tmp_path / "run/checks.jsonl")}
    assert len(checked) == len(saved)  # So no summary was checked twice.
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    checker = Checker(literal.name)
    for pair, row in zip(SOUND, read_rows(tmp_path / "run/candidates.jsonl"), strict=True):
        supports = checker.support([pair["document"]] * len(row["summaries"]), row["summaries"])
        found = (scorer.score(pair["summary"], text).values() for text in row["summaries"])
        close = [statistics.fmean(x.fmeasure for x in each) for each in found]
        expected = [100 * math.sqrt(a * b) for a, b in zip(close, supports, strict=True)]
        assert row["scores"] == pytest.approx(expected)


def test_validation_gives_the_new_scores_and_chooses_by_them(
    micro, start, literal, tmp_path, command
):
    checking = ["--checker", literal.name]
    command(*start, "--best-metric", "support", *checking, "--workdir", tmp_path / "a")
    last = metrics(tmp_path / "a")[-1]
    evaluating = ["evaluate", "--checkpoint", tmp_path / "a", "--data", micro.held_out, "--json"]
    scores = command(*evaluating, *checking).json
    for name in "support", "unsupported_facts":
        assert last[f"validation_{name}"] == pytest.approx(scores[name])
    assert open_checkpoint(tmp_path / "a/best").about.run["merit"] >= last["validation_support"]


def test_fewer_unsupported_facts_are_better():
    training = TrainingConfig(best_metric="unsupported_facts")
    assert all(map(training.prefers_low, ["unsupported_facts", "news/unsupported_facts"]))
    assert not training.prefers_low("support")


def test_stops_while_checking_and_training_change_nothing(
    start, literal, tmp_path, command, at_step, monkeypatch
):
    given = [*start, *RANKING, "--drop-unsupported", "--checker", literal.name, "--workdir"]
    command(*given, tmp_path / "whole")
    asked, literal.asked = literal.asked, []
    add = SavedChecks.add
    monkeypatch.setattr(
        SavedChecks, "add", lambda *x: (add(*x), os.kill(os.getpid(), signal.SIGTERM))
    )
    command(*given, tmp_path / "stopped", status=75)
    monkeypatch.undo()
    at_step(5, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    command(*given, tmp_path / "stopped", status=75)
    command(*given, tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
    assert literal.asked == asked


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["finetune", "--drop-unsupported", "--target-field", "other"], "nothing would be left"),
        (["finetune", "--eval-every", 0], "--checker alone"),
        (["pretrain"], "only in `finetune`"),
    ],
)
def test_what_cannot_be_followed_is_refused(micro, literal, tmp_path, command, flags, message):
    data = write_rows(tmp_path / "a.jsonl", [row | {"other": "A zebra"} for row in SOUND])
    given = ["--init-from", micro.finetuned, "--data", data, "--checker", literal.name]
    assert message in command(*flags, *given, "--workdir", tmp_path / "run", status=2).err


def borrowed(targets, predictions, documents):
    both = zip(predictions, documents, strict=True)
    return {"borrowed": statistics.fmean(len(x) + whole.count(x[-3:]) for x, whole in both)}


def test_a_metric_gets_the_documents_everywhere(micro, start, tmp_path, command):
    splits = {"train": start[start.index("--data") + 1], "validation": micro.held_out}
    register_summarization_task("borrowing", splits, metric_fns=[borrowed])
    try:
        own = ["--task", "borrowing"]
        command(*start, *own, *RANKING[:-1], "borrowed", "--workdir", tmp_path / "run")
        out = ["--out", tmp_path / "scored", "--json"]
        scores = command("evaluate", "--checkpoint", tmp_path / "run", *own, *out).json
        again = command("score", tmp_path / "scored", *own, "--json").json
        compared = command("compare", *[tmp_path / "scored"] * 2, *own, "--json").json
    finally:
        seqio.TaskRegistry.remove("borrowing")
    texts = [row["document"] for row in read_rows(Path(micro.held_out))]
    expected = borrowed(None, Summarizer(tmp_path / "run").summarize(texts), texts)["borrowed"]
    assert scores["task_metrics"] == again["task_metrics"] == {"borrowed": pytest.approx(expected)}
    assert metrics(tmp_path / "run")[-1]["validation_borrowed"] == pytest.approx(expected)
    assert min(compared["task_borrowed"]["scores"].values()) == pytest.approx(expected)
    row = read_rows(tmp_path / "run/candidates.jsonl")[0]
    each = (borrowed(None, [x], [SOUND[0]["document"]])["borrowed"] for x in row["summaries"])
    assert row["scores"] == list(each)


@pytest.mark.slow
def test_two_hosts_rank_as_one_does(start, small_checker, tmp_path, command):
    given = [*start, *RANKING, "--checker", small_checker, "--workdir"]
    command(*given, tmp_path / "one")
    results = run_job([*given, tmp_path / "two"], processes=2)
    assert [each.status for each in results] == [0, 0], results[0].err
    one, two = (read_rows(tmp_path / name / "candidates.jsonl") for name in ("one", "two"))
    for ours, theirs in zip(one, two, strict=True):
        assert sorted(ours["scores"]) == pytest.approx(sorted(theirs["scores"]), rel=1e-3)
