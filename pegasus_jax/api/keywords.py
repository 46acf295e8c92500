"""From a function's keywords to the options that its command would have parsed."""

import argparse
import functools
import inspect
import os
import re
import textwrap
import typing
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from pegasus_jax.api.hosting import as_a_guest
from pegasus_jax.api.options import flags_of
from pegasus_jax.errors import RunError, UserError, require
from pegasus_jax.runtime.typed import Table, checking_arguments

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
    from pegasus_jax.data.in_memory import saved

    values = {}
    for name, (kind, flag) in flags_of(group).items():
        value = given.get(name)
        if value is None:
            value = flag.parsing.get("default")
        elif flag.is_positive:
            require(value > 0, f"{name} is {value}. Give a whole number above 0.")
        elif Table in typing.get_args(kind) and not _are_files(value, name):
            value = [saved(value, name)]
        elif "nargs" in flag.parsing:
            value = as_list(value)
        values[flag.setting or name] = value
    return Options(**values, **others)


def as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)


def _are_files(data: Any, name: str) -> bool:
    if not (
        data and isinstance(data[0], str) if isinstance(data, tuple) else isinstance(data, str)
    ):
        return False
    for each in as_list(data):
        is_prose = "\n" in each or len(each.rpartition("/")[2].split()) > 4
        require(
            not is_prose or os.path.exists(each),
            f"{name} has {each[:60]!r}, which is no file. Give texts as rows, such as "
            "[{'text': ...}] or [{'document': ..., 'summary': ...}].",
        )
    return True


def _translate_flags(error: Exception, known: Mapping[str, Any]) -> None:
    """The messages are the commands'."""
    names = {flag: flag[2:].replace("-", "_") for flag in re.findall(r"--[\w-]+", str(error))}
    names |= {"--gin_file": "gin_files"} if "--gin_file" in names else {}
    if meant := [f"{flag} is {name}=" for flag, name in names.items() if name in known]:
        error.add_note(f"In Python, {', and '.join(meant)}")
