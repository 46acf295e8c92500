"""A loaded model that turns ids into summaries, for the commands and for `Summarizer`."""

import dataclasses
import enum
import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.decoding.batches import BatchDecoder, Decoded
from pegasus_jax.decoding.config import DecodingConfig, is_whole
from pegasus_jax.decoding.decode import LaidOut
from pegasus_jax.decoding.likelihood import BatchScorer, Pair
from pegasus_jax.decoding.settings import Settings, check_decoding
from pegasus_jax.errors import RunError, require
from pegasus_jax.loading.weights import load_weights
from pegasus_jax.model.config import LONG_DOCUMENTS, MAX_LENGTH, ComputeConfig
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh
from pegasus_jax.store.origin import Origin
from pegasus_jax.text.ids import END_ID
from pegasus_jax.text.sentences import whole_sentences
from pegasus_jax.text.window import Document, Input, Window, reading_of, require_document, unusual

log = logging.getLogger(__name__)

MOST_BATCHES = 16  # In a group: documents that are sorted by length together.
_PATIENCE_SECONDS = 2
_GIVES_WAY, _LONG = "min_length_gives_way", "long_documents"


class Pause(enum.Enum):
    """What a source gives in place of an item, to say that the next may be long in coming."""

    PAUSE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Candidate:
    summary: str
    score: float  # The log-probability, with the length penalty.
    unfinished: bool  # max_length ended the summary, not the model.


@dataclasses.dataclass(frozen=True)
class Result(Candidate):
    """What became of one document: its best candidate, and more."""

    truncated: bool  # The model did not see all of the document.
    n_best: tuple[Candidate, ...]  # Best first.
    input_tokens: int  # Of the whole document.
    read_tokens: int  # That the model was given.


_OF_NO_TEXT = (Candidate("", 0.0, False),)


class Writer:
    """On several hosts all make the same calls, and get the summaries of the first's documents.

    `settings` are those of gin's Decoding section. Those left out are the checkpoint's, whose
    min_length gives way to a document that is shorter. `reading` replaces its `READING` likewise.
    """

    def __init__(
        self,
        source: Checkpoint,
        settings: Mapping[str, Any],
        *,
        n_best: int = 1,
        reading: Mapping[str, Any] | None = None,
        batch_size: int = 16,
        mesh: MeshConfig | None = None,
        compute: ComputeConfig | None = None,
    ) -> None:
        about, mesh, compute = source.about, mesh or MeshConfig(), compute or ComputeConfig()
        require(
            about.decoder_trained,
            f"{source.path} was trained by MLM alone, so it has no decoder to write with. "
            "Fine-tune it first.",
        )
        self.decoding = hosts.together(lambda: about.decoding_with(settings))
        self.vocabulary = about.vocabulary
        about = dataclasses.replace(about, **reading or {})
        self.input_length = about.input_length
        self._inherits_minimum = "min_length" not in settings
        shared = dict(
            checkpoint=source.digest,
            **reading_of(about),
            inherits_min_length=self._inherits_minimum,
            batch_size=batch_size,
            n_best=n_best,
            mesh=mesh,
            compute=compute,
            **dataclasses.asdict(self.decoding),
        )
        hosts.require_agreement(shared, "Give all the same checkpoint and settings.")
        require(
            is_whole(self.input_length, 2),
            f"The input length is {self.input_length!r}. Give 2 or more.",
        )
        self.window = Window.of(self.vocabulary, about)

        devices = make_mesh(mesh)
        self._model, self.n_best, ids = about.model, n_best, about.vocabulary.ids
        self.go_on_from(lambda: None)  # Refuses its settings before the weights load.
        self.dtype = Runtime.resolve(compute, devices).dtype.name
        self._decoder = BatchDecoder(
            about.model, compute, devices, batch_size, self.input_length, ids
        )
        self._scorer = BatchScorer(about.model, compute, devices, batch_size)
        self.longest_summary = about.model.within_positions(MAX_LENGTH)
        self.rows = self._decoder.rows  # The documents in a full batch.
        self._weights: Any = load_weights(source, devices)  # What scoring reads.
        self._for_decoding: LaidOut | None = None
        self._using_weights = threading.Lock()

    def go_on_from(self, earlier: Callable[[], Origin | None]) -> None:
        """Sets the `rules` for a job's Origin. The first host asks for that of its saved rows."""
        window = self.window
        self.rules = unusual(window.prefix, window.side)
        # Earlier releases cut documents and held every minimum firm without saying so, and their
        # jobs end that way.
        told = hosts.from_first(lambda: list(then.settings) if (then := earlier()) else None)
        if window.long_documents == "whole" or told is None or _LONG in told:
            self.rules[_LONG] = window.long_documents
        if self.decoding.max_sentences:
            self.rules["language"] = window.language
        if self.decoding.min_length and (told is None or _GIVES_WAY in told):
            self.rules[_GIVES_WAY] = self._inherits_minimum
        gives_way = self.rules.get(_GIVES_WAY, False)
        self._settings = self.settings(self.decoding, self.n_best, gives_way=gives_way)

    def results(
        self, documents: Iterable[Document | Pause], settings: Settings | None = None
    ) -> Iterator[Result]:
        numbers = itertools.count(1)
        encoded = (
            one if isinstance(one, Pause) else self.document_ids(one, f"Document {next(numbers)}")
            for one in documents
        )
        return self.stream_ids(in_groups(encoded, self.rows), settings=settings)

    def log_likelihood_ids(self, pairs: Sequence[Pair]) -> list[float]:
        with self._using_weights:
            return self._scorer(self._weights, pairs)

    def document_ids(self, document: Document, name: str = "The document") -> Input:
        require_document(document, name)
        return self.window.inputs([document])[0]

    def stream_ids(
        self,
        groups: Iterator[list[Input]],
        after_batch: Callable[[int], None] = lambda count: None,
        settings: Settings | None = None,
    ) -> Generator[Result, None, None]:
        """Of the first host's groups."""
        settings = settings or self._settings
        total = cut = condensed = unfinished = short = emptied = 0
        try:
            for group in _from_first_host(groups, self.input_length):
                inputs = [one.ids[:0] if one.is_empty else one.ids for one in group]
                found: dict[int, Decoded] = {}
                for batch in self._decoder(self._laid_out(), inputs, settings):
                    found |= batch
                    after_batch(len(batch))
                for at, one in enumerate(group):
                    n_best = _OF_NO_TEXT if one.is_empty else self._candidates(found[at], settings)
                    result = Result(
                        **vars(n_best[0]),
                        truncated=one.is_cut or one.is_condensed,
                        n_best=n_best,
                        input_tokens=0 if one.is_empty else one.tokens,
                        read_tokens=len(inputs[at]),
                    )
                    total += 1
                    cut += one.is_cut
                    condensed += one.is_condensed
                    unfinished += result.unfinished
                    emptied += result.unfinished and not result.summary
                    is_short = len(one.ids) + settings.beyond_input < settings.min_length
                    short += is_short and not one.is_empty
                    yield result
        finally:  # A caller such as zip never asks past the last result.
            self.report_long(total, cut, condensed)
            if emptied and settings.max_sentences:
                log.warning(
                    "%d summaries are empty, since no sentence was whole after %d tokens. Raise "
                    "--max-length, or leave out --max-sentences.",
                    *(emptied, settings.max_length),
                )
            if unfinished:
                log.info(
                    "%d of %d summaries were ended by the maximum length of %d tokens.",
                    *(unfinished, total, settings.max_length),
                )
            if short:
                log.info(
                    "The checkpoint's minimum length of %d tokens gave way for %d of %d documents, "
                    "which are shorter. A --min-length holds for all.",
                    *(settings.min_length, short, total),
                )

    def _laid_out(self) -> LaidOut:
        """Where scoring can read these too, they take the place of the stacked weights."""
        with self._using_weights:
            if self._for_decoding is None:
                replaces = self._decoder.keeps_values
                self._for_decoding = self._decoder.lay_out(self._weights, consume=replaces)
                self._weights = self._for_decoding if replaces else self._weights
            return self._for_decoding

    def settings(self, decoding: DecodingConfig, n_best: int, *, gives_way: bool) -> Settings:
        check_decoding(decoding, self._model, self.vocabulary.ids)
        return Settings.of(decoding, n_best, self.window.prefix_length if gives_way else None)

    def report_long(self, total: int, cut: int, condensed: int) -> None:
        if condensed and hosts.is_first():
            log.info(
                "%d of %d documents do not fit the model's %d tokens, so it read their principal "
                "sentences, chosen from all of their text.",
                *(condensed, total, self.input_length),
            )
        if cut and hosts.is_first():
            log.warning(
                "%d of %d documents were cut to their %s.%s",
                *(cut, total, self.window.kept),
                f" {LONG_DOCUMENTS}" * (2 * cut > total),
            )

    def _candidates(self, decoded: Decoded, settings: Settings) -> tuple[Candidate, ...]:
        candidates = tuple(
            Candidate(
                as_text(tokens, settings, self.window),
                float(score),
                _is_unfinished(tokens, settings),
            )
            for tokens, score in zip(*decoded, strict=True)
            if np.isfinite(score)
        )
        if not candidates:
            raise RunError(
                "The model's probabilities are not finite, so its training may have diverged. "
                "Use an earlier step."
            )
        return candidates


def as_text(tokens: np.ndarray, settings: Settings, window: Window) -> str:
    text = window.vocabulary.decode(tokens).strip()
    if not (most := int(settings.max_sentences)):
        return text
    is_broken_off = _is_unfinished(tokens, settings)
    return whole_sentences(text, most, window.language, is_broken_off=is_broken_off)


def _is_unfinished(tokens: np.ndarray, settings: Settings) -> bool:
    return END_ID not in tokens[: -1 if settings.force_end else None]  # A forced end is not one.


def in_groups(items: Iterable[Any], batch_size: int) -> Iterator[list[Any]]:
    """Groups that double from one batch to 16: worth sorting, but no reader is kept waiting.

    One ends early, and may be empty, at a pause, at an error, which follows it, or with the first
    item that is slow in coming.
    """
    group: list[Any] = []
    batches, due = 1, time.monotonic() + _PATIENCE_SECONDS
    try:
        for item in items:
            if item is not Pause.PAUSE:
                group.append(item)
            is_full = len(group) == batches * batch_size
            if is_full or item is Pause.PAUSE or time.monotonic() > due:
                yield group
                group, due = [], time.monotonic() + _PATIENCE_SECONDS
                batches = min(batches * (1 + is_full), MOST_BATCHES)
    except Exception:
        yield group
        raise
    yield group


def _from_first_host(groups: Iterator[list[Input]], length: int) -> Iterator[list[Input]]:
    """Only one host may have the input, and no two would cut a slow one at the same places."""
    if jax.process_count() == 1:
        yield from groups
        return
    while True:
        group = hosts.together(lambda: next(groups, None) if hosts.is_first() else [])
        count = hosts.gather(None if group is None else len(group))[0]
        if count is None:
            return
        rows = np.zeros((1 << count.bit_length(), 3 + length), np.int32)  # Few shapes to compile.
        for row, (ids, *facts) in zip(rows, group or (), strict=False):
            row[:3], row[3 : 3 + len(ids)] = facts, ids
        rows = multihost_utils.broadcast_one_to_all(rows)[:count]
        yield [Input(np.trim_zeros(r[3:], "b"), bool(r[0]), bool(r[1]), int(r[2])) for r in rows]
