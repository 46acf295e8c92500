"""The demo's data: docstrings of installed libraries, each a summary line and a body."""

import ast
import importlib.util
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PACKAGES = ("numpy", "scipy", "jax")
_LEFT_OUT = {"site-packages", "test", "tests", "idlelib", "lib2to3"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_END_OF_PROSE = re.compile(r"^\s*(Examples?:*|References:*|See [Aa]lso:*|>>>.*)\s*$", re.MULTILINE)
_MARKUP = re.compile(r":\w+:(?=`)|`+|^\s*[-=~]{3,}\s*$|\.\. \w+::", re.MULTILINE)
_MOST_BODY_WORDS = 100


class Docstring(NamedTuple):
    summary: str
    body: str


def read_docstrings() -> list[Docstring]:
    """Parses the source files, and runs none of them. No summary or body comes twice."""
    found, seen = [], set[str]()
    for text in _raw_docstrings():
        first, _, rest = text.partition("\n\n")
        summary = _words(first)
        body = _words(_END_OF_PROSE.split(rest)[0])[:_MOST_BODY_WORDS]
        docstring = Docstring(" ".join(summary), " ".join(body))
        is_sentence = 3 <= len(summary) <= 20 and docstring.summary[0].isupper()
        keys = {part.lower().rstrip(".") for part in docstring}
        if is_sentence and len(body) >= 10 and not keys & seen:
            seen |= keys
            found.append(docstring._replace(summary=docstring.summary.rstrip(".:") + "."))
    return found


def _words(text: str) -> list[str]:
    return _MARKUP.sub("", text).encode(errors="replace").decode().split()


def _raw_docstrings() -> Iterator[str]:
    specs = map(importlib.util.find_spec, _PACKAGES)
    roots = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    for root in (Path(sysconfig.get_path("stdlib")), *roots):
        for file in _source_files(root):
            try:
                tree = ast.parse(file.read_bytes())
            except (SyntaxError, ValueError, OSError):
                continue
            yield from _docstrings_in(tree)


def _source_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and path.name not in _LEFT_OUT:
            yield from _source_files(path)


def _docstrings_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        if text := ast.get_docstring(node):
            yield text
        for child in node.body:
            yield from _docstrings_in(child)
