"""DecodingConfig to and from Transformers' generation settings.

Their max_length counts the start token, and ours does not. Their min_length counts the start
token but not the end id, and so equals ours.
"""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

from pegasus_jax.decoding.config import DecodingConfig, is_whole
from pegasus_jax.errors import UserError, some_of
from pegasus_jax.interop.folders import CONFIG_FILE
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import Config, TransformersClass, family_named
from pegasus_jax.text.ids import END_ID, IdLayout

log = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"

# Settings that change what is generated and have no counterpart, with the value that is off.
_WITHOUT_COUNTERPART: dict[str, Any] = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "constraints"), None),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"), None),
    "exponential_decay_length_penalty": None,
    **dict.fromkeys(("stop_strings", "watermarking_config", "dola_layers", "max_time"), None),
    **dict.fromkeys(("renormalize_logits", "token_healing"), False),
    "num_beam_groups": 1,
}
_SAMPLING_WITHOUT_COUNTERPART: dict[str, Any] = {
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    "top_h": None,
    "typical_p": 1,
}
_OLD_FORCE_START = "force_bos_token_to_be_generated"
_ALSO_OF_CONFIG = "decoder_start_token_id", "prefix"
# Our setting, and what to add to theirs. Of two keys for one setting, the later holds.
_COUNTERPARTS = {
    **{name: (name, 0) for name in ("temperature", "top_k", "top_p", "early_stopping")},
    **{name: (name, 0) for name in ("repetition_penalty", "no_repeat_ngram_size")},
    "num_beams": ("beam_size", 0),
    "length_penalty": ("alpha", 0),
    "max_length": ("max_length", -1),
    "max_new_tokens": ("max_length", 0),
    "min_length": ("min_length", 0),
    "min_new_tokens": ("min_length", 1),
}
_USUAL_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_FOLLOWED = {*_COUNTERPARTS, *_ALSO_OF_CONFIG, "do_sample", "bos_token_id"}
# These change how Transformers computes, or what else it returns, but not the summary.
_WITHOUT_EFFECT = re.compile(
    "_.*|output_.*|.*cache.*|.*compile.*|.*assistant.*|transformers_version|low_memory|"
    "return_dict_in_generate|remove_invalid_values|num_return_sequences|(target_)?lookbehind"
)


def generation_settings(config: Config, generation: Config | None) -> dict[str, tuple[Any, str]]:
    """Those for summaries, each with its file. Older models keep them all in their config.

    The task's lie under generation_config.json, where a fine-tuned model has its own.
    """
    tasks = config.get("task_specific_params")
    task = tasks.get("summarization") if isinstance(tasks, dict) else None
    general = config if generation is None else {key: config.get(key) for key in _ALSO_OF_CONFIG}
    layers = (
        (general, CONFIG_FILE),
        (task if isinstance(task, dict) else {}, f"{CONFIG_FILE}, in task_specific_params,"),
        (generation or {}, GENERATION_FILE),
    )
    return {
        key: (value, file)
        for settings, file in layers
        for key, value in settings.items()
        if value not in (None, [], {})
    }


def read_generation(
    settings: Mapping[str, tuple[Any, str]], theirs: TransformersClass, ids: IdLayout
) -> tuple[DecodingConfig, dict[str, str]]:
    """And `Description.unfollowed`. What is left out is Transformers' default, but max_length."""
    given, unfollowed = {key: value for key, (value, _) in settings.items()}, {}

    def cannot(key: str, ours: str | None, why: str = "Decoding here cannot do that.") -> None:
        unfollowed[ours or key] = f"Its {settings[key][1]} sets {key} to {given.pop(key)!r}. {why}"

    suppressed, never = given.get("suppress_tokens"), _never_written(theirs, ids)
    if isinstance(suppressed, list) and all(each in never for each in suppressed):
        del given["suppress_tokens"]
    if given.get("do_sample") and given.get("num_beams", 1) != 1:
        cannot("do_sample", "temperature", "With num_beams above 1, decoding here cannot do that.")
    samples, opening = bool(given.get("do_sample")), theirs.token_ids.get("bos_token_id")
    # By the setting of ours that replaces them, if there is one.
    fixed: dict[str | None, Config] = {
        None: _WITHOUT_COUNTERPART | dict(theirs.token_ids),
        "temperature": _SAMPLING_WITHOUT_COUNTERPART if samples else {},
        "force_end": {"forced_eos_token_id": theirs.token_ids["eos_token_id"]},
        "force_start": {
            "forced_bos_token_id": opening,
            _OLD_FORCE_START: opening is not None and given.get(_OLD_FORCE_START, False),
        },
    }
    known = _FOLLOWED.union(_SAMPLING_WITHOUT_COUNTERPART, *fixed.values())
    unknown = (key for key in given.keys() - known if not _WITHOUT_EFFECT.fullmatch(key))
    if names := sorted(key for key in unknown if settings[key][1] != CONFIG_FILE):
        log.warning("Decoding goes without these keys, which are unknown here: %s.", some_of(names))
    for ours, keys in fixed.items():
        for key in (key for key, off in keys.items() if given.get(key, off) not in (off, [off])):
            cannot(key, ours)
    for key in ("max_length", "max_new_tokens", "min_length", "min_new_tokens"):
        if not is_whole(given.get(key, 0), 0):
            cannot(key, f"{key[:3]}_length", "That is not a whole number.")

    decoding = DecodingConfig(
        alpha=1.0,
        length_penalty="transformers",
        force_start="forced_bos_token_id" in given or bool(given.get(_OLD_FORCE_START)),
        force_end="forced_eos_token_id" in given,
        **(_USUAL_SAMPLING if samples else {}),
    )
    for key, (ours, more) in _COUNTERPARTS.items():
        if key in given and (samples or ours not in _USUAL_SAMPLING):
            value: Any = given[key] + more if more else given[key]
            value = min(value, decoding.max_length or value) if ours == "min_length" else value
            try:
                decoding = dataclasses.replace(decoding, **{ours: value})
            except UserError as error:
                cannot(key, ours, str(error))
    return decoding, unfollowed


def _never_written(theirs: TransformersClass, ids: IdLayout) -> list[int]:
    return [theirs.their_id(each) for each in range(ids.first_written) if each != END_ID]


def token_ids(model: ModelConfig) -> dict[str, int]:
    theirs = family_named(model.family).transformers
    return {**theirs.token_ids, "decoder_start_token_id": theirs.their_id(model.start_id)}


def write_generation(
    decoding: DecodingConfig, target_length: int, model: ModelConfig, ids: IdLayout
) -> dict[str, Any]:
    """Leaves out what would do nothing, since Transformers then refuses to save the model."""
    theirs = family_named(model.family).transformers
    settings: dict[str, Any] = {
        **token_ids(model),
        "max_length": (decoding.max_length or target_length) + 1,
        "min_length": decoding.min_length,
        "no_repeat_ngram_size": decoding.no_repeat_ngram_size,
        "num_beams": decoding.beam_size,
        "do_sample": decoding.temperature > 0,
    }
    if decoding.force_end:
        settings["forced_eos_token_id"] = theirs.token_ids["eos_token_id"]
    if decoding.force_start:
        settings["forced_bos_token_id"] = theirs.token_ids["bos_token_id"]
    if decoding.repetition_penalty != 1:
        settings["repetition_penalty"] = float(decoding.repetition_penalty)
    if decoding.beam_size > 1:
        settings["length_penalty"] = float(decoding.alpha)
        if decoding.length_penalty == "transformers":
            settings["early_stopping"] = decoding.early_stopping
    if decoding.temperature:
        settings["temperature"] = float(decoding.temperature)
        settings |= {"top_k": decoding.top_k, "top_p": float(decoding.top_p)}
    return settings | {"suppress_tokens": _never_written(theirs, ids)}
