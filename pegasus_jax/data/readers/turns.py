"""Conversations that are stored as lists of turns."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pegasus_jax.data.readers.records import Unreadable

TURNS = "turns"
# The last is as often an id as a text.
CONVERSATIONS = "dialogue", "dialog", "transcript", TURNS, "utterances", "messages", "conversation"
_SPEAKERS = "speaker", "speaker_name", "speaker_id", "speaker_label", "participant"
_CHAT_FORMATS = {"role": "content", "from": "value"}
_WRITERS = "name", "author", "user", "username", "sender"  # Articles have these too.
_SPEECH = "text", "content", "utterance", "value", "message", "line", "body", "transcript"


def speaker_field(names: Collection[str]) -> str:
    """Of records that are turns beyond doubt. Otherwise empty."""
    chats = (speaker for speaker, speech in _CHAT_FORMATS.items() if _key(names, [speech]))
    return _key(names, (*_SPEAKERS, *chats))


def is_turn(item: Any, list_name: str = "") -> bool:
    if not (isinstance(item, dict) and _key(item, _SPEECH)):
        return False
    if list_name.casefold() in CONVERSATIONS:
        return bool(_key(item, (*_SPEAKERS, *_CHAT_FORMATS, *_WRITERS)))
    return bool(speaker_field(item)) and not _key(item, ("title", "subject", "url"))


def as_turns(value: Any) -> Any:
    """TFDS and `datasets` store a list of objects as an object of lists."""
    if not (is_turn(value) and all(isinstance(each, list) for each in value.values())):
        return value
    if len(set(map(len, value.values()))) > 1:
        raise Unreadable("its lists of speakers and of texts differ in length")
    return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=True)]


def speaker_and_speech(turn: Mapping[str, Any], field: str) -> tuple[Any, Any]:
    if not (speech := _key(turn, _SPEECH)):
        raise Unreadable(
            f"field {field!r} is a list of objects, and one has its words under none of the names "
            + ", ".join(_SPEECH)
        )
    return turn.get(_key(turn, (*_SPEAKERS, *_CHAT_FORMATS, *_WRITERS))), turn[speech]


def as_line(speaker: Any, speech: str) -> str:
    name, words = as_name(speaker), " ".join(speech.split())
    return f"{name}: {words}" if name and words else words


def as_name(value: Any) -> str:
    """Of a speaker or a group. A table's "7" is JSON's 7, and the 7.0 of a data frame with gaps."""
    if value is None or isinstance(value, list | dict) or value != value:  # As NaN is not.
        return ""
    name = " ".join(
        (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).split()
    )
    return re.sub(r"^(-?\d+)\.0$", r"\1", name)


def _key(keys: Iterable[str], names: Iterable[str]) -> str:
    present = {key.casefold(): key for key in keys}
    return next((present[name] for name in names if name in present), "")
