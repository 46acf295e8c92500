"""From documents to pre-training examples. Training and `preview` both come through here."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.mlm import mask_tokens
from pegasus_jax.data.objectives.selection import select
from pegasus_jax.data.objectives.tokens import SentenceTokens, as_opening
from pegasus_jax.data.objectives.windows import split_into_windows
from pegasus_jax.text.ids import NEWLINE_ID, SENTENCE_MASK_ID, UNKNOWN_ID
from pegasus_jax.text.sentences import Sentence, split_sentences
from pegasus_jax.text.vocabulary import Vocabulary, cut_and_end
from pegasus_jax.text.words import split_words, stop_words

# Seq's time grows with the square of the sentences, so it sees no more than these.
MAX_SEQUENTIAL_SENTENCES = 5000
_NO_IDS = np.zeros(0, np.int32)


@dataclasses.dataclass(frozen=True)
class Gaps:
    """A document, or one window of it, with its gaps chosen."""

    sentences: list[Sentence]
    scores: list[float] | None
    selected: list[int]  # In document order.
    masked: frozenset[int]  # The selected sentences that are hidden from the input.

    @property
    def visible(self) -> list[Sentence]:
        return [each for index, each in enumerate(self.sentences) if index not in self.masked]

    @property
    def target(self) -> list[Sentence]:
        chosen = [self.sentences[index] for index in self.selected]
        return [
            each if place and not each.before else as_opening(each)
            for place, each in enumerate(chosen)
        ]


@dataclasses.dataclass(frozen=True)
class PretrainingExample:
    document: int  # Which of the given documents it comes from.
    gaps: Gaps
    inputs: np.ndarray
    targets: np.ndarray  # Empty without gaps.
    mlm_targets: np.ndarray  # Empty without MLM.
    inputs_cut: bool
    targets_cut: bool


@dataclasses.dataclass(frozen=True)
class ExampleMaker:
    objective: ObjectiveConfig
    vocabulary: Vocabulary
    language: str
    input_length: int
    target_length: int

    def __call__(self, documents: Sequence[str], seeds: Sequence[int]) -> list[PretrainingExample]:
        """Each document's examples depend on its text and seed alone. Some give none.

        Documents come many at a time so that tokenizing, the largest cost, takes few calls.
        """
        tokens = SentenceTokens(self.vocabulary)
        rngs = [np.random.default_rng(seed) for seed in seeds]
        split = [split_sentences(document, self.language) for document in documents]
        if self.objective.long_documents == "window":
            tokens.load(form for each in split for s in each for form in (s, as_opening(s)))
        chosen = [
            (document, self._choose(window, tokens, rngs[document]))
            for document, sentences in enumerate(split)
            for window in self._windows(sentences, tokens)
        ]
        tokens.load(sentence for _, gaps in chosen for sentence in gaps.visible + gaps.target)
        examples = (self._encode(index, gaps, tokens, rngs[index]) for index, gaps in chosen)
        return [example for example in examples if example is not None]

    def _windows(self, sentences: list[Sentence], tokens: SentenceTokens) -> list[list[Sentence]]:
        fewest = 1 if self.objective.strategy is None else 2
        if len(sentences) < fewest:
            return []
        if self.objective.long_documents == "window":
            windows = split_into_windows(sentences, tokens, self.input_length - 1)
            return [window for window in windows if len(window) >= fewest]
        if self.objective.strategy in ("seq_orig", "seq_uniq"):
            return [sentences[:MAX_SEQUENTIAL_SENTENCES]]
        return [sentences]

    def _choose(
        self, sentences: list[Sentence], tokens: SentenceTokens, rng: np.random.Generator
    ) -> Gaps:
        if self.objective.strategy is None:
            return Gaps(sentences, None, [], frozenset())
        words = [split_words(sentence.text) for sentence in sentences]
        if self.objective.stop_list:
            stop = stop_words(self.language)
            words = [[word for word in each if word not in stop] for each in words]
        ranked, scores = select(words, self.objective, rng)

        if self.objective.long_documents == "window":
            # Later choices that would not fit the target stay as text, so none is lost.
            sizes = [
                max(len(tokens[sentences[index]]), len(tokens[as_opening(sentences[index])]))
                for index in ranked
            ]
            ranked = ranked[: max(1, int((np.cumsum(sizes) < self.target_length).sum()))]
        hidden = rng.random(len(ranked)) >= self.objective.unmasked_share
        masked = frozenset(index for index, hide in zip(ranked, hidden, strict=True) if hide)
        return Gaps(sentences, scores, sorted(ranked), masked)

    def _encode(
        self, document: int, gaps: Gaps, tokens: SentenceTokens, rng: np.random.Generator
    ) -> PretrainingExample | None:
        whole_input = np.concatenate(
            [
                _mask_for(sentence) if index in gaps.masked else tokens[sentence]
                for index, sentence in enumerate(gaps.sentences)
            ]
        )
        inputs = cut_and_end(whole_input, self.input_length)
        if not ((inputs > NEWLINE_ID) | (inputs == UNKNOWN_ID)).any():
            return None

        whole_target = targets = mlm_targets = _NO_IDS
        if gaps.selected:
            whole_target = np.concatenate([tokens[sentence] for sentence in gaps.target])
            if not len(whole_target):
                return None
            targets = cut_and_end(whole_target, self.target_length)
        if self.objective.mlm_rate:
            inputs, mlm_targets = mask_tokens(
                inputs, self.objective.mlm_rate, self.vocabulary.size, rng
            )
            if not gaps.selected and not mlm_targets.any():
                return None
        return PretrainingExample(
            document,
            gaps,
            inputs,
            targets,
            mlm_targets,
            inputs_cut=len(whole_input) >= self.input_length,
            targets_cut=len(whole_target) >= self.target_length,
        )


def _mask_for(sentence: Sentence) -> np.ndarray:
    return np.array([NEWLINE_ID] * sentence.before.count("\n") + [SENTENCE_MASK_ID], np.int32)
