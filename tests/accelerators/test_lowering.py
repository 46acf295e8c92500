"""Each family and method, lowered for TPUs and for CUDA with the real kernels. Nothing runs."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from benchmarks.compiled import traced_decoder
from pegasus_jax.data.packing import Layout
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.decode import Sizes
from pegasus_jax.model.config import (
    NO_LORA,
    CalibrationConfig,
    ComputeConfig,
    LoraConfig,
    ModelConfig,
)
from pegasus_jax.model.family import family_named
from pegasus_jax.model.kernels import choice
from pegasus_jax.model.ranking import loss_of
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime.sharding import batch_sharding
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.step import abstract_state, make_loss_step, make_train_step
from tests.model.support import mesh_of

pytestmark = pytest.mark.accelerator

PEGASUS = ModelConfig(1009, 128, 256, heads=2)
FAMILIES = {
    "pegasus": PEGASUS,
    "pegasus_x": replace(PEGASUS, family="pegasus_x", block_size=128, global_tokens=128),
    "bart": replace(
        PEGASUS,
        family="bart",
        norm="after",
        activation="gelu",
        learned_positions=256,
        start_token="end",
        attention_bias=True,
        logit_bias=True,
        scale_embedding=False,
    ),
    "t5": replace(
        PEGASUS,
        **family_named("t5").defaults,
        family="t5",
        activation="gated_gelu",
        embeddings="own_output",
    ),
}
ROWS = Layout(rows=16, input_length=256, target_length=128, pack=False)
METHODS = {
    "adafactor, packed, with MLM": {"layout": ROWS._replace(pack=True, mlm=True)},
    "adamw, frozen in part, in length groups": {
        "optimizer": OptimizerConfig(name="adamw", clip_norm=1.0, frozen=("embedding",)),
        "layout": ROWS._replace(length_groups=2),
    },
    "muon, in microbatches, gathered twice": {
        "optimizer": OptimizerConfig(name="muon"),
        "step": StepConfig(microbatches=2, label_smoothing=0.1),
        "compute": ComputeConfig(keep_gathered=False, remat="full"),
    },
    "lora, unrolled": {
        "lora": LoraConfig(4, base_dtype="bfloat16"),
        "compute": ComputeConfig(scan_layers=False, remat="save_matmuls"),
    },
    "calibration": {"layout": ROWS._replace(candidates=2)},
}
SEARCHES = {
    "beams": {"beam_size": 4, "no_repeat_ngram_size": 3, "repetition_penalty": 1.2},
    "sampling": {"beam_size": 1, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
}
FORWARD = {"tpu": "splash_mha_fwd", "cuda": "__cudnn$fmhaSoftmax"}
BACKWARD = {"tpu": "splash_mha_dkv", "cuda": "__cudnn$fmhaSoftmaxBackward"}


@pytest.fixture(params=["tpu", "cuda"])
def target(request, monkeypatch):
    """The mesh is of CPU devices, and every default is that of the target's."""
    device = SimpleNamespace(platform={"tpu": "tpu", "cuda": "gpu"}[request.param])

    def resolve(compute, mesh, resolve=Runtime.resolve, **options):
        theirs = resolve(compute, SimpleNamespace(devices=np.array([device])), **options)
        return replace(theirs, mesh=mesh)

    monkeypatch.setattr(Runtime, "resolve", resolve)
    monkeypatch.setattr(choice, "cuda_generation", lambda _: 9 * (request.param == "cuda"))
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 92000)  # These two ask the GPU.
    monkeypatch.setattr(fused, "check_compute_capability", lambda _: True)
    return request.param


def text_for(target, traced):
    text = traced.lower(lowering_platforms=(target,)).as_text()
    assert "python_cpu_callback" not in text
    assert "python_gpu_callback" not in text
    return text


def batch_of(layout, mesh):
    return {
        name: jax.ShapeDtypeStruct((layout.rows, length), jnp.int32, sharding=batch_sharding(mesh))
        for name, length in layout.lengths.items()
    }


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_training_step(target, family, method):
    model, mesh = FAMILIES[family], mesh_of(2, 2, 2)
    usual = {"compute": ComputeConfig(), "optimizer": OptimizerConfig(), "step": StepConfig()}
    run = SimpleNamespace(**usual | {"lora": NO_LORA, "layout": ROWS} | METHODS[method])
    step = make_train_step(
        *(model, run.compute, run.optimizer, run.step, mesh, run.lora, run.layout.shorter_inputs),
        packed=run.layout.pack and not model.block_size,
        loss=loss_of(CalibrationConfig(run.layout.candidates)),
    )
    state = abstract_state(model, mesh, run.optimizer, run.lora)
    text = text_for(target, step.trace(state, batch_of(run.layout, mesh)))
    assert FORWARD[target] in text
    assert BACKWARD[target] in text


def test_the_validation_step(target):
    mesh = mesh_of(2, 2, 2)
    step = make_loss_step(PEGASUS, ComputeConfig(), mesh)
    weights = abstract_state(PEGASUS, mesh)["weights"]
    assert FORWARD[target] in text_for(target, step.trace(weights, batch_of(ROWS, mesh)))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_decoder(target, family, search):
    decoding = DecodingConfig(max_length=16, **SEARCHES[search])
    encoder, loop = traced_decoder(
        FAMILIES[family], ComputeConfig(), mesh_of(2, 2, 2), decoding, Sizes(8, 256, 64)
    )
    text = text_for(target, encoder)
    assert (FORWARD[target] in text) == (family != "t5")  # No fused kernel takes its bias.
    assert BACKWARD[target] not in text
    assert "stablehlo.while" in text_for(target, loop)
