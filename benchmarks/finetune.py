"""Fine-tuning from a file, input pipeline included, beside Transformers."""

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import models, train_step, turns
from benchmarks.data import Data, read_pairs
from benchmarks.turns import MATMUL, OURS, Round
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.flops import training_flops
from pegasus_jax.text.vocabulary import Vocabulary, cut_and_end

MODEL = models.MODELS["small"]
INPUT_LENGTH, TARGET_LENGTH, EXAMPLES = 512, 32, 32
# Grouping sorts this many batches at a time. A round samples one such group.
GROUPED_BATCHES = 50
PADDED, GROUPED = "Transformers, padded by batch", "Transformers, grouped by length"


def ours(data: Data, rows: int) -> Round:
    from pegasus_jax.cli import console

    console.set_up()
    return on_packed_rows(train_step.our_trainer(MODEL, ComputeConfig()), data, rows, 8)


def on_packed_rows(train: Callable[[Any], Any], data: Data, rows: int, count: int) -> Round:
    """A round is `count` steps."""
    import jax

    from pegasus_jax.data.config import DataConfig
    from pegasus_jax.data.seqio import registry
    from pegasus_jax.data.seqio.bound import TaskSettings
    from pegasus_jax.data.stream.prefetch import Prefetcher
    from pegasus_jax.data.stream.stream import Stream
    from pegasus_jax.runtime.hardware import MeshConfig
    from pegasus_jax.runtime.sharding import make_mesh

    config = DataConfig(
        files=str(data.pairs),
        vocab=str(data.vocabulary),
        input_length=INPUT_LENGTH,
        long_documents="cut",  # As the peer does.
        target_length=TARGET_LENGTH,
        validation_share=0,
        skip_bad_rows=True,
    )
    tasks = registry.find_tasks(TaskSettings(config), pairs=True)
    stream = Stream(registry.mixing_rates(tasks), registry.batch_layout(tasks, rows), 0)
    batches = Prefetcher(stream, make_mesh(MeshConfig(), jax.devices()[:1]), rows, 0, ())

    def steps() -> tuple[float, float]:
        metrics = [train(batches.next().result().arrays) for _ in range(count)]
        examples = sum(int(each["examples"]) for each in metrics)
        return examples, examples / len(metrics)

    return steps


def peer(data: Data, folder: Path, grouped: bool) -> Round:
    train = train_step.transformers_trainer(folder)
    return on_padded_batches(train, encode(data), EXAMPLES, pad=0, grouped=grouped)


def on_padded_batches(
    train: Callable[[Any], Any], ids: list[list[list[int]]], size: int, *, pad: int, grouped: bool
) -> Round:
    """The examples are tokenized beforehand, as is usual there. Only batching is timed."""
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers.trainer_pt_utils import get_length_grouped_indices

    torch.manual_seed(0)
    inputs, targets = (list(map(torch.tensor, side)) for side in ids)
    order = torch.randperm(len(inputs)).tolist()
    if grouped:
        order = get_length_grouped_indices(list(map(len, inputs)), size, GROUPED_BATCHES)
        order = order[: len(order) // (size * GROUPED_BATCHES) * size * GROUPED_BATCHES]
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    # Every tenth batch of a sorted group has the group's spread of lengths, in less time.
    coming = itertools.cycle(batches[4::10] if grouped else batches)

    def steps() -> tuple[float, None]:
        examples = 0
        for chosen in itertools.islice(coming, GROUPED_BATCHES // 10 if grouped else 1):
            rows = pad_sequence([inputs[index] for index in chosen], True, pad)
            labels = pad_sequence([targets[index] for index in chosen], True, -100)
            train({"input_ids": rows, "attention_mask": rows != pad, "labels": labels})
            examples += len(chosen)
        return examples, None

    return steps


def encode(data: Data) -> list[list[list[int]]]:
    vocabulary, sides = Vocabulary.load(data.vocabulary), zip(*read_pairs(data.pairs), strict=True)
    return [
        [cut_and_end(ids, length).tolist() for ids in vocabulary.encode_all(list(texts))]
        for texts, length in zip(sides, (INPUT_LENGTH, TARGET_LENGTH), strict=True)
    ]


def rows_and_flops(data: Data, examples: int, flops_of: Callable[..., int]) -> tuple[int, float]:
    """The packed rows that hold so many examples, and the FLOPs of one without any padding."""
    inputs, targets = ([len(ids) for ids in side] for side in encode(data))
    fuller = max(sum(inputs) / INPUT_LENGTH, sum(targets) / TARGET_LENGTH)
    lengths = ({"inputs": i, "targets": t} for i, t in zip(inputs, targets, strict=True))
    print(f"\nInputs average {sum(inputs) / len(inputs):.0f} tokens.")
    flops = sum(flops_of(1, each) for each in lengths)
    return round(examples * fuller / len(inputs)), flops / len(inputs)


def compare(data: Data) -> float:
    rows, flops = rows_and_flops(data, EXAMPLES, functools.partial(training_flops, MODEL))
    with tempfile.TemporaryDirectory() as folder:
        turns.apart(models.save_for_peers, MODEL, Path(folder))
        contenders: dict[str, turns.Contender] = {
            OURS: functools.partial(ours, data, rows),
            GROUPED: functools.partial(peer, data, Path(folder), grouped=True),
            PADDED: functools.partial(peer, data, Path(folder), grouped=False),
            MATMUL: models.matmul,
        }
        records = turns.take_turns(contenders, rounds=3)
    turns.show(
        f"Fine-tuning: small, 512/32, {EXAMPLES} examples a step", "Examples", records, flops
    )
    print(f"Our {rows} packed rows held {records[OURS].first_result:.0f} examples a step.")
    return turns.speedup(records, GROUPED)  # Beside PADDED, most of the gain is its padding.
