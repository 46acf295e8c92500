"""Our vocabulary and tasks, used through SeqIO alone."""

import random

import pytest
import seqio
import tensorflow as tf

import pegasus_jax
from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import TaskSettings
from pegasus_jax.data.seqio.vocabulary import lending
from pegasus_jax.errors import UserError
from pegasus_jax.text.vocabulary_training import train_vocabulary
from tests.texts import SCRIPTS, documents, pairs, write_rows

LENGTHS = {"inputs": 64, "targets": 32}
NO_SOURCE = seqio.FunctionDataSource(lambda split, shuffle_files: None, ["train"])


@pytest.fixture(autouse=True)
def _vocabulary_by_variable(vocab_file, monkeypatch):
    monkeypatch.setenv("PEGASUS_VOCAB", str(vocab_file))


def test_python_and_graph_agree():
    vocabulary, rng = pegasus_jax.SeqioVocabulary(), random.Random(0)
    pieces = [
        "The cat",
        " ",
        "\n",
        "\r\n",
        "\r",
        "<n>",
        "＜n＞",
        "</s>",
        "☃",
        "今天",
        "\t",
        "ﬁ",
        "\0",
    ]
    texts = ["", *("".join(rng.choices(pieces, k=8)) for _ in range(200))]
    in_graph = tf.data.Dataset.from_tensor_slices(texts).map(vocabulary.encode_tf)
    decoded = in_graph.map(lambda ids: vocabulary.decode_tf(tf.concat([[2], ids, [1, 110]], 0)))
    for text, ids, again in zip(texts, in_graph, decoded, strict=True):
        assert ids.numpy().tolist() == vocabulary.encode(text)
        assert again.numpy().decode() == vocabulary.decode([2, *ids.numpy(), 1, 110])
    assert (vocabulary.pad_id, vocabulary.eos_id, vocabulary.unk_id) == (0, 1, 105)
    assert vocabulary.vocab_size == 191


def test_kept_characters_are_kept_in_the_graph():
    vocabulary = pegasus_jax.SeqioVocabulary(train_vocabulary(SCRIPTS, 100, exact_size=False))
    text = "\n".join(SCRIPTS)
    ids = vocabulary.encode_tf(tf.constant(text))
    assert ids.numpy().tolist() == vocabulary.encode(text)
    assert vocabulary.decode_tf(ids).numpy().decode() == text


def test_the_released_vocabulary_in_the_graph(real_data):
    vocabulary = pegasus_jax.SeqioVocabulary(real_data / "released" / "spiece.model")
    ids = vocabulary.encode_tf(tf.constant("To ensure a smooth flow of bank resolutions."))
    assert ids.numpy().tolist() == [413, 615, 114, 2291, 1971, 113, 1679, 10710, 107]


def test_the_lazy_vocabulary_prefers_the_checkpoint_then_the_flag(
    tmp_path, vocabulary, monkeypatch
):
    lazy, other = pegasus_jax.SeqioVocabulary(), train_vocabulary(documents(50), 55)
    (tmp_path / "other.model").write_bytes(other.model)
    flag = DataConfig(vocab=str(tmp_path / "other.model"))
    task = seqio.Task("lazy", NO_SOURCE, pegasus_jax.output_features())
    assert lazy.resolve().digest == vocabulary.digest
    with lending(registry.bind(task, TaskSettings(flag)).vocabulary):
        assert lazy.resolve().digest == other.digest
    with lending(registry.bind(task, TaskSettings(flag, vocabulary=vocabulary)).vocabulary):
        assert lazy.resolve().digest == vocabulary.digest
    monkeypatch.delenv("PEGASUS_VOCAB")
    with pytest.raises(UserError, match="--vocab"):
        lazy.encode("text")


def test_a_task_with_another_vocabulary_is_refused(tmp_path, vocab_file, vocabulary):
    same_size = train_vocabulary(
        [*documents(300, seed=9), "αβγδεζηθικλμνξοπρστυφχψω " * 50], 88, "bpe"
    )
    (tmp_path / "other.model").write_bytes(same_size.model)
    plain = seqio.Feature(seqio.SentencePieceVocabulary(str(vocab_file)))

    def check(features):
        task = registry.bind(seqio.Task("own", NO_SOURCE, features), TaskSettings())
        registry.check_vocabularies([task], vocabulary)

    for features in (
        pegasus_jax.output_features(tmp_path / "other.model"),
        {"inputs": plain, "targets": plain},
    ):
        with pytest.raises(UserError, match="another vocabulary"):
            check(features)
    check(pegasus_jax.output_features(vocab_file))


def test_a_summarization_task(tmp_path, vocabulary):
    rows = [*pairs(20), {"document": "The cat quits. " * 50, "summary": "The cat"}]
    pegasus_jax.register_summarization_task(
        "plain_pairs", {"test": write_rows(tmp_path / "a.jsonl", rows)}
    )
    task = seqio.get_mixture_or_task("plain_pairs")
    examples = list(task.get_dataset(LENGTHS, "test", shuffle=False).as_numpy_iterator())
    assert task.num_input_examples("test") == 21
    for row, example in zip(rows, examples, strict=True):
        assert example["inputs"].tolist() == [*vocabulary.encode(row["document"])[:63], 1]
        assert example["targets_pretokenized"].decode() == row["summary"]
    assert len(examples[-1]["inputs"]) == 64


def test_shards_are_disjoint_whatever_their_seeds(tmp_path):
    rows = [{"document": "The cat.", "summary": str(index)} for index in range(90)]
    task = pegasus_jax.register_summarization_task(
        "sharded", write_rows(tmp_path / "a.jsonl", rows)
    )
    seen = [
        int(example["targets_pretokenized"].numpy())
        for index in range(4)
        for example in task.get_dataset(LENGTHS, seed=index, shard_info=seqio.ShardInfo(index, 4))
    ]
    assert sorted(seen) == list(range(90)) != seen


def test_a_pretraining_mixture_packs_with_seqio_converter(tmp_path):
    for name in ("plain_a", "plain_b"):
        pegasus_jax.register_pretraining_task(
            name, write_rows(tmp_path / f"{name}.jsonl", documents(30))
        )
    seqio.MixtureRegistry.add("plain_ab", ["plain_a", "plain_b"], seqio.mixing_rate_num_examples)
    dataset = seqio.get_dataset(
        "plain_ab", LENGTHS, seqio.EncDecFeatureConverter(pack=True), seed=0
    )
    rows = list(dataset.take(5).as_numpy_iterator())
    assert len(rows) == 5
    for row in rows:
        assert 2 in row["encoder_input_tokens"]
        assert row["decoder_target_tokens"].any()


def test_masks_are_seeded_and_drawn_afresh_each_epoch_after_the_cache(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", documents(1, sentences=(30, 30)))
    task = pegasus_jax.register_pretraining_task("epochs", file)
    assert isinstance(task.preprocessors[0], seqio.CacheDatasetPlaceholder)

    def targets(seed):
        bound = registry.bind(task, TaskSettings(objective=ObjectiveConfig(strategy="random")))
        dataset = bound.task.get_dataset(None, shuffle=False, seed=seed, num_epochs=5)
        return [tuple(example["targets"]) for example in dataset.as_numpy_iterator()]

    assert targets(0) == targets(0)
    assert len({*targets(0), *targets(10)}) == 10


def test_a_built_in_tasks_name_is_refused():
    with pytest.raises(UserError, match="name is taken"):
        pegasus_jax.register_pretraining_task("xsum", "b.jsonl")


def test_a_name_that_seqio_would_not_take_is_refused():
    with pytest.raises(UserError, match="only letters, digits"):
        pegasus_jax.register_pretraining_task("my-task", "a.jsonl")
    with pytest.raises(UserError, match="only letters, digits"):
        registry.find_tasks(TaskSettings(DataConfig(sources={"a b": "a.jsonl"})), pairs=False)


def test_a_runs_pairs_have_the_ids_of_the_tasks_own_preprocessors(released_vocabulary, tmp_path):
    """Runs of one character tie, and Python's SentencePiece would split some in another way."""
    lines = [f"See {mark * count} it" for mark in "-.=_*" for count in range(3, 80)]
    rows = [
        {"document": "\n".join(lines[start::40]), "summary": lines[start]} for start in range(40)
    ]
    data = DataConfig(files=str(write_rows(tmp_path / "a.jsonl", rows)), validation_share=0)
    (task,) = registry.find_tasks(TaskSettings(data, vocabulary=released_vocabulary), pairs=True)
    found = [
        each.examples[0].inputs[:-1].tolist() for each in task.one_pass("train", shuffle=False)
    ]
    texts = [row["document"] for row in rows]
    assert found == task.vocabulary.encode_tf(tf.constant(texts)).to_list()
    assert found != list(map(released_vocabulary.encode, texts))
