"""What a window takes of documents that do not fit it, alone and in groups."""

import collections
import math
import random
import re

import pytest

from pegasus_jax.errors import UserError
from pegasus_jax.text.sentences import whole_sentences
from pegasus_jax.text.window import MOST_CHARACTERS, Window, require_document
from tests.texts import NOUNS, sentence

LENGTH = 120


def distinct(count, seed=0, topic=None):
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found[sentence(rng, topic)] = None
    return list(found)


@pytest.fixture
def read(vocabulary):
    def run(document, length=LENGTH, **settings):
        window = Window(vocabulary, length, **{"long_documents": "whole", **settings})
        (found,) = window.inputs([document])
        assert len(found.ids) <= length
        return vocabulary.decode(found.ids), found

    return run


def sentences_in(text):
    return re.findall(r"The [a-z ]+\.", text)


def greedy(sentences, size, room):
    """The method as the manual words it."""
    words = {each: set(each.lower().rstrip(".").split()) for each in sentences}
    having = collections.Counter(word for own in words.values() for word in own)
    chosen = []
    while fitting := [s for s in sentences if s not in chosen and size[s] <= room]:

        def gain(each):
            said = ((word, sum(word in words[s] for s in chosen)) for word in words[each])
            worth = math.fsum((having[word] - 1) / (count + 4.5) for word, count in said)
            return round(worth / math.sqrt(size[each]), 9)

        chosen.append(max(fitting, key=gain))
        room -= size[chosen[-1]]
    return [each for each in sentences if each in chosen]


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_plain_greedy_one(read, vocabulary, seed):
    sentences = distinct(60, seed)
    size = {each: len(vocabulary.encode(each)) for each in sentences}
    text, found = read(" ".join(sentences))
    assert text == " ".join(greedy(sentences, size, LENGTH - 1))
    assert found[1:] == (False, True, sum(size.values()) + 1)


def test_a_document_that_fits_is_untouched(read, vocabulary):
    text = "The cat. The cat.\n\nThe cat ||||| The dog"
    ids = vocabulary.encode(text)
    found = read(text, len(ids) + 1)[1]
    assert (found.ids[:-1].tolist(), *found[1:]) == (ids, False, False, len(ids) + 1)


def test_the_subject_is_found_wherever_it_stands(read):
    preamble = [f"The {number}{number + 7} {number + 3}." for number in range(100, 190, 11)]
    document = " ".join([*preamble, *distinct(40, topic="storm")])
    assert read(document)[0].count("storm") >= 4
    assert "storm" not in read(document, 60, long_documents="cut")[0]


@pytest.mark.parametrize("side", ["right", "left"])
def test_one_that_is_a_little_too_long_keeps_its_opening(read, vocabulary, side):
    sentences = distinct(30)
    length = len(vocabulary.encode(" ".join(sentences))) * 9 // 10
    kept = sentences_in(read(" ".join(sentences), length, side=side)[0])
    part = slice(22) if side == "right" else slice(-22, None)
    assert kept[part] == sentences[part]


@pytest.mark.parametrize("way", ["whole", "cut"])
@pytest.mark.parametrize("seed", range(4))
def test_every_source_gets_a_hearing(read, way, seed):
    rng = random.Random(seed)
    sources = [distinct(rng.choice([1, 3, 50]), seed, topic) for topic in NOUNS[:5]]
    sources.insert(seed, distinct(90, seed, "storm"))
    text, found = read([" ".join(each) for each in sources], 200, long_documents=way)
    heard = set(sentences_in(text))
    assert all(heard & set(each) for each in sources)
    assert way == "whole" or all(each[0] in heard for each in sources)
    assert (found.is_cut, found.is_condensed) == (way == "cut", way == "whole")


def test_the_sources_of_multi_news_are_told_apart(read):
    sources = [" ".join(distinct(90, topic="storm")), "7 8 9."]
    assert read(" ||||| ".join(sources))[0] == read(sources)[0]
    assert read(sources)[0].endswith("\n7 8 9.")


def test_repeated_sentences_count_once(read):
    first, second, third = distinct(3)
    text, found = read([f"{first} {second}", f"{second.upper()} {third}", "", first])
    assert (text, found.is_condensed) == (f"{first} {second}\n{third}", False)
    long = " ".join(distinct(60))
    assert read([long] * 4)[0] == read(long)[0]


def test_no_sentence_gets_another_speaker(read):
    said = dict(zip(distinct(90), (f"{1 + n // 3 % 4}" for n in range(90)), strict=True))
    turns = [list(said)[start : start + 3] for start in range(0, 90, 3)]
    text, _ = read("\n".join(f"{said[turn[0]]}_ / {' '.join(turn)}" for turn in turns))
    assert any(not re.match(r"\d", line) for line in text.split("\n"))  # No colon, no speakers.
    text, _ = read("\n".join(f"{said[turn[0]]}: {' '.join(turn)}" for turn in turns))
    lines = text.split("\n")
    assert all({said[each] for each in sentences_in(line)} == {line[0]} for line in lines)
    assert {sentences_in(line)[0] for line in lines} - {turn[0] for turn in turns}


@pytest.mark.parametrize("gap", [" ", ""])
def test_text_without_full_stops_is_read_in_pieces(read, gap):
    words = gap.join(random.Random(0).choices(NOUNS, k=3000))
    text, found = read(words, 400)
    assert found.is_condensed
    assert len(found.ids) > 300
    assert not gap or set(text.split()) == set(NOUNS)


def test_prefixes_stay(read):
    document = " ".join(distinct(60))
    assert read(document, prefix="the cat ")[0].startswith("the cat The")
    for label in "", "the: ":
        assert read(f"quits: 7 8.\n{label}{document}")[0].startswith("quits")


def test_a_table_has_no_sources(read):
    table = "".join(f"\n|{n}|||||{n + 1000}|" for n in range(100, 200))
    assert len(sentences_in(read(" ".join(distinct(30)) + table)[0])) >= 4


def test_a_document_of_repeats_is_known_to_be_reduced(read):
    text, found = read("The cat quits. " * 90)
    assert (text, found.is_condensed) == ("The cat quits.", True)


@pytest.mark.parametrize("colon", [": ", "："])
def test_a_chat_is_not_cut_to_its_start_and_a_turn_may_have_lines(read, colon):
    turns = [f"0123456789 012345678{n % 3}{colon}{100 + n}." for n in range(20)]
    turns[-2] += "\n" + "\n".join(distinct(4, topic="storm"))
    text, _ = read("\n".join(turns), 200)
    speaker = re.findall(r"012345678(\d)\D", text[: text.index("storm")])[-1]
    assert speaker == "0"
    assert "101." not in text or "102." not in text or "103." not in text or "104." not in text


@pytest.mark.parametrize("seed", range(30))
def test_any_text_gives_a_row_that_fits(read, seed):
    rng = random.Random(seed)
    bits = [
        "The cat.",
        "dog",
        " ",
        "\n",
        "\n\n",
        ": ",
        "|||||",
        "。",
        "今天",
        "\u200b",
        "?",
        "\r\n",
    ]
    texts = ["".join(rng.choices(bits, k=rng.randint(0, 200))) for _ in range(rng.randint(1, 3))]
    way = rng.choice(["whole", "cut"])
    found = read(texts, rng.randint(2, 40), long_documents=way)[1]
    assert found.ids[-1] == 1
    assert found.tokens >= len(found.ids) or not (found.is_cut or found.is_condensed)


def test_a_document_or_group_over_the_limit_is_refused():
    half = "a" * (MOST_CHARACTERS // 2)
    require_document([half, half], "It")
    for document in (half * 2 + "a", [half, half, "a"]):
        with pytest.raises(UserError, match="over the limit of 8,388,608 characters"):
            require_document(document, "It")


@pytest.mark.parametrize(
    ("text", "most", "is_broken_off", "expected"),
    [
        ("Mr. Li left. He came back.\nShe did not.", 2, False, "Mr. Li left. He came back."),
        ("One is here.\nTwo is here.", 5, False, "One is here.\nTwo is here."),
        ("It rained. The match was", 2, True, "It rained."),
        ("It rained.\nMatch called off", 2, False, "It rained.\nMatch called off"),
        ("Sales rose. It earned $3.", 2, True, "Sales rose."),
        ("It rained. So said Mr.", 2, True, "It rained."),
        ('It rained. "We lost."', 2, True, 'It rained. "We lost."'),
        ("It rained. They left the U.S.", 2, False, "It rained. They left the U.S."),
        ("Budget meeting on Friday", 1, False, "Budget meeting on Friday"),
        ("Budget meeting on", 1, True, ""),
        ("今天下雨。明天天晴。后天", 3, True, "今天下雨。明天天晴。"),
        ("", 1, True, ""),
    ],
)
def test_only_whole_sentences_are_kept(text, most, is_broken_off, expected):
    assert whole_sentences(text, most, "en", is_broken_off=is_broken_off) == expected
