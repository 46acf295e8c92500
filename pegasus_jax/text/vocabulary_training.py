"""Trains a SentencePiece vocabulary, and measures what one loses."""

import collections
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Literal

import sentencepiece

from pegasus_jax.errors import UserError, require
from pegasus_jax.text.ids import UNKNOWN_ID
from pegasus_jax.text.vocabulary import Vocabulary

# The trainer skips long lines, so texts go to it in passages, cut at a space where there is one.
_PASSAGE = re.compile(r".{1,1000}(?: |\Z)|.{1,1000}", re.DOTALL)
_THREADS = 8  # Fixed, because the order of floating-point sums can change the pieces.


def train_vocabulary(
    texts: Sequence[str],
    size: int,
    kind: Literal["unigram", "bpe"] = "unigram",
    *,
    lowercase: bool = False,
    exact_size: bool = True,
) -> Vocabulary:
    """A vocabulary of `size` pieces, or of fewer if the text is short and `exact_size` is off."""
    require(size >= 8, f"A vocabulary of {size} pieces is too small. Raise --size.")
    require(any(text.strip() for text in texts), "The data holds no text to learn pieces from.")
    # Each only once: the trainer's time grows with the square of a repeated stretch's length.
    passages = dict.fromkeys(passage for text in texts for passage in _PASSAGE.findall(text))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(passage.replace("\n", "<n>") for passage in passages),
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=exact_size,
            normalization_rule_name="nmt_nfkc_cf" if lowercase else "nmt_nfkc",
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            user_defined_symbols=["<n>"],
            character_coverage=0.99995,
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if limit := re.search(r"too high.*<= (\d+)", str(error)):
            raise UserError(
                f"This text gives at most {limit[1]} pieces, not {size}. "
                "Lower --size, or add more text."
            ) from error
        if needed := re.search(r"smaller than required_chars.* vs (\d+)", str(error)):
            raise UserError(
                f"This text's characters alone need {needed[1]} pieces, not {size}. Raise --size."
            ) from error
        raise
    return Vocabulary(model.getvalue())


@dataclasses.dataclass(frozen=True)
class Coverage:
    tokens: int
    unknown_tokens: int
    lost_characters: list[tuple[str, int]]  # The commonest, with their counts.

    @property
    def unknown_rate(self) -> float:
        return self.unknown_tokens / max(1, self.tokens)


def measure_coverage(vocabulary: Vocabulary, texts: Sequence[str]) -> Coverage:
    tokens = unknown_tokens = 0
    lost: collections.Counter[str] = collections.Counter()
    for text, ids in zip(texts, vocabulary.encode_all(texts), strict=True):
        tokens += len(ids)
        if unknown := int((ids == UNKNOWN_ID).sum()):
            unknown_tokens += unknown
            lost.update(vocabulary.lost_characters(text))
    return Coverage(tokens, unknown_tokens, lost.most_common(10))
