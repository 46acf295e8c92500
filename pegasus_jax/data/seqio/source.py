"""The SeqIO source of our tasks: records from files or from TFDS."""

import contextlib
import dataclasses
import itertools
import logging
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import seqio
import tensorflow as tf

from pegasus_jax.data.config import TFDS_PREFIX, DataConfig, Location
from pegasus_jax.data.readers import Fields
from pegasus_jax.data.readers.folders import HELD_OUT, Listing, is_for_training
from pegasus_jax.data.readers.manifest import Files, Manifest
from pegasus_jax.data.readers.paired import in_paired_folders
from pegasus_jax.data.readers.records import good_rows
from pegasus_jax.data.readers.split import Split, one_shuffled_pass
from pegasus_jax.data.readers.tfds_split import open_tfds, prepared_name, tfds_split
from pegasus_jax.data.seqio.vocabulary import is_lending
from pegasus_jax.errors import UserError, require, some_of, suggest
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import stable_hash

log = logging.getLogger(__name__)

# TensorFlow only reads data here. It must not take memory on the accelerators from JAX.
with contextlib.suppress(RuntimeError):  # Too late if the calling program has used them already.
    for _kind in ("GPU", "TPU"):
        tf.config.set_visible_devices([], _kind)

_FEWEST_TO_HOLD_OUT_FROM = 100


class _Patterns(NamedTuple):
    patterns: tuple[str, ...]
    # They were given for training, so only the files that are named as this split count.
    is_found: bool = False


@dataclasses.dataclass(frozen=True)
class Supply:
    """Where records come from."""

    location: Location
    input_field: str | None = None
    target_field: str | None = None
    tfds_splits: Mapping[str, str] | None = None  # Our split names to TFDS's.

    @property
    def tfds_name(self) -> str | None:
        location = self.location
        if isinstance(location, tuple) and len(location) == 1:
            location = location[0]
        if isinstance(location, str) and location.startswith(TFDS_PREFIX):
            return location.removeprefix(TFDS_PREFIX)
        return None


class RecordSource(seqio.DataSource):
    """Gives `text` for pre-training, or `inputs` and `targets` for summarization."""

    def __init__(
        self,
        task: str,
        supply: Supply,
        *,
        pairs: bool,
        data: DataConfig | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        super().__init__(splits=(), performs_internal_shuffling=True)
        self._task, self.registered_supply, self.pairs = task, supply, pairs
        self.keys = ("inputs", "targets") if pairs else ("text",)
        self._data, self._run_manifest = data or DataConfig(), manifest
        self.made_for: seqio.Task | None = None  # A user's task may borrow this source.

    def for_run(self, data: DataConfig, manifest: Manifest) -> "RecordSource":
        supply = self.registered_supply
        return RecordSource(self._task, supply, pairs=self.pairs, data=data, manifest=manifest)

    @property
    def _manifest(self) -> Manifest:
        """Outside a run, every use looks at the files anew."""
        return self._run_manifest or Manifest()

    @property
    def splits(self) -> Sequence[str]:
        """Without slices such as train[:100], whose names SeqIO's cache would take for globs."""
        names = list(self._places())
        if "train" in names:
            names.append("validation")
        return tuple(dict.fromkeys(names))

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [f"{split}-{block}" for block in range(len(self.open(split).blocks))]

    def num_input_examples(self, split: str) -> int:
        """Exact, except that a share held out by hash is counted at its expected size."""
        records = self.open(split)
        held_out = round(len(records) * records.validation_share)
        return held_out if records.is_held_out else len(records) - held_out

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        if not self._run_manifest and is_lending():
            log.warning(
                "Task %s is read inside another task's code, so it has its registered files and "
                "the default objective, whatever this run sets. To pass the settings on, give "
                "your task its `source` and `preprocessors`.",
                self._task,
            )
        records = self.open(split)
        if shard_info:
            # Shards are cut before shuffling, so they are disjoint whatever their seeds.
            size, index, count = len(records), shard_info.index, shard_info.num_shards
            records = records.between(index * size // count, (index + 1) * size // count)
        seed = random.getrandbits(32) if seed is None else seed
        epochs = itertools.count()

        def examples() -> Iterator[dict[str, str]]:
            order = stable_hash(seed, self._task, next(epochs))
            stream = one_shuffled_pass(records, order) if shuffle else records.in_order()
            for row in good_rows(stream, self._data.skip_bad_rows):
                yield dict(zip(self.keys, map(str.strip, row.values), strict=True))

        signature = {key: tf.TensorSpec((), tf.string) for key in self.keys}
        return tf.data.Dataset.from_generator(examples, output_signature=signature)

    def open(self, split: str) -> Split:
        """The records of a split. `train[:N]` is the first N of train."""
        places = self._places()
        name, first = re.fullmatch(r"(?s)(.*?)(?:\[:(\d+)\])?", split).groups()  # type: ignore[union-attr]
        holds_out = "train" in places and "validation" not in places
        is_held_out = holds_out and name == "validation"
        stored = "train" if is_held_out else name
        require(
            stored in places,
            f"Task {self._task} has no split {name!r}. {suggest(name, self.splits)}",
        )
        records = self._open_place(stored, places[stored])
        if holds_out and stored == "train":
            records = dataclasses.replace(
                records,
                validation_share=_validation_share(len(records), self._data.validation_share),
                is_held_out=is_held_out,
            )
        return records.first(int(first)) if first else records

    def supply(self) -> Supply:
        """The registered supply, unless the run names other data or fields for this task."""
        data, registered = self._data, self.registered_supply
        location = (data.task == self._task and data.files) or data.sources.get(self._task)
        supply = Supply(location) if location else registered
        if bool(supply.tfds_name) == bool(registered.tfds_name):
            supply = dataclasses.replace(
                supply, input_field=registered.input_field, target_field=registered.target_field
            )
        return supply

    def report_left_out(self, split: str) -> None:
        """Says which of the files that were given for training it does not read, or should not."""
        name = split.partition("[")[0]
        if not isinstance(place := self._places().get(name), _Patterns):
            return
        listing, read = self._listing(place.patterns), self.open(name).files
        fate = "are trained on"
        if not self._data.splits_by_name:
            fate += ", as Data.splits_by_name is False (a run keeps the data that it began with)"
        listing.report_training(read, fate)
        if apart := sorted(self._given_for_others(name, listing.files(name)) - set(read)):
            log.info("Given for another split, and so left out of training: %s.", some_of(apart))

    def _given_for_others(self, split: str, files: Sequence[str]) -> set[str]:
        """Those of a training split's files that are held out too, by whatever path or link."""
        data = self._data
        if split not in ("train", data.train_split.partition("[")[0]):
            return set()
        others = [("validation", data.validation_files)]
        for location in (self.registered_supply.location, *data.sources.values()):
            others += location.items() if isinstance(location, dict) else ()
        held_out: set[object] = set()
        for name, patterns in others:
            # A split that this run does not read need not be there.
            with contextlib.suppress(UserError, PermissionError):
                if patterns and name != split and not is_for_training(name):
                    listing = self._listing(_given(patterns).patterns)
                    held_out.update(map(_identity, listing.files(name)))
        return {file for file in files if held_out and _identity(file) in held_out}

    def _places(self) -> dict[str, str | _Patterns]:
        """By split: a TFDS split, or file patterns."""
        data, supply = self._data, self.supply()
        places: dict[str, str | _Patterns]
        if supply.tfds_splits:
            places = dict(supply.tfds_splits)
        elif supply.tfds_name:
            splits = open_tfds(supply.tfds_name, data.tfds_dir, self._task).info.splits
            places = {name: name for name in splits}
        elif isinstance(supply.location, dict):
            places = {name: _given(patterns) for name, patterns in supply.location.items()}
        else:
            train = _given(supply.location)
            places = {"train": train}
            for split in HELD_OUT:
                if self._has_files_named(split, train.patterns):
                    places[split] = train._replace(is_found=True)
        if data.validation_files:
            places["validation"] = _given(data.validation_files)
        return places

    def _has_files_named(self, split: str, patterns: tuple[str, ...]) -> bool:
        manifest = self._manifest
        if split == "validation" and f"{self._task}/train" in manifest.pinned:
            # A file that comes or goes must not move records into or out of a run's hold-out.
            return f"{self._task}/validation" in manifest.pinned
        try:
            return bool(self._listing(patterns).beside_training(split))
        except UserError:  # Evaluating needs no training files. Opening those reports this.
            return False

    def _listing(self, patterns: tuple[str, ...]) -> Listing:
        return self._manifest.listing(patterns, by_name=self._data.splits_by_name)

    def _open_place(self, split: str, place: str | _Patterns) -> Split:
        manifest, key = self._manifest, f"{self._task}/{split}"
        data, supply, is_tfds = self._data, self.supply(), isinstance(place, str)
        named = (data.input_field, data.target_field)
        own = (supply.input_field, supply.target_field)
        if is_tfds and supply == self.registered_supply:
            input_field, target_field = own  # The flags are meant for the user's files.
        elif supply.tfds_name and not is_tfds:
            input_field, target_field = named
        else:
            input_field, target_field = named[0] or own[0], named[1] or own[1]

        def fields_for(are_documents: bool) -> Fields:
            preferred = data.preferred_fields if any(data.preferred_fields) else ()
            if self.pairs:
                return Fields("pair", input_field, target_field, "auto", data.encoding, preferred)
            unit = "file" if data.text_unit == "auto" and are_documents else data.text_unit
            return Fields("text", input_field, None, unit, data.encoding, preferred)

        if isinstance(place, str):
            pinned = manifest.entries.get(key)
            pinned = pinned[0] if isinstance(pinned, list) else None
            name = prepared_name(str(supply.tfds_name), data.tfds_dir, self._task, pinned)
            records = tfds_split(
                open_tfds(name, data.tfds_dir, self._task), place, fields_for(False)
            )
            sizes = stable_hash(*(block.size for block in records.blocks))
            manifest.pin(key, [name, place, len(records), sizes])
            return records
        listing = self._listing(place.patterns)
        names = listing.beside_training(split) if place.is_found else listing.files(split)
        held_out = self._given_for_others(split, names)
        # Where they are the same files, validation drops the records that are trained on.
        names = [name for name in names if name not in held_out] or names
        skip = data.skip_bad_rows or key in manifest.pinned  # Which refuses what it has lost.
        names = listing.readable(names, skip=skip)
        fields = fields_for(listing.are_documents(names))
        if self.pairs:
            names, fields = in_paired_folders(names, fields, data.text_unit, skip=skip)
        return manifest.files(key, Files(place.patterns, names), fields)


def _given(patterns: paths.PathLike | Iterable[paths.PathLike]) -> _Patterns:
    return _Patterns(
        tuple(map(str, patterns if isinstance(patterns, list | tuple) else [patterns]))
    )


def _identity(file: str) -> object:
    if not os.path.exists(file):  # It is in a bucket, or is a broken link.
        return file
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _validation_share(records: int, share: float | None) -> float:
    """Stored runs depend on this rule: another would move records between their splits."""
    if share is not None:
        return share
    if records < _FEWEST_TO_HOLD_OUT_FROM:
        return 0.0
    # 2%, moved toward 32 to 1,000 records. Below 0.1%, finding them would read too much.
    wanted = min(max(records // 50, 32), 1000)
    return min(max(wanted / records, 0.001), 0.1)
