"""LoRA on bart-large-cnn, from a file, beside PEFT and beside our own full fine-tuning."""

import dataclasses
import functools
from pathlib import Path

from benchmarks import finetune, models, train_step, turns
from benchmarks.data import Data
from benchmarks.turns import MATMUL, OURS, Round
from pegasus_jax.errors import RunError, UserError
from pegasus_jax.model.config import NO_LORA, ComputeConfig, LoraConfig, ModelConfig
from pegasus_jax.model.flops import training_flops

NAME, PEFT = "facebook/bart-large-cnn", "PEFT, grouped by length"
LORA = LoraConfig(rank=16)
EXAMPLES, RATE, STEPS_A_ROUND = 16, 3e-4, 5


def ours(data: Data, rows: int, lora: LoraConfig, steps: int = STEPS_A_ROUND) -> Round:
    """Without an adapter, it is `finetune` at its defaults."""
    from pegasus_jax.checkpoints.checkpoint import Adaptation
    from pegasus_jax.cli import console
    from pegasus_jax.loading.opening import open_checkpoint
    from pegasus_jax.loading.weights import load_base, load_weights, one_device
    from pegasus_jax.model.lora import init_adapter
    from pegasus_jax.runtime import devices
    from pegasus_jax.runtime.hardware import HardwareConfig, MeshConfig
    from pegasus_jax.training.config import OptimizerConfig, StepConfig
    from pegasus_jax.training.step import abstract_state, initial_state, make_train_step

    console.set_up()
    devices.start_devices(HardwareConfig(), MeshConfig(), deterministic=False)
    source, mesh = open_checkpoint(NAME), one_device()
    model, optimizer = source.about.model, OptimizerConfig(1e-4)
    if lora.rank:
        optimizer = OptimizerConfig(RATE, name="adamw")
        state = {
            "weights": load_base(Adaptation(lora, NAME), model, mesh, None)[0],
            "adapter": init_adapter(model, lora, mesh, 0),
        }
    else:
        state = {"weights": load_weights(source, mesh)}
    state = initial_state(state, abstract_state(model, mesh, optimizer, lora), optimizer)
    step = make_train_step(model, ComputeConfig(), optimizer, StepConfig(), mesh, lora)
    return finetune.on_packed_rows(train_step.stepping(step, state), data, rows, steps)


def peer(data: Data) -> Round:
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = peft.LoraConfig(
        r=LORA.rank, lora_alpha=2 * LORA.rank, target_modules=["q_proj", "v_proj"]
    )
    model = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME), config)
    train = train_step.torch_trainer(model, functools.partial(torch.optim.AdamW, lr=RATE))
    # Our pad and end ids are 0 and 1, and theirs 1 and 2.
    ids = [
        [[(1, 2, 0)[each] if each < 3 else each for each in text] for text in side]
        for side in finetune.encode(data)
    ]
    return finetune.on_padded_batches(train, ids, EXAMPLES, pad=1, grouped=True)


def peak_gib(data: Data, rows: int, lora: LoraConfig) -> float:
    ours(data, rows, lora, steps=2)()
    return turns.peak_gib()


def fetch(vocabulary: Path) -> ModelConfig:
    from pegasus_jax.loading.opening import open_checkpoint

    about = open_checkpoint(NAME).about
    vocabulary.write_bytes(about.vocabulary.model)
    return about.model


def compare(data: Data) -> float | None:
    data = dataclasses.replace(data, vocabulary=data.vocabulary.with_name("tokenizer.json"))
    try:
        model = turns.apart(fetch, data.vocabulary)
    except (RunError, UserError) as error:
        print(f"\nLoRA is left out. {error}")
        return None
    flops_of = functools.partial(training_flops, model, is_frozen=True)
    rows, flops = finetune.rows_and_flops(data, EXAMPLES, flops_of)
    contenders: dict[str, turns.Contender] = {
        OURS: functools.partial(ours, data, rows, LORA),
        PEFT: functools.partial(peer, data),
        MATMUL: models.matmul,
    }
    records = turns.take_turns(contenders, rounds=2)
    title = f"LoRA: {NAME}, rank {LORA.rank}, 512/32, {EXAMPLES} examples a step"
    turns.show(title, "Examples", records, flops)
    print(f"Our {rows} packed rows held {records[OURS].first_result:.0f} examples a step.")

    narrow = dataclasses.replace(LORA, base_dtype="bfloat16")
    full, small = (turns.apart(peak_gib, data, rows, each) for each in (NO_LORA, narrow))
    print(
        f"Our full fine-tuning peaks at {full:.1f} GiB. LoRA takes "
        f"{records[OURS].peak_gib / full:.0%} of that, and {small / full:.0%} ({small:.1f} GiB) "
        "over a base in bfloat16."
    )
    return turns.speedup(records, PEFT)
