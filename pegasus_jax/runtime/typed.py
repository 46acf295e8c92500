"""Holds the values from gin, and the arguments of a call, to their annotations."""

import collections.abc
import contextlib
import functools
import inspect
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, ParamSpec, Protocol, TypeVar

from pegasus_jax.errors import WrongArgument, suggest

P = ParamSpec("P")
R = TypeVar("R")
_UNIONS = typing.Union, types.UnionType
_LISTS = tuple, collections.abc.Sequence
_DICTIONARIES = dict, collections.abc.Mapping


@typing.runtime_checkable
class DataTable(Protocol):
    """A list of dictionaries, a pandas data frame, or a Dataset or DatasetDict of `datasets`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


_WORDS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "quoted text",
    os.PathLike: "a path",
    collections.abc.Iterable: "a list",
    collections.abc.Callable: "a function",
    DataTable: "a table of rows",
    types.NoneType: "None",
}


def checking_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Refuses a keyword or a type that its signature lacks, before it does anything."""
    signature, title = inspect.signature(function), function.__qualname__.partition(".")[0]
    kinds = {
        name: each.annotation
        for name, each in signature.parameters.items()
        if each.annotation is not each.empty and each.kind != each.VAR_POSITIONAL
    }
    others = " A setting without a keyword goes in gin_bindings." * ("gin_bindings" in kinds)

    @functools.wraps(function)
    def call(*arguments: P.args, **given: P.kwargs) -> R:
        for name in given:
            if name not in kinds:
                nearest = suggest(name, kinds)
                raise WrongArgument(f"{title}() has no keyword {name!r}. {nearest}{others}")
        bound = signature.bind(*arguments, **given)
        for name in filter(kinds.__contains__, bound.arguments):
            bound.arguments[name] = as_declared(name, bound.arguments[name], kinds[name])
        return function(*bound.args, **bound.kwargs)

    return call


def as_declared(name: str, value: Any, kind: Any) -> Any:
    """With tuples for lists, text for paths, and Python's numbers for NumPy's."""
    try:
        return _convert(value, kind)
    except TypeError:
        shown = reprlib.Repr()
        shown.maxstring = shown.maxother = 80
        raise WrongArgument(
            f"{name} is {shown.repr(value)}, but must be {_describe(kind)}."
        ) from None


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in _UNIONS:
        for part in parts:
            with contextlib.suppress(TypeError):
                return _convert(value, part)
    elif origin is Literal:
        if isinstance(value, str | bool) and value in parts:
            return value
    elif origin in _LISTS:
        if isinstance(value, list | tuple | range):
            is_of_any_length = origin is not tuple or parts[-1] is Ellipsis
            parts = parts[:1] * len(value) if is_of_any_length else parts
            if len(parts) == len(value):
                return tuple(map(_convert, value, parts))
    elif origin in _DICTIONARIES:
        if isinstance(value, origin):
            return {_convert(k, parts[0]): _convert(item, parts[1]) for k, item in value.items()}
    elif kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and math.isfinite(value) and kind(value) == value:  # So 5e5 is 500,000.
            return kind(value)
    elif isinstance(value, origin):
        return str(os.fspath(value)) if origin in (str, os.PathLike) else value
    raise TypeError


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in _UNIONS:
        return " or ".join(map(_describe, parts))
    if origin is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if origin in _LISTS:
        count = f" of {len(parts)}" if len(parts) > 1 and parts[-1] is not Ellipsis else ""
        return f"a list{count} (each item {_describe(parts[0])})"
    if origin in _DICTIONARIES:
        return f"a dictionary (each value {_describe(parts[1])})"
    return _WORDS.get(origin) or f"a {origin.__name__}"
