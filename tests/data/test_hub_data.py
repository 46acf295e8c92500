"""--data hf:, with the real `datasets` library, on local folders and a stand-in for the hub."""

import json
import stat
import sys

import datasets
import pytest

from pegasus_jax import UserError
from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import TaskSettings
from tests.hub_stand_in import serving
from tests.jobs import outcome, run_job
from tests.texts import pairs, write_rows

CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train, path: a.jsonl}
  - {split: dev, path: b.jsonl}
  - {split: challenge_train, path: c.jsonl}
- config_name: one
  data_files: c.jsonl
---
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    return repository(tmp_path / "test-pairs")


def repository(folder, first_seed=0):
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    for seed, name in enumerate("abc", first_seed):
        write_rows(folder / f"{name}.jsonl", pairs(30, seed))
    return folder


def rows_of(name, split):
    (task,) = registry.find_tasks(TaskSettings(DataConfig(files=(name,))), pairs=True)
    return [dict(zip(("document", "summary"), x.values, strict=True)) for x in task.records(split)]


def test_a_folder_is_read_by_its_configs_and_splits(folder, caplog):
    assert rows_of("hf:test-pairs:short", "train") == pairs(30, 0)
    assert rows_of(f"hf:{folder}:short", "validation") == pairs(30, 1)
    assert "Named as no split, and so left out" in caplog.text
    assert rows_of("hf:./test-pairs:one", "train") == pairs(30, 2)
    assert {stat.S_IMODE(x.stat().st_mode) for x in folder.parent.glob("cache/*/*")} == {0o700}
    write_rows(folder / "c.jsonl", pairs(31, 5))
    assert rows_of("hf:test-pairs:one", "train") == pairs(31, 5)
    folder.rename("me@work (2)")
    assert rows_of("hf:me@work (2):one", "train") == pairs(31, 5)


@pytest.mark.medium
def test_evaluate_scores_all_of_an_only_split(folder, micro, command):
    flags = "--checkpoint", micro.pretrained, "--data", "hf:test-pairs:one", "--json"
    assert command("evaluate", *flags).json["examples"] == 30


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["hf:test-pairs"], "'short', 'one'"),
        (["hf:test-pairs:long"], "'short', 'one'"),
        (["hf:test-pairs@v1"], "has no revision"),
        (["hf:./absent"], "There is no folder"),
        (["hf://datasets/owner/name"], "Write hf:OWNER/NAME"),
        (["hf:test-pairs:one", "test-pairs/a.jsonl"], "Data.sources"),
        (["owner/name"], "give --data hf:owner/name."),
        (["abisee/cnn_dailymail:3.0.0"], "give --data hf:abisee/cnn_dailymail:3.0.0."),
        (["owner/name.jsonl"], "does not exist. Check the path.\n"),
    ],
)
def test_what_cannot_be_read_is_refused(folder, command, data, message):
    assert message in command("preview", "--data", *data, status=2).err


def test_the_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="`make hf`"):
        rows_of("hf:test-pairs:one", "train")


def test_a_pod_job_is_told_to_use_a_bucket(command):
    job = "--tpu", "v5e-8", "--zone", "us-west4-a", "--workdir", "gs://b/r", "--vocab", "gs://b/v"
    refusal = command("pod", "finetune", *job, "--data", "hf:a/b", "--dry-run", status=2).err
    assert "save_to_disk" in refusal


@pytest.mark.slow
def test_a_run_keeps_the_revision_that_it_began_with(folder, micro, tmp_path, monkeypatch):
    def train(name, steps, data="hf:owner/pairs:short", status=0):
        flags = "--init-from", micro.pretrained, *micro.rows, "--data", data, "--eval-every", 2
        (result,) = run_job(["finetune", "--workdir", tmp_path / name, *flags, "--steps", steps])
        assert result.status == status, result.err
        return result.err

    with serving(tmp_path / "hub") as hub:
        for name, value in hub.variables.items():
            monkeypatch.setenv(name, value)
        first = hub.push("owner/pairs", folder)
        assert first in train("run", 2)
        entries = json.loads((tmp_path / "run" / "manifest.json").read_text())["entries"]
        assert entries["hf:owner/pairs:short"] == f"hf:owner/pairs:short@{first}"
        hub.push("owner/pairs", repository(tmp_path / "later", first_seed=7))
        train("run", 4)
        train("latest", 4)
        assert "The hub has no hf:owner/other" in train("other", 2, "hf:owner/other", status=2)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    train("unbroken", 4, f"hf:owner/pairs:short@{first}")
    run, unbroken, latest = (outcome(tmp_path / name) for name in ("run", "unbroken", "latest"))
    assert run == unbroken != latest
