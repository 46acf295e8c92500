"""What a pre-training objective can vary."""

import dataclasses
from typing import Literal, get_args

from pegasus_jax.errors import require

Strategy = Literal[
    "random", "lead", "ind_orig", "ind_uniq", "seq_orig", "seq_uniq", "span_corruption"
]


@dataclasses.dataclass(frozen=True)
class ObjectiveConfig:
    strategy: Strategy | None = "ind_orig"  # None: no gaps, masked tokens alone.
    gap_ratio: float | tuple[float, float] = 0.3  # From a range, each example draws its own.
    score_noise: float = 0.0  # Each score is multiplied by U(1 - noise, 1 + noise).
    unmasked_share: float = 0.0  # The chance that a chosen sentence also stays in the input.
    stop_list: bool = False
    long_documents: Literal["cut", "window"] = "cut"
    mlm_rate: float = 0.0
    min_characters: int = 0  # Shorter documents are dropped.

    def __post_init__(self) -> None:
        kinds = {"strategy": (*get_args(Strategy), None), "long_documents": ("cut", "window")}
        for name, choices in kinds.items():
            value = getattr(self, name)
            require(value in choices, f"Objective.{name} is {value!r}. Choose from {choices}.")
        ratio = self.gap_ratio
        low, high = ratio if isinstance(ratio, tuple) else (ratio, ratio)
        require(
            0 < low <= high < 1,
            f"Objective.gap_ratio (--gap-ratio) is {ratio}. Give a share between 0 and 1, such as "
            "0.3, or in gin a range, such as (0.15, 0.45).",
        )
        for name in ("score_noise", "unmasked_share", "mlm_rate"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"Objective.{name} is {value}. Give a share from 0 to 1.")
        require(
            self.min_characters >= 0,
            f"Objective.min_characters is {self.min_characters}. Give 0 or more.",
        )
        require(
            self.strategy is not None or self.mlm_rate > 0,
            "The objective has nothing to predict. Set Objective.strategy or Objective.mlm_rate.",
        )
        for name in ("score_noise", "unmasked_share", "stop_list", "mlm_rate"):
            require(
                not (self.hides_spans and getattr(self, name)),
                f"Objective.{name} does not apply to span corruption. Remove that setting, or "
                "choose another --objective.",
            )
        require(
            not (self.hides_spans and isinstance(ratio, tuple)),
            f"Objective.gap_ratio is the range {ratio}, but span corruption hides a fixed share "
            "of the tokens. Give one number, such as 0.15.",
        )

    @property
    def hides_spans(self) -> bool:
        """Whether the gaps are spans of tokens, where otherwise they are sentences."""
        return self.strategy == "span_corruption"
