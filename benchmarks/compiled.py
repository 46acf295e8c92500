"""Compiles a training step and the decoder's loop for H100s, and reads what they would do.

Nothing is run, and no GPU is needed: only the `gpu` extra. cuDNN's attention cannot be compiled
without a GPU, so attention is the plain kernel.
"""

import argparse
import collections
import math
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from benchmarks import beam, h100, traffic
from benchmarks.models import DROPOUT, MODELS
from benchmarks.train_step import LENGTHS
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.decode import Decoder, Sizes
from pegasus_jax.decoding.settings import Settings
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.weights import abstract_weights
from pegasus_jax.runtime.hardware import MeshConfig, gpu_peak_flops
from pegasus_jax.runtime.sharding import batch_sharding, make_mesh, replicated
from pegasus_jax.text.ids import PEGASUS_IDS
from pegasus_jax.tpu.estimates import COLLECTIVES, read_program
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.step import abstract_state, make_train_step

ROWS = 32  # For each GPU.
STEPS = {"short": 1_000, "long": 500_000}  # Of a run. A long one unrolls its layers.
_TO_THE_HOST = re.compile(r" (?:infeed|outfeed|send|recv)\(|custom_call_target=\"\w*callback")


def abstract_batch(mesh: Mesh, rows: int, inputs: int, targets: int) -> dict[str, Any]:
    return {
        f"{side}{feature}": jax.ShapeDtypeStruct(
            (rows, length), jnp.int32, sharding=batch_sharding(mesh)
        )
        for side, length in (("input", inputs), ("target", targets))
        for feature in ("s", "_segments", "_positions")
    }


def train_step(model: ModelConfig, gpus: int, steps: int = 1) -> jax.stages.Compiled:
    mesh = make_mesh(MeshConfig(), h100.devices(gpus))
    # The policy that a real H100's memory would choose.
    compute = ComputeConfig(attention="plain", remat="save_matmuls")
    step = make_train_step(
        model, compute, OptimizerConfig(), StepConfig(DROPOUT), mesh, steps=steps
    )
    batch = abstract_batch(mesh, gpus * ROWS, **LENGTHS)
    return h100.compile_for_them(step.lower(abstract_state(model, mesh), batch))


def traced_decoder(
    model: ModelConfig, compute: ComputeConfig, mesh: Mesh, decoding: DecodingConfig, sizes: Sizes
) -> list[jax.stages.Traced]:
    """The program that encodes documents, and the one that loops over their summaries' tokens."""

    def placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    decoder, settings = Decoder(model, compute, mesh, PEGASUS_IDS), Settings.of(decoding)
    rows, everywhere = batch_sharding(mesh), replicated(mesh)
    weights = placed(jax.eval_shape(decoder.lay_out, abstract_weights(model, mesh)), everywhere)
    pool = placed(decoder.empty.eval_shape(sizes, settings), rows)
    inputs = jax.ShapeDtypeStruct(sizes[:2], jnp.int32, sharding=rows)
    return [
        decoder.encode.trace(weights, inputs, settings),
        decoder.advance.trace(weights, pool, settings, 1),
    ]


def decoder_loop(model: ModelConfig, gpus: int) -> jax.stages.Compiled:
    mesh = make_mesh(MeshConfig(), h100.devices(gpus))
    decoding = DecodingConfig(beam_size=beam.BEAM, max_length=beam.LENGTH)
    sizes = Sizes(gpus * ROWS, beam.INPUT_LENGTH, slots=256)
    _, loop = traced_decoder(model, ComputeConfig(attention="plain"), mesh, decoding, sizes)
    return h100.compile_for_them(loop.lower())


def host_transfers(text: str) -> int:
    return len(_TO_THE_HOST.findall(text))


def bytes_sent(text: str) -> collections.Counter[str]:
    """By one GPU, for each kind of collective. An open-ended loop counts once."""
    sent: collections.Counter[str] = collections.Counter()
    for each in read_program(text, open_ended_trips=1).collectives:
        sent[each.kind] += round(each.bytes_sent)
    return sent


def totals(kernels: Sequence[traffic.Kernel]) -> tuple[int, float]:
    """The launches, and the bytes moved."""
    return sum(each.times for each in kernels), sum(each.times * each.bytes for each in kernels)


def show(compiled: jax.stages.Compiled) -> None:
    text = str(compiled.as_text())
    kernels = traffic.kernels(text)
    rows = {
        part: [each for each in kernels if each.part == part]
        for part in (*traffic.PARTS, traffic.REST)
    }
    rows["outside attention"] = [each for each in kernels if each.part != "attention"]
    print("\n| Part | Kernels | GB moved | ms at full bandwidth |\n|---|---|---|---|")
    for name, own in (rows | {"all": kernels}).items():
        launches, moved = totals(own)
        if launches:
            milliseconds = 1e3 * moved / h100.BYTES_PER_SECOND
            print(f"| {name} | {launches:,} | {moved / 1e9:,.1f} | {milliseconds:.1f} |")
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    print(
        f"\nMemory: {held / 2**30:.1f} GiB. Transfers to or from the host: {host_transfers(text)}."
    )
    sent = bytes_sent(text)
    for kind in filter(sent.get, COLLECTIVES):
        print(f"Each GPU sends {sent[kind] / 1e6:,.2f} MB in {kind}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("program", choices=(*STEPS, "decoder"))
    parser.add_argument("--model", choices=MODELS, default="large")
    parser.add_argument("--gpus", type=int, choices=(1, 2, 4, 8), default=1)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    model, start = MODELS[options.model], time.monotonic()
    if options.program == "decoder":
        compiled = decoder_loop(model, options.gpus)
        work = f"One token of {beam.BEAM} beams for {ROWS} documents on each GPU."
    else:
        compiled = train_step(model, options.gpus, STEPS[options.program])
        seconds = training_flops(model, ROWS, LENGTHS) / (gpu_peak_flops(h100.KIND) or math.nan)
        work = f"{ROWS} rows a GPU, whose products take {1e3 * seconds:.0f} ms at its peak."
    print(f"Compiled in {time.monotonic() - start:.0f} s, and not run. {work}")
    show(compiled)


if __name__ == "__main__":
    main()
