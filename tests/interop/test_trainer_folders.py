"""The output folder of Transformers' Trainer, which holds only checkpoint-N folders."""

import os
import shutil

import pytest
import safetensors.numpy
import transformers

from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.errors import UserError
from pegasus_jax.loading.opening import open_checkpoint
from tests import test_cloud_storage as cloud
from tests.inference.test_batch_job import decoder, die  # noqa: F401
from tests.interop.foreign import random_ids, update_json, weights_at
from tests.interop.test_peft import load, save_adapter
from tests.texts import everything_in

service, storage = cloud.service, cloud.storage
STATE = "trainer_state.json"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def save_step(saved, output):
    """Each step has other weights."""

    def save(number, best=None):
        step = shutil.copytree(saved, output / f"checkpoint-{number}")
        tensors = safetensors.numpy.load_file(saved / "model.safetensors")
        tensors = {name: x + number / 100 if "fc1" in name else x for name, x in tensors.items()}
        safetensors.numpy.save_file(tensors, step / "model.safetensors")
        transformers.TrainerState(best_model_checkpoint=best).save_to_json(step / STATE)
        return step

    return save


def chosen(output):
    return open_checkpoint(output).path.name


@pytest.mark.medium
def test_the_best_step_of_a_real_trainer_opens_after_a_move(saved, output, tmp_path, command):
    rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(150, [6, 6]).tolist()]
    arguments = transformers.TrainingArguments(
        tmp_path / "trained",
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        max_steps=3,
        # The highest loss counts as the best, so that the best step is not the last.
        metric_for_best_model="loss",
        greater_is_better=True,
        learning_rate=1e-3,
        report_to="none",
        use_cpu=True,
    )
    transformers.Trainer(load(saved), arguments, train_dataset=rows, eval_dataset=rows).train()
    for step in (tmp_path / "trained").rename(output).iterdir():
        shutil.copy(saved / "spiece.model", step)
    log = command("import", output, "--out", tmp_path / "ours").err
    assert log.count(f"Using {output / 'checkpoint-1'}, the best") == 1
    assert digest(weights_at(tmp_path / "ours")) == digest(weights_at(output / "checkpoint-1"))


@pytest.mark.parametrize(
    ("best", "expected"),
    [
        (None, "checkpoint-10"),
        ("/elsewhere/output/checkpoint-9", "checkpoint-9"),
        (r"C:\output\checkpoint-9", "checkpoint-9"),
        ("output/checkpoint-5", "checkpoint-10"),
        ("..", "checkpoint-10"),
    ],
)
def test_the_latest_state_names_the_best_step_if_that_is_there(save_step, output, best, expected):
    save_step(2, "output/checkpoint-2"), save_step(9, "output/checkpoint-2"), save_step(10, best)
    assert chosen(output) == expected


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda step: (step / STATE).unlink(),
        lambda step: os.truncate(step / STATE, 20),
        lambda step: (step / "model.safetensors").unlink(),
    ],
)
def test_a_step_that_is_not_whole_is_passed_over(save_step, output, interrupt):
    interrupt(save_step(1))
    with pytest.raises(UserError, match=r"No step in .*checkpoint-1 is whole all the same"):
        open_checkpoint(output)
    save_step(2, "output/checkpoint-1")
    interrupt(save_step(3))
    assert chosen(output) == "checkpoint-2"


def test_a_model_at_the_top_comes_first_but_its_config_alone_does_not(save_step, output, saved):
    save_step(1)
    shutil.copy(saved / "config.json", output)
    assert chosen(output) == "checkpoint-1"
    shutil.copytree(saved, output, dirs_exist_ok=True)
    assert chosen(output) == "output"


def test_the_steps_may_be_adapters_but_the_folder_is_no_base(saved, output):
    save_adapter(saved, step := output / "checkpoint-4")
    transformers.TrainerState().save_to_json(step / STATE)
    assert digest(weights_at(output)) == digest(weights_at(step)) != digest(weights_at(saved))
    update_json(step / "adapter_config.json", base_model_name_or_path=str(output))
    with pytest.raises(UserError, match=r"Its base, .* only a Trainer's steps.*--base PATH"):
        open_checkpoint(output)


def test_a_batch_job_does_not_move_to_a_later_step(save_step, output, command, decoder):  # noqa: F811
    first, job = save_step(1), ["summarize", "in.jsonl", "--out", "out.jsonl", "--checkpoint"]
    decoder.act_after(10, die)
    command(*job, output, status=130)
    decoder.act_after(0, lambda: None)
    save_step(2)
    assert "made with other weights" in command(*job, output, status=2).err
    command(*job, first)
    assert 0 < decoder.seen < 40


@pytest.mark.medium
def test_an_adapter_keeps_the_step_that_it_began_on(save_step, output, micro, command, tmp_path):
    first, run = save_step(1), tmp_path / "run"
    train = [*micro.finetune, "--init-from", output, "--lora-rank", 2, "--eval-every", 0]
    command(*train, "--workdir", run, "--steps", 1)
    save_step(2)
    command(*train, "--workdir", run, "--steps", 2)
    about = open_checkpoint(run).about
    assert (about.step, about.adaptation.base) == (2, str(first))


def test_it_is_no_work_directory(save_step, output, micro, command):
    step, before = save_step(1), everything_in(output)
    for folder, start in ((output, micro.model), (output, ["--init-from", output]), (step, [])):
        command(*micro.finetune, *start, "--workdir", folder, status=2)
    assert everything_in(output) == before


@pytest.mark.slow
class TestInNamespace:
    __test__ = cloud.INSIDE not in os.environ

    def test_cloud_storage(self, tmp_path):
        cloud.run_in_namespace(f"{__file__}::TestCloudStorage", tmp_path)


class TestCloudStorage:
    __test__ = cloud.INSIDE in os.environ

    def test_the_best_whole_step_opens(self, storage, save_step, output):
        best, _ = save_step(1), save_step(2, "output/checkpoint-1")
        (save_step(3) / STATE).unlink()
        for file in filter(os.path.isfile, output.rglob("*")):
            storage.put(str(file.relative_to(output.parent)), file.read_bytes())
        assert digest(weights_at(f"{cloud.GS}/output")) == digest(weights_at(best))
