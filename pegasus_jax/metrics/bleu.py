"""Corpus BLEU through sacrebleu."""

import itertools
import unicodedata
from collections.abc import Collection

import numpy as np
import regex
import sacrebleu

from pegasus_jax.metrics.rouge import Reference, alternatives, each_reference
from pegasus_jax.text.words import UNSPACED, language_code

# Those that need no download. sacrebleu's default splits on spaces and ASCII punctuation only.
_TOKENIZERS = {"en": "13a", "zh": "zh"} | dict.fromkeys(("ja", "km", "lo", "my", "th"), "char")
_UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED}\p{{M}}*")


def corpus_bleu(
    predictions: Collection[str], references: Collection[Reference], language: str = "en"
) -> tuple[float, str]:
    """The score from 0 to 100, and sacrebleu's signature of how it was computed."""
    counts_NK, signature = counts_per_example(predictions, references, language)
    return bleu_of(counts_NK.sum(0)), signature


def counts_per_example(
    predictions: Collection[str], references: Collection[Reference], language: str
) -> tuple[np.ndarray, str]:
    tokenizer, note = _TOKENIZERS.get(language_code(language), "intl"), ""
    # Without `force`, it complains of data that ends its sentences in " .", as CNN/DailyMail does.
    metric = sacrebleu.BLEU(tokenize=tokenizer, force=True)
    texts = itertools.chain(predictions, each_reference(references))
    if tokenizer == "intl" and any(map(_UNSPACED_CHARACTER.search, texts)):
        note = "|unspaced:char"  # It would take a whole clause of Chinese for one word.

    def spelled(text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text)  # sacrebleu compares code points.
        return [_UNSPACED_CHARACTER.sub(r" \g<0> ", text) if note else text]

    counts_NK, numbers = np.zeros((len(predictions), 10), int), set()
    for counts, ours, theirs in zip(counts_NK, predictions, references, strict=True):
        found = metric.corpus_score(spelled(ours), list(map(spelled, alternatives(theirs))))
        counts[:] = [*found.counts, *found.totals, found.sys_len, found.ref_len]
        numbers.add(metric.num_refs)
    metric.num_refs = numbers.pop() if len(numbers) == 1 else -1  # Its sign for "it varies".
    return counts_NK, f"{metric.get_signature()}{note}"


def bleu_of(counts_K: np.ndarray) -> float:
    *ngrams, ours_long, theirs_long = counts_K.tolist()
    return sacrebleu.BLEU.compute_bleu(ngrams[:4], ngrams[4:], ours_long, theirs_long, "exp").score
