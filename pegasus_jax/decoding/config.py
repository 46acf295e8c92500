"""Decoding settings. Imports without JAX."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Literal

from pegasus_jax.errors import WrongArgument, require, suggest

LENGTH_PENALTIES = ("paper", "transformers")
_MOST_BEAMS, _MOST_TOKENS = 256, 16_384
_MOST_ALPHA = 8  # The penalty must fit float32.


@dataclasses.dataclass(frozen=True)
class DecodingConfig:
    """Both lengths count the generated tokens: the end id, but not the start.

    To write the same, Transformers needs this min_length, this max_length + 1, and as
    suppress_tokens the ids that we never write: PEGASUS's 0 and 2 to 104, or BART's pad.
    """

    beam_size: int = 1  # 1: greedy, or sampling.
    alpha: float = 0.8
    length_penalty: Literal["paper", "transformers"] = "paper"  # Also picks the search's rules.
    early_stopping: bool | Literal["never"] = False  # Transformers' meaning, for its rules.
    max_length: int | None = None
    min_length: int = 0
    max_sentences: int | None = None  # Of what is written, so many whole ones are kept.
    force_end: bool = False  # The token at max_length is the end id, and costs nothing.
    no_repeat_ngram_size: int = 0  # 0: off.
    temperature: float = 0.0  # 0: no sampling.
    top_k: int = 0  # 0: off.
    top_p: float = 1.0  # 1: off.
    seed: int = 0
    force_start: bool = False  # The first token is BART's <s>, and costs nothing.
    repetition_penalty: float = 1.0  # Above 1, a token that was written is less likely again.
    diversity: float = 0.0  # Taken off a token's log-probability for each other path that takes it.

    def __post_init__(self) -> None:
        def check(name: str, is_good: bool, remedy: str) -> None:
            require(is_good, f"Decoding.{name} is {getattr(self, name)!r}. Set it to {remedy}.")

        require(
            is_whole(self.beam_size, 1, _MOST_BEAMS),
            f"--beam-size is {self.beam_size!r}. Set it to 1 for greedy decoding, or to more, "
            f"up to {_MOST_BEAMS}.",
        )
        check(
            "alpha",
            _is_size(self.alpha) and self.alpha <= _MOST_ALPHA,
            f"between 0 and {_MOST_ALPHA}; the paper uses 0.6 to 0.9",
        )
        check(
            "length_penalty", self.length_penalty in LENGTH_PENALTIES, "'paper' or 'transformers'"
        )
        check(
            "early_stopping",
            isinstance(self.early_stopping, bool) or self.early_stopping == "never",
            "False, True or 'never'",
        )
        for name in ("force_start", "force_end"):
            check(name, isinstance(getattr(self, name), bool), "True or False")
        check(
            "repetition_penalty",
            _is_size(self.repetition_penalty) and 0.01 <= self.repetition_penalty <= 100,
            "1 for none, or between 0.01 and 100",
        )
        for name in ("min_length", "no_repeat_ngram_size", "top_k"):
            check(name, is_whole(getattr(self, name), 0), "a whole number, 0 or more")
        check("temperature", _is_size(self.temperature), "0 for no sampling, or to more")
        check("diversity", _is_size(self.diversity), "0 for none, or to more, such as 1")
        check("top_p", _is_size(self.top_p) and 0 < self.top_p <= 1, "above 0 and at most 1")
        check("seed", is_whole(self.seed, 0, 2**32 - 1), "a whole number from 0 to 2**32 - 1")
        if self.max_sentences is not None:
            check("max_sentences", is_whole(self.max_sentences, 1), "a whole number above 0")
        if self.max_length is not None:
            remedy = f"a whole number from 1 to {_MOST_TOKENS:,}"
            check("max_length", is_whole(self.max_length, 1, _MOST_TOKENS), remedy)
            require(
                self.min_length <= self.max_length,
                f"Decoding.min_length ({self.min_length}) is above Decoding.max_length "
                f"({self.max_length}). Lower the first or raise the second.",
            )
        require(
            self.beam_size == 1 or not self.temperature,
            f"Sampling (temperature {self.temperature}) does not go with a beam of "
            f"{self.beam_size}. Give --beam-size 1 to sample, or --temperature 0 to search.",
        )
        require(
            not self.diversity or (self.beam_size == 1 and not self.temperature),
            "--diversity is a search of its own, which goes with neither a beam nor sampling. "
            "Give --beam-size 1 and --temperature 0, or leave it out.",
        )

    @property
    def length_limit(self) -> int:
        """max_length, which by the time of decoding has its default from the target length."""
        if self.max_length is None:
            raise ValueError("decoding needs a DecodingConfig whose max_length is set")
        return self.max_length

    def check_n_best(self, n_best: int) -> None:
        require(
            is_whole(n_best, 1, _MOST_BEAMS),
            f"--n-best is {n_best!r}. Set it to a whole number from 1 to {_MOST_BEAMS}.",
        )
        require(
            n_best > 1 or not self.diversity,
            "--diversity sets the summaries of a document apart, and only one is asked for. Give "
            "`summarize` an --n-best of 2 or more, or leave it out.",
        )
        require(
            n_best <= self.beam_size or self.temperature > 0 or self.diversity > 0,
            f"--n-best {n_best} is more than a beam of {self.beam_size} finds. Give --beam-size "
            f"{n_best} or more, sample with --temperature, or set them apart with --diversity.",
        )

    def under(self, given: Mapping[str, Any]) -> "DecodingConfig":
        """With a user's settings on top. Those of its own that would clash with them give way."""
        require_settings(given)
        own = dict(vars(self))
        no_search = {"beam_size": 1, "temperature": 0.0, "diversity": 0.0}
        if any(given.get(name, off) != off for name, off in no_search.items()):
            own |= no_search
        if is_whole(most := given.get("max_length", 0), 1):
            own["min_length"] = min(self.min_length, most)
        if is_whole(least := given.get("min_length", 0), 1) and self.max_length:
            own["max_length"] = max(self.max_length, least)
        return DecodingConfig(**{**own, **given})

    def override(self, given: Mapping[str, Any]) -> "DecodingConfig":
        """As `under`, but a given setting that would do nothing is refused.

        A checkpoint's own may do nothing, so that one flag is enough to leave its way of decoding.
        """
        new, defaults = self.under(given), vars(DecodingConfig())
        sampling = (new.temperature > 0, "sampling. Add --temperature 1")
        uses = dict.fromkeys(("top_k", "top_p", "seed"), sampling)
        uses["early_stopping"] = (
            new.length_penalty == "transformers" and new.beam_size > 1,
            "Transformers' beam search. Add --length-penalty transformers and a --beam-size "
            "above 1",
        )
        for name, (is_used, use) in uses.items():
            require(
                is_used or name not in given or given[name] == defaults[name],
                f"--{name.replace('_', '-')} applies only to {use}, or leave it out.",
            )
        return new


def require_settings(names: Iterable[str]) -> None:
    known = vars(DecodingConfig())
    for name in names:
        if name not in known:
            raise WrongArgument(f"There is no setting {name!r}. {suggest(name, known)}")


def is_whole(value: Any, least: int, most: float = math.inf) -> bool:
    is_number = isinstance(value, Integral) and not isinstance(value, bool)
    return is_number and least <= value <= most


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf
