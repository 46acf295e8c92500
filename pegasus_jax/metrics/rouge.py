"""ROUGE F1 through rouge-score."""

import functools
import statistics
from collections.abc import Sequence

from nltk.stem import porter
from rouge_score import rouge_scorer, tokenize, tokenizers

from pegasus_jax.errors import require
from pegasus_jax.text.words import language_code, split_words

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


class _EnglishTokenizer(tokenizers.Tokenizer):
    """rouge-score's stemming tokenizer, with each word stemmed once."""

    def __init__(self) -> None:
        self.stem = functools.lru_cache(maxsize=1 << 18)(porter.PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        return tokenize.tokenize(text, stemmer=self)


class _UnicodeTokenizer(tokenizers.Tokenizer):
    def tokenize(self, text: str) -> list[str]:
        return split_words(text)


def score(
    predictions: Sequence[str], references: Sequence[str], language: str = "en"
) -> dict[str, float]:
    """Mean ROUGE-1, -2, -L and -Lsum F1, from 0 to 100.

    English is scored as in the paper: stemmed, on the letters a to z and digits. Other
    languages keep every letter and are not stemmed. ROUGE-Lsum takes lines as sentences.
    """
    require(
        not isinstance(predictions, str) and not isinstance(references, str),
        "score() takes lists of texts. Put a single prediction and reference in lists.",
    )
    require(
        len(predictions) == len(references),
        f"There are {len(predictions)} predictions for {len(references)} references. "
        "Give one of each per example.",
    )
    require(len(references) > 0, "There is nothing to score. Give at least one example.")
    tokenizer = _EnglishTokenizer() if language_code(language) == "en" else _UnicodeTokenizer()
    scorer = rouge_scorer.RougeScorer(ROUGE_TYPES, tokenizer=tokenizer)
    scores = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    return {
        name: 100 * statistics.fmean(example[name].fmeasure for example in scores)
        for name in ROUGE_TYPES
    }
