"""How `summarize --out` and `evaluate` go through their rows, from where an earlier start ended."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from pegasus_jax.decoding.shapes import USUAL_INPUT_ROW, affordable_rows
from pegasus_jax.inference.countdown import Countdown, heed_a_stop
from pegasus_jax.inference.writer import MOST_BATCHES, Result, Writer
from pegasus_jax.runtime import heartbeat, hosts, stop
from pegasus_jax.store.journal import Journal
from pegasus_jax.text.window import Input


def summarize_rest(
    writer: Writer,
    ids_from: Callable[[int], Iterator[Input]],
    done: int,
    total: int,
    save: Callable[[list[Result]], None],
    journal: Journal | None,
) -> None:
    """Gives `save` the results of the rows from `done` on, a group at a time, on every host.

    `ids_from` gives the documents from a row on, and only the first host calls it. Rounding can
    depend on a document's companions, so a group that was saved in part is decoded again whole.
    However it ends, what `save` has added to the `journal` is written.
    """
    every = fixed_groups(total, writer.rows, writer.input_length)
    groups = [group for group in every if group.stop > done]
    if not groups:
        return

    def inputs() -> Iterator[list[Input]]:
        ids = ids_from(groups[0].start)
        yield from (list(itertools.islice(ids, len(group))) for group in groups)

    def after_batch(count: int) -> None:
        progress.add(count)
        heartbeat.beat(done)
        heed_a_stop(f"Stopped with {done:,} of {total:,} documents done.")

    heartbeat.beat(done)
    results = writer.stream_ids(inputs(), after_batch)
    progress = Countdown(groups[0].start, total, "documents")
    try:
        with stop.listening(), contextlib.closing(results), progress.bar:
            for group in groups:
                new = list(itertools.islice(results, len(group)))[done - group.start :]
                hosts.together(lambda: save(new))  # noqa: B023
                heartbeat.beat(done := group.stop)
    finally:
        if journal:
            journal.flush()


def fixed_groups(total: int, batch_size: int, input_length: int) -> Iterator[range]:
    """The row numbers of groups that double from one batch to 16, or to fewer of long documents.

    The last takes up any rest that is less than a batch. Alone, that would get a smaller batch
    from a new decoder than from one that has been at work, and so other rounding.
    """
    start, batches = 0, 1
    most = affordable_rows(max(input_length, USUAL_INPUT_ROW), MOST_BATCHES, 1)
    while start < total:
        stop = start + batches * batch_size
        stop = total if total - stop < batch_size else stop
        yield range(start, stop)
        start, batches = stop, min(2 * batches, most)
