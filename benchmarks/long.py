"""PEGASUS-X: how a training step and decoding grow with the input, beside Transformers."""

import dataclasses
import functools
import tempfile
from pathlib import Path

from benchmarks import beam, models, train_step, turns
from benchmarks.turns import MATMUL, OURS
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.flops import training_flops


def in_blocks(model: ModelConfig, size: int = 512, global_tokens: int = 128) -> ModelConfig:
    return dataclasses.replace(
        model,
        family="pegasus_x",
        block_size=size,
        global_tokens=global_tokens,
        position_frequencies="tensorflow",
    )


MODEL = in_blocks(models.MODELS["small"])
SHORTEST, COMPARED, TARGETS = 2048, (4096, 16384), 256
# We drop an attention weight for all queries at once, which takes far fewer random numbers.
PEER, LEANER_PEER = "Transformers", "Transformers, no attention dropout"


def step_gib(length: int) -> float:
    """What the compiled step needs beside the weights and the optimizer's state."""
    import jax

    from pegasus_jax.data.packing import Layout
    from pegasus_jax.training.config import OptimizerConfig, StepConfig
    from pegasus_jax.training.step import abstract_state, make_train_step

    mesh, layout = models.our_weights(MODEL)[1], Layout(1, length, TARGETS, pack=False)
    batch = {name: jax.ShapeDtypeStruct((1, n), "int32") for name, n in layout.lengths.items()}
    step = make_train_step(MODEL, ComputeConfig(), OptimizerConfig(), StepConfig(), mesh)
    memory = step.lower(abstract_state(MODEL, mesh), batch).compile().memory_analysis()
    return memory.temp_size_in_bytes / 2**30  # type: ignore[union-attr]


def compare() -> float:
    """The least of our gains over Transformers."""

    def lengths(inputs: int) -> dict[str, int]:
        return {"inputs": inputs, "targets": TARGETS}

    def ours(inputs: int) -> turns.Contender:
        return functools.partial(train_step.ours, MODEL, 1, "auto", lengths(inputs))

    def decoder(inputs: int) -> turns.Contender:
        return functools.partial(beam.ours, MODEL, 1, beam.LENGTH, inputs)

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        turns.apart(models.save_for_peers, MODEL, Path(folder))
        for length in COMPARED:
            peer = functools.partial(train_step.peer, MODEL, 1, Path(folder), lengths(length))
            contenders: dict[str, turns.Contender] = {OURS: ours(length), PEER: peer}
            contenders[LEANER_PEER] = functools.partial(peer, attention_dropout=0.0)
            contenders[MATMUL] = models.matmul
            records = turns.take_turns(contenders, rounds=3)
            title = f"Training step: small in blocks, a row of {length:,}/{TARGETS} tokens"
            turns.show(title, "Steps", records, training_flops(MODEL, 1, lengths(length)))
            ratios.append(turns.speedup(records, LEANER_PEER))

    ends = SHORTEST, COMPARED[-1]
    steps = turns.take_turns({str(length): ours(length) for length in ends}, rounds=3).values()
    decodings = turns.take_turns({str(length): decoder(length) for length in ends}, 3).values()
    print(f"\n| | {ends[0]:,} tokens | {ends[1]:,} | Ratio |\n|---|---|---|---|")
    for name, (short, long) in {
        "A step: s": [1 / record.median for record in steps],
        "A step: its own GiB": [turns.apart(step_gib, length) for length in ends],
        "A step: the process's peak GiB": [record.peak_gib for record in steps],
        f"Beam {beam.BEAM}, {beam.LENGTH} tokens out: s": [1 / each.median for each in decodings],
    }.items():
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.1f} |", flush=True)
    return min(ratios)
