"""Which tokens of a document attend to which, in the encoder."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pegasus_jax.errors import require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.kernels.choice import attend
from pegasus_jax.model.kernels.reference import Mask, SegmentMask
from pegasus_jax.model.runtime import Runtime

# From queries, keys and values to what the queries read.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Runtime], jax.Array]
# From rows of ids, segments and positions to the encoder's states.
Encode = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def masked(mask: Mask, bias_GHTS: jax.Array | None = None) -> Attend:
    return lambda queries, keys, values, runtime: attend(
        queries, keys, values, mask, runtime, bias_GHTS
    )


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Every token sees its whole document. Other patterns are subclasses."""

    config: ModelConfig

    # Whether its cost grows only as the length does. A row then holds one document.
    is_local = False

    def __post_init__(self) -> None:
        require(
            self.is_local or not (self.config.block_size or self.config.chunk_size),
            f"The family {self.config.family} has neither blocks nor chunks. Leave out --model.",
        )

    @property
    def global_tokens(self) -> int:
        """Learned ones, which stand before each row's own."""
        return 0

    def encoded(self, length: int) -> int:
        """How many tokens go through the encoder for a row of this length."""
        return self.global_tokens + length

    def attentions(self, length: int) -> list[tuple[int, int]]:
        """The queries and the keys of each kind of attention that a row of this length needs."""
        return [(length, length)]

    def pairs(self, length: int) -> int:
        """Of a query and a key, in such a row."""
        return length**2

    def over_rows(
        self, encode: Encode, ids_BT: jax.Array, segments_BT: jax.Array, positions_BT: jax.Array
    ) -> jax.Array:
        return encode(ids_BT, segments_BT, positions_BT)

    def in_layer(
        self, index: jax.Array, segments_BT: jax.Array, bias_GHTS: jax.Array | None
    ) -> Attend:
        return masked(SegmentMask(segments_BT, segments_BT), bias_GHTS)


class Blocks(Pattern):
    """A token sees its own block and the global tokens, and those see the whole row."""

    is_local = True

    def __str__(self) -> str:
        return f"blocks of {self.config.block_size}, with {self.global_tokens} global tokens"

    @property
    def global_tokens(self) -> int:
        return self.config.global_tokens

    def attentions(self, length: int) -> list[tuple[int, int]]:
        size, count = self.config.block_size, self.global_tokens
        return [(size, count + size), *[(count, count + length)] * bool(count)]

    def pairs(self, length: int) -> int:
        count = self.global_tokens
        return length * (min(length, self.config.block_size) + count) + count * (count + length)

    def in_layer(
        self, index: jax.Array, segments_BT: jax.Array, bias_GHTS: jax.Array | None
    ) -> Attend:
        assert bias_GHTS is None  # ModelConfig refuses that.
        return functools.partial(_attend_in_blocks, self.config, index, segments_BT)


class Chunks(Pattern):
    """Overlapping chunks are encoded as documents of their own, and only the decoder sees all.

    Each chunk gives the states of its middle. A document's first and last also give its ends.
    """

    is_local = True

    def __str__(self) -> str:
        return f"chunks of {self.config.chunk_size}, which overlap by {2 * self._margin}"

    def encoded(self, length: int) -> int:
        return self._count(length) * min(length, self.config.chunk_size)

    def attentions(self, length: int) -> list[tuple[int, int]]:
        return super().attentions(min(length, self.config.chunk_size))

    def pairs(self, length: int) -> int:
        return self.encoded(length) * min(length, self.config.chunk_size)

    def over_rows(
        self, encode: Encode, ids_BT: jax.Array, segments_BT: jax.Array, positions_BT: jax.Array
    ) -> jax.Array:
        (rows, length), size, margin = ids_BT.shape, self.config.chunk_size, self._margin
        if (count := self._count(length)) == 1:
            return encode(ids_BT, segments_BT, positions_BT)
        stride = size - 2 * margin
        places_NC = stride * np.arange(count)[:, None] + np.arange(size)
        ids_BNC, real_BNC = (
            jnp.take(x_BT, places_NC, axis=1, fill_value=0) for x_BT in (ids_BT, segments_BT)
        )
        chunks = (x.reshape(-1, size) for x in (ids_BNC, real_BNC, real_BNC * jnp.arange(size)))
        x_BNCD = encode(*chunks).reshape(rows, count, size, -1)

        # Slices, since the gradient of a gather is a scatter, which is slow on a TPU.
        starts, middles, ends = jnp.split(x_BNCD, [margin, size - margin], axis=2)
        # A chunk that adds no token to the one before it exists only because the row is long.
        adds_tokens = real_BNC[:, 1:, 2 * margin, None, None] > 0
        earlier = jnp.pad(ends[:, :-1], ((0, 0), (0, 0), (0, stride - margin), (0, 0)))
        later = jax.lax.collapse(jnp.where(adds_tokens, middles[:, 1:], earlier), 1, 3)
        return jnp.concatenate([starts[:, 0], middles[:, 0], later, ends[:, -1]], 1)[:, :length]

    @property
    def _margin(self) -> int:
        return self.config.chunk_size // 8

    def _count(self, length: int) -> int:
        size = self.config.chunk_size
        return 1 + max(-(-(length - size) // (size - 2 * self._margin)), 0)


def always_blocks(config: ModelConfig) -> Blocks:
    require(
        config.block_size > 0,
        f"The family {config.family} attends in blocks. Set Model.block_size, or --model long.",
    )
    return Blocks(config)


def whole_unless_divided(config: ModelConfig) -> Pattern:
    return (Blocks if config.block_size else Chunks if config.chunk_size else Pattern)(config)


def _attend_in_blocks(
    model: ModelConfig,
    layer: jax.Array,
    real_BT: jax.Array,  # 1 for the document's tokens, and 0 for padding. Without the globals.
    queries_BHTK: jax.Array,
    keys_BHTK: jax.Array,
    values_BHTK: jax.Array,
    runtime: Runtime,
) -> jax.Array:
    """As two ordinary attentions. A row holds G global tokens, and then its document.

    Each of a row's N blocks of W tokens is made a row of its own, with any padding at its end, so
    any kernel serves and needs only lengths.
    """
    (rows, length), size, count = real_BT.shape, model.block_size, model.global_tokens
    # A scan's layers all have one shape, so the unshifted ones have room for the shift too.
    room = size // 2 * model.stagger_blocks
    blocks, shift = -(-(length + room) // size), layer % 2 * room

    def as_blocks(x_BHTK: jax.Array) -> jax.Array:
        def padded(x: jax.Array, before: int, total: int) -> jax.Array:
            return jnp.pad(x, ((0, 0), (0, 0), (before, total - before - x.shape[2]), (0, 0)))

        # The first half block stays, and the shift opens a gap after it.
        first = padded(x_BHTK[:, :, count : count + room], 0, room)
        rest = padded(x_BHTK[:, :, count + room :], room, blocks * size)
        rest = jax.lax.dynamic_slice_in_dim(rest, room - shift, blocks * size - room, axis=2)
        shifted = jnp.concatenate([first, rest], axis=2)
        return shifted.reshape(rows, -1, blocks, size, x_BHTK.shape[3]).swapaxes(1, 2)

    def with_globals(x_BHTK: jax.Array) -> jax.Array:
        globals_BNHGK = x_BHTK[:, None, :, :count].repeat(blocks, axis=1)
        return jnp.concatenate([globals_BNHGK, as_blocks(x_BHTK)], axis=3)

    def as_rows(x_BNHWK: jax.Array) -> jax.Array:
        return runtime.constrain(jax.lax.collapse(x_BNHWK, 0, 2), "rows", "heads")

    real_BS = jnp.pad(real_BT, ((0, 0), (count, 0)), constant_values=1)
    seen = with_globals(real_BS[:, None, :, None]).reshape(rows * blocks, -1)
    read = attend(
        as_rows(as_blocks(queries_BHTK)),
        as_rows(with_globals(keys_BHTK)),
        as_rows(with_globals(values_BHTK)),
        SegmentMask(seen[:, count:], seen),
        runtime,
    )
    read = jax.lax.collapse(read.reshape(rows, blocks, *read.shape[1:]).swapaxes(1, 2), 2, 4)
    rest = jax.lax.dynamic_slice_in_dim(read, room + shift, max(length - room, 0), axis=2)
    read_BHTK = jnp.concatenate([read[:, :, : min(room, length)], rest], axis=2)
    if not count:
        return read_BHTK
    whole_row = SegmentMask(real_BS[:, :count], real_BS)
    read_BHGK = attend(queries_BHTK[:, :, :count], keys_BHTK, values_BHTK, whole_row, runtime)
    return jnp.concatenate([read_BHGK, read_BHTK], axis=2)
