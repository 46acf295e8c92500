"""The whole configuration of a run, by section."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, Literal, TypeVar

from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.metrics.support import SUPPORT
from pegasus_jax.model.config import CalibrationConfig, ComputeConfig, LoraConfig, ModelConfig
from pegasus_jax.runtime.hardware import HardwareConfig, MeshConfig
from pegasus_jax.training.config import (
    CheckpointsConfig,
    OptimizerConfig,
    StepConfig,
    TrainingConfig,
)

TrainingStage = Literal["pretrain", "finetune"]
SECTIONS: dict[str, Any] = {}  # The dataclass of each, by its gin name.
T = TypeVar("T")


class _Section(Generic[T]):
    """Made and checked when first read, so settings need only be sound with all layers laid."""

    def __init__(self, kind: Callable[..., T]) -> None:
        self._kind = kind

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        SECTIONS[name.capitalize()] = self._kind

    def __get__(self, config: "RunConfig", owner: type) -> T:
        values = in_section(self._name.capitalize(), {**config.defaults, **config.given})
        section = vars(config)[self._name] = self._kind(**values)
        return section


@dataclasses.dataclass(frozen=True, eq=False)
class RunConfig:
    """Settings by their gin names, in two layers above the sections' own defaults."""

    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # By gin files and flags.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    for_slice: frozenset[str] = frozenset()  # Those that were chosen to suit a TPU slice.

    model = _Section(ModelConfig)
    data = _Section(DataConfig)
    objective = _Section(ObjectiveConfig)
    training = _Section(TrainingConfig)
    optimizer = _Section(OptimizerConfig)
    lora = _Section(LoraConfig)
    calibration = _Section(CalibrationConfig)
    step = _Section(StepConfig)
    checkpoints = _Section(CheckpointsConfig)
    hardware = _Section(HardwareConfig)
    mesh = _Section(MeshConfig)
    compute = _Section(ComputeConfig)
    decoding = _Section(DecodingConfig)

    @property
    def bound(self) -> Collection[str]:
        return self.given.keys()

    @property
    def validates_support(self) -> bool:
        """A checker that nothing else would use is for validation."""
        training = self.training
        names = training.best_score.rpartition("/")[2], self.calibration.rank_by
        return SUPPORT in names or (training.checker is not None and not training.drop_unsupported)

    @property
    def checks(self) -> bool:
        return self.validates_support or self.training.drop_unsupported

    def values(self) -> dict[str, Any]:
        """Every setting by its gin name, as JSON would give it back."""
        values = {
            f"{section}.{name}": value
            for section in SECTIONS
            for name, value in dataclasses.asdict(getattr(self, section.lower())).items()
        }
        return json.loads(json.dumps(values))

    def with_defaults(self, values: Mapping[str, Any]) -> "RunConfig":
        """Lays them over the defaults so far, and under what was given."""
        return dataclasses.replace(self, defaults={**self.defaults, **values})

    def with_values(self, values: Mapping[str, Any]) -> "RunConfig":
        """Takes them all, bound or not."""
        bound = {key: value for key, value in values.items() if key in self.given}
        return self.with_defaults(values).with_bound(bound)

    def with_bound(self, values: Mapping[str, Any]) -> "RunConfig":
        """As if the user had given the values."""
        return dataclasses.replace(self, given={**self.given, **values})

    def given_decoding(self) -> dict[str, Any]:
        return in_section("Decoding", self.given)

    def to_gin(self) -> str:
        def line(key: str, value: Any) -> str:
            # Replayed on another slice, the file should get that slice's choice.
            return f"{'# For this slice: ' * (key in self.for_slice)}{key} = {value!r}\n"

        sections = itertools.groupby(self.values().items(), lambda item: item[0].split(".")[0])
        return "\n".join("".join(itertools.starmap(line, items)) for _, items in sections)


def default_values() -> dict[str, Any]:
    return RunConfig().values()


def in_section(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    own = (key for key in values if key.startswith(f"{name}."))
    return {key.partition(".")[2]: values[key] for key in own}


def section_values(name: str, section: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(section).items()}
