"""What a Transformer is made of. Parts keep fp32 weights and compute in their input's type.

Attribute names are the weights' names in a checkpoint: renaming one changes the format.

Shape suffixes: B rows, T tokens, S tokens attended to, D hidden, F feed-forward, H heads,
K a head's width, V vocabulary.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
from flax import nnx

from pegasus_jax.model.config import ModelConfig

if TYPE_CHECKING:
    from pegasus_jax.model.parts.feed_forward import FeedForward
    from pegasus_jax.model.parts.patterns import Pattern
    from pegasus_jax.model.parts.positions import Positions


@dataclasses.dataclass(frozen=True)
class Parts:
    """A family's choice of them. Each is made from the model's settings."""

    norm: Callable[[ModelConfig], Callable[[jax.Array], jax.Array]]
    positions: Callable[[ModelConfig], Positions]
    pattern: Callable[[ModelConfig], Pattern]  # The encoder's.
    feed_forward: Callable[[ModelConfig, Parts, nnx.Rngs], FeedForward]
    first_kernel: jax.nn.initializers.Initializer  # Draws a new projection.
    has_unit_embedding: bool = False  # Whether a new one has a deviation of 1, at any width.
    scales_scores: bool = True  # By the root of a head's width. If not, queries start smaller.
    drops_output: bool = False  # Whether dropout applies to each stack's result too.
