"""Refuses output that the same command would read as input the next time."""

import fnmatch
import os
from collections.abc import Iterable, Sequence

from pegasus_jax import paths
from pegasus_jax.errors import require


def require_outside(folder: paths.Path, names: Iterable[str], patterns: Iterable[str]) -> None:
    """`names` are typical of the files to be written, which a glob may or may not match."""
    files = [(*parts, *name.split("/")) for name in names for parts in _spellings(folder)]
    for pattern in patterns:
        require(
            not any(_reaches(parts, file) for parts in _spellings(pattern) for file in files),
            f"{folder} is inside the input {pattern}, so what is written there would be read as "
            "data. Choose a folder outside it.",
        )


def _spellings(path: paths.PathLike) -> list[list[str]]:
    name = str(paths.as_path(path))
    real = name if paths.is_remote(name) else os.path.realpath(name)
    return [each.rstrip("/").split("/") for each in (name, real)]


def _reaches(pattern: Sequence[str], file: Sequence[str]) -> bool:
    """Whether the pattern matches the file or a folder above it."""
    if not pattern or not file:
        return not pattern
    if pattern[0] == "**":
        return _reaches(pattern[1:], file) or _reaches(pattern, file[1:])
    is_match = file[0] == pattern[0] or fnmatch.fnmatchcase(file[0], pattern[0])
    return is_match and _reaches(pattern[1:], file[1:])
