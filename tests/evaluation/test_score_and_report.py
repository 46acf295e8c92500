import dataclasses
import gzip
import html.parser
import re
import statistics
import tracemalloc
from pathlib import Path

import pytest
import sacrebleu
from rouge_score import rouge_scorer

from pegasus_jax.data.seqio.tasks import text_metrics
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.evaluation import paper, plots, report, results
from pegasus_jax.evaluation.marking import mark_copies
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.metrics import bleu
from tests.evaluation.scoring import score_file, score_rows
from tests.texts import OBSTACLES, assert_refused, documents, put_in_the_way, read_rows, write_rows

TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


class Page(html.parser.HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(content)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_swapped_lines(command, tmp_path):
    row = {
        "prediction": "dogs eat bones\ncats chase mice",
        "reference": "cats chase mice\ndogs eat bones",
    }
    scores = command("score", write_rows(tmp_path / "a.jsonl", [row]), "--json").json
    assert [scores[name] for name in ("examples", *TYPES)] == pytest.approx([1, 100, 80, 50, 100])
    assert scores["method"].items() >= {"stemming": True, "sentences": "lines"}.items()
    assert not {"lead", "coverage"} & set(scores)


def test_empty_predictions_count_and_documents_are_found_in_any_format(command, tmp_path):
    table = (
        "Document;Reference;Prediction\r\nCats run. Dogs sit.;Cats run.;cats run\r\nA b.;A c.;\r\n"
    )
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table.encode("utf-16")))
    scores = command("score", tmp_path / "a.csv.gz", "--json").json
    assert [scores[name] for name in ("rouge1", "empty", "coverage", "density")] == [50, 50, 0.5, 1]
    assert (scores["lead"]["sentences"], scores["lead"]["rouge1"]) == (1, 75)
    assert re.search(r"rouge1 +50.00 +0.00 to 100.00 +75.00", command("score", tmp_path).out)


def test_rows_without_a_document_are_still_scored(command, tmp_path):
    rows = [{"prediction": "a", "reference": "a", "document": each} for each in ("a", 7, None)]
    result = command("score", write_rows(tmp_path / "a.jsonl", rows), "--json")
    assert (result.json["examples"], "coverage" in result.json) == (3, False)
    assert "2 of 3 rows have no document" in result.err


@pytest.mark.parametrize(("text", "language"), [("यह घर बहुत बड़ा है", "hi"), ("今天下雨", "zh")])
def test_other_scripts(command, tmp_path, text, language):
    row = dict.fromkeys(("prediction", "reference", "document"), text)
    file = write_rows(tmp_path / "a.jsonl", [row])
    english = command("score", file, "--language", "en", "--json")
    assert (english.json["rouge1"], english.err.count("--language")) == (0, 1)
    for flags, recorded in ((["--language", language], language), ([], "und")):
        result = command("score", file, *flags, "--json")
        assert result.json["method"]["language"] == recorded
        assert {result.json[name] for name in TYPES} == {100}
        assert result.json["bleu"] == pytest.approx(100)
        assert (result.json["coverage"], result.json["lead"]["rouge2"], result.err) == (1, 100, "")


def test_seqio_metrics_keep_the_letters_of_another_script():
    prediction, reference = "今天下午下大雨", "明天下午下大雨"
    scores = text_metrics([reference], [prediction])
    theirs = sacrebleu.corpus_bleu([prediction], [[reference]], tokenize="zh")
    assert (scores["rouge1"], scores["bleu"]) == pytest.approx((600 / 7, theirs.score))


def test_a_stray_accent_is_counted_without_a_warning(command, tmp_path):
    row = dict.fromkeys(("prediction", "reference"), "The café has opened.")
    result = command("score", write_rows(tmp_path / "a.jsonl", [row]), "--json")
    assert (result.json["method"]["ignored_letters"], result.err) == (2, "")


def test_splitting_a_line_is_recorded(command, tmp_path):
    row = {"prediction": "Dogs sit. Cats run.", "reference": "Cats run.\nDogs sit."}
    file = write_rows(tmp_path / "a.jsonl", [row])
    assert score_file(file).scores["method"]["sentences"] == "lines, else split"
    result = command("score", file, "--report", tmp_path / "report.html")
    assert re.search(r"rougeL +50.00\nrougeLsum +100.00", result.out)
    assert ("a text of one line is split" in result.out, result.err) == (True, "")
    assert "splits a text of one line" in (tmp_path / "report.html").read_text()


def stored_evaluation(folder, pairs, **facts):
    """Its indexes have gaps, as after skipped records."""
    rows = [Prediction(2 * at, *pair, "A document.") for at, pair in enumerate(pairs)]
    setup = results.Setup(
        **dict.fromkeys(("checkpoint", "model", "data", "dtype"), "x"),
        **dict.fromkeys(("step", "skipped", "inputs_cut"), 0),
        task="xsum",
        files=[],
        split="test",
        limit=None,
        examples=len(rows),
        language="en",
        references="raw",
        input_length=512,
        target_length=64,
        rows=results.digest_rows(rows),
        decoding=dataclasses.asdict(DecodingConfig()),
        **facts,
    )
    results.Results(folder).rewrite(setup, rows)
    return folder


def test_an_evaluation_is_scored_in_the_language_that_it_recorded(tmp_path):
    scores = score_file(stored_evaluation(tmp_path, [("кошки бегут", "кошки бегут")])).scores
    assert (scores["method"]["language"], scores["rouge1"], scores["trained_on"]) == ("en", 0, 0)
    assert "without_trained" not in scores
    assert score_file(tmp_path, "ru").scores["rouge1"] == 100


def test_scores_without_the_rows_that_were_trained_on(command, tmp_path):
    references = [text.replace(". ", ".\n") for text in documents(6)]
    guesses = [text.replace(". ", ".\n") for text in documents(6, seed=1)]
    guesses[1:3] = references[1:3]
    stored_evaluation(tmp_path, zip(guesses, references, strict=True), trained_on=[2, 4])
    del guesses[1:3], references[1:3]
    scorer = rouge_scorer.RougeScorer(TYPES, use_stemmer=True)
    theirs = list(map(scorer.score, references, guesses))
    means = {name: 100 * statistics.fmean(row[name].fmeasure for row in theirs) for name in TYPES}
    expected = {"examples": 4, **means, "bleu": sacrebleu.corpus_bleu(guesses, [references]).score}

    scores = command("score", tmp_path, "--json").json
    assert (scores["examples"], scores["trained_on"]) == (6, 2)
    low, high = scores["without_trained"].pop("intervals")["rouge1"]
    assert scores["without_trained"] == pytest.approx(expected)
    assert low < means["rouge1"] < high < 100

    table = command("score", tmp_path, "--report", tmp_path / "page.html").out
    for name in ("rouge2", "bleu"):
        assert re.search(rf"{name} +{scores[name]:.2f} .* {expected[name]:.2f}", table)
    assert "fine-tuned on 2 of these examples" in table
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r'id="example-(\d+)".*class="trained"', page) == ["2", "4"]
    assert f"<td>{means['rouge2']:.2f}" in page.partition("Not trained on")[2]
    assert "<li>The checkpoint was fine-tuned on 2 of its examples." in page


def test_no_other_scores_where_every_row_was_trained_on(command, tmp_path):
    stored_evaluation(tmp_path, [("Cats run.", "Cats sit.")], trained_on=[0])
    result = command("score", tmp_path, "--report", tmp_path / "page.html")
    assert result.out.endswith("fine-tuned on 1 of these examples.\n")
    assert "not trained on" not in (result.out + (tmp_path / "page.html").read_text()).lower()


def test_transformers_spelling_of_a_newline_is_named(command, tmp_path):
    row = {"prediction": "Cats run.<n>Dogs sit.", "reference": "Cats run. Dogs sit."}
    warning = command("score", write_rows(tmp_path / "a.jsonl", [row])).err
    assert '<n>, which is scored as the word "n"' in warning
    assert "replace it" in warning


def test_a_list_of_references_gets_a_warning(command, tmp_path):
    row = {"prediction": "Cats run.", "reference": ["Cats run.", "The cats are running."]}
    assert (
        "If they are alternatives" in command("score", write_rows(tmp_path / "a.jsonl", [row])).err
    )


@pytest.mark.parametrize(
    ("system", "known", "rounding"),
    [("simcls", [47.379, 24.499, 39.305], 5e-4), ("bart", [44.34, 20.91, 35.24], 5e-3)],
)
@pytest.mark.slow
def test_known_values(command, real_data, system, known, rounding):
    scores = command("score", real_data / "scored" / f"{system}_xsum_test.jsonl.gz", "--json").json
    assert [scores[name] for name in TYPES[:3]] == pytest.approx(known, abs=rounding)


@pytest.mark.slow
def test_each_unstemmed_row_has_its_published_value(real_data, tmp_path):
    rows = read_rows(real_data / "scored" / "bart_xsum_test.jsonl.gz")
    for row in rows:  # The publishers' scorer took other letters for spaces. The mode und does not.
        for name in ("prediction", "reference"):
            row[name] = re.sub(r"[^\x00-\x7f]", " ", row[name].lower())
    f1 = score_file(write_rows(tmp_path / "a.jsonl", rows), "und").f1
    for name in ("rouge2", "rougeL"):
        assert f1[name] == pytest.approx([row[f"published_{name}"] for row in rows], abs=1e-9)


def test_the_lead_is_as_long_as_the_references():
    row = Prediction(0, "", "Cats run.\nDogs sit.", "Cats\trun. Dogs sit. Birds sing.")
    lead = score_rows([row], "en").scores["lead"]
    assert (lead["sentences"], lead["rougeLsum"]) == (2, 100)


def test_users_text_stays_text_and_the_page_asks_for_nothing(command, tmp_path):
    texts = [
        '</dd><script>alert("a b")</script> {{ 1 + 1 }} &amp;',
        '<img src="x.png" onerror="a b"> $\\frac$ <!--',
        '</p><iframe src="y.html"></iframe> alert a b',
    ]
    row = dict(zip(("prediction", "reference", "document"), texts, strict=True))
    file = write_rows(tmp_path / "<video>.jsonl", [row])
    command("score", file, "--report", tmp_path / "new" / "report.html")
    content = (tmp_path / "new" / "report.html").read_text()
    page = Page(content)
    assert all(text in page.text for text in (*texts, "<video>.jsonl"))
    assert not page.tags & {"script", "img", "iframe", "video", "link", "image"}
    links = [value for name, value in page.attributes if name.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    assert not re.search(r"url\((?!#)|@import", content)
    assert content.count("<svg") == 4

    command("score", file, "--report", tmp_path / "new" / "report.html")
    assert (tmp_path / "new" / "report.html").read_text() == content


@pytest.mark.parametrize(
    ("kind", "below"), [*((kind, "") for kind in OBSTACLES), ("file", "report.html")]
)
def test_a_report_replaces_only_a_report_and_says_so_first(command, tmp_path, kind, below):
    (file := tmp_path / "page").write_text('<meta name="generator" content="pegasus-jax">')
    (tmp_path / "broken.jsonl").write_text("{")
    arguments = ["score", tmp_path / "broken.jsonl", "--report", file / below]
    assert_refused(command, tmp_path, put_in_the_way(file, kind), *arguments)


def test_every_example_is_listed_once_from_worst_to_best(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: {})
    texts = zip(*(documents(600, seed=seed) for seed in (1, 2)), strict=True)
    rows = [Prediction(2 * at, *pair, "z" * 7000) for at, pair in enumerate(texts)]
    scored = score_rows(rows, "en")
    page = report.render(scored, "data").decode()
    order = [int(index) // 2 for index in re.findall(r'id="example-(\d+)"', page)]
    assert sorted(order) == list(range(600))
    means = [round(sum(scored.f1[name][at] for name in TYPES[:3]), 12) for at in order]
    assert means == sorted(means)
    assert (page.count('class="group"'), page.count('class="group" open')) == (22, 2)
    assert page.count("z" * 6666 + "<i>… and 334 more") == 600  # Of four million characters.


def test_the_start_of_each_document_is_shown_however_many_there_are(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: {})
    one, count = score_rows([Prediction(0, "a", "a", "z" * 1000)], "en"), 14_000
    f1 = {name: values * count for name, values in one.f1.items()}
    page = report.render(dataclasses.replace(one, rows=one.rows * count, f1=f1), "data").decode()
    assert page.count("z" * 300 + "<i>… and 700 more") == count


@pytest.mark.parametrize(
    ("summary", "document", "in_summary", "in_document"),
    [
        ("So CATS, chase a dog!", "The cats chase. Dog.", ["CATS, chase", "dog"], ["cats chase"]),
        ("明天下雨。", "今天下雨了。", ["天下雨"], ["天下雨"]),
        ("ﬁne café here", "İ fine cafe\u0301", ["ﬁne café"], ["fine cafe\u0301"]),
        ("a b b c", "a b c", ["a b", "b c"], ["a b", " c"]),
        ("far away", "x " * 30 + "far away", ["far away"], []),
    ],
)
def test_copied_spans_are_marked_in_the_text_as_written(summary, document, in_summary, in_document):
    marked = mark_copies(summary, document, shown=40)
    assert ["".join(piece.text for piece in each) for each in marked] == [summary, document[:40]]
    assert [[p.text for p in each if p.copied] for each in marked] == [in_summary, in_document]


def test_each_of_the_papers_tasks_has_its_rows():
    names = [file.stem for file in (Path(__file__).parents[2] / "gin" / "tasks").glob("*.gin")]
    assert [len(paper.rows(name)) for name in names] == [6] * 12
    assert paper.rows("xsum")["PEGASUS-LARGE, HugeNews"] == dict(
        zip(TYPES, (47.21, 24.56, 39.25), strict=False)
    )


@pytest.mark.slow
def test_scoring_holds_no_texts_in_memory(tmp_path):
    text = "The cat quits. " * 1500
    rows = [
        {"prediction": "The cat", "reference": "A cat", "document": f"{n} {text}"}
        for n in range(200)
    ]
    score_file(write_rows(tmp_path / "warm.jsonl", rows[:2]))
    file, peaks = write_rows(tmp_path / "a.jsonl", rows), []
    for _ in range(2):  # The whole process's allocations count, also those of other threads.
        tracemalloc.start()
        scores = score_file(file).scores
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (scores["examples"], scores["coverage"]) == (200, 1)
    assert min(peaks) < 2_000_000  # The documents are 4.5 MB.


def test_bleu_in_parts_is_sacrebleus_of_the_whole():
    ours, theirs = documents(1030), documents(1030, seed=1)  # A part has 1,000.
    assert bleu.corpus_bleu(ours, theirs)[0] == sacrebleu.corpus_bleu(ours, [theirs]).score > 0
