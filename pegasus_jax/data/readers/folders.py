"""Which files of a folder or glob are data, and of which split. Whatever is left out is named.

The words and separators that name a split are those of Hugging Face's `datasets`, in any case.
Where a file's names disagree, one that is only such a word wins, as in training_data/test.csv;
else it is held out.
"""

import collections
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence

from pegasus_jax.data.config import is_saved
from pegasus_jax.data.readers import prepared
from pegasus_jax.data.readers.detection import is_named_as_records
from pegasus_jax.data.readers.hub import HubData, is_on_hub, refuse_a_bare_name
from pegasus_jax.data.readers.plain_text import partner_of
from pegasus_jax.data.readers.records import BadRow, bad_row_error
from pegasus_jax.errors import require, some_of
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.display import said_once

log = logging.getLogger(__name__)

# The files and folders that Hadoop, Spark, Beam, `prepare` and archivers keep for themselves.
_MARKERS = re.compile(
    r"_(SUCCESS|FAILED|FAILURE)(\..*)?|_(started|committed)_\w+|_(common_|spark_)?metadata"
    r"|_temporary|_delta_log|_logs|.*_\$folder\$|beam-temp-.*|__MACOSX|__pycache__|"
    + re.escape(prepared.RECORD)
)
# What `datasets`, TFDS, Windows and Office save beside the data.
_SIDE_FILES = re.compile(
    r"(dataset_infos?|dataset_dict|state|features)\.json|cache-[0-9a-f]{16}.*\.arrow"
    r"|.*\.labels\.txt|thumbs\.db|desktop\.ini|~\$.*"
)
_NOTES = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff|html))?"
    r"|readme[-_.]\w+\.md|license-\w+"
)
_MOST_NAMED = 20

_WORDS = {
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "dev", "val"},
    "train": {"train", "training"},
}
HELD_OUT = ("validation", "test")
_UNNAMED = "unnamed"  # Beside named training files. It may hold anything, the test set too.
_NOTE = "note"
_SEPARATORS = re.compile(r"[-._ \d/]+")
_FEWEST_NAMED = 0.1  # Among fewer of a folder's files, such a word is only part of a title.


@dataclasses.dataclass(frozen=True)
class Listing:
    """What some patterns stand for, as JSON."""

    # Each file's split. None if it was named itself, or its folder has no splits.
    splits: dict[str, str | None]
    # Those that are read for training, though a word in their names says that they are held out.
    suspects: list[str]
    is_folder: bool  # The first pattern.
    left_out: list[str]  # Files that describe the data, hidden files, markers and the like.
    unreadable: list[str]
    # For training, the splits that the patterns have as one folder: a shell may have expanded it.
    together: dict[str, str]

    @classmethod
    def of(cls, patterns: Sequence[paths.PathLike], *, by_name: bool = True) -> "Listing":
        if any(map(is_on_hub, patterns)):
            require(
                len(patterns) == 1,
                "A data set of the hub is given alone. To mix it with others, name each in "
                "Data.sources.",
            )
            return cls._of_splits(HubData.of(str(patterns[0])).files())
        splits: dict[str, str | None] = {}
        starts: dict[str, int] = {}  # Where the part of a file's path begins that names its split.
        left_out: list[str] = []
        asked: set[str] = set()  # Left out of its folder, and so meant if it is named beside that.
        origins: dict[str, str] = {}  # Each file's pattern, up to any wildcard.
        for pattern in patterns:
            refuse_what_was_no_path(pattern)
            files, others = _find(pattern)
            origins |= dict.fromkeys(files, fixed_start(pattern))
            files, notes = _apart(files, _is_note, pattern) if by_name else (files, [])
            left_out += [*notes, *others]
            named = _splits_of(files) if by_name else {}
            above = common_folder(files) if named else _above_names(fixed_start(pattern), files[0])
            asked.update(_named(named, _UNNAMED))
            for file in files:
                if splits.get(file, _UNNAMED):  # Else an earlier pattern has asked for it.
                    splits[file], starts[file] = named.get(file), len(above)
        for partner in map(partner_of, list(splits) if by_name else ()):
            splits.pop(str(partner), None)  # It is read with its documents.
        prepared.require_finished(splits)
        shared = len(common_folder(_named(splits, None)))
        suspects = [
            file
            for file, its in splits.items()
            if its in (None, "train")
            and named_split(file[starts[file] if its else min(starts[file], shared) :]) in HELD_OUT
        ]
        is_folder = any(paths.names_in(paths.as_path(first)) for first in patterns[:1])
        together = {}
        if by_name and len(patterns) > 1:
            together = _splits_together(splits, origins, {*asked, *left_out})
        left_out = [file for file in left_out if file not in splits]
        unreadable = [file for file in splits if not paths.is_readable(file)]
        return cls(splits, suspects, is_folder, left_out, unreadable, together)

    @classmethod
    def _of_splits(cls, files: Mapping[str, Sequence[str]]) -> "Listing":
        """The only split of a data set is all of its data, as one file would be."""
        named = {split: named_split(split) for split in files}
        outright = {named[split] for split in files if is_only_a_split(split)}
        # Beside `test`, a split such as `challenge_test` is other data.
        named |= {x: None for x in files if named[x] in outright and not is_only_a_split(x)}
        require(
            len(files) == 1 or any(named.values()),
            f"None of the splits {some_of(list(files))} is train, validation or test. Load one "
            "with datasets.load_dataset, and give that, or its file.",
        )
        splits = {
            file: (named[split] or _UNNAMED) if len(files) > 1 else None
            for split, own in files.items()
            for file in own
        }
        is_suspect = len(files) == 1 and any(its in HELD_OUT for its in named.values())
        return cls(splits, list(splits) * is_suspect, False, [], [], {})

    def named(self, split: str) -> list[str]:
        return _named(self.splits, split)

    def beside_training(self, split: str) -> list[str]:
        """The files of a split, if the patterns are given for training."""
        return _named(self.splits | self.together, split)

    def files(self, split: str) -> list[str]:
        """What is read if the patterns are given for this split."""
        wanted = (None, named_split(split))
        files = _named(self.splits | self.together if "train" in wanted else self.splits, *wanted)
        require(
            bool(files) or not self.splits,
            f"No file is named as {split} data among {some_of(list(self.splits))}. Name the files "
            "to read one by one, in place of their folder.",
        )
        return files

    def readable(self, files: Sequence[str], *, skip: bool) -> list[str]:
        """Those of the files that can be opened. Any other is refused, unless it may be skipped."""
        unreadable = set(self.unreadable)
        for file in filter(unreadable.__contains__, files):
            if not skip:
                raise bad_row_error(BadRow(why_unreadable(file)))
            _warn_of_skipped(file)
        return [file for file in files if file not in unreadable]

    def report_training(self, read: Sequence[str], fate: str) -> None:
        """Says what else was kept out of training, and what was not though it should have been."""
        taken = set(read)
        apart = {file: its for file, its in self.together.items() if file not in taken}
        for split in HELD_OUT:
            if files := some_of(_named(apart, split)):
                log.info("Named as %s data, and so left out of training: %s.", split, files)
        report_left_out(_named(apart, _NOTE))
        _warn_of_unnamed(_named(apart, _UNNAMED))
        if suspects := [file for file in self.suspects if file in taken]:
            log.warning(
                "These files are named as validation or test data, and %s: %s. Scores on them "
                "will be too high. If they are such data, start anew without them.",
                *(fate, some_of(suspects)),
            )

    def are_documents(self, files: Sequence[str]) -> bool:
        """Whether, as plain text, each of these files is one document. A train.txt holds many."""
        return len(files) > 1 or (self.is_folder and not any(map(self.splits.get, files)))

    def split_to_score(self) -> str:
        return "validation" if self.named("validation") and not self.named("test") else "test"

    def report(self) -> None:
        named = {split: some_of(self.named(split)) for split in reversed(_WORDS)}
        if found := [f"{split} is {files}" for split, files in named.items() if files]:
            log.info(
                "Splits, by the files' names: %s. Training reads only train, and `evaluate` %s.",
                *("; ".join(found), self.split_to_score()),
            )
        report_left_out(self.left_out)
        _warn_of_unnamed(self.named(_UNNAMED))


def refuse_what_was_no_path(pattern: paths.PathLike) -> None:
    refuse_a_bare_name(pattern)
    require(
        not is_saved(pattern) or os.path.exists(pattern),
        f"{pattern} was the copy of a table, and is gone. Give that table again.",
    )


def find_documents(pattern: paths.PathLike) -> tuple[list[str], list[str]]:
    """The files to summarize, of any split, and what is left out.

    These are people's own documents, so _draft.txt is one, and so is notice.txt unless it lies
    among files of records.
    """
    files, others = _find(pattern, lambda name: not name.startswith(".") and not name.endswith("~"))
    prepared.require_finished(files)
    partners = set(map(partner_of, files))  # They are read with their documents.
    files = [file for file in files if file not in partners]
    kinds = [is_named_as_records(f) or bool(partner_of(f)) for f in files if not _is_note(f)]
    is_beside_data = _is_note if 2 * sum(kinds) > len(kinds) else _is_side_file
    corpora = [each for each in others if os.path.basename(each) == prepared.RECORD]
    held_out = tuple(f"{os.path.dirname(each)}/{prepared.VALIDATION}/" for each in corpora)
    files, notes = _apart(files, lambda f: is_beside_data(f) or f.startswith(held_out), pattern)
    return files, [*notes, *others]


def report_left_out(names: Sequence[str]) -> None:
    """Those come first that are the likeliest to be data after all."""
    first = sorted(names, key=lambda name: (_is_marker(name), os.path.basename(name)[0] == "."))
    more = f" and {len(first) - _MOST_NAMED:,} more" if len(first) > _MOST_NAMED else ""
    if first:
        log.info(
            "Hidden, or not data by their names, and so left out: %s%s (%d in all). To read one, "
            "name it beside its folder.",
            *(", ".join(first[:_MOST_NAMED]), more, len(first)),
        )


def why_unreadable(file: str) -> str:
    cause = "this user may not read it" if os.path.exists(file) else "it is a broken link"
    return f"Cannot read {file}: {cause}."


def data_files(pattern: paths.PathLike) -> list[str]:
    """Those of all splits."""
    listing = Listing.of([pattern])
    report_left_out(listing.left_out)
    return list(listing.splits)


def _warn_of_unnamed(files: Sequence[str]) -> None:
    if files:
        log.warning(
            "Named as no split, and so left out: %s. To read such a file, name it beside its "
            "folder.",
            some_of(files),
        )


@said_once
def _warn_of_skipped(file: str) -> None:
    log.warning("%s It is skipped.", why_unreadable(file))


def is_for_training(split: str) -> bool:
    return named_split(split) == "train"


def fixed_start(pattern: paths.PathLike) -> str:
    return re.split(r"[*?\[]", str(paths.as_path(pattern)))[0]


def _named(splits: Mapping[str, str | None], *wanted: str | None) -> list[str]:
    return [file for file, its in splits.items() if its in wanted]


def common_folder(names: Sequence[str]) -> str:
    """What they all start with, up to a slash."""
    start = os.path.commonprefix(names)  # noqa: RUF071 (commonpath would break gs://)
    return start[: start.rfind("/") + 1]


def _above_names(origin: str, file: str) -> str:
    """The part of its path that names no split. A given folder does as test/, not as test_run/."""
    is_plain = file.startswith(f"{origin}/") and not is_only_a_split(os.path.basename(origin))
    return origin if is_plain else os.path.dirname(origin)


def _splits_together(
    splits: dict[str, str | None], origins: dict[str, str], asked: set[str]
) -> dict[str, str]:
    """Of the files that their own patterns gave no split. Empty if training would have none."""
    starts = {origin: os.path.dirname(origin) for origin in origins.values()}
    # As in data/*/a.csv. Folders that are no neighbours say nothing by a name such as ~/dev.
    if len(set(map(os.path.dirname, starts.values()))) == 1:
        starts = {origin: os.path.dirname(parent) for origin, parent in starts.items()}
    else:
        starts = {origin: _above_names(origin, file) for file, origin in origins.items()}
    notes = {f for f in splits if f not in asked and (_is_note(f) or _is_marker(f))}
    names = {f: f[len(starts[origins[f]]) :].lstrip("/") for f in splits if f not in notes}
    named = _splits_of(list(names.values()))
    found = dict.fromkeys(notes, _NOTE)
    loose = {f: named[name] for f, name in names.items() if name in named and not splits[f]}
    # Only beside held-out files may one of no split hold them too. Elsewhere it is other data.
    beside = {os.path.dirname(origins[file]) for file, its in loose.items() if its in HELD_OUT}
    for file, its in loose.items():
        if its != _UNNAMED or (os.path.dirname(origins[file]) in beside and file not in asked):
            found[file] = its
    return found if {None, "train"} & set((splits | found).values()) else {}


def _splits_of(files: Sequence[str]) -> dict[str, str]:
    """Empty unless some are held out and some are not, or they are held out in two ways."""
    shared = len(common_folder(files))
    by_folder = collections.defaultdict(list)
    for file in files:
        folder, _, name = file[shared:].rpartition("/")
        by_folder[folder].append((file, name))
    splits: dict[str, str | None] = {}
    for folder, members in by_folder.items():
        are_titles = sum(bool(named_split(n)) for _, n in members) < _FEWEST_NAMED * len(members)
        for file, name in members:
            outright = "/".join(filter(is_only_a_split, [*folder.split("/"), name]))
            splits[file] = named_split(outright or (folder if are_titles else f"{folder}/{name}"))
    found = set(splits.values())
    if len(found) == 1 or found.isdisjoint(HELD_OUT):
        return {}
    rest = _UNNAMED if "train" in found else "train"
    return {file: split or rest for file, split in splits.items()}


def named_split(name: str) -> str | None:
    words = set(_SEPARATORS.split(name.lower()))
    return next((split for split, its in _WORDS.items() if its & words), None)


def is_only_a_split(name: str) -> bool:
    """As test.csv and test-00001-of-00008.jsonl are."""
    words = set(_SEPARATORS.split(name.lower().partition(".")[0])) - {"", "of"}
    return len(words) == 1 and named_split(words.pop()) is not None


def _find(
    pattern: paths.PathLike, is_wanted: Callable[[str], bool] = paths.is_ordinary
) -> tuple[list[str], list[str]]:
    """As `paths.find`, but a marker is passed over even where a wildcard matches it."""
    files, others = paths.find(pattern, lambda name: is_wanted(name) and not _is_marker(name))
    spelled = set(paths.as_path(pattern).parts)
    files, marked = _apart(
        files, lambda file: any(map(_is_marker, set(file.split("/")) - spelled)), pattern
    )
    return files, [*others, *marked]


def _apart(
    files: list[str], is_left_out: Callable[[str], bool], pattern: paths.PathLike
) -> tuple[list[str], list[str]]:
    """A pattern's data and the rest. A file that is named itself is data."""
    if files == [str(paths.as_path(pattern))]:
        return files, []
    rest = dict.fromkeys(filter(is_left_out, files))
    require(
        len(rest) < len(files), f"{pattern} has no data, only {some_of(files)}. Check the path."
    )
    return [file for file in files if file not in rest], list(rest)


def _is_marker(file: str) -> bool:
    return bool(_MARKERS.fullmatch(os.path.basename(file)))


def _is_note(file: str) -> bool:
    """Whether its name says that it describes a data set."""
    return _is_side_file(file) or bool(_NOTES.fullmatch(os.path.basename(file).lower()))


def _is_side_file(file: str) -> bool:
    return bool(_SIDE_FILES.fullmatch(os.path.basename(file).lower()))
