"""The errors that a command reports without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """The input or configuration is wrong. The message gives the cause and the remedy."""


class WrongArgument(UserError, TypeError):
    """A keyword that does not exist, or a value of another type."""


class RunError(Exception):
    """A run cannot go on, for a reason that is understood but is not the user's input."""


class Preempted(Exception):
    """A run was told to stop and has saved its work. The same command resumes it."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return [f"{self} Run the cell again to go on."]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def how_to_add(extra: str) -> str:
    return f"Run `make {extra}` in a clone, or else `pip install 'pegasus-jax[{extra}]'`."


def lack_of_memory(error: BaseException) -> str | None:
    """A sentence for an error that says so. XLA's are all of one class, and differ in text."""
    kind, text = type(error).__name__, str(error)
    is_from_xla = kind == "JaxRuntimeError" and re.search("RESOURCE_EXHAUSTED|Out of memory", text)
    cause = text.partition("\n")[0][:300].rstrip(".") or kind
    return f"Out of memory ({cause})." if is_from_xla or isinstance(error, MemoryError) else None


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or else all of them."""
    names = sorted(known)
    by_folded = {known_name.casefold(): known_name for known_name in names}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names)}."
