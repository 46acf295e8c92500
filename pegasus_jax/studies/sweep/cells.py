"""A cell of the table, and every stage that it may come to need."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pegasus_jax.errors import require
from pegasus_jax.studies.sweep.stages import Stage
from pegasus_jax.studies.sweep.study import Size

Choice = dict[str, Any]
_CHOSEN = ("Optimizer.", "Step.", "Training.", "Decoding.", "Data.input_length", "Data.pack")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One combination of Stage.choices."""

    choice: Choice
    validation: Stage  # Of the first seed.
    tests: tuple[Stage, ...]  # One for each distinct model.


@dataclasses.dataclass(frozen=True)
class Cell:
    arm: str
    task: str
    size: Size
    trials: Sequence[Sequence[Trial]]  # By training choice, then by decoding choice.
    why_empty: str = ""


def combinations(choices: Mapping[str, Sequence[Any]], *, of_decoding: bool) -> list[Choice]:
    for name, values in choices.items():
        require(
            name.startswith(_CHOSEN) and name not in ("Step.seed", "Training.init_from"),
            f"Stage.choices cannot choose {name}. It takes Data.input_length, Data.pack and "
            "settings of Optimizer, Step, Training and Decoding, but no seed or checkpoint.",
        )
        require(bool(values), f"Stage.choices has no values for {name}. List one or more.")
    names = [name for name in choices if name.startswith("Decoding.") == of_decoding]
    grid = itertools.product(*(choices[name] for name in names))
    return [dict(zip(names, values, strict=True)) for values in grid]


def describe(choice: Choice) -> str:
    return ", ".join(f"{name.partition('.')[2]} {value}" for name, value in choice.items())
