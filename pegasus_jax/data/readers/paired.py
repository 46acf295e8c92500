"""Finds pairs among text files that lie in two neighbouring folders."""

import collections
import logging
import os
import re
from collections.abc import Sequence

from pegasus_jax.data.readers.detection import is_named_as_records
from pegasus_jax.data.readers.fields import Fields
from pegasus_jax.data.readers.folders import common_folder, is_only_a_split
from pegasus_jax.data.readers.plain_text import Paired, partner_of
from pegasus_jax.errors import require, some_of
from pegasus_jax.runtime.display import said_once

log = logging.getLogger(__name__)


def in_paired_folders(
    files: list[str], fields: Fields, text_unit: str, *, skip: bool
) -> tuple[list[str], Fields]:
    """The documents' files and how to read them, if the folders are named as the fields are.

    Otherwise what was given.
    """
    texts = [file for file in files if not is_named_as_records(file)]
    if not (folders := _two_folders(texts, fields)) or any(map(partner_of, texts)):
        return files, fields
    given, above = set(texts), common_folder(texts)
    sides = {file: _side_of(file.removeprefix(above), folders) for file in texts}
    documents, summaries = ([file for file in texts if sides[file] == own] for own in folders)
    are_splits = all(is_only_a_split(os.path.basename(file)) for file in documents)
    require(
        text_unit in ("auto", "file") and not are_splits,
        f"In two folders, each file is one text. If the lines of {some_of(documents)} are the "
        "documents, put each file beside its summaries, as train.src and train.tgt.",
    )
    paired = [file for file in documents if Paired(folders).partner(file) in given]
    lonely = sorted({*documents, *summaries} - {*paired, *map(Paired(folders).partner, paired)})
    problem = f"No file of the same name is in the other folder for {some_of(lonely)}."
    require(not lonely or skip, f"{problem} Add it, or pass --skip-bad-rows to leave such out.")
    if lonely:
        _warn(f"{problem} They are left out.")
    if others := sorted(set(files) - {*documents, *summaries}):
        _warn(f"No text of {' or '.join(folders)}, and so left out: {some_of(others)}.")
    return paired, Fields("pair", *folders, "file", fields.encoding)


@said_once
def _warn(message: str) -> None:
    log.warning(message)


def _two_folders(files: Sequence[str], fields: Fields) -> tuple[str, str] | None:
    inside: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for folder in dict.fromkeys(file.rpartition("/")[0] for file in files):
        while folder:
            folder, _, name = folder.rpartition("/")
            singular = re.sub(r"ies$", "y", name.lower()).removesuffix("s")
            inside[folder].setdefault(singular, name)
            inside[folder][name] = name
    for names in inside.values():
        if (found := fields.find(list(names))) and names[found[0]] != names[found[1]]:
            return names[found[0]], names[found[1]]
    return None


def _side_of(file: str, folders: Sequence[str]) -> str | None:
    return next((name for name in reversed(file.split("/")[:-1]) if name in folders), None)
