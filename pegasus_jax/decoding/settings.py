"""Decoding settings as a compiled function takes them."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.text.ids import IdLayout

_COMPILED_IN = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """Only sizes, and which steps there are, need a program of their own. The rest is data."""

    beam_size: int = dataclasses.field(metadata=_COMPILED_IN)
    n_best: int = dataclasses.field(metadata=_COMPILED_IN)
    max_length: int = dataclasses.field(metadata=_COMPILED_IN)
    no_repeat_ngram_size: int = dataclasses.field(metadata=_COMPILED_IN)
    top_k: int = dataclasses.field(metadata=_COMPILED_IN)
    is_paper: bool = dataclasses.field(metadata=_COMPILED_IN)
    # None leaves the step out.
    temperature: Any
    top_p: Any
    repetition_penalty: Any
    diversity: Any
    alpha: Any
    min_length: Any
    max_sentences: Any  # 0: all. It applies to the text.
    beyond_input: Any  # By how much min_length may exceed the length of a document's input.
    force_start: Any
    force_end: Any
    stops_early: Any
    stops_exactly: Any
    seed: Any

    @classmethod
    def of(cls, config: DecodingConfig, n_best: int = 1, prefix_length: int | None = None) -> Self:
        """With the ids of the inputs' prefix counted, min_length gives way to a short document."""

        def unless(number: float, off: float) -> np.float32 | None:
            return None if number == off else np.float32(min(max(number, 1e-30), 1e30))

        config.check_n_best(n_best)
        is_paper = config.length_penalty == "paper"
        return cls(
            beam_size=config.beam_size,
            n_best=n_best,
            max_length=config.length_limit,
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            top_k=config.top_k,
            is_paper=is_paper,
            temperature=unless(config.temperature, 0),
            top_p=unless(config.top_p, 1),
            repetition_penalty=unless(config.repetition_penalty, 1),
            diversity=unless(config.diversity, 0),
            alpha=np.float32(config.alpha),
            min_length=np.int32(config.min_length),
            max_sentences=np.int32(min(config.max_sentences or 0, config.length_limit)),
            beyond_input=np.int32(config.min_length if prefix_length is None else -prefix_length),
            force_start=np.bool_(config.force_start),
            force_end=np.bool_(config.force_end),
            stops_early=np.bool_(not is_paper and config.early_stopping is True),
            stops_exactly=np.bool_(is_paper or config.early_stopping == "never"),
            seed=np.uint32(config.seed),
        )

    @property
    def width(self) -> int:
        """How many summaries of a document are written side by side."""
        return max(self.beam_size, self.n_best)

    @property
    def most_slots(self) -> int:
        return self.width * self.max_length


def check_decoding(config: DecodingConfig, model: ModelConfig, ids: IdLayout) -> None:
    """Refuses settings that this model and vocabulary cannot follow."""
    model.check_length("--min-length", config.min_length)
    model.check_length("--max-length", config.max_length or 1)
    require(
        bool(ids.opening) or not config.force_start,
        "--force-start writes BART's <s> first, and this vocabulary has no such token. Leave it "
        "out.",
    )
    pieces = model.vocab_size - ids.first_written
    require(
        not config.no_repeat_ngram_size or config.min_length <= pieces + 1,
        f"With n-grams blocked, the vocabulary's {pieces} pieces could run out before "
        f"--min-length {config.min_length}. Lower that, or give --no-repeat-ngram-size 0.",
    )
