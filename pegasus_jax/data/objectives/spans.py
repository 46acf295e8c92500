"""T5's span corruption, on ids. The counts follow from the length, and only the cuts are random."""

import bisect

import numpy as np

from pegasus_jax.errors import require

_MEAN_SPAN = 3
_SHORTEST = 2  # One token to keep, and one to hide.


def window_length(ratio: float, sentinels: int, input_length: int, target_length: int) -> int:
    """The most tokens of text for which the sentinels, the input and the target all suffice."""

    def overflows(length: int) -> bool:
        hidden, spans = _counts(length, ratio)
        return (
            spans > sentinels
            or length - hidden + spans >= input_length  # Each side also has an end id.
            or hidden + spans >= target_length
        )

    lengths = range(_SHORTEST, input_length + target_length)
    longest = _SHORTEST - 1 + bisect.bisect_left(lengths, True, key=overflows)
    require(
        longest > _SHORTEST,
        f"An input of {input_length} tokens and a target of {target_length} are too short for "
        "span corruption. Raise --input-length and --target-length: T5's are 512 and 114.",
    )
    return longest


def split_tokens(tokens: np.ndarray, length: int) -> list[np.ndarray]:
    """Full windows, then the rest. A lone last token takes the one before it for company."""
    if len(tokens) < _SHORTEST:
        return []
    cuts = [min(cut, len(tokens) - _SHORTEST) for cut in range(length, len(tokens), length)]
    return np.split(tokens, cuts)


def corrupt(
    tokens: np.ndarray, ratio: float, sentinels: range, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The input and the target, without end ids. Kept and hidden spans alternate, kept first."""
    hidden, spans = _counts(len(tokens), ratio)
    kept_cuts, hidden_cuts = _cuts(len(tokens) - hidden, spans, rng), _cuts(hidden, spans, rng)
    sizes = np.diff([kept_cuts, hidden_cuts]).T.ravel()
    is_hidden = np.tile([False, True], spans).repeat(sizes)
    marks = sentinels[:spans]
    inputs = np.insert(tokens[~is_hidden], kept_cuts[1:], marks)
    targets = np.insert(tokens[is_hidden], hidden_cuts[:-1], marks)
    return inputs, targets


def _counts(length: int, ratio: float) -> tuple[int, int]:
    """Of hidden tokens, and of their spans. Each span needs a kept token before it."""
    hidden = min(max(round(length * ratio), 1), length - 1)
    return hidden, min(max(round(hidden / _MEAN_SPAN), 1), length - hidden)


def _cuts(length: int, parts: int, rng: np.random.Generator) -> list[int]:
    """From 0 to `length`, with no part empty. Every such division is equally likely."""
    return [0, *sorted(rng.choice(length - 1, parts - 1, replace=False) + 1), length]
