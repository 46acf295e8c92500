"""One reader's endless training batches: tasks mixed and packed, with an exact position."""

import bisect
import collections
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import seqio

from pegasus_jax.data import settings
from pegasus_jax.data.examples import Counts
from pegasus_jax.data.feeds import Feed, ReplayingFeed, SeekingFeed
from pegasus_jax.data.hashing import stable_uniform
from pegasus_jax.data.order import redeal
from pegasus_jax.data.packing import Batch, BatchBuilder, Example, Layout
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.errors import UserError

log = logging.getLogger(__name__)

Position = dict[str, Any]  # JSON, and stored in checkpoints.
ExampleKey = tuple[str, int, int]  # Task, position of the record, index among its examples.

_MOST_RECORDS_WITHOUT_AN_EXAMPLE = 100_000


class Stream:
    """Yields each batch with the position after it. A stream started there goes on the same."""

    def __init__(
        self,
        rates: Mapping[seqio.Task, float],
        layout: Layout,
        seed: int,
        reader: tuple[int, int] = (0, 1),
        saved: Sequence[Position] | None = None,
    ) -> None:
        """`saved` has a position for each reader of the earlier run, however many they were."""
        data = settings.current().data
        self._layout, self._seed, self._reader = layout, seed, reader[0]
        self._skip_bad_rows = data.skip_bad_rows
        if saved and len(saved) != reader[1]:
            saved = _redeal(saved, list(rates), reader[1])
        position: Position = saved[reader[0]] if saved else {"draws": 0, "waiting": [], "tasks": {}}

        threads = min(os.cpu_count() or 1, 8)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="preprocess")
        self._feeds: dict[str, Feed] = {}
        self._counts: dict[str, Counts] = {}
        for task in rates:
            own = position["tasks"].get(task.name, {"feed": None, "counts": {}})
            start = (data.train_split, seed, reader, own["feed"])
            self._counts[task.name] = collections.Counter(own["counts"])
            self._feeds[task.name] = (
                SeekingFeed(task, *start, self._pool, threads)
                if isinstance(task, PegasusTask)
                else ReplayingFeed(task, *start)
            )
        self._names = list(self._feeds)
        self._rate_sums = list(itertools.accumulate(rates.values()))
        self._draws: int = position["draws"]
        self._waiting = self._recall([tuple(key) for key in position["waiting"]])

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> tuple[Batch, Position]:
        builder, misfits = BatchBuilder(self._layout), []
        while not builder.is_done:
            if not self._waiting:
                self._draw()
            key, example = self._waiting.popleft()
            if not builder.add(example):
                misfits.append((key, example))
        self._waiting.extendleft(reversed(misfits))
        return builder.batch, self.position()

    def position(self) -> Position:
        return {
            "draws": self._draws,
            "waiting": [key for key, _ in self._waiting],
            "tasks": {
                name: {"feed": feed.state(), "counts": dict(self._counts[name])}
                for name, feed in self._feeds.items()
            },
        }

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for feed in self._feeds.values():
            feed.close()

    def _draw(self) -> None:
        """Picks a task at the mixture's rates; queues the examples of its next usable record."""
        point = stable_uniform(self._seed, "mixture", self._reader, self._draws)
        name = self._names[bisect.bisect_right(self._rate_sums, point * self._rate_sums[-1])]
        self._draws += 1
        for _ in range(_MOST_RECORDS_WITHOUT_AN_EXAMPLE):
            position, outcome = self._feeds[name].take()
            outcome.count(self._counts[name], self._skip_bad_rows)
            for index, example in enumerate(outcome.examples):
                self._waiting.append(((name, position, index), example))
            if self._waiting:
                return
        raise UserError(
            f"Task {name} gave no example in {_MOST_RECORDS_WITHOUT_AN_EXAMPLE:,} records in a "
            "row. See why with `pegasus-jax preview`."
        )

    def _recall(self, keys: list[ExampleKey]) -> collections.deque[tuple[ExampleKey, Example]]:
        outcomes = {
            name: feed.recall(sorted({position for task, position, _ in keys if task == name}))
            for name, feed in self._feeds.items()
        }
        return collections.deque(
            ((task, position, index), example)
            for task, position, index in keys
            if position in outcomes[task]
            for example in outcomes[task][position].examples[index : index + 1]
        )


def total_counts(positions: Sequence[Position]) -> dict[str, Counts]:
    totals: dict[str, Counts] = collections.defaultdict(collections.Counter)
    for position in positions:
        for name, task in position["tasks"].items():
            totals[name].update(task["counts"])
    return dict(totals)


def _redeal(saved: Sequence[Position], tasks: Sequence[seqio.Task], readers: int) -> list[Position]:
    seekable = {task.name for task in tasks if isinstance(task, PegasusTask)}
    waiting = [key for position in saved for key in position["waiting"] if key[0] in seekable]
    draws = max(position["draws"] for position in saved)
    positions: list[Position] = [
        {"draws": draws, "waiting": waiting[reader::readers], "tasks": {}}
        for reader in range(readers)
    ]
    totals = total_counts(saved)
    for task in tasks:
        states = [position["tasks"][task.name]["feed"] for position in saved]
        if task.name in seekable:
            records = len(task.source.open(settings.current().data.train_split))
            states = redeal(states, records, readers)
            fate = "no record is skipped or repeated"
        else:
            states = [{"restarts": states[0]["restarts"] + 1, "taken": 0}] * readers
            fate = "it is not one of our tasks, so it starts a new epoch, in a new order"
        log.info("%s goes from %d readers to %d: %s.", task.name, len(saved), readers, fate)
        for reader, state in enumerate(states):
            counts = {key: (n + reader) // readers for key, n in totals[task.name].items()}
            positions[reader]["tasks"][task.name] = {"feed": state, "counts": counts}
    return positions
