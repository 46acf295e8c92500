"""Lists of turns, and pairs in two folders."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.readers import Fields, read_file
from pegasus_jax.data.readers.manifest import Manifest
from pegasus_jax.data.seqio.source import RecordSource, Supply
from pegasus_jax.errors import UserError
from pegasus_jax.runtime import paths

TURNS = [{"speaker": "Ana", "text": "Is it\nthere?"}, {"speaker": "Desk", "text": "Yes."}]
LINES = "Ana: Is it there?\nDesk: Yes."


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()  # A folder above the data is none of its two.
    monkeypatch.chdir(tmp_path / "src")


def read(content, *fields, name="a.json"):
    if content is not None:
        Path(name).write_text(json.dumps(content, indent=2 if name.endswith("json") else None))
    rows = read_file(paths.Path(name), Fields(*fields or ["document"]))
    return [getattr(row, "values", None) or row.message for row in rows]


@pytest.mark.parametrize(
    "turns",
    [
        TURNS,
        [{"role": t["speaker"], "content": t["text"]} for t in TURNS],
        [{"from": t["speaker"], "value": t["text"], "start": 1.5} for t in TURNS],
        [{"Name": t["speaker"], "Utterance": t["text"]} for t in TURNS],
        [*TURNS, {"speaker": "Bo", "text": None}],
        {"speaker": ["Ana", "Desk"], "text": ["Is it\nthere?", "Yes."]},
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_turns_become_lines(turns, name):
    assert read({"dialogue": turns, "summary": "It is."}, "pair", name=name) == [(LINES, "It is.")]


def test_a_file_may_be_one_conversation():
    for content in TURNS, {"transcript": TURNS}, {"title": "Call", "messages": TURNS}:
        assert read(content) == [(LINES,)]
        assert read(content, "document", "text") == [("Is it\nthere?",), ("Yes.",)]
    pq.write_table(pa.table({"turns": [TURNS, TURNS[1:]]}), "a.parquet")
    assert read(None, name="a.parquet") == [(LINES,), ("Desk: Yes.",)]
    for name in "said", None:
        assert read({"source": "zoom", "said": TURNS}, "document", name) == [(LINES,)]
    named = [{"name": turn["speaker"], "text": turn["text"]} for turn in TURNS]
    assert read({"messages": named}) == [(LINES,)]
    assert read({"text": "An article.", "quotes": TURNS}) == [("An article.",)]


@pytest.mark.parametrize(
    "other",
    [{"src": "en", "tgt": "de"}, {"src": "a.png"}, {"messages": "12"}, {"conversation": "7"}],
)
@pytest.mark.parametrize("name", ["text", "body"])
def test_rarer_names_give_way(other, name):
    assert read(other | {name: "The body."}, name="a.jsonl") == [("The body.",)]


def test_a_title_is_not_taken_for_the_header():
    Path("a.csv").write_text("Transcript,\nspeaker,text\nAna,Hi.\n")
    assert read(None, name="a.csv") == [("Hi.",)]


def test_records_are_not_taken_for_turns():
    others = {"author": "Ana"}, {"from": "Ana"}, {"role": "Nurse"}
    for extra in *others, {"speaker": "Ana", "summary": "Short"}, {"speaker": "Bo", "title": "On"}:
        rows = [{"text": "One.", **extra}, {"text": "Two.", **extra}]
        assert read(rows) == read({"data": rows}) == [("One.",), ("Two.",)]


def test_odd_turns():
    numbered = [{"speaker": 0.0, "text": "Hi."}, {"text": "A bell rings."}]
    assert read({"turns": numbered}, name="a.jsonl") == [("0: Hi.\nA bell rings.",)]
    (message,) = read({"turns": [{"speaker": "Ana", "said": "Hi."}]}, name="a.jsonl")
    assert "its words under none of the names text, content" in message


def test_src_and_tgt_need_no_flags():
    assert read({"src": "Long.", "tgt": "Short"}, "pair", name="a.jsonl") == [("Long.", "Short")]


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def pairs_in(split="train", manifest=None, **settings):
    data = DataConfig(validation_share=0, **settings)
    source = RecordSource("t", Supply("data"), pairs=True, data=data, manifest=manifest)
    return [getattr(row, "values", None) or row.message for row in source.open(split).in_order()]


@pytest.mark.parametrize(
    "layout", ["data/{split}/{side}/{name}.txt", "data/{side}/{split}/sport/{name}.txt"]
)
@pytest.mark.parametrize("sides", [("Articles", "SUMMARIES"), ("src", "tgt"), ("calls", "briefs")])
def test_paired_folders_are_pairs(layout, sides):
    for split, name in ("train", 1), ("train", 2), ("test", 3):
        texts = f"Größe {name}.\r\n\r\n{{a,b}}\r\n".encode("utf-16"), f"Short {name}\n"
        places = (layout.format(split=split, side=side, name=name) for side in sides)
        write(dict(zip(places, texts, strict=True)))
    named = {"input_field": "calls", "target_field": "briefs"} if "calls" in sides else {}
    expected = [(f"Größe {name}.\n\n{{a,b}}", f"Short {name}") for name in (1, 2, 3)]
    assert (pairs_in(**named), pairs_in("test", **named)) == (expected[:2], expected[2:])


@pytest.mark.parametrize("lonely", ["data/documents/2.txt", "data/summaries/2.txt"])
def test_a_file_without_its_partner_is_named(lonely):
    write({"data/documents/1.txt": "Long.", "data/summaries/1.txt": "Short", lonely: "Alone."})
    with pytest.raises(UserError, match=f"other folder for .*{lonely}"):
        pairs_in()
    assert pairs_in(skip_bad_rows=True) == [("Long.", "Short")]


def test_what_is_no_pair_of_texts_is_refused_or_left_out():
    write({"data/src/train.txt": "One.\nTwo.", "data/tgt/train.txt": "1\n2"})
    with pytest.raises(UserError, match=r"as train\.src and train\.tgt"):
        pairs_in()
    shutil.rmtree("data")
    write({"data/src/1.txt": "Long.", "data/tgt/1.txt": "Short", "data/metadata.csv": "a,b"})
    assert pairs_in() == [("Long.", "Short")]
    write({"data/tgt/1.txt": "{\\rtf1 Short}"})
    with pytest.raises(UserError, match="is rich text"):
        pairs_in()


def test_a_changed_or_lost_summary_is_noticed():
    write({f"data/{side}/{n}.txt": side for side in ("documents", "summaries") for n in (1, 2)})
    pairs_in(manifest=(first := Manifest()))
    first.check_contents(may_differ=True)
    write({"data/summaries/2.txt": ""})
    assert "field 'summaries' is empty" in pairs_in()[1]
    pairs_in(manifest=(again := Manifest(first.entries, contents=first.contents)))
    with pytest.raises(UserError, match=r"summaries/2\.txt changed"):
        again.check_contents(may_differ=False)
    Path("data/summaries/2.txt").unlink()
    with pytest.raises(UserError, match=r"summaries/2\.txt changed or went missing"):
        pairs_in(manifest=Manifest(first.entries))
