"""The SeqIO source of our tasks: files or TFDS, whichever the run's settings say."""

import contextlib
import dataclasses
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from pegasus_jax import paths
from pegasus_jax.data import settings
from pegasus_jax.data.bad_rows import good_rows
from pegasus_jax.data.config import TFDS_PREFIX, Location
from pegasus_jax.data.files import Fields
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.data.order import one_shuffled_pass
from pegasus_jax.data.split import Split
from pegasus_jax.data.tfds_split import open_tfds, tfds_split
from pegasus_jax.errors import require, suggest

# TensorFlow only reads data here. It must not take memory on the accelerators from JAX.
with contextlib.suppress(RuntimeError):  # Too late if the calling program has used them already.
    for _kind in ("GPU", "TPU"):
        tf.config.set_visible_devices([], _kind)

_FEWEST_TO_HOLD_OUT_FROM = 100


@dataclasses.dataclass(frozen=True)
class Origin:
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

    def __init__(self, task: str, origin: Origin, *, pairs: bool) -> None:
        super().__init__(splits=(), performs_internal_shuffling=True)
        self._task, self.registered_origin, self.pairs = task, origin, pairs
        self.keys = ("inputs", "targets") if pairs else ("text",)

    @property
    def splits(self) -> Sequence[str]:
        """Without slices such as train[:100], whose names SeqIO's cache would take for globs."""
        names = list(self._places(self.origin()))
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
        records = self.open(split)
        if shard_info:
            # Shards are cut before shuffling, so they are disjoint whatever their seeds.
            size, index, count = len(records), shard_info.index, shard_info.num_shards
            records = records.between(index * size // count, (index + 1) * size // count)
        skip_bad_rows = settings.current().data.skip_bad_rows
        seed = random.getrandbits(32) if seed is None else seed
        epochs = itertools.count()

        def examples() -> Iterator[dict[str, str]]:
            order = stable_hash(seed, self._task, next(epochs))
            stream = one_shuffled_pass(records, order) if shuffle else records.in_order()
            for row in good_rows(stream, skip_bad_rows):
                yield dict(zip(self.keys, map(str.strip, row.values), strict=True))

        signature = {key: tf.TensorSpec((), tf.string) for key in self.keys}
        return tf.data.Dataset.from_generator(examples, output_signature=signature)

    def open(self, split: str) -> Split:
        """The records of a split. `train[:N]` is the first N of train."""
        origin = self.origin()
        places = self._places(origin)
        name, first = re.fullmatch(r"(?s)(.*?)(?:\[:(\d+)\])?", split).groups()  # type: ignore[union-attr]
        holds_out = "train" in places and "validation" not in places
        is_held_out = holds_out and name == "validation"
        stored = "train" if is_held_out else name
        require(
            stored in places,
            f"Task {self._task} has no split {name!r}. {suggest(name, self.splits)}",
        )
        records = self._open_place(origin, stored, places[stored])
        if holds_out and stored == "train":
            records = dataclasses.replace(
                records, validation_share=_validation_share(len(records)), is_held_out=is_held_out
            )
        return records.first(int(first)) if first else records

    def origin(self) -> Origin:
        """The registered origin, unless the run names other data or fields for this task."""
        data, registered = settings.current().data, self.registered_origin
        location = (data.task == self._task and data.files) or data.sources.get(self._task)
        origin = Origin(location) if location else registered
        if bool(origin.tfds_name) == bool(registered.tfds_name):
            origin = dataclasses.replace(
                origin, input_field=registered.input_field, target_field=registered.target_field
            )
        return origin

    def _places(self, origin: Origin) -> dict[str, str | list[str]]:
        """By split: a TFDS split, or a list of file patterns."""
        data = settings.current().data
        places: dict[str, str | list[str]]
        if origin.tfds_splits:
            places = dict(origin.tfds_splits)
        elif origin.tfds_name:
            splits = open_tfds(origin.tfds_name, data.tfds_dir, self._task).info.splits
            places = {name: name for name in splits}
        elif isinstance(origin.location, dict):
            places = {name: _as_list(patterns) for name, patterns in origin.location.items()}
        else:
            places = {"train": _as_list(origin.location)}
        if data.validation_files:
            places["validation"] = _as_list(data.validation_files)
        return places

    def _open_place(self, origin: Origin, split: str, place: str | list[str]) -> Split:
        current, key = settings.current(), f"{self._task}/{split}"
        data, is_tfds = current.data, isinstance(place, str)
        named = (data.input_field, data.target_field)
        own = (origin.input_field, origin.target_field)
        if is_tfds and origin == self.registered_origin:
            input_field, target_field = own  # The flags are meant for the user's files.
        elif origin.tfds_name and not is_tfds:
            input_field, target_field = named
        else:
            input_field, target_field = named[0] or own[0], named[1] or own[1]

        def fields_for(files: int) -> Fields:
            if self.pairs:
                return Fields.pair(input_field, target_field)
            is_many = files > 1 or (files == 1 and paths.names_in(paths.as_path(place[0])))
            unit = "file" if data.text_unit == "auto" and is_many else data.text_unit
            return Fields.text(input_field, unit)

        if isinstance(place, str):
            builder = open_tfds(str(origin.tfds_name), data.tfds_dir, self._task)
            records = tfds_split(builder, place, fields_for(0))
            sizes = stable_hash(*(block.size for block in records.blocks))
            current.manifest.pin(key, [origin.tfds_name, place, len(records), sizes])
            return records
        return current.manifest.files(key, place, fields_for)


def _as_list(patterns: paths.PathLike | Iterable[paths.PathLike]) -> list[str]:
    return (
        [str(each) for each in patterns] if isinstance(patterns, list | tuple) else [str(patterns)]
    )


def _validation_share(records: int) -> float:
    """Stored runs depend on this rule: another would move records between their splits."""
    share = settings.current().data.validation_share
    if share is not None:
        return share
    if records < _FEWEST_TO_HOLD_OUT_FROM:
        return 0.0
    # 2%, moved toward 32 to 1,000 records. Below 0.1%, finding them would read too much.
    wanted = min(max(records // 50, 32), 1000)
    return min(max(wanted / records, 0.001), 0.1)
