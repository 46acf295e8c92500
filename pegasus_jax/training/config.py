"""The settings of the loop, its saves, its step and the optimizer. Imports without JAX."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

from pegasus_jax.errors import require
from pegasus_jax.metrics.support import FACTS

VALIDATION_PREFIX = "validation_"  # Of its scores, in the metrics.
_ENDING_SCHEDULES = ("linear", "cosine")


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    init_from: str | None = None
    # Unless they are bound, these four follow from the data and the devices: see config/.
    steps: int = 1000
    batch_size: int = 8
    eval_every: int = 0  # 0: never.
    log_every: int = 1
    validation_examples: int = 512  # At most; shared among a mixture's tasks.
    skip_batches: tuple[tuple[int, int], ...] = ()  # First and last, as metrics.jsonl counts them.
    profile_steps: tuple[int, int] | None = None  # The first and the last to record.
    deterministic: bool = False  # XLA's deterministic mode, which only GPUs need.
    greedy_validation: bool = False  # In place of Decoding's beam or sampling, for speed.
    validation_samples: int = 4  # Summaries of each task to show in TensorBoard.
    best_metric: str | None = None  # None: the mean of ROUGE-1, -2 and -L, or else the loss.
    lower_is_better: bool | None = None  # None: if the metric is a loss, or unsupported_facts.
    patience: int | None = None  # The validations without improvement that end the run.
    drop_unsupported: bool = False  # Leaves out pairs whose reference the checker doubts.
    checker: str | None = None  # None: MiniCheck, if any setting needs one.
    trackers: tuple[str, ...] = ()
    # Those of init_from's layers that a smaller model starts from, counted from 0. (): all.
    keep_encoder_layers: tuple[int, ...] = ()
    keep_decoder_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        least = {
            "steps": 0,
            "batch_size": 1,
            "eval_every": 0,
            "log_every": 1,
            "validation_examples": 1,
            "validation_samples": 0,
        }
        for name, minimum in least.items():
            value = getattr(self, name)
            require(value >= minimum, f"Training.{name} is {value}. Set it to {minimum} or more.")
        require(
            all(1 <= first <= last for first, last in self.skip_batches),
            f"Training.skip_batches is {self.skip_batches}. Give (first, last) pairs, from 1.",
        )
        first, last = self.profile_steps or (1, 1)
        require(
            1 <= first <= last,
            f"--profile-steps is {first} {last}. Give the first and the last step, from 1.",
        )
        require(
            self.patience is None or self.patience >= 1,
            f"--patience is {self.patience}. Give 1 or more validations, or leave it out.",
        )
        require(self.best_metric != "", "--best-metric is empty. Give a name, such as rouge2.")
        require(
            self.lower_is_better is None or self.best_metric is not None,
            "Training.lower_is_better applies only to a --best-metric. Name one, or leave it out.",
        )
        for stack, kept in self.kept_layers.items():
            require(
                kept[0] >= 0 and list(kept) == sorted(set(kept)),
                f"--keep-{stack}-layers is {' '.join(map(str, kept))}. Give each layer once, in "
                "rising order, from 0.",
            )

    @property
    def kept_layers(self) -> dict[str, tuple[int, ...]]:
        """By stack, for those that are cut."""
        both = {"encoder": self.keep_encoder_layers, "decoder": self.keep_decoder_layers}
        return {stack: kept for stack, kept in both.items() if kept}

    @property
    def best_score(self) -> str:
        """`best_metric` as validation names it."""
        return (self.best_metric or "").removeprefix(VALIDATION_PREFIX)

    def prefers_low(self, metric: str) -> bool:
        is_a_fault = metric.endswith("loss") or metric.rpartition("/")[2] == FACTS
        return is_a_fault if self.lower_is_better is None else self.lower_is_better

    def is_out_of_patience(self, streak: Mapping[str, Any]) -> bool:
        return self.patience is not None and streak.get("stale", 0) >= self.patience

    def is_at_end(self, step: int, saved: Mapping[str, Any]) -> bool:
        """Whether a run that saved these facts at this step is to take no further one."""
        return step >= self.steps or self.is_out_of_patience(saved.get("streak", {}))

    def is_finished(self, step: int, saved: Mapping[str, Any]) -> bool:
        return self.is_at_end(step, saved) and not saved.get("unvalidated")


@dataclasses.dataclass(frozen=True)
class CheckpointsConfig:
    every_steps: int | None = None
    every_minutes: float | None = 10.0
    keep: int = 3  # The latest.
    keep_every: int | None = None  # Steps that are multiples of this are saved and kept for good.
    keep_best: int = 1

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require(value is None or value > 0, f"Checkpoints.{name} is {value}. Set it above 0.")

    def is_due(self, step: int) -> bool:
        return any(period and step % period == 0 for period in (self.every_steps, self.keep_every))

    def kept(self, steps: list[int]) -> list[int]:
        lasting = [step for step in steps if self.keep_every and step % self.keep_every == 0]
        return [*steps[-self.keep :], *lasting]


@dataclasses.dataclass(frozen=True)
class StepConfig:
    dropout: float = 0.1
    label_smoothing: float = 0.0
    microbatches: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("dropout", "label_smoothing"):
            share = getattr(self, name)
            require(0 <= share < 1, f"Step.{name} is {share}. Set it to at least 0 and below 1.")
        require(
            self.microbatches >= 1,
            f"Step.microbatches is {self.microbatches}. Set it to 1 (no accumulation) or more.",
        )
        require(
            0 <= self.seed < 2**32,
            f"--seed is {self.seed}. Choose one from 0 to {2**32 - 1}.",
        )


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float = 0.01
    warmup_steps: int = 0
    flat_steps: int = 10000  # The last step at the peak rate, unless the warm-up is longer.
    decay_exponent: float = 0.8
    name: str = "adafactor"
    options: dict[str, bool | int | float | str] = dataclasses.field(default_factory=dict)
    weight_decay: float = 0.0
    clip_norm: float | None = None
    frozen: tuple[str, ...] = ()  # Patterns of the weights that are not trained.
    schedule: Literal["inverse_sqrt", "constant", "linear", "cosine"] = "inverse_sqrt"
    decay_steps: int | None = None  # The last step of a linear or cosine fall.
    final_share: float = 0.0  # Of the peak rate, after that step.

    def __post_init__(self) -> None:
        def check(name: str, is_good: bool, remedy: str) -> None:
            require(is_good, f"Optimizer.{name} is {getattr(self, name)}. Set it {remedy}.")

        check("learning_rate", 0 < self.learning_rate < math.inf, "above 0, as in 0.01")
        check("warmup_steps", self.warmup_steps >= 0, "to 0 (no warm-up) or more")
        check("flat_steps", self.flat_steps >= 1, "to 1 or more")
        remedy = "above 0 and at most 1; the paper uses 0.8"
        check("decay_exponent", 0 < self.decay_exponent <= 1, remedy)
        check("weight_decay", self.weight_decay >= 0, "to 0 or more")
        check("clip_norm", self.clip_norm is None or self.clip_norm > 0, "above 0, or to None")
        check("decay_steps", self.decay_steps is None or self.decay_steps >= 1, "to 1 or more")
        check("final_share", 0 <= self.final_share <= 1, "from 0 to 1")
        remedy = "without weight_decay, and give that as Optimizer.weight_decay"
        check("options", "weight_decay" not in self.options, remedy)

        defaults: dict[str, Any] = vars(OptimizerConfig) | {"options": {}}
        for chosen, is_unused, names in (
            ("name", self.name == "adafactor", ("options", "weight_decay")),
            ("name", self.name != "adafactor", ("decay_exponent",)),
            ("schedule", self.schedule == "constant", ("flat_steps",)),
            ("schedule", self.schedule not in _ENDING_SCHEDULES, ("decay_steps", "final_share")),
        ):
            for name in names if is_unused else ():
                require(
                    getattr(self, name) == defaults[name],
                    f"Optimizer.{name} would do nothing, since Optimizer.{chosen} is "
                    f"{getattr(self, chosen)!r}. Leave it out, or choose another {chosen}.",
                )
