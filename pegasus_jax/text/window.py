"""How a document becomes a model's input: after any prefix, and made to fit."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, AnyStr, Literal, NamedTuple, get_args

import numpy as np

from pegasus_jax.errors import UserError, require
from pegasus_jax.text.principal import Passages
from pegasus_jax.text.vocabulary import Vocabulary, cut_and_end

log = logging.getLogger(__name__)

Side = Literal["right", "left"]  # The end that a long document loses when it is cut.
LongDocuments = Literal["whole", "cut"]
Document = str | Sequence[str]  # One text, or several sources for one summary.
Encode = Callable[[Sequence[str]], list[np.ndarray]]

# The settings, of a run and of a checkpoint, that make a Window of a vocabulary.
READING = "input_length", "prefix", "truncation_side", "long_documents", "language"
MOST_CHARACTERS = 8 << 20
_BETWEEN_SOURCES = re.compile(r"(?<!\S)\|{5}(?!\S)")  # As in Multi-News.


class Input(NamedTuple):
    ids: np.ndarray  # With the end id.
    is_cut: bool = False
    is_condensed: bool = False  # To its principal sentences.
    tokens: int = 0  # That all of the document would take.

    @property
    def is_empty(self) -> bool:
        return len(self.ids) == 1


@dataclasses.dataclass(frozen=True)
class Window:
    vocabulary: Vocabulary
    length: int  # With the prefix, and the opening and end ids.
    prefix: str = ""
    side: Side = "right"
    long_documents: LongDocuments = "cut"
    language: str = "en"

    @classmethod
    def of(cls, vocabulary: Vocabulary, settings: Any) -> "Window":
        return cls(vocabulary, *reading_of(settings).values())

    def __post_init__(self) -> None:
        require(
            self.long_documents in get_args(LongDocuments),
            f"long_documents is {self.long_documents!r}. Set it to 'whole' or 'cut'.",
        )
        require_text(self.prefix, "The prefix")
        require(
            not self.prefix or self._room > 0,
            f"The prefix takes {self.prefix_length} of an input's {self.length} tokens, which "
            "leaves no room for a document. Shorten --prefix, or raise --input-length.",
        )

    @functools.cached_property
    def _head(self) -> np.ndarray:
        """The opening id and the prefix, whose last space belongs to the word that follows."""
        ids = self.vocabulary.encode(self.prefix.removesuffix(" "))
        return np.array(ids or self.vocabulary.ids.opening, np.int32)

    @property
    def _room(self) -> int:
        return self.length - len(self._head) - 1

    @property
    def prefix_length(self) -> int:
        return len(self._head) - len(self.vocabulary.ids.opening)

    @property
    def kept(self) -> str:
        """What is left of a long document, for messages."""
        return f"{'last' if self.side == 'left' else 'first'} {self.length} tokens"

    def inputs(self, documents: Sequence[Document], encode: Encode | None = None) -> list[Input]:
        def encode_all(texts: Iterable[str]) -> list[np.ndarray]:
            return (encode or self.vocabulary.encode_all)([t and self.prefix + t for t in texts])

        def fitted(sources: list[str], ids: np.ndarray) -> Input:
            plain = self._fit(ids)
            if len(sources) < 2 and not (plain.is_cut and self.long_documents == "whole"):
                return plain
            chosen = self._chosen(sources, lambda text: encode_all([text])[0])
            return chosen._replace(tokens=plain.tokens) if chosen else plain

        given = [self._sources(each) for each in documents]
        return list(map(fitted, given, encode_all(map("\n".join, given))))

    def _sources(self, document: Document) -> list[str]:
        texts = (without_prefix(each.lstrip(), self.prefix) for each in sources_of(document))
        return list(filter(None, map(str.rstrip, texts)))

    def _chosen(self, sources: list[str], encode: Callable[[str], np.ndarray]) -> Input | None:
        """None if not even one sentence fits."""
        parts = [part for each in sources for part in _BETWEEN_SOURCES.split(each)]
        passages = Passages(parts, self.vocabulary, self.language, self._room)
        is_cut, from_end = self.long_documents == "cut", self.side == "left"
        if not passages.all:
            return None
        if is_cut:
            choice = passages.openings(self._room, from_end=from_end)
        else:
            choice = passages.principal(from_end=from_end)
        # Sentences that come together anew may take a token more than they did apart.
        while choice and (fitted := self._fit(encode(passages.text(choice)))).is_cut:
            choice.pop()
        if len(choice) == len(passages.all) and len(sources) > 1:  # It has lost only repeats.
            return fitted
        return fitted._replace(is_cut=is_cut, is_condensed=not is_cut) if choice else None

    def input_of_ids(self, ids: np.ndarray) -> Input:
        """For a document whose text is not known. `ids` lack the end id."""
        if not self.has_prefix(ids):
            ids = np.concatenate([self._head, ids[len(self.vocabulary.ids.opening) :]])
        if len(ids) >= self.length and self.long_documents == "whole":
            text = self.vocabulary.decode(ids)
            if self.vocabulary.encode(text) == ids.tolist():  # It has no masks or the like.
                return self.inputs([text])[0]
        return self._fit(ids)

    def has_prefix(self, ids: np.ndarray) -> bool:
        return not self.prefix or np.array_equal(ids[: len(self._head)], self._head)

    def document_in(self, ids: np.ndarray) -> str:
        """As much of it as an input holds."""
        return without_prefix(self.vocabulary.decode(ids), self.vocabulary.decode(self._head))

    def _fit(self, ids: np.ndarray) -> Input:
        if np.array_equal(ids, self._head):  # Nothing follows the prefix.
            ids = ids[:0]
        is_cut, tokens = len(ids) >= self.length, len(ids) + 1
        if is_cut and self.side == "left":
            ids = np.concatenate([self._head, ids[len(ids) - self._room :]])
        return Input(cut_and_end(ids, self.length), is_cut, tokens=tokens)


def reading_of(settings: Any) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in READING}


def sources_of(document: Document) -> Sequence[str]:
    return document if isinstance(document, list | tuple) else [document]  # type: ignore[list-item]


def without_prefix(text: AnyStr, prefix: AnyStr) -> AnyStr:
    """Many data sets have the prefix in each document already."""
    start = prefix.lstrip()
    return text.lstrip().removeprefix(start) if start else text


def unusual(prefix: str, side: Side) -> dict[str, Any]:
    """For an Origin, which stays the same without a prefix and with the usual side."""
    settings = {"prefix": prefix, "truncation_side": side if side == "left" else ""}
    return {name: value for name, value in settings.items() if value}


def report_prefix(prefix: str) -> None:
    if prefix:
        log.info("Each document gets the prefix %r. --prefix '' removes it.", prefix)


def require_document(document: Document, name: str) -> None:
    for text in sources_of(document):
        require_text(text, name)
    require(
        sum(map(len, sources_of(document))) <= MOST_CHARACTERS,
        f"{name} is over the limit of {MOST_CHARACTERS:,} characters. Summarize it in parts.",
    )


def require_list(texts: Any, kind: str) -> None:
    # A data frame would pass for a list of its columns' names.
    require(
        not hasattr(texts, "columns"),
        f"This takes a list of {kind}, not a whole table. Give one of its columns.",
    )
    require(
        isinstance(texts, Iterable) and not isinstance(texts, str | bytes | dict),
        f"This takes a list of {kind}. Put a single text in a list.",
    )


def require_pairs(
    documents: Iterable[Document], summaries: Iterable[str]
) -> list[tuple[Document, str]]:
    require_list(documents, "documents")
    require_list(summaries, "summaries")
    documents, summaries = list(documents), list(summaries)
    require(
        len(documents) == len(summaries),
        f"There are {len(documents):,} documents and {len(summaries):,} summaries. Give a "
        "summary for each document; to compare several, repeat the document.",
    )
    pairs = list(zip(documents, summaries, strict=True))
    for number, (document, summary) in enumerate(pairs, 1):
        require_document(document, f"Document {number}")
        require_text(summary, f"Summary {number}")
    return pairs


def require_text(text: str, name: str) -> None:
    require(isinstance(text, str), f"{name} is {type(text).__name__}, not text. Give strings.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{name} has half a surrogate pair at character {error.start + 1}. "
            "Read it again in its true encoding."
        ) from None
