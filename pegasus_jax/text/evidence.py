"""The parts of a document against which a summary's sentences are checked. P is passages."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from pegasus_jax.text.principal import LONGEST_PASSAGE, PLAIN_QUOTES, Passage, Passages, within
from pegasus_jax.text.sentences import split_sentences
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.words import split_words

Premise = list[int]  # The numbers of some passages.

_NEAREST_TOKENS, _PART_TOKENS = 192, 384
_STEM = 5  # Letters that two forms of a word share, in any language.
_ONCE_FOUND = 0.3  # What is left of a term's worth, once a chosen passage has it.
_MOST_QUOTED = 3


def claims_of(summary: str, vocabulary: Vocabulary, language: str) -> list[str]:
    """Its sentences, and a very long one in pieces."""
    sentences = [Passage(0, 0, "", *each) for each in split_sentences(summary, language)]
    pieces = (piece.text for piece, _ in within(LONGEST_PASSAGE, sentences, vocabulary))
    return [text for text in pieces if split_words(text)]


class Evidence:
    def __init__(self, sources: Sequence[str], vocabulary: Vocabulary, language: str) -> None:
        self._passages = Passages(sources, vocabulary, language, LONGEST_PASSAGE)
        self._language, self.text = language, self._passages.text
        self._size_P = self._passages.most_tokens_P
        self._everything: Premise = list(range(len(self._passages.all)))
        self._by_spelling = {_spelling(self.text([at])): at for at in self._everything}
        self._holders: dict[str, list[int]] = collections.defaultdict(list)
        for at in self._everything:
            for term in self._terms(self.text([at])):
                self._holders[term].append(at)

    def copied_from(self, claim: str) -> Premise | None:
        """The sentence that is the claim, but for case and the spaces around its marks."""
        at = self._by_spelling.get(_spelling(claim))
        return None if at is None else [at]

    def nearest(self, claim: str) -> Premise:
        """The passages that between them have the most of the claim's words."""
        chosen, room = list[int](), _NEAREST_TOKENS
        for at, _ in self._by_gain(claim, self._everything):
            if (room := room - self._size_P[at]) < 0 and chosen:
                break
            chosen.append(at)
        return sorted(chosen)

    def parts(self) -> Iterator[Premise]:
        """All of the text. Neighbours share a passage, so that none loses what it refers to."""
        sizes, part = self._size_P, list[int]()
        for at in self._everything:
            if len(part) > 1 and sizes[part].sum() + sizes[at] > _PART_TOKENS:
                yield part
                part = part[-1:]
            part.append(at)
        yield part

    def quote(self, claim: str, premise: Premise) -> str:
        """The premise's passage that is most like the claim, and any that add much to it."""
        ranked = list(itertools.islice(self._by_gain(claim, premise), _MOST_QUOTED))
        quoted = sorted(at for at, gain in ranked if gain and 2 * gain >= ranked[0][1])
        runs = itertools.groupby(enumerate(quoted), lambda pair: pair[1] - pair[0])
        return " … ".join(self.text([at for _, at in run]) for _, run in runs)

    def _by_gain(self, claim: str, among: Premise) -> Iterator[tuple[int, float]]:
        """Uses only arithmetic that every processor rounds alike."""
        holders = [np.array(self._holders[x]) for x in self._terms(claim) if x in self._holders]
        worths = [1 / math.sqrt(len(own)) for own in holders]
        is_free_P = np.isin(self._everything, among)
        for _ in among:
            gain_P = np.zeros(len(is_free_P))
            for own, worth in zip(holders, worths, strict=True):
                gain_P[own] += worth
            best = int(np.where(is_free_P, gain_P, -1).argmax())
            yield best, float(gain_P[best])
            is_free_P[best] = False
            pairs = zip(holders, worths, strict=True)
            worths = [worth * (_ONCE_FOUND if best in own else 1) for own, worth in pairs]

    def _terms(self, text: str) -> list[str]:
        stems = [word[:_STEM] for word in split_words(text, self._language)]
        return list(dict.fromkeys([*stems, *map(" ".join, itertools.pairwise(stems))]))


def _spelling(text: str) -> str:
    return " ".join(re.findall(r"\w+|\S", text.casefold().translate(PLAIN_QUOTES)))
