import itertools

import pytest
import seqio
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from pegasus_jax.data import registry, settings, tfds_split
from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.examples import one_pass
from pegasus_jax.data.order import one_shuffled_pass
from pegasus_jax.errors import UserError
from tests.texts import documents, pairs, write_rows

DOWNSTREAM = [
    "aeslc",
    "arxiv",
    "big_patent",
    "billsum",
    "cnn_dailymail",
    "gigaword",
    "multi_news",
    "newsroom",
    "pubmed",
    "reddit_tifu",
    "wikihow",
    "xsum",
]
LENGTHS = {"inputs": 64, "targets": 32}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    registry.import_tasks(())


@pytest.fixture
def using(vocabulary):
    return lambda **data: settings.use(settings.Settings(DataConfig(**data), vocabulary=vocabulary))


@pytest.mark.parametrize("name", [*DOWNSTREAM, "c4", "news"])
def test_a_task_reads_its_data_set_as_tfds_declares_it(name, using, monkeypatch):
    task = seqio.get_mixture_or_task(name)
    origin = task.source.registered_origin
    with tfds.testing.mock_data(num_examples=10), using():
        builder = tfds.builder(origin.tfds_name)  # Fails for an unknown name, config or version.
        stored = {spec.partition("[")[0] for spec in origin.tfds_splits.values()}
        splits = [tfds.core.SplitInfo(each, shard_lengths=[10], num_bytes=1) for each in stored]
        builder.info.set_splits(tfds.core.SplitDict(splits))
        monkeypatch.setattr(tfds_split, "_prepared_builder", lambda *_: builder)

        fields = (origin.input_field, origin.target_field) if name in DOWNSTREAM else ("text",)
        assert builder.info.supervised_keys in (fields, None)
        expected = next(builder.as_dataset(split="train").as_numpy_iterator())
        first = next(task.source.open("train").in_order())
        assert first.values == tuple(expected[field].decode() for field in fields)
        if name in DOWNSTREAM:
            example = next(task.get_dataset(LENGTHS, "test", shuffle=False).as_numpy_iterator())
            assert example["targets"][-1] == 1
            assert {"train", "validation", "test"} <= set(task.splits)


def prepare(folder, name, version, config, examples, fields):
    """A real TFDS directory, in several shards."""
    builder = tfds.dataset_builders.AdhocBuilder(
        name=name,
        version=version,
        config=config,
        features=tfds.features.FeaturesDict({field: tfds.features.Text() for field in fields}),
        split_datasets={
            split: [(key, dict(zip(fields, row, strict=True))) for key, row in enumerate(rows)]
            for split, rows in examples.items()
        },
        data_dir=folder,
        disable_shuffling=True,
    )
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=3))


def test_splits_cut_from_train_are_in_order_and_disjoint(tmp_path, using):
    rows = [("The cat.", str(index)) for index in range(1000)]
    prepare(tmp_path, "reddit_tifu", "1.1.2", "long", {"train": rows}, ("documents", "tldr"))
    prepare(
        tmp_path, "billsum", "3.0.0", None, {"train": rows, "test": rows[:5]}, ("text", "summary")
    )
    expected = {
        "reddit_tifu": {"train": (0, 800), "validation": (800, 900), "test": (900, 1000)},
        "billsum": {"train": (0, 900), "validation": (900, 1000), "train[:10]": (0, 10)},
    }
    with using(tfds_dir=str(tmp_path)):
        for name, splits in expected.items():
            for split, span in splits.items():
                records = seqio.get_mixture_or_task(name).source.open(split)
                assert [int(row.values[1]) for row in records.in_order()] == list(range(*span))
        shuffled = one_shuffled_pass(seqio.get_mixture_or_task("billsum").source.open("train"), 0)
        assert sorted(int(row.values[1]) for row in shuffled) == list(range(900))


def test_aeslc_prepared_by_the_tfds_builder(tmp_path, using, vocabulary, monkeypatch):
    rows = pairs(12)
    raw = tmp_path / "raw" / "AESLC-master" / "enron_subject_line"
    for split, (index, row) in itertools.product(("train", "dev", "test"), enumerate(rows)):
        (raw / split).mkdir(parents=True, exist_ok=True)
        text = f"{row['document']}\n\n@subject\n{row['summary']}\n\n"
        (raw / split / f"{index}.subject").write_text(text)
    monkeypatch.setattr(
        tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path / "raw"
    )
    tfds.builder("aeslc", data_dir=tmp_path / "tfds").download_and_prepare()

    with using(tfds_dir=str(tmp_path / "tfds")):
        outcomes = list(one_pass(seqio.get_mixture_or_task("aeslc"), "validation", shuffle=False))
    found = [[vocabulary.decode(ids) for ids in each.examples[0][:2]] for each in outcomes]
    assert sorted(found) == sorted([row["document"], row["summary"]] for row in rows)


def test_data_that_is_not_prepared_says_how_to_get_it(tmp_path, using):
    with using(tfds_dir=str(tmp_path)), pytest.raises(UserError, match=r"tfds build xsum:1\.1\.0"):
        seqio.get_mixture_or_task("xsum").get_dataset(LENGTHS)
    assert not list(tmp_path.iterdir())


def test_any_task_can_read_local_files(tmp_path, using):
    file = write_rows(tmp_path / "a.jsonl", pairs(7))
    with using(task="xsum", files=(file,)):
        assert seqio.get_mixture_or_task("xsum").num_input_examples("train") == 7
    with using(task="billsum", sources={"billsum": {"test": file}}):
        assert seqio.get_mixture_or_task("billsum").splits == ("test",)


def test_the_mixture_is_weighted_by_counts_unless_gin_says_otherwise(tmp_path, using):
    rows = [(text,) for text in documents(30)]
    prepare(tmp_path, "c4", "3.1.0", "en", {"train": rows, "validation": rows[:3]}, ("text",))
    news = {"news": write_rows(tmp_path / "news.jsonl", documents(10))}
    for mixture, expected in (({}, [0.75, 0.25]), ({"c4": 1.0, "news": 4.0}, [0.2, 0.8])):
        with using(task="c4_news", tfds_dir=str(tmp_path), sources=news, mixture=mixture):
            rates = registry.mixing_rates(registry.find_tasks(pairs=False))
            assert list(rates.values()) == expected
    with using(task="c4_news", mixture={"news": 2.0}), pytest.raises(UserError, match="each"):
        registry.mixing_rates(registry.find_tasks(pairs=False))
