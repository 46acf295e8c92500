"""Our weights to and from the tensors of Transformers' PegasusForConditionalGeneration."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from pegasus_jax.checkpoints.foreign.tensors import (
    Layout,
    Place,
    Tensors,
    check_tensors,
    depths,
    layer_weights,
    scatter_weight,
)
from pegasus_jax.errors import UserError, require
from pegasus_jax.model.config import ModelConfig, PositionFrequencies, StartToken
from pegasus_jax.text.ids import PAD_ID

log = logging.getLogger(__name__)

_SHARED, _HEAD, _LOGIT_BIAS = "model.shared.weight", "lm_head.weight", "final_logits_bias"
_STACK_TABLES = ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")
_POSITIONS = ("model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight")
_ATTENTION = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}
_PARTS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
_FEED_FORWARD = {"norm": "final_layer_norm", "expand": "fc1", "contract": "fc2"}
_KINDS = {"kernel": "weight", "scale": "weight", "bias": "bias"}
# How far a sine moves when it is rounded to fp32 from an fp32 angle, and to bf16.
_FP32_ROUNDING, _BF16_ROUNDING = 1e-4, 2**-8


def write_tensors(
    weights: Mapping[str, Any], model: ModelConfig, positions: int
) -> dict[str, np.ndarray]:
    """What Transformers would save for this model. Most are views of the weights."""
    present = _layout(model)
    tensors: dict[str, np.ndarray] = {}
    for name, place in _layout(_with_biases(model)).items():
        if name in present:
            weight: Any = weights
            for key in name.split("/"):
                weight = weight[key]
            tensors |= scatter_weight(place, np.asarray(weight))
        else:
            tensors |= {each: np.zeros(place.shape, np.float32) for each in place.names}
    # Transformers computes these only if they are not stored, so they can carry either rule.
    for name in _POSITIONS:
        tensors[name] = _position_table(model.position_frequencies, positions, model.hidden_size)
    if model.start_token == "zero":
        # Transformers looks the start token up. Zeroing a tied row would change a logit too.
        tensors[_HEAD], table = tensors[_SHARED], tensors[_SHARED].copy()
        table[PAD_ID] = 0
        tensors |= dict.fromkeys((_SHARED, *_STACK_TABLES), table)
    return tensors


def read_tensors(tensors: Tensors, sizes: ModelConfig) -> tuple[ModelConfig, Layout]:
    """The model that these tensors are, and where its weights lie among them."""
    tables = [name for name in (_HEAD, _SHARED, *_STACK_TABLES) if name in tensors]
    if len(tables) == 4:
        tables.remove(_SHARED)  # Nothing reads it then, and in an untied model it is stale.
    embedding = tables[0] if tables else _SHARED
    everything = _layout(_with_biases(sizes), embedding)
    optional = everything.keys() - _layout(sizes).keys()
    for biases in ({"logit_bias"}, optional - {"logit_bias"}):
        if not any(each in tensors for name in biases for each in everything[name].names):
            optional -= biases
            everything = {name: place for name, place in everything.items() if name not in biases}
    check_tensors(everything, tensors, accounted_for=(_SHARED, *tables, *_POSITIONS))

    # A bias that is all zero was never trained: conversion to Transformers puts those in.
    trained = {
        name for name in optional if any(np.any(tensors[each]) for each in everything[name].names)
    }
    model = dataclasses.replace(
        sizes,
        attention_bias=bool(trained - {"logit_bias"}),
        logit_bias="logit_bias" in trained,
        position_frequencies=_frequencies(tensors, sizes.hidden_size),
        start_token=_start_token(tensors, tables),
    )
    return model, _layout(model, embedding)


def _with_biases(model: ModelConfig) -> ModelConfig:
    return dataclasses.replace(model, attention_bias=True, logit_bias=True)


def _layout(model: ModelConfig, embedding: str = _SHARED) -> Layout:
    layout = {"embedding": Place((embedding,), (model.vocab_size, model.hidden_size))}
    if model.logit_bias:
        layout["logit_bias"] = Place((_LOGIT_BIAS,), (1, model.vocab_size))
    for stack, depth in depths(model).items():
        for kind in ("scale", "bias"):
            name = f"model.{stack}.layer_norm.{_KINDS[kind]}"
            layout[f"{stack}/final_norm/{kind}"] = Place((name,), (model.hidden_size,))
        for block, part, kind, shape in layer_weights(model, stack):
            ending = f"{_module(block, part)}.{_KINDS[kind]}"
            names = tuple(f"model.{stack}.layers.{index}.{ending}" for index in range(depth))
            place = Place(names, shape[::-1], stacked=True, transposed=True)
            layout[f"{stack}/layers/{block}/{part}/{kind}"] = place
    return layout


def _module(block: str, part: str) -> str:
    if block == "feed_forward":
        return _FEED_FORWARD[part]
    return _ATTENTION[block] + ("_layer_norm" if part == "norm" else f".{_PARTS[part]}")


def _position_table(rule: PositionFrequencies, length: int, hidden: int) -> np.ndarray:
    # Divided as Transformers divides, so that its tables come back to the last bit.
    half = hidden // 2
    span = half if rule == "transformers" else half - 1
    angles = np.arange(length)[:, None] / np.power(10000, np.arange(half) / span)
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)


def _frequencies(tensors: Tensors, hidden: int) -> PositionFrequencies:
    encoder, decoder = (
        _rule_of(name, np.asarray(tensors[name], np.float32), hidden)
        if name in tensors
        else "transformers"
        for name in _POSITIONS
    )
    require(
        encoder == decoder,
        f"{' and '.join(_POSITIONS)} have different frequencies, but here one rule serves both. "
        "Use a model in which they are equal.",
    )
    return encoder


def _rule_of(name: str, table: np.ndarray, hidden: int) -> PositionFrequencies:
    if table.shape[1:] == (hidden,):
        for rule in get_args(PositionFrequencies):
            error = np.abs(table - _position_table(rule, len(table), hidden)).max(initial=0)
            if _FP32_ROUNDING < error <= _BF16_ROUNDING:
                log.info("%s is rounded, by up to %.1g. Exact sinusoids replace it.", name, error)
            if error <= _BF16_ROUNDING:
                return rule
    raise UserError(
        f"{name} is not a table of sinusoids: it was trained or changed. Positions are computed "
        "here, so use a model whose positions stayed frozen."
    )


def _start_token(tensors: Tensors, tables: list[str]) -> StartToken:
    """Checks that the embedding tables are one. Only the start token's row may be zeroed."""
    first = np.asarray(tensors[tables[0]])
    start: StartToken = "embedding"
    for name in tables[1:]:
        table = np.asarray(tensors[name])
        is_tied = table.shape == first.shape and np.array_equal(table[1:], first[1:])
        if is_tied and not np.array_equal(table[PAD_ID], first[PAD_ID]):
            is_tied = tables[0] == _HEAD and not table[PAD_ID].any()
            if name != _STACK_TABLES[0]:  # The encoder never sees that id.
                start = "zero"
        require(
            is_tied,
            f"{name} differs from {tables[0]}, but here one table serves the encoder, the decoder "
            "and the logits. Use a model that was trained with tie_word_embeddings.",
        )
    return start
