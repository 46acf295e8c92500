"""BART (Lewis and others, 2020). Transformers stores it much as it does PEGASUS."""

from dataclasses import replace

from pegasus_jax.families import pegasus
from pegasus_jax.model.family import Family
from pegasus_jax.model.parts.positions import LearnedPositions

_PEGASUS = pegasus.FAMILY.transformers
_TENSOR_NAMES = pegasus.TENSOR_NAMES._replace(lacked_positions=0).with_names(
    {"embedding_norm": "model.{stack}.layernorm_embedding"}
)

FAMILY = Family(
    title="BART",
    parts=replace(pegasus.FAMILY.parts, positions=LearnedPositions),
    defaults={
        "norm": "after",
        "learned_positions": 1024,
        "scale_embedding": False,
        "activation": "gelu",
        "start_token": "end",
        "attention_bias": True,  # They are trained, even if they start at zero.
    },
    vocabularies=("bart",),
    is_implied_by=lambda model: model.norm == "after" and model.learned_positions > 0,
    transformers=replace(
        _PEGASUS,
        architecture="BartForConditionalGeneration",
        sizes={**_PEGASUS.sizes, "max_position_embeddings": "learned_positions"},
        fixed={
            "normalize_before": False,
            "add_final_layer_norm": False,
            "normalize_embedding": True,
            "static_position_embeddings": False,
            "do_blenderbot_90_layernorm": False,
        },
        limits={
            **pegasus.USUAL_LIMITS,
            "block_size": [0],
            "norm": ["after"],
            "position_frequencies": ["transformers"],  # All that learned positions allow.
        },
        tensor_names=lambda model: _TENSOR_NAMES,
        unread_tensors=("model.encoder.version", "model.decoder.version"),  # From fairseq.
        token_ids={"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2},
        first_ids=(1, 2, 0),  # Pad, end and <s>.
    ),
)
