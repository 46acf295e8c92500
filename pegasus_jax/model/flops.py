"""The arithmetic that a model needs, against which utilization is measured."""

from collections.abc import Mapping

from pegasus_jax.model.config import ModelConfig


def training_flops(model: ModelConfig, rows: int, lengths: Mapping[str, int]) -> int:
    """Of the matrix products, forward and backward, in a step on a batch of these features.

    Padding counts, causal attention counts half, and what is computed twice counts once.
    """
    hidden, inputs, targets = model.hidden_size, lengths["inputs"], lengths.get("targets", 0)
    feed_forward = 2 * model.ffn_size
    encoder_layer = inputs * (4 * hidden + feed_forward + 2 * inputs)
    decoder_layer = targets * (6 * hidden + feed_forward + targets + 2 * inputs)
    decoder_layer += 2 * hidden * inputs if targets else 0  # The encoder's keys and values.
    logits = (targets + lengths.get("mlm_targets", 0)) * model.vocab_size
    products = model.encoder_layers * encoder_layer + model.decoder_layers * decoder_layer + logits
    return 6 * rows * hidden * products
