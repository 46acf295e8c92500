import json

import pytest

from pegasus_jax.data.readers import Fields
from pegasus_jax.errors import UserError
from tests.data.readers.samples import PAIR, PAIRS, TEXT, WRITERS, arrow, jsonl, parquet, read


@pytest.mark.parametrize(
    ("fields", "names", "found"),
    [
        (TEXT, ["title", "body", "text"], ("text",)),
        (TEXT, ["source", "description", "content"], ("content",)),
        (TEXT, ["source", "target"], ("source",)),
        (TEXT, ["Text", "text"], ("text",)),
        (TEXT, ["text", "document", "summary"], ("document",)),
        (Fields("text", preferred=("body", "title")), ["text", "Body"], ("Body",)),
        (Fields("text", "text", preferred=("body", "title")), ["text", "body"], ("text",)),
        (Fields("pair", preferred=("b", "a")), ["text", "summary", "a", "b"], ("b", "a")),
        (Fields("pair", preferred=("b", "a")), ["text", "summary"], ("text", "summary")),
        (Fields("pair", None, "c", preferred=("b", "a")), ["text", "a", "b", "c"], ("b", "c")),
        (Fields("text", "Story"), ["text", "story"], ("story",)),
        (PAIR, ["id", "highlights", "article"], ("article", "highlights")),
        (PAIR, ["Email Body", "Subject Line"], ("Email Body", "Subject Line")),
        (PAIR, ["documents", "title", "tldr"], ("documents", "tldr")),
        (PAIR, ["source", "content", "summary"], ("content", "summary")),
        (PAIR, ["source", "target", "body", "summary"], ("body", "summary")),
        (PAIR, ["source", "target"], ("source", "target")),
        (Fields("pair", None, "target"), ["source", "target", "body"], ("body", "target")),
        (Fields("pair", "story"), ["story", "summary"], ("story", "summary")),
        (
            Fields("pair", "description"),
            ["description", "summary", "abstract"],
            ("description", "abstract"),
        ),
        (Fields("pair", "summary"), ["summary", "text"], None),
        (Fields("pair", target_field="title"), ["title", "text"], ("text", "title")),
        (Fields("pair", "b", "a"), ["a", "b", "document", "summary"], ("b", "a")),
    ],
)
def test_which_fields_are_taken(fields, names, found):
    assert fields.find(names) == found


@pytest.mark.parametrize("name", WRITERS)
def test_names_match_in_any_case_and_with_spaces_around(tmp_path, name):
    content = WRITERS[name]([{"id": "1", "SUMMARY ": "Wet", " Document": "It rained."}])
    assert read(tmp_path, name, content) == [("It rained.", "Wet")]


@pytest.mark.parametrize("name", WRITERS)
def test_unusable_fields_are_listed_with_the_flags(tmp_path, name):
    content = WRITERS[name]([{"gist": "Wet", "story": "It rained."}])
    with pytest.raises(UserError, match=r"'gist', 'story'\..*--input-field.*--target-field"):
        read(tmp_path, name, content)
    with pytest.raises(UserError, match="has no field 'title'"):
        read(tmp_path, name, content, Fields("pair", "story", "title"))


def test_what_a_pair_may_hold(tmp_path):
    summaries = [None, " \n", 7, True, {}, [1], float("nan"), ["One.", "Two."]]
    rows = [{"document": "Rain."}, *({"document": "Rain.", "summary": it} for it in summaries)]
    assert read(tmp_path, "a.jsonl", jsonl([*rows, {"Document": "Sun.", "SUMMARY": "Dry"}])) == [
        "line 1: field 'summary' is missing.",
        "line 2: field 'summary' is null.",
        "line 3: field 'summary' is empty.",
        "line 4: field 'summary' is a number, not text.",
        "line 5: field 'summary' is true or false, not text.",
        "line 6: field 'summary' is an object, not text.",
        "line 7: field 'summary' is a list of something other than text or turns.",
        "line 8: field 'summary' is null.",
        ("Rain.", "One.\nTwo."),
        ("Sun.", "Dry"),
    ]


def test_lists_bytes_and_nulls_in_parquet(tmp_path):
    rows = [
        {"document": ["One.", "Two."], "summary": "Café".encode()},
        {"document": None, "summary": b"None"},
        {"document": ["Three."], "summary": b"\xff"},
    ]
    good, null, garbled = read(tmp_path, "a.parquet", parquet(rows))
    assert (good, null) == (("One.\nTwo.", "Café"), "record 2: field 'document' is null.")
    assert garbled.startswith("record 3: field 'summary' is not valid UTF-8")


def test_empty_text_is_an_ordinary_row(tmp_path):
    content = jsonl([{"text": None}, {"text": ""}, {"text": " "}, {}])
    expected = [("",), ("",), ("",), "line 4: field 'text' is missing."]
    assert read(tmp_path, "a.jsonl", content, TEXT) == expected


def test_a_prediction_may_be_empty_but_not_its_reference(tmp_path):
    rows = read(
        tmp_path,
        "a.csv",
        "reference,prediction\nWet,\n,Dry\n",
        Fields("scored", "prediction", "reference"),
    )
    assert rows == [("", "Wet"), "line 3: field 'reference' is empty."]


def test_an_unknown_text_unit_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'line'"):
        Fields("text", text_unit="lines")


@pytest.mark.parametrize("write", [jsonl, parquet, arrow, lambda rows: json.dumps({"data": rows})])
def test_a_dot_leads_into_an_object_or_a_list(tmp_path, write):
    rows = [
        {"story": {"Text": text, "id": 1}, "labels": [{"v1.0": "No"}, {"v1.0": summary}]}
        for text, summary in PAIRS
    ]
    assert read(tmp_path, "a", write(rows), Fields("pair", "story.text", "labels.1.v1.0")) == PAIRS
    missing = read(tmp_path, "a", write(rows), Fields("pair", "story.text", "labels.2"))
    assert missing[0].endswith("1: field 'labels.2' is missing.")


@pytest.mark.parametrize("write", [jsonl, parquet, arrow, lambda rows: json.dumps({"data": rows})])
@pytest.mark.parametrize(
    ("story", "expected"),
    [({"parts": ["No.", "Sun."]}, "Sun."), ({"id": 1}, "Rain."), ("A teaser.", "Rain.")],
)
def test_a_checkpoints_nested_field_is_read_where_a_file_has_it(tmp_path, write, story, expected):
    content = write([{"story": story, "text": "Rain.", "summary": "Wet"}] * 2)
    for kind, rest in (("document", ()), ("pair", ("Wet",))):
        fields = Fields(kind, preferred=("story.parts.1", "story.title"))
        assert read(tmp_path, "a", content, fields) == [(expected, *rest)] * 2


@pytest.mark.parametrize(
    ("preferred", "names", "found"),
    [
        ("source target", "source text summary", "text summary"),
        ("source target", "source target text summary", "source target"),
        ("source target", "source summary", "source summary"),
        ("body headline", "document headline summary", "document summary"),
        ("body headline", "document headline", "document headline"),
        ("body headline", "body text summary", "body summary"),
        (" headline", "text summary headline", "text headline"),
    ],
)
def test_half_of_a_checkpoints_pair_counts_only_where_it_is_telling(preferred, names, found):
    for kind, count in (("pair", 2), ("document", 1)):
        fields = Fields(kind, preferred=tuple(preferred.split(" ")))
        assert fields.find(names.split()) == tuple(found.split()[:count])
