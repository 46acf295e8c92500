"""From a function's keywords to the options that its command would have parsed."""

import argparse
import functools
import inspect
import os
import re
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from pegasus_jax.api.hosting import as_a_guest
from pegasus_jax.api.options import Path, flags_of
from pegasus_jax.errors import RunError, UserError, require
from pegasus_jax.runtime.typed import DataTable, as_declared, checking_arguments

Options = argparse.Namespace
P = ParamSpec("P")
R = TypeVar("R")


def with_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """For one that ends in `**flags: Unpack[...]`. It is given only arguments of the right type."""
    written = inspect.signature(function)
    *own, rest = written.parameters.values()
    flags = flags_of(*typing.get_args(rest.annotation))
    keywords = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, annotation=kind | None, default=None)
        for name, (kind, _) in flags.items()
    ]
    signature = written.replace(parameters=[*own, *keywords])

    @functools.wraps(function)
    def call(*arguments: P.args, **given: P.kwargs) -> R:
        try:
            with as_a_guest():
                return function(*arguments, **given)
        except (UserError, RunError) as error:
            _translate_flags(error, signature.parameters)
            raise

    lines = (
        textwrap.fill(f"{name}: {flag.text}", 96, subsequent_indent="    ")
        for name, (_, flag) in flags.items()
    )
    call.__doc__ = "\n".join([str(inspect.getdoc(function)), "", *lines])
    vars(call)["__signature__"] = signature
    return checking_arguments(call)


def as_options(group: type, given: Mapping[str, Any], **others: Any) -> Options:
    """Tables become files, which last as long as the result."""
    from pegasus_jax.data.in_memory import are_files, saved

    values = {}
    for name, (kind, flag) in flags_of(group).items():
        value = given.get(name)
        if value is None:
            value = flag.parsing.get("default")
        elif flag.is_positive:
            require(value > 0, f"{name} is {value}. Give a whole number above 0.")
        elif DataTable in typing.get_args(kind) and not are_files(value, name):
            value = [saved(value, name)]
        elif "nargs" in flag.parsing:
            value = _as_list(value)
        values[flag.setting or name] = value
    return Options(**values, **others)


def gin_options(files: Any, bindings: Any) -> dict[str, list[str]]:
    given = {"gin_file": _as_list(files), "gin_overrides": _as_list(bindings)}
    as_declared("gin_files", given["gin_file"], Sequence[Path])
    as_declared("gin_bindings", given["gin_overrides"], Sequence[str])
    return {name: list(map(os.fspath, own)) for name, own in given.items()}


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)


def _translate_flags(error: Exception, known: Mapping[str, Any]) -> None:
    """The messages are the commands'."""
    names = {flag: flag[2:].replace("-", "_") for flag in re.findall(r"--[\w-]+", str(error))}
    names |= {"--gin_file": "gin_files"} if "--gin_file" in names else {}
    if meant := [f"{flag} is {name}=" for flag, name in names.items() if name in known]:
        error.add_note(f"In Python, {', and '.join(meant)}")
