"""What a chip sends in a step of BASE and of LARGE, read without the TPU compiler.

The step is partitioned for virtual CPU devices: python -m benchmarks.collectives [SLICE]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from benchmarks.tpu_table import PRETRAINING
from pegasus_jax.config import parsing
from pegasus_jax.config.arranging import arrange
from pegasus_jax.runtime.hardware import Slice
from pegasus_jax.runtime.sharding import make_mesh
from pegasus_jax.tpu import planning
from pegasus_jax.tpu.estimates import COLLECTIVES, StepEstimate, read_program


def _use_cache(is_on: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", is_on)
    reset_cache()


def partitioned(step: jax.stages.Lowered) -> str:
    """One device's program, before the CPU's own passes widen its bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": "spmd-partitioning",
            "xla_backend_optimization_level": 0,
        }
        was_on = jax.config.values["jax_enable_compilation_cache"]
        _use_cache(False)  # A program from the cache would dump nothing.
        try:
            step.compile(options)
        finally:
            _use_cache(was_on)
        return max(Path(folder).glob("*after_spmd-partitioning*")).read_text()


def main(tpu: str = "v5e-256") -> None:
    chosen = Slice.parse(tpu)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", chosen.devices)
    print(f"| Model | Arrangement | {' | '.join(COLLECTIVES)} | MB in all |\n{'|---' * 8}|")
    for name, recipe in PRETRAINING.items():
        bindings = [f"Hardware.tpu = {tpu!r}", "Compute.dtype = 'bfloat16'"]
        given = parsing.load(parsing.with_hardware_presets([recipe], tpu, 1), bindings)
        run = planning.resolve_without_data("pretrain", given)
        config = arrange(run.config, run.layout).applied()
        mesh = make_mesh(config.mesh)
        program = read_program(partitioned(planning.lower_train_step(config, run.layout, mesh)))
        sent = StepEstimate.of(program, chosen.generation).bytes_sent
        sizes = [*(sent.get(kind, 0) for kind in COLLECTIVES), sum(sent.values())]
        how = f"fsdp={config.mesh.fsdp}, {config.compute.remat}, {config.step.microbatches}"
        cells = [name.upper(), how, *(f"{size / 1e6:,.0f}" for size in sizes)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
