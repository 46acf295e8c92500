"""Corpus BLEU through sacrebleu."""

from collections.abc import Sequence

import sacrebleu

from pegasus_jax.text.words import language_code

# Those that need no download. sacrebleu's default splits on spaces and ASCII punctuation only.
_TOKENIZERS = {"en": "13a", "zh": "zh"} | dict.fromkeys(("ja", "km", "lo", "my", "th"), "char")


def corpus_bleu(
    predictions: Sequence[str], references: Sequence[str], language: str = "en"
) -> tuple[float, str]:
    """The score from 0 to 100, and sacrebleu's signature of how it was computed."""
    # Without `force`, it complains of data that ends its sentences in " .", as CNN/DailyMail does.
    metric = sacrebleu.BLEU(tokenize=_TOKENIZERS.get(language_code(language), "intl"), force=True)
    result = metric.corpus_score(list(predictions), [list(references)])
    return result.score, str(metric.get_signature())
