import statistics

import pytest
from rouge_score import rouge_scorer

from pegasus_jax import UserError, score
from tests.texts import documents, read_rows


def test_equals_rouge_score_with_stemming():
    predictions = [text.replace("finds", "finding") for text in documents(30, seed=1)]
    references = documents(30, seed=2)
    ours = score(predictions, references)
    scorer = rouge_scorer.RougeScorer(list(ours), use_stemmer=True)
    theirs = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
    assert ours == {name: 100 * statistics.fmean(s[name].fmeasure for s in theirs) for name in ours}


def test_swapped_lines():
    scores = score(["dogs eat bones\ncats chase mice"], ["cats chase mice\ndogs eat bones"])
    assert scores == pytest.approx({"rouge1": 100, "rouge2": 80, "rougeL": 50, "rougeLsum": 100})


@pytest.mark.parametrize(("text", "language"), [("यह घर बड़ा है", "hi"), ("今天下雨", "zh")])
def test_other_languages_keep_their_letters(text, language):
    assert set(score([text], [text], language).values()) == {100}


def test_known_values(real_data):
    rows = read_rows(real_data / "scored" / "simcls_xsum_test.jsonl.gz")
    scores = score([row["prediction"] for row in rows], [row["reference"] for row in rows])
    measured = [scores[name] for name in ("rouge1", "rouge2", "rougeL")]
    assert measured == pytest.approx([47.379, 24.499, 39.305], abs=5e-4)


@pytest.mark.parametrize("arguments", [(["a"], []), ([], []), ("a b", "a c")])
def test_mismatched_input_is_refused(arguments):
    with pytest.raises(UserError):
        score(*arguments)
