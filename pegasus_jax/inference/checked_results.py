"""Summaries with their checks, as the documents arrive."""

import itertools
from collections.abc import Iterable, Iterator

from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.writer import Pause, Result, Writer
from pegasus_jax.metrics.support import Check
from pegasus_jax.runtime import hosts
from pegasus_jax.text.window import Document


def checked_results(
    writer: Writer, checker: Checker | None, documents: Iterable[Document | Pause]
) -> Iterator[tuple[Result, Check | None]]:
    """Each group that the writer takes is checked as one."""
    waiting: list[Document] = []

    def noted() -> Iterator[Document | Pause]:
        for each in documents:
            waiting.extend([each] if checker and not isinstance(each, Pause) else [])
            yield each

    for result in (results := writer.results(noted())):
        if not checker:
            yield result, None
            continue
        group = [result, *itertools.islice(results, hosts.from_first(lambda: len(waiting)) - 1)]
        pairs = zip(waiting, (each.summary for each in group), strict=False)
        yield from zip(group, list(checker.checks(pairs, writer.window.language)), strict=True)
        waiting.clear()
