"""PEGASUS-X (Phang, Zhao and Liu, 2022): a PEGASUS whose encoder attends in blocks."""

from dataclasses import replace

from pegasus_jax.families import pegasus
from pegasus_jax.model.family import ANY_SIZE, Family
from pegasus_jax.model.parts.patterns import always_blocks

_PEGASUS = pegasus.FAMILY.transformers
# Transformers' class has only these, and training soon makes up for the change.
_CONVENTIONS = {"position_frequencies": "tensorflow", "start_token": "embedding"}
_TENSOR_NAMES = pegasus.TENSOR_NAMES.with_names(
    {
        "global_embedding": "model.encoder.embed_global.weight",
        "self_attention/global_norm": pegasus.LAYER + "global_self_attn_layer_norm",
    }
)

FAMILY = Family(
    title="PEGASUS-X",
    parts=replace(pegasus.FAMILY.parts, pattern=always_blocks),
    defaults={**_CONVENTIONS, "block_size": 512, "global_tokens": 128},
    vocabularies=("pegasus",),
    is_implied_by=lambda model: bool(model.block_size and not model.learned_positions),
    on_conversion=_CONVENTIONS,
    transformers=replace(
        _PEGASUS,
        architecture="PegasusXForConditionalGeneration",
        sizes={**_PEGASUS.sizes, "block_size": "block_size", "num_global_tokens": "global_tokens"},
        choices={
            **_PEGASUS.choices,
            "stagger_local_blocks": ("stagger_blocks", {False: False, True: True}),
        },
        defaults={
            **_PEGASUS.defaults,
            **dict.fromkeys(("encoder_layers", "decoder_layers"), 16),
            "vocab_size": 96103,
            "max_position_embeddings": 16384,
            "scale_embedding": True,
            "block_size": 512,
            "num_global_tokens": 32,
            "stagger_local_blocks": True,
        },
        limits={
            **pegasus.USUAL_LIMITS,
            "global_tokens": ANY_SIZE,
            "norm": ["before"],
            "learned_positions": [0],
            "position_frequencies": ["tensorflow"],
            "attention_bias": [False],
            "logit_bias": [False],
        },
        tensor_names=lambda model: _TENSOR_NAMES,
        has_ctranslate2=False,
    ),
)
