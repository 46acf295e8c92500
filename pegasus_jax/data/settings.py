"""What a task looks up when its dataset is built.

SeqIO registers tasks at import, before any flag is read. So they hold no vocabulary, objective
or files of the run; they ask for the settings in force when they are used.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator

from pegasus_jax import paths
from pegasus_jax.data.config import DataConfig
from pegasus_jax.data.manifest import Manifest
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.errors import require
from pegasus_jax.text.vocabulary import Vocabulary

VOCABULARY_VARIABLE = "PEGASUS_VOCAB"


@dataclasses.dataclass(frozen=True)
class Settings:
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    objective: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig)
    vocabulary: Vocabulary | None = None  # A checkpoint's, which wins over any file.
    manifest: Manifest = dataclasses.field(default_factory=Manifest)

    @property
    def vocabulary_path(self) -> str | None:
        return self.data.vocab or os.environ.get(VOCABULARY_VARIABLE) or None

    def resolve_vocabulary(self) -> Vocabulary:
        if self.vocabulary:
            return self.vocabulary
        require(
            self.vocabulary_path is not None,
            f"No vocabulary is set. Pass --vocab FILE, or set {VOCABULARY_VARIABLE}. "
            "`pegasus-jax vocab` makes one.",
        )
        return load_vocabulary(str(self.vocabulary_path))


_in_force: list[Settings] = []


def current() -> Settings:
    return _in_force[-1] if _in_force else Settings()


@contextlib.contextmanager
def use(settings: Settings) -> Iterator[Settings]:
    _in_force.append(settings)
    try:
        yield settings
    finally:
        _in_force.pop()


def load_vocabulary(path: str) -> Vocabulary:
    """Loads a file once, and again only after it has changed."""
    file = paths.as_path(path)
    return _load_vocabulary(path, paths.revision(file) if paths.exists(file) else None)


@functools.lru_cache(maxsize=4)
def _load_vocabulary(path: str, revision: tuple[int, int] | None) -> Vocabulary:
    return Vocabulary.load(path)
