"""The programs in examples/, run as a user would."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from pegasus_jax import Summarizer
from tests.jobs import metrics, run_job
from tests.texts import documents, pairs, read_rows, write_rows

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(micro, vocab_file, tmp_path):
    """Runs the command in an example's docstring, with more flags."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    given = {"train.jsonl": micro.pairs, "validation.jsonl": micro.held_out}
    for name, file in (given | {"spiece.model": vocab_file}).items():
        shutil.copy(file, tmp_path / name)

    def run(name, *more):
        line = re.search(r'(?s)pegasus-jax (.*?)"""', (EXAMPLES / name).read_text())[1]
        return job(*shlex.split(line.replace("\\\n", "")), *micro.rows, *more)

    def job(*arguments):
        (result,) = run_job(arguments, folders=[tmp_path])
        assert result.status == 0, result.err
        return result

    run.job = job
    return run


def test_the_own_loop_is_short_and_has_the_losses_of_finetune(micro, tmp_path, command):
    program = EXAMPLES / "own_loop.py"
    assert len(program.read_text().splitlines()) <= 40
    arguments = [micro.pretrained, micro.pairs, tmp_path / "own", 12]
    (result,) = run_job(arguments, devices=2, program=[program])
    assert result.status == 0, result.err

    command(
        *("finetune", "--workdir", tmp_path / "run", "--init-from", micro.pretrained),
        *("--data", micro.pairs, "--steps", 12, "--eval-every", 0, "--batch-size", 8),
        *("--input-length", 128, "--target-length", 32, "--learning-rate", 1e-4),
        *("--gin.Optimizer.name='adamw'", "--gin.Optimizer.schedule='constant'"),
        *("--gin.Optimizer.warmup_steps=0", "--gin.Optimizer.clip_norm=1.0"),
    )
    own = [float(line.split()[-1]) for line in result.out.splitlines()]
    np.testing.assert_allclose(own, [row["loss"] for row in metrics(tmp_path / "run")], atol=5e-6)

    pair = [[row[key] for row in pairs(20, seed=1)] for key in ("document", "summary")]
    before, saved, built_in = (
        Summarizer(name).log_likelihood(*pair)
        for name in (micro.pretrained, tmp_path / "own", tmp_path / "run")
    )
    np.testing.assert_allclose(saved, built_in, atol=1e-3)
    assert np.abs(np.subtract(saved, before)).max() > 0.1
    assert "own loop for 12 steps" in command("inspect", tmp_path / "own").out


def test_own_metrics_are_the_same_in_training_and_in_evaluate(micro, tmp_path, run_example):
    more = ["--init-from", micro.finetuned, "--steps", 2, "--gin.Decoding.beam_size=3"]
    run_example("own_metric.py", *more)
    validated = metrics(tmp_path / "runs/metric")[-1]
    scores = run_example.job(
        *("evaluate", "--checkpoint", "runs/metric", "--module", "own_metric.py"),
        *("--task", "subjects", "--json", "--out", "scored"),
    ).json

    rows = read_rows(tmp_path / "scored/predictions.jsonl")
    sets = [[set(row[key].lower().split()) for key in ("reference", "prediction")] for row in rows]
    summarizer = Summarizer(tmp_path / "runs/metric")
    likelihoods = summarizer.log_likelihood(
        *([r[k] for r in rows] for k in ("document", "reference"))
    )
    expected = {
        "word_recall": 100 * np.mean([len(a & b) / len(a) for a, b in sets]),
        "log_likelihood": np.mean(likelihoods),
    }
    assert expected["word_recall"] > 10
    assert scores["task_metrics"] == pytest.approx(expected, rel=1e-5)
    for name, value in (expected | {"rouge2": scores["rouge2"]}).items():
        assert validated[f"validation_{name}"] == pytest.approx(value, rel=1e-5)


def test_a_mixtures_tasks_are_scored_apart(micro, tmp_path, run_example):
    for seed, name in enumerate(("lines.txt", "other_lines.txt")):
        (tmp_path / name).write_text("\n".join(" ".join(x.split()) for x in documents(12, seed)))
    printed = run_example(
        "mixture.py", "--init-from", micro.finetuned, "--gin.Training.steps=2"
    ).err
    assert "validation of gaps: loss" in printed
    row = metrics(tmp_path / "runs/mixed")[-1]
    assert row["validation_pairs/loss"] < row["validation_loss"] < row["validation_gaps/loss"]

    evaluate = ["evaluate", "--checkpoint", "runs/mixed", "--module", "mixture.py"]
    table = run_example.job(*evaluate, "--task", "mixed", "--out", "scored").out
    assert re.findall(r"Task (\w+)", table) == ["gaps", "pairs"]
    for task, count in {"gaps": 12, "pairs": 20}.items():
        scores = json.loads((tmp_path / "scored" / task / "scores.json").read_text())
        assert scores["examples"] == count
    assert row["validation_pairs/rouge1"] == pytest.approx(scores["rouge1"])
    pooled = (20 * row["validation_pairs/rouge1"] + 12 * row["validation_gaps/rouge1"]) / 32
    assert row["validation_rouge1"] == pytest.approx(pooled)


def test_bertscore_is_the_librarys_own(tmp_path, run_example):
    import bert_score

    try:
        scorer = bert_score.BERTScorer("distilbert/distilbert-base-uncased", num_layers=5)
    except OSError as error:
        pytest.skip(f"the hub does not give the model here: {error}")
    rows = [{**x, "prediction": "A dog", "reference": x["summary"]} for x in pairs(3)]
    write_rows(tmp_path / "predictions.jsonl", rows)
    line = re.search(r"pegasus-jax (.*)", (EXAMPLES / "bertscore.py").read_text())[1]
    found = run_example.job(*line.split(), "--json").json["task_metrics"]
    written, wanted, read = ([x[k] for x in rows] for k in ("prediction", "summary", "document"))
    expected = scorer.score(written, wanted)[2].mean(), scorer.score(written, read)[0].mean()
    assert list(found.values()) == pytest.approx([100 * float(x) for x in expected], abs=1e-3)
