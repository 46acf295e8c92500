"""The losses of a packed batch: the decoder's, the encoder's MLM loss, or both.

A batch holds int32 (rows, length) arrays: `inputs`, `input_segments` and `input_positions`; the
same three for `targets`, unless MLM runs alone; and perhaps `mlm_targets`, aligned with `inputs`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp

from pegasus_jax.model.cross_entropy import summed_cross_entropy
from pegasus_jax.model.remat import with_fitting_remat
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import Transformer
from pegasus_jax.text.ids import PAD_ID

BatchArrays = dict[str, jax.Array]
# What a step minimizes. From a model, some rows, the whole batch that they are of, and the label
# smoothing: what those rows add to each term of the batch's loss.
Loss = Callable[[Transformer, BatchArrays, BatchArrays, float, Runtime], dict[str, jax.Array]]
T = TypeVar("T")


def on_shortest_rows(
    compute: Callable[[BatchArrays], T], batch: BatchArrays, shorter: Sequence[int]
) -> T:
    """Computes with the inputs cut to the first of the `shorter` lengths that holds them all.

    The devices choose, so one program serves every batch, and hosts have nothing to agree on.
    """

    def cut_to(length: int | None) -> T:
        return compute(
            {k: x if k.startswith("target") else x[:, :length] for k, x in batch.items()}
        )

    longest = jnp.sum(batch["input_segments"] != 0, axis=1).max()
    choice = jnp.sum(longest > jnp.array(shorter, jnp.int32))
    return jax.lax.switch(choice, [partial(cut_to, length) for length in (*shorter, None)])


def unpacked(side: str, ids_BT: jax.Array) -> BatchArrays:
    """A batch's three `input` or `target` arrays, for rows of one example each."""
    return {
        f"{side}s": ids_BT,
        f"{side}_segments": (ids_BT != PAD_ID).astype(jnp.int32),
        f"{side}_positions": jnp.indices(ids_BT.shape)[1],
    }


def predicted_tokens(batch: BatchArrays) -> dict[str, jax.Array]:
    """The number of tokens in each of the batch's losses, by feature."""
    features = batch.keys() & {"targets", "mlm_targets"}
    return {feature: jnp.sum(batch[feature] != PAD_ID) for feature in sorted(features)}


def predicting_states(
    model: Transformer, batch: BatchArrays, runtime: Runtime
) -> dict[str, jax.Array]:
    """The states from which each of the batch's features is predicted."""
    input_segments = batch["input_segments"]
    rows, length = input_segments.shape
    target_length = batch["targets"].size // rows if "targets" in batch else 0
    runtime = with_fitting_remat(runtime, model.config, rows, length, target_length)
    encoded = model.encode(batch["inputs"], input_segments, batch["input_positions"], runtime)
    states = {}
    if "mlm_targets" in batch:
        states["mlm_targets"] = encoded
    if "targets" in batch:
        targets = batch["targets"], batch["target_segments"], batch["target_positions"]
        states["targets"] = model.decode(*targets, encoded, input_segments, runtime)
    return {feature: model.for_logits(x_BTD) for feature, x_BTD in states.items()}


def summed_losses(
    model: Transformer, batch: BatchArrays, smoothing: float, runtime: Runtime
) -> dict[str, jax.Array]:
    """Each of the batch's losses, summed over its tokens, by feature."""
    states = predicting_states(model, batch, runtime)
    table, bias = model.output_weights(runtime)
    return {
        feature: summed_cross_entropy(x_BTD, table, bias, batch[feature], smoothing, runtime)
        for feature, x_BTD in states.items()
    }


def mean_losses(
    model: Transformer, rows: BatchArrays, batch: BatchArrays, smoothing: float, runtime: Runtime
) -> dict[str, jax.Array]:
    """The usual `Loss`: each feature's cross-entropy, as a mean over the whole batch's tokens."""
    return shares_of_mean(summed_losses(model, rows, smoothing, runtime), batch)


def shares_of_mean(sums: dict[str, jax.Array], batch: BatchArrays) -> dict[str, jax.Array]:
    """What the sums, of the batch or of a part of it, add to the batch's mean losses."""
    counts = predicted_tokens(batch)
    return {feature: sums[feature] / jnp.maximum(counts[feature], 1) for feature in sums}
