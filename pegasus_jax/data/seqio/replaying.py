"""Any other SeqIO task. It is read through its `get_dataset`, so a run resumes by replay."""

import contextlib
import itertools
import logging
import math
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from pegasus_jax.data.readers.index import heeding_a_stop
from pegasus_jax.data.readers.split import Record
from pegasus_jax.data.seqio.bound import BoundTask, Feed, Outcome, Reader, example_of
from pegasus_jax.data.seqio.vocabulary import lending
from pegasus_jax.errors import UserError, require
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import stable_hash
from pegasus_jax.text.ids import END_ID
from pegasus_jax.text.window import Input, Window, unusual

log = logging.getLogger(__name__)

FEWEST_RECORDS_BETWEEN = 4096  # Two snapshots.
MOST_SHARE_OF_TIME = 0.02  # That taking them may cost.
_DIGEST_BYTES = 4


class ReplayingTask(BoundTask):
    seeks = False

    def open(self) -> None:
        self._require(self.data.train_split)
        require(
            not any(objective.mlm_rate for objective in self.objectives),
            f"Masked tokens cannot be trained through the preprocessors of {self.name}. Set "
            "Objective.mlm_rate to 0, or register it with register_pretraining_task.",
        )

    def report(self, share: str) -> None:
        log.info("Task %s%s: read through its own tf.data pipeline.", self.name, share)

    def epoch_size(self) -> int | None:
        return self.task.num_input_examples(self.data.train_split)

    def records(self, split: str, seed: int | None = None) -> Iterator[Record]:
        raise UserError(
            f"The text of task {self.name} cannot be read without a vocabulary. Make one from "
            "its files with `pegasus-jax vocab --data FILE`, and pass it as --vocab."
        )

    def one_pass(self, split: str, *, shuffle: bool) -> Iterator[Outcome]:
        return self.outcomes(self.iterator(split, shuffle=shuffle, seed=0, num_epochs=1))

    def feed(self, seed: int, reader: Reader, state: Any, pool: Executor, ahead: int) -> Feed:
        return _ReplayingFeed(self, seed, reader, state or {"restarts": 0, "taken": 0})

    def redeal(self, states: list[Any], readers: int) -> list[Any]:
        return [{"restarts": states[0]["restarts"] + 1, "taken": 0}] * readers

    def _require(self, split: str) -> None:
        require(
            split in self.task.splits,
            f"Task {self.name} has no split {split!r}. Choose from: {', '.join(self.task.splits)}.",
        )

    def iterator(self, split: str, **options: Any) -> tf.data.NumpyIterator:
        self._require(split)
        options.update(use_cached=self.task.requires_caching, trim_output_features=False)
        saving = tf.data.Options()
        # A tokenizer counts as external state. `recall` notices any state that matters.
        saving.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        with self._running_its_code():
            dataset = self.task.get_dataset(self.data.sequence_length, split, **options)
            return dataset.with_options(saving).as_numpy_iterator()

    def outcomes(self, iterator: tf.data.NumpyIterator) -> Generator[Outcome, None, None]:
        vocabulary = self.vocabulary.resolve()
        # An objective lays out its own inputs.
        inputs = Window(vocabulary, self.data.input_length) if self.objectives else self.window
        windows = {"inputs": inputs, "targets": Window(vocabulary, self.data.target_length)}
        with self._running_its_code():
            for features in iterator:
                yield _outcome(features, windows)

    @contextlib.contextmanager
    def _running_its_code(self) -> Iterator[None]:
        try:
            with lending(self.vocabulary):
                yield
        except (ValueError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
            raise UserError(f"Task {self.name} failed. Check its definition. {error}") from error


class _ReplayingFeed:
    def __init__(self, task: ReplayingTask, seed: int, reader: Reader, state: Any) -> None:
        self._task, self._name, self._reader = task, task.name, reader
        self._restarts, self._taken = state["restarts"], state["taken"]
        self._digest = state.get("digest", 0)  # Of all the records taken.
        # Every reader takes the same seed: with different ones SeqIO's shards can overlap.
        self._seed = stable_hash(seed, task.name, self._restarts) % (1 << 30)
        cache, key = task.settings.manifest.cache, stable_hash(self._seed, *reader)
        self._snapshots = _Snapshots(cache, key, task.name) if cache else None
        self._begin()

    def _begin(self) -> None:
        task, shard = self._task, seqio.ShardInfo(*self._reader)
        self._iterator = task.iterator(
            task.data.train_split, shuffle=True, seed=self._seed, shard_info=shard, num_epochs=None
        )
        self._outcomes = task.outcomes(self._iterator)

    def take(self) -> tuple[int, Outcome]:
        outcome = next(self._outcomes, None)
        if outcome is None:
            raise UserError(f"Task {self._name} gives this host no examples. Check its source.")
        self._taken, self._digest = self._taken + 1, _digest_with(outcome, self._digest)
        if self._snapshots:
            self._snapshots.take_if_due(self._iterator, self._taken, self._digest)
        return self._taken - 1, outcome

    def recall(self, positions: Sequence[int]) -> dict[int, Outcome]:
        if self._snapshots:
            saved, earliest = self._digest, min(positions, default=self._taken)
            with contextlib.suppress(tf.errors.OpError, FileNotFoundError, UserError):
                start, digest = self._snapshots.restore(self._iterator, earliest)
                found = self._replay(set(positions), start, digest)
                if not start or self._digest == saved:
                    return found
            log.warning("Task %s is not where it was saved, so it is replayed whole.", self._name)
            self.close()
            self._begin()
        return self._replay(set(positions), 0, 0)

    def _replay(self, wanted: set[int], start: int, digest: int) -> dict[int, Outcome]:
        found, self._digest = {}, digest
        earlier = heeding_a_stop(itertools.islice(self._outcomes, self._taken - start))
        for position, outcome in enumerate(earlier, start):
            self._digest = _digest_with(outcome, self._digest)
            if position in wanted:
                found[position] = outcome
        return found

    def state(self) -> Any:
        return {"restarts": self._restarts, "taken": self._taken, "digest": self._digest}

    def close(self) -> None:
        self._outcomes.close()


class _Snapshots:
    """Saved states of a tf.data iterator, so that a replay need not begin at the first record.

    They are megabytes a host, so they stay out of checkpoints. Without them a resume is slower.
    """

    def __init__(self, folder: paths.Path, key: int, task: str) -> None:
        self._folder, self._prefix, self._task = folder, f"replay-{key:016x}-", task
        names = (name.removeprefix(self._prefix) for name in paths.names_in(folder))
        self._positions = sorted(
            int(name) for name in names if name.isdecimal() and paths.exists(self._file(int(name)))
        )
        self._next_at = 0.0

    def restore(self, iterator: tf.data.NumpyIterator, before: int) -> tuple[int, int]:
        """Moves it toward that position. Returns where it stands, and the digest up to there.

        It stops well short, since only records from beyond its buffers show that it is right.
        """
        latest = before - FEWEST_RECORDS_BETWEEN
        if not (position := max((each for each in self._positions if each <= latest), default=0)):
            return 0, 0
        try:
            content = paths.read_bytes(self._file(position))
        except PermissionError:  # Another user began the run.
            return 0, 0
        iterator.restore(tf.constant(content[_DIGEST_BYTES:]))
        return position, int.from_bytes(content[:_DIGEST_BYTES])

    def take_if_due(self, iterator: tf.data.NumpyIterator, position: int, digest: int) -> None:
        if position % FEWEST_RECORDS_BETWEEN or (started := time.monotonic()) < self._next_at:
            return
        try:
            state = iterator.save().numpy()
        except tf.errors.OpError as error:
            self._next_at = math.inf
            log.warning(
                "Task %s cannot save its place, so a resume replays all that it has read, which "
                "takes longer the further the run is. Read its data from files or tensors, not "
                "from a Python generator. TensorFlow says: %s",
                *(self._task, error.message.rpartition("}} ")[2]),
            )
            return
        with contextlib.suppress(OSError):  # Saving a checkpoint will report the storage's trouble.
            paths.make_folder(self._folder)
            # It holds the shuffle buffer's text, and who may read that task's files is not known.
            content = digest.to_bytes(_DIGEST_BYTES) + state
            paths.write_bytes(self._file(position), content, mode=paths.PRIVATE)
            self._thin_out(position)
        self._next_at = started + (time.monotonic() - started) / MOST_SHARE_OF_TIME

    def _thin_out(self, now: int) -> None:
        """Keeps one for each doubling of age, since the last checkpoint may be of any age."""
        earlier = [each for each in self._positions if each < now]
        kept = {(now - each).bit_length(): each for each in reversed(earlier)}.values()
        for position in set(self._positions) - {*kept, now}:
            self._file(position).unlink(missing_ok=True)
        self._positions = sorted([*kept, now])

    def _file(self, position: int) -> paths.Path:
        return self._folder / f"{self._prefix}{position}"


def _digest_with(outcome: Outcome, digest: int) -> int:
    sides = (ids for example in outcome.examples for ids in (example.inputs, example.targets))
    return zlib.crc32(b"".join(ids.tobytes() for ids in sides), digest)


def _outcome(features: dict[str, Any], windows: dict[str, Window]) -> Outcome:
    ids = {key: _without_end(features[key]) for key in windows}
    if not all(map(len, ids.values())):
        return Outcome(features)
    inputs, targets = (
        _fitted(ids[key], features.get(f"{key}_pretokenized"), windows[key]) for key in windows
    )
    return Outcome(features, [example_of(inputs, targets)])


def _fitted(ids: np.ndarray, text: Any, window: Window) -> Input:
    """The task may have trimmed the ids already, so a full row is cut unless its text fits."""
    full, encode = window.length - 1, window.vocabulary.encode
    whole = text.decode(errors="replace") if isinstance(text, bytes) else None
    may_condense = window.long_documents == "whole" and len(ids) >= full
    # The window takes the text, unless the task has altered its tokens.
    needs_text = may_condense or unusual(window.prefix, window.side)
    if needs_text and whole is not None and encode(whole)[:full] == ids[:full].tolist():
        return window.inputs([whole])[0]
    fitted = window.input_of_ids(ids)
    if fitted.is_cut or fitted.is_condensed or len(ids) != full:
        return fitted
    if whole is None:
        return Input(fitted.ids, is_cut=True)
    # Most cut rows end otherwise than their text, which is known without encoding it all.
    ends_alike = encode(whole[-100:])[-1:] == [ids[-1]]
    return Input(fitted.ids, not ends_alike or len(encode(whole)) > len(ids))


def _without_end(ids: np.ndarray) -> np.ndarray:
    return ids[:-1] if len(ids) and ids[-1] == END_ID else ids
