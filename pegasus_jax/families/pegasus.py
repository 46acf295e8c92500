"""PEGASUS (Zhang, Zhao, Saleh and Liu, 2020)."""

from typing import Any

import jax

from pegasus_jax.model.family import Family, TensorNames, TransformersClass
from pegasus_jax.model.parts import Parts
from pegasus_jax.model.parts.feed_forward import FeedForward
from pegasus_jax.model.parts.norms import LayerNorm
from pegasus_jax.model.parts.patterns import whole_unless_divided
from pegasus_jax.model.parts.positions import POSITION_OFFSET, sinusoids_unless_learned
from pegasus_jax.text.ids import END_ID, PAD_ID

LAYER = "model.{stack}.layers.{index}."
TENSOR_NAMES = TensorNames(
    names={
        "embedding": "model.encoder.embed_tokens.weight",
        "shared": "model.shared.weight",
        "decoder_embedding": "model.decoder.embed_tokens.weight",
        "output_embedding": "lm_head.weight",
        "logit_bias": "final_logits_bias",
        "positions": "model.{stack}.embed_positions.weight",
        "final_norm": "model.{stack}.layer_norm",
        "self_attention/norm": LAYER + "self_attn_layer_norm",
        "self_attention/query": LAYER + "self_attn.q_proj",
        "self_attention/key": LAYER + "self_attn.k_proj",
        "self_attention/value": LAYER + "self_attn.v_proj",
        "self_attention/output": LAYER + "self_attn.out_proj",
        "cross_attention/norm": LAYER + "encoder_attn_layer_norm",
        "cross_attention/query": LAYER + "encoder_attn.q_proj",
        "cross_attention/key": LAYER + "encoder_attn.k_proj",
        "cross_attention/value": LAYER + "encoder_attn.v_proj",
        "cross_attention/output": LAYER + "encoder_attn.out_proj",
        "feed_forward/norm": LAYER + "final_layer_norm",
        "feed_forward/expand": LAYER + "fc1",
        "feed_forward/contract": LAYER + "fc2",
    },
    norm_endings={"scale": ".weight", "bias": ".bias"},
    dense_endings={"kernel": ".weight", "bias": ".bias"},
    transposed=True,
    lacked_positions=POSITION_OFFSET,
)
# What its class has no key for, nor have those that were copied from it.
USUAL_LIMITS: dict[str, list[Any]] = {
    "head_width": [0],
    "position_buckets": [0],
    "scale_output": [False],
}

FAMILY = Family(
    title="PEGASUS",
    parts=Parts(
        norm=LayerNorm,
        positions=sinusoids_unless_learned,
        pattern=whole_unless_divided,
        feed_forward=FeedForward,
        first_kernel=jax.nn.initializers.glorot_uniform(),
    ),
    defaults={},
    vocabularies=("pegasus",),
    transformers=TransformersClass(
        architecture="PegasusForConditionalGeneration",
        sizes={
            "vocab_size": "vocab_size",
            "d_model": "hidden_size",
            "encoder_layers": "encoder_layers",
            "decoder_layers": "decoder_layers",
            "encoder_ffn_dim": "ffn_size",
            "decoder_ffn_dim": "ffn_size",
            "encoder_attention_heads": "heads",
            "decoder_attention_heads": "heads",
        },
        choices={
            "activation_function": ("activation", {"relu": "relu", "gelu": "gelu"}),
            "scale_embedding": ("scale_embedding", {False: False, True: True}),
        },
        defaults={
            "vocab_size": 50265,
            "d_model": 1024,
            "max_position_embeddings": 1024,
            **dict.fromkeys(("encoder_layers", "decoder_layers"), 12),
            **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4096),
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 16),
            "activation_function": "gelu",
            "scale_embedding": False,
        },
        # From when one class served BART and PEGASUS. CTranslate2's converter still reads some.
        fixed={
            "normalize_before": True,
            "add_final_layer_norm": True,
            "normalize_embedding": False,
            "static_position_embeddings": True,
            "do_blenderbot_90_layernorm": False,
        },
        limits={**USUAL_LIMITS, "block_size": [0], "norm": ["before"]},
        tensor_names=lambda model: TENSOR_NAMES,
        token_ids={"pad_token_id": PAD_ID, "eos_token_id": END_ID},
        written=lambda model: {
            "tie_word_embeddings": model.embeddings == "shared" and model.start_token != "zero",
            **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1),
        },
    ),
)
