"""Local and gs:// files. Cloud Storage has no rename or append, so only this module uses them."""

import glob
import os
import uuid
from collections.abc import Iterable, Iterator

import fsspec
from etils.epath import Path as Path

from pegasus_jax.errors import UserError

# Otherwise epath loads TensorFlow to reach Cloud Storage.
os.environ.setdefault("EPATH_USE_TF", "0")
# Other hosts write to the same folders, so a remembered listing would be wrong.
for _protocol in ("gs", "gcs"):
    fsspec.config.conf.setdefault(_protocol, {}).setdefault("use_listings_cache", False)

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> Path:
    """An absolute path, as Orbax needs and as stays valid in a saved configuration."""
    name = os.fspath(path)
    if not is_remote(name):
        return Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise UserError(f"Cannot read {name}: only local paths and gs:// are supported.")
    return Path(name)


def expand(patterns: Iterable[PathLike]) -> list[Path]:
    """The files that names, globs and folders stand for: each once, sorted within a pattern."""
    files: dict[str, None] = {}
    for pattern in patterns:
        path = as_path(pattern)
        is_glob = glob.has_magic(str(path)) and not path.exists()
        if not is_glob and not path.exists():
            raise UserError(f"{os.fspath(pattern)} does not exist. Check the path.")
        matches = _glob(path) if is_glob else [path]
        found = sorted(str(file) for match in matches for file in _files_under(match))
        if not found:
            raise UserError(f"No file matches {os.fspath(pattern)}. Check the path or pattern.")
        files.update(dict.fromkeys(found))
    return [Path(file) for file in files]


def revision(path: Path) -> tuple[int, int]:
    """A value that changes when the file does."""
    status = path.stat()
    return status.length, status.mtime if is_remote(path) else os.stat(path).st_mtime_ns


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces a file so that a reader, or a crash, sees the old content or the new."""
    if is_remote(path):
        path.write_bytes(content)  # An object appears only when its upload is complete.
        return
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def append_bytes(path: Path, content: bytes) -> None:
    """Extends a small file. On Cloud Storage that means writing it again."""
    if is_remote(path):
        write_bytes(path, (path.read_bytes() if path.exists() else b"") + content)
        return
    with open(path, "ab") as file:
        file.write(content)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the folder {path}: {error.strerror or error}. Choose another path."
        ) from error


def names_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    # Cloud Storage lists a folder's own placeholder object too.
    return sorted(child.name for child in folder.iterdir() if child != folder)


def _glob(pattern: Path) -> list[Path]:
    if is_remote(pattern):
        return [Path(f"gs://{name}") for name in fsspec.filesystem("gs").glob(str(pattern))]
    return [Path(name) for name in glob.glob(str(pattern), recursive=True)]


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for name in names_in(path):
        # Hidden files and markers such as _SUCCESS are not data.
        if not name.startswith((".", "_")) and (path / name).exists():
            yield from _files_under(path / name)
