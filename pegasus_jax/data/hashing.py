"""The one source of the data's randomness. It is the same on every host and in every release."""

import hashlib


def stable_hash(*parts: int | str) -> int:
    """63 bits, so that the value fits a TensorFlow int64."""
    message = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "big") >> 1


def stable_uniform(*parts: int | str) -> float:
    """A number from 0 to below 1."""
    return (stable_hash(*parts) >> 10) / 2**53
