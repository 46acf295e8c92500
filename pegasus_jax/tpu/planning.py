"""Compiles a run's training step for a slice, and says what the run would take."""

import dataclasses
import importlib.util
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh

from pegasus_jax.config.arranging import Arrangement, arrange
from pegasus_jax.config.resolve import Run, Site, resolve_run
from pegasus_jax.config.sections import RunConfig, TrainingStage, section_values
from pegasus_jax.data.packing import Layout
from pegasus_jax.errors import RunError, UserError, how_to_add, require
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.kernels.check import encoder_kernel
from pegasus_jax.model.ranking import loss_of
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import abstract_weights, count_parameters
from pegasus_jax.runtime.devices import set_tpu_flags, slice_shape
from pegasus_jax.runtime.hardware import MESH_AXES, HardwareConfig, Slice
from pegasus_jax.runtime.sharding import batch_sharding, make_mesh, unsharded_share
from pegasus_jax.text.ids import PEGASUS_IDS
from pegasus_jax.tpu.estimates import StepEstimate, collective_seconds, read_program
from pegasus_jax.training.exhaustion import microbatches_for
from pegasus_jax.training.step import abstract_state, check_batch_size, make_train_step

log = logging.getLogger(__name__)

Facts = dict[str, Any]

_GIB = 2**30
_PAPER_STEPS = {"pretrain": 500_000, "finetune": 30_000}  # Training would go by its data.
_LEANER_REMAT = {"none": "save_matmuls", "save_matmuls": "save_attention", "save_attention": "full"}
_SHARE_OF_PEAK = 0.5  # While a chip computes.
_NEGLIGIBLE = 1.15  # A ratio of costs that arithmetic alone cannot tell from 1.


def plan(stage: TrainingStage, config: RunConfig, *, compiles: bool = True) -> Facts:
    require(config.hardware.tpu is not None, "Name the slice to plan for, as in --tpu v5e-256.")
    jax.config.update("jax_platforms", "cpu")  # On a TPU VM, the chips stay with their job.
    devices = absent_devices(config.hardware) if compiles else ()
    chosen, slices = Slice.parse(str(config.hardware.tpu)), config.hardware.slices
    run = resolve_without_data(stage, config)
    arrangement, layout = arrange(run.config, run.layout), run.layout
    config = arrangement.applied()
    facts: Facts = {
        "tpu": chosen.name,
        "slices": slices,
        "chips": chosen.chips * slices,
        "hosts": chosen.hosts * slices,
        "mesh": dict(zip(MESH_AXES, arrangement.mesh, strict=True)),
        "parameters": count_parameters(config.model),
        "batch_size": layout.rows,
        "rows_per_chip": arrangement.rows * arrangement.microbatches,
        "microbatches": arrangement.microbatches,
        "input_length": layout.input_length,
        "target_length": layout.target_length,
        "packed": layout.pack,
        "length_groups": layout.length_groups,
        "remat": arrangement.remat,
        "keep_gathered": arrangement.keep_gathered,
        "steps": config.training.steps if "Training.steps" in config.bound else _PAPER_STEPS[stage],
        "steps_given": "Training.steps" in config.bound,
        "model_flops": model_flops(arrangement),
        "hbm_gib": chosen.generation.hbm_gib,
        "rough_hbm_gib": arrangement.memory / _GIB,
        "likely_fits": arrangement.fits,
        "rough_collective_bytes": round(sum(arrangement.sent)),
        "cheaper": cheaper_slice(arrangement),
    }
    if compiles:
        log.info("Compiling for %s. This can take a few minutes.", chosen.name)
        facts = _with_compiler(facts, config, layout, make_mesh(config.mesh, devices))
    return facts


def _with_compiler(facts: Facts, config: RunConfig, layout: Layout, mesh: Mesh) -> Facts:
    chosen, runtime = Slice.parse(facts["tpu"]), Runtime.resolve(config.compute, mesh)
    facts = facts | {
        "unsharded_share": unsharded_share(abstract_weights(config.model, mesh)),
        "attention": encoder_kernel(config.model, runtime, layout.input_length),
    }
    try:
        compiled = lower_train_step(config, layout, mesh).compile()
    except jax.errors.JaxRuntimeError as error:
        return facts | _out_of_memory(error, facts)
    program = read_program(str(compiled.as_text()))
    if program.cycles == 0:
        raise RunError("This TPU compiler gave no estimates. Install the locked one: `make plan`.")
    estimate = StepEstimate.of(program, chosen.generation)
    peak_seconds = facts["model_flops"] / mesh.size / chosen.generation.peak_flops
    hours = estimate.seconds * facts["steps"] / 3600
    return facts | {
        "fits": True,
        "peak_hbm_gib": _peak_bytes(compiled) / _GIB,
        "estimated_step_seconds": estimate.seconds,
        "best_step_seconds": estimate.best_seconds,
        "compiler_seconds": estimate.compiler_seconds,
        "kernel_seconds": estimate.kernel_seconds,
        "peak_compute_seconds": peak_seconds,
        "estimated_utilization": peak_seconds / estimate.seconds,
        "collective_bytes": estimate.bytes_sent,
        "collective_seconds": estimate.collective_seconds,
        "compute_can_hide_collectives": estimate.collective_seconds < estimate.compute_seconds,
        "unhidden_step_seconds": estimate.compute_seconds + estimate.collective_seconds,
        "estimated_days": hours / 24,
        "estimated_chip_hours": hours * facts["chips"],
        "rows_per_second_per_host": layout.rows / facts["hosts"] / estimate.best_seconds,
    }


def lower_train_step(config: RunConfig, layout: Layout, mesh: Mesh) -> jax.stages.Lowered:
    """For full rows alone: the estimates would add up the programs of all length groups."""
    batch = {
        name: jax.ShapeDtypeStruct((layout.rows, length), jnp.int32, sharding=batch_sharding(mesh))
        for name, length in layout.lengths.items()
    }
    step = make_train_step(
        *(config.model, config.compute, config.optimizer, config.step, mesh, config.lora),
        loss=loss_of(config.calibration),
    )
    state = abstract_state(config.model, mesh, config.optimizer, config.lora)
    return step.lower(state, batch)


def resolve_without_data(stage: TrainingStage, config: RunConfig) -> Run:
    """A job's data may be left out, and a vocabulary yet to be trained is taken at full size."""
    data = config.data
    if not (data.task or data.files or data.sources or data.mixture):
        config = config.with_bound({"Data.files": ("unread",)})
    config = config.with_defaults(
        {"Model.vocab_size": data.vocab_pieces + PEGASUS_IDS.piece_offset}
    )
    return resolve_run(stage, config, Site(slice_shape(config.hardware, config.mesh)[0]))


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def _out_of_memory(error: Exception, facts: Facts) -> Facts:
    message = str(error)
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        raise UserError(
            f"The TPU compiler refused the step: {message.splitlines()[0][:500]}\n"
            "Check Hardware.libtpu_flags, LIBTPU_INIT_ARGS and Compute.attention."
        ) from error
    used = re.search(r"(?:Used|temporaries \() ?([\d.]+)([MGT])", message)
    single = re.search(r"size=(\d+)", message)
    if used:
        needed = float(used[1]) * 1024.0 ** ("MGT".index(used[2]) - 1)
    else:
        needed = int(single[1]) / _GIB if single else float(facts["hbm_gib"])
    return {
        "fits": False,
        "peak_hbm_gib": needed,
        "estimated_step_seconds": None,
        "try": remedies(facts, needed / facts["hbm_gib"]),
    }


def remedies(facts: Facts, excess: float) -> list[str]:
    """Flags that take less memory, for a step that needs `excess` times what there is."""
    found = []
    if facts["remat"] in _LEANER_REMAT:
        found.append(f'''--gin.Compute.remat="'{_LEANER_REMAT[facts["remat"]]}'"''')
    rows, now = facts["rows_per_chip"], facts["microbatches"]
    if (parts := microbatches_for(rows, now, excess)) > now:
        found.append(f"--gin.Step.microbatches={parts}")
    return found or [f"--mesh tensor={2 * facts['mesh']['tensor']}", "a shorter --input-length"]


def absent_devices(hardware: HardwareConfig) -> Sequence[jax.Device]:
    """Devices that programs can be compiled for, and not run on. The first call's flags stay."""
    require(
        importlib.util.find_spec("libtpu") is not None,
        "This command needs the TPU compiler, libtpu, which exists only for Linux on x86-64. "
        f"{how_to_add('plan')} With --rough, it does without.",
    )
    chosen = Slice.parse(str(hardware.tpu))
    set_tpu_flags(hardware.libtpu_flags)
    # Told all this, the library neither asks a metadata server nor takes the chips' lock.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE=chosen.accelerator_type,
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    options: dict[str, object] = {}
    if chosen.generation.cores_counted > chosen.generation.devices_per_chip:
        options["chip_config_name"] = "megacore"  # One device for a chip's two cores.
    if chosen.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if hardware.slices > 1:
        options["num_slices"] = hardware.slices
    name = f"{chosen.generation.name}:{chosen.topology}"
    try:
        return topologies.get_topology_desc(name, "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler refused {chosen.name}: {error}") from error


def model_flops(arrangement: Arrangement) -> int:
    config, layout = arrangement.config, arrangement.layout
    return training_flops(config.model, layout.rows, layout.lengths, is_frozen=config.lora.rank > 0)


def cheaper_slice(arrangement: Arrangement) -> dict[str, Any] | None:
    """The largest slice that does the same steps for about the fewest chip-hours, by arithmetic."""
    options = [arrangement, *(each for each in _smaller(arrangement) if each.fits)]
    best = next(each for each in options if _cost(each) <= _NEGLIGIBLE * min(map(_cost, options)))
    if _cost(arrangement) <= _NEGLIGIBLE * _cost(best):
        return None
    return {
        "tpu": best.config.hardware.tpu,
        "slices": best.config.hardware.slices,
        "chip_hours_ratio": _cost(best) / _cost(arrangement),
        "time_ratio": _seconds(best) / _seconds(arrangement),
    }


def _smaller(arrangement: Arrangement) -> Iterator[Arrangement]:
    """Fewer slices, then smaller ones, as far as the user's mesh and microbatches allow."""
    config, layout = arrangement.config, arrangement.layout
    hardware, chosen = config.hardware, Slice.parse(str(config.hardware.tpu))
    others = [Slice(chosen.generation, shape) for shape in reversed(chosen.generation.shapes)]
    sizes = [(chosen, count) for count in range(hardware.slices - 1, 0, -1)]
    for each, count in sizes + [(each, 1) for each in others if each.chips < chosen.chips]:
        smaller = dataclasses.replace(hardware, tpu=each.name, slices=count)
        try:
            shards, _ = slice_shape(smaller, config.mesh)
            check_batch_size(layout.rows, config.step.microbatches, shards)
        except UserError:
            continue
        yield arrange(config.with_bound(section_values("Hardware", smaller)), layout)


def _seconds(arrangement: Arrangement) -> float:
    chip = Slice.parse(str(arrangement.config.hardware.tpu)).generation
    flops = model_flops(arrangement) / math.prod(arrangement.mesh)
    return max(
        flops / chip.peak_flops / _SHARE_OF_PEAK, collective_seconds(*arrangement.sent, chip)
    )


def _cost(arrangement: Arrangement) -> float:
    return _seconds(arrangement) * math.prod(arrangement.mesh)
