"""A training step on full rows, beside Transformers. On a GPU both sides compute in bfloat16.

python -m benchmarks.train_step --model base --batch-size 4
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import models, turns
from benchmarks.turns import MATMUL, OURS, Round
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.flops import training_flops

LENGTHS = {"inputs": 512, "targets": 256}
LEARNING_RATE = 0.01


def our_trainer(
    model: ModelConfig, compute: ComputeConfig, packed: bool = True
) -> Callable[[Any], Any]:
    """Takes a step on a batch, and returns its metrics without waiting for them."""
    from pegasus_jax.training.config import OptimizerConfig, StepConfig
    from pegasus_jax.training.step import abstract_state, initial_state, make_train_step

    weights, mesh = models.our_weights(model)
    state = initial_state({"weights": weights}, abstract_state(model, mesh))
    settings = OptimizerConfig(LEARNING_RATE), StepConfig(models.DROPOUT)
    step = make_train_step(model, compute, *settings, mesh, packed=packed)
    return stepping(step, state)


def stepping(step: Callable[..., Any], state: Any) -> Callable[[Any], Any]:
    def train(batch: Any) -> Any:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics

    return train


def transformers_trainer(folder: Path, **settings: Any) -> Callable[[dict[str, Any]], Any]:
    import transformers

    adafactor = functools.partial(transformers.Adafactor, lr=LEARNING_RATE, relative_step=False)
    return torch_trainer(models.transformers_model(folder, **settings), adafactor)


def torch_trainer(peer: Any, make_optimizer: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    import torch

    device = models.torch_device()
    parameters = peer.to(device).train().parameters()
    optimizer = make_optimizer([each for each in parameters if each.requires_grad])

    def train(batch: dict[str, Any]) -> Any:
        tensors = {name: torch.as_tensor(x).to(device, torch.long) for name, x in batch.items()}
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = peer(**tensors).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def ours(
    model: ModelConfig,
    rows: int,
    remat: Any,
    lengths: dict[str, int] = LENGTHS,
    *,
    steps: int = 1,
    attention: Any = "auto",
    packed: bool = True,
) -> Round:
    train, batch = our_trainer(model, ComputeConfig(attention=attention, remat=remat), packed), {}
    for side in ("input", "target"):
        ids = batch[f"{side}s"] = models.random_ids(model, rows, lengths[f"{side}s"])
        batch[f"{side}_segments"] = np.ones_like(ids)
        batch[f"{side}_positions"] = np.indices(ids.shape, np.int32)[1]
    return lambda: (steps, float([train(batch) for _ in range(steps)][-1]["loss"]))


def peer(
    model: ModelConfig,
    rows: int,
    folder: Path,
    lengths: dict[str, int] = LENGTHS,
    *,
    steps: int = 1,
    **settings: Any,
) -> Round:
    train = transformers_trainer(folder, **settings)
    inputs, targets = (models.random_ids(model, rows, length) for length in lengths.values())
    batch = {"input_ids": inputs, "labels": targets}
    return lambda: (steps, float([train(batch) for _ in range(steps)][-1]))


def compare(name: str = "small", rows: int = 8, remat: str = "auto") -> float:
    model = models.MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        turns.apart(models.save_for_peers, model, Path(folder))
        contenders: dict[str, turns.Contender] = {
            OURS: functools.partial(ours, model, rows, remat),
            "Transformers": functools.partial(peer, model, rows, Path(folder)),
            MATMUL: models.matmul,
        }
        records = turns.take_turns(contenders, rounds=7)
    title = f"Training step: {name}, {rows} full rows of 512/256 tokens"
    turns.show(title, "Steps", records, training_flops(model, rows, LENGTHS))
    losses = (f"{records[each].first_result:.3f}" for each in (OURS, "Transformers"))
    print(f"The first losses, under different dropout masks, were {' and '.join(losses)}.")
    return turns.speedup(records, "Transformers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(models.MODELS), default="small")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--remat", default="auto", help="as Compute.remat")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Three processes share a GPU.
    compare(options.model, options.batch_size, options.remat)
