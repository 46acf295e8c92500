"""What the second release stored opens, and goes on as it did then.

Commit 762a406 made stored/ in /data/stored, from invented text, and stopped its unfinished jobs
with SIGTERM. expected/ is what that commit gave when it went on. Never make either again.

The rows of news.jsonl and news_test.jsonl have `body` and `headline`, which bart_run trained on,
and another `text` and `summary`. A job that ends in `no_fields` named none, and read the latter.
Today the checkpoint's fields come first, so it goes on once it is told which it read.
"""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from pegasus_jax.store import formats
from tests.jobs import run_job
from tests.texts import everything_in, read_rows

HERE = Path(__file__).parent
EXPECTED = HERE / "expected"
BODY = ("--input-field", "body")
FIELDS = (*BODY, "--target-field", "headline")
TEXT = ("--input-field", "text")
USUAL = (*TEXT, "--target-field", "summary")
SUMMARIZE = ("summarize", "news_test.jsonl", "--keep", "id", "--batch-size", 8)
EVALUATE = ("evaluate", "--checkpoint", "bart_run/best", "--data", "news_test.jsonl", "--json")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "moved"))
    return Path.cwd()


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_as_then(now, then, where=""):
    """Keys may be added. ROUGE-Lsum is left out, since later releases split sentences for it."""
    if isinstance(then, dict):
        for key in then:
            if "rougeLsum" not in key:
                assert_as_then(now[key], then[key], f"{where}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_as_then(*pair, f"{where}/{index}")
    else:
        assert now == (pytest.approx(then, rel=1e-4) if isinstance(then, float) else then), where


def assert_rows_as_then(name):
    assert_as_then(read_rows(Path(name)), read_rows(EXPECTED / name), name)


def assert_scores_as_then(now, file):
    then = read_json(file)
    del then["method"]["sentences"], then["method"]["bleu"]  # Of ROUGE-Lsum; a library's version.
    assert_as_then(now, then)


def test_every_whole_model_opens_with_the_same_weights(command):
    then = read_json(EXPECTED / "inspected.json")
    del then["lora"], then["peft"]  # The last bits of merged weights depend on the compiler.
    assert_as_then({name: command("inspect", name, "--json").json for name in then}, then)


def test_an_adapter_summarizes_over_its_moved_base(command):
    command("import", "lora", "--base", "tuned/checkpoints/120", "--out", "adapter")
    as_then = "--checkpoint", "adapter", "--long-documents", "cut", "--json"
    now = command("summarize", "test.jsonl", *as_then).json_lines
    assert_as_then(now, read_rows(EXPECTED / "lora_summaries.jsonl"))


@pytest.mark.slow
def test_a_run_from_bart_goes_on_with_its_fields_and_improves_on_its_best(command):
    shutil.rmtree("bart")
    data = ("--data", "news.jsonl", "--validation-data", "news_test.jsonl")
    log = command("finetune", "--workdir", "bart_run", *data).err
    assert "bart_run/checkpoints/199" in log
    assert_rows_as_then("bart_run/metrics.jsonl")
    assert command("inspect", "bart_run/best", "--json").json["step"] == 208


@pytest.mark.slow
def test_a_lora_run_goes_on_over_its_moved_base(command):
    base = ("--init-from", "tuned/checkpoints/120")
    log = command("finetune", "--workdir", "lora", *base, "--data", "train.jsonl").err
    assert "lora/checkpoints/3" in log
    assert "saved by an earlier release" in log
    assert "other sentences" not in log
    assert_rows_as_then("lora/metrics.jsonl")


@pytest.mark.slow
def test_a_calibration_goes_on_with_its_candidates(command):
    candidates = Path("calibrated/candidates.jsonl").read_bytes()
    log = command("finetune", "--workdir", "calibrated", "--data", "few.jsonl").err
    assert "calibrated/checkpoints/2" in log
    assert Path("calibrated/candidates.jsonl").read_bytes() == candidates
    assert_rows_as_then("calibrated/metrics.jsonl")


@pytest.mark.slow
def test_a_calibration_writes_the_rest_of_its_candidates_and_trains(command):
    log = command(
        *("finetune", "--workdir", "half_candidates", "--init-from", "tuned"),
        *("--data", "few.jsonl", "--gin.Data.validation_share=0", "--gin_file", "rows.gin"),
        *("--candidates", 4, "--gin.Calibration.diversity=4", "--steps", 6, "--eval-every", 0),
    ).err
    assert "40 examples; 8 done" in log
    assert_rows_as_then("half_candidates/candidates.jsonl")
    assert_rows_as_then("half_candidates/metrics.jsonl")


@pytest.mark.slow
def test_a_tracked_run_reports_its_other_steps_under_the_same_id():
    """In a process of its own, since a tracker stays registered."""
    arguments = ["--workdir", "tracked", "--data", "corpus.jsonl", "--module", "tracker.py"]
    (done,) = run_job(["pretrain", *arguments])
    assert done.status == 0, done.err
    assert_rows_as_then("reported.jsonl")
    assert_rows_as_then("tracked/metrics.jsonl")


def test_a_run_resumes_with_its_config_gin_unless_that_asks_for_the_first_sentence_rules(command):
    data = ("--data", "corpus.jsonl", "--vocab", "spiece.model")
    (run,) = Path("sweep/stages").glob("pretrain-*")
    arguments = ["pretrain", "--workdir", run, "--gin_file", run / "config.gin", *data]
    assert "is finished, at step 4" in command(*arguments).err
    assert "is finished" in command(*arguments, "--gin.Objective.sentence_rules=2").err
    (run / "config.gin").write_text("Objective.sentence_rules = 1\n")
    assert "Delete its line" in command(*arguments, status=2).err


@pytest.mark.parametrize(("name", "fields"), [("half_done", BODY), ("half_done_no_fields", TEXT)])
def test_a_batch_job_goes_on(command, name, fields):
    out = f"jobs/{name}.jsonl"
    log = command(*SUMMARIZE, "--checkpoint", "bart_run/best", *fields, "--out", out).err
    assert "8 of 16 rows are done" in log
    assert_rows_as_then(out)


def test_a_job_that_read_other_fields_is_not_mixed_with_todays(command):
    arguments = ["--checkpoint", "bart_run/best", "--out", "jobs/half_done_no_fields.jsonl"]
    assert "--input-field" in command(*SUMMARIZE, *arguments, status=2).err


def test_a_batch_job_of_a_peft_adapter_goes_on(command, stored):
    """Its digest covers the base's path, so it gets the one that 762a406 would have stored here."""
    *identity, base = read_json(EXPECTED / "peft_identity.json")

    def digest_at(path):
        text = "".join(json.dumps(part, sort_keys=True) for part in [*identity, str(path)])
        return hashlib.sha256(text.encode()).hexdigest()

    plan = Path("jobs/.peft.jsonl.job/job.json")
    assert read_json(plan)["model"] == digest_at(base)
    plan.write_text(plan.read_text().replace(digest_at(base), digest_at(stored / "bart")))

    model = ("--checkpoint", "peft", "--gin.Decoding.max_length=8")
    log = command(*SUMMARIZE, *model, *BODY, "--out", "jobs/peft.jsonl").err
    assert "8 of 16 rows are done" in log
    assert_rows_as_then("jobs/peft.jsonl")


@pytest.mark.parametrize(("name", "fields"), [("finished", BODY), ("finished_no_fields", TEXT)])
def test_a_finished_batch_job_is_known_and_left_alone(command, name, fields):
    out = Path(f"jobs/{name}.csv")
    before = out.read_bytes()
    log = command(*SUMMARIZE, "--checkpoint", "bart_run/best", *fields, "--out", out).err
    assert "is finished already" in log
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "fields"), [("half_done", FIELDS), ("half_done_no_fields", USUAL)]
)
def test_an_evaluation_goes_on(command, name, fields):
    out = f"evaluations/{name}"
    done = command(*EVALUATE, *fields, "--batch-size", 8, "--out", out)
    assert "holds 8 of the 16 predictions already" in done.err
    assert_rows_as_then(f"{out}/predictions.jsonl")
    assert_scores_as_then(done.json, EXPECTED / out / "scores.json")


@pytest.mark.parametrize(("name", "fields"), [("finished", FIELDS), ("finished_no_fields", USUAL)])
def test_a_finished_evaluation_is_kept_and_scored_the_same(command, name, fields):
    out = f"evaluations/{name}"
    scores = HERE / "stored" / out / "scores.json"
    assert_scores_as_then(command("score", out, "--json").json, scores)
    again = command(*EVALUATE, *fields, "--out", out)
    assert "holds 16 of the 16 predictions already" in again.err
    assert_scores_as_then(again.json, scores)


@pytest.mark.parametrize("deleted", ["nothing", "pretrain-*", "finetune-*"])
def test_a_sweep_finds_its_stages_and_writes_the_same_table(command, stored, deleted):
    for stage in Path("sweep/stages").glob(deleted):
        shutil.rmtree(stage)
    table = Path("sweep/results.csv")

    def rows():
        return list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))

    stages, then = everything_in(stored / "sweep" / "stages"), rows()
    table.unlink()
    command("sweep", "--workdir", "sweep", "--gin_file", "study.gin")
    assert everything_in(stored / "sweep" / "stages") == stages
    if deleted == "finetune-*":  # It is named as it would be made again.
        del then[0]["models"]
    assert_as_then(rows(), then)


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ("support", "task_support"),
        ("validation_news/unsupported_facts", "validation_news/task_unsupported_facts"),
        ("my_support", "my_support"),
    ],
)
def test_a_runs_own_metric_stays_its_own_though_its_name_is_now_ours(then, now):
    file = Path("tuned/checkpoints/120/about/checkpoint.json")
    facts, keys = read_json(file), ("Training.best_metric", "Calibration.rank_by")
    facts["run"]["config"] |= dict.fromkeys(keys, then)
    settings = formats.opened("checkpoint", facts, file)["run"]["config"]
    assert [settings[key] for key in keys] == [now, now]
