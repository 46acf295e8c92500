"""A LoRA adapter in PEFT's format, in and out. What our adapters cannot hold opens merged."""

import contextvars
import dataclasses
import json
import logging
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pegasus_jax.checkpoints.checkpoint import Adaptation, Checkpoint, Description
from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import (
    ADAPTER_CONFIG_FILE,
    Folder,
    is_hub_name,
    split_revision,
)
from pegasus_jax.interop.foreign_model import (
    Place,
    TensorMap,
    Tensors,
    check_tensors,
    check_vocabulary,
    gather_weight,
    naming,
    scatter_weight,
)
from pegasus_jax.interop.peft_merging import DOWN, PREFIX, UP, Overlay, PeftSettings
from pegasus_jax.interop.tokenizer_files import PIPELINE_FILE, SETTINGS_FILE, read_vocabulary
from pegasus_jax.interop.transformers_format import OWN_KEY, facts_to_keep, own_facts
from pegasus_jax.interop.transformers_weights import transformers_places
from pegasus_jax.interop.weight_files import read_pytorch, read_safetensors
from pegasus_jax.model.config import LoraConfig, ModelConfig
from pegasus_jax.model.family import family_named
from pegasus_jax.model.lora import abstract_adapter
from pegasus_jax.model.weights import Weights, by_name, projections
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.words import language_code

log = logging.getLogger(__name__)

PEFT = "PEFT"  # As a checkpoint's origin names the format.
ADAPTER_FILE, _PYTORCH_FILE = "adapter_model.safetensors", "adapter_model.bin"
_OWN_FILE = "pegasus_jax.json"  # PEFT would warn of a key that it does not know.
_REMEDY = "Say where it is, with `pegasus-jax import ADAPTER --base PATH --out DIR`."
_ENDINGS = {"down": DOWN, "up": UP}
# Keys of its config that change nothing that its tensors do not show, or that are read below.
# fmt: off
_HARMLESS = {
    "peft_version", "task_type", "auto_mapping", "inference_mode", "revision",
    "base_model_name_or_path", "lora_dropout", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "megatron_core", "eva_config", "qalora_group_size",
    "runtime_config", "bias", "fan_in_fan_out", "ensure_weight_tying",
}
# fmt: on
# The other ways to begin an adapter also change the base, when PEFT loads it.
_READ_VALUES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
# A base may be an adapter that opens merged. If it named itself, opening would never end.
_BASES_BEING_OPENED = contextvars.ContextVar[tuple[str, ...]]("bases", default=())


def open_peft(
    folder: Folder, base_name: str | None, open_base: Callable[[str], Checkpoint]
) -> Checkpoint:
    """Plain LoRA as an adapter, and any other kind as a whole model."""
    config = folder.read_json(ADAPTER_CONFIG_FILE) or {}
    settings = _read_config(config)
    base = _find_base(_base_name(config, base_name), open_base)
    is_pickled = not folder.find(ADAPTER_FILE) and folder.find(_PYTORCH_FILE)
    file = _PYTORCH_FILE if is_pickled else ADAPTER_FILE
    stored = (read_pytorch if is_pickled else read_safetensors)(folder.get(file))
    require(bool(stored), f"Its {file} holds no tensors. Save the adapter again.")

    overlay, checksums = Overlay(base, stored, settings), {file: folder.checksum(file)}
    about = _describe(folder, base.about, _vocabulary(folder, base.about, overlay.rows))
    is_plain = settings.is_plain and about.vocabulary is base.about.vocabulary
    if (
        is_plain
        and not overlay.replaced
        and (lora := _lora(overlay.updates, settings, about.model))
    ):
        places = _places(about.model, lora)
        tensors = _with_all_layers(overlay.updates, places)
        adaptation = Adaptation(lora, str(base.path), base_files=base.digest)
        about = dataclasses.replace(about, adaptation=adaptation)
    else:
        model, tensors, places = overlay.merged()
        about = dataclasses.replace(about, model=model)
        # The config itself would bring in the base's path.
        checksums["base and settings"] = int(digest([base.digest, vars(settings)]), 16)

    def read_weight(name: str) -> np.ndarray:
        with naming(folder):
            return gather_weight(places[name], tensors)

    return Checkpoint(folder.path, about, checksums, read_weight)


def _describe(folder: Folder, base: Description, vocabulary: Vocabulary) -> Description:
    """All that export has not kept for it is the base's."""
    own = own_facts(folder.read_json(_OWN_FILE) or {}, _OWN_FILE)
    tokenizer = folder.read_json(SETTINGS_FILE) or {}  # Trainer saves it beside the adapter.
    side = (tokenizer | own).get("truncation_side", base.truncation_side)
    prefix = own.get("prefix", base.prefix)
    require(
        isinstance(prefix, str) and side in ("right", "left"),
        f"Its prefix is not text, or its truncation_side neither 'right' nor 'left'. Mend its "
        f"{_OWN_FILE} or {SETTINGS_FILE}.",
    )
    language = language_code(own.get("language", base.given_language or "en"))
    stage = {"stage": "import", "tasks": [], "init_from": str(folder.path), "steps": 0}
    stage |= {"source_format": PEFT, "revision": folder.revision}
    return dataclasses.replace(
        base,
        vocabulary=vocabulary,
        language=language,
        fields=tuple(own.get("fields", base.fields)),
        prefix=prefix,
        truncation_side=side,
        long_documents=own.get("long_documents", "whole") if own else base.long_documents,
        step=0,
        run={},
        origin=[*base.origin, stage | {"language_given": language != "en"}],
    )


def _vocabulary(folder: Folder, base: Description, rows: int) -> Vocabulary:
    """The base's, unless the tokenizer beside the adapter has gained tokens."""
    vocabulary, model = base.vocabulary, dataclasses.replace(base.model, vocab_size=rows)
    if rows != vocabulary.size and (folder.find(SETTINGS_FILE) or folder.find(PIPELINE_FILE)):
        settings, kinds = folder.read_json(SETTINGS_FILE), family_named(model.family).vocabularies
        own = read_vocabulary(folder, settings or {}, kinds, rows)
        vocabulary = vocabulary if own.size == vocabulary.size else own
    elif rows > base.model.vocab_size:
        log.warning(
            "%s has more embedding rows than its base, but no tokenizer. If tokens were added, "
            "save the tokenizer into that folder.",
            folder.path,
        )
    if vocabulary is not base.vocabulary or rows != base.model.vocab_size:
        check_vocabulary(vocabulary, model)
    return vocabulary


def _lora(updates: Tensors, settings: PeftSettings, model: ModelConfig) -> LoraConfig | None:
    """Our adapter's settings, if these are all factors of projections."""
    rank = settings.r
    everywhere = _places(model, LoraConfig(rank, targets=tuple(projections(model))))
    if not updates or updates.keys() - {x for place in everywhere.values() for x in place.names}:
        return None
    used = (name for name, place in everywhere.items() if updates.keys() & set(place.names))
    alpha = float(settings.lora_alpha * (rank**0.5 if settings.use_rslora else 1))
    return LoraConfig(rank, alpha, _patterns({name.rpartition("/")[0] for name in used}, model))


def _with_all_layers(factors: Tensors, places: TensorMap) -> Tensors:
    """A layer that PEFT left out has an update of zero."""
    adapted = {name.partition(".lora_")[0] for name in factors}
    zeros = {
        name: np.zeros(place.shape, np.float32)
        for place in places.values()
        for name in place.names
        if name.partition(".lora_")[0] not in adapted
    }
    tensors: Tensors = {**zeros, **factors}
    check_tensors(places, tensors)
    return tensors


def write_peft(
    adapter: Weights, about: Description, adaptation: Adaptation
) -> tuple[dict[str, np.ndarray], dict[str, bytes]]:
    """The tensors, and the other files."""
    lora, arrays = adaptation.lora, by_name(adapter)
    tensors: dict[str, np.ndarray] = {}
    for name, place in _places(about.model, lora).items():
        tensors |= scatter_weight(place, np.asarray(arrays[name]))
    base, revision = split_revision(adaptation.place)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        # Each in full, since PEFT has no defaults for PEGASUS, and matches names by their ends.
        "target_modules": sorted({n.removeprefix(PREFIX).partition(".lora_")[0] for n in tensors}),
    }
    own = facts_to_keep(about) | {"prefix": about.prefix, "truncation_side": about.truncation_side}
    files = {_OWN_FILE: {OWN_KEY: own}, ADAPTER_CONFIG_FILE: config}
    return tensors, {name: json.dumps(x, indent=2).encode() + b"\n" for name, x in files.items()}


def _read_config(config: Mapping[str, Any]) -> PeftSettings:
    def is_rank(value: Any) -> bool:
        return type(value) is int and value > 0

    def is_alpha(value: Any) -> bool:
        return type(value) in (int, float) and 0 < value < math.inf

    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(each) is int and each >= 0 for each in value)

    def is_names(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)

    checks: dict[str, tuple[Callable[[Any], bool], str]] = {
        "r": (is_rank, "a whole number above 0"),
        "lora_alpha": (is_alpha, "a number above 0"),
        "rank_pattern": (lambda x: _is_by_pattern(x, is_rank), "patterns with ranks above 0"),
        "alpha_pattern": (lambda x: _is_by_pattern(x, is_alpha), "patterns with numbers above 0"),
        "modules_to_save": (is_names, "a list of names"),
        "trainable_token_indices": (lambda x: is_ids(x) or _is_by_pattern(x, is_ids), "token ids"),
        **dict.fromkeys(
            ("use_rslora", "use_dora", "lora_bias"), (lambda x: type(x) is bool, "true or false")
        ),
    }
    given = {key: config[key] for key in checks if config.get(key) is not None}
    for key, value in ({"peft_type": None} | dict(config)).items():
        is_harmless = key in _HARMLESS or key in checks or not value
        require(
            value in _READ_VALUES[key] if key in _READ_VALUES else is_harmless,
            f"Its {key} is {value!r}, and no such adapter is read. Merge it in PEFT, and use the "
            "merged model.",
        )
    for key, value in given.items():
        is_right, what = checks[key]
        require(
            is_right(value), f"Its {key} is {value!r}, not {what}. Mend its {ADAPTER_CONFIG_FILE}."
        )
    return PeftSettings(**given)


def _is_by_pattern(value: Any, is_right: Callable[[Any], bool]) -> bool:
    """Whether it maps regular expressions to such values."""
    try:
        return isinstance(value, dict) and all(
            re.compile(f"({pattern})") and is_right(each) for pattern, each in value.items()
        )
    except re.error:
        return False


def _base_name(config: Mapping[str, Any], given: str | None) -> str:
    """With the config's revision, unless the user has given a folder or another revision."""
    name: Any = given or config.get("base_model_name_or_path")
    require(isinstance(name, str) and bool(name), f"It does not name its base. {_REMEDY}")
    revision = config.get("revision")
    if revision in (None, "", "main") or (given and ("@" in given or not is_hub_name(given))):
        return name
    pinned = f"{name}@{revision}"
    require(
        is_hub_name(pinned),
        f"Its base is the revision {revision!r} of {name}, but a revision must be a branch, tag or "
        f"commit of a model on the hub. {_REMEDY}",
    )
    return pinned


def _find_base(name: str, open_base: Callable[[str], Checkpoint]) -> Checkpoint:
    refusal = f"Its base, {name}, is an adapter itself. {_REMEDY}"
    require(name not in _BASES_BEING_OPENED.get(), refusal)
    token = _BASES_BEING_OPENED.set((*_BASES_BEING_OPENED.get(), name))
    try:
        base = open_base(name)
    except UserError as error:
        cause = re.split(r"(?<=\.) (?=Give|Check|Say)", str(error))[0]
        raise UserError(f"Its base, {name}, cannot be opened. {cause} {_REMEDY}") from error
    finally:
        _BASES_BEING_OPENED.reset(token)
    require(not base.about.adaptation, refusal)
    return base


def _patterns(chosen: set[str], model: ModelConfig) -> tuple[str, ...]:
    """A kind's name alone, where all projections of that kind are chosen."""
    in_part = {name.rpartition("/")[2] for name in set(projections(model)) - chosen}
    kinds = {name: name.rpartition("/")[2] for name in chosen}
    return tuple(sorted({name if kind in in_part else kind for name, kind in kinds.items()}))


def _places(model: ModelConfig, lora: LoraConfig) -> TensorMap:
    kernels, places = transformers_places(model), {}
    for name, leaf in by_name(abstract_adapter(model, lora)).items():
        projection, _, factor = name.rpartition("/")
        modules = (each.removesuffix(".weight") for each in kernels[f"{projection}/kernel"].names)
        names = tuple(PREFIX + module + _ENDINGS[factor] for module in modules)
        places[name] = Place(names, leaf.shape[:0:-1], stacked=True, transposed=True)
    return places
