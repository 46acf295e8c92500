"""Span corruption against T5's definition, and as the commands run it."""

import collections
import itertools
import re

import pytest
import scipy.stats

from pegasus_jax import UserError
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.examples import ExampleMaker
from tests.data.objectives.vocabularies import T5_PIECES, bart, pegasus, t5
from tests.jobs import outcome
from tests.texts import documents, write_rows

SENTINELS = {pegasus: [*range(4, 105)], t5: [T5_PIECES + 99 - k for k in range(100)]}
LONG = " ".join(documents(200))


def make(texts, lengths=(512, 114), kind=t5, first_seed=0, **options):
    options = {"gap_ratio": 0.15, "long_documents": "window"} | options
    maker = ExampleMaker(ObjectiveConfig("span_corruption", **options), kind(), "en", *lengths)
    return maker(texts, range(first_seed, first_seed + len(texts)))


def text_of(tokens):
    assert len(t5().encode("the")) == 1
    return " ".join(["the"] * tokens)


def spans_of(example, kind=t5):
    """Each kept span with the hidden one after it, as the sentinels on both sides mark them."""
    sides = []
    for *ids, end in (example.inputs.tolist(), example.targets.tolist()):
        places = [place for place, each in enumerate(ids) if each in SENTINELS[kind]]
        assert ([ids[place] for place in places], end) == (SENTINELS[kind][: len(places)], 1)
        sides.append([ids[a + 1 : b] for a, b in itertools.pairwise([-1, *places, len(ids)])])
    (*kept, after_input), (before_target, *hidden) = sides
    assert after_input == before_target == []
    assert all(kept + hidden)
    return list(zip(kept, hidden, strict=True))


def restored(examples, kind=t5):
    spans = (span for example in examples for span in spans_of(example, kind))
    return [each for kept, hidden in spans for each in kept + hidden]


def test_568_tokens_give_512_and_114():
    for target_length in (114, 256):
        made = make([text_of(2 * 568 + 40)], (512, target_length))
        sizes = [(len(each.inputs), len(each.targets), len(spans_of(each))) for each in made]
        assert sizes == [(512, 114, 28), (512, 114, 28), (37, 9, 2)]


@pytest.mark.parametrize("kind", [pegasus, t5])
@pytest.mark.parametrize("ratio", [0.01, 0.15, 0.5, 0.95])
@pytest.mark.parametrize("lengths", [(4, 4), (33, 200), (512, 20), (4096, 1024)])
def test_inputs_and_targets_fit_and_give_all_the_text_back(kind, ratio, lengths):
    texts = [LONG if max(lengths) > 500 else LONG[:999].strip(), *documents(8), "The cat."]
    made = make(texts, lengths, kind, gap_ratio=ratio)
    assert all(len(each.inputs) <= lengths[0] and len(each.targets) <= lengths[1] for each in made)
    for index, text in enumerate(texts):
        assert restored([e for e in made if e.document == index], kind) == kind().encode(text)


def test_a_window_is_as_long_as_the_sentinels_and_the_target_allow():
    assert len(spans_of(make([text_of(5000)], (4096, 1024))[0])) == 100
    assert len(make([text_of(5000)], (512, 21))[0].targets) == 21


def test_counts_are_rounded_and_never_zero():
    expected = {2: (1, 1), 9: (1, 1), 11: (2, 1), 29: (4, 1), 31: (5, 2), 100: (15, 5)}
    for example, counts in zip(make([*map(text_of, expected)]), expected.values(), strict=True):
        hidden = [len(span) for _, span in spans_of(example)]
        assert (sum(hidden), len(hidden)) == counts
    assert make(["", " \n", text_of(1)]) == []
    assert [len(restored([each])) for each in make([text_of(569)])] == [567, 2]


def test_every_mask_with_those_counts_is_equally_likely():
    masks = map("".join, itertools.product("kh", repeat=12))
    allowed = [each for each in masks if each.count("h") == 6 and re.fullmatch("(k+h+){2}", each)]
    found = collections.Counter(
        "".join("k" * len(kept) + "h" * len(hidden) for kept, hidden in spans_of(example))
        for example in make([text_of(12)] * 1500, gap_ratio=0.5)
    )
    assert sorted(found) == sorted(allowed)
    assert scipy.stats.chisquare(list(found.values())).pvalue > 0.001


def test_an_example_depends_only_on_its_document_and_seed():
    first, second = make([text_of(300)] * 2)
    (alone,) = make([text_of(300)], first_seed=1)
    assert first.inputs.tolist() != second.inputs.tolist() == alone.inputs.tolist()


def test_cutting_and_a_least_size_are_obeyed():
    long, short = make([LONG, "The cat.", text_of(568)], long_documents="cut", min_characters=9)
    assert restored([long]) == t5().encode(LONG)[:568]
    assert (long.inputs_cut, short.inputs_cut, short.document) == (True, False, 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score_noise": 0.2}, "score_noise does not apply"),
        ({"unmasked_share": 0.2}, "unmasked_share does not apply"),
        ({"stop_list": True}, "stop_list does not apply"),
        ({"mlm_rate": 0.15}, "mlm_rate does not apply"),
        ({"gap_ratio": (0.1, 0.2)}, "Give one number"),
        ({"lengths": (3, 114)}, "Raise --input-length"),
        ({"lengths": (512, 2)}, "Raise --input-length and --target-length"),
        ({"kind": bart}, "vocabulary of PEGASUS or T5"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(options, words):
    with pytest.raises(UserError, match=words):
        make([], **options)


@pytest.mark.medium
def test_preview_names_the_first_sentinel_for_its_use(command, tmp_path):
    (tmp_path / "spiece.model").write_bytes(t5().model)
    data = write_rows(tmp_path / "corpus.jsonl", [{"text": f"{text_of(38)}. The cat quits."}])
    preview = ["preview", "--data", data, "--vocab", tmp_path / "spiece.model", "--json"]
    # The recipe's ratio and unmasked share are those of gap sentences.
    recipe = ["--gin_file", "objectives/stochastic.gin"]
    shown = command(*preview, *recipe, "--objective", "span_corruption").json
    assert re.fullmatch(r"the.* <extra_id_0> .* <extra_id_1>", shown["inputs"])
    assert re.fullmatch(r"<extra_id_0> .* <extra_id_1> .*\.", shown["targets"])
    assert command(*preview, "--objective", "lead").json["inputs"] == "[MASK1] The cat quits."


@pytest.mark.slow
def test_a_run_on_single_sentences_resumes_bit_for_bit(command, micro, tmp_path):
    texts = [text.replace(".", ",").replace("\n", " ") for text in documents(60, sentences=(1, 20))]
    data = write_rows(tmp_path / "corpus.jsonl", texts)
    run = ["pretrain", *micro.model, *micro.rows, "--data", data, "--objective", "span_corruption"]
    held_out = write_rows(tmp_path / "held_out.jsonl", documents(8, seed=1))
    run += ["--validation-data", held_out, "--eval-every", 4, "--gin.Optimizer.flat_steps=4"]
    said = command(*run, "--steps", 12, "--workdir", tmp_path / "whole").err
    assert "Objective: strategy=span_corruption, gap_ratio=0.15, long_documents=window;" in said
    assert "two sentences" not in said
    command(*run, "--steps", 4, "--workdir", tmp_path / "parts")
    assert "Resuming" in command(*run, "--steps", 12, "--workdir", tmp_path / "parts").err
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
