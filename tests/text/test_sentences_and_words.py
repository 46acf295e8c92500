import itertools
import random
import string

import pytest
from rouge_score import tokenize

from pegasus_jax.errors import UserError
from pegasus_jax.text import words
from pegasus_jax.text.sentences import split_sentences
from tests.texts import read_rows, sentence


def texts(text, language="en"):
    return [each.text for each in split_sentences(text, language)]


def test_abbreviations_and_numbers_do_not_end_a_sentence():
    assert texts("Dr. Lee paid $3.50 in the U.S. on Monday. She left.") == [
        "Dr. Lee paid $3.50 in the U.S. on Monday.",
        "She left.",
    ]


def test_chinese_sentences_have_nothing_between_them():
    assert split_sentences("今天下雨。明天天晴。后天下雨。") == [
        (" ", "今天下雨。"),
        ("", "明天天晴。"),
        ("", "后天下雨。"),
    ]


def test_german_abbreviations_hold_in_german():
    text = "Die Größe bzw. Länge ist ca. drei Meter. Das passt."
    assert texts(text, "de") == ["Die Größe bzw. Länge ist ca. drei Meter.", "Das passt."]
    assert len(texts(text, "en")) > 2


def test_newlines_between_sentences_are_kept():
    split = split_sentences("\n One ends.  Two ends. \r\n\r\nThree ends.\n")
    assert split == [(" ", "One ends."), (" ", "Two ends."), ("\n\n", "Three ends.")]


def test_long_texts_split_as_short_ones_do():
    rng = random.Random(0)
    sentences = [sentence(rng) for _ in range(5000)]
    sentences.insert(2000, "Word " + "word " * 30_000 + "end.")
    assert texts(" ".join(sentences)) == sentences


def test_golden_rules(real_data):
    rules = read_rows(real_data / "sentences" / "golden_rules_en.jsonl.gz")
    assert sum(texts(rule["text"]) == rule["sentences"] for rule in rules) >= 40


def test_boundaries_on_english_web_text(real_data):
    def ends(sentences):
        return set(itertools.accumulate(len("".join(each.split())) for each in sentences))

    right = found = true = 0
    for row in read_rows(real_data / "sentences" / "ud_ewt_dev.jsonl.gz"):
        # A paragraph's last boundary is given, so it does not count.
        ours, theirs = ends(texts(row["text"])[:-1]), ends(row["sentences"][:-1])
        right, found, true = right + len(ours & theirs), found + len(ours), true + len(theirs)
    assert 2 * right / (found + true) >= 0.865


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Die Größe, 3.5!", ["die", "größe", "3", "5"]),
        ("Gro\u0308ße", ["größe"]),
        ("今天GPU下雨。", ["今", "天", "gpu", "下", "雨"]),
        ("यह घर है।", ["यह", "घर", "है"]),
        ("Привет, мир", ["привет", "мир"]),
    ],
)
def test_words_in_any_script(text, expected):
    assert words.split_words(text) == expected


def test_ascii_words_are_those_of_rouge_score_on_both_paths():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(string.printable, k=40))
        expected = tokenize.tokenize(text, None)
        assert words.split_words(text) == expected
        assert words.split_words(text + "—") == expected


def test_language_codes():
    assert words.language_code("DE-at") == "de"
    with pytest.raises(UserError, match="ISO 639"):
        words.language_code("German")
    assert "und" in words.stop_words("de")
    with pytest.raises(UserError, match="no stop list"):
        words.stop_words("xx")
