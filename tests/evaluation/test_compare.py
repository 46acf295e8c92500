import json
import random

import numpy as np
import pytest
import sacrebleu
import scipy.stats
from rouge_score.rouge_scorer import RougeScorer

from pegasus_jax.evaluation.comparison import compare
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.evaluation.scores import Predictions
from pegasus_jax.metrics import intervals
from tests.evaluation.test_score_and_report import TYPES, Page
from tests.texts import documents, write_rows

SOURCES = documents(40, seed=1)
REFERENCES = [text.partition(".")[0] for text in SOURCES]


def system(seed, kept=0.6):
    rng = random.Random(seed)
    return [
        " ".join(word if rng.random() < kept else rng.choice(["7", "so"]) for word in text.split())
        for text in REFERENCES
    ]


def rows_of(predictions):
    texts = zip(predictions, REFERENCES, SOURCES, strict=True)
    return [dict(zip(("prediction", "reference", "document"), each, strict=True)) for each in texts]


@pytest.fixture
def files(tmp_path):
    systems = system(0), system(1), system(2, kept=0.8)
    return [write_rows(tmp_path / f"{n}.jsonl", rows_of(x)) for n, x in enumerate(systems)]


def test_differences_intervals_and_p_values_are_scipys(files, command):
    found = command("compare", *files, "--json").json
    scorer = RougeScorer(TYPES, use_stemmer=True)
    systems = system(0), system(1), system(2, kept=0.8)
    scores = [list(map(scorer.score, REFERENCES, each)) for each in systems]
    values = {name: [[100 * x[name].fmeasure for x in own] for own in scores] for name in TYPES}
    values["unsupported_facts"] = [[100.0 * ("7" in text) for text in own] for own in systems]
    for name, (first, second, last) in values.items():
        test, ours = scipy.stats.ttest_rel(last, first), found[name]
        assert ours["difference"] == pytest.approx(np.mean(last) - np.mean(first))
        assert ours["p"] == pytest.approx(test.pvalue)
        assert ours["interval"] == pytest.approx(list(test.confidence_interval()))
        low, high = sorted([test.pvalue, scipy.stats.ttest_rel(second, first).pvalue])
        adjusted = sorted(each["adjusted_p"] for each in ours["against_first"].values())
        assert adjusted == pytest.approx([min(2 * low, 1), min(max(2 * low, high), 1)])
    bleu = [sacrebleu.corpus_bleu(each, [REFERENCES]).score for each in systems]
    assert found["bleu"]["difference"] == pytest.approx(bleu[2] - bleu[0])
    alone = command("score", files[2], "--json").json
    numbers = {name: x for name, x in alone.items() if isinstance(x, float)}
    assert {name: found[name]["scores"][files[2]] for name in numbers} == pytest.approx(numbers)
    assert f"{found['rouge1']['difference']:+.2f}" in command("compare", *files).out


def test_the_jackknife_of_a_mean_is_the_values_themselves():
    values = np.random.default_rng(0).normal(size=9)
    counts = np.stack([values, np.ones(9)], axis=1)
    np.testing.assert_allclose(intervals.pseudo_values(counts, lambda x: x[0] / x[1]), values)


@pytest.mark.slow
def test_one_in_twenty_pairs_of_equal_systems_differs_significantly():
    def given(seed):
        rows = [Prediction(at, **row) for at, row in enumerate(rows_of(system(seed)))]
        return Predictions(rows, "en")

    found = [compare({"a": given(2 * n), "b": given(2 * n + 1)}).as_json() for n in range(200)]
    for name in "rouge1", "rouge2", "bleu", "novel_2grams", "unsupported_facts":
        count = sum(each[name]["p"] < 0.05 for each in found)
        assert scipy.stats.binomtest(count, 200, 0.05).pvalue > 0.01, name


def test_files_are_joined_by_example_whatever_their_order_and_form(files, tmp_path, command):
    expected = command("compare", *files[:2], "--json").json["coverage"]["p"]
    both = zip(system(1), REFERENCES, strict=True)
    rows = [{"generated_summary": ours, "target": f"{theirs}\n"} for ours, theirs in both]
    other = write_rows(tmp_path / "other.jsonl", rows[::-1])
    assert command("compare", files[0], other, "--json").json["coverage"]["p"] == expected

    for seed in 0, 1:
        (tmp_path / f"{seed}.txt").write_text("\n".join(system(seed)))
    texts = tmp_path / "0.txt", tmp_path / "1.txt", "--references", files[0]
    assert command("compare", *texts, "--json").json["coverage"]["p"] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[1:], "0.jsonl has 1 example(s) that"),
        (lambda rows: rows + rows[:2], "other.jsonl has 2 example(s) that"),
        (lambda rows: [rows[0] | {"reference": "Else"}, *rows[1:]], repr(REFERENCES[0])),
        (lambda rows: [rows[0] | {"document": "Else"}, *rows[1:]], "and its document"),
    ],
)
def test_files_of_other_examples_are_refused(files, tmp_path, command, change, message):
    other = write_rows(tmp_path / "other.jsonl", change(rows_of(system(1))))
    assert message in command("compare", files[0], other, status=2).err


def test_one_system_is_refused(files, command):
    assert "two or more" in command("compare", files[0], status=2).err


@pytest.mark.medium
def test_the_pages_show_what_is_unsupported_and_text_stays_text(literal, tmp_path, command):
    harmful = "Their <script>alert(1)</script> {{ 7 }}"
    document = f"Acme will hire 400 staff. {harmful} makes pumps."
    texts = "Acme will hire 400 staff.", f"Acme will hire staff. {harmful} makes 900 pumps."
    rows = [{"prediction": x, "reference": texts[0], "document": document} for x in texts]
    names = [write_rows(tmp_path / f"<i>{n}.jsonl", [row]) for n, row in enumerate(rows)]
    titles = {"least supported": ["score", names[1]], "<i>0.jsonl has the": ["compare", *names]}
    for title, stage in titles.items():
        command(*stage, "--checker", literal.name, "--report", tmp_path / "page.html")
        page = Page(content := (tmp_path / "page.html").read_text())
        assert "script" not in page.tags
        assert f"30{harmful} makes 900 pumps.{harmful} makes pumps." in page.text
        assert '<span class="doubt"><b class="fact">900</b></span>' in content
        assert title in page.text
    lacking = write_rows(tmp_path / "a.jsonl", [{"prediction": "a", "reference": "b"}])
    assert "--input-field" in command("score", lacking, "--checker", literal.name, status=2).err


def test_references_in_another_file_are_joined_by_id_or_in_order(tmp_path, command):
    ours, gold = tmp_path / "ours.csv", tmp_path / "gold.jsonl"
    ours.write_text("id,summary\n7,a b\n8,c d\n")
    rows = [
        {"id": 8, "summary": "c d", "article": "c"},
        {"id": 7, "summary": "a b", "article": "a"},
    ]
    scores = command("score", ours, write_rows(gold, rows), "--json").json
    assert (scores["rouge1"], scores["coverage"]) == (100, 0.5)
    write_rows(gold, [{"id": 8, "summary": "c d"}, {"id": 9, "summary": "a b"}])
    assert "such as id '7'" in command("score", ours, gold, status=2).err

    (ours := tmp_path / "ours.txt").write_text("a b\n\ne f\n")
    (gold := tmp_path / "gold.txt").write_text("a b\nc d\ne f\n")
    assert command("score", ours, gold, "--json").json["rouge1"] == pytest.approx(200 / 3)
    assert "ours.txt, line 2: field 'text' is empty" in command("score", gold, ours, status=2).err
    gold.write_text("a b\n")
    assert "has 3 rows, and" in command("score", ours, gold, status=2).err


def test_several_references_count_as_in_rouge_score_and_sacrebleu(tmp_path, command):
    written, wanted = system(0), list(zip(system(1), system(2), strict=True))
    scorer = RougeScorer(TYPES, use_stemmer=True)
    best = list(map(scorer.score_multi, wanted, written))
    expected = {name: 100 * np.mean([each[name].fmeasure for each in best]) for name in TYPES}
    expected["bleu"] = sacrebleu.corpus_bleu(written, [system(1), system(2)]).score
    both = zip(written, wanted, strict=True)
    rows = [{"prediction": a, "references": b, "x": b[0], "y": b[1]} for a, b in both]
    file = write_rows(tmp_path / "a.jsonl", rows)
    as_text = [row | {"references": json.dumps(row["references"])} for row in rows]
    printed = write_rows(tmp_path / "b.jsonl", as_text)
    for name, texts in zip("pxy", (written, system(1), system(2)), strict=True):
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
    columns = [file, "--reference-field", "x", "--reference-field", "y"]
    for given in [file], [printed], columns, [tmp_path / f"{name}.txt" for name in "pxy"]:
        scores = command("score", *given, "--json").json
        assert {name: scores[name] for name in expected} == pytest.approx(expected)
        assert scores["method"]["references"] == "the best of up to 2"


def test_rows_without_an_id_are_joined_by_what_both_files_have(files, tmp_path, command):
    expected = command("score", files[0], "--json").json["rouge1"]
    for kept in "reference", "document":
        rows = [{key: x[key].upper() for key in ("prediction", kept)} for x in rows_of(system(0))]
        ours = write_rows(tmp_path / "ours.jsonl", rows[::-1])
        assert command("score", ours, files[1], "--json").json["rouge1"] == pytest.approx(expected)
    rows = [{"id": None if at == 1 else at, "summary": "a"} for at in range(3)]
    gaps = write_rows(tmp_path / "gaps.jsonl", rows)
    assert "Row 2 of" in command("score", gaps, gaps, status=2).err
    assert "Check --input-field" in command("score", files[0], "--input-field", "no", status=2).err

    for folder, texts in ("ours", ["a\nb", "c"]), ("gold", ["a b", "c"]):
        (tmp_path / folder).mkdir()
        for name, text in zip("12", texts, strict=True):
            (tmp_path / folder / f"{name}.txt").write_text(text)
    scores = command("score", tmp_path / "ours", tmp_path / "gold", "--json").json
    assert (scores["examples"], scores["rouge1"]) == (2, 100)


def test_equal_references_are_told_apart_by_their_index(tmp_path, command):
    rows = [{"index": at, "prediction": x, "reference": "same"} for at, x in enumerate("abc")]
    first = write_rows(tmp_path / "a.jsonl", [x | {"document": x["prediction"]} for x in rows])
    second = write_rows(tmp_path / "b.jsonl", rows[::-1])
    assert command("compare", first, second, "--json").json["coverage"]["difference"] == 0


@pytest.mark.parametrize("between", [" ", ", '', "])
def test_a_list_that_pandas_printed_is_several_references(tmp_path, command, between):
    (tmp_path / "a.txt").write_text(f"prediction, references\nc d,\"['a b'{between}'c d']\"\n")
    assert command("score", tmp_path / "a.txt", "--json").json["rouge1"] == 100
