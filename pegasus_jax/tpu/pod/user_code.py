"""Which of the user's files, and which further packages, their modules need."""

import ast
import dataclasses
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_OURS = ("pegasus_jax", "pegasus_tasks", "pegasus_gin", "gin", "seqio", "tensorflow")


@dataclasses.dataclass
class UserCode:
    files: set[Path] = dataclasses.field(default_factory=set)
    roots: set[Path] = dataclasses.field(default_factory=set)  # For PYTHONPATH.
    installed: set[str] = dataclasses.field(default_factory=set)  # Top-level names.

    def add_file(self, file: Path) -> None:
        """Follows its imports, also those inside functions. Call it after the file has run."""
        if file not in self.files:
            self.files.add(file)
            for name in _imported_names(file):
                self.add_module(name)

    def add_module(self, name: str) -> None:
        name = name.partition(".")[0]
        if name in sys.stdlib_module_names or name in _OURS or name == "__main__":
            return
        if not (spec := importlib.util.find_spec(name)):
            return  # An optional import, which fails here too.
        for place in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            if {"site-packages", "dist-packages"} & set(place.parts):
                self.installed.add(name)
            elif place.exists():
                self.roots.add(place.absolute().parent)
                for file in visible_files(place.absolute()):
                    if file.suffix == ".py":
                        self.add_file(file)

    def requirements(self, lock: str) -> list[str]:
        """At this machine's versions, unless the lock has one."""
        providers = importlib.metadata.packages_distributions() if self.installed else {}
        names = {_normal(each) for top in self.installed for each in providers.get(top, ())}
        locked = set(map(_normal, re.findall(r"^([\w.-]+)==", lock, re.MULTILINE)))
        return [
            name if name in locked else f"{name}=={importlib.metadata.version(name)}"
            for name in sorted(names)
        ]


def visible_files(path: Path) -> Iterator[Path]:
    """Hidden files are where credentials live, so none is ever found in a folder."""
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "pyvenv.cfg").exists():
        for child in sorted(path.iterdir()):
            is_loop = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not child.name.startswith(".") and child.name != "__pycache__" and not is_loop:
                yield from visible_files(child)


def _imported_names(file: Path) -> Iterable[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A file of the package that the job does not import.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
