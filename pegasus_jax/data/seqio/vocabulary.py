"""A vocabulary as SeqIO sees it."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

import numpy as np
import seqio
import tensorflow as tf
import tensorflow_text

from pegasus_jax.errors import UserError
from pegasus_jax.runtime import paths
from pegasus_jax.text.ids import END_ID, PEGASUS_IDS
from pegasus_jax.text.vocabulary import (
    PieceModel,
    SentencePieceVocabulary,
    Vocabulary,
    sentinels_after,
)

VOCABULARY_VARIABLE = "PEGASUS_VOCAB"

_lent: dict[object, "SeqioVocabulary"] = {}


class SeqioVocabulary(seqio.Vocabulary):
    """Gives the same ids in Python and in a TensorFlow graph.

    Without a file it stands for the vocabulary of the run: the checkpoint's, else that of
    `--vocab`, else that of the PEGASUS_VOCAB variable. Nothing is read until it is used.
    """

    def __init__(self, vocab: str | Vocabulary | None = None) -> None:
        super().__init__()
        self._loaded = vocab if isinstance(vocab, Vocabulary) else None
        self.path = str(vocab) if vocab and not self._loaded else None

    def resolve(self) -> Vocabulary:
        if vocabulary := self._find():
            return vocabulary
        raise UserError(
            f"No vocabulary is set. Pass --vocab FILE, or set {VOCABULARY_VARIABLE}. "
            "`pegasus-jax vocab` makes one."
        )

    def _find(self) -> Vocabulary | None:
        for each in (self, *reversed(list(_lent.values()))):
            if each._loaded or each.path:
                return each._loaded or load_vocabulary(str(each.path))
        path = vocabulary_path(None)
        return load_vocabulary(path) if path else None

    @property
    def bos_id(self) -> None:
        return None

    @property
    def eos_id(self) -> int:
        return END_ID

    @property
    def unk_id(self) -> int:
        vocabulary = self._find()
        return (vocabulary.ids if vocabulary else PEGASUS_IDS).unknown

    @property
    def _base_vocab_size(self) -> int:
        return self.resolve().size

    def _encode(self, s: str | bytes) -> Sequence[int]:
        return self.resolve().encode(s.decode() if isinstance(s, bytes) else s)

    def _decode(self, ids: Iterable[int]) -> str:
        return self.resolve().decode(np.asarray(ids) if tf.is_tensor(ids) else ids)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        vocabulary = self.resolve()
        if not _has_operation(vocabulary):
            return _encode_in_python(vocabulary, s)
        lines = tf.strings.regex_replace(s, "\r\n", "\n")
        return _tokenizer(vocabulary.newline_model).tokenize(lines) + vocabulary.ids.piece_offset

    def encode_as_in_a_graph(self, texts: Sequence[str]) -> list[np.ndarray]:
        """TensorFlow's SentencePiece breaks ties otherwise than Python's, as in a row of dashes."""
        vocabulary = self.resolve()
        if not texts or not _has_operation(vocabulary):
            return vocabulary.encode_all(texts)
        ids = self._encode_tf(tf.constant(list(texts)))
        return np.split(ids.values.numpy(), ids.row_splits.numpy()[1:-1])

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        return _decode_in_python(self.resolve(), ids)

    # SeqIO's own would first turn a spare row's id into the unknown one, which PEGASUS spells.
    decode, decode_tf = _decode, _decode_tf

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SeqioVocabulary) and (
            (self.path == other.path and self._loaded is other._loaded)
            or self.resolve().digest == other.resolve().digest
        )

    def __hash__(self) -> int:
        return hash(SeqioVocabulary)  # Equality may read files, which hashing must not.

    def __repr__(self) -> str:
        return f"SeqioVocabulary({self.path!r})"


@contextlib.contextmanager
def lending(vocabulary: SeqioVocabulary) -> Iterator[None]:
    """While a user's code runs, its vocabularies without a file mean this one.

    That code may hold them anywhere, as in a closure, so they cannot be replaced.
    """
    _lent[loan := object()] = vocabulary
    try:
        yield
    finally:
        del _lent[loan]


def named_file(vocabulary: object) -> SeqioVocabulary | None:
    """The file that a task's vocabulary names, if it is of a class that a run can use."""
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return SeqioVocabulary(str(vocabulary.sentencepiece_model_file))
    return vocabulary if isinstance(vocabulary, SeqioVocabulary) and vocabulary.path else None


def difference(theirs: seqio.SentencePieceVocabulary, ours: Vocabulary) -> str | None:
    """Why SeqIO's own class, which T5X's tasks use, would not give the run's ids."""
    path = str(theirs.sentencepiece_model_file)
    file = load_vocabulary(path)
    if not (isinstance(ours, SentencePieceVocabulary) and file.kind == ours.kind == "t5"):
        return "its ids are not laid out as the model's are"
    if ours.extras.added:
        return f"it does not know the run's added tokens, such as {ours.extras.added[0].content!r}"
    if not _as_seqio_reads(file.model).encodes_like(ours):
        return f"{path} ({file}) has other pieces or rules than the run's ({ours})"
    sentinels = ours.ids.sentinels
    after_pieces = sentinels_after(len(PieceModel.FromString(file.model).pieces), theirs.extra_ids)
    if theirs.extra_ids and after_pieces != sentinels:
        return f"its extra_ids={theirs.extra_ids} do not give the run's {len(sentinels)} sentinels"
    used = _as_seqio_reads(theirs.sp_model)
    if theirs.extra_ids and used.ids.sentinels != sentinels:
        return "reverse_extra_ids=False numbers its sentinels the other way round"
    return None if used.encodes_like(ours) else "its normalizer_spec_overrides change the ids"


def _as_seqio_reads(model: bytes) -> Vocabulary:
    proto = PieceModel.FromString(model)
    proto.DiscardUnknownFields()  # Our extras.
    return Vocabulary(proto.SerializeToString())


def is_lending() -> bool:
    """Whether a run is calling a user's code."""
    return bool(_lent)


def vocabulary_path(given: str | None) -> str | None:
    return given or os.environ.get(VOCABULARY_VARIABLE) or None


def load_vocabulary(path: str) -> Vocabulary:
    """Loads a file once, and again only after it has changed."""
    file = paths.as_path(path)
    return _load_vocabulary(path, paths.revision(file) if paths.exists(file) else None)


@functools.lru_cache(maxsize=4)
def _load_vocabulary(path: str, revision: tuple[int, int] | None) -> Vocabulary:
    return Vocabulary.load(path)


def _has_operation(vocabulary: Vocabulary) -> TypeGuard[SentencePieceVocabulary]:
    return (
        isinstance(vocabulary, SentencePieceVocabulary)
        and vocabulary.kind == "pegasus"
        and not vocabulary.extras.added
    )


@functools.cache  # Graphs refer to the tokenizer without keeping it alive.
def _tokenizer(model: bytes) -> tensorflow_text.SentencepieceTokenizer:
    with tf.init_scope():
        return tensorflow_text.SentencepieceTokenizer(model=model)


def _encode_in_python(vocabulary: Vocabulary, texts: tf.Tensor) -> tf.Tensor:
    """TensorFlow has no operation for these tokenizers. Several texts give a ragged result."""

    def encode(text: bytes | np.ndarray) -> np.ndarray:
        content = np.asarray(text, object).item()  # Outside a graph, it comes in an array.
        return vocabulary.encode_all([content.decode(errors="replace")])[0]

    if not isinstance(texts, tf.RaggedTensor):
        texts = tf.convert_to_tensor(texts)
    if rank := texts.shape.rank:
        rows = tf.RaggedTensorSpec([None] * rank, tf.int32)
        each = functools.partial(_encode_in_python, vocabulary)
        return tf.map_fn(each, texts, fn_output_signature=rows)
    return tf.ensure_shape(tf.numpy_function(encode, [texts], tf.int32, stateful=False), [None])


def _decode_in_python(vocabulary: Vocabulary, ids: tf.Tensor) -> tf.Tensor:
    def decode(row: np.ndarray) -> np.ndarray:
        return np.array(vocabulary.decode(row).encode(), object)

    if ids.shape.rank > 1:
        each = functools.partial(_decode_in_python, vocabulary)
        return tf.map_fn(each, ids, fn_output_signature=tf.string)
    return tf.ensure_shape(tf.numpy_function(decode, [ids], tf.string, stateful=False), [])
