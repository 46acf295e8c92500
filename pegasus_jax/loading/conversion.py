"""Import and export: one model, written again in our format or in another."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from pegasus_jax.checkpoints.arrays import abstract_trained, restore
from pegasus_jax.checkpoints.checkpoint import Checkpoint, Description
from pegasus_jax.checkpoints.saver import save_alone
from pegasus_jax.errors import RunError, UserError, require
from pegasus_jax.interop.ctranslate2_format import (
    MODEL_FILE,
    check_convertible,
    convert,
    ctranslate2_caveats,
)
from pegasus_jax.interop.folders import CONFIG_FILE
from pegasus_jax.interop.generation import GENERATION_FILE, write_generation
from pegasus_jax.interop.peft_format import ADAPTER_FILE, write_peft
from pegasus_jax.interop.tokenizer_files import tokenizer_caveats, write_tokenizer
from pegasus_jax.interop.transformers_format import (
    EPSILON,
    OWN_KEY,
    UNTRAINED_KEY,
    check_exportable,
    facts_to_keep,
    write_config,
)
from pegasus_jax.interop.transformers_weights import check_limits, decoder_digest, write_tensors
from pegasus_jax.interop.weight_files import SAFETENSORS_FILE
from pegasus_jax.loading.opening import check_vocab, open_checkpoint, open_on_all_hosts
from pegasus_jax.loading.weights import load_base, load_weights, one_device, with_base_held
from pegasus_jax.model.family import family_named
from pegasus_jax.runtime import paths
from pegasus_jax.store.guard import check_empty


def import_model(
    name: paths.PathLike, out: paths.Path, base: str | None = None, vocab: str | None = None
) -> Checkpoint:
    """An adapter stays one, and is tied to the weights that its base has now."""
    check_empty(out)
    source = open_checkpoint(name, base, vocab)
    require(
        source.read_foreign is not None or base is not None,
        f"{name} is in pegasus-jax's format already. Give it to --checkpoint or --init-from.",
    )
    if vocab:
        check_vocab(source, vocab)
    about, mesh = source.about, one_device()
    about.require_followed()  # Our format has no key that could be removed later.
    trained = restore(source, abstract_trained(about, mesh))[about.trained]
    if about.adaptation:
        verified = load_base(about.adaptation, about.model, mesh, about.vocabulary)[1]
        about = dataclasses.replace(about, adaptation=with_base_held(verified, out))
    save_alone(trained, about, out)
    return open_checkpoint(out)


def export_adapter(name: paths.PathLike, out: paths.Path) -> list[str]:
    """As `export_model`, for PEFT."""
    check_empty(out)
    source = open_checkpoint(name)
    about, mesh = source.about, one_device()
    if not (adaptation := about.adaptation):
        raise UserError(
            f"{name} holds whole weights, and PEFT's format holds adapters. Leave out --format, "
            "or train with --lora-rank."
        )
    # Verified, since PEFT would take whatever is there.
    adaptation = load_base(adaptation, about.model, mesh, about.vocabulary)[1]
    adapter = restore(source, abstract_trained(about, mesh))["adapter"]
    _write_folder(out, ADAPTER_FILE, *write_peft(adapter, about, adaptation))
    base = open_on_all_hosts(adaptation.place, about.vocabulary, as_base=True)
    is_readable = base.read_foreign and base.about.origin[-1]["source_format"] == "Transformers"
    caveats = _prefix_caveat(about) | {
        f"PEFT cannot read the base, {adaptation.place}. Export that too, and give the result to "
        "PeftModel.from_pretrained.": not is_readable,
        "It was trained over matrices that were rounded to bfloat16, so over fp32 ones the logits "
        "differ a little.": adaptation.lora.base_dtype == "bfloat16",
        "PEFT's format has no place for lengths or decoding settings, so those of the base will "
        "apply. Merged weights, without --format, keep them.": True,
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def export_model(name: paths.PathLike, out: paths.Path, dtype: str = "float32") -> list[str]:
    """Writes the folder, and tells what Transformers will not do exactly as we do."""
    check_empty(out)
    source = open_checkpoint(name)
    _write_transformers(source, out, dtype)
    return [
        *tokenizer_caveats(source.about.vocabulary),
        *_model_caveats(source.about),
        *_sentence_caveats(source.about),
    ]


def export_for_ctranslate2(name: paths.PathLike, out: paths.Path, dtype: str) -> list[str]:
    """As `export_model`."""
    check_empty(out)
    source = open_checkpoint(name)
    about = source.about
    require(
        about.decoder_trained,
        f"{name} was trained by MLM alone, so it has no decoder to serve. Fine-tune it first.",
    )
    check_limits(about.model)
    check_convertible(about)
    with tempfile.TemporaryDirectory(prefix="pegasus-jax-") as scratch:
        plain, converted = Path(scratch, "plain"), Path(scratch, "converted")
        _write_transformers(source, paths.Path(plain), "float32")
        convert(plain, converted, about, dtype)
        # The model comes last, so that an export that was cut short does not load.
        names = sorted(os.listdir(converted), key=MODEL_FILE.__eq__)
        with _filling(out, names):
            for each in names:
                with open(converted / each, "rb") as file, paths.replacing(out / each) as copy:
                    shutil.copyfileobj(file, copy)
    return [
        *tokenizer_caveats(about.vocabulary),
        *ctranslate2_caveats(about),
        *_sentence_caveats(about),
    ]


def _write_transformers(source: Checkpoint, out: paths.Path, dtype: str) -> None:
    about = source.about
    check_exportable(about)
    generation = write_generation(
        about.decoding, about.target_length, about.model, about.vocabulary.ids
    )
    imported = [stage.get("positions", 0) for stage in about.origin]
    positions = max(about.input_length, about.target_length, generation["max_length"], *imported)
    files = write_tokenizer(about.vocabulary, about.input_length, about.truncation_side)
    tensors = write_tensors(
        jax.device_get(load_weights(source, one_device())), about.model, positions
    )

    for key in tensors:  # In place, so that each weight is freed once its layers are copied.
        tensors[key] = np.ascontiguousarray(tensors[key], jnp.dtype(dtype))

    own = facts_to_keep(about)
    if not about.decoder_trained:
        own[UNTRAINED_KEY] = decoder_digest(tensors, about.model)
    config = write_config(about.model, positions) | {"dtype": dtype, OWN_KEY: own}
    if about.prefix:
        config["task_specific_params"] = {"summarization": {"prefix": about.prefix}}
    # The config comes last, so that an export that was cut short does not load.
    for file, content in ((GENERATION_FILE, generation), (CONFIG_FILE, config)):
        files[file] = json.dumps(content, indent=2).encode() + b"\n"
    _write_folder(out, SAFETENSORS_FILE, tensors, files)


def _write_folder(
    out: paths.Path, tensor_file: str, tensors: dict[str, np.ndarray], files: dict[str, bytes]
) -> None:
    with _filling(out, [tensor_file, *files]):
        _save_tensors(
            {key: np.ascontiguousarray(x) for key, x in tensors.items()}, out / tensor_file
        )
        for file, data in files.items():
            paths.write_bytes(out / file, data)


@contextlib.contextmanager
def _filling(out: paths.Path, names: list[str]) -> Iterator[None]:
    """Leaves the folder empty if writing these files fails."""
    check_empty(out)  # Again, since making them took long.
    paths.make_folder(out)
    try:
        yield
    except BaseException:
        for name in names:
            (out / name).unlink(missing_ok=True)
        raise


def _prefix_caveat(about: Description) -> dict[str, bool]:
    return {f"Put {about.prefix!r} before each document: generate() does not.": bool(about.prefix)}


def _sentence_caveats(about: Description) -> list[str]:
    caveat = "No other program has Decoding.max_sentences, so its summaries may have more."
    return [caveat] if about.decoding.max_sentences else []


def _model_caveats(about: Description) -> list[str]:
    model, decoding = about.model, about.decoding
    has_epsilon = family_named(model.family).transformers.epsilon_key
    caveats = _prefix_caveat(about) | {
        f"Transformers has no length penalty like the paper's, ((5 + length) / 6)^{decoding.alpha}"
        ". Its beam search divides by length^length_penalty, and may choose other summaries. "
        "--length-penalty transformers does the same here.": decoding.length_penalty == "paper",
        f"Transformers' LayerNorm epsilon is always {EPSILON}, and this model's is "
        f"{model.layer_norm_epsilon}, so the logits differ a little.": (
            model.layer_norm_epsilon != EPSILON and not has_epsilon
        ),
        "This model's decoder starts from a zero vector. For that its embeddings are exported "
        "untied, and training in Transformers would move them apart.": model.start_token == "zero",
        "This model's position frequencies are not Transformers', so they are stored as tables. "
        "resize_position_embeddings would replace them with the wrong ones.": (
            model.position_frequencies != "transformers"
        ),
        "Transformers 4 would replace this model's lm_head with its embedding. Use version 5.": (
            model.scale_output and model.embeddings != "shared"
        ),
        "This model was trained by MLM alone, so its decoder is untrained.": (
            not about.decoder_trained
        ),
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _save_tensors(tensors: dict[str, np.ndarray], file: paths.Path) -> None:
    is_remote = paths.is_remote(file)
    with tempfile.TemporaryDirectory(dir=None if is_remote else file.parent) as scratch:
        local = Path(scratch, file.name)
        local.touch()
        usual_mode = local.stat().st_mode  # safetensors makes its file private.
        try:
            safetensors.numpy.save_file(tensors, local, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise RunError(f"Writing {file} failed: {error}") from error
        if is_remote:
            paths.Path(local).copy(file, overwrite=True)
        else:
            local.chmod(usual_mode)
            local.rename(file)
