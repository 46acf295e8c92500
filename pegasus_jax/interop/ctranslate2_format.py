"""From a folder in Transformers' format to one in CTranslate2's, by that library's converter."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from pegasus_jax.checkpoints.checkpoint import Description
from pegasus_jax.errors import how_to_add, require
from pegasus_jax.interop.folders import CONFIG_FILE
from pegasus_jax.interop.generation import GENERATION_FILE
from pegasus_jax.interop.weight_files import SAFETENSORS_FILE
from pegasus_jax.model.family import family_named

OPTIONS_FILE, OPTIONS_FORMAT = "translate_options.json", 2
MODEL_FILE = "model.bin"


def check_convertible(about: Description) -> None:
    family = family_named(about.model.family)
    require(
        family.transformers.has_ctranslate2,
        f"CTranslate2 cannot hold {family.title}. Leave out --format, and serve the model with "
        "Transformers.",
    )
    # The converter reads the model through the other two.
    absent = [
        n for n in ("ctranslate2", "torch", "transformers") if not importlib.util.find_spec(n)
    ]
    require(
        not absent,
        f"--format ctranslate2 needs {' and '.join(absent)}. {how_to_add('ctranslate2')}",
    )


def convert(source: Path, out: Path, about: Description, dtype: str) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_tokenizer(self, *arguments: Any, **options: Any) -> Any:
            tokenizer = super().load_tokenizer(*arguments, **options)
            tokenizer.add_tokens(_spare_tokens(about))  # It needs a name for every row.
            return tokenizer

    others = sorted(set(os.listdir(source)) - {SAFETENSORS_FILE, CONFIG_FILE})
    Converter(str(source), copy_files=others).convert(str(out), quantization=dtype)
    config = json.loads((out / CONFIG_FILE).read_bytes())
    config["layer_norm_epsilon"] = about.model.layer_norm_epsilon  # Lost on the way here.
    tokens = json.loads((out / "shared_vocabulary.json").read_bytes())
    generation = json.loads((source / GENERATION_FILE).read_bytes())
    config["decoder_start_token"] = tokens[generation["decoder_start_token_id"]]
    options = _options(generation, tokens, about)
    for name, content in ((CONFIG_FILE, config), (OPTIONS_FILE, options)):
        (out / name).write_text(json.dumps(content, indent=2) + "\n")


def _spare_tokens(about: Description) -> list[str]:
    return [f"<spare_{row}>" for row in range(about.vocabulary.size, about.model.vocab_size)]


def _options(generation: dict[str, Any], tokens: list[str], about: Description) -> dict[str, Any]:
    """CTranslate2 takes its settings at each call. Its lengths do not count the end token."""
    decoding = about.decoding
    suppressed = [tokens[each] for each in generation["suppress_tokens"]] + _spare_tokens(about)
    options = {
        "beam_size": decoding.beam_size,
        "length_penalty": decoding.alpha,
        "max_input_length": about.input_length,
        "max_decoding_length": max(generation["max_length"] - 1 - decoding.force_end, 1),
        "min_decoding_length": max(decoding.min_length - 1, 0),
        "no_repeat_ngram_size": decoding.no_repeat_ngram_size,
        "repetition_penalty": decoding.repetition_penalty,
        "suppress_sequences": [[token] for token in suppressed],
    }
    if decoding.temperature:
        options["sampling_temperature"] = decoding.temperature
        options |= {"sampling_topk": decoding.top_k, "sampling_topp": decoding.top_p}
    prefix = [tokens[generation["forced_bos_token_id"]]] if decoding.force_start else []
    reading = {"prefix": about.prefix, "truncation_side": about.truncation_side}
    return {"format": OPTIONS_FORMAT, **reading, "target_prefix": prefix, "options": options}


def ctranslate2_caveats(about: Description) -> list[str]:
    decoding = about.decoding
    caveats = {
        f"CTranslate2 stores no decoding settings. Give it those of {OPTIONS_FILE}, as "
        "docs/serving.md shows.": True,
        "CTranslate2's beam search has its own rules for scoring and stopping, and may choose "
        "other summaries.": decoding.beam_size > 1,
        "CTranslate2's repetition penalty leaves out the start token, so summaries may end at "
        "other places.": decoding.repetition_penalty != 1 and about.model.start_token == "end",
    }
    return [caveat for caveat, applies in caveats.items() if applies]
