"""Corpus BLEU through sacrebleu."""

from collections.abc import Sequence

import regex
import sacrebleu

from pegasus_jax.text.words import UNSPACED, language_code

# Those that need no download. sacrebleu's default splits on spaces and ASCII punctuation only.
_TOKENIZERS = {"en": "13a", "zh": "zh"} | dict.fromkeys(("ja", "km", "lo", "my", "th"), "char")
_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED}\p{{M}}*")


def corpus_bleu(
    predictions: Sequence[str], references: Sequence[str], language: str = "en"
) -> tuple[float, str]:
    """The score from 0 to 100, and sacrebleu's signature of how it was computed."""
    tokenizer, note = _TOKENIZERS.get(language_code(language), "intl"), ""
    if tokenizer == "intl" and any(map(_UNSPACED_CHARACTER.search, (*predictions, *references))):
        # It would take a whole clause of Chinese for one word.
        predictions, references = (
            [_UNSPACED_CHARACTER.sub(r" \g<0> ", text) for text in texts]
            for texts in (predictions, references)
        )
        note = "|unspaced:char"
    # Without `force`, it complains of data that ends its sentences in " .", as CNN/DailyMail does.
    metric = sacrebleu.BLEU(tokenize=tokenizer, force=True)
    result = metric.corpus_score(list(predictions), [list(references)])
    return result.score, f"{metric.get_signature()}{note}"
