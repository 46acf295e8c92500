"""What a checker finds in a summary. Imports without JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

DEFAULT_CHECKER = "lytang/MiniCheck-Flan-T5-Large"
DOUBTFUL_BELOW = 0.5


@dataclasses.dataclass(frozen=True)
class CheckedSentence:
    text: str
    support: float  # The probability that the document supports it.
    evidence: str  # The document's passage that bears on it most.
    doubtful: bool


@dataclasses.dataclass(frozen=True)
class Check:
    support: float  # That of its least supported sentence. An empty summary has none.
    sentences: tuple[CheckedSentence, ...]

    @classmethod
    def from_json(cls, facts: Mapping[str, Any]) -> "Check":
        return cls(facts["support"], tuple(CheckedSentence(**x) for x in facts["sentences"]))

    @property
    def is_doubtful(self) -> bool:
        return self.support < DOUBTFUL_BELOW
