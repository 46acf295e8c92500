import bz2
import gzip
import io
import json
import lzma
import random
import tracemalloc
import zipfile

import pytest

from pegasus_jax.data.readers import MAX_RECORD_BYTES, Fields, Row, index_file, read_file
from pegasus_jax.errors import UserError
from tests.data.readers.samples import (
    PAIR,
    PAIRS,
    TEXT,
    WRITERS,
    arrow,
    framed,
    jsonl,
    parquet,
    read,
    records,
    save,
    table,
    tfrecord,
)

# From tf.io.TFRecordWriter: inputs, targets, a list `lines` and the integers `ids`.
WRITTEN_BY_TENSORFLOW = bytes.fromhex(
    "5e00000000000000d8b06ebc0a5c0a170a056c696e6573120e0a0c0a044f6e652e0a0454776f2e0a1d0a0669"
    "6e7075747312130a110a0f54686520636166c3a920736875742e0a0d0a0369647312061a040a0203040a130a"
    "077461726765747312080a060a0453687574db452b82"
)


@pytest.mark.parametrize("saved_as", ["data", "a.txt", "a.CSV", "a.jsonl"])
@pytest.mark.parametrize("name", WRITERS)
def test_content_outweighs_the_name(tmp_path, name, saved_as):
    assert read(tmp_path, saved_as, WRITERS[name](records(PAIRS))) == PAIRS


def test_broken_json_lines_keep_their_place(tmp_path):
    content = (
        '# News\n\n{"text": "Rain."}\n{"text": "Su\n[1]\n\ufeff{"text": "Fog."}\n' + "[" * 99_999
    )
    *rows, too_deep = read(tmp_path, "a.jsonl", content, TEXT)
    assert rows == [
        "line 1: the record is not valid JSON (Expecting value near '# News').",
        ("Rain.",),
        """line 4: the record is not valid JSON (Unterminated string near '{"text": "Su').""",
        "line 5: the record is not a JSON object.",
        ("Fog.",),
    ]
    assert too_deep.startswith("line 7: the record is not valid JSON")


def test_a_single_pretty_printed_object(tmp_path):
    content = json.dumps({"meta": {"id": 1}, "text": "Rain."}, indent=2)
    assert read(tmp_path, "a.json", content, TEXT) == [("Rain.",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"}, {"text": "b"}', "ends before its JSON array does"),
        ('[{"text": "a"}, {"text": "b', "record 2: the record is not valid JSON"),
        ('[{"text": "a"}, {"text" "b"}]', "record 2: .*Expecting ':'"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "goes on after its JSON array"),
        ('["a", "b"]', "record 1: the record is not a JSON object"),
        ("{'text': 'a'}\n", "not valid JSON .*double quotes"),
    ],
)
def test_json_that_cannot_be_followed(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, "a.json", content, TEXT)


@pytest.mark.parametrize(
    ("unit", "content", "rows"),
    [
        ("file", "\n A. \r\n\r\nB.\n\n", [(" A.\n\nB.", 2)]),
        ("line", "A.\n\nB.\nC.", [("A.", 1), ("B.", 3), ("C.", 4)]),
        ("paragraph", "A.\nB.\n", [("A.\nB.", 1)]),
        ("auto", "A.\nB.\n \n\nC.\n", [("A.\nB.", 1), ("C.", 5)]),
        ("auto", "\nA.\nB.\n\n\n", [("A.", 2), ("B.", 3)]),
        ("auto", "A\u2028B\x85C\x0cD\x1cE\n", [("A\u2028B\x85C\x0cD\x1cE", 1)]),
        ("paragraph", "A.\n\x0c\nB.", [("A.\n\x0c\nB.", 1)]),
        ("file", "Text, at last\nRain, again", [("Text, at last\nRain, again", 1)]),
        ("file", "Content\nRain.", [("Content\nRain.", 1)]),
    ],
)
def test_plain_text_units(tmp_path, unit, content, rows):
    found = read_file(save(tmp_path, "a.txt", content), Fields("text", text_unit=unit))
    assert list(found) == [Row((text,), line) for text, line in rows]


def test_plain_text_has_no_pairs(tmp_path):
    with pytest.raises(UserError, match="plain text, which has no fields"):
        read(tmp_path, "a.txt", "It rained.\tWet\n")


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        (PAIR, ("The café shut.", "Shut")),
        (Fields("text", "lines"), ("One.\nTwo.",)),
        (
            Fields("text", "ids"),
            "record 1: field 'ids' is a list of something other than text or turns.",
        ),
    ],
)
def test_a_record_that_tensorflow_wrote(tmp_path, fields, row):
    assert read(tmp_path, "a.tfrecord", WRITTEN_BY_TENSORFLOW, fields) == [row]


def test_damaged_tfrecords_are_bad_rows(tmp_path):
    content = tfrecord(records(PAIRS[:2])).replace(b"Monday", b"Sunday") + framed(b"\xff")
    assert read(tmp_path, "a.tfrecord", content) == [
        "record 1: the record is damaged: its checksum is wrong.",
        PAIRS[1],
        "record 3: the record is not a tf.train.Example.",
    ]


def test_a_tfrecord_file_may_begin_like_gzip(tmp_path):
    text = "x" * (0x8B1F - 26)
    content = tfrecord([{"text": text}])
    assert content.startswith(b"\x1f\x8b")
    assert read(tmp_path, "a.tfrecord", content, TEXT) == [(text,)]


def zipped(member):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(member, "Rain.")
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", zipped("xl/workbook.xml"), "as a spreadsheet"),
        ("a.csv", zipped("a.csv"), "application/zip.*Unpack"),
        ("a.docx", zipped("word/document.xml"), "cannot be read"),
        ("a.txt", b"{\\rtf1 Rain.}", "rich text"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\x00", "compressed, and cut short"),
        ("a.bz2", bz2.compress(b"Rain.")[:-5], "compressed, and cut short"),
        ("a.xz", lzma.compress(b"Rain.")[:-5], "compressed, and cut short"),
        ("a.gz", gzip.compress(gzip.compress(b"Rain.", mtime=0)), "gzip, which cannot be read"),
        ("a.pdf", b"%PDF-1.7\n", "application/pdf"),
        ("a.png", b"\x89PNG\r\n\x1a\n", "image/png"),
        ("a.arrow", arrow([{"text": "Rain."}])[:-20], "as Arrow.*cut short"),
        ("a.txt", random.Random(0).randbytes(2000), "is binary"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.tfrecord-00001-of-00002", b"Not found", "named as tfrecord"),
        ("a.jsonl.gz", gzip.compress(jsonl(records(PAIRS)).encode())[:-20], "cut short"),
        ("a.parquet", parquet(records(PAIRS))[:-20], "as Parquet.*cut short"),
        ("a.parquet", parquet(records(PAIRS)).replace(b"summary", b"summ\x82ry"), "as Parquet"),
        ("a.tfrecord", tfrecord(records(PAIRS))[:-2], "damaged at record 3"),
        ("a.tfrecord", tfrecord(records(PAIRS)) + b"x" * 40, "damaged at record 4"),
        ("a.txt", "Rain.".encode("utf-16")[:-1], "is not UTF-16.*truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read_say_why(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        index_file(save(tmp_path, name, content), TEXT)


def around_a_record_of(size, filler="x"):
    return [{"text": "Rain."}, {"text": filler * (size // len(filler))}, {"text": "Sun."}]


@pytest.mark.parametrize(
    ("name", "write", "filler"),
    [
        ("a.jsonl", jsonl, "x"),
        ("a.csv", table, "x"),
        ("a.tfrecord", tfrecord, "x"),
        ("a.txt", lambda rows: "\n\n".join(row["text"] for row in rows), "x" * 9999 + "\n."),
    ],
    ids=["jsonl", "csv", "tfrecord", "paragraph"],
)
def test_a_huge_record_is_refused_without_being_loaded(tmp_path, name, write, filler):
    rows = around_a_record_of(3 * MAX_RECORD_BYTES, filler)
    path = save(tmp_path, name, write(rows))
    tracemalloc.start()
    try:
        before, huge, after = read_file(path, TEXT)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (before.values, after.values) == (("Rain.",), ("Sun.",))
    assert "larger than the limit of 8 MiB" in huge.message
    assert peak < 2 * MAX_RECORD_BYTES


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "commas.csv", "groups.parquet"])
def test_a_record_just_under_the_limit_is_read(tmp_path, name):
    rows = around_a_record_of(MAX_RECORD_BYTES - 100)
    assert read(tmp_path, name, WRITERS[name](rows), TEXT) == [(row["text"],) for row in rows]


def test_a_huge_record_in_parquet_is_a_bad_row(tmp_path):
    rows = read(tmp_path, "a.parquet", parquet(around_a_record_of(MAX_RECORD_BYTES + 1)), TEXT)
    assert rows[1] == "record 2: the record is larger than the limit of 8 MiB."


@pytest.mark.parametrize("size", [MAX_RECORD_BYTES, 2 * MAX_RECORD_BYTES])
def test_a_huge_record_ends_a_json_array(tmp_path, size):
    with pytest.raises(UserError, match="record 2: the record is larger than"):
        read(tmp_path, "a.json", json.dumps(around_a_record_of(size)), TEXT)


def test_a_syntax_error_early_in_a_large_json_array_is_shown(tmp_path):
    content = json.dumps([{"text": "x" * 9999}] * 2000).replace("}, {", "}, {oops", 1)
    with pytest.raises(UserError, match=r"record 2: the record is not valid JSON.*oops"):
        read(tmp_path, "a.json", content, TEXT)


def test_a_huge_cell_of_many_lines_is_one_bad_row(tmp_path):
    rows = around_a_record_of(MAX_RECORD_BYTES + 99_999, 'a "quote" ' + "x" * 9999 + "\n")
    assert read(tmp_path, "a.csv", table(rows), TEXT) == [
        ("Rain.",),
        "line 3: the record is larger than the limit of 8 MiB.",
        ("Sun.",),
    ]


def test_a_quote_left_open_past_the_limit_ends_a_table(tmp_path):
    content = 'text\n"Rain.\n' + ("x" * 9999 + "\n") * 900
    with pytest.raises(UserError, match="line 2: a quote mark is never closed"):
        read(tmp_path, "a.csv", content, TEXT)
