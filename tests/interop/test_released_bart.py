"""The released BARTs against Transformers. Random weights would hide a wrong scale or token."""

import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

from pegasus_jax import Summarizer
from pegasus_jax.errors import RunError, UserError
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.training.config import OptimizerConfig
from tests.interop import barts
from tests.jobs import run_job
from tests.texts import read_rows, write_rows

ARTICLE = (
    "The town council voted on Tuesday to close the old river bridge to cars from March, after "
    "engineers found deep cracks in two of its five arches. Walkers and cyclists may still cross. "
    "Repairs are expected to take eighteen months and to cost four million pounds.\nShop owners on "
    "the east bank fear that they will lose a third of their trade, and have asked for a free "
    "ferry. The council says that it will decide on that next month."
)


def released(name):
    try:
        open_checkpoint(name)
    except (RunError, UserError) as error:
        if not str(error).startswith(("Downloading", "There is no checkpoint")):
            raise
        pytest.skip(f"the hub does not give {name} here: {str(error).splitlines()[0]}")
    return name


@pytest.mark.slow
def test_bart_large_cnn_has_the_logits_and_the_summary_of_transformers(tmp_path):
    name = released("facebook/bart-large-cnn")
    (summary,) = barts.generate(name, [ARTICLE])
    (tmp_path / "article.txt").write_text(ARTICLE)
    (result,) = run_job(["summarize", "--checkpoint", name, tmp_path / "article.txt"])
    assert result.out == summary + "\n", result.err
    assert "bridge" in summary
    assert barts.largest_logit_error(name, [{"document": ARTICLE, "summary": summary}]) < 1e-4


@pytest.mark.slow
def test_ids_equal_the_tokenizers_on_real_text(real_data):
    name = released("facebook/bart-large-cnn")
    rows = [row for file in sorted((real_data / "pairs").iterdir()) for row in read_rows(file)]
    texts = [row[key] for row in rows for key in ("document", "summary")]
    expected = transformers.AutoTokenizer.from_pretrained(name)(texts, verbose=False).input_ids
    encoded = open_checkpoint(name).about.vocabulary.encode_all(texts)
    assert [[0, *ids[1:].tolist(), 2] for ids in encoded] == expected


@pytest.mark.full
def test_import_needs_no_pytorch_and_under_twice_the_weights_in_memory(tmp_path):
    name = released("facebook/bart-large-cnn")
    program = f"""
import re, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from pegasus_jax.cli.main import main
assert main(["import", {name!r}, "--out", {str(tmp_path / "out")!r}]) == 0
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert 1024 * int(out.split()[-1]) < 2 * 4 * 406_290_432


def emails(real_data, count):
    return [
        {"document": row["email_body"].strip(), "summary": row["subject_line"].strip()}
        for row in read_rows(real_data / "aeslc" / "train.jsonl.gz")[:count]
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    ("config", "rank"),
    [
        (OptimizerConfig(1e-3), 0),
        (OptimizerConfig(5e-5, name="adamw"), 0),
        (OptimizerConfig(1e-3, name="adamw"), 8),
    ],
    ids=["adafactor", "adamw", "lora"],
)
def test_twenty_losses_of_bart_base_equal_those_of_pytorch(real_data, tmp_path, config, rank):
    name, rows = released("facebook/bart-base"), emails(real_data, 80)
    if rank:
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"])
        peft.get_peft_model(barts.load(name)[1], lora).save_pretrained(name := tmp_path)
    batches = [rows[start : start + 4] for start in range(0, 80, 4)]
    ours, theirs = barts.losses_of_both(name, batches, config, (96, 16))
    print("The largest difference is", np.abs(np.subtract(ours, theirs)).max())
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)


@pytest.mark.full
def test_peft_gives_the_logits_and_likelihoods_of_an_adapter_trained_here(real_data, tmp_path):
    name, rows = released("facebook/bart-base"), emails(real_data, 48)
    write_rows(tmp_path / "train.jsonl", rows[8:])
    run, out, unseen = tmp_path / "run", tmp_path / "peft", rows[:8]
    train = ["finetune", "--workdir", run, "--init-from", name, "--data", tmp_path / "train.jsonl"]
    train += ["--lora-rank=8", "--steps=5", "--eval-every=0", "--learning-rate=0.003"]
    for arguments in (
        [*train, "--batch-size=2", "--gin.Optimizer.warmup_steps=0"],
        ["export", "--checkpoint", run, "--format=peft", "--out", out],
    ):
        (result,) = run_job(arguments)
        assert result.status == 0, result.err
    tokenizer, base = barts.load(name)
    assert barts.largest_logit_error(run, unseen[:2], loaded=(tokenizer, base)) > 1
    adapted = peft.PeftModel.from_pretrained(base, out)
    error = barts.largest_logit_error(run, unseen, loaded=(tokenizer, adapted))

    documents, summaries = ([row[key] for row in unseen] for key in ("document", "summary"))
    expected = []
    for document, summary in zip(documents, summaries, strict=True):
        inputs = tokenizer(document, text_target=summary, truncation=True, return_tensors="pt")
        with torch.no_grad():
            expected.append(-adapted(**inputs).loss.item() * inputs.labels.numel())
    found = Summarizer(run, input_length=1024, batch_size=4, long_documents="cut").log_likelihood(
        documents, summaries
    )
    print("The largest differences are", error, np.abs(np.subtract(found, expected)).max())
    assert error < 1e-4
    assert found == pytest.approx(expected, abs=1e-3)
