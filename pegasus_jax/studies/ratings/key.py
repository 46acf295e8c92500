"""key.json: which system wrote each summary. Raters must never see it."""

import dataclasses
import json

from pegasus_jax import paths
from pegasus_jax.errors import UserError, require

FORMAT = 1
FILE = "key.json"
REFERENCE = "reference"


@dataclasses.dataclass(frozen=True)
class Item:
    """One summary to rate."""

    id: str
    example: int  # Its place in the sample.
    index: int  # Its place in the first system's data.
    system: str
    summary: str  # As the raters see it.


@dataclasses.dataclass(frozen=True)
class Key:
    study: str  # Every id begins with it.
    seed: int
    raters: int
    systems: list[str]  # The reference is first.
    items: list[Item]

    def to_bytes(self) -> bytes:
        facts = {"format": FORMAT, **dataclasses.asdict(self)}
        text = json.dumps(facts, indent=2, ensure_ascii=False) + "\n"
        return text.encode(errors="backslashreplace")

    def by_example(self) -> dict[int, list[Item]]:
        groups: dict[int, list[Item]] = {}
        for item in self.items:
            groups.setdefault(item.example, []).append(item)
        return groups


def read_key(folder: paths.Path) -> Key:
    file = folder / FILE
    require(
        FILE in paths.names_in(folder),
        f"{folder} is not a folder with a {FILE}. Name the --out of `ratings sheets` first, and "
        "then the filled sheets.",
    )
    damaged = UserError(
        f"{file} is damaged, or is not the key of a rating study. The same `ratings sheets` "
        "command, with another --out, makes it again."
    )
    try:
        facts = dict(json.loads(paths.read_bytes(file)))
        require(
            (version := facts.pop("format")) <= FORMAT,
            f"{file} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade pegasus-jax.",
        )
        items = [Item(**item) for item in facts.pop("items")]
        key = Key(**facts, items=items)
        groups = [sorted(item.system for item in group) for group in key.by_example().values()]
        is_whole = REFERENCE in key.systems and all(each == sorted(key.systems) for each in groups)
        if not (is_whole and groups and key.raters > 0):
            raise damaged
    except (ValueError, TypeError, KeyError):
        raise damaged from None
    return key
