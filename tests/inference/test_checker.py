import dataclasses
import json
import os
import signal

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers

from pegasus_jax import Checker, UserError
from pegasus_jax.inference import checker as checking
from pegasus_jax.inference.job_folder import JobFolder
from pegasus_jax.inference.saved_checks import SavedChecks
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hardware import MeshConfig
from tests.interop.test_released_bart import released
from tests.jobs import run_job
from tests.texts import documents, pairs, read_rows, write_rows

pytestmark = pytest.mark.medium

STORY = "Acme said on Monday that it will hire 400 staff in Leeds. The firm makes pumps."
TRIALS = [(text, claim) for text in documents(3, sentences=(1, 12)) for claim in ("A cat.", "No")]


def by_transformers(name, prompts, yes, no):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    with torch.no_grad():
        start = torch.zeros((len(prompts), 1), dtype=torch.long)
        chances = model(**batch, decoder_input_ids=start).logits[:, 0].double().softmax(-1)
    return (chances[:, yes].sum(1) / chances[:, yes + no].sum(1)).numpy()


@pytest.mark.slow
def test_both_questions_have_the_probabilities_of_transformers():
    checker = Checker(name := released("google/flan-t5-base"))
    trials = [(STORY, "Acme is hiring."), (STORY, "Acme will fire 400 staff."), TRIALS[0]]
    assert checker.question == checking.FLAN
    prompts = [checking.FLAN.parts[0].format(premise=a, claim=b) for a, b in trials]
    expected = by_transformers(name, prompts, [2163, 4273], [465, 150])
    np.testing.assert_allclose(checker.probabilities(trials), expected, 0, 1e-4)

    summaries = ["The pump maker is taking on 400 people.", "Acme will fire 900 staff in York."]
    right, wrong = checker.check([STORY] * 2, summaries)
    assert wrong.support < 0.5 < right.support
    assert wrong.sentences[0].evidence == STORY.partition(" The")[0]

    checker.question = checking.MINICHECK  # With the prompt and the ids of its authors' code.
    expected = by_transformers(name, [f"predict: {a}</s>{b}" for a, b in trials], [209], [3])
    np.testing.assert_allclose(checker.probabilities(trials), expected, 0, 1e-4)


def test_a_result_depends_on_no_other_text_and_hardly_on_the_mesh(small_checker, caplog):
    checker = Checker(small_checker)
    together = checker.probabilities(TRIALS)
    assert "hardly answers yes or no" in caplog.text
    assert len(set(together)) == len(TRIALS)
    assert together == [checker.probabilities([each])[0] for each in TRIALS]
    sharded = Checker(small_checker, mesh=MeshConfig(2, 2, 2)).probabilities(TRIALS)
    np.testing.assert_allclose(sharded, together, 0, 1e-5)


def test_a_summary_has_the_support_of_its_weakest_sentence(literal):
    summary = "Acme will hire 400 staff.\nIt will fire 400 staff. THE FIRM MAKES PUMPS ."
    (check,) = Checker(literal.name).check([STORY], [summary])
    first, second = (f"{each}." for each in STORY[:-1].split(". "))
    assert [dataclasses.astuple(each) for each in check.sentences] == [
        ("Acme will hire 400 staff.", 0.9, first, False),
        ("It will fire 400 staff.", 0.3, first, True),
        ("THE FIRM MAKES PUMPS .", 1.0, second, False),
    ]
    assert check.support == 0.3
    assert len(literal.asked) == 2  # A copy needs no model.


def test_nothing_supports_an_empty_summary_and_an_empty_document_nothing(literal):
    found = Checker(literal.name).check([STORY, " ", [STORY, "Dogs bark."]], [" .", "A.", "Dogs."])
    assert [(each.support, len(each.sentences)) for each in found] == [(0, 0), (0, 1), (0.9, 1)]


def test_a_doubtful_sentence_is_tried_on_all_of_a_long_document(literal):
    sentences = [f"Dog number {number} quits." for number in range(400)]
    checker, document = Checker(literal.name), " ".join(sentences)
    (check,) = checker.check([document], ["Number 399 quits."])
    assert (check.sentences[0].evidence, len(literal.asked)) == (sentences[-1], 1)
    assert checker.support([document], ["The dog stays."]) == [0.18]
    read = [premise for premise, _ in literal.asked[2:]]
    assert all(any(each in premise for premise in read) for each in sentences)
    assert max(map(len, checker.vocabulary.encode_all(read))) < 512


def test_a_sentence_without_capitals_is_checked_against_text_without_them(literal):
    Checker(literal.name).check(["The Dog quits today."] * 2, ["the dog quits.", "The dog quits."])
    assert [text for text, _ in literal.asked] == ["the dog quits today.", "The Dog quits today."]


def test_a_conversations_premises_count_its_speakers(literal):
    checker = Checker(literal.name)
    checker.check(
        ["\n".join(f"The heavy yellow teacher: dog {n}." for n in range(300))], ["A cat."]
    )
    assert max(map(len, checker.vocabulary.encode_all([x for x, _ in literal.asked]))) <= 384


def test_what_it_cannot_read_or_is_no_true_copy_has_no_full_support(literal, caplog):
    given = ["公司雇用了四百名员工。", "It is now here."], ["公司雇用了四百名。", "It is nowhere."]
    assert Checker(literal.name).support(*given) == [0, 0.3]
    assert "lacks the letters" in caplog.text


def test_a_sentence_of_any_length_is_checked_whole(literal):
    (check,) = Checker(literal.name).check(["cat " * 900], ["cat " * 900 + "dog"])
    assert [each.doubtful for each in check.sentences][-2:] == [False, True]


def test_saved_checks_are_not_made_again_after_a_kill(literal, tmp_path):
    checker, folder = Checker(literal.name), paths.Path(tmp_path)
    given = [(STORY, f"Acme hires {number}.") for number in (1, 2, 1, 3)]
    found = list(checker.checks(given, "en", SavedChecks(folder)))
    whole = (tmp_path / "checks.jsonl").read_bytes()
    assert len(literal.asked) == whole.count(b"\n") == 3
    (tmp_path / "checks.jsonl").write_bytes(whole[:-9])
    assert list(checker.checks(given, "en", SavedChecks(folder))) == found
    assert (len(literal.asked), (tmp_path / "checks.jsonl").read_bytes()) == (4, whole)


def test_what_cannot_check_is_refused(micro, small_checker, monkeypatch, tmp_path):
    with pytest.raises(UserError, match="is no checker"):
        Checker(micro.pretrained)
    monkeypatch.setattr(checking, "DEFAULT_CHECKER", str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"absent cannot be opened.*--checker google/flan-t5-base"):
        Checker()
    for texts, message in (("a", ["b"]), "in a list"), ((["a"], []), "1 documents and 0"):
        with pytest.raises(UserError, match=message):
            Checker(small_checker).support(*texts)


def test_summarize_flags_the_doubtful_sentences(micro, literal, tmp_path, command):
    texts = [row["document"] for row in pairs(20, seed=5)] + ["Zebras graze."]
    start = ["summarize", "--checkpoint", micro.finetuned, write_rows(tmp_path / "a.jsonl", texts)]
    start += ["--checker", literal.name, "--batch-size", 8]
    rows = list(map(json.loads, command(*start, "--json").out.splitlines()))
    expected = Checker(literal.name).check(texts, [row["summary"] for row in rows])
    wanted = json.loads(json.dumps(list(map(dataclasses.asdict, expected))))
    assert [{key: row[key] for key in ("support", "sentences")} for row in rows] == wanted
    assert {row["support"] < 0.5 for row in rows} == {True, False}
    lines = command(*start).out.splitlines()
    assert [x for x in lines if not x.startswith(" ")] == [row["summary"] for row in rows]
    assert lines[-2] == f"  doubtful, support {rows[-1]['support']:.2f}: {rows[-1]['summary']}"

    command(*start, "--out", tmp_path / "out.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet", columns=["support", "sentences"])
    assert table.to_pylist() == wanted
    assert "checker" in command(*start[:4], "--out", tmp_path / "out.parquet", status=2).err


def test_a_stopped_batch_job_writes_the_same_bytes(
    micro, small_checker, tmp_path, command, monkeypatch
):
    start = ["summarize", "--checkpoint", micro.finetuned, micro.held_out, "--batch-size", 8]
    start += ["--checker", small_checker, "--out"]
    command(*start, tmp_path / "whole.csv")
    save = JobFolder.save
    monkeypatch.setattr(
        JobFolder, "save", lambda *given: (save(*given), os.kill(os.getpid(), signal.SIGTERM))
    )
    command(*start, tmp_path / "stopped.csv", status=75)
    monkeypatch.undo()
    assert "8 of 20 rows are done" in command(*start, tmp_path / "stopped.csv").err
    assert (tmp_path / "stopped.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


def test_an_evaluation_keeps_its_checks_for_score_and_compare(micro, literal, tmp_path, command):
    start = ["evaluate", "--data", micro.held_out, "--checker", literal.name, "--json"]
    ours = [*start, "--checkpoint", micro.finetuned, "--out", tmp_path / "a"]
    scores = command(*ours).json
    command(*start, "--checkpoint", micro.pretrained, "--out", tmp_path / "b")
    asked = len(literal.asked)
    assert command(*ours).json == scores == command("score", tmp_path / "a", "--json").json
    compared = command("compare", tmp_path / "b", tmp_path / "a", "--json").json
    assert compared["support"]["scores"][str(tmp_path / "a")] == pytest.approx(scores["support"])
    assert len(literal.asked) == asked
    rows = read_rows(tmp_path / "a/predictions.jsonl")
    texts = ([row[key] for row in rows] for key in ("document", "prediction"))
    assert scores["support"] == pytest.approx(100 * np.mean(Checker(literal.name).support(*texts)))


@pytest.mark.slow
def test_two_hosts_check_as_one_does(micro, small_checker, tmp_path, command):
    start = ["--checkpoint", micro.finetuned, "--checker", small_checker, "--json"]
    for stage in ["summarize", micro.held_out], ["evaluate", "--data", micro.held_out]:
        outputs = command(*stage, *start).out, run_job([*stage, *start], processes=2)[0].out
        one, two = ([json.loads(x)["support"] for x in out.splitlines()] for out in outputs)
        assert two == pytest.approx(one, rel=1e-3)
