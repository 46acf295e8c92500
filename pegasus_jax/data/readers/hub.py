"""A data set of the Hugging Face hub, as the Arrow files that the `datasets` library makes."""

import os
import re
from typing import NamedTuple

from pegasus_jax.data.config import HUB_PREFIX
from pegasus_jax.errors import RunError, UserError, how_to_add, is_disk_full, require
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import digest

_NAME = re.compile(r"(?P<name>[\w.-]+(/[\w.-]+)?)(:(?P<config>[^:@]+))?(@(?P<revision>[^:@]+))?")
_BARE_NAME = re.compile(r"\w[\w.-]*/\w[\w-]*(\.\d[\w-]*)*(:[^/]+)?", re.ASCII)
_PATIENCE_SECONDS = 10


class HubData(NamedTuple):
    name: str  # OWNER/NAME, or a folder that is laid out as such a repository is.
    config: str | None
    revision: str | None

    @classmethod
    def of(cls, pattern: str) -> "HubData":
        text = os.path.expanduser(pattern.removeprefix(HUB_PREFIX))
        for folder, config in (text, None), text.rpartition(":")[::2]:
            if os.path.isdir(folder):
                return cls(os.path.abspath(folder), config, None)
        is_a_path = text.startswith(("/", ".")) and not text.startswith("//")
        require(not is_a_path, f"There is no folder {text}. Check the path.")
        if not (parts := _NAME.fullmatch(text)):
            raise UserError(f"Cannot read {pattern}. Write hf:OWNER/NAME[:CONFIG][@REVISION].")
        require(
            not os.path.isdir(parts["name"]),
            f"{parts['name']} is a folder here, so it has no revision. Leave that out.",
        )
        return cls(parts["name"], parts["config"], parts["revision"])

    def __str__(self) -> str:
        config, revision = self.config and f":{self.config}", self.revision and f"@{self.revision}"
        return f"{HUB_PREFIX}{self.name}{config or ''}{revision or ''}"

    @property
    def is_a_folder(self) -> bool:
        return os.path.isabs(self.name)

    def pinned(self) -> "HubData":
        """At the commit that its branch or tag stands for now."""
        if self.is_a_folder or re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return self
        import huggingface_hub as hub

        try:
            about = hub.dataset_info(self.name, revision=self.revision, timeout=_PATIENCE_SECONDS)
        except Exception as error:  # The HTTP client raises kinds of its own.
            raise self._failure(error) from error
        return self._replace(revision=about.sha)

    def files(self) -> dict[str, list[str]]:
        """By split. The first call downloads them."""
        try:
            import datasets
        except ImportError as error:
            raise UserError(f"{self} needs the datasets library. {how_to_add('hf')}") from error
        # A cache for each version: the library would take its latest one when it is offline, and
        # would not notice that the files of a folder's config have changed.
        revision, files = self.pinned().revision, paths.expand([self.name] * self.is_a_folder)
        version = revision or digest([[str(file), paths.revision(file)] for file in files])[:16]
        cache = os.path.join(datasets.config.HF_DATASETS_CACHE, "pegasus-jax", version)
        os.makedirs(cache, 0o700 if self.is_a_folder else 0o777, exist_ok=True)
        try:
            splits = datasets.load_dataset(
                self.name, self.config, revision=revision, cache_dir=cache, keep_in_memory=False
            )
        except Exception as error:
            raise self._failure(error) from error
        return {str(k): [each["filename"] for each in x] for k, x in splits.cache_files.items()}

    def _failure(self, error: Exception) -> Exception:
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, OSError) and is_disk_full(error):
            return error
        if status in (401, 403, 404):
            return UserError(
                f"The hub has no {self}, or none open to you. Check the name, or `hf auth login`."
            )
        is_local = self.is_a_folder or type(error).__module__.startswith("datasets")
        if is_local or isinstance(error, ValueError | FileNotFoundError):
            return UserError(f"Cannot load {self}: {cause}. Check its name, config and files.")
        return RunError(f"Cannot load {self}: {cause}. Check the network, and try again.")


def is_on_hub(pattern: paths.PathLike) -> bool:
    return isinstance(pattern, str) and pattern.startswith(HUB_PREFIX)


def refuse_a_bare_name(pattern: paths.PathLike) -> None:
    name = os.path.relpath(pattern or os.curdir)
    if _BARE_NAME.fullmatch(name) and not os.path.lexists(name.partition("/")[0]):
        raise UserError(
            f"{pattern} does not exist. Check the path. For a data set on the Hugging Face hub, "
            f"give --data {HUB_PREFIX}{name}."
        )
