import functools
import re

import jax
import numpy as np
import pytest

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.decode import make_decoder
from pegasus_jax.model.config import ComputeConfig
from tests.decoding import oracle
from tests.model import reference
from tests.model.support import (
    BIASED,
    RELEASED,
    compile_quickly,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)

EXAMPLES = random_examples(7)
INPUTS = pack(EXAMPLES, rows=8)["inputs"]


def weights_for(model):
    """Weights under which summaries vary, and some end early."""
    weights = random_weights(model)
    weights["embedding"][1] = 1.2 * weights["embedding"][105:].mean(0)
    decoder = weights["decoder"]["layers"]
    for block in ("self_attention", "cross_attention"):
        decoder[block]["output"]["kernel"] *= 4
    if model.logit_bias:
        weights["logit_bias"][1] = 1.5
    return weights


def uncached(model, weights, inputs, config):
    def predict(tokens):
        following = reference.log_probabilities(weights, model, inputs, tokens)[-1]
        following[[0, *range(2, 105)]] = -np.inf
        if len(tokens) + 1 < config.min_length:
            following[1] = -np.inf
        if size := config.no_repeat_ngram_size:
            seen = {tuple(tokens[at : at + size]) for at in range(len(tokens))}
            for token in range(len(following)):
                if len(tokens) >= size and (*tokens, token)[-size:] in seen:
                    following[token] = -np.inf
        if config.force_end and len(tokens) + 1 == config.max_length:
            following[:], following[1] = -np.inf, 0
        return following

    if config.beam_size == 1:
        return oracle.greedy(predict, config.max_length, config.alpha)
    return oracle.beam(predict, config.max_length, config.alpha, config.beam_size)


@functools.cache
def decoder(model, config, shape):
    n_best = 3 if config.temperature else 1
    jitted = make_decoder(model, ComputeConfig(), config, mesh_of(*shape), n_best)
    return compile_quickly(jitted, weights_for(model), INPUTS)


BEAM = DecodingConfig(beam_size=3, alpha=2.0, max_length=6, min_length=3)
RULED = DecodingConfig(
    beam_size=3, max_length=7, min_length=5, force_end=True, no_repeat_ngram_size=2
)
SAMPLED = DecodingConfig(max_length=6, temperature=1.5, top_k=12, top_p=0.9, no_repeat_ngram_size=2)


@pytest.mark.parametrize(
    ("model", "config", "shape"),
    [
        (BIASED, DecodingConfig(max_length=9), (1, 1, 1)),
        (RELEASED, DecodingConfig(max_length=9), (1, 8, 1)),
        (RELEASED, DecodingConfig(beam_size=4, max_length=6, min_length=6), (1, 1, 1)),
        (BIASED, BEAM, (2, 2, 2)),
        (BIASED, RULED, (2, 2, 2)),
    ],
)
def test_cached_decoding_equals_uncached_numpy(model, config, shape):
    weights = weights_for(model)
    expected = [uncached(model, weights, example["inputs"], config) for example in EXAMPLES]
    assert len({tuple(tokens) for tokens, _ in expected}) > 2
    results = decoder(model, config, shape)(weights, INPUTS)
    assert all(x.is_fully_replicated for x in results)
    oracle.assert_matches(results, [*expected, ([], 0)])


@pytest.mark.parametrize(("favourite", "length"), [(0, None), (2, None), (104, None), (1, 3)])
def test_special_ids_and_an_early_end_are_ruled_out_however_likely(favourite, length):
    weights = weights_for(BIASED)
    weights["logit_bias"][favourite] = 30
    tokens, _ = jax.device_get(decoder(BIASED, BEAM, (2, 2, 2))(weights, INPUTS))
    for row in tokens[:7]:
        *text, last = np.trim_zeros(row, "b")
        assert min(text) >= 105
        assert last == 1 or (last >= 105 and len(text) == 5)
        assert length in (None, len(text) + 1)


def test_a_summary_depends_on_neither_its_neighbours_nor_its_padding():
    weights = weights_for(BIASED)
    tokens, scores = jax.device_get(decoder(BIASED, BEAM, (2, 2, 2))(weights, INPUTS))
    alone = make_decoder(BIASED, ComputeConfig(), BEAM, mesh_of())
    wide = np.pad(INPUTS, [(0, 0), (0, 5)])
    alone = compile_quickly(alone, weights, wide[:1])
    for row in range(8):
        own_tokens, own_scores = alone(weights, wide[row : row + 1])
        np.testing.assert_array_equal(own_tokens[0], tokens[row])
        assert own_scores[0] == pytest.approx(scores[row], rel=1e-5)


@pytest.mark.slow
def test_samples_depend_on_neither_place_padding_nor_mesh_and_score_as_the_model_says():
    weights = weights_for(BIASED)
    tokens, scores = jax.device_get(decoder(BIASED, SAMPLED, (2, 2, 2))(weights, INPUTS))
    tokens, scores = tokens.reshape(8, 3, -1), scores.reshape(8, 3)
    assert len({tuple(row) for row in tokens[:7].reshape(21, -1)}) > 15
    assert (np.diff(scores) <= 0).all()
    wide = np.pad(INPUTS, [(0, 0), (0, 5)])
    alone = make_decoder(BIASED, ComputeConfig(), SAMPLED, mesh_of(), 3)
    alone = compile_quickly(alone, weights, wide[:1])
    for row, example in enumerate(EXAMPLES):
        np.testing.assert_array_equal(alone(weights, wide[row : row + 1])[0], tokens[row])
        for padded, score in zip(tokens[row], scores[row], strict=True):
            ids = list(np.trim_zeros(padded, "b"))
            table = reference.log_probabilities(weights, BIASED, example["inputs"], ids[:-1])
            total = table[range(len(ids)), ids].sum()
            assert score == pytest.approx(oracle.score(ids, total, SAMPLED.alpha), rel=1e-5)


@pytest.mark.parametrize("config", [BEAM, RULED, pytest.param(SAMPLED, marks=pytest.mark.slow)])
def test_no_device_gathers_the_logits_of_all_rows(config):
    program = decoder(BIASED, config, (2, 2, 2)).as_text()
    assert re.search(r"f32\[(6|2,3),131\]", program)
    assert not re.search(r"f32\[(24|8,3),131\]", program)


def test_bfloat16_scores_are_close():
    config, weights = DecodingConfig(beam_size=3, max_length=3), weights_for(BIASED)
    _, scores = run(
        make_decoder(BIASED, ComputeConfig("bfloat16"), config, mesh_of()), weights, INPUTS
    )
    expected = [uncached(BIASED, weights, example["inputs"], config)[1] for example in EXAMPLES]
    np.testing.assert_allclose(scores[:7], expected, rtol=0.03)
