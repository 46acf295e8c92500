"""The C kernel. Its heads are wider than those of the other tests' models."""

import dataclasses
import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.kernels import native
from pegasus_jax.model.kernels.choice import attend, kernel_name
from pegasus_jax.model.kernels.reference import SegmentMask
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import loss_gradients
from tests.decoding.test_decode import INPUTS, decode, weights_for
from tests.model.support import (
    MODEL,
    assert_trees_close,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)
from tests.model.test_kernels import assert_as_by_hand, segments

BROAD = dataclasses.replace(MODEL, heads=2, head_width=32)
pytestmark = pytest.mark.skipif(
    subprocess.run("${CC:-cc} --version", shell=True, capture_output=True).returncode != 0,
    reason="there is no C compiler",
)


def on_one_cpu(compute=None):
    return Runtime.resolve(compute or ComputeConfig(), mesh_of())


@pytest.mark.parametrize(
    ("compute", "mesh", "width", "biased", "expected"),
    [
        (ComputeConfig(), (1, 1, 1), 64, False, "native"),
        (ComputeConfig(), (1, 1, 1), 64, True, "reference"),
        (ComputeConfig(), (1, 1, 1), 48, False, "reference"),
        (ComputeConfig(), (2, 1, 1), 64, False, "reference"),
        (ComputeConfig("bfloat16"), (1, 1, 1), 64, False, "reference"),
        (ComputeConfig(attention="plain"), (1, 1, 1), 64, False, "plain"),
    ],
)
def test_when_it_is_taken(compute, mesh, width, biased, expected):
    runtime = Runtime.resolve(compute, mesh_of(*mesh))
    assert kernel_name(runtime, width, 8, 8, biased) == expected


@pytest.mark.parametrize(
    ("length", "source_length", "causal", "heads", "width"),
    [
        (150, 150, False, 3, 64),
        (97, 97, True, 2, 32),
        (5, 131, False, 1, 32),
        (40, 4, False, 2, 64),
    ],
)
def test_outputs_and_gradients_match_the_definition(length, source_length, causal, heads, width):
    rng = np.random.default_rng(0)
    own = segments(length, rng)
    other = own if length == source_length else segments(source_length, rng)
    assert_as_by_hand(on_one_cpu(), own, other, causal, (heads, width), 2e-6)


@pytest.mark.parametrize(("beams", "masks"), [(1, 1), (4, 4), (9, 1), (32, 32), (33, 33)])
@pytest.mark.parametrize("spread", [1, 30], ids=["usual scores", "huge scores"])
def test_a_step_of_decoding_matches_the_definition(beams, masks, spread):
    rng = np.random.default_rng(beams)
    queries, keys, values = (
        rng.normal(size=(3, 2, count, 32)).astype(np.float32) for count in (beams, 70, 70)
    )
    bias = (spread * rng.normal(size=(3, 2, 1, 70))).astype(np.float32)
    visible = rng.random((3, masks, 70)) < 0.3
    scores = queries.astype(np.float64) @ keys.mT / 32**0.5 + bias
    scores = np.where(visible[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    step = functools.partial(attend, runtime=on_one_cpu())
    found = run(lambda *x: step(*x[:4], bias_GHTS=x[4]), queries, keys, values, visible, bias)
    assert_trees_close(found, weights / weights.sum(-1, keepdims=True) @ values, 1e-5)


def test_it_reads_neither_padding_nor_a_distant_example():
    """Those hold NaN, which even a weight of 0 would spread."""
    own = np.repeat([[1, 2, 0]], 64, axis=1)
    x = np.random.default_rng(0).normal(size=(1, 2, 192, 32)).astype(np.float32)
    spoiled = np.where((own == 1)[:, None, :, None], x, np.nan)

    def results(keys):
        read = functools.partial(attend, mask=SegmentMask(own, own), runtime=on_one_cpu())
        output, pull_back = jax.vjp(read, x, keys, keys)
        return jnp.stack([output, *pull_back(x)])

    sound, found = run(results, x), run(results, spoiled)
    np.testing.assert_array_equal(found[..., :64, :], sound[..., :64, :])
    assert np.isnan(found[..., 64:128, :]).all()
    assert not found[..., 128:, :].any()


@pytest.mark.medium
@pytest.mark.parametrize(
    ("changes", "per_row"),
    [({}, 3), ({"family": "pegasus_x", "block_size": 4, "global_tokens": 2}, 1)],
    ids=["packed", "in blocks"],
)
def test_a_model_trains_alike_with_dropout_and_remat(changes, per_row):
    model = dataclasses.replace(BROAD, **changes)
    batch = pack(random_examples(3 * per_row), rows=4, per_row=per_row)

    def gradients(attention, remat):
        runtime = on_one_cpu(ComputeConfig(attention=attention, remat=remat))
        settings = jax.random.key(1), StepConfig(0.2), runtime
        return run(lambda x: loss_gradients(model, x, batch, *settings), random_weights(model))

    assert_trees_close(gradients("auto", "save_attention"), gradients("reference", "none"), 1e-4)


def summaries():
    config = DecodingConfig(beam_size=4, max_length=12, min_length=6)
    tokens, scores = decode(BROAD, weights_for(BROAD), config, INPUTS, n_best=4)
    return native.is_loaded(32), np.asarray(tokens).tolist(), np.asarray(scores).tolist()


def in_another_process(code, tmp_path, compiler):
    script = f"import logging; logging.basicConfig(level='INFO'); from {__name__} import *; {code}"
    settings = os.environ | {"CC": compiler, "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done


@pytest.mark.medium
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_summaries_are_the_same(tmp_path, compiler):
    done = in_another_process("print(json.dumps(summaries()))", tmp_path, compiler)
    (was_loaded, tokens, scores), expected = json.loads(done.stdout), summaries()
    assert (was_loaded, expected[0]) == (False, True)
    assert tokens == expected[1]
    np.testing.assert_allclose(scores, expected[2], rtol=1e-4)
    assert done.stderr.count(b"C kernel") == 1


@pytest.mark.medium
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_vectors_of_other_cpus_give_the_same(tmp_path, lanes):
    code = (
        "assert native.is_loaded(32); "
        "test_outputs_and_gradients_match_the_definition(97, 97, True, 2, 32); "
        "test_a_step_of_decoding_matches_the_definition(9, 9, 1)"
    )
    in_another_process(code, tmp_path, f"{os.environ.get('CC', 'cc')} -DLANES={lanes}")
