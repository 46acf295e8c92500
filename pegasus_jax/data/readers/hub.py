"""A data set of the Hugging Face hub, as the Arrow files that the `datasets` library makes."""

import os
import re
from typing import Any, NamedTuple

from pegasus_jax.data.config import HUB_PREFIX
from pegasus_jax.errors import RunError, UserError, how_to_add, is_disk_full, require
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import digest

_NAME = re.compile(r"(?P<name>[\w./~ +-]+)(:(?P<config>[^:@]+))?(@(?P<revision>[^:@]+))?")
_BARE_NAME = re.compile(r"\w[\w.-]*/\w[\w-]*(\.\d[\w-]*)*(:[^/]+)?", re.ASCII)
_PATIENCE_SECONDS = 10


class HubData(NamedTuple):
    name: str  # OWNER/NAME, or a folder that is laid out as such a repository is.
    config: str | None
    revision: str | None

    @classmethod
    def of(cls, pattern: str) -> "HubData":
        parts = _NAME.fullmatch(pattern.removeprefix(HUB_PREFIX))
        if not parts or "//" in parts["name"]:
            raise UserError(f"Cannot read {pattern}. Write hf:OWNER/NAME[:CONFIG][@REVISION].")
        name = os.path.expanduser(parts["name"])
        if os.path.isdir(name) or name.startswith(("/", ".")):
            if parts["revision"]:
                raise UserError(f"{name} is a folder here, so it has no revision. Leave that out.")
            name = os.path.abspath(name)
        return cls(name, parts["config"], parts["revision"])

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
        is_there = not self.is_a_folder or os.path.isdir(self.name)
        require(is_there, f"There is no folder {self.name}. Check the path.")
        try:
            import datasets
        except ImportError as error:
            raise UserError(f"{self} needs the datasets library. {how_to_add('hf')}") from error
        options: dict[str, Any] = {"revision": self.pinned().revision, "keep_in_memory": False}
        if self.is_a_folder:  # The library would not notice that a config's files have changed.
            state = digest([[str(x), paths.revision(x)] for x in paths.expand([self.name])])
            options["cache_dir"] = os.path.join(datasets.config.HF_DATASETS_CACHE, state[:16])
        try:
            splits = datasets.load_dataset(self.name, self.config, **options)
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
    name = os.path.relpath(pattern)
    if _BARE_NAME.fullmatch(name) and not os.path.lexists(name.partition("/")[0]):
        raise UserError(
            f"{pattern} does not exist. Check the path. For a data set on the Hugging Face hub, "
            f"give --data {HUB_PREFIX}{name}."
        )
