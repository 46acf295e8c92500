import collections
import dataclasses
import functools
import logging
import re

import jax
import numpy as np
import pytest

from pegasus_jax.decoding import batches
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.decode import Decoder, Sizes
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.text.ids import PEGASUS_IDS
from tests.decoding import oracle
from tests.interop.foreign import random_ids
from tests.model import reference
from tests.model.support import (
    BIASED,
    RELEASED,
    compile_quickly,
    mesh_of,
    pack,
    random_examples,
    random_weights,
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

    if config.diversity:
        return oracle.diverse(predict, config.max_length, config.alpha, 4, config.diversity)
    if config.beam_size == 1:
        return oracle.greedy(predict, config.max_length, config.alpha)
    return oracle.beam(predict, config.max_length, config.alpha, config.beam_size)


@functools.cache
def decoder(model, shape, rows, length, dtype):
    return batches.BatchDecoder(
        model, ComputeConfig(dtype), mesh_of(*shape), rows, length, PEGASUS_IDS
    )


def decode(model, weights, config, inputs, shape=(1, 1, 1), n_best=1, rows=4, dtype="auto"):
    """There are fewer rows than documents, so rows are used again."""
    each = decoder(model, shape, rows, inputs.shape[1], dtype)
    documents = [np.trim_zeros(row, "b") for row in inputs]
    settings = Settings.of(config, n_best)
    found = collections.ChainMap(*each(each.lay_out(weights), documents, settings))
    return [np.concatenate([found[row][side] for row in range(len(inputs))]) for side in (0, 1)]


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
    oracle.assert_matches(decode(model, weights, config, INPUTS, shape), [*expected, ([], 0)])


@pytest.mark.parametrize(("favourite", "length"), [(0, None), (2, None), (104, None), (1, 3)])
def test_special_ids_and_an_early_end_are_ruled_out_however_likely(favourite, length):
    weights = weights_for(BIASED)
    weights["logit_bias"][favourite] = 30
    tokens, _ = decode(BIASED, weights, BEAM, INPUTS, (2, 2, 2))
    for row in tokens[:7]:
        *text, last = np.trim_zeros(row, "b")
        assert min(text) >= 105
        assert last == 1 or (last >= 105 and len(text) == 5)
        assert length in (None, len(text) + 1)


def test_a_summary_depends_on_neither_its_neighbours_nor_its_padding():
    weights = weights_for(BIASED)
    tokens, scores = decode(BIASED, weights, BEAM, INPUTS, (2, 2, 2))
    wide = np.pad(INPUTS, [(0, 0), (0, 5)])
    for row in range(8):
        own_tokens, own_scores = decode(BIASED, weights, BEAM, wide[row : row + 1], rows=1)
        np.testing.assert_array_equal(own_tokens[0], tokens[row])
        assert own_scores[0] == pytest.approx(scores[row], rel=1e-5)


@pytest.mark.medium
def test_caches_and_documents_of_changing_sizes_change_nothing(monkeypatch):
    """A long summary, then short ones, and documents of three padded lengths."""
    monkeypatch.setattr(batches, "USUAL_INPUT_ROW", 128)  # Or so few rows would never shrink.
    monkeypatch.setattr(batches, "FEWEST_SLOTS", 8)
    seen, fit = [], batches.Sizes
    monkeypatch.setattr(batches, "Sizes", lambda *sizes: seen.append(fit(*sizes)) or seen[-1])
    weights, config = weights_for(BIASED), DecodingConfig(beam_size=3, max_length=12, min_length=7)
    inputs = random_ids(BIASED.vocab_size, [5, 200, 9, 130, 3])
    expected = [uncached(BIASED, weights, np.trim_zeros(row, "b"), config) for row in inputs]
    oracle.assert_matches(decode(BIASED, weights, config, inputs, rows=2), expected)
    assert {sizes.input_length for sizes in seen} == {128, 200}
    changes = np.diff([sizes.slots for sizes in seen])
    assert changes.min() < 0 < changes.max()
    assert max(sizes.slots for sizes in seen) < 3 * 12


def test_a_finished_row_takes_the_next_document_at_once():
    weights, settings = (
        weights_for(BIASED),
        Settings.of(DecodingConfig(max_length=9, temperature=1)),
    )
    weights["logit_bias"][1] = 3
    each = decoder(BIASED, (1, 1, 1), 2, INPUTS.shape[1], "auto")
    documents = [example["inputs"] for example in EXAMPLES]
    finished = list(each(each.lay_out(weights), documents, settings))
    lengths = {i: np.count_nonzero(x.tokens_NL) for done in finished for i, x in done.items()}
    free_at, ends = [0, 0], {}
    for index in sorted(lengths, key=lambda index: (-len(documents[index]), index)):
        ends[index] = free_at[np.argmin(free_at)] = min(free_at) + lengths[index]
    assert len(set(lengths.values())) > 2
    found = [{ends[index] for index in done} for done in finished[:-1]]  # The last come together.
    assert len(found) > 3
    assert found == [{end} for end in sorted(set(ends.values()))[: len(found)]]


def test_the_last_documents_move_to_fewer_rows(monkeypatch):
    weights, config = weights_for(BIASED), DecodingConfig(max_length=9, temperature=1)
    weights["logit_bias"][1] = 3
    inputs = pack(random_examples(15), rows=15)["inputs"]
    expected = decode(BIASED, weights, config, inputs, (2, 1, 1), rows=8)
    monkeypatch.setattr(batches, "FEWEST_BEAMS", 2)
    seen, fit = [], batches.Sizes
    monkeypatch.setattr(batches, "Sizes", lambda *sizes: seen.append(fit(*sizes)) or seen[-1])
    tokens, scores = decode(BIASED, weights, config, inputs, (2, 1, 1), rows=8)
    assert (seen[0].rows, seen[-1].rows) == (8, 4)
    np.testing.assert_array_equal(tokens, expected[0])
    np.testing.assert_allclose(scores, expected[1], rtol=1e-5)


def test_other_numbers_need_no_other_program(caplog):
    weights = weights_for(BIASED)
    decode(BIASED, weights, BEAM, INPUTS, (2, 2, 2))
    other = dataclasses.replace(BEAM, alpha=0.1, min_length=5, force_end=True)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        results = decode(BIASED, weights, other, INPUTS, (2, 2, 2))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    expected = [uncached(BIASED, weights, example["inputs"], other) for example in EXAMPLES]
    oracle.assert_matches(results, [*expected, ([], 0)])


@pytest.mark.slow
def test_samples_depend_on_neither_place_padding_nor_mesh_and_score_as_the_model_says():
    weights = weights_for(BIASED)
    tokens, scores = decode(BIASED, weights, SAMPLED, INPUTS, (2, 2, 2), n_best=3)
    tokens, scores = tokens.reshape(8, 3, -1), scores.reshape(8, 3)
    assert len({tuple(row) for row in tokens[:7].reshape(21, -1)}) > 15
    assert (np.diff(scores) <= 0).all()
    wide = np.pad(INPUTS, [(0, 0), (0, 5)])
    for row, example in enumerate(EXAMPLES):
        alone, _ = decode(BIASED, weights, SAMPLED, wide[row : row + 1], n_best=3, rows=1)
        np.testing.assert_array_equal(alone, tokens[row])
        for padded, score in zip(tokens[row], scores[row], strict=True):
            ids = list(np.trim_zeros(padded, "b"))
            table = reference.log_probabilities(weights, BIASED, example["inputs"], ids[:-1])
            total = table[range(len(ids)), ids].sum()
            assert score == pytest.approx(oracle.score(ids, total, SAMPLED.alpha), rel=1e-5)


@pytest.mark.parametrize("config", [RULED, pytest.param(SAMPLED, marks=pytest.mark.slow)])
def test_no_device_gathers_the_logits_of_all_rows(config):
    parts = Decoder(BIASED, ComputeConfig(), mesh_of(2, 2, 2), PEGASUS_IDS)
    settings = Settings.of(config, 3)
    pool, weights = parts.empty(Sizes(8, 12, 16), settings), weights_for(BIASED)
    program = compile_quickly(parts.advance, parts.lay_out(weights), pool, settings, 1).as_text()
    assert re.search(r"f32\[(6|2,3),131\]", program)
    assert not re.search(r"f32\[(24|8,3),131\]", program)


def test_a_pool_that_changes_its_size_is_not_held_twice():
    parts = Decoder(BIASED, ComputeConfig(), mesh_of(), PEGASUS_IDS)
    settings = Settings.of(BEAM)
    first = parts.empty(Sizes(4, 12, 16), settings)
    longer = parts.resized(first, Sizes(4, 12, 32), settings)
    assert all(x.is_deleted() for x in jax.tree.leaves(first.caches))
    assert longer.documents.memories[0].keys_BHSK is first.documents.memories[0].keys_BHSK
    narrow = parts.narrowed(longer, np.array([[0, 3]]))
    assert all(x.is_deleted() for x in jax.tree.leaves(longer))
    assert {len(x) for x in jax.tree.leaves(narrow)} == {2}


def test_bfloat16_scores_are_close():
    config, weights = DecodingConfig(beam_size=3, max_length=3), weights_for(BIASED)
    _, scores = decode(BIASED, weights, config, INPUTS, dtype="bfloat16")
    expected = [uncached(BIASED, weights, example["inputs"], config)[1] for example in EXAMPLES]
    np.testing.assert_allclose(scores[:7], expected, rtol=0.03)


@pytest.mark.parametrize("diversity", [0.3, 50])
def test_diverse_search_matches_an_uncached_one(diversity):
    config = DecodingConfig(max_length=6, min_length=2, no_repeat_ngram_size=2, diversity=diversity)
    weights = weights_for(BIASED)
    expected = [uncached(BIASED, weights, each["inputs"], config) for each in EXAMPLES[:5]]
    assert any(len({len(tokens) for tokens, _ in paths}) > 1 for paths in expected)
    found = decode(BIASED, weights, config, INPUTS[:5], (2, 1, 2), n_best=4)
    oracle.assert_matches(found, [path for paths in expected for path in paths])
