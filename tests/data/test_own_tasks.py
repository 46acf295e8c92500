"""Tasks in the user's own files."""

import re
import sys

import pytest
import seqio
import tensorflow as tf

import pegasus_jax
from tests.texts import documents

TEXTS = documents(400, sentences=(1, 3))


@pytest.fixture(autouse=True)
def _own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("last_step", ["append_eos", "append_eos_after_trim"])
@pytest.mark.parametrize("length", [15, 23])
def test_a_plain_task_counts_what_it_cuts(command, vocab_file, vocabulary, last_step, length):
    def source(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensor_slices({"inputs": TEXTS, "targets": ["The cat"] * 400})

    name = f"{last_step}_{length}"
    seqio.TaskRegistry.add(
        name,
        seqio.FunctionDataSource(source, ["train"]),
        pegasus_jax.output_features(),
        [seqio.preprocessors.tokenize, getattr(seqio.preprocessors, last_step)],
    )
    sizes = [len(vocabulary.encode(text)) + 1 for text in TEXTS]
    cut = sum(size > length for size in sizes)
    assert length in sizes  # Rows that are full, and whole.
    preview = "preview", "--task", name, "--vocab", vocab_file, "--input-length", length
    assert "inputs cut 0 " in command(*preview).out
    shown = command(*preview, "--long-documents", "cut")
    assert int(re.search(r"inputs cut (\d+)", shown.out)[1]) == cut > 0
    assert "targets cut 0 " in shown.out
    assert (f"{cut / 400:.1%} of the inputs are cut" in shown.err) == (length == 15)


def test_a_vocabulary_in_a_closure_is_the_runs(command, vocab_file):
    theirs = pegasus_jax.SeqioVocabulary()

    def source(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensors({"inputs": "The cat quits.", "targets": "The cat"})

    def encode(dataset):
        return dataset.map(lambda texts: tf.nest.map_structure(theirs.encode_tf, texts))

    features = pegasus_jax.output_features()
    seqio.TaskRegistry.add(
        "closure", seqio.FunctionDataSource(source, ["train"]), features, [encode]
    )
    assert "The cat quits." in command("preview", "--task", "closure", "--vocab", vocab_file).out
    with pytest.raises(pegasus_jax.UserError, match="No vocabulary is set"):
        theirs.encode("The run is over.")


def test_a_task_that_calls_one_of_ours_is_told_what_it_misses(command, vocab_file, micro):
    inner = pegasus_jax.register_summarization_task("inner", micro.pairs)
    calling = seqio.FunctionDataSource(
        lambda split, shuffle_files, seed=None: inner.source.get_dataset(split), ["train"]
    )
    for name, source in (("calling", calling), ("borrowing", inner.source)):
        seqio.TaskRegistry.add(name, source, inner.output_features, [seqio.preprocessors.tokenize])
        log = command("preview", "--task", name, "--vocab", vocab_file).err
        assert ("inside another task's code" in log) == (name == "calling")


def test_a_module_imports_the_files_beside_it(command, tmp_path):
    registering = "import pegasus_jax\npegasus_jax.register_pretraining_task({}, 'a.jsonl')\n"
    (tmp_path / "beside_names.py").write_text("NAME = 'named_beside'\n")
    (tmp_path / "beside_base.py").write_text(registering.format("'in_both'"))
    (tmp_path / "my-tasks.py").write_text(
        "import beside_base, beside_names\n" + registering.format("beside_names.NAME")
    )
    modules = ["--module", tmp_path / "my-tasks.py", "--module", tmp_path / "beside_base.py"]
    names = {row["name"] for row in command("tasks", *modules, "--json").json_lines}
    assert {"named_beside", "in_both"} <= names


def test_a_module_named_as_a_library_hides_nothing(command, tmp_path):
    (tmp_path / "json.py").write_text(
        "import json, pegasus_jax\npegasus_jax.register_pretraining_task(json.loads('\"j\"'), 'a')"
    )
    listed = command("tasks", "--module", tmp_path / "json.py", "--json").json_lines
    assert "j" in [row["name"] for row in listed]


def test_a_module_that_failed_fails_again(command, tmp_path):
    (tmp_path / "half-done.py").write_text("1 / 0\n")
    for _ in range(2):
        assert (
            "ZeroDivision" in command("tasks", "--module", tmp_path / "half-done.py", status=2).err
        )
