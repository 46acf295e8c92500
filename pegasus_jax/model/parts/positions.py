"""How a stack learns where each token stands."""

import bisect
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.parts.projections import table

POSITION_OFFSET = 2  # A table of learned positions starts with unused rows, as BART's does.


@dataclasses.dataclass(frozen=True)
class Positions:
    """They enter through the embeddings, or through self-attention's scores."""

    config: ModelConfig

    biases_scores = False

    def parameter(self, rngs: nnx.Rngs) -> nnx.Param | None:
        """Each stack has its own, as `positions`."""
        return None

    def embed(self, own: nnx.Param | None, positions_BT: jax.Array, length: int) -> jax.Array:
        """What is added to the tokens' embeddings. Positions are below `length`."""
        return jnp.zeros(())

    def bias(self, own: nnx.Param | None, ahead: jax.Array, causal: bool) -> jax.Array | None:
        """What is added to the score of a key so far ahead of its query. Heads are a last axis."""
        return None


class Sinusoids(Positions):
    def embed(self, own: nnx.Param | None, positions_BT: jax.Array, length: int) -> jax.Array:
        half = self.config.hidden_size // 2
        span = half if self.config.position_frequencies == "transformers" else half - 1
        # Made on the host: fp32 angles lose digits at late positions.
        angles = np.outer(np.arange(length), 10000.0 ** (-np.arange(half) / span))
        return jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]), jnp.float32)[positions_BT]


class LearnedPositions(Positions):
    def parameter(self, rngs: nnx.Rngs) -> nnx.Param:
        count, width = self.config.learned_positions, self.config.hidden_size
        require(
            count > 0,
            f"The family {self.config.family} learns its positions. Set Model.learned_positions.",
        )
        return table(count + POSITION_OFFSET, width, rngs, axes=())

    def embed(self, own: nnx.Param | None, positions_BT: jax.Array, length: int) -> jax.Array:
        assert own is not None
        return own[...][positions_BT + POSITION_OFFSET]


class RelativePositions(Positions):
    """T5's: each head learns a number for each bucket of distances, which all layers share."""

    biases_scores = True

    def parameter(self, rngs: nnx.Rngs) -> nnx.Param:
        config = self.config
        require(
            config.position_buckets > 0,
            f"The family {config.family} has its positions in buckets. Set Model.position_buckets.",
        )
        return table(config.position_buckets, config.heads, rngs, (), config.hidden_size**-0.5)

    def bias(self, own: nnx.Param | None, ahead: jax.Array, causal: bool) -> jax.Array:
        assert own is not None
        # An encoder keeps the second half of its buckets for the keys that follow the query.
        count = self.config.position_buckets // (1 if causal else 2)
        distance, first = (-ahead, 0) if causal else (abs(ahead), count * (ahead > 0))
        starts = np.array(_bucket_starts(count, self.config.position_reach))
        return own[...][first + (distance[..., None] >= starts).sum(-1)]


@functools.cache
def _bucket_starts(count: int, reach: int) -> list[int]:
    """Of all but the first. Half hold one distance each, and the rest widen by a fixed factor.

    In whole numbers, since a logarithm can misplace a distance that lies exactly on an edge.
    """
    exact = count // 2
    wide = count - exact
    bounds = (reach**place * exact ** (wide - place) for place in range(wide))
    starts = (bisect.bisect_left(range(reach), each, key=lambda x: x**wide) for each in bounds)
    return [*range(1, exact), *starts]


def sinusoids_unless_learned(config: ModelConfig) -> Positions:
    if config.position_buckets:
        return RelativePositions(config)
    return (LearnedPositions if config.learned_positions else Sinusoids)(config)
