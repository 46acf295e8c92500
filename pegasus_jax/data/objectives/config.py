"""What a pre-training objective can vary."""

import dataclasses
from typing import Literal

from pegasus_jax.errors import require

Strategy = Literal["random", "lead", "ind_orig", "ind_uniq", "seq_orig", "seq_uniq"]


@dataclasses.dataclass(frozen=True)
class ObjectiveConfig:
    strategy: Strategy | None = "ind_orig"  # None: no gaps, masked tokens alone.
    gap_ratio: float = 0.3
    gap_ratio_range: tuple[float, float] | None = None  # If set, each example draws its ratio.
    score_noise: float = 0.0  # Each score is multiplied by U(1 - noise, 1 + noise).
    unmasked_share: float = 0.0  # The chance that a chosen sentence also stays in the input.
    stop_list: bool = False
    long_documents: Literal["cut", "window"] = "cut"
    mlm_rate: float = 0.0

    def __post_init__(self) -> None:
        require(
            0 < self.gap_ratio < 1,
            f"Objective.gap_ratio (--gap-ratio) is {self.gap_ratio}. "
            "Give a share between 0 and 1, such as 0.3.",
        )
        low, high = self.gap_ratio_range or (0.5, 0.5)
        require(
            0 < low <= high < 1,
            f"Objective.gap_ratio_range is {self.gap_ratio_range}. Give a lower and a higher "
            "share, such as (0.15, 0.45), or None for a fixed ratio.",
        )
        for name in ("score_noise", "unmasked_share", "mlm_rate"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"Objective.{name} is {value}. Give a share from 0 to 1.")
        require(
            self.strategy is not None or self.mlm_rate > 0,
            "The objective has nothing to predict. Set Objective.strategy or Objective.mlm_rate.",
        )
