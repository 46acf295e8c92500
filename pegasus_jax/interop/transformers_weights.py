"""Our weights to and from the tensors that Transformers saves."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np

from pegasus_jax.errors import require
from pegasus_jax.interop.foreign_model import (
    ID_TABLES,
    TensorMap,
    Tensors,
    check_tensors,
    places_of,
    scatter_weight,
)
from pegasus_jax.model.config import ModelConfig, PositionFrequencies
from pegasus_jax.model.family import TransformersClass, family_named
from pegasus_jax.model.weights import by_name
from pegasus_jax.text.ids import PAD_ID

log = logging.getLogger(__name__)

# What torch.compile, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_FP32_ROUNDING = 1e-4  # How far a sine moves when it is taken of an fp32 angle.


def check_limits(model: ModelConfig) -> None:
    require(
        not model.chunk_size,
        "Only pegasus-jax reads in chunks. To export these weights for shorter documents, first "
        "give them to `finetune --init-from` with --gin.Model.chunk_size=0 --steps 0.",
    )
    family = family_named(model.family)
    chosen = {ours: able.values() for ours, able in family.transformers.choices.values()}
    for name, able in {**chosen, **family.transformers.limits}.items():
        require(
            getattr(model, name) in able,
            f"Transformers has no such model: {family.title} cannot have Model.{name} = "
            f"{getattr(model, name)!r}. Use it with pegasus-jax, or train one with the settings "
            "of a family: see docs/model.md.",
        )


def transformers_places(model: ModelConfig) -> TensorMap:
    check_limits(model)
    theirs = _class_of(model)
    return places_of(model, theirs.tensor_names(model), theirs.first_ids)


def write_tensors(
    weights: Mapping[str, Any], model: ModelConfig, positions: int
) -> dict[str, np.ndarray]:
    """What Transformers would save for this model. Most are views of the weights."""
    present, places = by_name(weights), transformers_places(_with_all_biases(model))
    tensors: dict[str, np.ndarray] = {}
    for name, place in places.items():
        if name in present:
            tensors |= scatter_weight(place, np.asarray(present[name]))
        else:
            tensors |= {each: np.zeros(place.shape, np.float32) for each in place.names}
    # Transformers computes these only if they are not stored, so they can carry either rule.
    for name in _stored_sinusoids(model):
        tensors[name] = _position_table(model.position_frequencies, positions, model.hidden_size)

    theirs, (shared, encoder, decoder, head) = _class_of(model), _table_names(model)
    tensors[shared] = table = tensors.pop(encoder)
    is_tied = theirs.written(model)["tie_word_embeddings"]
    if not is_tied or model.start_token == "zero":
        tensors.setdefault(head, table)
    if model.start_token == "zero":
        # Transformers looks the start token up. Zeroing a tied row would change a logit too.
        tensors[decoder] = tensors.get(decoder, table).copy()
        tensors[decoder][theirs.their_id(PAD_ID)] = 0
    if decoder in tensors or not (is_tied or theirs.ties_stacks):
        tensors = {encoder: table, decoder: table, head: table} | tensors
    return tensors


def read_tensors(stored: Tensors, sizes: ModelConfig) -> tuple[ModelConfig, Tensors, TensorMap]:
    """The model that these tensors are, they by their plain names, and our weights among them."""
    most = dataclasses.replace(_with_all_biases(sizes), embeddings="separate")
    everything, (shared, *tables) = transformers_places(most), _table_names(sizes)
    beside = [shared, *tables, *_stored_sinusoids(sizes), *_class_of(sizes).unread_tensors]
    known = {*beside, *(name for place in everything.values() for name in place.names)}
    tensors = _by_plain_names(stored, known)

    stand_in = next((name for name in (shared, *tables) if name in tensors), shared)
    sources = [name if name in tensors else stand_in for name in tables]
    found = {
        role: everything[role]._replace(names=(x,))
        for role, x in zip(ID_TABLES, sources, strict=True)
    }
    optional = everything.keys() - transformers_places(sizes).keys() - found.keys()
    for biases in (optional & {"logit_bias"}, optional - {"logit_bias"}):
        if not any(each in tensors for name in biases for each in everything[name].names):
            optional -= biases
            everything = {name: place for name, place in everything.items() if name not in biases}
    check_tensors(everything | found, tensors, accounted_for=beside)

    # A bias that is all zero was never trained: conversion to Transformers puts those in.
    trained = {
        name for name in optional if any(np.any(tensors[each]) for each in everything[name].names)
    }
    model = dataclasses.replace(
        sizes,
        attention_bias=sizes.attention_bias or bool(trained - {"logit_bias"}),
        logit_bias="logit_bias" in trained,
    )
    model = _with_tables(model, tensors, *sources)
    if model.embeddings == "shared":  # The others may have a start token's row of zeros.
        found["embedding"] = found["output_embedding"]
    model, tensors = _with_positions(model, tensors)
    places = {name: found.get(name, own) for name, own in transformers_places(model).items()}
    check_tensors(places, tensors, accounted_for=tensors)
    return model, tensors, places


def decoder_digest(tensors: Tensors, model: ModelConfig) -> str:
    query = _class_of(model).tensor_names(model).names["self_attention/query"]
    layers, sha = query.partition("{index}")[0].format(stack="decoder"), hashlib.sha256()
    for name in sorted(name for name in tensors if name.startswith(layers)):
        sha.update(np.asarray(tensors[name], np.float32).tobytes())
    return sha.hexdigest()


def _class_of(model: ModelConfig) -> TransformersClass:
    return family_named(model.family).transformers


def _table_names(model: ModelConfig) -> list[str]:
    names = _class_of(model).tensor_names(model).names
    return [names[role] for role in ("shared", *ID_TABLES)]


def _by_plain_names(tensors: Tensors, known: Collection[str]) -> Tensors:
    """Without the prefix of whatever wrapped the model. One that has no head lacks `model.`."""
    renamed: dict[str, Any] = {}
    for name, tensor in tensors.items():
        parts = _WRAPPERS.sub("", name).split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        plain = next((x for end in endings for x in (end, f"model.{end}") if x in known), name)
        require(
            plain not in renamed,
            f"It holds {name} beside another {plain}, so it is more than one model. Save the one "
            "that you want by itself.",
        )
        renamed[plain] = tensor
    return renamed


def _with_tables(
    model: ModelConfig, tensors: Tensors, encoder: str, decoder: str, head: str
) -> ModelConfig:
    """Tables are tied if they are equal, whatever the config says: so Transformers loads them."""
    pad = _class_of(model).their_id(PAD_ID)

    def unlike_rows(one: str, other: str) -> set[int]:
        if one == other:
            return set()
        unlike = np.asarray(tensors[one]) != np.asarray(tensors[other])
        return set(np.flatnonzero(unlike.any(1))[:2].tolist())

    # The encoder never sees the pad id, and the decoder only if it starts from it.
    def is_alike(one: str, other: str) -> bool:
        return unlike_rows(one, other) <= {pad}

    def is_decoders(name: str) -> bool:
        return model.start_id != PAD_ID or starts_from_zero or not unlike_rows(decoder, name)

    starts_from_zero = model.start_id == PAD_ID and decoder != head
    starts_from_zero = starts_from_zero and not np.asarray(tensors[decoder])[pad].any()
    if starts_from_zero:
        model = dataclasses.replace(model, start_token="zero")
    if is_alike(encoder, head) and is_alike(decoder, head) and is_decoders(head):
        return model
    is_one = is_alike(encoder, decoder) and is_decoders(encoder)
    return dataclasses.replace(model, embeddings="own_output" if is_one else "separate")


def _with_all_biases(model: ModelConfig) -> ModelConfig:
    """As Transformers saves it."""
    limits, names = _class_of(model).limits, ("attention_bias", "logit_bias")
    biases: dict[str, Any] = {name: True in limits.get(name, [True]) for name in names}
    return dataclasses.replace(model, **biases)


def _stored_sinusoids(model: ModelConfig) -> list[str]:
    """The names of the tables, if its class holds them among the weights."""
    theirs = _class_of(model)
    if model.learned_positions or "position_frequencies" in theirs.limits:
        return []
    template = theirs.tensor_names(model).names["positions"]
    return [template.format(stack=stack) for stack in ("encoder", "decoder")]


def _position_table(rule: PositionFrequencies, length: int, hidden: int) -> np.ndarray:
    # Divided as Transformers divides, so that its tables come back to the last bit.
    half = hidden // 2
    span = half if rule == "transformers" else half - 1
    angles = np.arange(length)[:, None] / np.power(10000, np.arange(half) / span)
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)


def _with_positions(model: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Tables that follow no one rule are learned ones. Transformers' Trainer trains them."""
    names = _stored_sinusoids(model)
    tables = {name: np.asarray(tensors[name], np.float32) for name in names if name in tensors}
    if not tables:
        return model, tensors
    rules = {_rule_of(name, table, model.hidden_size) for name, table in tables.items()}
    rules |= {"transformers"} if len(tables) < len(names) else set()
    if len(rules) == 1 and (rule := rules.pop()):
        return dataclasses.replace(model, position_frequencies=rule), tensors
    length = max(map(len, tables.values()))
    computed = dict.fromkeys(names, _position_table("transformers", length, model.hidden_size))
    return dataclasses.replace(model, learned_positions=length), {**computed, **tensors}


def _rule_of(name: str, table: np.ndarray, hidden: int) -> PositionFrequencies | None:
    # Half a step of the narrowest type that holds it, for values up to 1.
    kinds = [kind for kind in (jnp.bfloat16, jnp.float16) if (table.astype(kind) == table).all()]
    rounding = _FP32_ROUNDING + max((float(jnp.finfo(kind).eps) / 4 for kind in kinds), default=0)
    for rule in get_args(PositionFrequencies) if table.shape[1:] == (hidden,) else ():
        error = np.abs(table - _position_table(rule, len(table), hidden)).max(initial=0)
        if _FP32_ROUNDING < error <= rounding:
            log.info("%s is rounded, by up to %.1g. Exact sinusoids replace it.", name, error)
        if error <= rounding:
            return rule
    return None
