"""One reader's endless training batches: tasks mixed and packed, with an exact position."""

import bisect
import collections
import itertools
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from pegasus_jax.data.fingerprints import fingerprint
from pegasus_jax.data.packing import Batch, BatchBuilder, Example, Layout, example_key
from pegasus_jax.data.seqio.bound import BoundTask, Counts, Feed, Outcome, Reader
from pegasus_jax.errors import UserError
from pegasus_jax.runtime.hashing import stable_hash, stable_uniform

log = logging.getLogger(__name__)

Position = dict[str, Any]  # JSON, and stored in checkpoints.

_MOST_RECORDS_WITHOUT_AN_EXAMPLE = 100_000
_RECORDS_OPEN_TOGETHER = 16  # So that one long document's windows do not fill a batch.
_BATCHES_GROUPED_TOGETHER = 16


class _Item(NamedTuple):
    """One of a record's examples. The first three fields find it again."""

    task: str
    position: int
    turn: int
    examples: Sequence[Example]
    document: int  # Its fingerprint.


class Stream:
    """Yields each batch with the position after it. A stream started there goes on the same."""

    def __init__(
        self,
        rates: Mapping[BoundTask, float],
        layout: Layout,
        seed: int,
        reader: Reader = (0, 1),
        saved: Sequence[Position] | None = None,
        kept_out: Collection[int] = (),
        unsupported: Collection[str] = (),
    ) -> None:
        """`saved` has a position for each reader of the earlier run, however many they were.

        `kept_out` has the fingerprints of documents to pass over, since validation uses them, and
        `unsupported` the keys of examples.
        """
        self.documents: list[int] = []  # The fingerprints of the last batch's.
        self._kept_out, self._unsupported = kept_out, unsupported
        self._layout, self._seed, self._reader = layout, seed, reader[0]
        self._tasks = {task.name: task for task in rates}
        if saved and len(saved) != reader[1]:
            saved = _redeal(saved, list(rates), reader[1])
        start: Position = {"draws": 0, "waiting": [], "open": [], "tasks": {}}
        position = saved[reader[0]] if saved else start

        threads = min(os.cpu_count() or 1, 16)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="preprocess")
        self._feeds: dict[str, Feed] = {}
        self._counts: dict[str, Counts] = {}
        for task in rates:
            own = position["tasks"].get(task.name, {"feed": None, "counts": {}})
            self._counts[task.name] = collections.Counter(own["counts"])
            self._feeds[task.name] = task.feed(seed, reader, own["feed"], self._pool, threads)
        self._names = list(self._feeds)
        self._rate_sums = list(itertools.accumulate(rates.values()))
        self._draws: int = position["draws"]
        self._grouped: int = position.get("grouped", 0)  # The batches grouped by length so far.
        # Examples that found no room in a batch, and records that have more examples to give.
        self._waiting, self._open = self._recall(position["waiting"], position["open"])

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> tuple[Batch, Position]:
        if self._layout.shorter_inputs:
            if self._grouped % _BATCHES_GROUPED_TOGETHER == 0:
                self._group_by_length()
            self._grouped += 1
        builder, misfits, self.documents = BatchBuilder(self._layout), [], []
        while not builder.is_done:
            item = self._next_example()
            if not builder.add(item.examples[item.turn]):
                misfits.append(item)
            elif not self._tasks[item.task].objectives:
                self.documents.append(item.document)
        self._waiting.extendleft(reversed(misfits))
        return builder.batch, self.position()

    def position(self) -> Position:
        return {
            "draws": self._draws,
            **({"grouped": self._grouped} if self._grouped else {}),
            "waiting": [item[:3] for item in self._waiting],
            "open": [item[:3] for item in self._open],
            "tasks": {
                name: {"feed": feed.state(), "counts": dict(self._counts[name])}
                for name, feed in self._feeds.items()
            },
        }

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for feed in self._feeds.values():
            feed.close()

    def _group_by_length(self) -> None:
        """Lines up the next batches. All readers give their short ones at the same steps."""
        rows = self._layout.rows
        items = [self._next_example() for _ in range(_BATCHES_GROUPED_TOGETHER * rows)]
        seen: collections.Counter[bytes] = collections.Counter()

        def copy_and_length(item: _Item) -> tuple[int, int]:
            """A small data set comes round several times, and its copies must not share a batch."""
            inputs = item.examples[item.turn].inputs
            seen[inputs.tobytes()] += 1
            return seen[inputs.tobytes()], len(inputs)

        items.sort(key=copy_and_length)
        ranks = range(_BATCHES_GROUPED_TOGETHER)
        for rank in sorted(ranks, key=lambda rank: stable_hash(self._seed, self._grouped, rank)):
            self._waiting.extendleft(items[rank * rows : (rank + 1) * rows])

    def _next_example(self) -> _Item:
        if self._waiting:
            return self._waiting.popleft()
        item = self._draw() if len(self._open) < _RECORDS_OPEN_TOGETHER else self._open.popleft()
        if item.turn + 1 < len(item.examples):
            self._open.append(item._replace(turn=item.turn + 1))
        return item

    def _draw(self) -> _Item:
        """Picks a task at the mixture's rates, and takes its next record that has an example."""
        point = stable_uniform(self._seed, "mixture", self._reader, self._draws)
        name = self._names[bisect.bisect_right(self._rate_sums, point * self._rate_sums[-1])]
        self._draws += 1
        for _ in range(_MOST_RECORDS_WITHOUT_AN_EXAMPLE):
            position, outcome = self._feeds[name].take()
            item = self._item(name, position, 0, outcome) if outcome.examples else None
            if item and item.document in self._kept_out:
                item, outcome = None, Outcome("held_out")
                self._counts[name]["in_validation"] += 1
            elif item and not item.examples:
                item, outcome = None, Outcome("held_out")
                self._counts[name]["unsupported"] += 1
            outcome.count(self._counts[name], self._tasks[name])
            if item:
                return item
        raise UserError(
            f"Task {name} gave no example in {_MOST_RECORDS_WITHOUT_AN_EXAMPLE:,} records in a "
            "row. See why with `pegasus-jax preview`."
        )

    def _item(self, task: str, position: int, turn: int, outcome: Outcome) -> _Item:
        examples = outcome.examples
        if self._unsupported:
            examples = [x for x in examples if example_key(*x[:2]) not in self._unsupported]
        if len(examples) > 1:
            order = sorted(range(len(examples)), key=lambda i: stable_hash(self._seed, position, i))
            examples = [examples[index] for index in order]
        document = fingerprint(self._tasks[task].document_of(outcome))
        return _Item(task, position, turn, examples, document)

    def _recall(self, *lists: list[Any]) -> list[collections.deque[_Item]]:
        outcomes = {
            name: feed.recall(sorted({key[1] for keys in lists for key in keys if key[0] == name}))
            for name, feed in self._feeds.items()
        }
        # A replayed task that is not deterministic may give other examples than it did before.
        return [
            collections.deque(
                self._item(task, position, turn, outcomes[task][position])
                for task, position, turn in keys
                if turn < len(outcomes[task][position].examples)
            )
            for keys in lists
        ]


def records_done(position: Position) -> float:
    """Those that were read, less the share whose examples still wait for a row."""
    counts = sum(total_counts([position]).values(), collections.Counter())
    waiting = {(task, at) for task, at, _ in (*position["waiting"], *position["open"])}
    used = counts["records"] - counts["held_out"] - counts["dropped"] - counts["bad_rows"]
    return counts["records"] * (1 - len(waiting) / max(used, 1))


def total_counts(positions: Sequence[Position]) -> dict[str, Counts]:
    totals: dict[str, Counts] = collections.defaultdict(collections.Counter)
    for position in positions:
        for name, task in position["tasks"].items():
            totals[name].update(task["counts"])
    return dict(totals)


def _redeal(saved: Sequence[Position], tasks: Sequence[BoundTask], readers: int) -> list[Position]:
    seekable = {task.name for task in tasks if task.seeks}
    draws = max(position["draws"] for position in saved)
    shared = {"draws": draws, "grouped": saved[0].get("grouped", 0)}
    positions: list[Position] = [shared | {"tasks": {}} for _ in range(readers)]
    for kind in ("waiting", "open"):
        keys = [key for position in saved for key in position[kind] if key[0] in seekable]
        for reader, position in enumerate(positions):
            position[kind] = keys[reader::readers]
    totals = total_counts(saved)
    for task in tasks:
        fate = "no record is skipped or repeated"
        if not task.seeks:
            fate = "it is not one of our tasks, so it starts a new epoch, in a new order"
        log.info("%s goes from %d readers to %d: %s.", task.name, len(saved), readers, fate)
        states = [position["tasks"][task.name]["feed"] for position in saved]
        for reader, state in enumerate(task.redeal(states, readers)):
            counts = {key: (n + reader) // readers for key, n in totals[task.name].items()}
            positions[reader]["tasks"][task.name] = {"feed": state, "counts": counts}
    return positions
