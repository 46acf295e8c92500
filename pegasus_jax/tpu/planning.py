"""Compiles a run's training step for a slice, and says what the run would take."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.packing import Layout
from pegasus_jax.data.settings import Settings
from pegasus_jax.errors import UserError
from pegasus_jax.hardware import Slice
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.kernels.choice import kernel_name
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import count_parameters
from pegasus_jax.sharding import batch_sharding, make_mesh, row_shards, unsharded_share
from pegasus_jax.text.ids import PIECE_OFFSET
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.tpu.compiler import absent_devices
from pegasus_jax.tpu.estimates import StepEstimate
from pegasus_jax.tpu.hlo import read_program
from pegasus_jax.training.config import RunConfig, Stage, section_values
from pegasus_jax.training.step import abstract_state, make_train_step

Facts = dict[str, Any]

_GIB = 2**30
_PAPER_STEPS = {"pretrain": 500_000, "finetune": 30_000}  # Training would go by its data.
_LEANER_REMAT = {"none": "save_matmuls", "save_matmuls": "save_attention", "save_attention": "full"}


def plan(stage: Stage, config: RunConfig) -> Facts:
    mesh = make_mesh(config.mesh, absent_devices(config.hardware))
    chosen = Slice.parse(str(config.hardware.tpu))
    config = config.for_documents() if stage == "pretrain" else config.for_stage(stage)
    config = _without_data(config).for_mesh(mesh)
    layout, runtime = _layout(stage, config), Runtime.resolve(config.compute, mesh)
    width = config.model.hidden_size // config.model.heads
    facts: Facts = {
        "tpu": chosen.name,
        "slices": config.hardware.slices,
        "chips": mesh.size,
        "hosts": chosen.hosts * config.hardware.slices,
        "mesh": dict(mesh.shape),
        "parameters": count_parameters(config.model),
        "unsharded_share": unsharded_share(abstract_state(config.model, mesh)["weights"]),
        "batch_size": layout.rows,
        "rows_per_chip": layout.rows // row_shards(mesh),
        "microbatches": config.step.microbatches,
        "input_length": layout.input_length,
        "target_length": layout.target_length,
        "packed": layout.pack,
        "attention": kernel_name(runtime, width, layout.input_length, layout.input_length),
        "remat": runtime.remat,
        "steps": config.training.steps if "Training.steps" in config.bound else _PAPER_STEPS[stage],
        "steps_given": "Training.steps" in config.bound,
        "model_flops": training_flops(config.model, layout.rows, layout.lengths),
        "hbm_gib": chosen.generation.hbm_gib,
    }
    try:
        compiled = compile_train_step(config, layout, mesh)
    except jax.errors.JaxRuntimeError as error:
        return facts | _out_of_memory(error, facts)
    estimate = StepEstimate.of(read_program(str(compiled.as_text())), chosen.generation)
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
        "estimated_chip_hours": hours * mesh.size,
        "rows_per_second_per_host": layout.rows / facts["hosts"] / estimate.best_seconds,
    }


def compile_train_step(config: RunConfig, layout: Layout, mesh: Mesh) -> jax.stages.Compiled:
    batch = {
        name: jax.ShapeDtypeStruct((layout.rows, length), jnp.int32, sharding=batch_sharding(mesh))
        for name, length in layout.lengths.items()
    }
    step = make_train_step(config.model, config.compute, config.optimizer, config.step, mesh)
    return step.lower(abstract_state(config.model, mesh), batch).compile()


def _without_data(config: RunConfig) -> RunConfig:
    """Settles what training takes from its checkpoint or its vocabulary."""
    if config.training.init_from:
        about = Checkpoint.find(config.training.init_from).about
        return config.with_defaults(section_values("Model", about.model))
    file = Settings(config.data).vocabulary_path
    size = Vocabulary.load(file).size if file else config.data.vocab_pieces + PIECE_OFFSET
    return config.with_defaults({"Model.vocab_size": size})


def _layout(stage: Stage, config: RunConfig) -> Layout:
    data, objective = config.data, config.objective
    has_targets = stage == "finetune" or objective.strategy is not None
    return Layout(
        rows=config.training.batch_size,
        input_length=data.input_length,
        target_length=data.target_length if has_targets else 0,
        pack=data.pack,
        mlm=stage == "pretrain" and objective.mlm_rate > 0,
    )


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
    counts = [count for count in range(now + 1, rows + 1) if rows % count == 0]
    if counts:
        # A fifth more, since the weights and the loss do not shrink with the rows.
        enough = (count for count in counts if count >= math.ceil(1.2 * excess * now))
        found.append(f"--gin.Step.microbatches={next(enough, counts[-1])}")
    return found or [f"--mesh tensor={2 * facts['mesh']['tensor']}", "a shorter --input-length"]
