"""Conversations that are stored as lists of turns."""

from collections.abc import Iterable, Mapping
from typing import Any

from pegasus_jax.data.readers.records import Unreadable

SPEAKER = "speaker"
_SPEAKERS = SPEAKER, "speaker_name", "speaker_id", "speaker_label", "participant", "role", "from"
_WRITERS = "name", "author", "user", "username", "sender"  # Articles have these too.
_SPEECH = "text", "content", "utterance", "value", "message", "line", "body", "transcript"


def is_turn(item: Any) -> bool:
    """Beyond doubt, though its list has not been named."""
    return isinstance(item, dict) and bool(_key(item, _SPEAKERS) and _key(item, _SPEECH))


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
    return turn.get(_key(turn, (*_SPEAKERS, *_WRITERS))), turn[speech]


def as_line(speaker: Any, speech: str) -> str:
    name = "" if speaker is None else " ".join(str(speaker).split())
    words = " ".join(speech.split())
    return f"{name}: {words}" if name and words else words


def _key(turn: Mapping[str, Any], names: Iterable[str]) -> str:
    present = {key.casefold(): key for key in turn}
    return next((present[name] for name in names if name in present), "")
