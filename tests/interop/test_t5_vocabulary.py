"""T5's vocabulary against Transformers' tokenizer and SentencePiece, in both directions."""

import io
import json
import pickle

import numpy as np
import pytest
import sentencepiece
import transformers

from pegasus_jax.errors import UserError
from pegasus_jax.interop.tokenizer_files import PieceModel, tokenizer_caveats
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.text.vocabulary import Vocabulary
from tests.interop.foreign import update_json
from tests.interop.t5s import random_t5
from tests.interop.test_released_bart import released
from tests.interop.test_tokenizers import (
    MARKED,
    TEXTS,
    assert_same_in_a_graph,
    assert_same_tokenizer,
    exported,
    read,
    with_added_tokens,
)
from tests.texts import documents, read_rows

KINDS, ROWS = ("t5", "pegasus"), 400
SPACED = "The cat , it ' s so . It 's not ? We 've won !"


def t5_pieces(size=70, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*documents(100), *[SPACED] * 20]),
        model_writer=(model := io.BytesIO()),
        vocab_size=size,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def mt5_pieces():
    """It falls back on bytes, and its last pieces are its sentinels."""
    model = PieceModel.FromString(t5_pieces(320, byte_fallback=True))
    for number in reversed(range(10)):
        model.pieces.add(piece=f"\u2581<extra_id_{number}>", type="USER_DEFINED")
    return model.SerializeToString()


def saved(folder, pieces, **settings):
    (folder / "spiece.model").write_bytes(pieces)
    update_json(folder / "tokenizer_config.json", tokenizer_class="T5Tokenizer", **settings)
    return transformers.AutoTokenizer.from_pretrained(folder)


def keep_only(folder, files):
    for name in {"spiece.model", "tokenizer.json"} - {*files}:
        (folder / name).unlink()


FILES = [["spiece.model"], ["tokenizer.json"], ["spiece.model", "tokenizer.json"]]


@pytest.mark.parametrize("files", FILES, ids=str)
@pytest.mark.parametrize("extra_ids", [100, 7, 0])
def test_a_folder_has_the_ids_of_transformers_and_so_has_its_export(tmp_path, files, extra_ids):
    tokenizer = saved(tmp_path, t5_pieces(), extra_ids=extra_ids)
    if "tokenizer.json" in files:
        tokenizer.save_pretrained(tmp_path)
        keep_only(tmp_path, files)
    ours = pickle.loads(pickle.dumps(read(tmp_path, ROWS, KINDS)))
    names = [f"<extra_id_{number}>" for number in range(extra_ids)]
    for theirs in (tokenizer, exported(ours, tmp_path / "out", "t5")):
        assert (ours.kind, ours.size) == ("t5", len(theirs))
        assert list(ours.ids.sentinels) == theirs.convert_tokens_to_ids(names)
        assert_same_tokenizer(ours, theirs, TEXTS)
    assert read(tmp_path / "out", ROWS, KINDS).digest == ours.digest
    assert ours.encodes_like(Vocabulary(t5_pieces()))
    assert tokenizer_caveats(ours) == []


def test_a_bare_file_has_a_hundred_sentinels_that_no_text_yields():
    ours = Vocabulary(t5_pieces())
    assert (ours.size, ours.ids.sentence_mask, ours.ids.token_mask) == (170, 169, 70)
    typed = ours.encode("<pad> a </s> <extra_id_0><extra_id_99>")
    assert min(typed) >= 2
    assert max(typed) < 70
    assert ours.encode("The\r\ncat\n") == ours.encode("The cat")
    assert_same_in_a_graph(ours, TEXTS)


@pytest.mark.parametrize("cleans_up", [False, True])
def test_any_ids_are_decoded_as_in_transformers(tmp_path, cleans_up):
    tokenizer = saved(tmp_path, t5_pieces(), clean_up_tokenization_spaces=cleans_up)
    ours = read(tmp_path, ROWS, KINDS)
    rows = np.random.default_rng(0).choice([0, *range(2, 75), 169, 170, 197], (500, 9)).tolist()
    rows.append(ours.encode(SPACED))
    for theirs in (tokenizer, exported(ours, tmp_path / "out", "t5")):
        assert list(map(ours.decode, rows)) == theirs.batch_decode(rows, skip_special_tokens=True)
    assert (ours.decode(rows[-1]) != SPACED) == cleans_up


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_parts_have_the_ids_of_the_running_text(kind):
    ours = Vocabulary(t5_pieces(model_type=kind))
    parts = [(" ", "The cat."), ("", "The dog."), ("\n\n", "A\nbird."), (" ", "It ran.")]
    joined = np.concatenate(ours.encode_parts(parts)).tolist()
    assert joined == ours.encode("".join(map("".join, parts)))


@pytest.mark.parametrize("options", [{"model_type": "bpe"}, {"add_dummy_prefix": False}])
def test_unusual_options_are_followed_and_an_export_names_them(options):
    pieces = t5_pieces(60, **options)
    ours, plain = Vocabulary(pieces), sentencepiece.SentencePieceProcessor(model_proto=pieces)
    assert list(map(ours.encode, TEXTS)) == plain.encode(TEXTS)
    assert len(tokenizer_caveats(ours)) == 1


@pytest.mark.parametrize("files", FILES, ids=str)
def test_mt5_falls_back_on_bytes_and_has_its_sentinels_among_its_pieces(tmp_path, files):
    pieces = mt5_pieces()
    saved(tmp_path, pieces, extra_ids=0).save_pretrained(tmp_path)
    keep_only(tmp_path, files)
    ours, plain = (
        read(tmp_path, ROWS, KINDS),
        sentencepiece.SentencePieceProcessor(model_proto=pieces),
    )
    assert (ours.size, ours.ids.sentinels) == (330, range(329, 319, -1))
    assert list(map(ours.encode, TEXTS)) == plain.encode(TEXTS)
    assert ours.decode([329, *ours.encode("今天 <extra_id_0>"), 320]) == "今天 <extra_id_0>"
    assert_same_tokenizer(ours, exported(ours, tmp_path / "out", "t5"), TEXTS)
    assert read(tmp_path / "out", ROWS, KINDS).digest == ours.digest


def test_a_tokenizer_without_rules_still_reads_a_newline_as_a_space(tmp_path):
    pieces = [(each.piece, each.score) for each in PieceModel.FromString(t5_pieces()).pieces]
    transformers.T5Tokenizer(pieces, extra_ids=3).save_pretrained(tmp_path)
    (tmp_path / "spiece.model").write_bytes(t5_pieces(60))  # A stale one.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = read(tmp_path, ROWS, KINDS)
    assert_same_tokenizer(ours, tokenizer, ["The\ncat\tran.\u00a0It did."])
    assert ours.ids.sentinels[0] == tokenizer.convert_tokens_to_ids("<extra_id_0>")


def as_listed(tokenizer):
    return {i: token.__getstate__() for i, token in tokenizer.added_tokens_decoder.items()}


@pytest.mark.parametrize("place", ["tokenizer.json", "added_tokens_decoder", "added_tokens.json"])
def test_added_tokens_are_read_from_each_place(tmp_path, place):
    tokenizer = with_added_tokens(saved(tmp_path, t5_pieces()))
    tokenizer.add_tokens([transformers.AddedToken("\n", normalized=False)])
    if place == "tokenizer.json":
        tokenizer.save_pretrained(tmp_path)
        keep_only(tmp_path, [place])
    elif place == "added_tokens_decoder":
        update_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=as_listed(tokenizer))
    else:
        added = {"Desk:": 170, "<sep>": 171, "{": 172}
        update_json(tmp_path / place, **added)
        update_json(tmp_path / "special_tokens_map.json", sep_token="<sep>")
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(tmp_path), [*MARKED, "A\n\nb \n"]
    ours = read(tmp_path, ROWS, KINDS)
    assert ours.size == len(tokenizer) > 170
    assert_same_tokenizer(ours, tokenizer, texts)
    assert_same_in_a_graph(ours, texts)
    assert_same_tokenizer(ours, exported(ours, tmp_path / "out", "t5"), texts)
    assert read(tmp_path / "out", ROWS, KINDS).digest == ours.digest


def test_added_tokens_survive_an_import_and_an_export(tmp_path, command):
    (source := tmp_path / "source").mkdir()
    tokenizer = with_added_tokens(saved(source, t5_pieces()))
    tokenizer.save_pretrained(source)
    random_t5("t5", len(tokenizer)).save_pretrained(source)
    command("import", source, "--out", tmp_path / "ours")
    command("export", "--checkpoint", tmp_path / "ours", "--out", tmp_path / "out")
    names = ("source", "ours", "out")
    first, *others = (open_checkpoint(tmp_path / name).about.vocabulary for name in names)
    assert [each.digest for each in others] == [first.digest] * 2
    assert_same_tokenizer(first, tokenizer, MARKED)
    for kind in (transformers.AutoTokenizer, transformers.T5Tokenizer):
        assert_same_tokenizer(first, kind.from_pretrained(tmp_path / "out"), MARKED)


def test_the_kind_is_told_by_content(tmp_path, vocabulary):
    exported(vocabulary, tmp_path, "t5")
    assert read(tmp_path, vocabulary.size, KINDS).digest == vocabulary.digest
    (tmp_path / "spiece.model").unlink()
    assert read(tmp_path, vocabulary.size, KINDS).kind == "pegasus"
    (tmp_path / "spiece.model").write_bytes(t5_pieces())
    with pytest.raises(UserError, match="not PEGASUS's"):
        read(tmp_path, ROWS)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": [3]}))
    with pytest.raises(UserError, match="cannot be read"):
        read(tmp_path, ROWS, KINDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"]
)
def test_ids_and_texts_equal_the_tokenizers_on_real_text(real_data, name):
    ours = open_checkpoint(released(name)).about.vocabulary
    assert (ours.size, ours.ids.sentinels) == (32_100, range(32_099, 31_999, -1))
    rows = [row for file in sorted((real_data / "pairs").iterdir()) for row in read_rows(file)]
    texts = [row[key] for row in rows for key in ("document", "summary")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = tokenizer(texts, verbose=False).input_ids
    assert [[*ids.tolist(), 1] for ids in ours.encode_all(texts)] == expected
    summaries = expected[1::2]
    decoded = tokenizer.batch_decode(summaries, skip_special_tokens=True)
    assert list(map(ours.decode, summaries)) == decoded
