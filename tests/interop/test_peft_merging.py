"""Adapters as people save them, beside what PEFT computes from them without merging."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from pegasus_jax.errors import UserError
from pegasus_jax.loading.opening import open_checkpoint
from tests.interop.barts import save_small_bart
from tests.interop.foreign import our_logits, save_ours, save_peer, update_json, weights_at
from tests.interop.test_peft import CONFIG, INPUTS, TARGETS, assert_same_logits, load, logits_of

pytestmark = pytest.mark.medium

TARGET_MODULES = ["q_proj", "v_proj", "q", "v"]
IDS = [int(INPUTS[0, 0]), int(TARGETS[0, 0])]  # The encoder sees one, and the decoder the other.


def save_t5(folder, vocabulary, *, is_gated):
    """A gated one has an output table of its own, as Flan-T5 has."""
    config = transformers.T5Config(
        d_model=16,
        d_kv=6,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        vocab_size=vocabulary.size + 8,
        decoder_start_token_id=0,
        feed_forward_proj="gated-gelu" if is_gated else "relu",
        tie_word_embeddings=not is_gated,
    )
    torch.manual_seed(0)
    peer = transformers.T5ForConditionalGeneration(config)
    if is_gated:
        peer.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(peer.lm_head.weight))
    return save_peer(peer, vocabulary, folder)


@pytest.fixture(scope="module")
def bases(saved, bart, vocabulary, tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return {
        "pegasus": saved,
        "bart": bart,
        "scaled_bart": save_small_bart(folder("bart"), scale_embedding=True),
        "t5": save_t5(folder("t5"), vocabulary, is_gated=False),
        "flan": save_t5(folder("flan"), vocabulary, is_gated=True),
    }


def resized(base, rows):
    peer = load(base)
    if rows:
        peer.resize_token_embeddings(peer.config.vocab_size + rows, mean_resizing=False)
    return peer


def train_and_save(base, folder, *, rows=0, tables="auto", also=(), **settings):
    """Moves all that PEFT would train, and `also`. Gives what PEFT loads from the folder."""
    torch.manual_seed(0)
    usual = {"r": 3, "lora_alpha": 5, "target_modules": TARGET_MODULES}
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **usual | settings)
    adapted = peft.get_peft_model(resized(base, rows), config)
    with torch.no_grad():
        for name, tensor in adapted.named_parameters():
            if tensor.requires_grad or name.endswith(also):
                tensor += 0.1 * torch.randn_like(tensor)
    adapted.save_pretrained(folder, save_embedding_layers=tables)
    return peft.PeftModel.from_pretrained(resized(base, rows), folder).eval()


def assert_computes(name, theirs):
    ours, expected = our_logits(name, INPUTS, TARGETS), logits_of(theirs).detach().numpy()
    if theirs.config.model_type == "bart":
        expected[..., :3] = expected[..., [1, 2, 0]]
    real = TARGETS != 0
    np.testing.assert_allclose(np.asarray(ours)[real], expected[real], rtol=0, atol=1e-4)


PATTERNS = {"rank_pattern": {r"layers\.0.*v_proj": 5, "v": 1}, "alpha_pattern": {"q_proj|q": 11}}
TABLES = {"target_modules": [*TARGET_MODULES, "embed_tokens", "lm_head"]}
KINDS = [
    ("bart", "shared", {"use_dora": True, "target_modules": "all-linear"}),
    ("flan", "own_output", {"use_dora": True, "target_modules": "all-linear", **PATTERNS}),
    ("pegasus", "shared", {"use_rslora": True, **PATTERNS}),
    ("bart", "own_output", {"modules_to_save": ["lm_head", "final_layer_norm"], "tables": True}),
    ("t5", "own_output", {"modules_to_save": ["lm_head", "shared", "layer_norm"]}),
    ("pegasus", "separate", {"modules_to_save": ["embed_tokens", "embed_positions", "fc1"]}),
    ("bart", "shared", {"also": ("shared.weight",), "tables": True}),
    ("flan", "own_output", {"also": ("shared.weight", "lm_head.weight"), "tables": True}),
    ("t5", "shared", {"rows": -4}),
    ("pegasus", "own_output", {"rows": 4, "modules_to_save": ["lm_head"]}),
    ("bart", "shared", {"trainable_token_indices": IDS}),
    ("flan", "own_output", {"trainable_token_indices": IDS, "tables": True}),
    ("t5", "separate", {"trainable_token_indices": {"embed_tokens": IDS}}),
    ("t5", "own_output", {"trainable_token_indices": {"shared": IDS, "lm_head": [7]}}),
    ("t5", "own_output", {"trainable_token_indices": IDS, "target_modules": ["lm_head"]}),
    ("scaled_bart", "separate", TABLES),
    ("scaled_bart", "separate", {"use_dora": True, **TABLES}),
    ("t5", "shared", {"target_modules": ["relative_attention_bias", "shared"]}),
    ("pegasus", "own_output", {"bias": "all", "modules_to_save": ["encoder_attn", "lm_head"]}),
    ("bart", "shared", {"bias": "lora_only"}),
    ("bart", "own_output", {"lora_bias": True, "target_modules": ["fc2", "lm_head"]}),
]


@pytest.mark.parametrize(("family", "embeddings", "settings"), KINDS, ids=str)
def test_an_adapter_opens_merged(bases, tmp_path, family, embeddings, settings):
    theirs = train_and_save(bases[family], tmp_path, **settings)
    about = open_checkpoint(tmp_path).about
    assert (about.adaptation, about.model.embeddings) == (None, embeddings)
    assert_computes(tmp_path, theirs)


@pytest.mark.parametrize("family", ["bart", "flan"])
def test_tables_that_equal_the_bases_leave_it_an_adapter(bases, tmp_path, family):
    train_and_save(bases[family], tmp_path / "bare")
    theirs = train_and_save(bases[family], tmp_path / "tables", tables=True)
    bare, tables = (open_checkpoint(tmp_path / x).about.adaptation for x in ("bare", "tables"))
    assert tables == bare is not None
    assert_computes(tmp_path / "tables", theirs)


def test_added_tokens_come_from_the_tokenizer_beside_it(bart, tmp_path, command):
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(bart), tmp_path / "adapter"
    size = len(tokenizer)
    tokenizer.add_tokens(["<turn>", "<scene>"])
    theirs = train_and_save(bart, folder, rows=2, trainable_token_indices=[size, size + 1])
    assert "no tokenizer" in command("inspect", folder).err
    tokenizer.save_pretrained(folder)
    (ids,) = open_checkpoint(folder).about.vocabulary.encode_all(["One<scene>two<turn>"])
    assert [x for x in ids if x >= size] == [size + 1, size]
    assert_computes(folder, theirs)


@pytest.mark.parametrize("starts_from_zero", [False, True])
def test_the_base_may_be_in_our_format(saved, tmp_path, command, starts_from_zero):
    about = open_checkpoint(saved).about
    conventions = {"start_token": "zero", "position_frequencies": "tensorflow"}
    model = type(about.model)(**vars(about.model) | (conventions if starts_from_zero else {}))
    ours = save_ours(tmp_path / "ours", weights_at(saved), model, about.vocabulary)
    command("export", "--checkpoint", ours, "--out", tmp_path / "base")
    settings = {"use_dora": True, "bias": "all", "tables": True}
    theirs = train_and_save(tmp_path / "base", tmp_path / "adapter", **settings)
    shutil.rmtree(tmp_path / "base")
    command("import", tmp_path / "adapter", "--base", ours, "--out", tmp_path / "merged")
    assert open_checkpoint(tmp_path / "merged").about.model == model
    assert_computes(tmp_path / "merged", theirs)

    for file in (each for each in ours.rglob("weights/**/d/*") if each.is_file()):
        file.write_bytes(b"")
    again = ["import", tmp_path / "adapter", "--base", ours, "--out", tmp_path / "again"]
    assert "is damaged" in command(*again, status=2).err
    assert not (tmp_path / "again").exists()


def test_the_digest_covers_the_settings(bart, tmp_path):
    train_and_save(bart, tmp_path, use_dora=True)
    before = open_checkpoint(tmp_path).digest
    update_json(tmp_path / CONFIG, lora_alpha=6)
    assert open_checkpoint(tmp_path).digest != before


def test_a_merged_adapter_is_exported_and_adapted_again(micro, saved, tmp_path, command):
    folder, run = tmp_path / "adapter", tmp_path / "run"
    theirs = train_and_save(saved, folder, use_dora=True, modules_to_save=["lm_head"])
    command("export", "--checkpoint", folder, "--out", tmp_path / "whole")
    assert_same_logits(load(tmp_path / "whole"), theirs)
    command(
        *(*micro.finetune, "--init-from", folder, "--workdir", run, "--lora-rank", 2),
        *("--steps", 2, "--eval-every", 0, "--learning-rate", 0.2),
    )
    command("export", "--checkpoint", run, "--format", "peft", "--out", tmp_path / "second")
    second = peft.PeftModel.from_pretrained(load(tmp_path / "whole"), tmp_path / "second")
    assert (logits_of(second) - logits_of(theirs)).abs().max() > 0.01
    for name in run, tmp_path / "second":
        assert_computes(name, second)
    update_json(folder / CONFIG, base_model_name_or_path=str(tmp_path / "gone"))
    assert "gone, cannot be opened" in command("inspect", run, status=2).err


def test_what_cannot_be_merged_is_refused(bases, tmp_path, command):
    def refusal(folder):
        message = command("import", folder, "--out", tmp_path / "out", status=2).err
        assert not (tmp_path / "out").exists()
        return message

    train_and_save(bases["t5"], tmp_path / "biased", lora_bias=True)
    assert "Its lora_bias is True" in refusal(tmp_path / "biased")
    train_and_save(
        bases["bart"], tmp_path / "head", rows=2, tables=False, modules_to_save=["lm_head"]
    )
    assert "save_embedding_layers=True" in refusal(tmp_path / "head")

    folder = tmp_path / "tokens"
    train_and_save(bases["bart"], folder, trainable_token_indices=IDS)
    config = json.loads((folder / CONFIG).read_text())
    for change, message in (
        ({"trainable_token_indices": [3, 9000]}, "trainable_token_indices go up to 9,000"),
        ({"trainable_token_indices": [3]}, "trainable_tokens_delta has the shape (2, 16)"),
        ({"rank_pattern": {"q_proj": 2}}, "q_proj.lora_A.weight has the shape (3, 16)"),
        ({"use_dora": True}, "lora_magnitude_vector"),
    ):
        update_json(folder / CONFIG, **config | change)
        assert message in refusal(folder)


@pytest.mark.parametrize(
    ("family", "modules"), [("t5", ["q", "v", "wi"]), ("flan", ["q", "wi_0", "wi_1", "wo"])]
)
def test_t5s_adapter_goes_in_and_out(bases, tmp_path, command, family, modules):
    theirs = train_and_save(bases[family], tmp_path / "theirs", target_modules=modules)
    command("import", tmp_path / "theirs", "--out", tmp_path / "ours")
    assert_computes(tmp_path / "ours", theirs)
    out = tmp_path / "peft"
    command("export", "--checkpoint", tmp_path / "ours", "--format", "peft", "--out", out)
    assert_same_logits(peft.AutoPeftModelForSeq2SeqLM.from_pretrained(out), theirs)
    files = (each / "adapter_model.safetensors" for each in (out, tmp_path / "theirs"))
    ours, saved = map(safetensors.torch.load_file, files)
    assert ours.keys() == saved.keys()


def test_an_adapter_keeps_its_prefix_and_the_side_that_it_cuts(bases, tmp_path, command):
    base, out = shutil.copytree(bases["t5"], tmp_path / "base"), tmp_path / "peft"
    update_json(base / "config.json", task_specific_params={"summarization": {"prefix": "tl: "}})
    update_json(base / "tokenizer_config.json", truncation_side="left")
    train_and_save(base, tmp_path / "theirs")
    command("import", tmp_path / "theirs", "--out", tmp_path / "ours")
    command("export", "--checkpoint", tmp_path / "ours", "--format", "peft", "--out", out)

    update_json(base / "config.json", task_specific_params=None)
    update_json(base / "tokenizer_config.json", truncation_side="right")
    for folder, expected in (out, ("tl: ", "left")), (tmp_path / "theirs", ("", "right")):
        about = open_checkpoint(folder).about
        assert (about.prefix, about.truncation_side) == expected

    own = json.loads((out / "pegasus_jax.json").read_text())["pegasus_jax"]
    update_json(out / "pegasus_jax.json", pegasus_jax=own | {"truncation_side": "up"})
    with pytest.raises(UserError, match="its truncation_side neither"):
        open_checkpoint(out)
