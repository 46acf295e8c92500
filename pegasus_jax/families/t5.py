"""T5 (Raffel and others, 2020), with its later forms: v1.1, Flan-T5 and mT5."""

import functools

import jax

from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import Config, Family, TensorNames, TransformersClass
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.feed_forward import FeedForward
from pegasus_jax.model.parts.norms import RootMeanSquareNorm
from pegasus_jax.model.parts.patterns import whole_unless_divided
from pegasus_jax.model.parts.positions import RelativePositions
from pegasus_jax.text.ids import END_ID, PAD_ID

_BLOCK = "{stack}.block.{index}.layer."
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gated_gelu"}
_MT5_DEFAULTS = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}


def _tensor_names(model: ModelConfig) -> TensorNames:
    names = {
        "shared": "shared.weight",
        "embedding": "encoder.embed_tokens.weight",
        "decoder_embedding": "decoder.embed_tokens.weight",
        "output_embedding": "lm_head.weight",
        "positions": "{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        "final_norm": "{stack}.final_layer_norm",
        "self_attention/norm": _BLOCK + "0.layer_norm",
        "cross_attention/norm": _BLOCK + "1.layer_norm",
    }
    for ours, theirs in _PROJECTIONS.items():
        names[f"self_attention/{ours}"] = f"{_BLOCK}0.SelfAttention.{theirs}"
        names[f"cross_attention/{ours}"] = f"{_BLOCK}1.EncDecAttention.{theirs}"
    is_gated = model.activation == "gated_gelu"
    matrices = {"gate": "wi_0", "expand": "wi_1" if is_gated else "wi", "contract": "wo"}
    for stack, place in (("encoder", 1), ("decoder", 2)):
        names[f"{stack}/feed_forward/norm"] = f"{_BLOCK}{place}.layer_norm"
        for ours, theirs in matrices.items():
            names[f"{stack}/feed_forward/{ours}"] = f"{_BLOCK}{place}.DenseReluDense.{theirs}"
    return TensorNames(names, {"scale": ".weight"}, {"kernel": ".weight"}, transposed=True)


def _completed(config: Config) -> Config:
    # Before Transformers 5, it was the tied models that scaled their output. mT5 never does.
    config = {"scale_decoder_outputs": config.get("tie_word_embeddings") is not False, **config}
    if config["model_type"] == "mt5":
        config = {**_MT5_DEFAULTS, **config, "scale_decoder_outputs": False}
    kind = str(config.get("feed_forward_proj", "relu"))
    is_gated = kind == "gated-gelu"
    usual = {"is_gated_act": is_gated, "dense_act_fn": "gelu_new" if is_gated else kind}
    for key, value in usual.items() if kind in _ACTIVATIONS else ():
        require(
            config.get(key, value) == value,
            f"Its {key} is {config.get(key)!r}, but {kind!r} is read only with {value!r}. Use a "
            "model that has that.",
        )
    layers = config.get("num_decoder_layers") or config.get("num_layers", 6)
    return {**config, "num_decoder_layers": layers}


FAMILY = Family(
    title="T5",
    parts=Parts(
        norm=RootMeanSquareNorm,
        positions=RelativePositions,
        pattern=whole_unless_divided,
        feed_forward=functools.partial(FeedForward, bias=False),
        first_kernel=jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal"),
        has_unit_embedding=True,
        scales_scores=False,
        drops_output=True,
    ),
    defaults={
        "position_buckets": 32,
        "scale_embedding": False,
        "scale_output": True,
        "layer_norm_epsilon": 1e-6,
    },
    vocabularies=("t5", "pegasus"),  # A run that trains its own makes one of PEGASUS's kind.
    transformers=TransformersClass(
        architecture="T5ForConditionalGeneration",
        other_types=("mt5",),
        sizes={
            "vocab_size": "vocab_size",
            "d_model": "hidden_size",
            "d_kv": "head_width",
            "d_ff": "ffn_size",
            "num_heads": "heads",
            "num_layers": "encoder_layers",
            "num_decoder_layers": "decoder_layers",
            "relative_attention_num_buckets": "position_buckets",
            "relative_attention_max_distance": "position_reach",
        },
        choices={
            "feed_forward_proj": ("activation", _ACTIVATIONS),
            "scale_decoder_outputs": ("scale_output", {False: False, True: True}),
        },
        epsilon_key="layer_norm_epsilon",
        defaults={
            "vocab_size": 32128,
            "d_model": 512,
            "d_kv": 64,
            "d_ff": 2048,
            "num_heads": 8,
            "num_layers": 6,
            "relative_attention_num_buckets": 32,
            "relative_attention_max_distance": 128,
            "feed_forward_proj": "relu",
            "layer_norm_epsilon": 1e-6,
            "max_position_embeddings": 512,  # No limit, but what it was trained on.
        },
        completed=_completed,
        written=lambda model: {"tie_word_embeddings": model.scale_output, "dropout_rate": 0.1},
        fixed={},
        limits={
            "norm": ["before"],
            "scale_embedding": [False],
            "position_frequencies": ["transformers"],  # All that buckets allow.
            "attention_bias": [False],
            "logit_bias": [False],
        },
        tensor_names=_tensor_names,
        ties_stacks=True,
        unread_tensors=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
        token_ids={"pad_token_id": PAD_ID, "eos_token_id": END_ID},
    ),
)
