"""The endless records of one task for one reader, preprocessed ahead of need."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Literal, Protocol

import seqio

from pegasus_jax.data.examples import CHUNK, Outcome, Preprocessor, foreign_outcomes
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.data.order import Cursor, ShuffledRecords
from pegasus_jax.data.split import Record
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.errors import UserError, require


class Feed(Protocol):
    def take(self) -> tuple[int, Outcome]:
        """The next record's position, and what became of it."""

    def recall(self, positions: Sequence[int]) -> dict[int, Outcome]:
        """Records taken before the saved state, again. Called once, before any `take`."""

    def state(self) -> Any: ...

    def close(self) -> None: ...


class SeekingFeed:
    """For our tasks: goes straight to its position."""

    def __init__(
        self,
        task: PegasusTask,
        split: str,
        seed: int,
        reader: tuple[int, int],
        state: Any,
        pool: Executor,
        chunks_ahead: int,
    ) -> None:
        self._split = task.source.open(split)
        size = len(self._split)
        require(size > 0, f"Task {task.name} has no records in {self._split.description}.")
        self._seed = stable_hash(seed, task.name)
        self._records = ShuffledRecords(self._split, self._seed)
        self._preprocess = Preprocessor(task)
        self._pool, self._chunks_ahead = pool, chunks_ahead
        # One cursor runs ahead with the reading. The other follows what was taken, and is saved.
        self._read, self._taken = Cursor(size, *reader, state), Cursor(size, *reader, state)
        self._chunks: collections.deque[Future[list[Outcome]]] = collections.deque()
        self._ready: collections.deque[Outcome] = collections.deque()

    def take(self) -> tuple[int, Outcome]:
        if not self._ready:
            while len(self._chunks) <= self._chunks_ahead:
                self._chunks.append(self._submit(list(itertools.islice(self._read, CHUNK))))
            self._ready.extend(self._chunks.popleft().result())
        return next(self._taken), self._ready.popleft()

    def recall(self, positions: Sequence[int]) -> dict[int, Outcome]:
        return dict(zip(positions, self._submit(positions).result(), strict=True))

    def state(self) -> Any:
        return self._taken.state()

    def close(self) -> None:
        self._records.close()

    def _submit(self, positions: Sequence[int]) -> Future[list[Outcome]]:
        records: list[Record | Literal["held_out"]] = [
            record if self._split.includes(record) else "held_out"
            for record in map(self._records.__getitem__, positions)
        ]
        seeds = [stable_hash(self._seed, position) for position in positions]
        return self._pool.submit(self._preprocess, records, seeds)


class ReplayingFeed:
    """For any other SeqIO task: reaches its position by making every earlier example again."""

    def __init__(
        self, task: seqio.Task, split: str, seed: int, reader: tuple[int, int], state: Any
    ) -> None:
        self._name = task.name
        self._restarts: int = state["restarts"] if state else 0
        self._taken: int = state["taken"] if state else 0
        self._outcomes: Iterator[Outcome] = foreign_outcomes(
            task,
            split,
            # Every reader takes the same seed: with different ones SeqIO's shards can overlap.
            seed=stable_hash(seed, task.name, self._restarts) % (1 << 30),
            shard_info=seqio.ShardInfo(*reader),
            shuffle=True,
            num_epochs=None,
        )

    def take(self) -> tuple[int, Outcome]:
        outcome = next(self._outcomes, None)
        if outcome is None:
            raise UserError(f"Task {self._name} gives this host no examples. Check its source.")
        self._taken += 1
        return self._taken - 1, outcome

    def recall(self, positions: Sequence[int]) -> dict[int, Outcome]:
        wanted = set(positions)
        earlier = enumerate(itertools.islice(self._outcomes, self._taken))
        return {position: outcome for position, outcome in earlier if position in wanted}

    def state(self) -> Any:
        return {"restarts": self._restarts, "taken": self._taken}

    def close(self) -> None:
        self._outcomes = iter(())
