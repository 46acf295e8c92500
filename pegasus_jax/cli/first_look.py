"""Refuses a flag's missing local path before the libraries load, which takes seconds.

It passes over whatever only the command can judge.
"""

import glob
import os
from collections.abc import Iterator
from typing import Any

from pegasus_jax.api.keywords import Options
from pegasus_jax.data.config import HUB_PREFIX, TFDS_PREFIX, module_file
from pegasus_jax.data.readers.folders import refuse_what_was_no_path
from pegasus_jax.interop.folders import is_hub_name, require_some_checkpoint
from pegasus_jax.runtime import paths
from pegasus_jax.store.guard import require_folder
from pegasus_jax.text.vocabulary import Vocabulary

# By the names that the parsers give them.
_DATA = "Data.files", "Data.validation_files", "data", "corpus", "files", "file", "systems"
_MODULES, _VOCABULARIES = ("Data.modules", "module"), ("Data.vocab", "vocab")
_CHECKPOINTS = "checkpoint", "Training.init_from", "path", "paths", "source", "checker"


def refuse_missing_paths(options: Options) -> None:
    bindings = [*vars(options).get("gin_bindings", ()), *options.gin_overrides]
    overridden = {binding.partition("=")[0].strip() for binding in bindings}
    given = {name: value for name, value in vars(options).items() if name not in overridden}
    if given.get("workdir") and not paths.is_remote(options.workdir):
        require_folder(paths.as_path(options.workdir), "--workdir")
    references = ["references"] * isinstance(given.get("references"), list)
    for name in _missing(given, *_DATA, *references):
        # Standard input, a rated system's NAME=PATH, or a data set.
        is_no_path = name == "-" or "=" in name or name.startswith((TFDS_PREFIX, HUB_PREFIX))
        if not is_no_path and not any(glob.iglob(str(paths.as_path(name)), recursive=True)):
            refuse_what_was_no_path(name)
            paths.find(name)
    for name in _missing(given, *_MODULES):
        if name.endswith(".py"):
            module_file(str(paths.as_path(name)))
    # Work that has begun may go on from copies of its own.
    if any(_has_begun(given.get(name)) for name in ("workdir", "out")):
        return
    for name in _missing(given, *_VOCABULARIES):
        Vocabulary.load(paths.as_path(name))
    for name in _missing(given, *_CHECKPOINTS):
        path = paths.as_path(name)
        is_prefix = bool(glob.glob(f"{glob.escape(str(path))}.*"))  # Of TensorFlow's files.
        if not (is_hub_name(name) or is_prefix or (path.name == "best" and path.parent.exists())):
            require_some_checkpoint(name)


def _missing(given: dict[str, Any], *keys: str) -> Iterator[str]:
    for value in filter(None, map(given.get, keys)):
        for name in [value] if isinstance(value, str) else value:
            if name and not paths.is_remote(name) and not os.path.lexists(paths.as_path(name)):
                yield name


def _has_begun(place: str | None) -> bool:
    if not place or paths.is_remote(place):
        return bool(place)
    path = paths.as_path(place)
    return path.exists() or bool(glob.glob(f"{glob.escape(f'{path.parent}/.{path.name}')}.*"))
