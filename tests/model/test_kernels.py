import dataclasses
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pegasus_jax.errors import RunError
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.kernels import choice, cudnn, plain
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.model.kernels.choice import attend, kernel_name
from pegasus_jax.model.kernels.reference import SegmentMask
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime import hosts
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import loss_gradients
from tests.model.support import (
    MODEL,
    WIDE,
    assert_trees_close,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)

KERNELS = ("plain", "splash", "cudnn")


def segments(length, rng):
    """Four rows of three packed examples and some padding."""
    ends = np.sort([rng.choice(np.arange(1, length), 3, replace=False) for _ in range(4)])
    return ((np.arange(length)[:, None] >= ends[:, None, :]).sum(-1) + 1).astype(np.int32) % 4


def by_hand(queries, keys, values, visible, d_read):
    """The output and its three gradients, in float64."""
    queries, keys, values = (x.astype(np.float64) for x in (queries, keys, values))
    scale = queries.shape[-1] ** -0.5
    weights = np.exp(scale * queries @ keys.swapaxes(2, 3)) * visible[:, None]
    weights /= weights.sum(-1, keepdims=True)
    d_weights = d_read @ values.swapaxes(2, 3)
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_keys, d_values = d_scores.swapaxes(2, 3) @ queries, weights.swapaxes(2, 3) @ d_read
    return weights @ values, d_scores @ keys, d_keys, d_values


def assert_as_by_hand(runtime, own, other, causal, sizes, tolerance, dtype="float32"):
    rng, (heads, width) = np.random.default_rng(1), sizes
    length, source_length = own.shape[1], other.shape[1]
    queries, keys, values, d_read = (
        rng.normal(size=(4, heads, size, width)).astype(jnp.dtype(dtype))
        for size in (length, source_length, source_length, length)
    )
    real = (own != 0)[:, None, :, None]  # What padding reads is arbitrary.
    d_read = d_read * real

    def results(own, other, d_read, *arguments):
        read = functools.partial(attend, mask=SegmentMask(own, other, causal), runtime=runtime)
        output, pull_back = jax.vjp(read, *arguments)
        return tuple(x.astype(jnp.float32) for x in (output * real, *pull_back(d_read)))

    visible = own[:, :, None] == other[:, None, :]
    visible = visible & np.tri(length, dtype=bool) if causal else visible
    output, *gradients = by_hand(queries, keys, values, visible, d_read.astype(np.float64))
    expected = output * real, *gradients
    assert_trees_close(run(results, own, other, d_read, queries, keys, values), expected, tolerance)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("length", "source_length", "causal", "mesh", "dtype", "tolerance"),
    [
        pytest.param(640, 640, True, (1, 1, 1), "float32", 1e-5, id="causal, in several blocks"),
        pytest.param(40, 150, False, (1, 2, 2), "float32", 1e-5, id="cross, padded and sharded"),
        pytest.param(128, 128, False, (1, 1, 4), "bfloat16", 2e-2, id="more devices than heads"),
    ],
)
def test_outputs_and_gradients_match_the_definition(
    monkeypatch, kernel, length, source_length, causal, mesh, dtype, tolerance
):
    monkeypatch.setattr(plain, "SCORES_AT_ONCE", 3 * 2 * length * source_length)  # Two rows.
    rng = np.random.default_rng(0)
    own = segments(length, rng)
    other = own if length == source_length else segments(source_length, rng)
    runtime = Runtime.resolve(ComputeConfig(attention=kernel), mesh_of(*mesh))
    assert_as_by_hand(runtime, own, other, causal, (2, 8), tolerance, dtype)


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.parametrize(
    ("length", "source_length", "causal"), [(64, 64, True), (48, 77, False), (31, 40, False)]
)
def test_plain_attention_in_blocks_matches_the_definition(
    monkeypatch, platform, length, source_length, causal
):
    monkeypatch.setattr(plain, "LONGEST_BLOCK", 8)
    monkeypatch.setattr(plain, "SCORES_AT_ONCE", 1 if causal else 2 * 2 * 8 * source_length)
    rng = np.random.default_rng(0)
    own = segments(length, rng)
    other = own if length == source_length else segments(source_length, rng)
    runtime = Runtime.resolve(ComputeConfig(attention="plain"), mesh_of())
    runtime = dataclasses.replace(runtime, platform=platform)
    assert_as_by_hand(runtime, own, other, causal, (2, 8), 1e-5)


def test_plain_attention_skips_what_a_block_does_not_see():
    """The second example holds NaN, which even a weight of 0 would spread."""
    own = np.repeat([[1, 2]], plain.LONGEST_BLOCK, axis=1)
    x = np.random.default_rng(0).normal(size=(1, 1, own.size, 8)).astype(np.float32)

    def results(keys):
        read = functools.partial(plain.attend, mask=SegmentMask(own, own), for_cublas=False)
        output, pull_back = jax.vjp(read, x, keys, keys)
        return jnp.stack([output, *pull_back(x)])[:, 0, 0]

    sound, found = run(results, x), run(results, np.where(own[..., None] == 1, x, np.nan))
    np.testing.assert_array_equal(found[:, own[0] == 1], sound[:, own[0] == 1])
    assert np.isnan(found[:, own[0] == 2]).all()


@functools.cache
def gradients_with(attention, remat, platform="cpu", dtype="float32"):
    batch = pack(random_examples(10), rows=4, per_row=3)
    # Padding targets in a row whose inputs have none see no key at all.
    batch["input_segments"][0] = np.where(batch["input_segments"][0], batch["input_segments"][0], 3)
    runtime = Runtime.resolve(ComputeConfig(dtype, attention, remat), mesh_of(1, 2, 2))
    runtime = dataclasses.replace(runtime, platform=platform)

    def gradients(weights, batch):
        return loss_gradients(
            MODEL,
            weights,
            batch,
            jax.random.key(1),
            StepConfig(0.2),
            runtime,
        )

    return run(gradients, random_weights(MODEL), batch)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_model_trains_alike_with_dropout_packing_and_remat(kernel):
    expected = gradients_with("reference", "none")
    assert_trees_close(gradients_with(kernel, "save_attention"), expected, 1e-4)


@pytest.mark.slow
def test_what_is_arranged_otherwise_for_a_gpu_gives_the_same_gradients():
    """The casts ahead of the scan, the layout of the heads, and one pass over the logits."""
    expected = gradients_with("reference", "none")
    assert_trees_close(gradients_with("plain", "save_matmuls", "gpu"), expected, 1e-4)
    narrow = [gradients_with("plain", "save_matmuls", each, "bfloat16") for each in ("gpu", "cpu")]
    assert_trees_close(*narrow, 2e-2)  # As for each kernel in bfloat16.


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "lengths", "expected"),
    [
        ("cpu", None, "bfloat16", (512, 512), "reference"),
        ("tpu", None, "bfloat16", (256, 512), "splash"),
        ("tpu", None, "bfloat16", (64, 512), "plain"),
        ("gpu", "9.0", "bfloat16", (64, 512), "cudnn"),
        ("gpu", "10.0", "bfloat16", (64, 512), "cudnn"),
        ("gpu", "9.0", "bfloat16", (63, 512), "plain"),
        ("gpu", "9.0", "float32", (64, 512), "plain"),
        ("gpu", "7.5", "bfloat16", (64, 512), "plain"),
        ("gpu", "gfx942", "bfloat16", (64, 512), "plain"),
    ],
)
def test_the_kernel_follows_the_meshs_devices(platform, capability, dtype, lengths, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    mesh = SimpleNamespace(devices=np.array([device]), size=1)
    runtime = Runtime.resolve(ComputeConfig(dtype=dtype), mesh)
    assert kernel_name(runtime, 64, *lengths) == expected


def spoil_cudnn(monkeypatch, fault):
    sound = cudnn.attend

    def faulty(queries, keys, values, mask, **options):
        if fault == "raises":
            raise TypeError("unexpected keyword argument 'is_training'")
        if fault == "ignores packing":
            mask = SegmentMask(jnp.sign(mask.queries_BT), jnp.sign(mask.keys_BS), mask.causal)
        read = sound(queries, keys, values, mask, **options)
        if fault == "NaN where no key is seen":
            return jnp.where(mask.dense().any(-1)[:, None, :, None], read, jnp.nan)
        return jax.lax.stop_gradient(read) if fault == "no gradients" else read

    monkeypatch.setattr(cudnn, "attend", faulty)


FAULTS = {
    "raises": "TypeError: unexpected keyword argument 'is_training'",
    "ignores packing": r"it is off the reference by \d",
    "NaN where no key is seen": "it is off the reference by nan",
    "no gradients": "it is off the reference by 100",
}
AUTO = ComputeConfig("bfloat16")


def chosen():
    return choice.kernel_name(Runtime.resolve(AUTO, mesh_of(1, 1, 1)), 8, 16, 16)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_fails_its_check_gives_way_once(prefers_cudnn, monkeypatch, caplog, fault):
    spoil_cudnn(monkeypatch, fault)
    assert chosen() == "cudnn"
    check_kernels(WIDE, AUTO, 16, 8)
    assert check_kernels(WIDE, AUTO, 16, 8) == []
    assert chosen() == "plain"
    (message,) = caplog.messages
    assert re.match(
        f"cudnn attention failed its check here: {FAULTS[fault]}.*\nUsing plain", message
    )


def test_a_named_kernel_that_fails_is_an_error(prefers_cudnn, monkeypatch):
    spoil_cudnn(monkeypatch, "raises")
    with pytest.raises(RunError, match=r"(?s)cudnn attention failed.*is_training.*'plain'"):
        check_kernels(WIDE, ComputeConfig("bfloat16", attention="cudnn"), 16, 0)


def test_summarizing_keeps_a_kernel_whose_gradients_alone_are_wrong(prefers_cudnn, monkeypatch):
    spoil_cudnn(monkeypatch, "no gradients")
    (trial,) = check_kernels(WIDE, AUTO, 16, 0, trains=False)
    assert trial.error < 0.01
    assert chosen() == "cudnn"


def test_a_fault_on_another_host_turns_the_kernel_off_here(prefers_cudnn, monkeypatch, caplog):
    monkeypatch.setattr(hosts, "gather", lambda own: [own, [["cudnn", "OSError: no library"]]])
    (trial,) = check_kernels(WIDE, AUTO, 16, 0)
    assert trial.fault is None
    assert chosen() == "plain"
    assert "failed its check on host 1: OSError: no library" in caplog.text
