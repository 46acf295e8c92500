"""Starting a new run from another's weights."""

import dataclasses
import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.errors import require
from pegasus_jax.model.config import LoraConfig, ModelConfig
from pegasus_jax.model.family import biases_scores
from pegasus_jax.model.parts.positions import POSITION_OFFSET
from pegasus_jax.model.weights import Weights, by_name, nested

log = logging.getLogger(__name__)


# What a model that attends in blocks may change of its source's. No weight's shape depends on them.
_FREE_IN_BLOCKS = ("block_size", "stagger_blocks", "position_frequencies", "start_token")


KeptLayers = Mapping[str, Sequence[int]]  # By stack, for those that are cut.


def shortened(source: Checkpoint, kept: KeptLayers) -> ModelConfig:
    """The source's model, with only the kept layers."""
    model = source.about.model
    for stack, layers in kept.items():
        depth = getattr(model, f"{stack}_layers")
        require(
            max(layers) < depth,
            f"--keep-{stack}-layers names layer {max(layers)}, but {source.path} has {depth}. "
            f"Choose among 0 to {depth - 1}.",
        )
    depths: dict[str, Any] = {f"{stack}_layers": len(layers) for stack, layers in kept.items()}
    return dataclasses.replace(model, **depths)


def check_source(
    source: Checkpoint, model: ModelConfig, kept: KeptLayers, *, trains_decoder: bool
) -> None:
    differences = _differences(_nearest(shortened(source, kept), model), model)
    require(
        not differences,
        f"The model differs from that of --init-from {source.path}: {differences}. "
        "Leave out --model and the Model bindings to take the checkpoint's. For fewer layers, "
        "name them with --keep-decoder-layers or --keep-encoder-layers.",
    )
    theirs = source.about.model
    require(
        source.about.decoder_trained
        or not trains_decoder
        or theirs.decoder_layers <= theirs.encoder_layers,
        f"{source.path} was trained by MLM alone, and its {theirs.encoder_layers} encoder layers "
        f"cannot start {theirs.decoder_layers} decoder layers. Pre-train with as many of each.",
    )


def check_base(source: Checkpoint, model: ModelConfig, lora: LoraConfig) -> None:
    """For a run that trains an adapter."""
    require(
        source.about.decoder_trained,
        f"{source.path} was trained by MLM alone, and an adapter cannot make up for an untrained "
        "decoder. Leave out --lora-rank.",
    )
    require(
        model == source.about.model,
        f"An adapter leaves {source.path} as it is, so it cannot make it a model for long "
        "documents. First run `finetune` without --lora-rank, with --steps 0 if you like, and give "
        "that work directory as --init-from.",
    )
    theirs = source.about.adaptation.lora if source.about.adaptation else lora
    require(
        theirs == lora,
        f"--init-from {source.path} is an adapter with other settings ({theirs}). Give those to "
        "go on training it, or give its base as --init-from to begin a new one.",
    )


def with_decoder(weights: Weights, source: Checkpoint, *, trains_decoder: bool) -> Weights:
    model = source.about.model
    if trains_decoder and not source.about.decoder_trained:
        log.info("The source was trained by MLM alone, so the decoder starts from the encoder.")
        encoder, decoder = weights["encoder"], weights["decoder"]
        first = by_name(jax.tree.map(lambda x: x[: model.decoder_layers].copy(), encoder["layers"]))
        # Cross-attention has no counterpart, and keeps its first values.
        layers = by_name(decoder["layers"])
        decoder["layers"] = nested({name: first.get(name, own) for name, own in layers.items()})
        # A decoder's buckets stand for other distances than an encoder's.
        own = {"layers", *["positions"] * biases_scores(model)}
        for part in sorted(encoder.keys() - own):  # In one order on every host.
            decoder[part] = jax.tree.map(lambda x: x.copy(), encoder[part])
    return weights


def with_layers(weights: Weights, kept: KeptLayers) -> Weights:
    for stack, layers in kept.items():
        log.info("Keeping the %s's layers %s.", stack, ", ".join(map(str, layers)))
        take = operator.itemgetter(np.array(layers))
        weights[stack]["layers"] = jax.tree.map(take, weights[stack]["layers"])
    return weights


def extended(weights: Weights, source: Checkpoint, model: ModelConfig, seed: int) -> Weights:
    """Adds what a model for long documents has, and its source lacks."""
    theirs = dataclasses.replace(
        source.about.model, encoder_layers=model.encoder_layers, decoder_layers=model.decoder_layers
    )
    if model != theirs:
        log.info("Converted the model: %s.", _differences(theirs, model))
    if model.global_tokens and not theirs.global_tokens:
        vocabulary = source.about.vocabulary
        pieces = np.arange(vocabulary.ids.first_written, vocabulary.size)
        chosen = np.random.default_rng(seed).choice(
            pieces, model.global_tokens, replace=model.global_tokens > len(pieces)
        )
        weights["global_embedding"] = weights["embedding"][chosen]
        attention = weights["encoder"]["layers"]["self_attention"]
        attention["global_norm"] = jax.tree.map(lambda x: x.copy(), attention["norm"])
    if model.learned_positions != theirs.learned_positions:
        # The learned ones over and over, so that neighbours still know their order.
        again = POSITION_OFFSET + np.arange(model.learned_positions) % theirs.learned_positions
        rows = np.concatenate([np.arange(POSITION_OFFSET), again])
        for stack in weights["encoder"], weights["decoder"]:
            stack["positions"] = stack["positions"][rows]
    return weights


def _nearest(source: ModelConfig, wanted: ModelConfig) -> ModelConfig:
    """Of the models that `extended` can make from the source."""
    if not source.block_size:  # No weight depends on the chunks.
        source = dataclasses.replace(source, chunk_size=wanted.chunk_size)
    if not wanted.block_size or bool(source.learned_positions) != bool(wanted.learned_positions):
        return source
    return dataclasses.replace(
        source,
        **{name: getattr(wanted, name) for name in _FREE_IN_BLOCKS},
        family=wanted.family if source.family == ModelConfig.family else source.family,
        global_tokens=source.global_tokens or wanted.global_tokens,
        learned_positions=max(source.learned_positions, wanted.learned_positions),
    )


def _differences(there: ModelConfig, here: ModelConfig) -> str:
    return "; ".join(
        f"Model.{name} is {value!r} here and {getattr(there, name)!r} there"
        for name, value in dataclasses.asdict(here).items()
        if value != getattr(there, name)
    )
