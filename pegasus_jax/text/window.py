"""How a document becomes a model's input: after any prefix, and cut to fit."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, AnyStr, Literal, NamedTuple

import numpy as np

from pegasus_jax.errors import UserError, require
from pegasus_jax.text.vocabulary import Vocabulary, cut_and_end

log = logging.getLogger(__name__)

Side = Literal["right", "left"]  # The end that a long document loses.
Encode = Callable[[Sequence[str]], list[np.ndarray]]


class Input(NamedTuple):
    ids: np.ndarray  # With the end id.
    is_cut: bool = False

    @property
    def is_empty(self) -> bool:
        return len(self.ids) == 1


@dataclasses.dataclass(frozen=True)
class Window:
    vocabulary: Vocabulary
    length: int  # With the prefix, and the opening and end ids.
    prefix: str = ""
    side: Side = "right"

    def __post_init__(self) -> None:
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

    def inputs(self, documents: Sequence[str], encode: Encode | None = None) -> list[Input]:
        encode = encode or self.vocabulary.encode_all
        texts = (without_prefix(each.lstrip(), self.prefix).rstrip() for each in documents)
        encoded = encode([text and self.prefix + text for text in texts])
        return list(map(self._fit, encoded))

    def input_of_ids(self, ids: np.ndarray) -> Input:
        """For a document whose text is not known. `ids` lack the end id."""
        if not self.has_prefix(ids):
            ids = np.concatenate([self._head, ids[len(self.vocabulary.ids.opening) :]])
        return self._fit(ids)

    def has_prefix(self, ids: np.ndarray) -> bool:
        return not self.prefix or np.array_equal(ids[: len(self._head)], self._head)

    def document_in(self, ids: np.ndarray) -> str:
        """As much of it as an input holds."""
        return without_prefix(self.vocabulary.decode(ids), self.vocabulary.decode(self._head))

    def _fit(self, ids: np.ndarray) -> Input:
        if np.array_equal(ids, self._head):  # Nothing follows the prefix.
            ids = ids[:0]
        is_cut = len(ids) >= self.length
        if is_cut and self.side == "left":
            ids = np.concatenate([self._head, ids[len(ids) - self._room :]])
        return Input(cut_and_end(ids, self.length), is_cut)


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


def require_text(text: str, name: str) -> None:
    require(isinstance(text, str), f"{name} is {type(text).__name__}, not text. Give strings.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{name} has half a surrogate pair at character {error.start + 1}. "
            "Read it again in its true encoding."
        ) from None
