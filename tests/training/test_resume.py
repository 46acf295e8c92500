import json
import os
import shutil
import signal

import jax
import orbax.checkpoint as ocp
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pegasus_jax.config import parsing
from pegasus_jax.data.stream import sampling
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.text.vocabulary_training import train_vocabulary
from tests.jobs import metrics, outcome, poison, saved_steps
from tests.texts import documents, pairs, write_rows


def terminate(running):
    os.kill(os.getpid(), signal.SIGTERM)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_writes_what_the_manual_says(micro):
    rows = metrics(micro.pretrained)
    assert [row["step"] for row in rows] == [*range(1, 25)]
    validation = {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}
    assert list(validation) == [8, 16, 24]
    assert validation[24] < validation[8]
    assert saved_steps(micro.pretrained) == [15, 20, 24]
    assert not (micro.pretrained / "lease.json").exists()

    events = EventAccumulator(str(micro.pretrained / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("loss")] == pytest.approx([r["loss"] for r in rows])
    activities = ("compiling", "waiting for data", "saving", "evaluating", "training")
    assert all(events.Scalars(f"seconds/{name}")[-1].value > 0 for name in activities)


def test_stopping_extending_and_replaying_all_reach_the_same_end(micro, tmp_path, command, at_step):
    workdir = tmp_path / "run"
    at_step(7, terminate)
    assert (
        "saved step 7"
        in command(*micro.pretrain, "--workdir", workdir, "--steps", 16, status=75).err
    )
    command("pretrain", "--workdir", workdir, "--gin_file", workdir / "config.gin")
    assert "Training.steps: 16 -> 24" in command(*micro.pretrain, "--workdir", workdir).err
    assert outcome(workdir) == outcome(micro.pretrained)


def test_a_finished_run_trains_nothing(micro, copy, command):
    before = files_of(copy)
    assert "is finished, at step 24" in command(*micro.pretrain, "--workdir", copy).err
    assert files_of(copy) == before


def array_files(step):
    """All of them: which bytes of which are in use differs from save to save."""
    return [path for path in (step / "weights").rglob("d/*") if path.is_file()]


def flip_bits(step):
    for file in array_files(step):
        file.write_bytes(bytes(b ^ (i % 97 == 96) for i, b in enumerate(file.read_bytes())))


def take_earlier_weights(step):
    """Orbax reads these without complaint, so only the checksums can tell."""
    shutil.rmtree(step / "weights")
    shutil.copytree(step.parent / "20" / "weights", step / "weights")


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "other weights": take_earlier_weights,
    "flipped bits": flip_bits,
    "short files": lambda step: [os.truncate(file, 100) for file in array_files(step)],
    "no optimizer": lambda step: shutil.rmtree(step / "optimizer"),
    "its description": lambda step: flip_a_bit(step / "about" / "checkpoint.json"),
    "its vocabulary": lambda step: flip_a_bit(step / "about" / "spiece.model"),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "other weights")) for k in DAMAGE]
)
def test_a_damaged_checkpoint_is_named_and_skipped(micro, copy, command, kind):
    DAMAGE[kind](copy / "checkpoints" / "24")
    log = command(*micro.pretrain, "--workdir", copy).err
    assert f"{copy}/checkpoints/24 is damaged" in log
    assert f"Resuming from {copy}/checkpoints/20" in log
    assert outcome(copy) == outcome(micro.pretrained)


def test_with_every_checkpoint_damaged_the_run_does_not_start_over(micro, copy, command):
    for step in (15, 20, 24):
        DAMAGE["short files"](copy / "checkpoints" / str(step))
    assert "Every checkpoint" in command(*micro.pretrain, "--workdir", copy, status=1).err
    assert "is damaged" in command("inspect", copy, status=2).err
    assert len(metrics(copy)) == 24


def test_running_out_of_memory_is_not_taken_for_damage(micro, copy, command, monkeypatch):
    def exhausted(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", exhausted)
    log = command(*micro.pretrain, "--workdir", copy, status=1).err
    assert "may be sound" in log
    assert "damaged" not in log


def test_a_non_finite_loss_stops_the_run_and_saves_nothing(micro, copy, command, at_step):
    at_step(27, poison)
    log = command(*micro.pretrain, "--workdir", copy, "--steps", 40, status=1).err
    assert "Step 27 (batch 27) has loss nan" in log
    assert "go back to the checkpoint of step 25" in log
    assert (open_checkpoint(copy).about.step, metrics(copy)[-1]["step"]) == (25, 26)
    assert saved_steps(copy)[-1] == 25


def test_a_work_directory_that_disappears_is_loud(micro, copy, command, at_step):
    at_step(27, lambda _: shutil.rmtree(copy))
    assert str(copy) in command(*micro.pretrain, "--workdir", copy, "--steps", 30, status=1).err
    assert not copy.exists()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (["--gin.Model.encoder_layers=2"], "Model.encoder_layers 1, not 2"),
        (["--objective", "lead"], "Objective.strategy 'ind_orig', not 'lead'"),
        (["--input-length", 64], "Data.input_length 48, not 64"),
        (["--seed", 1], "Step.seed 0, not 1"),
        (["--language", "de"], "Data.language 'en', not 'de'"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused(micro, copy, command, change, shown):
    before = files_of(copy)
    assert (
        shown in command(*micro.pretrain, "--workdir", copy, "--steps", 30, *change, status=2).err
    )
    assert files_of(copy) == before


@pytest.mark.medium
def test_allowed_changes_take_effect_and_are_logged(micro, copy, command):
    before = open_checkpoint(copy).about.run["positions"][0]["tasks"]
    command(
        *(*micro.pretrain, "--workdir", copy, "--steps", 28, "--learning-rate", 0.002),
        *("--mesh", "data=2,fsdp=2,tensor=2", "--gin.Data.mixture={'a': 1, 'b': 0}"),
        "--gin.Training.skip_batches=[(26, 35)]",
    )
    logged = (copy / "changes.log").read_text()
    assert "after step 24: Optimizer.learning_rate: 0.01 -> 0.002\n" in logged
    assert "after step 24: Training.skip_batches: [] -> [[26, 35]]\n" in logged
    rows = metrics(copy)[24:]
    assert [(row["batch"], row["learning_rate"]) for row in rows] == [
        (n, 0.002) for n in (25, 36, 37, 38)
    ]
    after = open_checkpoint(copy).about.run["positions"][0]["tasks"]
    assert (after["a"] != before["a"], after["b"] != before["b"]) == (True, False)
    assert parsing.load([copy / "config.gin"]).optimizer.learning_rate == 0.002


@pytest.mark.slow
def test_a_late_bad_row_saves_and_can_be_skipped(micro, tmp_path, command, monkeypatch):
    monkeypatch.setattr(sampling, "SURVEY_RECORDS", 10)  # Else the first sample finds it.
    rows = [*pairs(3000), {"document": "The cat.", "summary": None}]
    data, workdir = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "run"
    arguments = [
        *("finetune", *micro.rows, *micro.model, "--data", data, "--workdir", workdir),
        # Exactly one epoch, so that the row is met once.
        *("--eval-every", 0, "--steps", 375),
        *("--gin.Data.pack=False", "--gin.Data.validation_share=0"),
    ]
    assert "a.jsonl, line 3001" in command(*arguments, status=2).err
    assert saved_steps(workdir) == [metrics(workdir)[-1]["step"]]
    assert "bad rows skipped 1," in command(*arguments, "--skip-bad-rows").err.splitlines()[-2]
    assert "Data.skip_bad_rows: False -> True" in (workdir / "changes.log").read_text()

    write_rows(tmp_path / "a.jsonl", rows[:-1])
    assert "a.jsonl changed" in command(*arguments, "--steps", 300, status=2).err


@pytest.mark.medium
def test_saves_by_time_keep_the_latest_and_every_kth(micro, copy, command):
    policy = ["every_steps=None", "every_minutes=1e-9", "keep=2", "keep_every=10"]
    command(
        *micro.pretrain,
        "--workdir",
        copy,
        "--steps",
        33,
        *(f"--gin.Checkpoints.{p}" for p in policy),
    )
    assert saved_steps(copy) == [20, 30, 32, 33]
    # A command that leaves the policy out must not delete what was to be kept for good.
    command(*micro.pretrain, "--workdir", copy, "--steps", 34)
    assert saved_steps(copy) == [20, 30, 33, 34]


def test_the_record_names_a_vocabulary_from_the_environment(
    micro, vocab_file, tmp_path, command, monkeypatch
):
    monkeypatch.setenv("PEGASUS_VOCAB", str(vocab_file))
    command("pretrain", "--workdir", tmp_path, "--data", micro.corpus, *micro.rows, "--steps", 0)
    assert parsing.load([tmp_path / "config.gin"]).data.vocab == str(vocab_file)


def test_pairs_under_the_name_of_a_pretraining_task_are_refused(micro, tmp_path, command):
    sources = f"--gin.Data.sources={ {'news': micro.pairs} }"
    refused = command("finetune", "--workdir", tmp_path, sources, status=2)
    assert "news is registered for pre-training" in refused.err


@pytest.mark.medium
def test_a_warm_start_takes_only_the_weights_and_then_resumes_itself(
    micro, copy, tmp_path, command, at_step
):
    before, workdir = files_of(copy), tmp_path / "tuned"
    arguments = [*micro.finetune, "--init-from", copy, "--workdir", workdir]
    command(*arguments, "--steps", 0)
    ours, theirs = (open_checkpoint(each) for each in (workdir, copy))
    for name, checksum in ours.checksums.items():
        assert checksum == (theirs.checksums[name] if name.startswith("weights") else 0)
    assert ours.about.step == 0

    at_step(3, terminate)
    command(*arguments, "--steps", 6, status=75)
    assert files_of(copy) == before
    shutil.rmtree(copy)
    assert f"Resuming from {workdir}/checkpoints/3" in command(*arguments, "--steps", 6).err
    optimizer = parsing.load([workdir / "config.gin"]).optimizer
    warming = [optimizer.learning_rate * step / optimizer.warmup_steps for step in (1, 2)]
    assert [row["learning_rate"] for row in metrics(workdir)[:2]] == pytest.approx(warming)


def test_a_wrong_warm_start_is_refused_by_name(micro, copy, tmp_path, command):
    other = train_vocabulary(documents(300, seed=5), 88, "bpe")
    (tmp_path / "other.model").write_bytes(other.model)
    assert other.size == open_checkpoint(copy).about.vocabulary.size
    for wrong, message in [
        (["--init-from", tmp_path / "nowhere"], "nowhere: it does not exist"),
        (["--init-from", micro.folder], "There is no checkpoint in"),
        (["--gin.Model.decoder_layers=3"], "Model.decoder_layers is 3 here and 1 there"),
        (["--gin.Model.ffn_size=64"], "Model.ffn_size is 64 here and 32 there"),
        (["--vocab", tmp_path / "other.model"], "other.model (191 ids"),
        (["--workdir", copy], "never written to"),
    ]:
        arguments = [*micro.finetune, "--workdir", tmp_path / "tuned", "--init-from", copy, *wrong]
        assert message in command(*arguments, status=2).err
    assert not (tmp_path / "tuned").exists()


@pytest.mark.slow
@pytest.mark.parametrize("length", [1024, 2048])
def test_a_checkpoint_fine_tunes_on_longer_inputs(micro, tmp_path, command, length):
    rows = [{"document": text, "summary": "The cat"} for text in documents(8, sentences=(400, 400))]
    command(
        *("finetune", *micro.rows, "--init-from", micro.pretrained, "--workdir", tmp_path),
        *("--data", write_rows(tmp_path / "a.jsonl", rows), "--input-length", length, "--steps", 2),
        *("--long-documents", "cut"),
    )
    assert metrics(tmp_path)[-1]["input_tokens"] == 8 * length


@pytest.mark.slow
def test_after_mlm_alone_the_decoder_starts_from_the_encoder(micro, tmp_path, command):
    mlm, tuned = tmp_path / "mlm", tmp_path / "tuned"
    command(*micro.pretrain, "--objective", "mlm", "--workdir", mlm)
    rows = metrics(mlm)
    assert all(row["loss"] == row["mlm_loss"] and not row["target_tokens"] for row in rows)
    assert rows[23]["validation_loss"] < rows[7]["validation_loss"]
    assert "MLM alone" in command("summarize", "--checkpoint", mlm, micro.pairs, status=2).err

    command(*micro.finetune, "--init-from", mlm, "--workdir", tuned, "--steps", 0)
    source, started = (open_checkpoint(each).checksums for each in (mlm, tuned))
    names = [name for name in source if name.startswith("weights/encoder")]
    assert "weights/encoder/final_norm/scale" in names
    for name in names:
        twin = name.replace("encoder", "decoder")
        assert started[name] == started[twin] == source[name] != source[twin]


def test_a_later_format_is_refused(copy, command):
    file = copy / "checkpoints" / "24" / "about" / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    assert "Upgrade pegasus-jax" in command("inspect", copy, status=2).err
