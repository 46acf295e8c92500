"""What validation measures, and how it chooses the best weights and ends a run."""

import json
import math
import os
import shutil
import signal
import statistics

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pegasus_jax import Summarizer, register_summarization_task, score
from pegasus_jax.cli.main import main
from pegasus_jax.inference.writer import Writer
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.training import validation
from tests.jobs import metrics, outcome, run_job, saved_steps
from tests.texts import pairs, read_rows, write_rows

pytestmark = pytest.mark.medium

HOSTILE = "<script>alert(1)</script>\n\n# The cat ![x](y)"
ROWS = {
    "first": pairs(7, seed=1),
    "second": [*pairs(2, seed=2), pairs(1, seed=9)[0] | {"summary": HOSTILE}],
}
DECODING = {"beam_size": 3, "min_length": 5, "max_length": 8}
# The merit of each validation, by step. Step 10 only equals the best.
SCRIPT = {2: 1.0, 4: 0.5, 6: 3.0, 8: 2.0, 10: 3.0, 12: 4.0, 14: 0.0}
calls = []


def split_words(text, example, is_target):
    return {"words": text.split(), "is_target": is_target, "of": example["inputs_pretokenized"]}


def of_text(targets, predictions):
    calls.append((targets, predictions))
    letters = statistics.fmean(len("".join(each["words"])) for each in predictions)
    return {"letters": letters, "loss": 7, "note": "text", "undefined": math.nan}


def of_scores(targets, scores):
    return {"likelihood": statistics.fmean(scores)}


def of_both(targets, predictions, aux_values):
    return {"confidence": statistics.fmean(aux_values["scores"])}


for _name in ROWS:
    register_summarization_task(
        _name, "unused", metric_fns=[of_text, of_scores, of_both], postprocess_fn=split_words
    )


@pytest.fixture(scope="module")
def mixture(micro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("validation")
    sources = {
        name: {"train": micro.pairs, "validation": write_rows(folder / f"{name}.jsonl", rows)}
        for name, rows in ROWS.items()
    }
    return f"--gin.Data.sources={sources}"


@pytest.fixture(scope="module")
def arguments(micro, mixture):
    decoding = [f"--gin.Decoding.{name}={value}" for name, value in DECODING.items()]
    start = ["finetune", *micro.rows, "--init-from", micro.pretrained, mixture, *decoding]
    return [*start, "--learning-rate", 0.05, "--eval-every", 2, "--steps", 4]


@pytest.fixture(scope="module")
def run(arguments, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    more = ["--best-metric", "second/likelihood", "--gin.Training.validation_samples=3"]
    assert main([*map(str, arguments), *more, "--workdir", str(workdir)]) == 0
    return workdir


def side(rows, key):
    return [row[key] for row in rows]


def test_each_task_is_scored_apart_on_summaries_decoded_as_configured(run):
    summarizer, vocabulary = Summarizer(run, **DECODING), open_checkpoint(run).about.vocabulary
    everything = [*ROWS["first"], *ROWS["second"]]
    greedy = Summarizer(run, **DECODING | {"beam_size": 1}).summarize(side(everything, "document"))
    expected = {}
    for prefix, rows in {
        "first/": ROWS["first"],
        "second/": ROWS["second"],
        "": everything,
    }.items():
        documents, references = side(rows, "document"), side(rows, "summary")
        written = summarizer.summarize(documents)
        targets = [ids[:23] for ids in vocabulary.encode_all(references)]
        ended = [([*ids[:47], 1]) for ids in vocabulary.encode_all(documents)]
        sums = Writer(open_checkpoint(run), {}).log_likelihood_ids(
            [(document, [*ids, 1]) for document, ids in zip(ended, targets, strict=True)]
        )
        own = {
            "letters": statistics.fmean(len("".join(each.split())) for each in written),
            "task_loss": 7,
            "likelihood": statistics.fmean(sums),
            "confidence": statistics.fmean(summarizer.log_likelihood(documents, written)),
        }
        if not prefix:
            own = {key: statistics.fmean(expected[f"{t}/{key}"] for t in ROWS) for key in own}
        ours = {"loss": -sum(sums) / sum(len(ids) + 1 for ids in targets)}
        ours |= score(written, references) | {"unsupported_facts": 0}  # It knows no names.
        expected |= {prefix + name: value for name, value in (ours | own).items()}
    assert written != greedy
    row = metrics(run)[-1]
    found = {key[11:]: value for key, value in row.items() if key.startswith("validation_")}
    assert found == pytest.approx(expected, rel=1e-5)


def test_evaluate_gives_a_mixtures_tasks_the_same_scores(run, mixture, tmp_path, command):
    calls.clear()
    evaluate = ["evaluate", "--checkpoint", run, mixture, "--out", tmp_path]
    scores, row = command(*evaluate, "--json").json["tasks"], metrics(run)[-1]
    for (name, rows), (targets, predictions) in zip(ROWS.items(), calls, strict=True):
        assert json.loads((tmp_path / name / "scores.json").read_text()) == scores[name]
        found = scores[name] | scores[name]["task_metrics"]
        for key in ("rouge1", "rougeLsum", "letters", "likelihood", "confidence"):
            assert found[key] == pytest.approx(row[f"validation_{name}/{key}"], rel=1e-5)
        for given, key in (targets, "reference"), (predictions, "prediction"):
            assert given == [
                {
                    "words": saved[key].split(),
                    "is_target": given is targets,
                    "of": document.encode(),
                }
                for saved, document in zip(
                    read_rows(tmp_path / name / "predictions.jsonl"),
                    side(rows, "document"),
                    strict=True,
                )
            ]


def test_tensorboard_has_the_metrics_and_samples_that_stay_text(run):
    from tensorboard.plugin_util import markdown_to_safe_html

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    curve = {event.step: event.value for event in events.Scalars("validation_first/letters")}
    logged = {row["step"]: row["validation_first/letters"] for row in metrics(run)[1::2]}
    assert curve == pytest.approx(logged)
    first, second = (
        markdown_to_safe_html(events.Tensors(f"samples/{name}")[-1].tensor_proto.string_val[0])
        for name in ROWS
    )
    assert first.count("Reference") == 3
    assert "&lt;script&gt;alert(1)&lt;/script&gt;\n# The cat ![x](y)" in second


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (["--best-metric", "leters"], "Did you mean 'letters'"),
        (["--best-metric", "note"], "does not give"),
        (["--patience", 0], "--patience is 0"),
        (["--patience", 2, "--eval-every", 0], "this run has none"),
        (["--best-metric", "loss", "--eval-every", 0], "this run has none"),
        (["--gin.Training.lower_is_better=True"], "applies only to a --best-metric"),
    ],
)
def test_a_wrong_choice_is_refused_before_any_step(arguments, tmp_path, command, wrong, message):
    assert message in command(*arguments, "--workdir", tmp_path, *wrong, status=2).err
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_failing_metric_costs_only_its_own_scores(arguments, tmp_path, command, monkeypatch):
    class FailsOnce(list):
        def append(self, call):
            super().append(call)
            if len(self) == 6:  # After the rehearsal and step 0 of both, and the first at step 2.
                raise KeyError("mine")

    monkeypatch.setitem(globals(), "calls", FailsOnce())
    log = command(*arguments, "--workdir", tmp_path, "--best-metric", "letters").err
    assert "postprocessor of second failed: KeyError: 'mine'" in log
    assert "Step 2 has no letters" in log
    _, failed, _, whole = metrics(tmp_path)
    # A mean over the other task alone would not compare with the means of other steps.
    assert {key.partition("/")[0] for key in whole.keys() - failed.keys()} == {
        f"validation_{name}"
        for name in ("second", "letters", "task_loss", "likelihood", "confidence")
    }
    assert open_checkpoint(tmp_path / "best").about.step in (0, 4)


@pytest.fixture
def scripted(micro, tmp_path, command, monkeypatch):
    """Runs whose validations give SCRIPT's merits. A stop may come in the midst of one."""
    after_step, validate = validation.Validation.after_step, validation.Validator.__call__
    steps = []

    def note_step(callback, report):
        steps.append(report.step)
        after_step(callback, report)

    def start(*more, stop_in=None, status=0, name="run"):
        def follow_script(validator, weights):
            if steps[-1] == stop_in:
                os.kill(os.getpid(), signal.SIGTERM)
            scores, samples = validate(validator, weights)
            return scores | {"loss": -SCRIPT.get(steps[-1], 0.0)}, samples

        monkeypatch.setattr(validation.Validation, "after_step", note_step)
        monkeypatch.setattr(validation.Validator, "__call__", follow_script)
        schedule = ["--steps", 14, "--eval-every", 2, "--gin.Checkpoints.keep_best=2"]
        arguments = [*micro.pretrain, *schedule, *more, "--workdir", tmp_path / name]
        return command(*arguments, status=status).err

    return start


def best_steps(workdir):
    return sorted(int(step.name) for step in (workdir / "best").iterdir())


@pytest.mark.slow
def test_patience_ends_a_run_at_the_same_step_however_it_is_broken(scripted, tmp_path):
    run, patience = tmp_path / "run", ["--patience", 2]
    assert "Stopping at step 10: the last 2" in scripted(*patience)
    expected = outcome(run)
    assert (expected["step"], expected["best"][0], best_steps(run)) == (10, 6, [6, 10])
    assert "Raise --patience" in scripted(*patience)

    # A kill before the last save leaves `best` ahead of the checkpoint of step 5.
    shutil.rmtree(run / "checkpoints/10")
    assert saved_steps(run) == [5]
    scripted(*patience)
    assert (outcome(run), best_steps(run)) == (expected, [6, 10])

    for step in (8, 10):
        scripted(*patience, stop_in=step, status=75, name="stopped")
    assert "Stopping at step 10" in scripted(*patience, name="stopped")
    assert "is finished, at step 10" in scripted(*patience, name="stopped")
    assert (outcome(tmp_path / "stopped"), best_steps(tmp_path / "stopped")) == (expected, [6, 10])

    scripted("--patience", 3)
    assert (saved_steps(run)[-1], best_steps(run)) == (14, [6, 12])
    assert open_checkpoint(run / "best").about.step == 12
    scripted("--steps", 15, "--eval-every", 0)


def test_the_direction_of_the_best_metric_may_be_turned(scripted, tmp_path):
    scripted(
        "--steps", 8, "--best-metric", "validation_loss", "--gin.Training.lower_is_better=False"
    )
    assert best_steps(tmp_path / "run") == [2, 4]
    assert open_checkpoint(tmp_path / "run/best").about.step == 4
    assert "best_metric 'validation_loss', not 'x'" in scripted("--best-metric", "x", status=2)


@pytest.mark.slow
def test_greedy_validation_leaves_the_beam_to_the_checkpoint(arguments, tmp_path, command):
    command(*arguments, "--workdir", tmp_path, "--gin.Training.greedy_validation=True")
    assert open_checkpoint(tmp_path).about.decoding.beam_size == 3
    written = Summarizer(tmp_path, beam_size=1).summarize(side(ROWS["first"], "document"))
    letters = statistics.fmean(len("".join(each.split())) for each in written)
    assert metrics(tmp_path)[-1]["validation_first/letters"] == pytest.approx(letters)


@pytest.mark.slow
def test_two_hosts_validate_as_one_does(micro, arguments, tmp_path, command):
    own = [*arguments, "--module", "tests.training.test_validation", "--workdir", tmp_path]
    for result in run_job([*own, "--steps", 2, "--lora-rank", 2, "--best-metric", "letters"], 2):
        assert result.status == 0, result.err
    documents, references = (side(ROWS["first"], key) for key in ("document", "summary"))
    summarizer, row = Summarizer(tmp_path), metrics(tmp_path)[-1]
    for name, texts in ("likelihood", references), ("confidence", summarizer.summarize(documents)):
        expected = statistics.fmean(summarizer.log_likelihood(documents, texts))
        assert row[f"validation_first/{name}"] == pytest.approx(expected, rel=1e-5)
