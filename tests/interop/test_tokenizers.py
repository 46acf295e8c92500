"""Our vocabulary against Transformers' tokenizer, in both directions."""

import json

import pytest
import tensorflow as tf
import transformers

import pegasus_jax
from benchmarks.parity import compare_ids
from pegasus_jax.errors import UserError
from pegasus_jax.interop.folders import Folder
from pegasus_jax.interop.tokenizer_files import (
    PieceModel,
    read_vocabulary,
    tokenizer_caveats,
    write_tokenizer,
)
from pegasus_jax.runtime.paths import as_path
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.vocabulary_training import train_vocabulary
from tests.interop.foreign import update_json
from tests.texts import SCRIPTS, documents, read_rows

TEXTS = [
    *documents(30, seed=3),
    *("", " ", "\n", "  The cat\t jumps. ", "The\r\ncat \n\n dog \n", "\nThe \rcat", "a <n> b"),
    *(
        "Ｔhe ﬁrst\u00a0cat\u200b",
        "今天下雨。Größe ☃☃ ☃",
        "The\u2581cat",
        "cafe\u0301 dog",
        "\x07 a",
    ),
]


ADDED = [
    "Desk:",
    "two words",
    "ﬁx",
    "at",  # A piece already.
    transformers.AddedToken("{", normalized=False),
    transformers.AddedToken("<l>", lstrip=True),
    transformers.AddedToken("<r>", rstrip=True, normalized=False),
    transformers.AddedToken("dog", single_word=True),
]
MARKED = [
    *(
        f"The{a}{token}{b}bird."
        for token in [*map(str, ADDED), "<sep>"]
        for a in ("", " ", "  ")
        for b in ("", " ")
    ),
    *("Desk: <sep> Desk:<sep><sep> {", "<sep> The fix", "Ｄesk: the dogs", "The bird."),
]


def read(folder, rows, kinds=("pegasus",)):
    files = Folder(as_path(folder))
    return read_vocabulary(files, files.read_json("tokenizer_config.json") or {}, kinds, rows)


def with_added_tokens(tokenizer):
    tokenizer.add_tokens(ADDED)
    tokenizer.add_special_tokens({"sep_token": "<sep>"})
    return tokenizer


def assert_same_tokenizer(vocabulary, tokenizer, texts):
    rows = tokenizer(texts).input_ids
    assert [[*vocabulary.encode(text), 1] for text in texts] == rows
    if vocabulary.kind == "pegasus":  # It spells the unknown id, and starts no text with a space.
        rows = [[each for each in row if each != 105] for row in rows]
    decoded = tokenizer.batch_decode(rows, skip_special_tokens=True)
    expected = [text.lstrip(" ") if vocabulary.kind == "pegasus" else text for text in decoded]
    assert list(map(vocabulary.decode, rows)) == expected


def assert_same_in_a_graph(vocabulary, texts):
    ours, spare = pegasus_jax.SeqioVocabulary(vocabulary), vocabulary.size
    encoded = tf.data.Dataset.from_tensor_slices(texts).map(ours.encode_tf)
    both = encoded.map(lambda ids: (ids, ours.decode_tf(tf.concat([ids, [spare, spare + 9]], 0))))
    for text, (ids, again) in zip(texts, both.as_numpy_iterator(), strict=True):
        assert ids.tolist() == vocabulary.encode(text)
        assert again.decode() == ours.decode([spare, *ids]) == vocabulary.decode(ids)


def exported(vocabulary, folder, model_type="pegasus"):
    folder.mkdir(exist_ok=True)
    for name, content in write_tokenizer(vocabulary, 512).items():
        (folder / name).write_bytes(content)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_exported_ids_are_ours(kind, tmp_path):
    vocabulary = train_vocabulary([*documents(300), "今天下雨。 Größe <n/>" * 20], 70, kind)
    tokenizer = exported(vocabulary, tmp_path)
    assert len(tokenizer) == vocabulary.size
    assert tokenizer(TEXTS).input_ids == [[*vocabulary.encode(text), 1] for text in TEXTS]
    batch = tokenizer(TEXTS[:30], padding=True)
    assert list(batch) == ["input_ids", "attention_mask"]
    assert tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True) == TEXTS[:30]
    assert tokenizer.convert_tokens_to_ids(["<mask_1>", "<mask_2>", "<unk>"]) == [2, 3, 105]
    assert ("BPE" in str(tokenizer_caveats(vocabulary))) == (kind == "bpe")


def test_a_lowercase_vocabulary_folds_case_in_transformers_too(tmp_path):
    vocabulary = train_vocabulary(documents(300), 60, lowercase=True)
    ids = exported(vocabulary, tmp_path)(["THE Cat\nFINDS", *TEXTS]).input_ids
    assert ids == [[*vocabulary.encode(text), 1] for text in ["the cat\nfinds", *TEXTS]]


@pytest.mark.parametrize("lowercase", [False, True])
def test_kept_characters_are_kept_in_transformers_and_on_the_way_back(tmp_path, lowercase):
    vocabulary = train_vocabulary([*documents(30), *SCRIPTS], 120, lowercase=lowercase)
    texts = [*SCRIPTS, *TEXTS]
    ours = list(map(vocabulary.encode, texts))
    assert exported(vocabulary, tmp_path)(texts).input_ids == [[*ids, 1] for ids in ours]
    (tmp_path / "spiece.model").unlink()
    assert list(map(read(tmp_path, vocabulary.size).encode, texts)) == ours


def test_the_comparison_tells_differences_apart(vocabulary, tmp_path):
    tokenizer = exported(vocabulary, tmp_path)
    found = compare_ids(vocabulary, tokenizer, ["The cat", "The </s>", "The\ufdd0cat"])
    assert found == {"same": 1, "spelled special token": 1, "other": 1}


def test_pegasus_tokenizer_loads_an_export_too(vocabulary, tmp_path):
    exported(vocabulary, tmp_path)
    tokenizer = transformers.PegasusTokenizer.from_pretrained(tmp_path)
    assert tokenizer("The cat\nfinds").input_ids == [*vocabulary.encode("The cat finds"), 1]


def test_unusual_sentencepiece_options_are_named(vocabulary):
    model = PieceModel.FromString(vocabulary.model)
    model.normalizer_spec.add_dummy_prefix = False
    assert "add_dummy_prefix" in tokenizer_caveats(Vocabulary(model.SerializeToString()))[-1]


@pytest.mark.parametrize("writer", ["transformers", "export"])
def test_tokenizer_json_alone_gives_the_vocabulary(vocabulary, tmp_path, writer):
    if writer == "export":
        tokenizer = exported(vocabulary, tmp_path)
    else:
        (tmp_path / "spiece.model").write_bytes(vocabulary.model)
        tokenizer = transformers.PegasusTokenizer.from_pretrained(tmp_path)
    tokenizer.save_pretrained(folder := tmp_path / "saved")
    (folder / "spiece.model").unlink(missing_ok=True)
    rebuilt = read(folder, vocabulary.size)
    assert rebuilt.size == vocabulary.size
    assert list(map(rebuilt.encode, TEXTS)) == list(map(vocabulary.encode, TEXTS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p["model"]["vocab"].pop(3), "at ids 0, 1, 105 and 106"),
        (lambda p: p["model"].update(type="WordPiece"), "WordPiece"),
        (lambda p: p.update(normalizer={"type": "Lowercase"}), "normalizes by Lowercase"),
        (lambda p: p.pop("model"), "cannot be read"),
    ],
)
def test_another_kind_of_tokenizer_json_is_refused(vocabulary, tmp_path, change, message):
    pipeline = json.loads(write_tokenizer(vocabulary, 512)["tokenizer.json"])
    change(pipeline)
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    with pytest.raises(UserError, match=message):
        read(tmp_path, vocabulary.size)


def pegasus_tokenizer(vocabulary, folder):
    (folder / "spiece.model").write_bytes(vocabulary.model)
    return transformers.PegasusTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("has_pieces", [False, True])
@pytest.mark.parametrize("make", [pegasus_tokenizer, exported])
def test_added_tokens_are_those_of_transformers(vocabulary, tmp_path, make, has_pieces):
    with_added_tokens(make(vocabulary, tmp_path)).save_pretrained(tmp_path)
    if not has_pieces:
        (tmp_path / "spiece.model").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = Vocabulary(read(tmp_path, len(tokenizer) + 3).model)
    assert ours.size == len(tokenizer) > vocabulary.size
    assert_same_tokenizer(ours, tokenizer, MARKED)
    assert_same_in_a_graph(ours, MARKED)
    assert_same_tokenizer(ours, exported(ours, tmp_path / "out"), [*MARKED, "A\n<sep>\nDesk:\n"])
    assert read(tmp_path / "out", ours.size).digest == ours.digest

    parts = [(" ", "The Desk: ran."), ("", "It<sep>is."), ("\n", "Desk: no."), (" ", "So.")]
    joined = [each for ids in ours.encode_parts(parts) for each in ids]
    assert joined == ours.encode("".join(map("".join, parts))[1:])


def test_added_tokens_without_rows_are_named_and_change_no_digest(vocabulary, tmp_path, caplog):
    with_added_tokens(pegasus_tokenizer(vocabulary, tmp_path)).save_pretrained(tmp_path)
    update_json(tmp_path / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    assert read(tmp_path, vocabulary.size).digest == vocabulary.digest
    (tmp_path / "spiece.model").unlink()
    assert read(tmp_path, vocabulary.size).size == vocabulary.size
    assert "Desk:" in caplog.text


@pytest.mark.parametrize(
    ("added", "message"),
    [({"<a>": 192}, "none with the id 191"), ({"<a>": "x"}, "with the id 'x'"), ({"": 191}, "''")],
)
def test_a_broken_list_of_added_tokens_is_refused(vocabulary, tmp_path, added, message):
    (tmp_path / "spiece.model").write_bytes(vocabulary.model)
    update_json(tmp_path / "added_tokens.json", **added)
    with pytest.raises(UserError, match=message):
        read(tmp_path, 200)


def test_spare_rows_are_silent(vocabulary):
    assert_same_in_a_graph(vocabulary, TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["released", "unigram", "bpe"])
def test_real_text_differs_only_in_ties(real_data, released_vocabulary, tmp_path, kind):
    rows = [row for file in sorted((real_data / "pairs").iterdir()) for row in read_rows(file)]
    texts = [row[field] for row in rows for field in ("document", "summary")]
    vocabulary = released_vocabulary
    if kind != "released":
        news = read_rows(real_data / "corpus" / "news_bbc.jsonl.gz")[:500]
        vocabulary = train_vocabulary([row["text"] for row in news], 4000, kind)
    found = compare_ids(vocabulary, exported(vocabulary, tmp_path), texts)
    print(kind, found)
    assert found.keys() <= {"same", "tie between two splits"}
    assert found["same"] > 0.995 * len(texts)
