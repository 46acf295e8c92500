"""The objective as a preprocessor of anyone's SeqIO task."""

import functools

import pytest
import seqio
import tensorflow as tf

import pegasus_jax
from pegasus_jax import UserError
from tests.texts import documents, write_rows

TEXTS = [" ".join(text.split()) for text in documents(12, sentences=(4, 4))]
LENGTHS = {"inputs": 200, "targets": 100}


def source(split, shuffle_files, seed=None):
    return tf.data.Dataset.from_tensor_slices({"text": TEXTS, "number": range(len(TEXTS))})


def parts(features, *before, **settings):
    step = functools.partial(pegasus_jax.gap_sentences, **settings)
    return seqio.FunctionDataSource(source, ["train"]), features, [*before, step]


def examples(features, *before, seed=0, **settings):
    task = seqio.Task("mine", *parts(features, *before, **settings))
    return list(task.get_dataset(LENGTHS, "train", shuffle=False, seed=seed).as_numpy_iterator())


@pytest.fixture
def features(vocab_file):
    return pegasus_jax.output_features(str(vocab_file))


def test_a_plain_task_hides_the_sentences_and_keeps_its_other_features(features, vocabulary):
    found = examples(features, strategy="lead", gap_ratio=0.25)
    assert [each["number"] for each in found] == [*range(len(TEXTS))]
    for example, text in zip(found, TEXTS, strict=True):
        first, _, rest = text.partition(". ")
        assert example["targets"].tolist() == [*vocabulary.encode(f"{first}."), 1]
        assert example["inputs"].tolist() == [2, *vocabulary.encode(rest), 1]


def test_its_gaps_follow_seqios_seed(features):
    first, again, other = (
        [each["targets"].tolist() for each in examples(features, seed=seed, strategy="random")]
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_wrong_use_is_refused(features):
    with pytest.raises(UserError, match="Did you mean 'gap_ratio'"):
        examples(features, gap_rate=0.2)
    with pytest.raises(UserError, match="from the feature 'text'"):
        examples(features, seqio.map_over_dataset(lambda each: {"body": each["text"]}))
    theirs = seqio.Feature(seqio.ByteVocabulary())
    with pytest.raises(UserError, match="a ByteVocabulary lacks"):
        examples({"inputs": theirs, "targets": theirs})


def test_what_a_task_leaves_open_is_the_runs(command, vocab_file):
    seqio.TaskRegistry.add("halves", *parts(pegasus_jax.output_features(), gap_ratio=0.5))
    preview = ["preview", "--task", "halves", "--vocab", vocab_file, "--limit", 1]
    shown = command(*preview, "--objective", "lead").out
    assert any(". ".join(text.split(". ")[:2]) in shown for text in TEXTS)
    assert "inputs: [MASK1] [MASK1] The" in shown
    assert "Remove one of them" in command(*preview, "--gap-ratio", 0.1, status=2).err


def test_preview_shows_the_prefix_once_as_training_has_it(command, vocab_file, tmp_path):
    text = "The cat quits. The dog moves."
    data = write_rows(tmp_path / "corpus.jsonl", [text, f"extra {text}"])
    preview = ["preview", "--data", data, "--vocab", vocab_file, "--objective", "lead", "--json"]
    shown = command(*preview, "--gin.Data.prefix='extra '").json_lines
    assert [(each["inputs"], each["targets"]) for each in shown] == [
        ("extra [MASK1] The dog moves.", "The cat quits.")
    ] * 2
