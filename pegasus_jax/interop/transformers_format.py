"""A model in Transformers' format: opening its folder, and its config.json in and out."""

import contextlib
import dataclasses
import logging
from typing import Any

from pegasus_jax.checkpoints.checkpoint import Checkpoint, Description
from pegasus_jax.decoding.config import is_whole
from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import CONFIG_FILE, Folder
from pegasus_jax.interop.foreign_model import (
    TARGET_LENGTH,
    Vocab,
    check_vocabulary,
    foreign_checkpoint,
)
from pegasus_jax.interop.generation import (
    GENERATION_FILE,
    generation_settings,
    read_generation,
    token_ids,
)
from pegasus_jax.interop.tokenizer_files import (
    SETTINGS_FILE,
    given_vocabulary,
    has_tokenizer,
    read_vocabulary,
)
from pegasus_jax.interop.transformers_weights import check_limits, decoder_digest, read_tensors
from pegasus_jax.interop.weight_files import read_weight_files
from pegasus_jax.model.config import MAX_LENGTH, ModelConfig
from pegasus_jax.model.family import Config, biases_scores, family_named, family_names, pattern_of
from pegasus_jax.store import formats
from pegasus_jax.text.ids import END_ID, PAD_ID
from pegasus_jax.text.words import language_code

log = logging.getLogger(__name__)

# The key in config.json under which export keeps what Transformers has no place for.
OWN_KEY = "pegasus_jax"
# After MLM alone, the decoder's digest. A mere flag would outlive fine-tuning in Transformers.
UNTRAINED_KEY = "untrained_decoder"
EPSILON = 1e-5  # PyTorch's, for the classes that have no setting for it.
_MOST_LAYERS, _LONGEST_SUMMARY = 1000, 2048


def open_transformers(folder: Folder, vocab: Vocab = None) -> Checkpoint:
    """Whatever the small files can refuse is refused before the weights are downloaded."""
    stated = folder.read_json(CONFIG_FILE) or {}
    name, own = _family_of(stated), own_facts(stated, CONFIG_FILE)
    family = family_named(name)
    config = {**family.transformers.defaults, **family.transformers.completed(stated)}
    settings = generation_settings(config, folder.read_json(GENERATION_FILE))
    sizes = _with_start(_read_config(config, name), settings)
    positions = _size(config, "max_position_embeddings")
    tokenizer = folder.read_json(SETTINGS_FILE) or {}
    if vocab and not has_tokenizer(folder):
        vocabulary = given_vocabulary(vocab, family.vocabularies, sizes.vocab_size)
        require(
            vocabulary.kind in family.vocabularies,
            f"The vocabulary {vocab} is not of {family.title}'s kind. Give its own as --vocab.",
        )
    else:
        vocabulary = read_vocabulary(folder, tokenizer, family.vocabularies, sizes.vocab_size)
    check_vocabulary(vocabulary, sizes)
    decoding, unfollowed = read_generation(settings, family.transformers, vocabulary.ids)

    stored, files = read_weight_files(folder)
    model, tensors, places = read_tensors(stored, sizes)
    most = model.within_positions(MAX_LENGTH if biases_scores(model) else positions)
    longest_input: Any = tokenizer.get("model_max_length")
    if pattern_of(model).is_local and not own:
        # Such a model may keep its dense parent's tokenizer, and give its inputs' max_length.
        longest_input = None
        if (decoding.max_length or 0) + 1 >= positions > _LONGEST_SUMMARY:
            log.info(
                "Its max_length is that of its inputs. Summaries end at %d tokens.", TARGET_LENGTH
            )
            decoding = dataclasses.replace(decoding, max_length=None)
    # The released models' max_length is the target length that they were trained at.
    longest_target = decoding.max_length + 1 if decoding.max_length else TARGET_LENGTH
    origin = {"source_format": "Transformers", "revision": folder.revision, "positions": positions}
    return foreign_checkpoint(
        folder,
        files,
        tensors,
        places,
        origin,
        model=model,
        vocabulary=vocabulary,
        decoding=decoding,
        language=language_code(own.get("language", "en")),
        fields=tuple(own.get("fields", ("", ""))),
        input_length=longest_input if is_whole(longest_input, 2, most) else min(positions, most),
        target_length=own.get("target_length", min(longest_target, most)),
        decoder_trained=UNTRAINED_KEY not in own
        or own[UNTRAINED_KEY] != decoder_digest(tensors, model),
        prefix=_prefix(settings),
        long_documents=own.get("long_documents", "whole"),
        truncation_side="left" if tokenizer.get("truncation_side") == "left" else "right",
        unfollowed={name: f"Cannot use {folder.path}. {why}" for name, why in unfollowed.items()},
    )


def facts_to_keep(about: Description) -> dict[str, Any]:
    language = about.given_language or "en"  # Which leaves it to the data.
    own = formats.stamped("export", {"language": language, "target_length": about.target_length})
    own |= {"long_documents": "cut"} if about.long_documents == "cut" else {}
    return own | ({"fields": about.fields} if any(about.fields) else {})


def own_facts(config: dict[str, Any], file: str) -> dict[str, Any]:
    if OWN_KEY not in config:
        return {}
    with contextlib.suppress(ValueError):
        own = formats.opened("export", config[OWN_KEY], f"The key {OWN_KEY} of its {file}")
        fields = own.get("fields", ["", ""])
        has_fields = isinstance(fields, list) and list(map(type, fields)) == [str, str]
        has_length = is_whole(own.get("target_length"), 1)
        has_reading = own.get("long_documents", "cut") == "cut"
        if has_fields and has_length and has_reading and isinstance(own.get("language"), str):
            return own
    raise UserError(f"The key {OWN_KEY} of its {file} is not as export wrote it. Remove that key.")


def _family_of(config: Config) -> str:
    families = {
        model_type: name
        for name in family_names()
        for model_type in (name, *family_named(name).transformers.other_types)
    }
    model_type = config.get("model_type")
    require(
        isinstance(model_type, str) and model_type in families,
        f"Its config.json has the model_type {model_type!r}, and only "
        f"{' or '.join(map(repr, families))} can be read. Name such a model, as "
        "facebook/bart-large-cnn is.",
    )
    return families[str(model_type)]


def _prefix(settings: dict[str, tuple[Any, str]]) -> str:
    prefix, file = settings.get("prefix", ("", ""))
    require(isinstance(prefix, str), f"Its {file} sets prefix to {prefix!r}. Set it to text.")
    return prefix if prefix.strip() else ""  # BART's lone space was for a tokenizer of that time.


def _with_start(model: ModelConfig, settings: dict[str, tuple[Any, str]]) -> ModelConfig:
    """The id from which Transformers generates, if the model names one."""
    if "decoder_start_token_id" not in settings:
        return model
    start, file = settings["decoder_start_token_id"]
    require(
        is_whole(start, 0, model.vocab_size - 1),
        f"Its {file} sets decoder_start_token_id to {start!r}. Set it to one id of its vocabulary.",
    )
    start = family_named(model.family).transformers.our_id(start)
    named: dict[int, Any] = {PAD_ID: "embedding", END_ID: "end"}
    return dataclasses.replace(model, start_token=named.get(start, start))


def _read_config(config: Config, name: str) -> ModelConfig:
    """The sizes. Only the tensors show whether there are biases, and which conventions hold."""
    family = family_named(name)
    theirs = family.transformers
    require(
        not config.get("quantization_config"),
        "Its config.json has a quantization_config. Use the model from before it was quantized.",
    )
    fixed = {key: (value,) for key, value in {**theirs.token_ids, **theirs.fixed}.items()}
    given = {key: value for key, (value,) in fixed.items()} | {**config}
    for key, able in (fixed | {key: (*able,) for key, (_, able) in theirs.choices.items()}).items():
        names = " or ".join(map(repr, able))
        require(
            given[key] in able or (key in fixed and given[key] == [*able]),
            f"Its {key} is {given[key]!r}, but {family.title} is read only with {names}. Use a "
            f"model that has {names}.",
        )
    sizes: dict[str, Any] = {}
    for key, ours in theirs.sizes.items():
        size = _size(given, key)
        require(
            sizes.setdefault(ours, size) == size,
            f"Its {key} is {size} and the encoder's {sizes[ours]}, but here the two stacks have "
            "one size. Use a model in which they are equal.",
        )
        require(
            not key.endswith("layers") or size <= _MOST_LAYERS,
            f"Its {key} is {size:,}, and at most {_MOST_LAYERS:,} are read. Mend its config.json.",
        )
    chosen = {ours: able[given[key]] for key, (ours, able) in theirs.choices.items()}
    epsilon = given[theirs.epsilon_key] if theirs.epsilon_key else EPSILON
    require(
        type(epsilon) is float and 0 < epsilon < 1,
        f"Its {theirs.epsilon_key} is {epsilon!r}, not a small number. Mend its config.json.",
    )
    settings = {**family.defaults, **chosen, **sizes, "layer_norm_epsilon": epsilon}
    return ModelConfig(**settings, family=name)


def check_exportable(about: Description) -> None:
    family, vocabulary = family_named(about.model.family), about.vocabulary
    check_limits(about.model)
    about.require_followed()
    require(
        vocabulary.kind in family.vocabularies,
        f"This model has {family.title}'s layers but another family's {vocabulary.file_name}, so "
        f"it could not be imported again. Use it with pegasus-jax, or train one with "
        f"{family.title}'s kind of vocabulary.",
    )


def write_config(model: ModelConfig, positions: int) -> dict[str, Any]:
    theirs = family_named(model.family).transformers
    sizes = vars(model) | {"head_width": model.head_size}
    return {
        "model_type": model.family,
        "architectures": [theirs.architecture],
        "is_encoder_decoder": True,
        "dtype": "float32",
        "max_position_embeddings": model.learned_positions or positions,
        **{key: sizes[ours] for key, ours in theirs.sizes.items()},
        **{
            key: next(their for their, our in able.items() if our == sizes[ours])
            for key, (ours, able) in theirs.choices.items()
        },
        **({theirs.epsilon_key: model.layer_norm_epsilon} if theirs.epsilon_key else {}),
        **theirs.fixed,
        **theirs.written(model),
        **token_ids(model),
    }


def _size(config: Config, key: str) -> int:
    size = config[key]
    require(
        type(size) is int and size >= 1,
        f"Its {key} is {size!r}, not a whole number above 0. Mend its config.json.",
    )
    return size
