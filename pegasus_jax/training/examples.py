"""A task's training examples, read ahead of training and known there again by their ids."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pegasus_jax.data.packing import example_key
from pegasus_jax.data.readers.index import heeding_a_stop
from pegasus_jax.data.seqio.bound import BoundTask
from pegasus_jax.errors import require
from pegasus_jax.evaluation.cases import Case, collect_cases

_PROBES = 64


def training_cases(task: BoundTask, purpose: str) -> dict[str, Case]:
    """By their keys. `purpose` is for the refusal of a task whose examples change."""
    split = task.data.train_split
    cases, _ = collect_cases(task, heeding_a_stop(task.one_pass(split, shuffle=False)))
    found = {example_key(*case.example[:2]): case for case in cases}
    # As training reads it, and so with other seeds.
    with ThreadPoolExecutor(1) as pool, closing(task.feed(0, (0, 1), None, pool, 0)) as feed:
        again = [feed.take()[1] for _ in range(_PROBES)]
    require(
        all(example_key(*each[:2]) in found for outcome in again for each in outcome.examples),
        not_repeatable(f"Task {task.name}", purpose),
    )
    return found


def not_repeatable(task: str, purpose: str) -> str:
    return (
        f"{task} gives other examples each time that it is read, so those read beforehand would "
        f"not be known again. To {purpose}, register it without its random preprocessors."
    )
