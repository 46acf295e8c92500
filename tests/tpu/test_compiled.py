"""Compiles with the real TPU compiler. Nothing here runs on a TPU."""

import importlib.util
import math
import shlex

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from pegasus_jax.config import parsing
from pegasus_jax.data.packing import Layout
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.decode import Decoder, Sizes
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.model.weights import abstract_weights, count_parameters
from pegasus_jax.runtime.hardware import GENERATIONS, MeshConfig
from pegasus_jax.runtime.sharding import batch_sharding, make_mesh
from pegasus_jax.text.ids import PEGASUS_IDS
from pegasus_jax.tpu import planning
from pegasus_jax.tpu.estimates import StepEstimate, read_program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("libtpu"),
        reason="the TPU compiler (libtpu) is not installed: `make plan` installs it",
    ),
]

V5E, VOCAB, HIDDEN = GENERATIONS["v5e"], 8103, 256
SMALL = [f"Model.vocab_size = {VOCAB}", f"Model.hidden_size = {HIDDEN}"]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Other tests start processes, which must not take this for a TPU host."""
    for name in ("TPU_WORKER_HOSTNAMES", "TPU_WORKER_ID", "TPU_ACCELERATOR_TYPE"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "")


@pytest.fixture
def run():
    return parsing.load(["hardware/v5e-16.gin"], SMALL)


def tpu_mesh(run, **sizes):
    return make_mesh(MeshConfig(**sizes), planning.absent_devices(run.hardware))


def moved_logits(program):
    """Of the arrays with a vocabulary axis, only the table and its statistics may travel."""
    return [
        array
        for collective in program.collectives
        for array in collective.arrays
        if any(VOCAB // 2 <= size <= VOCAB + 128 for size in array.shape)
        and round(math.prod(array.shape) / VOCAB) not in (0, 1, HIDDEN // 8, HIDDEN // 2, HIDDEN)
    ]


@pytest.mark.parametrize(
    ("attention", "mesh"), [("splash", {"fsdp": 8}), ("plain", {"fsdp": 4, "tensor": 2})]
)
def test_the_training_step_keeps_logits_and_parameters_sharded(attention, mesh):
    run = parsing.load(["hardware/v5e-16.gin"], [*SMALL, f"Compute.attention = {attention!r}"])
    layout = Layout(rows=48, input_length=256, target_length=128, pack=True)
    compiled = planning.lower_train_step(run, layout, tpu_mesh(run, **mesh)).compile()
    program = read_program(compiled.as_text())
    assert moved_logits(program) == []

    shardings = jax.tree.leaves(compiled.output_shardings[0]["weights"])
    weights = zip(jax.tree.leaves(abstract_weights(run.model)), shardings, strict=True)
    unsharded = sum(
        x.size for x, each in weights if math.prod(each.shard_shape(x.shape)) > x.size / 8
    )
    assert unsharded / count_parameters(run.model) < 0.02

    # Each of two layers has three attentions, forward and backward.
    assert sum(call.times for call in program.kernels) == (12 if attention == "splash" else 0)


def test_beam_search_keeps_logits_sharded(run):
    mesh = tpu_mesh(run, fsdp=8)
    parts = Decoder(run.model, run.compute, mesh, PEGASUS_IDS)
    settings = Settings.of(DecodingConfig(beam_size=3, max_length=16))

    def decode(weights):
        pool = parts.empty(Sizes(48, 128, 48), settings)
        laid_out = parts.lay_out(weights)
        inputs, rows = jnp.full((48, 128), 200), jnp.arange(48) % 6
        documents = parts.admit(pool.documents, parts.encode(laid_out, inputs, settings), rows)
        return parts.advance(laid_out, pool._replace(documents=documents), settings, 6)[1]

    text = jax.jit(decode).lower(abstract_weights(run.model, mesh)).compile().as_text()
    program = read_program(text, open_ended_trips=16)
    assert any(each.kind == "all-gather" for each in program.collectives)
    assert moved_logits(program) == []


def test_gathered_logits_are_noticed_and_their_bytes_counted(run):
    mesh = tpu_mesh(run, fsdp=16)
    logits = jax.ShapeDtypeStruct((384, VOCAB), jnp.float32, sharding=batch_sharding(mesh))
    gather = jax.jit(jnp.exp, out_shardings=NamedSharding(mesh, PartitionSpec()))
    program = read_program(gather.lower(logits).compile().as_text())
    assert moved_logits(program)
    assert StepEstimate.of(program, V5E).bytes_sent == {"all-gather": 15 * 24 * VOCAB * 4}


@pytest.mark.parametrize("name", ["v4-8", "v5e-4", "v5p-8", "v6e-4"])
def test_nested_loops_of_large_products_take_a_little_over_their_time_at_peak(name):
    hardware = parsing.load([], [f"Hardware.tpu = {name!r}"]).hardware
    device, chip = planning.absent_devices(hardware)[0], GENERATIONS[name.partition("-")[0]]
    assert device.device_kind in chip.device_kinds

    def repeat(count, step):
        return lambda x: jax.lax.fori_loop(0, count, lambda _, x: step(x), x)

    def products(x, y):
        return repeat(3, repeat(5, lambda x: x @ y))(x)

    sharding = jax.sharding.SingleDeviceSharding(device)
    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16, sharding=sharding)
    program = read_program(jax.jit(products).lower(x, x).compile().as_text())
    at_peak = 15 * 2 * 8192**3 / chip.peak_flops
    assert 1 < StepEstimate.of(program, chip).seconds / at_peak < 1.8


def test_plan_reports_a_multislice_job(command):
    job = ["--tpu", "v5e-4", "--slices", 2, "--objective", "ind_orig", "--steps", 8640]
    result = command("plan", *job, "--json").json
    assert result["fits"]
    assert result["mesh"] == {"data": 2, "fsdp": 4, "tensor": 1}
    assert 0 < result["peak_hbm_gib"] < 16
    assert result["peak_compute_seconds"] < result["estimated_step_seconds"]
    assert result["estimated_days"] == pytest.approx(result["estimated_step_seconds"] / 10)
    assert result["estimated_chip_hours"] == pytest.approx(result["estimated_days"] * 24 * 8)
    # Each chip exchanges at least its share of the gradient, in bfloat16, with the other slice.
    assert result["collective_bytes"]["between-slices"] >= result["parameters"] / 4 * 2 * 0.99


def test_a_job_that_does_not_fit_gets_a_remedy(command):
    job = ("--tpu", "v5e-1", "--objective", "mlm", "--batch-size", 64, "--input-length", 8192)
    compute = ("--gin.Compute.attention='reference'", "--gin.Model.encoder_layers=1")
    compute += ("--gin.Compute.remat='save_attention'", "--gin.Step.microbatches=1")
    result = command("plan", *job, *compute, "--json").json
    assert not result["fits"]
    assert result["peak_hbm_gib"] >= 64  # The scores of 64 rows and 4 heads.
    remat, microbatches = result["try"]
    assert shlex.split(remat) == ["--gin.Compute.remat='full'"]
    assert result["peak_hbm_gib"] / int(microbatches.partition("=")[2]) < 16
