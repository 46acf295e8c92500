import random

import numpy as np
import pytest
import sacrebleu

from pegasus_jax.metrics import style
from pegasus_jax.metrics.bleu import corpus_bleu
from pegasus_jax.metrics.intervals import mean_interval
from tests.texts import documents


def brute_force_fragments(summary, document):
    """Words are single characters, so that `in` finds a run."""
    found, start = [], 0
    while start < len(summary):
        length = max(n for n in range(len(summary) - start + 1) if summary[start:][:n] in document)
        found += [(start, document.find(summary[start:][:length]), length)] * (length > 0)
        start += max(1, length)
    return found


def test_copying_equals_brute_force():
    rng = random.Random(0)
    for _ in range(1000):
        summary = "".join(rng.choices("aabbcx", k=rng.randrange(12)))
        document = "".join(rng.choices("aabbc", k=rng.randrange(30)))
        expected = brute_force_fragments(summary, document)
        matches = style.longest_matches(summary, document)
        assert style.fragments(matches) == expected
        per_word = [length for _, _, length in expected for _ in range(length)]
        words = max(1, len(summary))
        assert style.coverage_and_density(matches) == (
            len(per_word) / words,
            sum(per_word) / words,
        )
        for n in (1, 2, 4):
            grams = [summary[at : at + n] for at in range(len(summary) - n + 1)]
            novel = sum(gram not in document for gram in grams)
            assert style.novel_ngrams(matches, n) == (novel, len(grams))


def test_style_of_a_worked_case():
    summaries = ["Cats chase mice, and birds.", "go on go on go", " ", "birds sing"]
    facts = style.describe(summaries, ["Cats chase mice. Birds sing."] * 4)
    assert facts == pytest.approx(
        {
            "length": 12 / 4,
            "repetition": 25,
            "empty": 25,
            "coverage": (4 / 5 + 0 + 0 + 1) / 4,
            "density": ((9 + 1) / 5 + 0 + 0 + 2) / 4,
            "novel_1grams": 100 * 6 / 12,
            "novel_2grams": 100 * 6 / 9,
            "novel_3grams": 100 * 5 / 6,
            "novel_4grams": 100,
            "unsupported_facts": 0,
        }
    )


def test_bleu_is_sacrebleus():
    predictions, references = [*documents(30, seed=1), ""], documents(31, seed=2)
    expected = sacrebleu.corpus_bleu(predictions, [references]).score
    assert corpus_bleu(predictions, references)[0] == expected > 1


@pytest.mark.parametrize(
    ("text", "language"), [("यह घर बहुत बड़ा है।", "hi"), ("今天下雨了", "zh"), ("あめがふる", "ja")]
)
def test_bleu_of_identical_texts_in_other_scripts(text, language):
    assert corpus_bleu([text], [text], language)[0] == pytest.approx(100)
    assert corpus_bleu([text], [text], "und")[0] == pytest.approx(100)


def test_bleu_for_any_language_counts_chinese_as_sacrebleu_does_and_says_so():
    prediction, reference = "今天下雨 cats run 明天天晴", "今天下雨了 cats run 后天天晴"
    value, signature = corpus_bleu([prediction], [reference], "und")
    assert 0 < value == sacrebleu.corpus_bleu([prediction], [[reference]], tokenize="zh").score < 99
    assert signature.endswith("|unspaced:char")


def test_the_interval_is_seeded_and_as_wide_as_theory_says():
    values = np.random.default_rng(0).uniform(size=2000)
    low, high = mean_interval(values)
    margin = 1.96 * values.std() / len(values) ** 0.5
    # Within what 1,000 resamples leave to chance. A 90% interval would be 16% narrower.
    assert high - low == pytest.approx(2 * margin, rel=0.08)
    assert (high + low) / 2 == pytest.approx(values.mean(), abs=0.1 * margin)
    assert mean_interval(values) == (low, high)


def test_intervals_without_spread():
    assert mean_interval([0.5]) is None
    assert mean_interval([0.5, 0.5]) == (0.5, 0.5)
