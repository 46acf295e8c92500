"""The ids of sentences, encoded once and many at a time."""

from collections.abc import Iterable

import numpy as np

from pegasus_jax.text.ids import NEWLINE_ID
from pegasus_jax.text.sentences import Sentence
from pegasus_jax.text.vocabulary import Vocabulary


class SentenceTokens:
    """Maps a sentence to the ids that it, and what stands before it, have in running text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids: dict[Sentence, np.ndarray] = {}

    def load(self, sentences: Iterable[Sentence]) -> None:
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in self._ids]
        # SentencePiece puts a space before every text. Where none belongs, a leading newline
        # takes it, and both are cut off again.
        texts = [text if before == " " else f"\n{before}{text}" for before, text in new]
        for sentence, ids in zip(new, self._vocabulary.encode_all(texts), strict=True):
            start = 0 if sentence.before == " " else 1 if ids[0] == NEWLINE_ID else 2
            self._ids[sentence] = ids[start:]

    def __getitem__(self, sentence: Sentence) -> np.ndarray:
        if sentence not in self._ids:
            self.load([sentence])
        return self._ids[sentence]


def as_opening(sentence: Sentence) -> Sentence:
    """The sentence as it stands at the start of a text, or after a space."""
    return Sentence(" ", sentence.text)
