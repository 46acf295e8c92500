"""Dropout with masks shared along one axis, which takes few random bits."""

import itertools

import jax


class Dropout:
    """Each call draws a new mask from the key. Without a key, nothing is dropped."""

    def __init__(self, rate: float = 0.0, key: jax.Array | None = None) -> None:
        self.rate = rate
        self._key = key if rate > 0 else None
        self._draws = itertools.count()

    def __call__(self, x: jax.Array, shared_axis: int) -> jax.Array:
        if self._key is None:
            return x
        shape = list(x.shape)
        shape[shared_axis] = 1
        key = jax.random.fold_in(self._key, next(self._draws))
        kept = jax.random.bernoulli(key, 1 - self.rate, shape)
        return x * (kept / (1 - self.rate)).astype(x.dtype)

    def split(self, count: int) -> jax.Array | None:
        """Keys for `count` independent streams, such as one for each layer."""
        if self._key is None:
            return None
        return jax.random.split(jax.random.fold_in(self._key, next(self._draws)), count)
