"""The whole configuration of a run, as frozen dataclasses."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any, Literal

from jax.sharding import Mesh

from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import require
from pegasus_jax.hardware import HardwareConfig
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.sharding import MeshConfig, row_shards
from pegasus_jax.training.optimizer import OptimizerConfig
from pegasus_jax.training.step import StepConfig, check_batch_size

Stage = Literal["pretrain", "finetune"]

ROWS_PER_DEVICE = 8
_FINETUNING = {"Step.label_smoothing": 0.1, "Data.target_length": 128}
# These teach a tiny model to copy within minutes: see docs/results.md.
_SHORT_WINDOWS = {
    "Objective.long_documents": "window",
    "Objective.unmasked_share": 0.7,
    "Objective.score_noise": 0.2,
    "Data.input_length": 64,
    "Data.target_length": 24,
}


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    init_from: str | None = None
    # Unless they are bound, these four are set from the data: see training.defaults.
    steps: int = 1000
    batch_size: int = 8
    eval_every: int = 0  # 0: never.
    log_every: int = 1
    validation_examples: int = 512  # At most; shared among a mixture's tasks.
    skip_batches: tuple[tuple[int, int], ...] = ()  # First and last, as metrics.jsonl counts them.
    profile_steps: tuple[int, int] | None = None  # The first and the last to record.
    deterministic: bool = False  # XLA's deterministic mode, which only GPUs need.

    def __post_init__(self) -> None:
        least = {
            "steps": 0,
            "batch_size": 1,
            "eval_every": 0,
            "log_every": 1,
            "validation_examples": 1,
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


@dataclasses.dataclass(frozen=True)
class CheckpointsConfig:
    every_steps: int | None = None
    every_minutes: float | None = 10.0
    keep: int = 3  # The latest.
    keep_every: int | None = None  # Steps that are multiples of this are saved and kept for good.

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require(value is None or value > 0, f"Checkpoints.{name} is {value}. Set it above 0.")

    def is_due(self, step: int) -> bool:
        return any(period and step % period == 0 for period in (self.every_steps, self.keep_every))

    def kept(self, steps: list[int]) -> list[int]:
        lasting = [step for step in steps if self.keep_every and step % self.keep_every == 0]
        return [*steps[-self.keep :], *lasting]


@dataclasses.dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    data: DataConfig
    objective: ObjectiveConfig
    training: TrainingConfig
    optimizer: OptimizerConfig
    step: StepConfig
    checkpoints: CheckpointsConfig
    hardware: HardwareConfig
    mesh: MeshConfig
    compute: ComputeConfig
    decoding: DecodingConfig
    bound: frozenset[str] = frozenset()  # The settings that the user or a recipe gave.

    def values(self) -> dict[str, Any]:
        """Every setting by its gin name, as JSON would give it back."""
        values = {
            f"{section}.{name}": value
            for section in SECTIONS
            for name, value in dataclasses.asdict(getattr(self, section.lower())).items()
        }
        return json.loads(json.dumps(values))

    def with_defaults(self, values: Mapping[str, Any]) -> "RunConfig":
        """Takes those of the values, by gin name, that are not bound."""
        changes: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            if key not in self.bound:
                section, name = key.lower().split(".")
                changes.setdefault(section, {})[name] = value
        sections = {s: dataclasses.replace(getattr(self, s), **new) for s, new in changes.items()}
        return dataclasses.replace(self, **sections)

    def for_stage(self, stage: Stage) -> "RunConfig":
        return self.with_defaults(_FINETUNING) if stage == "finetune" else self

    def for_documents(self) -> "RunConfig":
        """For a run whose examples are all made by the objective."""
        is_tiny = self.model.hidden_size <= ModelConfig.hidden_size and not self.training.init_from
        is_chosen = any(key.startswith("Objective.") or key in _SHORT_WINDOWS for key in self.bound)
        return self.with_defaults(_SHORT_WINDOWS) if is_tiny and not is_chosen else self

    def for_mesh(self, mesh: Mesh) -> "RunConfig":
        rows = ROWS_PER_DEVICE * row_shards(mesh) * self.step.microbatches
        config = self.with_defaults({"Training.batch_size": rows})
        check_batch_size(config.training.batch_size, self.step.microbatches, mesh)
        return config

    def to_gin(self) -> str:
        sections = itertools.groupby(self.values().items(), lambda item: item[0].split(".")[0])
        return "\n".join(
            "".join(f"{key} = {value!r}\n" for key, value in items) for _, items in sections
        )


SECTIONS: dict[str, Any] = {
    field.name.capitalize(): field.type
    for field in dataclasses.fields(RunConfig)
    if field.name != "bound"
}


def default_values() -> dict[str, Any]:
    return RunConfig(**{name.lower(): section() for name, section in SECTIONS.items()}).values()


def section_values(name: str, section: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(section).items()}
