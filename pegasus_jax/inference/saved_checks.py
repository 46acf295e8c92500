"""checks.jsonl: what a checker has found, so that a folder's jobs check no text twice."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence

from pegasus_jax.metrics.support import Check
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.store.folder import json_bytes
from pegasus_jax.store.guard import head
from pegasus_jax.store.journal import Journal

CHECKS = "checks.jsonl"
_LINE_START = b'{"format": 1, "check": "'


def key_of(checker: str, language: str, sources: Sequence[str], summary: str) -> str:
    """`checker` is its digest."""
    return digest([checker, language, sources, summary])[:32]


def are_checks(file: paths.Path) -> bool:
    return _LINE_START.startswith(head(file).rstrip(b"\0")[: len(_LINE_START)])


def open_checks(folder: paths.Path, mode: int) -> "SavedChecks | None":
    """None on any host but the first."""
    return SavedChecks(folder, mode) if hosts.is_first() else None


class SavedChecks:
    """For the first host. To add to it, hold the folder's lease."""

    def __init__(self, folder: paths.Path, mode: int = paths.PUBLIC) -> None:
        self._journal, self._is_torn = Journal(folder / CHECKS, mode), False
        self._lines: dict[str, bytes] = {}
        for line in self._journal.lines():
            self._is_torn = not line.endswith(b"\n")
            with contextlib.suppress(ValueError, TypeError, KeyError):  # A kill has torn it.
                self._lines[json.loads(line)["check"]] = line

    def get(self, key: str) -> Check | None:
        return Check.from_json(json.loads(self._lines[key])) if key in self._lines else None

    def add(self, checks: Mapping[str, Check]) -> None:
        rows = {
            key: {"format": 1, "check": key} | dataclasses.asdict(x) for key, x in checks.items()
        }
        lines = {key: json_bytes(row) for key, row in rows.items()}
        self._lines |= lines
        if self._is_torn:
            self._journal.replace(line.rstrip() + b"\n" for line in self._lines.values())
        else:
            self._journal.append(lines.values())
        self._is_torn = False

    def flush(self) -> None:
        self._journal.flush()
