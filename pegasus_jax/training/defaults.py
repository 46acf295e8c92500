"""Settings that follow from the data and the model, where no recipe gives them."""

import logging
import math
from collections.abc import Mapping

import seqio

from pegasus_jax.data.packing import Layout
from pegasus_jax.data.sampling import describe_counts, survey, warn_of_suspect_data
from pegasus_jax.errors import require
from pegasus_jax.training.config import RunConfig, Stage

log = logging.getLogger(__name__)

# These follow from the data or the devices, unless they are bound.
SCALED = (
    "Training.steps",
    "Training.batch_size",
    "Training.eval_every",
    "Training.log_every",
    "Optimizer.learning_rate",
    "Optimizer.warmup_steps",
    "Optimizer.flat_steps",
)
_EPOCHS = {"pretrain": 3, "finetune": 5}
_FEWEST_STEPS, _MOST_STEPS = 100, 500_000
_PAPER_FLAT_STEPS = 10_000
_LONGEST_WARMUP = 100  # So that a short --steps on large data still gets past it.


def rows_per_epoch(
    config: RunConfig, rates: Mapping[seqio.Task, float], layout: Layout
) -> float | None:
    """Reports on a sample of each task, and scales it up. None if a task's size is unknown."""
    rows = []
    for task in (task for task, rate in rates.items() if rate):
        sample = survey(task, layout)
        log.info("  %s, a sample: %s.", task.name, describe_counts(sample.counts))
        require(
            sample.rows > 0,
            f"None of the {sample.counts['records']:,} records sampled from {task.name} gives an "
            "example: a document needs two sentences or more. Check --data, --input-field and, "
            "for plain text, --text-unit. `pegasus-jax preview` shows what is read.",
        )
        warn_of_suspect_data(task.name, sample.counts)
        size = task.num_input_examples(config.data.train_split)
        rows.append(size and size * sample.rows / sample.counts["records"])
    return None if None in rows else sum(rows)


def scale_to_data(config: RunConfig, stage: Stage, rows: float | None) -> RunConfig:
    """The schedule follows from the data, not from --steps, so a run can be extended exactly."""
    require(
        rows is not None or "Training.steps" in config.bound,
        "The size of this task is unknown, so the number of steps is too. Pass --steps.",
    )
    steps = config.training.steps
    if rows is not None:
        steps = math.ceil(_EPOCHS[stage] * rows / config.training.batch_size)
        steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
    is_warm = config.training.init_from is not None
    # The paper fine-tunes LARGE at 1e-4. Narrower models need, and bear, much more.
    warm_rate = min(0.01, float(f"{1e-4 * (1024 / config.model.hidden_size) ** 2:.1g}"))
    scaled = config.with_defaults(
        {
            "Training.steps": steps,
            "Training.eval_every": min(max(_rounded(steps / 10), 50), 5000),
            "Optimizer.learning_rate": warm_rate if is_warm and stage == "finetune" else 0.01,
            "Optimizer.warmup_steps": min(_rounded(steps / 20), _LONGEST_WARMUP) if is_warm else 0,
            "Optimizer.flat_steps": min(max(_rounded(steps / 4), 100), _PAPER_FLAT_STEPS),
        }
    )
    return scaled.with_defaults(
        {"Training.log_every": 1 if scaled.training.steps <= 50_000 else 100}
    )


def _rounded(steps: float) -> int:
    return max(1, int(float(f"{steps:.1g}")))
