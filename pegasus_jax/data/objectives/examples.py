"""From documents to pre-training examples. Training and `preview` both come through here."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from pegasus_jax.data.objectives import spans
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.selection import SentenceWords, score_sentences, select
from pegasus_jax.errors import require
from pegasus_jax.text.ids import IdLayout
from pegasus_jax.text.sentences import Sentence, separator, split_sentences
from pegasus_jax.text.vocabulary import Vocabulary, cut_and_end
from pegasus_jax.text.words import split_words, stop_words

# Seq's time grows with the square of the sentences, so it sees no more than these.
MAX_SEQUENTIAL_SENTENCES = 5000
_MOST_USUAL_CHARACTERS_PER_TOKEN = 6
_NO_IDS = np.zeros(0, np.int32)


class SentenceTokens(dict[Sentence, np.ndarray]):
    """Maps a sentence to the ids that it, and what stands before it, have in running text."""

    def __init__(self, vocabulary: Vocabulary, prefix: str) -> None:
        self._vocabulary, self._prefix = vocabulary, prefix
        # The prefix by itself. Its last space belongs to the word that follows.
        alone = Sentence(vocabulary.before_text, prefix.removesuffix(" "))
        self.prefix_ids = self[alone] if alone.text else _NO_IDS

    def load(self, sentences: Iterable[Sentence]) -> None:
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in self]
        self.update(zip(new, self._vocabulary.encode_parts(new), strict=True))

    def __missing__(self, sentence: Sentence) -> np.ndarray:
        self.load([sentence])
        return self[sentence]

    def as_text(self, sentences: list[Sentence]) -> list[Sentence]:
        """The sentences as a text of their own, in which no space need stand before the first."""
        if sentences[0].before != " ":
            return sentences
        return [Sentence(self._vocabulary.before_text, sentences[0].text), *sentences[1:]]

    def prefixed(self, sentence: Sentence) -> Sentence:
        """The sentence at the start of an input. A token may span it and the prefix."""
        return Sentence(self._vocabulary.before_text, self._prefix + sentence.text)

    def as_input(self, gaps: "Gaps") -> Iterator[np.ndarray]:
        """The ids of the prefix, and of each sentence or its mask."""
        if 0 in gaps.masked:
            yield self.prefix_ids
        for index, sentence in enumerate(gaps.sentences):
            if index in gaps.masked:
                yield _mask_after(sentence.before, self._vocabulary.ids)
            else:
                yield self[sentence if index else self.prefixed(sentence)]

    def forms(self, sentence: Sentence) -> set[Sentence]:
        """The sentence in its own place, after a space, and at the start of a text."""
        text = sentence.text
        return {sentence, Sentence(" ", text), Sentence(self._vocabulary.before_text, text)}

    def most(self, sentence: Sentence) -> int:
        """The ids that it takes at most, wherever it is put."""
        first = len(self[self.prefixed(sentence)]) - len(self.prefix_ids)
        return max(first, *(len(self[form]) for form in self.forms(sentence)))


def _as_opening(sentence: Sentence) -> Sentence:
    """The sentence as it stands at the start of a text, or after a space."""
    return Sentence(" ", sentence.text)


@dataclasses.dataclass(frozen=True)
class Gaps:
    """A document, or one window of it, with its gaps chosen."""

    sentences: list[Sentence]
    scores: list[float] | None  # Each sentence against the rest, before noise.
    selected: list[int]  # In document order.
    masked: frozenset[int]  # The selected sentences that are hidden from the input.

    @property
    def visible(self) -> list[Sentence]:
        return [each for index, each in enumerate(self.sentences) if index not in self.masked]

    @functools.cached_property
    def target(self) -> list[Sentence]:
        chosen = [self.sentences[index] for index in self.selected]
        return [
            each if place and not each.before else _as_opening(each)
            for place, each in enumerate(chosen)
        ]


@dataclasses.dataclass(frozen=True)
class PretrainingExample:
    document: int  # Which of the given documents it comes from.
    gaps: Gaps  # Without sentences in span corruption.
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
    prefix: str = ""  # Begins each input that has gap sentences.

    def __post_init__(self) -> None:
        check_masks(self.objective, self.vocabulary)
        if self.objective.hides_spans:
            self._span_window()  # Refuses lengths that are too short.
        taken = len(self._new_tokens().prefix_ids)
        require(
            not taken or self._room(self.input_length) - taken >= 2,
            f"The prefix takes {taken} of an input's {self.input_length} tokens, which leaves no "
            "room for text and a gap. Shorten --prefix, or raise --input-length.",
        )

    def __call__(self, documents: Sequence[str], seeds: Sequence[int]) -> list[PretrainingExample]:
        """Each document's examples depend on its text and seed alone. Some give none.

        Documents come many at a time so that tokenizing, the largest cost, takes few calls.
        """
        rngs = [np.random.default_rng(seed) for seed in seeds]
        kept = [text if len(text) >= self.objective.min_characters else "" for text in documents]
        make = self._hide_spans if self.objective.hides_spans else self._hide_sentences
        return make(kept, rngs)

    def _span_window(self) -> int:
        ratio, sentinels = cast(float, self.objective.gap_ratio), self.vocabulary.ids.sentinels
        return spans.window_length(ratio, len(sentinels), self.input_length, self.target_length)

    def _hide_spans(
        self, documents: list[str], rngs: list[np.random.Generator]
    ) -> list[PretrainingExample]:
        ratio, sentinels = cast(float, self.objective.gap_ratio), self.vocabulary.ids.sentinels
        length, examples = self._span_window(), []
        encoded = self.vocabulary.encode_all([text.strip() for text in documents])
        for document, (tokens, rng) in enumerate(zip(encoded, rngs, strict=True)):
            is_cut = self.objective.long_documents == "cut" and len(tokens) > length
            for window in spans.split_tokens(tokens[:length] if is_cut else tokens, length):
                inputs, targets = spans.corrupt(window, ratio, sentinels, rng)
                example = PretrainingExample(
                    document,
                    Gaps([], None, [], frozenset()),
                    cut_and_end(inputs, self.input_length),
                    cut_and_end(targets, self.target_length),
                    mlm_targets=_NO_IDS,
                    inputs_cut=is_cut,
                    targets_cut=False,
                )
                examples.append(example)
        return examples

    def _hide_sentences(
        self, documents: list[str], rngs: list[np.random.Generator]
    ) -> list[PretrainingExample]:
        tokens = self._new_tokens()
        split = [split_sentences(text, self.language) for text in documents]
        if self.objective.long_documents == "window":
            tokens.load(form for each in split for s in each for form in tokens.forms(s))
            tokens.load(tokens.prefixed(sentence) for each in split for sentence in each)
        windows = [
            (document, window)
            for document, sentences in enumerate(split)
            for window in self._windows(sentences, tokens)
        ]
        words = [self._words(window) for _, window in windows]
        scored = zip(windows, words, score_sentences(words, self.objective), strict=True)
        chosen = [
            (document, self._choose(window, own_words, scores, tokens, rngs[document]))
            for (document, window), own_words, scores in scored
        ]
        tokens.load(sentence for _, gaps in chosen for sentence in self._likely_needed(gaps))
        tokens.load(tokens.prefixed(gaps.sentences[0]) for _, gaps in chosen)
        examples = (self._encode(index, gaps, tokens, rngs[index]) for index, gaps in chosen)
        return [example for example in examples if example is not None]

    def _new_tokens(self) -> SentenceTokens:
        # A prefix asks for a summary, which only gap sentences resemble.
        has_gap_sentences = self.objective.strategy and not self.objective.hides_spans
        return SentenceTokens(self.vocabulary, self.prefix if has_gap_sentences else "")

    def _room(self, length: int) -> int:
        """For text, between the opening and the end id."""
        return length - len(self.vocabulary.ids.opening) - 1

    def _windows(self, sentences: list[Sentence], tokens: SentenceTokens) -> list[list[Sentence]]:
        fewest = 1 if self.objective.strategy is None else 2
        if len(sentences) < fewest:
            return []
        if self.objective.long_documents == "window":
            room = self._room(self.input_length) - len(tokens.prefix_ids)
            windows = _split_into_windows(sentences, tokens, room)
            return [window for window in windows if len(window) >= fewest]
        if self.objective.strategy in ("seq_orig", "seq_uniq"):
            return [sentences[:MAX_SEQUENTIAL_SENTENCES]]
        return [sentences]

    def _words(self, sentences: list[Sentence]) -> SentenceWords:
        if self.objective.strategy is None:
            return []
        words = [split_words(sentence.text, self.language) for sentence in sentences]
        if not self.objective.stop_list:
            return words
        stop = stop_words(self.language)
        return [[word for word in each if word not in stop] for each in words]

    def _choose(
        self,
        sentences: list[Sentence],
        words: SentenceWords,
        scores: np.ndarray | None,
        tokens: SentenceTokens,
        rng: np.random.Generator,
    ) -> Gaps:
        if self.objective.strategy is None:
            return Gaps(sentences, None, [], frozenset())
        ranked = select(words, scores, self.objective, rng)
        if self.objective.long_documents == "window":
            # Later choices that would not fit the target stay as text, so none is lost.
            sizes = np.cumsum([tokens.most(sentences[index]) for index in ranked])
            ranked = ranked[: max(1, int((sizes <= self._room(self.target_length)).sum()))]
        hidden = rng.random(len(ranked)) >= self.objective.unmasked_share
        masked = frozenset(index for index, hide in zip(ranked, hidden, strict=True) if hide)
        return Gaps(sentences, None if scores is None else scores.tolist(), sorted(ranked), masked)

    def _likely_needed(self, gaps: Gaps) -> Iterator[Sentence]:
        """Text far beyond the cut is left out. Any that is needed after all is encoded then."""
        for sentences, length in (
            (gaps.visible, self.input_length),
            (gaps.target, self.target_length),
        ):
            room = length * _MOST_USUAL_CHARACTERS_PER_TOKEN
            for sentence in sentences:
                yield sentence
                if (room := room - len(sentence.text)) < 0:
                    break

    def _encode(
        self, document: int, gaps: Gaps, tokens: SentenceTokens, rng: np.random.Generator
    ) -> PretrainingExample | None:
        ids = self.vocabulary.ids
        uncut_input = _join_enough(ids.opening, tokens.as_input(gaps), self.input_length)
        inputs = cut_and_end(uncut_input, self.input_length)
        start = len(ids.opening) + len(tokens.prefix_ids)
        body = inputs[start:]
        if not (_is_text(body, ids) & (body != ids.newline)).any():
            return None

        uncut_target = targets = mlm_targets = _NO_IDS
        if gaps.selected:
            parts = (tokens[sentence] for sentence in tokens.as_text(gaps.target))
            uncut_target = _join_enough(ids.opening, parts, self.target_length)
            if len(uncut_target) == len(ids.opening):
                return None
            targets = cut_and_end(uncut_target, self.target_length)
        if self.objective.mlm_rate:
            mlm_targets = np.zeros_like(inputs)
            inputs[start:], mlm_targets[start:] = mask_tokens(
                body, self.objective.mlm_rate, self.vocabulary.size, rng, ids
            )
            if not gaps.selected and not mlm_targets.any():
                return None
        return PretrainingExample(
            document,
            gaps,
            inputs,
            targets,
            mlm_targets,
            inputs_cut=len(uncut_input) >= self.input_length,
            targets_cut=len(uncut_target) >= self.target_length,
        )


def check_masks(objective: ObjectiveConfig, vocabulary: Vocabulary) -> None:
    require(
        bool(vocabulary.ids.sentinels) or not objective.hides_spans,
        "Span corruption marks each span with a sentinel id, and this vocabulary has none. Use a "
        "vocabulary of PEGASUS or T5, or choose another --objective, such as ind_orig.",
    )
    hides_gaps = objective.strategy is not None and objective.unmasked_share < 1
    require(
        vocabulary.ids.sentence_mask is not None or not (hides_gaps or objective.mlm_rate),
        "Pre-training hides text behind a mask token, and this vocabulary has none. Start from a "
        "model that has <mask>, such as facebook/bart-base. Or load this one in Transformers, "
        "call tokenizer.add_special_tokens({'mask_token': '<mask>'}) and "
        "model.resize_token_embeddings(len(tokenizer)), and save both again.",
    )


def _join_enough(opening: tuple[int, ...], parts: Iterable[np.ndarray], length: int) -> np.ndarray:
    """The opening and the first parts, until there are `length` ids."""
    taken, length = [np.array(opening, np.int32)], length - len(opening)
    for part in parts:
        taken.append(part)
        if (length := length - len(part)) <= 0:
            break
    return np.concatenate(taken)


@functools.lru_cache(maxsize=16)
def _mask_after(separator: str, ids: IdLayout) -> np.ndarray:
    newlines = [] if ids.newline is None else [ids.newline] * separator.count("\n")
    return np.array([*newlines, ids.sentence_mask], np.int32)


def _split_into_windows(
    sentences: list[Sentence], tokens: SentenceTokens, capacity: int
) -> list[list[Sentence]]:
    """Windows of at most `capacity` ids, cut at sentence ends, that together hold all the text."""

    def cost(sentence: Sentence) -> int:
        # A window's first sentence is an opening. A gap needs an id even where its text has none.
        masked = sentence.before.count("\n") + 1
        return max(tokens.most(sentence), masked)

    def parts(sentence: Sentence) -> Iterator[Sentence]:
        """Halves a sentence until any two parts fit one window, so that each can hold a gap."""
        if cost(sentence) <= capacity // 2:
            yield sentence
        elif len(sentence.before) > 1:
            yield from parts(Sentence("\n", sentence.text))
        elif len(sentence.text) > 1:
            for half in _halves(sentence):
                yield from parts(half)
        else:
            yield sentence

    if sum(map(cost, sentences)) <= capacity:
        return [sentences]
    windows: list[list[Sentence]] = [[]]
    used = 0
    for part in itertools.chain.from_iterable(map(parts, sentences)):
        size = cost(part)
        if windows[-1] and used + size > capacity:
            windows.append([])
            used = 0
        windows[-1].append(part)
        used += size
    if len(windows) > 1 and len(windows[-1]) == 1:
        # A lone last sentence takes the one before it for company, or shares it.
        previous = windows[-2]
        windows[-1].insert(0, previous.pop() if len(previous) > 2 else previous[-1])
    return [[_as_opening(window[0]), *window[1:]] for window in windows]


def _halves(sentence: Sentence) -> tuple[Sentence, Sentence]:
    text = sentence.text
    middle = len(text) // 2
    spaces = (match.span() for match in re.finditer(r"\s+", text))
    start, end = min(spaces, key=lambda span: abs(span[0] - middle), default=(middle, middle))
    return Sentence(sentence.before, text[:start]), Sentence(separator(text[start:end]), text[end:])


def mask_tokens(
    inputs: np.ndarray, rate: float, vocabulary_size: int, rng: np.random.Generator, ids: IdLayout
) -> tuple[np.ndarray, np.ndarray]:
    """The corrupted ids, and beside them the original id of each picked token, else 0.

    Of the picked tokens 80% become [MASK2], 10% a random piece, and 10% stay.
    """
    candidates = np.flatnonzero(_is_text(inputs, ids))
    # Rounding at random keeps the rate exact on average. One token always stays in view.
    count = max(1, int(len(candidates) * rate + rng.random()))
    picked = rng.choice(candidates, min(count, len(candidates) - 1), replace=False)

    fate = rng.random(len(picked))
    # T5's sentinels come after its pieces, and PEGASUS's before.
    end = min((each for each in ids.sentinels if each > ids.first_plain), default=vocabulary_size)
    random_pieces = rng.integers(ids.first_plain, end, len(picked))
    corrupted, originals = inputs.copy(), np.zeros_like(inputs)
    originals[picked] = inputs[picked]
    corrupted[picked] = np.where(fate < 0.9, random_pieces, inputs[picked])
    corrupted[picked[fate < 0.8]] = ids.token_mask
    return corrupted, originals


def _is_text(inputs: np.ndarray, ids: IdLayout) -> np.ndarray:
    return (inputs >= ids.unknown) & (inputs != ids.sentence_mask)
