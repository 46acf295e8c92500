"""What a checker finds in a summary. Imports without JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pegasus_jax.runtime.display import as_html, as_text

DEFAULT_CHECKER = "lytang/MiniCheck-Flan-T5-Large"
SUPPORT, FACTS = "support", "unsupported_facts"  # The names of two scores.
DOUBTFUL_BELOW = 0.5
_MOST_SHOWN = 50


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

    def _repr_html_(self) -> str:
        return CheckList([self])._repr_html_()


class CheckList(list[Check]):
    def _repr_html_(self) -> str:
        rows = [
            [str(number), x.text, as_text(x.support), "doubtful" * x.doubtful, x.evidence]
            for number, check in enumerate(self[:_MOST_SHOWN], 1)
            for x in check.sentences or [CheckedSentence("", 0.0, "", True)]
        ]
        more = [f"And {len(self) - _MOST_SHOWN:,} more."] * (len(self) > _MOST_SHOWN)
        return as_html([[["Summary", "Sentence", "Support", "", "Evidence"], *rows], *more])


@dataclasses.dataclass(frozen=True)
class Checked:
    """The checks of a set of summaries, and whose they are."""

    name: str
    digest: str
    checks: Sequence[Check]
