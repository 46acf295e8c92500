"""Opens a model in Transformers' format."""

import hashlib
from typing import Any

import numpy as np

from pegasus_jax.checkpoints.foreign.folders import CONFIG_FILE, Folder
from pegasus_jax.checkpoints.foreign.generation import GENERATION_FILE, read_generation
from pegasus_jax.checkpoints.foreign.source import TARGET_LENGTH, Source, check_vocabulary
from pegasus_jax.checkpoints.foreign.tensors import Tensors
from pegasus_jax.checkpoints.foreign.tokenizer_reading import SETTINGS_FILE, read_tokenizer
from pegasus_jax.checkpoints.foreign.transformers_config import read_config, read_positions
from pegasus_jax.checkpoints.foreign.transformers_weights import read_tensors
from pegasus_jax.checkpoints.foreign.weight_files import read_weight_files
from pegasus_jax.decoding.config import is_whole
from pegasus_jax.errors import require
from pegasus_jax.text.words import language_code

# The key in config.json under which export keeps what Transformers has no place for.
OWN_KEY, OWN_FORMAT = "pegasus_jax", 1
# After MLM alone, the decoder's digest. A mere flag would outlive fine-tuning in Transformers.
UNTRAINED_KEY = "untrained_decoder"


def open_transformers(folder: Folder) -> Source:
    """Whatever the small files can refuse is refused before the weights are downloaded."""
    config = folder.read_json(CONFIG_FILE) or {}
    sizes, positions, own = read_config(config), read_positions(config), _own_facts(config)
    generation = folder.read_json(GENERATION_FILE)
    if generation is None:  # The released models keep these settings in their config.
        decoding = read_generation(config, CONFIG_FILE)
    else:
        decoding = read_generation(generation, GENERATION_FILE)
    tokenizer = folder.read_json(SETTINGS_FILE) or {}
    vocabulary = read_tokenizer(folder, tokenizer)
    check_vocabulary(vocabulary, sizes)

    tensors, files = read_weight_files(folder)
    model, layout = read_tensors(tensors, sizes)
    longest_input: Any = tokenizer.get("model_max_length")
    # The released models' max_length is the target length that they were trained at.
    longest_target = decoding.max_length + 1 if decoding.max_length else TARGET_LENGTH
    return Source(
        folder,
        files,
        tensors,
        layout,
        model,
        vocabulary,
        origin={
            "source_format": "Transformers",
            "revision": folder.revision,
            "positions": positions,
        },
        decoding=decoding,
        language=language_code(own.get("language", "en")),
        input_length=min(longest_input, positions) if is_whole(longest_input, 2) else positions,
        target_length=own.get("target_length", min(longest_target, positions)),
        decoder_trained=UNTRAINED_KEY not in own or own[UNTRAINED_KEY] != decoder_digest(tensors),
    )


def decoder_digest(tensors: Tensors) -> str:
    sha = hashlib.sha256()
    for name in sorted(name for name in tensors if name.startswith("model.decoder.layers.")):
        sha.update(np.asarray(tensors[name], np.float32).tobytes())
    return sha.hexdigest()


def _own_facts(config: dict[str, Any]) -> dict[str, Any]:
    own = config.get(OWN_KEY, {})
    require(
        own == {}
        or (
            isinstance(own, dict)
            and own.get("format") == OWN_FORMAT
            and isinstance(own.get("language"), str)
            and is_whole(own.get("target_length"), 1)
        ),
        f"The key {OWN_KEY} of its {CONFIG_FILE} is not in format {OWN_FORMAT}. Upgrade "
        "pegasus-jax, or remove that key.",
    )
    return own
