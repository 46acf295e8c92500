"""Calibration's loss (BRIO; Liu et al. 2022): better summaries should be the likelier ones.

A batch has one example a row, and two more arrays: `target_candidates` (B, N times T), and their
`target_ranks` (B, N). A rank is 1 more than the number of better candidates, and 0 marks an empty
place. Shapes: B documents, N candidates, T tokens of a summary, D hidden.
"""

import functools

import jax
import jax.numpy as jnp

from pegasus_jax.model.config import CalibrationConfig
from pegasus_jax.model.cross_entropy import summed_cross_entropy, token_losses
from pegasus_jax.model.loss import (
    BatchArrays,
    Loss,
    mean_losses,
    predicting_states,
    shares_of_mean,
    unpacked,
)
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import Transformer
from pegasus_jax.text.ids import PAD_ID


def loss_of(config: CalibrationConfig) -> Loss:
    return functools.partial(_with_ranking, config) if config.candidates else mean_losses


def _with_ranking(
    config: CalibrationConfig,
    model: Transformer,
    rows: BatchArrays,
    batch: BatchArrays,
    smoothing: float,
    runtime: Runtime,
) -> dict[str, jax.Array]:
    """The reference and the candidates share one pass through the encoder."""
    references_BT, candidates = rows["targets"], rows["target_candidates"]
    documents, length = references_BT.shape
    summaries = jnp.concatenate([references_BT, candidates], axis=1).reshape(-1, length)
    states = predicting_states(model, rows | unpacked("target", summaries), runtime)["targets"]
    own_BTD, others = jnp.split(states.reshape(documents, -1, states.shape[-1]), [length], axis=1)

    output = model.output_weights(runtime)
    summed = summed_cross_entropy(own_BTD, *output, references_BT, smoothing, runtime)
    losses_BNT = token_losses(others, *output, candidates, runtime).reshape(documents, -1, length)
    lengths_BN = jnp.maximum((candidates != PAD_ID).reshape(losses_BNT.shape).sum(-1), 1)
    scores_BN = -losses_BNT.sum(-1) / lengths_BN**config.alpha
    hinges = _summed_hinges(scores_BN, rows["target_ranks"], config.margin)
    cross_entropy = shares_of_mean({"targets": summed}, batch)["targets"]
    return {
        "targets": config.cross_entropy_weight * cross_entropy,
        "ranking": config.weight * hinges / len(batch["targets"]),
    }


def _summed_hinges(scores_BN: jax.Array, ranks_BN: jax.Array, margin: float) -> jax.Array:
    """The pairs at each distance in rank count as their mean. Equals are not compared."""
    gaps_BNN = ranks_BN[:, None, :] - ranks_BN[:, :, None]
    compared_BNN = (ranks_BN[:, :, None] > 0) & (gaps_BNN > 0)
    leads_BNN = scores_BN[:, :, None] - scores_BN[:, None, :]
    pairs_BNN = jnp.maximum((ranks_BN > 0).sum(-1)[:, None, None] - gaps_BNN, 1)
    return jnp.sum(jax.nn.relu(margin * gaps_BNN - leads_BNN) / pairs_BNN, where=compared_BNN)
