"""Decoding settings. Imports without JAX."""

from dataclasses import dataclass

from pegasus_jax.errors import require


@dataclass(frozen=True)
class DecodingConfig:
    """A beam of 1 is greedy. Both lengths count the end id."""

    beam_size: int = 1
    alpha: float = 0.8
    max_length: int | None = None
    min_length: int = 0

    def __post_init__(self) -> None:
        require(
            self.beam_size >= 1,
            f"--beam-size is {self.beam_size}. Set it to 1 for greedy decoding, or to more.",
        )
        require(
            0 <= self.alpha < float("inf"),
            f"Decoding.alpha is {self.alpha}. Set it to 0 or more; the paper uses 0.6 to 0.9.",
        )
        require(
            self.min_length >= 0,
            f"Decoding.min_length is {self.min_length}. Set it to 0 or more.",
        )
        if self.max_length is not None:
            require(
                self.max_length >= 1,
                f"Decoding.max_length is {self.max_length}. Set it to 1 or more.",
            )
            require(
                self.min_length <= self.max_length,
                f"Decoding.min_length ({self.min_length}) is above Decoding.max_length "
                f"({self.max_length}). Lower the first or raise the second.",
            )
