"""Whether documents support their summaries, as a T5 judges it, one sentence at a time."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.decoding.labels import BatchLabeller
from pegasus_jax.errors import RunError, UserError, require
from pegasus_jax.inference.countdown import Countdown, heed_a_stop
from pegasus_jax.inference.saved_checks import SavedChecks, key_of
from pegasus_jax.loading.opening import open_on_all_hosts
from pegasus_jax.loading.weights import load_weights
from pegasus_jax.metrics.support import (
    DEFAULT_CHECKER,
    DOUBTFUL_BELOW,
    Check,
    CheckedSentence,
    CheckList,
)
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.weights import Weights
from pegasus_jax.runtime import heartbeat, hosts, paths
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.runtime.sharding import make_mesh
from pegasus_jax.runtime.typed import checking_arguments
from pegasus_jax.text.evidence import Evidence, Premise, claims_of
from pegasus_jax.text.ids import END_ID
from pegasus_jax.text.window import MOST_CHARACTERS, Document, require_pairs, sources_of
from pegasus_jax.text.words import language_code

log = logging.getLogger(__name__)

Pair = tuple[Document, str]  # With its summary.


class Question(NamedTuple):
    parts: tuple[str, ...]  # Each is followed by the end id.
    yes: tuple[str, ...]  # An answer is known by its first token.
    no: tuple[str, ...]


MINICHECK = Question(("predict: {premise}", "{claim}"), ("1",), ("0",))
FLAN = Question(
    ('{premise} Question: Does this imply that "{claim}"? Yes or No?',),
    ("Yes", "yes"),
    ("No", "no"),
)
_QUESTIONS = MINICHECK, FLAN
_TRIAL = "The shop opens at nine and closes at five.", "The shop closes at five."
_RULES = 2  # Counts the changes to how a text is checked, so that saved checks are not mixed.
_BATCHES_IN_A_GROUP, _USUAL_PROMPT, _DIGITS = 16, 256, 4


@dataclasses.dataclass
class _Claim:
    text: str
    evidence: Evidence
    premise: Premise  # That which has supported it best.
    support: float = 0.0

    def as_read(self, premise: Premise) -> str:
        """A name in another case has other tokens, which a checker takes for another name."""
        text = self.evidence.text(premise)
        return text.lower() if self.text.islower() else text

    def checked(self) -> CheckedSentence:
        quote, support = self.evidence.quote(self.text, self.premise), round(self.support, _DIGITS)
        return CheckedSentence(self.text, support, quote, support < DOUBTFUL_BELOW)


def checker_source(name: paths.PathLike, opened: Callable[[Any], Checkpoint]) -> Checkpoint:
    require(name != "", "--checker is empty. Check the command for an unset variable.")
    try:
        source = opened(name)
    except (UserError, RunError) as error:
        remedy = "Or name another checker, as in --checker google/flan-t5-base."
        raise UserError(f"The checker {name} cannot be opened. {error} {remedy}") from error
    require(
        source.about.model.family == "t5" and source.about.decoder_trained,
        f"{name} is no checker, which is a T5 that answers yes or no. Give --checker a MiniCheck "
        "or a Flan-T5, such as google/flan-t5-base.",
    )
    return source


class Checker:
    """Checks summaries against their documents with a MiniCheck or a Flan-T5 checkpoint.

    On several hosts all make the same calls, and all get the results for the first host's texts.
    """

    @checking_arguments
    def __init__(
        self,
        checkpoint: paths.PathLike | None = None,
        *,
        mesh: MeshConfig | None = None,
        compute: ComputeConfig | None = None,
    ) -> None:
        hosts.connect()
        name = DEFAULT_CHECKER if checkpoint is None else checkpoint
        self._source, self.name = checker_source(name, open_on_all_hosts), str(name)
        about, self._has_warned = self._source.about, False
        self.vocabulary, self._mesh = about.vocabulary, make_mesh(mesh or MeshConfig())
        answers = (answer for each in _QUESTIONS for answer in (*each.yes, *each.no))
        self._labels = {answer: self.vocabulary.encode(answer)[0] for answer in answers}
        self._labeller = BatchLabeller(
            about.model, compute or ComputeConfig(), self._mesh, list(self._labels.values())
        )
        self.digest = digest([self._source.digest, self._labeller.dtype, _RULES])[:16]
        hosts.require_agreement({"checker": self.digest}, "Give all the same --checker.")

    def support(
        self, documents: Iterable[Document], summaries: Iterable[str], language: str = "en"
    ) -> list[float]:
        """For each pair, from 0 to 1. Below 0.5, the summary has a doubtful sentence."""
        return [each.support for each in self.check(documents, summaries, language)]

    def check(
        self, documents: Iterable[Document], summaries: Iterable[str], language: str = "en"
    ) -> CheckList:
        """For each pair, its `support`, and its `sentences` with theirs and their evidence."""
        pairs = hosts.together(
            lambda: require_pairs(documents, summaries) if hosts.is_first() else []
        )
        return CheckList(self.checks(pairs, language))

    def checks(
        self,
        pairs: Iterable[Pair],
        language: str,
        saved: SavedChecks | None = None,
        total: int = 0,
    ) -> Generator[Check, None, None]:
        """Takes from `saved` what it has, and adds the rest. With a `total`, shows progress."""
        language, rest, done = language_code(language), iter(pairs), 0
        progress = Countdown(0, total, "summaries checked") if total else None

        def next_group() -> tuple[list[Any], list[Any]]:
            """Each pair's key, with its check or with its document's number and its summary."""
            group, documents = list[Any](), dict[tuple[str, ...], int]()
            for document, summary in itertools.islice(rest, size):
                sources = tuple(sources_of(document))
                key = key_of(self.digest, language, sources, summary)
                if known := saved and saved.get(key):
                    group.append([key, dataclasses.asdict(known)])
                    continue
                group.append([key, [documents.setdefault(sources, len(documents)), summary]])
                if sum(map(len, itertools.chain(*documents))) > MOST_CHARACTERS:
                    break
            return group, list(documents)

        def after_batch() -> None:
            if progress:  # A long document's parts may take minutes.
                heartbeat.beat(next(beats))
            heed_a_stop(f"Stopped with {done:,} summaries checked.")

        size, beats = _BATCHES_IN_A_GROUP * self._labeller.rows(_USUAL_PROMPT), itertools.count(1)
        with contextlib.ExitStack() as stack:
            if saved:
                stack.callback(saved.flush)
            if progress:
                stack.enter_context(progress.bar)
            for group, documents in iter(lambda: hosts.from_first(next_group), [[], []]):
                wanted = {key: (documents[x[0]], x[1]) for key, x in group if isinstance(x, list)}
                found = self._checked(list(wanted.values()), language, after_batch)
                new = dict(zip(wanted, found, strict=True))
                hosts.together(lambda: saved.add(new) if saved else None)  # noqa: B023
                done += len(group)
                if progress:
                    progress.add(len(group))
                yield from (new.get(key) or Check.from_json(each) for key, each in group)

    def probabilities(
        self, pairs: Sequence[tuple[str, str]], after_batch: Callable[[], None] = lambda: None
    ) -> list[float]:
        """That each premise supports its claim."""
        if not (distinct := list(dict.fromkeys(pairs))):
            return []
        yes, no = self._answers(self.question, distinct, after_batch)
        found = dict(zip(distinct, np.exp(yes - np.logaddexp(yes, no)).tolist(), strict=True))
        return [found[pair] for pair in pairs]

    @functools.cached_property
    def question(self) -> Question:
        """The one that this model answers, whatever its folder is named."""
        answered = {q: np.exp(self._answers(q, [_TRIAL], lambda: None)).sum() for q in _QUESTIONS}
        best = max(answered, key=answered.__getitem__)
        if answered[best] < 0.5:
            log.warning(
                "%s hardly answers yes or no, so its support will mean little. Give --checker a "
                "MiniCheck or a Flan-T5.",
                self.name,
            )
        return best

    @functools.cached_property
    def _weights(self) -> Weights:
        log.info("Checking with %s.", self.name)
        return load_weights(self._source, self._mesh)

    def _checked(
        self, pairs: Sequence[Any], language: str, after_batch: Callable[[], None]
    ) -> Iterator[Check]:
        """A claim is tried on the passages most like it, and if it is doubtful, on all the rest."""

        @functools.cache
        def evidence_of(*sources: str) -> Evidence:
            return Evidence(sources, self.vocabulary, language)

        def try_on(trials: Sequence[tuple[_Claim, Premise]]) -> None:
            texts = [(claim.as_read(premise), claim.text) for claim, premise in trials]
            for trial, support in zip(trials, self.probabilities(texts, after_batch), strict=True):
                if support > trial[0].support:
                    trial[0].premise, trial[0].support = trial[1], support

        summaries = [
            [_claim(x, evidence_of(*sources)) for x in claims_of(text, self.vocabulary, language)]
            for sources, text in pairs
        ]
        claims = [x for own in summaries for x in own if x.premise and x.support < DOUBTFUL_BELOW]
        claims = [claim for claim in claims if self._can_read(claim.text)]
        try_on([(claim, claim.premise) for claim in claims])
        doubtful = (claim for claim in claims if claim.support < DOUBTFUL_BELOW)
        try_on([(x, part) for x in doubtful for part in x.evidence.parts() if part != x.premise])
        for own in summaries:
            sentences = tuple(claim.checked() for claim in own)
            yield Check(min((each.support for each in sentences), default=0.0), sentences)

    def _can_read(self, text: str) -> bool:
        """To a T5, all Chinese sentences are one. What it cannot read, it cannot support."""
        kept = self.vocabulary.decode(self.vocabulary.encode(text))
        is_read = 2 * sum(map(str.isalpha, kept)) >= sum(map(str.isalpha, text))
        if not (is_read or self._has_warned):
            log.warning(
                "The vocabulary of %s lacks the letters of %r, so such sentences have no support. "
                "Give --checker a model of that language.",
                *(self.name, text[:40]),
            )
            self._has_warned = True
        return is_read

    def _answers(
        self, question: Question, pairs: Sequence[tuple[str, str]], after_batch: Callable[[], None]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The logs of the probabilities of yes, and of no."""
        parts = (
            self.vocabulary.encode_all([part.format(premise=a, claim=b) for a, b in pairs])
            for part in question.parts
        )
        prompts = [
            np.concatenate([np.append(ids, END_ID) for ids in own])
            for own in zip(*parts, strict=True)
        ]
        logs = dict(
            zip(self._labels, self._labeller(self._weights, prompts, after_batch).T, strict=True)
        )
        yes, no = (np.logaddexp.reduce([logs[x] for x in side]) for side in question[1:])
        if not np.isfinite(yes - no).all():
            raise RunError(
                f"The probabilities of {self.name} are not finite. Give another --checker."
            )
        return yes, no


def _claim(text: str, evidence: Evidence) -> _Claim:
    """A copy of one of the document's sentences needs no model."""
    copied = evidence.copied_from(text)
    return _Claim(text, evidence, copied or evidence.nearest(text), float(bool(copied)))
