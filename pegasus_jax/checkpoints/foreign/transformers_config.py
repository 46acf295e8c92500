"""ModelConfig to and from Transformers' config.json."""

from collections.abc import Mapping
from typing import Any

from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.text.ids import END_ID, PAD_ID

EPSILON = 1e-5  # PyTorch's, for which Transformers' PEGASUS has no setting.
TOKEN_IDS = {"pad_token_id": PAD_ID, "eos_token_id": END_ID, "decoder_start_token_id": PAD_ID}

# Their name, ours, and what Transformers takes where the key is left out.
_SIZES = (
    ("vocab_size", "vocab_size", 50265),
    ("d_model", "hidden_size", 1024),
    ("encoder_layers", "encoder_layers", 12),
    ("decoder_layers", "decoder_layers", 12),
    ("encoder_ffn_dim", "ffn_size", 4096),
    ("decoder_ffn_dim", "ffn_size", 4096),
    ("encoder_attention_heads", "heads", 16),
    ("decoder_attention_heads", "heads", 16),
)
_FIXED = {"activation_function": "relu", "scale_embedding": True, **TOKEN_IDS}
_IF_LEFT_OUT = {"activation_function": "gelu", "scale_embedding": False}
# From when one class served BART and PEGASUS. The released configs still have them.
_OLD_FIXED = {
    "normalize_before": True,
    "add_final_layer_norm": True,
    "normalize_embedding": False,
    "static_position_embeddings": True,
    "do_blenderbot_90_layernorm": False,
}
_MOST_LAYERS = 1000


def read_config(config: Mapping[str, Any]) -> ModelConfig:
    """The sizes. Only the tensors show whether there are biases, and which conventions hold."""
    kind = config.get("model_type")
    require(
        kind == "pegasus",
        f"Its config.json has the model_type {kind!r}, and only 'pegasus' can be read. Name a "
        "PEGASUS model, such as google/pegasus-xsum.",
    )
    require(
        not config.get("quantization_config"),
        "Its config.json has a quantization_config. Use the model from before it was quantized.",
    )
    for key, wanted in (_FIXED | _OLD_FIXED).items():
        value = config.get(key, _IF_LEFT_OUT.get(key, wanted))
        require(
            value in (wanted, [wanted]),
            f"Its {key} is {value!r}{'' if key in config else ' (the default)'}, but PEGASUS has "
            f"{wanted!r}, and this model has no setting for it. Use a model that has {wanted!r}.",
        )
    sizes: dict[str, Any] = {}
    for key, ours, default in _SIZES:
        size = _size(config, key, default)
        require(
            sizes.setdefault(ours, size) == size,
            f"Its {key} is {size} and the encoder's {sizes[ours]}, but here the two stacks have "
            "one size. Use a model in which they are equal.",
        )
        require(
            not key.endswith("layers") or size <= _MOST_LAYERS,
            f"Its {key} is {size:,}, and at most {_MOST_LAYERS:,} are read. Mend its config.json.",
        )
    return ModelConfig(**sizes, layer_norm_epsilon=EPSILON)


def read_positions(config: Mapping[str, Any]) -> int:
    return _size(config, "max_position_embeddings", 1024)


def write_config(model: ModelConfig, positions: int) -> dict[str, Any]:
    return {
        "model_type": "pegasus",
        "architectures": ["PegasusForConditionalGeneration"],
        "is_encoder_decoder": True,
        "dtype": "float32",
        **{key: getattr(model, ours) for key, ours, _ in _SIZES},
        "max_position_embeddings": positions,
        "tie_word_embeddings": model.start_token == "embedding",
        **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1),
        **_FIXED,
    }


def _size(config: Mapping[str, Any], key: str, default: int) -> int:
    size = config.get(key, default)
    require(
        type(size) is int and size >= 1,
        f"Its {key} is {size!r}, not a whole number above 0. Mend its config.json.",
    )
    return size
