"""A model's files, wherever they are: on a disk, on Cloud Storage or on the Hugging Face hub."""

import functools
import json
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from pegasus_jax.errors import RunError, UserError, require
from pegasus_jax.runtime import paths

log = logging.getLogger(__name__)

CONFIG_FILE, ADAPTER_CONFIG_FILE = "config.json", "adapter_config.json"
CHECKPOINT_KINDS = (
    "Give a work directory, WORKDIR/best, WORKDIR/checkpoints/STEP, a folder with "
    f"Transformers' {CONFIG_FILE} or a Trainer's steps, a checkpoint of T5X or TensorFlow, or "
    "a hub name: OWNER/MODEL, where there is no folder OWNER."
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.+-]*(/\w[\w.+-]*)*)?", re.ASCII)
_HUB_PATIENCE_SECONDS = 10
_MOST_JSON_BYTES = 256 << 20


class Folder:
    """Gives each file a local path when it is first asked for."""

    revision: str | None = None

    def __init__(self, path: paths.Path) -> None:
        self.path = path

    def find(self, name: str) -> Path | None:
        # A list of shards could otherwise name any file on this machine.
        require(
            bool(re.fullmatch(r"[^/\\\0]+", name)),
            f"It refers to {name!r}, which is outside its folder. Save the model again.",
        )
        file = self._fetch(name)
        if file:
            with file.open("rb") as content:
                require(
                    not content.read(40).startswith(b"version https://git-lfs"),
                    f"{name} is only a Git LFS pointer. Run `git lfs pull` in its folder.",
                )
        return file

    def get(self, name: str) -> Path:
        file = self.find(name)
        if not file:
            raise UserError(f"It lacks {name}. Copy the whole model again.")
        return file

    def read_json(self, name: str) -> dict[str, Any] | None:
        file = self.find(name)
        if not file:
            return None
        require(
            file.stat().st_size <= _MOST_JSON_BYTES,
            f"{name} is over {_MOST_JSON_BYTES >> 20} MiB. Check that it is the right file.",
        )
        try:
            content = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} is not JSON: {error}. Mend it, or copy it again.") from error
        require(isinstance(content, dict), f"{name} is not a JSON object. Copy it again.")
        return content

    def checksum(self, name: str) -> int:
        return int(paths.checksum(paths.Path(self.get(name))), 16)

    def _fetch(self, name: str) -> Path | None:
        source = self.path / name
        if not paths.is_remote(source):
            return Path(source) if os.path.isfile(source) else None
        local = Path(self._copies.name, name)
        if not local.exists() and paths.exists(source):
            source.copy(local)
        return local if local.exists() else None

    @functools.cached_property
    def _copies(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory(prefix="pegasus-jax-")


class HubFolder(Folder):
    """One revision of a hub model, in the hub client's cache."""

    def __init__(self, name: str) -> None:
        import huggingface_hub as hub

        super().__init__(paths.Path(name))
        self._repository, self.revision = split_revision(name)
        self._is_offline, cause = False, "the hub's copy has no config.json"
        try:
            # Asked once, for a download would retry for long, and this may be a mistyped path.
            url = hub.hf_hub_url(self._repository, CONFIG_FILE, revision=self.revision)
            hub.get_hf_file_metadata(url, timeout=_HUB_PATIENCE_SECONDS)
        except hub.errors.EntryNotFoundError:
            pass
        except Exception as error:  # The HTTP client raises kinds of its own.
            self._is_offline, cause = True, f"the hub cannot be reached ({_first_line(error)})"
            if _status_of(error) in (401, 403, 404) or isinstance(error, ValueError):
                what = "model or revision" if self.revision else "model"
                cause = f"the hub has no such {what}, or none open to you (`hf auth login`)"
        config = self._fetch(CONFIG_FILE) or self._fetch(ADAPTER_CONFIG_FILE)
        if not config:
            raise UserError(
                f"There is no checkpoint at {name}: {os.path.abspath(name)} does not exist, and "
                f"{cause}. Check the path or the name."
            )
        self.revision = config.parent.name
        if self._is_offline:
            log.info("Using the cached copy of %s, since %s.", name, cause)

    def _fetch(self, name: str) -> Path | None:
        import huggingface_hub as hub

        try:
            return Path(
                hub.hf_hub_download(
                    self._repository,
                    name,
                    revision=self.revision,
                    local_files_only=self._is_offline,
                )
            )
        except hub.errors.HFValidationError:
            return None
        except Exception as error:
            # Online, only a 404 proves that there is no such file. A mirror's has no error code.
            is_uncached = self._is_offline and isinstance(error, hub.errors.EntryNotFoundError)
            if is_uncached or _status_of(error) == 404:
                return None
            raise RunError(
                f"Downloading {name} of {self.path} failed: {_first_line(error)}\n"
                "Run the same command again."
            ) from error


def is_hub_name(name: paths.PathLike) -> bool:
    """OWNER/MODEL[@REVISION] as text, unless there is a folder OWNER here: then it is a path."""
    return (
        isinstance(name, str)
        and bool(_HUB_NAME.fullmatch(name))
        and not os.path.lexists(name.partition("/")[0])
    )


def require_some_checkpoint(name: paths.PathLike) -> None:
    require(
        paths.exists(paths.as_path(name)),
        f"There is no checkpoint at {name}: it does not exist. {CHECKPOINT_KINDS}",
    )


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub model's repository, and its branch, tag or commit. A path stays whole."""
    repository, _, revision = name.partition("@")
    return (repository, revision or None) if is_hub_name(name) else (name, None)


def _status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
