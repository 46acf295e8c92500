"""Draws the sample, and writes its key and the blind sheets."""

import logging
from collections.abc import Sequence

from pegasus_jax import paths
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.errors import require
from pegasus_jax.evaluation.results import digest
from pegasus_jax.studies.ratings import cells
from pegasus_jax.studies.ratings.key import FILE as KEY_FILE
from pegasus_jax.studies.ratings.key import Item, Key
from pegasus_jax.studies.ratings.systems import Example
from pegasus_jax.studies.spreadsheets import to_csv

log = logging.getLogger(__name__)

SHEETS, CROWD = "sheets", "crowd.csv"
MAX_RATERS = 100
_MAX_DOCUMENT = 1_000_000  # Characters. A row must stay within what the reader takes back.
# Six of these spell no number, month or truth value, so a spreadsheet leaves an id alone.
_CONSONANTS = "bcdfghjkmnpqrstvwxz"


def write_study(
    examples: Sequence[Example], folder: paths.Path, *, size: int, raters: int, seed: int
) -> Key:
    """Writes only files that are absent, since a sheet that is there may hold ratings."""
    require(raters <= MAX_RATERS, f"--raters is {raters:,}. Give {MAX_RATERS} at most.")
    if size > len(examples):
        log.warning("There are only %d examples, so all are rated.", len(examples))
    sample = sorted(examples, key=lambda example: stable_hash(seed, example.digest))[:size]
    # Ids and orders come from text and names that no rater has, and not from the seed alone.
    secret = digest([seed, *([example.digest, example.summaries] for example in sample)])
    key = _make_key(sample, secret, raters, seed)
    _check_lengths(key, sample)
    _warn_of_lower_case(key)

    present = {KEY_FILE, SHEETS, CROWD}.intersection(paths.names_in(folder))
    is_ours = KEY_FILE in present and paths.read_bytes(folder / KEY_FILE) == key.to_bytes()
    require(
        is_ours or not present,
        f"{folder} holds another study ({', '.join(sorted(present))}), whose ratings mean nothing "
        "without its key. Choose another --out, or remove that folder yourself.",
    )
    paths.make_folder(folder / SHEETS)
    if not is_ours:
        paths.write_bytes(folder / KEY_FILE, key.to_bytes())
    documents = [cells.document_cells(example.document) for example in sample]
    files = {f"rater-{n}": folder / SHEETS / f"rater-{n}.csv" for n in range(1, raters + 1)}
    for rater, file in (files | {"": folder / CROWD}).items():
        if paths.exists(file):
            log.info("%s is there already, and is kept as it is.", file)
        else:
            paths.write_bytes(file, _sheet(key, documents, rater, secret))
    return key


def _make_key(sample: Sequence[Example], secret: str, raters: int, seed: int) -> Key:
    study = "".join(_CONSONANTS[stable_hash(secret, at) % len(_CONSONANTS)] for at in range(6))
    systems = list(sample[0].summaries)
    pairs = [(number, system) for number in range(len(sample)) for system in systems]
    shuffled = sorted(pairs, key=lambda pair: stable_hash(secret, "id", *map(ascii, pair)))
    ids = {pair: f"{study}-{place:04}" for place, pair in enumerate(shuffled, 1)}
    items = [
        Item(ids[number, system], number, example.index, system, cells.summary_cell(text))
        for number, example in enumerate(sample)
        for system, text in example.summaries.items()
    ]
    return Key(study, seed, raters, systems, items)


def _sheet(key: Key, documents: list[list[str]], rater: str, secret: str) -> bytes:
    """An example's summaries stay together, so that its document is read once."""
    width = max(1, *map(len, documents))
    header = ["id", "rater", "example", "summary", "rating", "document"]
    rows: list[Sequence[str | int | None]] = [
        [*header, *(f"document_{part}" for part in range(2, width + 1))]
    ]
    groups = key.by_example()
    order = sorted(groups, key=lambda example: stable_hash(secret, rater, example))
    for place, example in enumerate(order, 1):
        parts = documents[example] + [""] * (width - len(documents[example]))
        for item in sorted(groups[example], key=lambda item: stable_hash(secret, rater, item.id)):
            rows.append([item.id, rater, place, item.summary, None, *parts])
    return to_csv(rows)


def _check_lengths(key: Key, sample: Sequence[Example]) -> None:
    remedy = "Leave that example out of the files, or try another --seed."
    for item in key.items:
        require(
            len(sample[item.example].document) <= _MAX_DOCUMENT,
            f"The document with index {item.index} has over {_MAX_DOCUMENT:,} characters. {remedy}",
        )
        require(
            cells.units(item.summary) <= cells.CELL_UNITS,
            f"The summary of {item.system} with index {item.index} has over {cells.CELL_UNITS:,} "
            f"characters, too many for a spreadsheet's cell. {remedy}",
        )


def _warn_of_lower_case(key: Key) -> None:
    cased = {item.system for item in key.items if item.summary != item.summary.lower()}
    if cased and (lower := [system for system in key.systems if system not in cased]):
        log.warning(
            "Only the summaries of %s have no capitals, so raters can tell them from the others.",
            " and ".join(lower),
        )
