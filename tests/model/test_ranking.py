import functools

import jax
import numpy as np
import pytest

from pegasus_jax.model.config import CalibrationConfig, ComputeConfig
from pegasus_jax.model.ranking import loss_of
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import Transformer
from pegasus_jax.model.weights import abstract_weights, shardings_of
from pegasus_jax.runtime.sharding import batch_sharding
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import loss_gradients
from tests.model import reference
from tests.model.support import (
    MODEL,
    assert_trees_close,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)

pytestmark = pytest.mark.medium

CONFIG = CalibrationConfig(4, alpha=0.7, margin=0.3, weight=2.0, cross_entropy_weight=0.4)
SMOOTHING = 0.1
EXAMPLES = random_examples(8)
# In and out of order, with ties, with empty places, and with nothing to compare.
RANKS = [[1, 2, 3, 4], [4, 2, 1, 3], [1, 1, 3, 4], [2, 1, 2, 2], [3, 1, 2], [2, 1], [1], [1, 1, 1]]
CANDIDATES = [
    [each["targets"] for each in random_examples(len(ranks), seed)]
    for seed, ranks in enumerate(RANKS, 1)
]


def batch():
    ids, ranks = np.zeros((8, 4, 5), np.int32), np.zeros((8, 4), np.int32)
    for row, candidates in enumerate(CANDIDATES):
        ranks[row, : len(candidates)] = RANKS[row]
        for place, tokens in enumerate(candidates):
            ids[row, place, : len(tokens)] = tokens
    return pack(EXAMPLES, 8) | {"target_candidates": ids.reshape(8, -1), "target_ranks": ranks}


def numpy_terms(weights):
    """Each candidate goes through the whole model alone."""
    total = 0.0
    for example, candidates, ranks in zip(EXAMPLES, CANDIDATES, RANKS, strict=True):
        scores = []
        for tokens in candidates:
            predicted = reference.log_probabilities(weights, MODEL, example["inputs"], tokens[:-1])
            scores.append(predicted[range(len(tokens)), tokens].sum() / len(tokens) ** CONFIG.alpha)
        for gap in range(1, len(ranks)):
            hinges = [
                max(0, scores[worse] - scores[better] + CONFIG.margin * gap)
                for better in range(len(ranks))
                for worse in range(len(ranks))
                if ranks[worse] - ranks[better] == gap
            ]
            total += sum(hinges) / (len(ranks) - gap)
    cross_entropy = reference.mean_loss(weights, MODEL, EXAMPLES, SMOOTHING)
    return {"targets": 0.4 * cross_entropy, "ranking": 2.0 * total / len(EXAMPLES)}


def differentiator(shape=(1, 1, 1), microbatches=1, **compute):
    mesh = mesh_of(*shape)
    runtime = Runtime.resolve(ComputeConfig(**compute), mesh, packed=False)
    settings = jax.random.key(0), StepConfig(0, SMOOTHING, microbatches), runtime, loss_of(CONFIG)
    return jax.jit(
        lambda *arrays: loss_gradients(MODEL, *arrays, *settings),
        in_shardings=(shardings_of(abstract_weights(MODEL, mesh)), batch_sharding(mesh)),
    )


@functools.cache
def gradients_and_terms(**layout):
    return run(differentiator(**layout), random_weights(MODEL), batch())


def test_the_loss_and_its_gradient_match_numpy():
    gradients, terms = gradients_and_terms()
    weights = jax.tree.map(np.float64, random_weights(MODEL))
    expected = numpy_terms(weights)
    assert terms == pytest.approx(expected, rel=1e-6)
    assert expected["ranking"] > expected["targets"]
    rng, loss = np.random.default_rng(0), sum(expected.values())
    for weight, gradient in zip(*map(jax.tree.leaves, (weights, gradients)), strict=True):
        nudge = 1e-8 * rng.standard_normal(weight.shape)
        weight += nudge
        before, loss = loss, sum(numpy_terms(weights).values())
        error = abs(loss - before - np.vdot(gradient, nudge))
        assert error < 1e-4 * 1e-8 * np.linalg.norm(gradient)


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (2, 2, 2), "microbatches": 2, "remat": "full", "loss_chunk_tokens": 7},
        pytest.param({"attention": "plain"}, marks=pytest.mark.slow),
    ],
)
def test_any_layout_gives_the_same(layout):
    assert_trees_close(gradients_and_terms(**layout), gradients_and_terms(), 2e-5)


def test_each_document_is_encoded_once(monkeypatch):
    shapes, encode = [], Transformer.encode

    def noting(model, ids, *rest):
        shapes.append(ids.shape)
        return encode(model, ids, *rest)

    monkeypatch.setattr(Transformer, "encode", noting)
    differentiator().eval_shape(random_weights(MODEL), batch())
    assert shapes == [batch()["inputs"].shape]
