"""The PEGASUS vocabulary as SeqIO sees it."""

import functools
from collections.abc import Iterable, Sequence

import seqio
import tensorflow as tf
import tensorflow_text

from pegasus_jax.data import settings
from pegasus_jax.text.ids import END_ID, PIECE_OFFSET, UNKNOWN_ID
from pegasus_jax.text.vocabulary import Vocabulary


class SeqioVocabulary(seqio.Vocabulary):
    """Gives the same ids in Python and in a TensorFlow graph.

    Without a file it stands for the vocabulary of the run: the checkpoint's, else that of
    `--vocab`, else that of the PEGASUS_VOCAB variable. Nothing is read until it is used.
    """

    def __init__(self, vocab: str | None = None) -> None:
        super().__init__()
        self.path = vocab and str(vocab)

    def resolve(self) -> Vocabulary:
        if self.path:
            return settings.load_vocabulary(self.path)
        return settings.current().resolve_vocabulary()

    @property
    def bos_id(self) -> None:
        return None

    @property
    def eos_id(self) -> int:
        return END_ID

    @property
    def unk_id(self) -> int:
        return UNKNOWN_ID

    @property
    def _base_vocab_size(self) -> int:
        return self.resolve().size

    def _encode(self, s: str | bytes) -> Sequence[int]:
        return self.resolve().encode(s.decode() if isinstance(s, bytes) else s)

    def _decode(self, ids: Iterable[int]) -> str:
        return self.resolve().decode(ids)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        lines = tf.strings.regex_replace(s, "\r\n", "\n")
        return _tokenizer(self.resolve().newline_model).tokenize(lines) + PIECE_OFFSET

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        pieces = tf.ragged.boolean_mask(ids, ids >= UNKNOWN_ID) - PIECE_OFFSET
        return _tokenizer(self.resolve().newline_model).detokenize(tf.cast(pieces, tf.int32))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SeqioVocabulary) and (
            self.path == other.path or self.resolve().digest == other.resolve().digest
        )

    def __hash__(self) -> int:
        return hash(SeqioVocabulary)  # Equality may read files, which hashing must not.

    def __repr__(self) -> str:
        return f"SeqioVocabulary({self.path!r})"


@functools.cache  # Graphs refer to the tokenizer without keeping it alive.
def _tokenizer(model: bytes) -> tensorflow_text.SentencepieceTokenizer:
    with tf.init_scope():
        return tensorflow_text.SentencepieceTokenizer(model=model)
