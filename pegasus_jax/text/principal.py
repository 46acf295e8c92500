"""Which sentences stand for a text, or for several, when a model cannot take them all.

Shapes: P passages, N pairs of a passage and one of its words, W words.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pegasus_jax.text.sentences import split_sentences
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.words import split_words

LONGEST_PASSAGE = 128  # Tokens. Speech and tables may have no full stops.
_SATURATION = 4.5  # A word that so many chosen sentences have is worth half as much in another.
_SPEAKER = re.compile(r".{1,50}?(: |：)")
_INSTRUCTION = re.compile(r"\w[\w ]{0,40}: ")  # As a task from T5X puts before its documents.
PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")


class Passage(NamedTuple):
    """A sentence, or a piece of a very long one."""

    source: int
    line: int  # Or turn of a conversation. Counted over all the sources.
    speaker: str  # In a conversation, how its turn begins.
    before: str
    text: str


class Passages:
    """The sentences of some sources, each once. A choice is a list of their numbers."""

    def __init__(
        self, sources: Sequence[str], vocabulary: Vocabulary, language: str, room: int
    ) -> None:
        self._room, self._language = room, language
        sentences = list(_sentences(sources, language))
        sized = list(within(min(room, LONGEST_PASSAGE), sentences, vocabulary))
        self.all = [passage for passage, _ in sized]
        self._size_P = np.array([max(size, 1) for _, size in sized])
        self._source_P = np.array([each.source for each in self.all])
        self._line_P = np.array([each.line for each in self.all])
        speakers = list({each.speaker for each in self.all})
        encoded = vocabulary.encode_parts([("\n", name.strip()) for name in speakers])
        sizes = {name: len(ids) * bool(name) for name, ids in zip(speakers, encoded, strict=True)}
        self._speaker_P = np.array([sizes[each.speaker] for each in self.all])

    @property
    def most_tokens_P(self) -> np.ndarray:
        """With its speaker's."""
        return self._size_P + self._speaker_P

    def text(self, choice: Sequence[int]) -> str:
        """In the order in which they were written. No sentence gets another speaker."""
        parts, line = [], None
        for each in (self.all[number] for number in sorted(choice)):
            new_line = ("\n" if "\n" not in each.before else each.before) + each.speaker
            parts += [each.before if each.line == line else new_line, each.text]
            line = each.line
        return "".join(parts).lstrip()

    def openings(self, tokens: int, *, from_end: bool) -> list[int]:
        """Equally much of each source."""
        order = np.arange(len(self.all))[:: -1 if from_end else 1]
        sizes, sources = self._sizes_in(order), self._source_P[order]
        starts = sizes.cumsum() - sizes
        is_first = np.diff(sources, prepend=-1) != 0
        in_turn = np.argsort(starts - np.maximum.accumulate(starts * is_first), kind="stable")
        return order[in_turn[sizes[in_turn].cumsum() <= tokens]].tolist()

    def principal(self, *, from_end: bool) -> list[int]:
        """Those that fit the room, the least needed last.

        News says the most at its start, so a text keeps as much of its opening as the room is
        larger than its excess. After that each sentence is chosen for the words that it shares
        with the rest, as PEGASUS chooses its gaps, less what those chosen have said already.
        """
        excess = self._sizes_in(np.arange(len(self.all))).sum() - self._room
        kept = self.openings(self._room - excess, from_end=from_end)
        if _INSTRUCTION.match(self.all[0].speaker + self.all[0].text):
            kept = [0, *(number for number in kept if number)]
        return list(self._chosen(iter(kept)))

    def _sizes_in(self, order: np.ndarray) -> np.ndarray:
        """The first of each turn has its speaker's tokens too."""
        opens_a_turn = np.diff(self._line_P[order], prepend=-1) != 0
        return self._size_P[order] + self._speaker_P[order] * opens_a_turn

    def _chosen(self, kept: Iterator[int]) -> Iterator[int]:
        """Uses only arithmetic that every processor rounds alike."""
        passage_N, word_N = self._words()
        others_W = np.bincount(word_N) - 1
        said_W, line_P = np.zeros_like(others_W), self._line_P
        heard = np.zeros(self._source_P.max() + 1, int)  # Tokens, by source.
        sources = len(np.unique(self._source_P))
        is_free_P, speaker_P, room = np.ones(len(line_P), bool), self._speaker_P.copy(), self._room
        while (fits_P := is_free_P & ((cost_P := self._size_P + speaker_P) <= room)).any():
            number = next((each for each in kept if fits_P[each]), None)
            if number is None:
                # Each source gets a sentence, and then half the room is shared out equally.
                heard_P, unheard = heard[self._source_P], sources - np.count_nonzero(heard)
                claims = (
                    (heard_P == 0) & (cost_P * unheard <= room),
                    heard_P == 0,
                    heard_P * 2 * sources < self._room,
                    fits_P,
                )
                wanted_P = next(both for claim in claims if (both := claim & fits_P).any())
                worth_N = (others_W / (said_W + _SATURATION))[word_N]
                gain_P = np.bincount(passage_N, worth_N, len(line_P)) / np.sqrt(self._size_P)
                number = int(np.where(wanted_P, gain_P, -1).argmax())
            yield number
            room -= cost_P[number]
            heard[self._source_P[number]] += cost_P[number]
            is_free_P[number], speaker_P[line_P == line_P[number]] = False, 0
            said_W[word_N[passage_N == number]] += 1

    def _words(self) -> tuple[np.ndarray, np.ndarray]:
        numbers: dict[str, int] = {}
        words = (dict.fromkeys(split_words(each.text, self._language)) for each in self.all)
        rows = [[numbers.setdefault(word, len(numbers)) for word in own] for own in words]
        passage_N = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return passage_N, np.fromiter(itertools.chain.from_iterable(rows), int)


def _sentences(sources: Sequence[str], language: str) -> Iterator[Passage]:
    """Without repeats. Within a conversation there are none: a second "Yes." is another answer."""
    seen: dict[tuple[str, str], int] = {}
    line = 0
    for number, source in enumerate(sources):
        for speaker, speech in _turns(source):
            line += 1
            for before, text in split_sentences(speech, language):
                line += "\n" in before and not speaker
                key = speaker, " ".join(text.casefold().translate(PLAIN_QUOTES).split())
                if key not in seen or (speaker and seen[key] == number):
                    seen[key] = number
                    yield Passage(number, line, speaker, before, text)


def _turns(source: str) -> list[tuple[str, str]]:
    """Unless most of its lines name a speaker, it is one turn of nobody's."""
    lines = [line for line in source.split("\n") if line.strip()]
    names = [_SPEAKER.match(line.rstrip()) for line in lines]
    if 2 * sum(map(bool, names)) <= max(len(lines), 2):
        return [("", source)]
    turns: list[tuple[str, list[str]]] = [("", [])]
    for name, line in zip(names, lines, strict=True):
        if name:
            turns.append((name[0], []))
        turns[-1][1].append(line[name.end() if name else 0 :])
    return [(speaker, "\n".join(speech)) for speaker, speech in turns]


def within(
    most: int, passages: Sequence[Passage], vocabulary: Vocabulary
) -> Iterator[tuple[Passage, int]]:
    """Each with its number of tokens, and in pieces if it has more than `most`."""
    encoded = vocabulary.encode_parts([(each.before, each.text) for each in passages])
    for each, size in zip(passages, map(len, encoded), strict=True):
        width = len(each.text) * most * 3 // (4 * max(size, 1))
        if size <= most or width < 1:
            yield each, size
            continue
        piece = rf"(?s)(\s?)(\S.{{0,{width - 1}}}(?<=\S)(?!\S)|\S{{1,{width}}})"
        first, *rest = (
            each._replace(before=" " * bool(gap), text=text)
            for gap, text in re.findall(piece, each.text)
        )
        yield from within(most, [first._replace(before=each.before), *rest], vocabulary)
