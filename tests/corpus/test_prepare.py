import csv
import gzip
import json
import logging
import signal
import subprocess
import sys
import time
import types

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pegasus_jax.corpus import sources
from pegasus_jax.corpus.folders import CorpusOutput
from pegasus_jax.data.readers import Fields, manifest
from pegasus_jax.data.readers.folders import Listing
from pegasus_jax.errors import RunError, UserError
from tests.corpus.corpora import RETRIES, rows_in, snapshot, texts_in
from tests.texts import assert_refused, documents, put_in_the_way, write_rows

TEXTS = [f"{text} Number {number}." for number, text in enumerate(documents(600))]


@pytest.fixture
def raw(tmp_path):
    return write_rows(tmp_path / "raw.jsonl", TEXTS)


def as_training_data(*patterns):
    files = manifest.Files(tuple(map(str, patterns)), Listing.of(patterns).files("train"))
    split = manifest.Manifest().files("task/train", files, Fields("text"))
    return [row.values[0] for row in split.in_order()]


def test_every_record_is_kept_or_dropped_for_its_reason_also_when_bundles_repeat(command, tmp_path):
    good = {"text": "One two three four", "link": "https://news.example.org/1"}
    rows = [
        good | {"text": "one  two\nthree ＦＯＵＲ"},
        good,
        good | {"text": "今天下雨"},
        good | {"text": "one two three four five six"},
        good | {"text": "one two three four five six seven"},
        good | {"text": "one two three"},
        good | {"text": " "},
        good | {"text": None},
        good | {"text": 5},
        good | {"link": None},
        good | {"link": "https://notexample.org/"},
    ]
    (tmp_path / "domains.txt").write_text("example.org\n")
    record = command(
        *("prepare", "--data", write_rows(tmp_path / "raw.jsonl", rows), "--out", tmp_path / "out"),
        *("--domains", tmp_path / "domains.txt", "--url-field", "link", "--skip-bad-rows"),
        *("--min-words", 4, "--max-words", 6, "--validation-share", 0, "--json", RETRIES),
    ).json
    assert (record["records"], record["train"], record["validation"]) == (11, 3, 0)
    ones = ("bad_row", "no_url", "other_domain", "too_short", "too_long", "duplicate")
    assert record["dropped"] == {"empty": 2} | dict.fromkeys(ones, 1)
    kept = [{"text": row["text"], "url": row["link"]} for row in rows[1:4]]
    assert sorted(rows_in(tmp_path / "out"), key=str) == sorted(kept, key=str)
    stored = json.loads((tmp_path / "out" / "_corpus.json").read_text())
    assert stored == {"format": 1, "finished": True, **record}


def test_the_output_depends_on_the_records_and_not_on_their_files(
    command, tmp_path, raw, monkeypatch
):
    flags = ["--shards", 3, "--validation-share", 0.1]
    command("prepare", "--data", raw, "--out", tmp_path / "one", *flags)
    (folder := tmp_path / "mixed").mkdir()
    (folder / "a.txt").write_text(TEXTS[599], encoding="utf-16")
    with (folder / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "body"], *enumerate(TEXTS[300:599])])
    pq.write_table(pa.table({"text": TEXTS[200:300]}), folder / "c.parquet", row_group_size=30)
    array = json.dumps([{"text": text} for text in reversed(TEXTS[:200])])
    (folder / "d.json.gz").write_bytes(gzip.compress(array.encode()))
    monkeypatch.setattr(sources, "PIECE_RECORDS", 50)
    command("prepare", "--data", folder, "--out", tmp_path / "two", *flags)
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "two")


def test_the_folder_is_training_data_and_the_split_outlasts_seed_and_growth(command, tmp_path, raw):
    first, second = tmp_path / "first", tmp_path / "second"
    flags = ["--validation-share", 0.2, "--shards", 2, "--json"]
    record = command("prepare", "--data", raw, "--out", first, *flags).json
    train, held_out = as_training_data(first), as_training_data(first / "_validation")
    assert sorted(train + held_out) == sorted(TEXTS)
    assert (len(train), len(held_out)) == (record["train"], record["validation"])
    assert 90 < len(held_out) < 150
    assert record["shards"] == {name: len(texts_in(first / name)) for name in record["shards"]}
    places = [TEXTS.index(text) for text in train[:100]]
    assert 30 < sum(map(int.__lt__, places, places[1:])) < 70

    more = write_rows(tmp_path / "more.jsonl", ["A new one.", *TEXTS[:50]])
    command("prepare", "--data", more, raw, "--out", second, "--seed", 1, *flags)
    assert set(texts_in(second / "_validation")) - {"A new one."} == set(held_out)
    assert texts_in(second)[:10] != train[:10]


def test_a_failed_job_is_not_data_and_the_same_command_finishes_it(command, tmp_path, raw):
    out = tmp_path / "out"
    command("prepare", "--data", raw, "--out", out, "--shards", 3)
    before = snapshot(out)
    assert "--overwrite" in command("prepare", "--data", raw, "--out", out, status=2).err
    wrong = ["prepare", "--data", raw, "--out", out, "--overwrite", "--input-field", "nope"]
    assert "no field 'nope'" in command(*wrong, status=2).err
    assert snapshot(out) == before

    bad = write_rows(tmp_path / "bäd.jsonl", ["Fine.", {"text": 5}])
    failed = command("prepare", "--data", bad, "--out", out, "--overwrite", status=2).err
    assert "bäd.jsonl, line 2: field 'text' is a number" in failed
    assert "Traceback" not in failed
    (out / "_validation" / "validation-00000-of-00009.jsonl").write_text('{"text": "Left."}\n')
    shard = write_rows(out / "train-00000-of-00009.jsonl", ["Left behind."])
    for pattern in (out, shard, out / "train-*", out / "_validation", tmp_path):
        with pytest.raises(UserError, match="is an unfinished corpus"):
            as_training_data(pattern)
    command("prepare", "--data", raw, "--out", out, "--shards", 3)
    assert snapshot(out) == before


def test_other_files_and_the_input_are_never_replaced(command, tmp_path, raw):
    (mine := tmp_path / "mine").mkdir()
    write_rows(mine / "train-00000-of-00001.jsonl", ["Mine."])
    command("prepare", "--data", raw, "--out", tmp_path / "out")
    (tmp_path / "link").symlink_to(tmp_path / "out")
    before = snapshot(tmp_path)
    for data, out, message in [
        (raw, mine, "holds other files"),
        (tmp_path / "link", tmp_path / "out", "holds the input"),
        (mine, raw, "is not a folder"),
    ]:
        assert (
            message in command("prepare", "--data", data, "--out", out, "--overwrite", status=2).err
        )
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("train-00000-of-00007.jsonl", "file"),
        ("train-00000-of-00001.jsonl", "folder"),
        ("train-00000-of-00001.jsonl", "link"),
        ("_corpus.json", "link"),
        ("_validation", "link"),
    ],
)
def test_overwrite_replaces_only_what_the_job_wrote(command, tmp_path, raw, name, kind):
    arguments = ["prepare", "--data", raw, "--out", tmp_path / "out", "--overwrite"]
    command(*arguments)
    assert_refused(command, tmp_path, put_in_the_way(tmp_path / "out" / name, kind), *arguments)


def test_of_hidden_files_only_a_killed_jobs_are_removed(command, tmp_path, raw):
    tag = "0123456789abcdef" * 2
    mine = {".beam-notes", f".thesis.tex.{tag}", f"_validation/.cache.{tag}", ".gitignore"}
    litter = {f".beam-{tag}", f"..beam-{tag}.{tag}", f"._corpus.json.{tag}"}
    litter |= {f"_validation/.validation-00000-of-00003.jsonl.{tag}"}
    (tmp_path / "out" / "_validation").mkdir(parents=True)
    for name in mine | litter:
        (tmp_path / "out" / name).touch()
    command("prepare", "--data", raw, "--out", tmp_path / "out")
    assert (mine | litter) & set(snapshot(tmp_path / "out")) == mine


def test_a_job_that_another_overtook_does_not_finish(tmp_path):
    first, second = CorpusOutput(tmp_path), CorpusOutput(tmp_path)
    first.begin()
    second.begin()
    with pytest.raises(RunError, match="Something else changed"):
        first.finish({}, [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-word", 5], "--min-word 5 is neither a flag"),
        (["--runner=Nowhere"], "cannot use --runner Nowhere"),
        (["--min-words", 5, "--max-words", 4], "keeps nothing"),
        (["--validation-share", "nan"], "Give a share"),
        (["--url-field", "link"], "--url-field"),
        (["--shards", 100_000], "give 1 to 99,999"),
    ],
)
def test_wrong_flags_write_nothing(command, tmp_path, raw, flags, message):
    assert (
        message in command("prepare", "--data", raw, "--out", tmp_path / "o", *flags, status=2).err
    )
    assert not (tmp_path / "o").exists()


def test_keeping_nothing_is_an_error(command, tmp_path, raw):
    result = command(
        "prepare", "--data", raw, "--out", tmp_path / "o", "--min-words", 999, status=2
    )
    assert "too_short: 600" in result.err


def test_the_size_limit_counts_gzip_as_decompressed(command, tmp_path, monkeypatch):
    (file := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Again."}\n' * 100_000))
    assert file.stat().st_size < 10_000
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=5_000_000))
    result = command("prepare", "--data", file, "--out", tmp_path / "out", status=2)
    assert "shuffles in memory" in result.err
    assert not (tmp_path / "out").exists()


def test_without_beam_the_message_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    assert "[beam]" in command("prepare", "--data", __file__, "--out", "b", status=2).err


def test_training_on_many_large_gzip_files_suggests_prepare(tmp_path, monkeypatch, caplog):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "One."}\n'))
    monkeypatch.setattr(manifest, "LARGE_UNSEEKABLE_BYTES", 10)
    monkeypatch.setattr(manifest, "MOST_FILES_COPIED", 0)
    with caplog.at_level(logging.WARNING):
        as_training_data(tmp_path)
    assert "pegasus-jax prepare" in caplog.text


@pytest.mark.slow
def test_two_processes_after_a_kill_write_what_one_does(command, tmp_path):
    file = write_rows(tmp_path / "raw.jsonl", [f"Text {n % 15_000}." for n in range(20_000)])
    arguments = ["prepare", "--data", file, "--shards", "300", "--out"]
    out = tmp_path / "two"
    job = subprocess.Popen([sys.executable, "-m", "pegasus_jax", *arguments, out])
    while job.poll() is None and not any(out.glob("train-*")):
        time.sleep(0.002)
    job.kill()
    assert job.wait() == -signal.SIGKILL
    with pytest.raises(UserError, match="unfinished"):
        as_training_data(out)
    command(*arguments, out, "--direct_num_workers=2")
    command(*arguments, tmp_path / "one")
    assert snapshot(out) == snapshot(tmp_path / "one")


@pytest.mark.slow
def test_a_worker_process_reports_a_bad_row_plainly(command, tmp_path):
    bad = write_rows(tmp_path / "bad.jsonl", ["Fine.", {"text": 5}])
    flags = ["--out", tmp_path / "out", "--direct_num_workers=2"]
    result = command("prepare", "--data", bad, *flags, status=2)
    assert "bad.jsonl, line 2: field 'text' is a number" in result.err
    assert "Traceback" not in result.err
