"""What was written against the first release, or stored by it, goes on working.

That release made stored/, from study.gin and invented text, and the two files of expected
output. Never make them again.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pegasus_jax.loading.opening import open_checkpoint
from tests.jobs import metrics
from tests.texts import everything_in, read_rows

HERE = Path(__file__).parent
SPLITS = {split: f"{split}.jsonl" for split in ("train", "validation", "test")}
SOURCES = f"--gin.Data.sources={ {'topics': SPLITS} }"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "moved"))
    return Path.cwd()


def stage(kind):
    (folder,) = Path("sweep/stages").glob(f"{kind}-*")
    return folder


@pytest.mark.slow
def test_a_program_prints_what_it_did(stored):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(
        [sys.executable, HERE / "program.py"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    now, then = json.loads(done.stdout), json.loads((HERE / "printed.json").read_text())
    assert now["exact"] == then["exact"]
    assert now["close"] == {key: pytest.approx(x, rel=1e-4) for key, x in then["close"].items()}


def test_a_sweep_finds_its_stages_and_writes_the_same_tables(stored, command):
    tables = {
        name: (stored / "sweep" / name).read_bytes() for name in ("results.md", "results.csv")
    }
    stages = everything_in(stored / "sweep" / "stages")
    command("sweep", "--workdir", "sweep", "--gin_file", "study.gin")
    assert everything_in(stored / "sweep" / "stages") == stages
    assert {name: (stored / "sweep" / name).read_bytes() for name in tables} == tables


def test_a_work_directory_goes_on_as_it_did(stored, command):
    command(
        *("finetune", "--workdir", stage("finetune"), SOURCES),
        *("--steps", 204, "--gin.Training.log_every=1"),
    )
    then = read_rows(HERE / "continued.jsonl")
    for row in (now := metrics(stage("finetune"))):
        row.pop("validation_unsupported_facts", None)  # Which that release did not measure.
    assert now == [pytest.approx(row, rel=1e-4) for row in then]


def test_an_evaluation_is_kept_and_scored_the_same(stored, command):
    folder = stage("evaluate")
    then = json.loads((folder / "scores.json").read_text()) | {"trained_on": 0}
    then["unsupported_facts"] = then["references"]["unsupported_facts"] = 0  # They have no names.
    assert command("score", folder, "--json").json == then
    arguments = ["evaluate", "--checkpoint", stage("finetune") / "best", SOURCES]
    again = command(*arguments, "--out", folder, "--json")
    assert "holds 6 of the 6 predictions already" in again.err
    assert again.json == then


def test_a_vocabulary_a_corpus_and_a_report_are_made_the_same_in_their_places(stored, command):
    before = everything_in(stored)
    command("vocab", "--data", "corpus", "--size", 60, "--out", stage("vocab") / "spiece.model")
    command(
        *("prepare", "--data", "raw.jsonl", "--out", "corpus", "--overwrite"),
        *("--validation-share", 0.1, "--shards", 2),
    )
    command("ratings", "sheets", f"tuned={stage('evaluate')}", "--out", "ratings", "--raters", 1)
    assert everything_in(stored) == before

    then = json.loads((stored / "overlap" / "overlap.json").read_text())
    arguments = ["overlap", "--data", "test.jsonl", "--corpus", "corpus", "--out", "overlap"]
    now = command(*arguments, "--overwrite", "--json").json
    assert (now["at_1.0"], now["matching_documents"]) == (
        then["at_1.0"],
        then["matching_documents"],
    )


def test_an_average_of_its_steps_knows_how_its_data_was_split(stored):
    """An average keeps only the settings of its run's record."""
    (file,) = stage("finetune").glob("best/*/about/checkpoint.json")
    facts = {k: x for k, x in json.loads(file.read_text()).items() if k not in ("format", "sha256")}
    facts["run"] = {"config": facts["run"]["config"]}
    sealed = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    file.write_text(json.dumps({"format": 1, **facts, "sha256": sealed}))
    assert open_checkpoint(file.parents[1]).about.run["config"]["Data.splits_by_name"] is False
