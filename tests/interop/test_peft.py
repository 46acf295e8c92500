"""Adapters, AdamW and likelihoods beside PEFT, PyTorch and Transformers, on small models."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from pegasus_jax.checkpoints.arrays import abstract_trained, restore
from pegasus_jax.errors import UserError
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.config import NO_LORA, ComputeConfig
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.step import abstract_state, initial_state, make_train_step
from tests.inference.test_batch_job import decoder, die  # noqa: F401
from tests.interop.foreign import random_ids, update_json, weights_at
from tests.model.support import compile_quickly, mesh_of
from tests.texts import pairs, write_rows

pytestmark = pytest.mark.medium

CONFIG = "adapter_config.json"
INPUTS, TARGETS = random_ids(150, [9, 4, 7, 9]), random_ids(150, [5, 6, 2, 3], seed=1)


def load(name, **options):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **options).eval()


def logits_of(peer):
    """BART's pad and end ids are 1 and 2, and ours are 0 and 1."""
    inputs, targets = (torch.tensor(ids, dtype=torch.long) for ids in (INPUTS, TARGETS))
    inputs, targets = (
        torch.where(x < 2, x + peer.config.pad_token_id, x) for x in (inputs, targets)
    )
    return peer(input_ids=inputs, attention_mask=torch.tensor(INPUTS != 0), labels=targets).logits


def assert_same_logits(peer, other):
    ours, theirs = (logits_of(each).detach().numpy()[TARGETS != 0] for each in (peer, other))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


def save_adapter(base, folder, **settings):
    torch.manual_seed(0)
    usual = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]}
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False, **usual | settings)
    adapted = peft.get_peft_model(load(base), config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.fixture(scope="module")
def _adapter(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(saved, folder)
    return folder


@pytest.fixture
def adapter(_adapter, tmp_path):
    return shutil.copytree(_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("saved", {"target_modules": "all-linear", "use_rslora": True}),
        ("bart", {"target_modules": r".*(encoder_attn\.k_proj|coder\.layers\.1\.fc1)"}),
    ],
)
def test_an_adapter_goes_in_and_out(request, tmp_path, command, family, settings):
    base = request.getfixturevalue(family)
    theirs = save_adapter(base, tmp_path / "theirs", **settings)
    assert (logits_of(theirs) - logits_of(load(base))).abs().max() > 0.05
    command("import", tmp_path / "theirs", "--out", tmp_path / "ours")
    export = ["export", "--checkpoint", tmp_path / "ours", "--out"]
    command(*export, tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), theirs)
    command(*export, tmp_path / "peft", "--format", "peft")
    assert_same_logits(peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "peft"), theirs)


def test_peft_loads_an_adapter_that_we_trained(micro, tmp_path, command):
    command(
        *(*micro.finetune, "--init-from", micro.pretrained, "--workdir", tmp_path / "run"),
        *("--lora-rank", 2, "--steps", 3, "--eval-every", 0, "--learning-rate", 0.2),
    )
    export = ["export", "--checkpoint", tmp_path / "run", "--out"]
    assert "Export that too" in command(*export, tmp_path / "peft", "--format", "peft").err
    command(*export, tmp_path / "merged")
    whole = ["export", "--checkpoint", micro.pretrained, "--out", tmp_path / "base"]
    assert "holds whole weights" in command(*whole, "--format", "peft", status=2).err
    command(*whole)
    merged = load(tmp_path / "merged")
    assert (logits_of(merged) - logits_of(load(tmp_path / "base"))).abs().max() > 0.05
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "peft")
    assert_same_logits(adapted, merged)
    # The base is known by its weights, in any format.
    command("import", tmp_path / "run", "--base", tmp_path / "base", "--out", tmp_path / "moved")


@pytest.mark.parametrize(("family", "has_adapter"), [("bart", True), ("saved", False)])
def test_adamw_follows_pytorch(request, tmp_path, family, has_adapter):
    """Both sides warm up, decay the weights and clip. PyTorch computes in fp64."""
    base, mesh = request.getfixturevalue(family), mesh_of()
    about, parameters, lora = open_checkpoint(base).about, {"weights": weights_at(base)}, NO_LORA
    if has_adapter:
        peer = save_adapter(base, tmp_path, target_modules=["q_proj", "v_proj", "fc2"]).double()
        source = open_checkpoint(tmp_path)
        parameters |= restore(source, abstract_trained(source.about, mesh))
        lora = source.about.adaptation.lora
    else:
        peer = load(base, dtype=torch.float64)
        for stack in peer.model.encoder, peer.model.decoder:
            stack.embed_positions.requires_grad_(False)  # Loading makes the sinusoids trainable.
            stack.embed_tokens.padding_idx = None  # We train the start token, which is the pad.
    config = OptimizerConfig(
        *(0.01, 2),
        name="adamw",
        options={"b2": 0.9, "eps": 1e-5},
        weight_decay=0.5,
        clip_norm=0.3,
        frozen=() if has_adapter else ("logit_bias",),  # Transformers never trains it.
        schedule="constant",
    )
    batch = {}
    for side, ids in ("input", INPUTS), ("target", TARGETS):
        batch |= {f"{side}s": ids, f"{side}_segments": np.int32(ids != 0)}
        batch[f"{side}_positions"] = np.int32(np.indices(ids.shape)[1])
    state = initial_state(parameters, abstract_state(about.model, mesh, config, lora), config)
    step = make_train_step(about.model, ComputeConfig(), config, StepConfig(0.0), mesh, lora)
    step = compile_quickly(step, state, batch)

    trained = [each for each in peer.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0.0), (2, 0.5))
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.9), eps=1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 2))
    labels = torch.tensor(np.where(TARGETS == 1, peer.config.eos_token_id, TARGETS)).long()
    ours, theirs, real = [], [], torch.tensor(TARGETS != 0)
    for _ in range(10):
        state, found = jax.block_until_ready(step(state, batch))
        ours.append([found["loss"], found["gradient_norm"]])
        loss = torch.nn.functional.cross_entropy(logits_of(peer)[real], labels[real])
        optimizer.zero_grad()
        loss.backward()
        theirs.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained, 0.3).item()])
        optimizer.step()
        schedule.step()
    assert theirs[-1][0] < theirs[0][0] - 0.1
    assert theirs[0][1] > 0.3
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("layer_replication", [[0, 2]]),
        ("use_dora", "yes"),
        ("modules_to_save", "lm_head"),
        ("rank_pattern", {"q_proj(": 2}),
        ("alpha_pattern", {"q_proj": "2"}),
        ("trainable_token_indices", [-1]),
        ("init_lora_weights", "pissa"),
        ("of_a_later_release", 1),
        ("r", "3"),
    ],
)
def test_what_cannot_run_is_refused_by_name(adapter, key, value):
    update_json(adapter / CONFIG, **{key: value})
    with pytest.raises(UserError, match=f"Cannot use {adapter}. Its {key} is"):
        open_checkpoint(adapter)


def test_tensors_that_do_not_fit_are_refused(adapter, bart):
    file = adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    first, *_ = tensors
    for changed, message in (
        (tensors | {"base_model.model.pooler.lora_A.weight": torch.ones(1)}, "holds .*pooler"),
        ({name: tensors[name] for name in tensors if name != first}, f"lacks {first}"),
        (tensors | {first: torch.ones(2, 16)}, r"has the shape \(2, 16\)"),
        ({}, "no tensors"),
    ):
        safetensors.torch.save_file(changed, file)
        with pytest.raises(UserError, match=message):
            open_checkpoint(adapter)


def test_a_pickled_adapter_is_read_too(adapter, command):
    expected, file = (
        command("inspect", adapter, "--json").json,
        adapter / "adapter_model.safetensors",
    )
    torch.save(safetensors.torch.load(file.read_bytes()), adapter / "adapter_model.bin")
    file.unlink()
    assert command("inspect", adapter, "--json").json == expected


def test_an_adapter_beside_a_models_files_is_not_passed_over(adapter, saved, tmp_path, command):
    digests = [command("inspect", each, "--json").json["digest"] for each in (adapter, saved)]
    shutil.copy(saved / "config.json", adapter)
    assert command("inspect", adapter, "--json").json["digest"] == digests[0]
    shutil.copytree(saved, adapter, dirs_exist_ok=True)
    assert "both a model and an adapter" in command("inspect", adapter, status=2).err
    command("import", adapter, "--base", adapter, "--out", tmp_path / "out")
    assert command("inspect", tmp_path / "out", "--json").json["digest"] == digests[0] != digests[1]


@pytest.mark.parametrize(
    "job",
    [["summarize", "in.jsonl", "--out", "o.csv"], ["evaluate", "--data", "in.jsonl", "--out", "o"]],
)
@pytest.mark.parametrize("pattern", [{}, {"q_proj": 9}], ids=["plain", "merged"])
def test_a_job_knows_its_adapters_base_by_content(
    adapter,
    saved,
    tmp_path,
    command,
    decoder,  # noqa: F811
    job,
    pattern,
):
    write_rows(tmp_path / "in.jsonl", pairs(40))
    base = shutil.copytree(saved, tmp_path / "base")
    update_json(adapter / CONFIG, base_model_name_or_path=str(base), alpha_pattern=pattern)
    decoder.act_after(10, die)
    command(*job, "--checkpoint", adapter, status=130)
    decoder.act_after(0, lambda: None)
    tensors = safetensors.torch.load((base / "model.safetensors").read_bytes())
    doubled = {name: 2 * each if "fc1" in name else each for name, each in tensors.items()}
    safetensors.torch.save_file(doubled, base / "model.safetensors")
    assert "made with other weights" in command(*job, "--checkpoint", adapter, status=2).err
    update_json(adapter / CONFIG, base_model_name_or_path=str(saved))
    command(*job, "--checkpoint", adapter)
    assert 0 < decoder.seen < 40


def test_a_base_that_is_not_there_is_named_and_can_be_given(adapter, saved, tmp_path, command):
    assert json.loads((adapter / CONFIG).read_text())["base_model_name_or_path"] == str(saved)
    digest, out = command("inspect", adapter, "--json").json["digest"], tmp_path / "out"
    for base, message in (
        (None, "does not name its base"),
        (str(adapter), "is an adapter itself"),
        (str(tmp_path / "gone"), "gone, cannot be opened"),
    ):
        update_json(adapter / CONFIG, base_model_name_or_path=base)
        assert message in command("import", adapter, "--out", out, status=2).err
    assert "not an adapter" in command("import", saved, "--base", saved, "--out", out, status=2).err
    command("import", adapter, "--base", saved, "--out", out)
    assert command("inspect", out, "--json").json["digest"] == digest
