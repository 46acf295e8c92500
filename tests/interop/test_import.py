"""Folders that Transformers and PyTorch wrote, against Transformers' own model."""

import copy
import json
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.errors import UserError
from pegasus_jax.interop.weight_files import read_pytorch
from pegasus_jax.loading.opening import open_checkpoint
from tests.interop.foreign import (
    SMALL,
    copy_without,
    our_logits,
    random_ids,
    save_peer,
    small_peer,
    update_json,
    weights_at,
)
from tests.interop.peers import random_transformers_model, transformers_logits
from tests.model.support import mesh_of

POSITIONS = "model.encoder.embed_positions.weight"


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def with_tensors(saved, folder, change):
    tensors = tensors_in(saved)
    change(tensors)
    copy_without(saved, folder, "model.safetensors")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def assert_same_logits(name, peer, lengths, tolerance, mesh=None):
    inputs, targets = (random_ids(peer.config.vocab_size, each) for each in lengths)
    theirs = transformers_logits(peer, inputs, targets)[targets != 0]
    ours = our_logits(name, inputs, targets, mesh)[targets != 0]
    print(f"Logits of deviation {theirs.std():.2f} differ by {np.abs(ours - theirs).max():.1e}.")
    assert theirs.std() > 0.5
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name], tensor, err_msg=name, strict=True)


def test_logits_match_on_a_mesh(saved, peer):
    assert_same_logits(saved, peer, ([64, 9, 2, 30], [5, 20, 1, 11]), 1e-4, mesh_of(2, 2, 2))


def test_import_then_export_returns_every_tensor(saved, tmp_path, command):
    folder = copy_without(saved, tmp_path / "source")
    update_json(folder / "tokenizer_config.json", model_max_length=32)
    update_json(folder / "generation_config.json", max_length=10)
    command("import", folder, "--out", tmp_path / "ours")
    command("export", "--checkpoint", tmp_path / "ours", "--out", tmp_path / "back")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(saved))

    facts = [command("inspect", each, "--json").json for each in (folder, tmp_path / "ours")]
    assert facts[0] | {"path": ""} == facts[1] | {"path": ""}
    assert (facts[0]["input_length"], facts[0]["target_length"]) == (32, 10)
    assert f"import of {folder} (Transformers)" in command("inspect", tmp_path / "ours").out
    assert "not empty" in command("import", folder, "--out", tmp_path / "ours", status=2).err
    assert "already" in command("import", tmp_path / "ours", "--out", tmp_path / "x", status=2).err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["shards", "zip", "legacy", "zip shards"])
def test_each_file_format_gives_the_same_weights(saved, peer, vocabulary, tmp_path, form, dtype):
    rounded, folder = copy.deepcopy(peer).to(dtype), tmp_path / "model"
    state = rounded.state_dict()  # With the tied tables, as older releases saved them.
    if form == "shards":
        save_peer(rounded, vocabulary, folder, max_shard_size="8KB")
        assert len(list(folder.glob("*.safetensors"))) > 2
    else:
        copy_without(saved, folder, "model.safetensors")
    if form == "zip shards":
        files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
        update_json(folder / "pytorch_model.bin.index.json", weight_map=files)
        for file in set(files.values()):
            torch.save({k: v for k, v in state.items() if files[k] == file}, folder / file)
    elif form != "shards":
        torch.save(
            state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "zip"
        )
    expected = jax.tree.map(
        lambda x: torch.tensor(np.asarray(x)).to(dtype).float().numpy(), weights_at(saved)
    )
    assert digest(weights_at(folder)) == digest(expected)


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_of_one_storage_are_read(tmp_path, is_zip):
    base = torch.arange(60.0).reshape(6, 10)
    state = {"turned": base.T, "cut": base[2:, 3::2], "own": torch.nn.Parameter(base.double())}
    torch.save(state, tmp_path / "a.bin", _use_new_zipfile_serialization=is_zip)
    read = {name: np.asarray(each) for name, each in read_pytorch(tmp_path / "a.bin").items()}
    assert_same_tensors(read, {name: each.detach().numpy() for name, each in state.items()})


@pytest.mark.parametrize("form", ["zip", "legacy", "bare"])
def test_a_pickles_code_is_not_run(saved, tmp_path, form):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = copy_without(saved, tmp_path / "model", "model.safetensors") / "pytorch_model.bin"
    if form == "bare":
        file.write_bytes(pickle.dumps(MakesFolder()))
    else:
        torch.save({"a": MakesFolder()}, file, _use_new_zipfile_serialization=form == "zip")
    with pytest.raises(UserError, match=r"asks for '\w+\.mkdir'"):
        open_checkpoint(file.parent)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_a_cut_file_is_refused(saved, peer, tmp_path, form):
    folder = copy_without(saved, tmp_path / "model")
    file = folder / "model.safetensors"
    if form != "safetensors":
        file = file.rename(folder / "pytorch_model.bin")
        torch.save(peer.state_dict(), file, _use_new_zipfile_serialization=form == "zip")
    whole = file.read_bytes()
    for length in (0, 3, 500, len(whole) // 2, len(whole) - 30):
        file.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{file.name} is damaged"):
            open_checkpoint(folder)


def test_tensors_may_be_left_out_or_named_for_the_bare_model(saved, tmp_path):
    def bare(tensors):
        kept = {k.removeprefix("model."): v for k, v in tensors.items() if "positions" not in k}
        del kept["final_logits_bias"]
        tensors.clear()
        tensors.update(kept)

    expected = weights_at(saved)
    del expected["logit_bias"]
    assert digest(weights_at(with_tensors(saved, tmp_path / "bare", bare))) == digest(expected)

    def head_only(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.shared.weight")

    folder = with_tensors(saved, tmp_path / "head", head_only)
    assert digest(weights_at(folder)) == digest(weights_at(saved))


def test_biases_are_kept_if_any_was_trained(saved, tmp_path):
    def zeroed(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("proj.bias", "logits_bias")):
                tensor[...] = 0

    def one_trained(tensors):
        tensors["model.decoder.layers.1.encoder_attn.v_proj.bias"][3] = 1e-9

    plain = with_tensors(saved, tmp_path / "plain", zeroed)
    models = [
        open_checkpoint(folder).about.model
        for folder in (plain, with_tensors(plain, tmp_path / "one", one_trained), saved)
    ]
    assert [each.attention_bias for each in models] == [False, True, True]
    assert [each.logit_bias for each in models] == [False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.decoder.layers.1.fc2.bias"), r"lacks model.decoder.layers.1.fc2"),
        (lambda t: t.pop("model.encoder.layers.0.self_attn.q_proj.bias"), "lacks .*q_proj.bias"),
        (lambda t: t.update({"lora_A.weight": np.ones(2, "f")}), "holds lora_A.weight"),
        (lambda t: t.update({"ema.shared.weight": t["model.shared.weight"]}), "than one model"),
        (lambda t: t.update({POSITIONS: np.ones((9, 2), "f")}), f"{POSITIONS} has the shape"),
        (lambda t: t.update({"final_logits_bias": np.ones(5, "f")}), r"bias has the shape \(5,\)"),
        (lambda t: t.update({"final_logits_bias": np.ones(5, "i1")}), "bias has the type I8"),
        (lambda t: t["model.encoder.layers.2.fc1.weight"].fill(np.nan), "2.fc1.weight holds NaN"),
    ],
)
def test_tensors_that_cannot_come_along_are_named(saved, tmp_path, change, message):
    with pytest.raises(UserError, match=f"Cannot use {tmp_path}/model. .*{message}"):
        weights_at(with_tensors(saved, tmp_path / "model", change))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config", "model_type", "mbart"),
        ("config", "activation_function", "silu"),
        ("config", "scale_embedding", "yes"),
        ("config", "static_position_embeddings", False),
        ("config", "normalize_before", False),
        ("config", "decoder_ffn_dim", 48),
        ("config", "decoder_attention_heads", 2),
        ("config", "pad_token_id", 2),
        ("config", "d_model", "16"),
        ("config", "encoder_layers", 10**9),
        ("config", "vocab_size", 5000),
        ("config", "vocab_size", 50),
        ("config", "quantization_config", {"bits": 4}),
        ("config", "pegasus_jax", {"format": 2}),
        ("generation_config", "decoder_start_token_id", 9000),
        ("tokenizer_config", "offset", 0),
        ("tokenizer_config", "mask_token_sent", None),
    ],
)
def test_settings_that_cannot_come_along_are_named(saved, tmp_path, file, key, value):
    folder = copy_without(saved, tmp_path / "model", "model.safetensors")  # It is not reached.
    update_json(folder / f"{file}.json", **{key: value})
    with pytest.raises(UserError, match=f"Cannot use {folder}. .*{key}"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("spiece.model", None, "neither spiece.model nor tokenizer.json"),
        ("model.safetensors", None, "neither model.safetensors nor pytorch_model.bin"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", "{", "config.json is not JSON"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "b.st"}}', "lacks b.st"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "outside its folder"),
    ],
)
def test_missing_and_broken_files_are_named(saved, tmp_path, file, content, message):
    folder = copy_without(saved, tmp_path / "model", file, "model.safetensors")
    if content:
        (folder / file).write_text(content)
    with pytest.raises(UserError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(saved, tmp_path, encoding):
    file = copy_without(saved, tmp_path / "model") / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert open_checkpoint(file.parent).about.model == open_checkpoint(saved).about.model


@pytest.mark.parametrize(
    ("name", "expected"),
    [("xsum", (512, 64, 0.6, 63, 0)), ("cnn_dailymail", (1024, 128, 0.8, 127, 32))],
)
def test_the_released_configs(real_data, released_vocabulary, tmp_path, name, expected):
    config = json.loads((real_data / "released" / f"pegasus-{name}.config.json").read_text())
    config |= {key: size for key, size in SMALL.items() if key.startswith(("d_", "enc", "dec"))}
    config["num_hidden_layers"] = config["encoder_layers"]
    save_peer(small_peer(released_vocabulary), released_vocabulary, tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    for file in (real_data / "released").glob(f"pegasus-{name}.tokenizer_config.json"):
        (tmp_path / "tokenizer_config.json").write_bytes(file.read_bytes())
    about = open_checkpoint(tmp_path).about
    decoding = about.decoding
    lengths = (decoding.max_length, decoding.min_length)
    assert (about.input_length, about.target_length, decoding.alpha, *lengths) == expected
    assert (decoding.beam_size, decoding.force_end) == (8, True)
    assert decoding.length_penalty == "transformers"


@pytest.mark.slow
def test_neither_pytorch_nor_tensorflow_is_loaded(saved, peer, tmp_path):
    folder = copy_without(saved, tmp_path / "model", "model.safetensors")
    torch.save(peer.state_dict(), folder / "pytorch_model.bin")
    program = f"""
import sys
from pegasus_jax.cli.main import main
assert main(["import", "{folder}", "--out", "{tmp_path}/ours"]) == 0
assert main(["export", "--checkpoint", "{saved}", "--out", "{tmp_path}/theirs"]) == 0
print(sorted(sys.modules.keys() & {{"torch", "transformers", "tensorflow"}}))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.stdout == "[]\n", output.stderr


@pytest.mark.full
def test_large(real_data, released_vocabulary, tmp_path, command):
    config = json.loads((real_data / "released" / "pegasus-xsum.config.json").read_text())
    peer = random_transformers_model(config, spread=0.03)
    folder = save_peer(peer, released_vocabulary, tmp_path / "source")
    command("import", folder, "--out", tmp_path / "ours")
    command("export", "--checkpoint", tmp_path / "ours", "--out", tmp_path / "back")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(folder))
    assert_same_logits(tmp_path / "ours", peer, ([512], [64]), 1e-3)


@pytest.mark.full
def test_the_released_weights():
    name = "google/pegasus-xsum"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the hub does not give {name} here: {str(error).splitlines()[0]}")
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    assert_same_logits(name, peer, ([200, 40], [30, 12]), 1e-3)
