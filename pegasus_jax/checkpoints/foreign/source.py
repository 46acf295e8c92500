"""A model in another format, described in our terms. Its weights are read one at a time."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from pegasus_jax.checkpoints.foreign.folders import Folder
from pegasus_jax.checkpoints.foreign.tensors import Layout, Tensors, gather_weight
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import UserError, require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.text.vocabulary import Vocabulary

# The lengths of the paper's pre-training, for a source that states none.
INPUT_LENGTH, TARGET_LENGTH = 512, 256


@dataclasses.dataclass(frozen=True)
class Source:
    folder: Folder
    files: list[str]  # Those that hold the weights.
    tensors: Tensors
    layout: Layout
    model: ModelConfig
    vocabulary: Vocabulary
    origin: dict[str, Any]
    decoding: DecodingConfig = dataclasses.field(default_factory=DecodingConfig)
    language: str = "en"
    input_length: int = INPUT_LENGTH
    target_length: int = TARGET_LENGTH
    decoder_trained: bool = True

    def read_weight(self, name: str) -> np.ndarray:
        with naming(self.folder):
            return gather_weight(self.layout[name], self.tensors)


def check_vocabulary(vocabulary: Vocabulary, model: ModelConfig) -> None:
    require(
        vocabulary.size == model.vocab_size,
        f"Its vocab_size is {model.vocab_size:,}, but its vocabulary has {vocabulary.size:,} ids. "
        "Tokens that were added to a tokenizer cannot come along. Check that the vocabulary is "
        "this model's, or resize the embeddings to it.",
    )


@contextlib.contextmanager
def naming(folder: Folder) -> Iterator[None]:
    """Says which model "it" is, in the refusals of this package."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot use {folder.path}. {error}") from error
