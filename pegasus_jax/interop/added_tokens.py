"""The tokens that were added to a tokenizer, from the three places where they may be saved."""

from typing import Any

from pegasus_jax.errors import require
from pegasus_jax.interop.folders import Folder
from pegasus_jax.text.extras import AddedToken

ADDED_FILE, _SPECIAL_FILE = "added_tokens.json", "special_tokens_map.json"


def listed_tokens(
    folder: Folder, settings: dict[str, Any], pipeline: dict[str, Any]
) -> dict[int, AddedToken]:
    """By id. The lists include the reserved tokens, and a later one overrules an earlier one."""
    entries: list[dict[str, Any]] = []
    if ids := folder.read_json(ADDED_FILE):
        special = _special_names(settings) | _special_names(folder.read_json(_SPECIAL_FILE) or {})
        entries = [{"id": i, "content": t, "special": t in special} for t, i in ids.items()]
    entries += pipeline.get("added_tokens") or []
    for index, entry in (settings.get("added_tokens_decoder") or {}).items():
        entries.append(entry | {"id": int(index)})
    tokens = {}
    for entry in entries:
        given = {"normalized": not entry.get("special")} | entry
        flags = {key: bool(given.get(key)) for key in AddedToken._fields[2:]}
        token = AddedToken(entry["id"], entry["content"], **flags)
        require(
            isinstance(token.id, int) and isinstance(token.content, str) and bool(token.content),
            f"It adds the token {token.content!r} with the id {token.id!r}. Save its tokenizer "
            "again.",
        )
        tokens[token.id] = token
    return dict(sorted(tokens.items()))


def require_no_gap(tokens: dict[int, AddedToken], first: int) -> None:
    """Transformers numbers new tokens by their order, whatever ids the files give them."""
    for expected, index in enumerate(sorted(each for each in tokens if each >= first), first):
        require(
            index == expected,
            f"It adds the token {tokens[index].content!r} with the id {index:,}, but has none with "
            f"the id {expected:,}. Copy all the tokenizer's files from one folder.",
        )


def _special_names(settings: dict[str, Any]) -> set[str]:
    named = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        named += settings.get(key) or []
    return {each["content"] if isinstance(each, dict) else each for each in named}
