"""Drawing tokens with temperature, top-k and top-p, applied in that order.

Shapes: B documents, N samples of each, V vocabulary.
"""

import jax
import jax.numpy as jnp

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.decoding.search import Choose, TopK
from pegasus_jax.text.ids import PAD_ID

_GENERATOR = "threefry2x32"  # Unlike the hardware's, it gives the same bits on any mesh.


def sampler(inputs: jax.Array, config: DecodingConfig, top_k: TopK = jax.lax.top_k) -> Choose:
    """A draw depends only on the seed, the document's ids, the sample's number and the position."""
    keys_B = jax.vmap(lambda ids: _document_key(config.seed, ids))(inputs)
    temperature = min(max(config.temperature, 1e-30), 1e30)  # Within float32.

    def choose(next_BNV: jax.Array, position: jax.Array) -> jax.Array:
        rows, count, vocab_size = next_BNV.shape
        logits_BNV = (next_BNV - next_BNV.max(-1, keepdims=True)) / temperature
        if 0 < config.top_k < vocab_size:
            top, _ = top_k(next_BNV.reshape(-1, vocab_size), config.top_k)
            least_BN1 = top.min(-1).reshape(rows, count, 1)
            logits_BNV = jnp.where(next_BNV >= least_BN1, logits_BNV, -jnp.inf)
        if config.top_p < 1:
            logits_BNV = jnp.where(_nucleus(logits_BNV, config.top_p), logits_BNV, -jnp.inf)

        def draw(key: jax.Array, logits_NV: jax.Array) -> jax.Array:
            keys_N = jax.vmap(lambda sample: _fold(key, position, sample))(jnp.arange(count))
            return jax.vmap(jax.random.categorical)(keys_N, logits_NV)

        return jax.vmap(draw)(keys_B, logits_BNV)

    return choose


def _document_key(seed: int, ids: jax.Array) -> jax.Array:
    """A sum of hashes of each id with its place, to which padding adds nothing."""
    base = jax.random.key(jnp.uint32(seed), impl=_GENERATOR)
    keys = jax.vmap(lambda place, token: _fold(base, place, token))(jnp.arange(len(ids)), ids)
    words = jnp.where((ids != PAD_ID)[:, None], jax.random.key_data(keys), 0)
    return jax.random.wrap_key_data(words.sum(0, dtype=jnp.uint32), impl=_GENERATOR)


def _fold(key: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, first), second)


def _nucleus(logits_BNV: jax.Array, mass: float) -> jax.Array:
    """Marks the fewest likeliest tokens that reach this probability, and those tied with them.

    Sorting the vocabulary is slow. Probabilities are ordered as their bits are, so the threshold
    is found bit by bit instead.
    """
    chances_BNV = jax.nn.softmax(logits_BNV)
    bits_BNV = jax.lax.bitcast_convert_type(chances_BNV, jnp.int32)

    def refine(index: jax.Array, threshold_BN1: jax.Array) -> jax.Array:
        higher_BN1 = threshold_BN1 | (1 << (29 - index))  # Up to 1.0, the top two bits are 0.
        reached_BN1 = jnp.where(bits_BNV >= higher_BN1, chances_BNV, 0).sum(-1, keepdims=True)
        return jnp.where(reached_BN1 >= max(mass, 1e-30), higher_BN1, threshold_BN1)

    return bits_BNV >= jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits_BNV[..., :1]))
