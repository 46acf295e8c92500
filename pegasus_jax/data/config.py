"""Which data a run reads, and how."""

import dataclasses
import math
from typing import Literal

from pegasus_jax.errors import require
from pegasus_jax.model.config import MAX_LENGTH
from pegasus_jax.runtime import paths
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.window import LongDocuments, Side, Window

TFDS_PREFIX, HUB_PREFIX = "tfds:", "hf:"
TABLE_FOLDER = "pegasus-jax-table-"  # Begins the name of one that holds the copy of a table.
_MOST_LENGTH_GROUPS = 8

Patterns = str | tuple[str, ...]  # Files, globs or folders.
# Training files, or files by split, "tfds:NAME" or "hf:OWNER/NAME".
Location = Patterns | dict[str, Patterns]


def is_saved(location: object) -> bool:
    """Whether it names the copy of a table, whose path is another in every call."""
    return f"/{TABLE_FOLDER}" in str(location)


@dataclasses.dataclass(frozen=True)
class DataConfig:
    task: str | None = None
    files: Patterns = ()
    validation_files: Patterns = ()
    # By task name. A registered task reads from here instead; any other name makes a new task.
    sources: dict[str, Location] = dataclasses.field(default_factory=dict)
    mixture: dict[str, float] = dataclasses.field(default_factory=dict)  # Weights by task name.
    modules: tuple[str, ...] = ()
    tfds_dir: str | None = None

    input_field: str | None = None
    target_field: str | None = None
    # The checkpoint's document and summary, which come before the usual names. "": not known.
    preferred_fields: tuple[str, str] = ("", "")
    text_unit: Literal["auto", "file", "paragraph", "line"] = "auto"
    encoding: str | None = None  # Of text files. None: Unicode or Windows-1252, by the bytes.
    skip_bad_rows: bool = False

    splits_by_name: bool = True  # Of a folder or glob, test.jsonl is the test split, and so on.
    train_split: str = "train"
    validation_share: float | None = None  # Without validation data. None: by the data's size.

    language: str = "en"
    vocab: str | None = None
    # These three describe a vocabulary that is to be trained.
    vocab_pieces: int = 8000
    vocab_type: Literal["unigram", "bpe"] = "unigram"
    vocab_lowercase: bool = False
    input_length: int = 512
    target_length: int = 256
    prefix: str = ""  # Before each document.
    # One that does not fit gives its principal sentences, or loses that side.
    long_documents: LongDocuments = "whole"
    truncation_side: Side = "right"
    pack: bool = True
    # Unpacked batches hold documents of like length. Rows have so many lengths, each half the last.
    length_groups: int = 1

    def __post_init__(self) -> None:
        for name in ("input_length", "target_length"):
            require(
                4 <= getattr(self, name) <= MAX_LENGTH,
                f"Data.{name} (--{name.replace('_', '-')}) is {getattr(self, name)}. "
                f"Give 4 to {MAX_LENGTH:,} tokens.",
            )
        require(
            1 <= self.length_groups <= _MOST_LENGTH_GROUPS,
            f"Data.length_groups is {self.length_groups}. Give 1 to {_MOST_LENGTH_GROUPS}: each "
            "is compiled apart.",
        )
        weights = self.mixture.values()
        require(
            not weights or (all(0 <= each < math.inf for each in weights) and sum(weights) > 0),
            f"Data.mixture is {self.mixture}. Give weights of 0 or more, and one above 0.",
        )
        require(
            self.validation_share is None or 0 <= self.validation_share <= 0.5,
            f"Data.validation_share is {self.validation_share}. Give a share from 0 to 0.5.",
        )

    @property
    def sequence_length(self) -> dict[str, int]:
        return {"inputs": self.input_length, "targets": self.target_length}

    def window(self, vocabulary: Vocabulary) -> Window:
        return Window.of(vocabulary, self)


def module_file(module: str) -> paths.Path:
    file = paths.as_path(module)
    require(paths.exists(file), f"The module {module} does not exist. Check the path in --module.")
    return file
