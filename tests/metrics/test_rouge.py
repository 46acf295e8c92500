import random
import re
import statistics

import pytest
from rouge_score import rouge_scorer

from pegasus_jax import UserError, score
from pegasus_jax.metrics.rouge import ROUGE_TYPES, f1_per_example
from tests.texts import documents, read_rows


def test_equals_rouge_score_with_stemming():
    predictions = [text.replace("finds", "finding") for text in documents(30, seed=1)]
    references = documents(30, seed=2)
    ours = score(predictions, references)
    scorer = rouge_scorer.RougeScorer(list(ours), use_stemmer=True)
    theirs = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    assert ours == {name: 100 * statistics.fmean(s[name].fmeasure for s in theirs) for name in ours}


def assert_identical(predictions, references):
    scorer = rouge_scorer.RougeScorer(ROUGE_TYPES, use_stemmer=True)
    theirs = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    expected = {name: [each[name].fmeasure for each in theirs] for name in ROUGE_TYPES}
    assert f1_per_example(predictions, references) == expected


def test_every_value_is_identical_where_many_subsequences_tie():
    rng = random.Random(0)
    shared = ["a", "b", "c", "Runs", "running,", "İK", "café", "x-1", "\n", "\n", "\r", "?"]

    def texts(own):
        return [" ".join(rng.choices([*shared, *own], k=rng.randrange(25))) for _ in range(3000)]

    assert_identical(texts(["p", "q", "q"]), texts(["r", "s", "s"]))


def test_every_value_is_identical_on_news(real_data):
    rows = read_rows(real_data / "pairs" / "cnn_dailymail_test.jsonl.gz")
    assert_identical(
        [row["document"][:400].replace(". ", ".\n") for row in rows],
        [row["summary"].replace(". ", ".\n") for row in rows],
    )


def test_swapped_lines():
    scores = score(["dogs eat bones\ncats chase mice"], ["cats chase mice\ndogs eat bones"])
    assert scores == pytest.approx({"rouge1": 100, "rouge2": 80, "rougeL": 50, "rougeLsum": 100})


@pytest.mark.parametrize(("text", "language"), [("यह घर बड़ा है", "hi"), ("今天下雨", "zh")])
def test_other_languages_keep_their_letters(text, language, caplog):
    assert set(score([text], [text], language).values()) == {100}
    assert set(score([text], [text], "und").values()) == {100}
    assert not caplog.text
    assert set(score([text], [text]).values()) == {0}
    assert "--language" in caplog.text


def test_hindi_words_differ_by_their_marks_and_chinese_counts_characters():
    assert score(["दिल घर"], ["दाल घर"], "hi")["rouge1"] == 50
    scores = score(["今天下雨"], ["明天下雨"], "zh")
    assert (scores["rouge1"], scores["rouge2"]) == pytest.approx((75, 200 / 3))


def test_typographic_punctuation_is_no_lost_letter(caplog):
    assert score(["“It’s £5” — he said"], ["it s 5 he said"])["rouge2"] == 100
    assert not caplog.text


def test_spelled_special_tokens_are_named(caplog):
    score(["<pad>a<n>b</s>"], ["a b"])
    assert re.findall(r"hold (\S+),", caplog.text) == ["<n>", "</s>", "<pad>"]


@pytest.mark.parametrize(
    "arguments",
    [(["a"], []), ([], []), ("a b", "a c"), ([None], ["a"]), (["a " * 5001], ["a " * 5000])],
)
def test_mismatched_input_is_refused(arguments):
    with pytest.raises(UserError):
        score(*arguments)


def test_known_value_of_first_sentences(real_data):
    rows = read_rows(real_data / "aeslc" / "test.jsonl.gz")
    leads = [re.split(r"(?<=[.!?])\s", row["email_body"].strip())[0] for row in rows]
    scores = score(leads, [row["subject_line"] for row in rows])
    assert list(scores.values())[:3] == pytest.approx([15.24, 6.55, 13.96], abs=5e-3)
