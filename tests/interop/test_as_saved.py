"""Models that Transformers runs, though no released one is like them: we give its results."""

import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from pegasus_jax import Summarizer, UserError
from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.loading.conversion import export_model
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.runtime.paths import as_path
from pegasus_jax.text.ids import PEGASUS_IDS
from tests.interop import barts
from tests.interop.foreign import copy_without, update_json, weights_at
from tests.interop.t5s import save_small_t5
from tests.interop.test_serving import served
from tests.jobs import metrics
from tests.texts import documents

TEXTS = documents(8, seed=3, sentences=(1, 12))
ROWS = [{"document": text, "summary": text[:40]} for text in TEXTS[:4]]
TABLES = "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"


def rewrite(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def moved(tensor, spread=0.1):
    torch.manual_seed(int(tensor.abs().sum()))
    return tensor + spread * torch.randn_like(tensor)


def never_unknown(tensors):
    """We show that token, and Transformers leaves it out."""
    tensors["final_logits_bias"][0, PEGASUS_IDS.unknown] = -30
    return tensors


def trained_positions(folder, spread=0.1, stacks=("encoder", "decoder")):
    names = [f"model.{stack}.embed_positions.weight" for stack in stacks]
    rewrite(folder, lambda x: x | {name: moved(x[name], spread) for name in names})


def spare_rows(folder):
    peer = barts.load(folder)[1]
    peer.resize_token_embeddings(peer.config.vocab_size, pad_to_multiple_of=64, mean_resizing=False)
    peer.save_pretrained(folder)


def untied(folder, *own):
    update_json(folder / "config.json", tie_word_embeddings=False)

    def change(tensors):
        tables = [tensors["model.shared.weight"]] * 3
        tables[1] = moved(tables[1]) if "decoder" in own else tables[1]
        tables[2] = moved(tables[2], 0.2)
        return tensors | {name: x.clone() for name, x in zip(TABLES, tables, strict=True)}

    rewrite(folder, change)


def starting_from(folder, start):
    for file in "config.json", "generation_config.json":
        update_json(folder / file, decoder_start_token_id=start)


# The family, what was done to it, and the setting that shows it.
KINDS = {
    "trained positions": ("pegasus", trained_positions, {"learned_positions": 64}),
    "one stack's positions, trained by less than bfloat16 rounds": (
        "pegasus",
        lambda folder: trained_positions(folder, 3e-4, ["decoder"]),
        {"learned_positions": 64},
    ),
    "spare rows": ("bart", spare_rows, {"vocab_size": 384}),
    "spare rows of PEGASUS": ("pegasus", spare_rows, {"vocab_size": 192}),
    "own output": ("bart", untied, {"embeddings": "own_output"}),
    "three tables": ("pegasus", lambda x: untied(x, "decoder"), {"embeddings": "separate"}),
    "start at <s>": ("bart", lambda x: starting_from(x, 0), {"start_token": 2}),
    "start at padding": ("bart", lambda x: starting_from(x, 1), {"start_token": "embedding"}),
    "start at a reserved id": ("pegasus", lambda x: starting_from(x, 50), {"start_token": 50}),
}


@pytest.fixture
def changed(saved, bart, tmp_path):
    def make(kind):
        family, change, _ = KINDS[kind]
        folder = tmp_path / "model"
        if family == "bart":
            copy_without(bart, folder)
        else:  # With a tokenizer that Transformers reads as we do.
            source = copy_without(saved, tmp_path / "source")
            update_json(source / "generation_config.json", max_length=12)
            rewrite(source, never_unknown)
            export_model(source, as_path(folder))
        update_json(folder / "generation_config.json", max_length=12, no_repeat_ngram_size=2)
        change(folder)
        return folder

    return make


@pytest.mark.medium
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_summaries_are_transformers_and_survive_export(changed, tmp_path, kind):
    folder, expected = changed(kind), KINDS[kind][2]
    model = open_checkpoint(folder).about.model
    assert {name: getattr(model, name) for name in expected} == expected
    assert barts.largest_logit_error(folder, ROWS) < 3e-5
    summaries = barts.generate(folder, TEXTS)
    assert Summarizer(folder, long_documents="cut").summarize(TEXTS) == summaries
    export_model(folder, as_path(out := tmp_path / "out"))
    assert barts.generate(out, TEXTS) == summaries
    assert open_checkpoint(out).about.model == model
    assert digest(weights_at(out)) == digest(weights_at(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["trained positions", "spare rows", "three tables", "start at a reserved id"]
)
def test_it_is_trained_on_and_served(changed, micro, command, tmp_path, kind):
    run = ["--workdir", tmp_path / "run", "--init-from", changed(kind), "--eval-every=0"]
    for steps in 2, 4:
        command(*micro.finetune, *run, "--mesh=fsdp=4,tensor=2", "--steps", steps)
    assert np.isfinite([row["loss"] for row in metrics(tmp_path / "run")]).sum() == 4
    command("export", "--checkpoint", run[1], "--format=ctranslate2", "--out", tmp_path / "out")
    assert served(tmp_path / "out", TEXTS) == Summarizer(run[1], long_documents="cut").summarize(
        TEXTS
    )


def test_the_start_id_of_generation_holds_where_the_config_has_none(bart, tmp_path):
    folder = copy_without(bart, tmp_path / "model")
    update_json(folder / "config.json", decoder_start_token_id=None)
    update_json(folder / "generation_config.json", decoder_start_token_id=7)
    assert transformers.GenerationConfig.from_pretrained(folder).decoder_start_token_id == 7
    assert open_checkpoint(folder).about.model.start_id == 7


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.model.{name}",
        lambda name: name.replace("layers.1.", "layers.1._checkpoint_wrapped_module."),
    ],
    ids=["compiled", "in a module of a parallel run", "wrapped inside"],
)
def test_the_names_of_a_wrapped_model_are_read(bart, tmp_path, rename):
    folder = copy_without(bart, tmp_path / "model")
    rewrite(folder, lambda tensors: {rename(name): x for name, x in tensors.items()})
    assert digest(weights_at(folder)) == digest(weights_at(bart))


@pytest.fixture(params=["bart", "pegasus", "t5"])
def parted(request, saved, bart, tmp_path):
    """A whole model, its copy without a tokenizer, and its tokenizer.json under another name."""
    whole = tmp_path / "whole"
    source = {"bart": bart, "pegasus": saved}.get(request.param) or save_small_t5(tmp_path / "t5")
    export_model(source, as_path(whole))
    shutil.copy(whole / "tokenizer.json", tmp_path / "words.json")
    return (
        whole,
        copy_without(whole, tmp_path / "bare", "tokenizer*", "*.model"),
        tmp_path / "words.json",
    )


def test_vocab_supplies_a_tokenizer_and_replaces_none(parted, bart, saved, command, tmp_path):
    whole, bare, file = parted
    assert "give it as --vocab" in command("import", bare, "--out", tmp_path / "a", status=2).err
    command("import", bare, "--vocab", file, "--out", tmp_path / "a")
    ids = (map(open_checkpoint(x).about.vocabulary.encode, TEXTS) for x in (tmp_path / "a", whole))
    np.testing.assert_equal(*map(list, ids))
    is_bart = open_checkpoint(whole).about.model.family == "bart"
    other = saved / "spiece.model" if is_bart else bart / "tokenizer.json"
    for folder in whole, bare:
        assert (
            "vocabulary"
            in command("import", folder, "--vocab", other, "--out", tmp_path / "b", status=2).err
        )
    assert not (tmp_path / "b").exists()


def test_an_adapter_is_cut_on_the_side_that_its_own_tokenizer_says(bart, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(barts.load(bart)[1], lora).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(bart, truncation_side="left").save_pretrained(
        tmp_path
    )
    assert open_checkpoint(tmp_path).about.truncation_side == "left"


@pytest.mark.slow
def test_an_adapter_of_a_model_without_a_tokenizer_resumes_and_opens(
    parted, micro, command, tmp_path
):
    whole, bare, file = parted
    run = [*micro.finetune, "--lora-rank=2", "--eval-every=0", "--workdir"]
    command(*run, tmp_path / "a", "--init-from", whole, "--steps=2")
    for steps in 1, 2:
        command(*run, tmp_path / "b", "--init-from", bare, "--vocab", file, "--steps", steps)
    assert digest(weights_at(tmp_path / "b")) == digest(weights_at(tmp_path / "a"))
    write = ["summarize", micro.held_out, "--max-length=5", "--input-length=32", "--checkpoint"]
    assert command(*write, bare, "--vocab", file).out == command(*write, whole).out


def test_export_keeps_the_prefix_and_the_side_and_refuses_what_it_would_drop(bart, tmp_path):
    folder = copy_without(bart, tmp_path / "model")
    update_json(folder / "config.json", prefix="Sum up: ")
    update_json(folder / "tokenizer_config.json", truncation_side="left")
    (note,) = export_model(folder, as_path(tmp_path / "out"))
    about = open_checkpoint(tmp_path / "out").about
    assert (about.prefix, about.truncation_side, "'Sum up: '" in note) == ("Sum up: ", "left", True)
    update_json(folder / "generation_config.json", bad_words_ids=[[9]])
    with pytest.raises(UserError, match=r"sets bad_words_ids to .*Remove that key"):
        export_model(folder, as_path(tmp_path / "again"))
    assert not (tmp_path / "again").exists()
