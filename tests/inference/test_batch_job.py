"""`summarize --out`. A stand-in for the decoder keeps the quick tests from compiling."""

import csv
import datetime
import decimal
import itertools
import json
import logging
import os
import re
import signal
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import batch_soak
from pegasus_jax.decoding.batches import Decoded
from pegasus_jax.inference import countdown, job_folder, outputs, resuming, writer
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.runtime import paths
from pegasus_jax.store import lease
from pegasus_jax.store.journal import Journal
from tests.jobs import run_job
from tests.texts import (
    OBSTACLES,
    assert_refused,
    documents,
    everything_in,
    put_in_the_way,
    read_rows,
    write_rows,
)

CHECKPOINT = Path(__file__).parents[1] / "checkpoints/format_1/run"
ROWS = [{"id": number, "text": text} for number, text in enumerate(documents(40))]
JOURNAL = Path(".out.jsonl.job/rows.jsonl")


class Copier:
    """Writes a document's first ids. Its score gives away its companions, as rounding can."""

    keeps_values = False

    def __init__(self):
        self.rows, self.seen, self.before_group = 2, 0, lambda: None

    def lay_out(self, weights, consume):
        return weights

    def __call__(self, weights, inputs, settings):
        self.before_group()
        self.seen += len(inputs)
        score = np.array([-1.0 - sum(map(len, inputs))])
        for index, ids in reversed(list(enumerate(inputs))):
            yield {index: Decoded(ids[None, :9], score)}

    def act_after(self, count, action):
        self.seen = 0
        self.before_group = lambda: self.seen >= count and action()


def die():
    raise KeyboardInterrupt


@pytest.fixture
def decoder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(lease.SETTLE_SECONDS, False, 0)
    monkeypatch.setattr(writer, "BatchDecoder", lambda *_, **__: copier)
    monkeypatch.setattr(writer, "load_weights", lambda *_: None)
    write_rows(Path("in.jsonl"), ROWS)
    return (copier := Copier())


@pytest.fixture
def job(command, decoder):
    def run(*more, source="in.jsonl", out="out.jsonl", status=0):
        arguments = ["--checkpoint", CHECKPOINT, source, "--out", out, *more]
        arguments += ["--long-documents", "cut"] * ("--long-documents" not in more)
        return command("summarize", *arguments, status=status)

    return run


def read_any(name):
    if name.endswith(".csv"):
        with open(name, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
    return pq.read_table(name).to_pylist() if name.endswith(".parquet") else read_rows(Path(name))


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "new/out.parquet"])
def test_rows_come_in_order_and_a_killed_job_ends_with_the_same_bytes(job, decoder, out):
    whole = out.replace("out", "whole")
    assert job("--keep", "id", "--json", out=whole).json == {"rows": 40, "bad_rows": 0}
    rows, vocabulary = read_any(whole), open_checkpoint(CHECKPOINT).about.vocabulary
    assert list(rows[0]) == ["id", "summary", "score", "unfinished", "truncated"]
    assert [(int(row["id"]), row["summary"]) for row in rows] == [
        (row["id"], vocabulary.decode(vocabulary.encode(row["text"])[:9]).strip()) for row in ROWS
    ]
    decoder.act_after(6, die)
    job("--keep", "id", out=out, status=130)
    assert not Path(out).exists()
    decoder.act_after(99, die)
    assert "6 of 40 rows are done" in job("--keep", "id", out=out).err
    assert (decoder.seen, Path(out).read_bytes()) == (34, Path(whole).read_bytes())
    assert os.listdir(Path(out).with_name(f".{Path(out).name}.job")) == ["job.json"]
    assert "finished already" in job("--keep", "id", out=out).err
    assert decoder.seen == 34


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved[:-1],
        lambda saved: saved[:-300],
        lambda saved: saved + bytes(50),
        lambda saved: saved[:500] + bytes(9) + saved[509:],
        lambda saved: saved + saved,
        lambda saved: b"",
    ],
)
def test_a_group_that_was_saved_in_part_is_decoded_with_the_same_companions(job, decoder, damage):
    job(out="whole.jsonl")
    decoder.act_after(14, die)
    job(status=130)
    JOURNAL.write_bytes(damage(JOURNAL.read_bytes()))
    decoder.act_after(99, die)
    job()
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("owner", "name"),
    [(job_folder.JobFolder, "saved_rows"), (paths, "checksum"), (Journal, "remove")],
)
def test_a_kill_while_the_output_is_written_costs_no_decoding(
    job, decoder, monkeypatch, owner, name
):
    job(out="whole.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: JOURNAL.exists() and die())
        job(status=130)
    decoder.act_after(0, die)
    job()
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert not JOURNAL.exists()


def test_sigterm_ends_with_75_and_the_heartbeat_counts_saved_rows(job, decoder, monkeypatch):
    monkeypatch.setenv("PEGASUS_HEARTBEAT_FILE", "heartbeat")
    decoder.act_after(6, lambda: signal.raise_signal(signal.SIGTERM))
    assert "6 of 40 documents done. Run the same command again" in job(status=75).err
    assert Path("heartbeat").read_text() == "6"


def test_progress_tells_the_time_left_at_the_rate_since_the_first_batch(monkeypatch, caplog):
    clock = iter([0, 100, 120])
    monkeypatch.setattr(countdown, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    caplog.set_level(logging.INFO, "pegasus_jax")

    def stream_ids(groups, after_batch):
        after_batch(50)
        after_batch(50)
        yield die()

    model = types.SimpleNamespace(rows=50, input_length=64, stream_ids=stream_ids)
    with pytest.raises(KeyboardInterrupt):
        resuming.summarize_rest(model, None, 750, 1500, None, None)
    assert caplog.messages == ["850 of 1,500 documents: 2.5 a second, 04:20 left"]


@pytest.mark.parametrize("stop_at", [6, 99], ids=["unfinished", "finished"])
def test_other_input_or_settings_are_refused_until_the_work_is_deleted(job, decoder, stop_at):
    decoder.act_after(stop_at, die)
    job("--keep", "id", status=130 * (stop_at < 40))
    write_rows(Path("text.jsonl"), [*ROWS[:-1], ROWS[-1] | {"text": "Other."}])
    write_rows(Path("id.jsonl"), [*ROWS[:-1], ROWS[-1] | {"id": "39"}])
    other = next(CHECKPOINT.parent.glob("split_folder/run"))
    before = everything_in(Path.cwd())
    for cause, source, *more in [
        ("other data", "text.jsonl"),
        ("other data", "id.jsonl"),
        ("other weights", "in.jsonl", "--checkpoint", other),
        ("max_length", "in.jsonl", "--max-length", 3),
        ("input_length", "in.jsonl", "--input-length", 9),
        ("dtype 'float32', not 'bfloat16'", "in.jsonl", "--gin.Compute.dtype='bfloat16'"),
        ("keep 'id', not 'id,text'", "in.jsonl", "--keep", "text"),
        ("n_best None, not 1", "in.jsonl", "--n-best", 1),
        ("skip_bad_rows False", "in.jsonl", "--skip-bad-rows"),
    ]:
        assert f"made with {cause}" in job("--keep", "id", *more, source=source, status=2).err
    assert everything_in(Path.cwd()) == before
    decoder.act_after(99, die)
    pq.write_table(pa.Table.from_pylist(ROWS), "moved.parquet")
    job("--keep", "id", "--batch-size", 3, source="moved.parquet")
    Path("out.jsonl").unlink()
    job("--max-length", 3)


@pytest.mark.parametrize("stop_at", [6, 99], ids=["unfinished", "finished"])
def test_a_setting_that_the_jobs_release_lacked_was_at_its_default(job, decoder, stop_at):
    decoder.act_after(stop_at, die)
    job(status=130 * (stop_at < 40))
    record = json.loads((file := JOURNAL.with_name("job.json")).read_text())
    del record["origin"]["settings"]["repetition_penalty"]
    file.write_text(json.dumps(record))
    assert "made with repetition_penalty 1.0, not 2" in job("--repetition-penalty", 2, status=2).err
    decoder.act_after(99, die)
    job()
    assert decoder.seen == max(40 - stop_at, 0)


def test_input_that_changes_during_the_job_leaves_no_wrong_row(job, decoder):
    write_rows(Path("in-first.jsonl"), ROWS)
    job(out="whole.jsonl", source="in*")
    decoder.act_after(2, lambda: write_rows(Path("in.jsonl"), ROWS[::-1]))
    assert "has changed while the job ran" in job(source="in*", status=2).err
    decoder.act_after(99, die)
    write_rows(Path("in.jsonl"), ROWS)
    job(source="in*")
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("out.jsonl", kind) for kind in OBSTACLES),
        *((f".out.jsonl.job{name}", "file") for name in ("", "/job.json", "/rows.jsonl")),
    ],
)
def test_what_is_not_its_own_is_refused(command, decoder, tmp_path, name, kind):
    obstacle = put_in_the_way(tmp_path / name, kind)
    arguments = ["summarize", "--checkpoint", CHECKPOINT, "in.jsonl", "--out", "out.jsonl"]
    assert_refused(command, tmp_path, obstacle, *arguments)


def test_an_edited_output_a_late_file_a_second_job_and_a_later_format_are_refused(job, decoder):
    decoder.act_after(6, lambda: Path("out.jsonl").write_text("mine"))
    assert "out.jsonl is in the way" in job(status=2).err
    assert Path("out.jsonl").read_text() == "mine"
    Path("out.jsonl").unlink()
    job()
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace("The", "Thy", 1))
    assert "out.jsonl is in the way" in job(status=2).err
    JOURNAL.with_name("job.json").write_text('{"format": 3}')
    assert "Upgrade" in job(status=2).err


def test_one_job_writes_a_file_at_a_time(job, monkeypatch):
    monkeypatch.setattr(lease, "DYING_SECONDS", 0)
    (other := lease.Lease(paths.as_path(JOURNAL.parent))).acquire()
    assert re.search("Another job is running .* another --out", job(status=2).err)
    other.release()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.jsonl --out out.txt", ".jsonl, .csv, .parquet"),
        ("in.jsonl --keep id", "Add --out"),
        ("in.jsonl --skip-bad-rows", "Add --out"),
        ("--out out.csv", "takes no pipe"),
        ("in.jsonl --out in.jsonl", "inside the input"),
        (". --out out.csv", "inside the input"),
        ("in.jsonl --out out.csv --keep id,url", "no field 'url' beside its documents"),
        ("in.jsonl --out out.csv --keep id,", "empty name"),
        ("in.jsonl --out out.csv --keep summary", "--keep original_summary=summary"),
        ("in.jsonl --out out.csv --gin.Hardware.platform='tpu'", "set up for TPUs"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(command, decoder, arguments, message):
    result = command("summarize", "--checkpoint", CHECKPOINT, *arguments.split(), status=2)
    assert message in result.err
    assert os.listdir() == ["in.jsonl"]


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet"])
def test_a_bad_row_is_refused_before_decoding_or_recorded_in_its_place(job, decoder, out):
    lines = ['{"id": 1, "text": "One."}', '{"id": 2, "te', '{"id": 3, "text": 7}', '{"text": ""}']
    Path("in.jsonl").write_text("\n".join(lines))
    assert "line 2" in job(out=out, status=2).err
    assert (decoder.seen, os.listdir()) == (0, ["in.jsonl"])
    result = job("--skip-bad-rows", "--keep", "id", "--n-best", 1, "--json", out=out)
    assert result.json == {"rows": 4, "bad_rows": 2}
    good, broken, number, empty = read_any(out)
    assert [row["id"] for row in (good, broken, number, empty)] == [1, None, 3, None]
    assert (good["error"], empty["error"], empty["summary"]) == (None, None, "")
    assert good["n_best"] == [{key: good[key] for key in ("summary", "score", "unfinished")}]
    assert "in.jsonl, line 2: the record is not valid JSON" in broken["error"]
    assert "line 3: field 'text' is a number" in number["error"]
    assert (number["summary"], number["score"], number["n_best"]) == (None, None, None)


def test_kept_values_keep_their_types_where_the_format_has_them(job):
    kept = {
        "id": [None, 2**60 + 1],
        "day": [datetime.date(2020, 1, 2)] * 2,
        "price": [decimal.Decimal("1.50"), decimal.Decimal("100.25")],
        "meta": [{"tags": []}, {"tags": ["é"]}],
        "note": ["=1+1", 'a,"b"\r\nc'],
    }
    pq.write_table(pa.table(kept | {"text": ["One.", "Two."]}), "in.parquet")
    for out in ("out.parquet", "out.jsonl", "out.csv"):
        job("--keep", ",".join(kept), "--keep", "tag=meta.tags.0", source="in.parquet", out=out)
    assert pq.read_table("out.parquet", columns=list(kept)).to_pydict() == kept
    assert [list(row.values())[:6] for row in read_any("out.jsonl")] == [
        [None, "2020-01-02", "1.50", {"tags": []}, "=1+1", None],
        [2**60 + 1, "2020-01-02", "100.25", {"tags": ["é"]}, 'a,"b"\r\nc', "é"],
    ]
    assert [list(row.values())[:6] for row in read_any("out.csv")] == [
        ["", "2020-01-02", "1.50", '{"tags": []}', "'=1+1", ""],
        [str(2**60 + 1), "2020-01-02", "100.25", '{"tags": ["é"]}', 'a,"b"\r\nc', "é"],
    ]


def test_values_of_no_one_type_are_text_in_parquet(job):
    columns = {"a": [1, "x"], "b": [2**60 + 1, 0.5], "c": [{}, {}], "d": [2**70, float("nan")]}
    columns |= {"e": ["\ud83d", None], "text": ["One.", "Two."]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job("--keep", "a,b,c,d,e", out="out.parquet")
    assert [list(row.values())[:5] for row in read_any("out.parquet")] == [
        ["1", str(2**60 + 1), "{}", str(2**70), "\ufffd"],
        ["x", "0.5", "{}", None, None],
    ]


def write_parquet(name, rows):
    with open(name, "wb") as file:
        outputs.writer_for(Path(name))({"kept": None}, rows, file)
    return pq.ParquetFile(name)


@pytest.mark.parametrize(
    ("first", "last", "as_text"),
    [
        (None, 2**60 + 1, None),
        (decimal.Decimal("1.50"), decimal.Decimal("100.25"), None),
        ({"tags": []}, {"tags": ["é"]}, None),
        (1, "x", ("1", "x")),
        (2**60 + 1, 0.5, (str(2**60 + 1), "0.5")),
    ],
)
def test_a_columns_type_suits_its_last_row_group_too(tmp_path, first, last, as_text):
    written = write_parquet(tmp_path / "a.parquet", [[first]] * 4096 + [[last]])
    values = written.read()["kept"].to_pylist()
    assert written.metadata.row_group(1).num_rows == 1
    assert (values[0], values[-1]) == (as_text or (first, last))


def write_tfrecord(table, name):
    import tensorflow as tf

    with tf.io.TFRecordWriter(name) as records:
        for row in table.to_dict("records"):
            example = tf.train.Example()
            for key, value in row.items():
                example.features.feature[key].bytes_list.value.append(value.encode())
            records.write(example.SerializeToString())


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda table, name: table.to_csv(name, sep=";", encoding="utf-16")),
        ("a.csv.gz", lambda table, name: table.to_csv(name, index=False)),
        ("a.xlsx", lambda table, name: table.to_excel(name)),
        ("a.json", lambda table, name: table.to_json(name)),
        ("a.arrow", lambda table, name: table.to_feather(name)),
        ("a.tfrecord", write_tfrecord),
    ],
)
def test_fields_are_kept_from_every_format(job, name, write):
    write(pd.DataFrame({"Doc ID": ["007", "é"], "text": ["The cat.", "The dog."]}), name)
    job("--keep", "doc_id,was=text", source=name)
    assert [list(row.items())[:2] for row in read_any("out.jsonl")] == [
        [("doc_id", "007"), ("was", "The cat.")],
        [("doc_id", "é"), ("was", "The dog.")],
    ]


def test_plain_text_has_a_file_and_a_line_and_no_rows_give_an_empty_table(job):
    Path("texts").mkdir()
    for name, text in (("a.txt", "\nThe cat."), ("b.txt", "")):
        Path("texts", name).write_text(text)
    job("--keep", "file,line", source="texts")
    found = [(Path(row["file"]).name, row["line"], row["summary"]) for row in read_any("out.jsonl")]
    assert found == [("a.txt", 2, "The cat."), ("b.txt", 1, "")]
    assert (
        "'file', 'line', 'text'" in job("--keep", "id", source="texts", out="a.csv", status=2).err
    )
    Path("none.jsonl").touch()
    job("--keep", "id", source="none.jsonl", out="none.parquet")
    assert pq.read_table("none.parquet").shape == (0, 5)


def peak_memory(work, *arguments, **options):
    tracemalloc.start()
    work(*arguments, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_memory_does_not_grow_with_the_rows(job, decoder, monkeypatch):
    monkeypatch.setattr(paths, "checksum", lambda file: "")  # Its buffer would hide the rest.
    peaks, size = [], 20_000  # The rows must far outweigh the garbage that a peak may include.
    for count in (40, 200, 1000):  # The first run fills the caches.
        rows = ({"id": "x" * size, "text": "The cat."} for _ in itertools.repeat(None, count))
        write_rows(Path("in.jsonl"), rows)
        peaks.append(peak_memory(job, "--keep", "id", out=f"{count}.jsonl"))
    assert peaks[2] - peaks[1] < 800 * size / 4


def test_nor_with_the_row_groups_of_parquet(tmp_path):
    few, many = (
        peak_memory(write_parquet, tmp_path / "a.parquet", ([f"{n:1000}"] for n in range(count)))
        for count in (13_000, 43_000)
    )
    assert many - few < 30_000 * 1000 / 4


@pytest.mark.slow
def test_real_kills_devices_and_processes_change_no_summary(tmp_path):
    batch_soak.prepare(tmp_path, 3000)
    found = batch_soak.trial(tmp_path, 3000, kills=3)
    assert found["same_bytes"]
    assert found["kills"]["decoding"]
    rows = read_rows(tmp_path / "whole.jsonl")
    assert [row["id"] for row in rows] == [n if n % 997 else None for n in range(1, 3001)]
    assert len({row["summary"] for row in rows}) > 30
    for name, layout in (("eight.jsonl", {"devices": 8}), ("two.jsonl", {"processes": 2})):
        results = run_job([*batch_soak.arguments(tmp_path, name), "--batch-size=64"], **layout)
        assert {result.status for result in results} == {0}, results
        other = read_rows(tmp_path / name)
        # Where the summaries differ, these scores show a tie.
        assert [(row["id"], row["score"]) for row in other] == [
            (row["id"], row["score"] and pytest.approx(row["score"], rel=1e-4)) for row in rows
        ]
        assert sum(a["summary"] != b["summary"] for a, b in zip(rows, other, strict=True)) < 3
