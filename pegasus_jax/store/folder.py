"""A folder that a command owns: its record, its lease, and the guard over the user's files."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import require
from pegasus_jax.runtime import paths
from pegasus_jax.store import formats, migrate
from pegasus_jax.store.guard import Recognizer, any_file, is_replaceable, no_file, require_ours
from pegasus_jax.store.journal import Journal
from pegasus_jax.store.lease import Lease
from pegasus_jax.store.migrate import Facts
from pegasus_jax.store.origin import Origin


class HasOrigin(Protocol):
    @property
    def origin(self) -> Origin: ...


R = TypeVar("R")
J = TypeVar("J", bound=HasOrigin)
_NO_SUCH_FILE = FileNotFoundError, NotADirectoryError, IsADirectoryError


def json_bytes(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


class OwnedFolder(Generic[R]):
    """A name proves nothing, since other programs write `scores.json` and `config.gin` too.

    So the folder's record must show that our command began there, and each file must look as we
    write it. A subclass says what its record holds, and which files go with it.
    """

    kind: str  # Of the record, in `formats.VERSIONS`.
    record: str  # Its file's name.
    what: str  # For a refusal: what a file in the way is not.
    indent: int | None = 2

    def __init__(self, path: paths.Path, flag: str = "--out") -> None:
        """`flag` is the one by which the user chose the folder."""
        self.path, self.flag = path, flag

    def parse(self, facts: Facts) -> R | None:
        """For another program's file, it gives None or fails as a JSON reader does."""
        raise NotImplementedError

    def files(self, record: R | None) -> Mapping[str, Recognizer]:
        """The names that the command replaces or removes, each with how ours is known."""
        return {}

    def strangers(self, record: R | None) -> Iterable[str]:
        """The other names that the command will not have beside its own."""
        return ()

    def has_begun(self, record: R | None) -> bool:
        return record is not None

    @functools.cached_property
    def lease(self) -> Lease:
        return Lease(self.path, self.flag)

    def read(self) -> R | None:
        """None if there is no record of ours. Refuses one of a later format."""
        file = self.path / self.record
        with contextlib.suppress(*_NO_SUCH_FILE, ValueError, TypeError, KeyError):
            return self.parse(formats.opened(self.kind, json.loads(paths.read_bytes(file)), file))
        return None

    def write(self, facts: Facts) -> None:
        stored = formats.stamped(self.kind, facts)
        paths.write_bytes(self.path / self.record, json_bytes(stored, self.indent))

    def check_ours(self) -> R | None:
        """The record, if any. Refuses a folder in which what we did not write would be lost."""
        record = self.read() if is_replaceable(self.path / self.record, any_file) else None
        has_begun = self.has_begun(record)
        files = {self.record: lambda _: record is not None, **self.files(record)}
        for name, is_ours in files.items():
            require_ours(self.path / name, is_ours if has_begun else no_file, self.what, self.flag)
        stranger = min(self.strangers(record), default=None)
        require(
            stranger is None,
            f"{self.path} holds other files, such as {stranger}. Choose a new or empty folder.",
        )
        return record


class ResumableFolder(OwnedFolder[J]):
    """One in which a job saves its rows as they come, so that it can go on after any stop."""

    rows: str  # The journal's name.

    def __init__(self, path: paths.Path, flag: str = "--out") -> None:
        super().__init__(path, flag)
        self.journal, self.saved = Journal(path / self.rows), 0

    def products(self) -> list[paths.Path]:
        """What the job makes of its rows."""
        raise NotImplementedError

    def began_by_cutting(self) -> bool:
        """Whether its work is of a release that could only cut long documents."""
        record = self.read()
        return bool(record and self._has_work() and "long_documents" not in record.origin.settings)

    def _has_work(self) -> bool:
        return any(map(paths.exists, (self.path / self.rows, *self.products())))

    def earlier_origin(self, checkpoint: Any) -> Origin | None:
        """Of the work that is here, to compare with that of a job with this Checkpoint."""
        record = self.check_ours()
        if not (record and self._has_work()):
            return None
        stored = record.origin
        # A decoding setting that its release lacked was at its default.
        settings = {**vars(DecodingConfig()), **stored.settings}
        return Origin(migrate.weights(stored.weights, checkpoint), stored.data, settings)

    def start(self, facts: Facts) -> None:
        """Set `saved` first. No kill leaves rows beside another job's record."""
        self.lease.check(now=True)
        if not self.saved:
            self.journal.remove()
        self.write(facts)

    def save(self, rows: Sequence[Facts]) -> None:
        self.lease.check()
        self.journal.append(map(json_bytes, rows))
        self.saved += len(rows)
