"""Masked language modelling on the encoder's input."""

import numpy as np

from pegasus_jax.text.ids import NEWLINE_ID, TOKEN_MASK_ID, UNKNOWN_ID


def mask_tokens(
    inputs: np.ndarray, rate: float, vocabulary_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The corrupted ids, and beside them the original id of each picked token, else 0.

    Of the picked tokens 80% become [MASK2], 10% a random piece, and 10% stay.
    """
    candidates = np.flatnonzero(inputs >= UNKNOWN_ID)
    # Rounding at random keeps the rate exact on average. One token always stays in view.
    count = max(1, int(len(candidates) * rate + rng.random()))
    picked = rng.choice(candidates, min(count, len(candidates) - 1), replace=False)

    fate = rng.random(len(picked))
    random_pieces = rng.integers(NEWLINE_ID + 1, vocabulary_size, len(picked))
    corrupted, originals = inputs.copy(), np.zeros_like(inputs)
    originals[picked] = inputs[picked]
    corrupted[picked] = np.where(
        fate < 0.8, TOKEN_MASK_ID, np.where(fate < 0.9, random_pieces, inputs[picked])
    )
    return corrupted, originals
