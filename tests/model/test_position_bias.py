"""T5's bias on attention's scores, against Transformers: in packed rows, kernels and meshes."""

import dataclasses
import functools
import logging
import math
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from benchmarks.collectives import partitioned
from pegasus_jax.checkpoints.warm_start import with_decoder
from pegasus_jax.data.packing import Layout
from pegasus_jax.errors import UserError
from pegasus_jax.interop.foreign_model import gather_weight
from pegasus_jax.interop.transformers_weights import read_tensors
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.family import family_named
from pegasus_jax.model.kernels import plain
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.model.parts.positions import RelativePositions
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import abstract_weights, by_name, init_weights, nested
from pegasus_jax.runtime.sharding import batch_sharding
from pegasus_jax.tpu.estimates import read_program
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.step import abstract_state, loss_gradients, make_train_step
from tests.interop.t5s import random_t5
from tests.model.support import (
    assert_trees_close,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)

T5 = ModelConfig(131, 16, 24, 4, 3, 2, **family_named("t5").defaults, family="t5", head_width=8)
SMALL = dataclasses.replace(
    T5, position_buckets=8, position_reach=12, activation="gated_gelu", scale_output=False
)
EXAMPLES = random_examples(22)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (8, 12), (64, 1000), (30, 100)])
def test_every_distance_is_in_transformers_bucket(causal, buckets, reach):
    ahead = np.arange(-reach - 50, reach + 50)
    theirs = T5Attention._relative_position_bucket(torch.tensor(ahead), not causal, buckets, reach)
    model = dataclasses.replace(T5, position_buckets=buckets, position_reach=reach)
    ours = RelativePositions(model).bias(jnp.arange(buckets)[:, None], jnp.array(ahead), causal)
    assert ours[:, 0].tolist() == theirs.tolist()


@functools.cache
def in_pytorch():
    """The model, its weights and their gradients, from one example at a time."""
    peer, count = random_t5("v1.1", 131), sum(len(each["targets"]) for each in EXAMPLES)
    for each in EXAMPLES:
        inputs, targets = (torch.tensor([each[key]]) for key in ("inputs", "targets"))
        (peer(inputs, labels=targets).loss * targets.numel() / count).backward()

    def ours(of):
        tensors = {name: of(x).numpy() for name, x in peer.named_parameters()}
        model, tensors, places = read_tensors(tensors, SMALL)
        return model, nested({name: gather_weight(x, tensors) for name, x in places.items()})

    return *ours(torch.detach), ours(lambda x: x.grad)[1]


@pytest.mark.parametrize(
    ("attention", "remat", "mesh", "microbatches", "platform"),
    [
        ("reference", "none", (2, 2, 2), 1, "cpu"),
        ("plain", "save_attention", (1, 2, 2), 1, "cpu"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                ("plain", "save_matmuls", (2, 1, 1), 2, "gpu"),
                ("splash", "full", (1, 1, 8), 1, "cpu"),
                ("cudnn", "none", (1, 4, 1), 1, "cpu"),
            )
        ),
    ],
)
def test_packed_rows_have_the_gradients_of_single_examples(
    monkeypatch, attention, remat, mesh, microbatches, platform
):
    monkeypatch.setattr(plain, "SCORES_AT_ONCE", 1)  # A row at a time.
    monkeypatch.setattr(plain, "LONGEST_BLOCK", 5)  # The decoder's rows are three blocks.
    model, weights, expected = in_pytorch()
    runtime = Runtime.resolve(ComputeConfig("float32", attention, remat), mesh_of(*mesh))
    runtime = dataclasses.replace(runtime, platform=platform)
    settings = StepConfig(0.0, microbatches=microbatches)

    def gradients(weights, batch):
        return loss_gradients(model, weights, batch, jax.random.key(0), settings, runtime)[0]

    assert_trees_close(run(gradients, weights, pack(EXAMPLES, rows=8, per_row=3)), expected, 1e-4)


def test_a_fused_kernel_gives_way_in_self_attention_alone_and_says_so(prefers_cudnn, caplog):
    with caplog.at_level(logging.INFO):
        trials = check_kernels(T5, ComputeConfig("bfloat16"), 16, 8)
    assert [(each.kernel, each.case, each.fault) for each in trials] == [
        ("cudnn", "8 × 16, packed", None)
    ]
    (message,) = caplog.messages
    assert message.startswith("cudnn attention cannot take this model's position bias")


def lowered_step(mesh, rows, length, remat):
    layout = Layout(rows, length, length, pack=True)
    batch = {
        name: jax.ShapeDtypeStruct((rows, size), jnp.int32, sharding=batch_sharding(mesh))
        for name, size in layout.lengths.items()
    }
    compute = ComputeConfig(attention="plain", remat=remat)
    step = make_train_step(T5, compute, OptimizerConfig(), StepConfig(), mesh)
    return step.lower(abstract_state(T5, mesh), batch)


@pytest.mark.parametrize("remat", ["none", "save_attention"])
def test_no_array_holds_a_bias_for_each_row_or_layer(monkeypatch, remat):
    monkeypatch.setattr(plain, "SCORES_AT_ONCE", 1)
    text = lowered_step(mesh_of(), rows=3, length=97, remat=remat).as_text()
    leading = set(re.findall(r"tensor<([\dx]+)x97x97xf32>", text))
    assert max(math.prod(map(int, each.split("x"))) for each in leading) == T5.heads


@pytest.mark.medium
def test_devices_exchange_the_gradient_of_the_table_and_not_of_the_bias():
    step = lowered_step(mesh_of(2, 4, 1), rows=8, length=97, remat="save_attention")
    exchanged = [x for each in read_program(partitioned(step)).collectives for x in each.arrays]
    assert 0 < max(math.prod(each.shape) for each in exchanged) < 97 * 97


def test_first_weights_have_the_deviations_of_t5():
    model = dataclasses.replace(T5, hidden_size=64, ffn_size=256, heads=32, head_width=16)
    weights = by_name(init_weights(model, mesh_of(), 0))
    expected = {
        "embedding": 1,
        "encoder/positions": 64**-0.5,
        "encoder/layers/self_attention/query/kernel": (64 * 16) ** -0.5,
        "decoder/layers/cross_attention/key/kernel": 64**-0.5,
        "decoder/layers/self_attention/output/kernel": (32 * 16) ** -0.5,
        "decoder/layers/feed_forward/contract/kernel": 256**-0.5,
    }
    assert {name: weights[name].std() for name in expected} == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 8}, "neither Model.learned_positions nor attention in blocks"),
        ({"learned_positions": 8}, "neither Model.learned_positions"),
        ({"position_buckets": 0}, "Set Model.position_buckets"),
        ({"position_reach": 16}, "a reach above half their number"),
        ({"position_frequencies": "tensorflow"}, "applies only to sinusoids"),
    ],
)
def test_what_the_bias_does_not_go_with_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        abstract_weights(dataclasses.replace(T5, **settings))


def test_a_width_that_is_the_usual_one_names_the_same_model():
    assert dataclasses.replace(T5, head_width=4) == dataclasses.replace(T5, head_width=0) != T5


def test_after_mlm_alone_the_decoder_does_not_take_the_encoders_buckets():
    weights, source = random_weights(T5), SimpleNamespace(about=SimpleNamespace(model=T5))
    source.about.decoder_trained, own = False, weights["decoder"]["positions"]
    started = with_decoder(weights, source, trains_decoder=True)
    np.testing.assert_equal(started["decoder"]["final_norm"], weights["encoder"]["final_norm"])
    np.testing.assert_equal(started["decoder"]["positions"], own)
