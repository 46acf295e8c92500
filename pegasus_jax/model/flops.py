"""The arithmetic that a model needs, against which utilization is measured."""

import math
from collections.abc import Mapping

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.weights import projections, tokens_through


def training_flops(
    model: ModelConfig, rows: int, lengths: Mapping[str, int], *, is_frozen: bool = False
) -> int:
    """Of the matrix products, forward and backward, in a step on a batch of these features.

    Padding counts, causal attention counts half, and what is computed twice counts once. Frozen
    weights need no gradient, and an adapter's own products are too small to count.
    """
    pattern, inputs, longest = pattern_of(model), lengths["inputs"], lengths.get("targets", 0)
    encoded, targets = pattern.encoded(inputs), longest + lengths.get("target_candidates", 0)
    with_weights = (targets + lengths.get("mlm_targets", 0)) * model.vocab_size * model.hidden_size
    for name, shape in projections(model).items():
        with_weights += tokens_through(name, encoded, inputs, targets) * math.prod(shape)
    scores = model.encoder_layers * 2 * pattern.pairs(inputs)
    scores += model.decoder_layers * targets * (longest + 2 * inputs)
    attention = scores * model.heads * model.head_size
    return rows * ((4 if is_frozen else 6) * with_weights + 6 * attention)
