"""The errors that a command reports without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The input or configuration is wrong. The message gives the cause and the remedy."""


class RunError(Exception):
    """A run cannot go on, for a reason that is understood but is not the user's input."""


class Preempted(Exception):
    """A run was told to stop and has saved its work. The same command resumes it."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or else all of them."""
    names = sorted(known)
    by_folded = {known_name.casefold(): known_name for known_name in names}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names)}."
