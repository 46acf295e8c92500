"""A tokenizer.json against Transformers' tokenizer: alone, in SeqIO, and under gap sentences."""

import pickle

import numpy as np
import pytest
import seqio
import tensorflow as tf
import tokenizers
import transformers

import pegasus_jax
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.examples import ExampleMaker
from pegasus_jax.errors import UserError
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.text.vocabulary import Vocabulary
from tests.interop.barts import save_small_bart
from tests.interop.foreign import copy_without, update_json
from tests.interop.test_tokenizers import assert_same_in_a_graph, read
from tests.texts import SCRIPTS, documents, write_rows

TEXTS = [*documents(20), *SCRIPTS, " two  spaces ", "\n\na\tb\n", "it's 🙂\0"]


@pytest.fixture
def ours(bart):
    return Vocabulary.load(bart / "tokenizer.json")


def their_ids(folder, texts):
    """With their first three ids in our order."""
    rows = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    return [[{0: 2, 1: 0, 2: 1}.get(each, each) for each in row] for row in rows]


def ended(vocabulary, texts):
    return [[*vocabulary.encode(text), 1] for text in texts]


def test_ids_equal_the_tokenizers_and_give_the_text_back(bart, ours):
    assert ended(pickle.loads(pickle.dumps(ours)), TEXTS) == their_ids(bart, TEXTS)
    assert [ours.decode([*ids, 50]) for ids in ended(ours, TEXTS)] == TEXTS
    assert ours.decode([-100, *ours.encode("a b")]) == "a b"
    assert ours.encode("") == []
    assert ours.encode("a\r\nb") == ours.encode("a\nb")


def test_typed_control_tokens_stay_text_and_added_ones_do_not(tmp_path):
    folder = save_small_bart(tmp_path, added=["<hl>", "[SEP]"])
    vocabulary, typed = open_checkpoint(folder).about.vocabulary, "<s> a </s><pad><unk> <mask>"
    assert vocabulary.decode(vocabulary.encode(typed)) == typed
    marked = ["The <hl> cat<hl>[SEP]."]
    assert ended(vocabulary, marked) == their_ids(folder, marked)
    assert vocabulary.decode(vocabulary.encode(marked[0])) == "The  cat."


def test_spare_rows_keep_the_mask_and_may_belong_to_tokens_of_another_file(bart, ours, tmp_path):
    folder = copy_without(bart, tmp_path / "model")
    spare = read(folder, ours.size + 5, ("bart",))
    assert (spare.digest, spare.ids.token_mask) == (ours.digest, ours.size - 1)
    assert_same_in_a_graph(spare, TEXTS)
    update_json(folder / "added_tokens.json", **{"<hl>": ours.size})
    marked = ["The <hl> cat<hl>."]
    assert ended(read(folder, ours.size + 5, ("bart",)), marked) == their_ids(folder, marked)
    assert ours.size in their_ids(folder, marked)[0]


def test_a_prefix_space_is_followed_and_saved_limits_are_not(bart, tmp_path):
    folder = copy_without(bart, tmp_path / "model")
    update_json(folder / "tokenizer_config.json", add_prefix_space=True)
    expected = their_ids(folder, TEXTS)
    assert expected != their_ids(bart, TEXTS)
    used = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    used.enable_truncation(4)
    used.enable_padding(length=99)
    used.save(str(folder / "tokenizer.json"))
    assert ended(open_checkpoint(folder).about.vocabulary, TEXTS) == expected


def test_other_files_are_refused(ours):
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram()).to_str().encode()
    for content, message in (
        (ours.model[:500], "is not a tokenizer.json"),
        (unigram, "is not byte-level BPE"),
        (ours.model.replace(b"<pad>", b"[PAD]"), "starts with the tokens"),
    ):
        with pytest.raises(UserError, match=message):
            Vocabulary(content)


def test_tensorflow_gives_what_python_gives(ours):
    vocabulary, texts = pegasus_jax.SeqioVocabulary(ours), [*TEXTS, ""]
    expected = [ours.encode(text) for text in texts]
    each = tf.data.Dataset.from_tensor_slices(texts).map(vocabulary.encode_tf)
    assert [ids.tolist() for ids in each.as_numpy_iterator()] == expected
    together = vocabulary.encode_tf(tf.constant(texts))
    assert together.to_list() == expected
    assert [text.decode() for text in vocabulary.decode_tf(together.to_tensor()).numpy()] == texts
    assert vocabulary.decode(expected[0]) == texts[0]
    assert vocabulary.unk_id == 3


def test_a_users_own_task_is_encoded_with_it(bart, command, tmp_path):
    rows = {"inputs": ["Größe <b>"], "targets": ["The cat"]}
    seqio.TaskRegistry.add(
        "own_bart",
        seqio.FunctionDataSource(
            lambda split, shuffle_files, seed=0: tf.data.Dataset.from_tensor_slices(rows), ["train"]
        ),
        pegasus_jax.output_features(),
        [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
    )
    try:
        run = ["preview", "--task", "own_bart", "--vocab", bart / "tokenizer.json", "--json"]
        (shown,) = command(*run).json_lines
    finally:
        seqio.TaskRegistry.remove("own_bart")
    assert (shown["inputs"], shown["targets"]) == ("Größe <b>", "The cat")


def test_id_105_is_not_counted_as_unknown(bart, ours, command, tmp_path):
    text = next(chr(code) for code in range(128, 256) if 105 in ours.encode(chr(code)))
    file = write_rows(tmp_path / "pairs.jsonl", [{"document": text * 30, "summary": text}])
    run = ["--data", file, "--target-field", "summary", "--vocab", bart / "tokenizer.json"]
    assert "unknown tokens 0.00%" in command("preview", *run).out


def test_gap_sentences_have_the_ids_of_the_text_with_masks_written_in(bart, ours):
    text = "The cat sat. A dog ran.\nThe bird flew. It rained."
    (first,) = ExampleMaker(ObjectiveConfig("lead", 0.5), ours, "en", 64, 64)([text], [0])
    inputs = "<mask><mask>\nThe bird flew. It rained."
    assert [first.inputs.tolist(), first.targets.tolist()] == their_ids(
        bart, [inputs, "The cat sat. A dog ran."]
    )
    kept = ObjectiveConfig("random", unmasked_share=1)
    for example in ExampleMaker(kept, ours, "en", 64, 64)([text] * 8, range(8)):
        target = example.gaps.target[0].text
        assert [example.inputs.tolist(), example.targets.tolist()] == their_ids(
            bart, [text, target]
        )


def test_windows_fit_and_masked_tokens_are_text(ours):
    objective = ObjectiveConfig(long_documents="window", mlm_rate=0.3, unmasked_share=0.5)
    examples = ExampleMaker(objective, ours, "en", 20, 20)(documents(60), range(60))
    assert not any(example.inputs_cut or example.targets_cut for example in examples)
    assert len(examples) > 100
    picked = np.concatenate([example.mlm_targets for example in examples])
    assert not {1, 2, ours.ids.token_mask} & set(picked)
    assert all(example.inputs[0] == 2 for example in examples)
