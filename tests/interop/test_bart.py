"""BART with random weights, against Transformers, and through every command."""

import json
import logging

import numpy as np
import pytest
import safetensors.numpy

from pegasus_jax import Summarizer
from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.errors import UserError
from pegasus_jax.loading.conversion import export_model, import_model
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.paths import as_path
from pegasus_jax.training.config import OptimizerConfig
from tests.interop import barts
from tests.interop.foreign import (
    copy_without,
    our_logits,
    random_ids,
    save_ours,
    save_peer,
    small_peer,
    update_json,
    weights_at,
)
from tests.interop.peers import transformers_logits
from tests.jobs import metrics, outcome
from tests.model.support import mesh_of, random_weights
from tests.texts import documents, pairs

TEXTS = documents(12, seed=3, sentences=(1, 12))  # Some are longer than the 64 positions.
AS_RELEASED = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "min_length": 6}
FORCED = {"forced_bos_token_id": 0, "forced_eos_token_id": 2}


def test_logits_equal_those_of_transformers_on_a_mesh(bart):
    rows = [{"document": text, "summary": text[:40]} for text in TEXTS[:4]]
    assert barts.largest_logit_error(bart, rows, mesh_of(1, 2, 2)) < 2e-5


@pytest.mark.slow
def test_each_family_takes_either_activation_and_scale(vocabulary, tmp_path):
    bart = barts.save_small_bart(tmp_path / "b", activation_function="relu", scale_embedding=True)
    assert barts.largest_logit_error(bart, pairs(2)) < 2e-5
    peer = small_peer(vocabulary, activation_function="gelu", scale_embedding=False)
    ids = random_ids(vocabulary.size, [9, 9]), random_ids(vocabulary.size, [5, 5], seed=1)
    ours = our_logits(save_peer(peer, vocabulary, tmp_path / "p"), *ids)
    np.testing.assert_allclose(ours, transformers_logits(peer, *ids), atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        AS_RELEASED | FORCED | {"no_repeat_ngram_size": 3},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                {"repetition_penalty": 1.3},
                {"repetition_penalty": 1.3, "num_beams": 3} | FORCED,
                {"no_repeat_ngram_size": 1},  # The start token is the end id, so it never ends.
            )
        ),
    ],
    ids=str,
)
def test_the_generation_config_gives_the_summaries_of_generate(bart, tmp_path, settings):
    folder = copy_without(bart, tmp_path / "model")
    update_json(folder / "generation_config.json", max_length=14)
    without = barts.generate(folder, TEXTS)
    update_json(folder / "generation_config.json", **settings)
    expected = barts.generate(folder, TEXTS)
    assert Summarizer(folder, long_documents="cut").summarize(TEXTS) == expected != without
    export_model(folder, as_path(tmp_path / "out"))
    assert barts.generate(tmp_path / "out", TEXTS) == expected


@pytest.mark.slow
def test_twenty_losses_equal_those_of_pytorch(bart, tmp_path):
    # Transformers keeps this bias fixed, and we would train it. The released ones are zero.
    file = copy_without(bart, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(
        tensors | {"final_logits_bias": tensors["final_logits_bias"] * 0}, file, {"format": "pt"}
    )
    batches = [pairs(4, seed) for seed in range(20)]
    ours, theirs = barts.losses_of_both(file.parent, batches, OptimizerConfig(0.01), (40, 12))
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)
    assert ours[-1] < ours[0] - 1


def test_import_and_export_return_every_tensor(bart, tmp_path):
    ours = import_model(bart, as_path(tmp_path / "ours"))
    assert export_model(tmp_path / "ours", as_path(tmp_path / "back")) == []
    before, after = (
        safetensors.numpy.load_file(f / "model.safetensors") for f in (bart, tmp_path / "back")
    )
    np.testing.assert_equal(after, before)
    back = open_checkpoint(tmp_path / "back").about
    assert (back.model, back.vocabulary.digest) == (ours.about.model, ours.about.vocabulary.digest)


def test_a_folder_as_old_as_the_released_ones_opens(bart, tmp_path):
    folder = copy_without(bart, tmp_path / "old", "tokenizer*", "generation_config.json")
    update_json(folder / "config.json", force_bos_token_to_be_generated=True, num_beams=4)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    tensors["encoder.version"] = np.array([2], np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    old, new = open_checkpoint(folder).about, open_checkpoint(bart).about
    assert (old.decoding.force_start, old.decoding.beam_size) == (True, 4)
    assert [*map(old.vocabulary.encode, TEXTS)] == [*map(new.vocabulary.encode, TEXTS)]
    assert digest(weights_at(folder)) == digest(weights_at(bart))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config", "normalize_before", True),
        ("config", "eos_token_id", 0),
        ("config", "vocab_size", 9000),
        ("generation_config", "decoder_start_token_id", [0, 2]),
    ],
)
def test_settings_that_cannot_come_along_are_named(bart, tmp_path, file, key, value):
    folder = copy_without(bart, tmp_path / "model", "model.safetensors")
    update_json(folder / f"{file}.json", **{key: value})
    with pytest.raises(UserError, match=f"Cannot use {folder}. .*{key}"):
        open_checkpoint(folder)


def test_a_generation_setting_that_is_unknown_is_named(bart, tmp_path, caplog):
    folder = copy_without(bart, tmp_path / "model")
    update_json(folder / "generation_config.json", top_z=3, use_cache=False)
    with caplog.at_level(logging.WARNING):
        open_checkpoint(folder)
    assert caplog.messages[-1].endswith("unknown here: top_z.")


def test_lengths_past_the_positions_are_refused(bart, saved, micro, command, tmp_path):
    for flag in ("--input-length", "--max-length"):
        for run in (["summarize", micro.pairs], ["evaluate", "--data", micro.held_out]):
            result = command(*run, "--checkpoint", bart, flag, 65, status=2)
            assert f"Give {flag} 64 or less" in result.err
    run = ["finetune", "--data", micro.pairs, "--init-from", bart, "--workdir", tmp_path / "run"]
    assert "Give --target-length 64" in command(*run, "--target-length", 65, status=2).err
    with pytest.raises(UserError, match="no such token"):
        Summarizer(saved, force_start=True)


def test_a_model_of_no_family_is_not_exported(bart, vocabulary, tmp_path):
    theirs = open_checkpoint(bart).about.vocabulary
    for name, switches, words, message in (
        ("a", {"norm": "after"}, vocabulary, "PEGASUS cannot have Model.norm = 'after'"),
        ("b", {}, theirs, "PEGASUS's layers but another family's tokenizer.json"),
    ):
        model = ModelConfig(words.size, 8, 8, 2, 1, 1, **switches)
        save_ours(tmp_path / name, random_weights(model), model, words)
        with pytest.raises(UserError, match=message):
            export_model(tmp_path / name, as_path(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["import", "export"])
def test_a_full_disk_leaves_nothing_in_the_way(bart, tmp_path, command, monkeypatch, name):
    def write_bytes(path, content):
        raise OSError(28, "No space left on device")

    run = [name, *["--checkpoint"] * (name == "export"), bart, "--out", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(paths, "write_bytes", write_bytes)
        assert "No space left" in command(*run, status=1).err
    assert not list((tmp_path / "out").iterdir())
    command(*run)


@pytest.mark.parametrize("is_exported", [False, True])
def test_pretraining_without_a_mask_row_is_refused_with_a_remedy(
    micro, command, tmp_path, is_exported
):
    folder = barts.save_small_bart(tmp_path / "cnn", has_mask_row=False)
    if is_exported:
        command("export", "--checkpoint", folder, "--out", folder := tmp_path / "exported")
    run = ["pretrain", "--data", micro.corpus, "--init-from", folder, "--workdir", tmp_path / "run"]
    assert "resize_token_embeddings" in command(*run, status=2).err
    tokenizer, peer = barts.load(folder)
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    peer.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    peer.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    mask = open_checkpoint(folder).about.vocabulary.ids.sentence_mask
    assert mask == len(tokenizer) - 1 == tokenizer.mask_token_id


@pytest.mark.slow
def test_from_gap_sentences_through_a_resumed_finetuning_to_transformers(
    bart, micro, command, tmp_path
):
    source = copy_without(bart, tmp_path / "source")
    update_json(source / "generation_config.json", **FORCED)
    pre = ["pretrain", "--data", micro.corpus, "--init-from", source, "--eval-every", 0]
    command(*pre, "--workdir", tmp_path / "pre", "--steps", 30, "--batch-size", 8)
    losses = [row["loss"] for row in metrics(tmp_path / "pre")]
    assert losses[-1] < losses[0] - 1
    assert open_checkpoint(tmp_path / "pre").about.input_length == 64

    tune = [*micro.finetune, "--init-from", tmp_path / "pre", "--mesh", "data=2,fsdp=2,tensor=2"]
    tune += ["--eval-every", 20, "--learning-rate", 0.03]
    # Or a model that has learned so little may write nothing.
    tune += ["--gin.Decoding.min_length=8", "--gin.Decoding.no_repeat_ngram_size=2"]
    for workdir, steps in (("whole", 40), ("resumed", 20), ("resumed", 40)):
        command(*tune, "--workdir", tmp_path / workdir, "--steps", steps)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    assert open_checkpoint(tmp_path / "whole").about.decoding.force_start

    run = ["--checkpoint", tmp_path / "whole"]
    command("export", *run, "--out", tmp_path / "out")
    command("evaluate", *run, "--data", micro.held_out, "--out", tmp_path / "scores")
    rows = [json.loads(line) for line in (tmp_path / "scores" / "predictions.jsonl").open()]
    expected = barts.generate(tmp_path / "out", [row["document"] for row in pairs(20, seed=1)])
    assert [row["prediction"] for row in rows] == expected
    assert all(expected)
