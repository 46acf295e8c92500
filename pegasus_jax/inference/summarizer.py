"""Text in, summaries out."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pegasus_jax.decoding.config import require_settings
from pegasus_jax.errors import require
from pegasus_jax.inference.writer import Result, Writer
from pegasus_jax.loading.opening import open_on_all_hosts
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.text.ids import END_ID
from pegasus_jax.text.window import (
    Document,
    LongDocuments,
    report_prefix,
    require_list,
    require_pairs,
)


class Summarizer:
    """Summarizes with a checkpoint's model and vocabulary.

    `settings` are those of gin's Decoding section, such as beam_size and max_length. Those left
    out are the checkpoint's, as is the prefix. On several hosts all make the same calls, and all
    get the summaries of the first host's documents.
    """

    def __init__(
        self,
        checkpoint: paths.PathLike,
        *,
        n_best: int = 1,
        input_length: int | None = None,
        prefix: str | None = None,
        long_documents: LongDocuments | None = None,
        batch_size: int = 16,
        **settings: Any,
    ) -> None:
        require_settings(settings)
        hosts.connect()
        source, self._given = open_on_all_hosts(checkpoint), _given(settings)
        reading = {"input_length": input_length, "prefix": prefix, "long_documents": long_documents}
        self._writer = Writer(
            source, self._given, n_best=n_best, reading=_given(reading), batch_size=batch_size
        )
        report_prefix(self._writer.window.prefix)

    def summarize(self, documents: Iterable[Document], **settings: Any) -> list[str]:
        """A summary for each document, in order. That of an empty document is empty.

        A list in place of a document holds several sources, which get one summary.
        """
        return [result.summary for result in self.results(documents, **settings)]

    def results(
        self, documents: Iterable[Document], *, n_best: int | None = None, **settings: Any
    ) -> Iterator[Result]:
        """Reads the documents a few at a time, and yields summaries, scores and what was cut.

        `n_best` and `settings` replace the Summarizer's own for this call.
        """
        require_list(documents, "documents")
        writer, given = self._writer, _given(settings)
        n_best = writer.n_best if n_best is None else n_best
        shared = {"settings": sorted(given.items()), "n_best": n_best}
        hosts.require_agreement(shared, "Give all the same.")
        decoding = writer.decoding.under(self._given | given).override(given)
        gives_way = "min_length" not in self._given | given
        return writer.results(documents, writer.settings(decoding, n_best, gives_way=gives_way))

    def log_likelihood(
        self, documents: Iterable[Document], summaries: Iterable[str]
    ) -> list[float]:
        """For each pair, the summed natural logs of the summary's tokens, the end one included."""
        writer = self._writer
        pairs = hosts.from_first(lambda: _encode_pairs(writer, documents, summaries))
        writer.report_long(len(pairs), sum(x[2] for x in pairs), sum(x[3] for x in pairs))
        return writer.log_likelihood_ids(
            [(np.array(one), np.array(other)) for one, other, *_ in pairs]
        )


def _encode_pairs(
    writer: Writer, documents: Iterable[Document], summaries: Iterable[str]
) -> list[Any]:
    pairs, empty = [], [*writer.vocabulary.ids.opening, END_ID]  # No text gives no opening id.
    for number, (document, summary) in enumerate(require_pairs(documents, summaries), 1):
        inputs = writer.document_ids(document)
        targets = writer.vocabulary.encode(summary.strip())
        require(
            len(targets) < writer.longest_summary,
            f"Summary {number} has {len(targets) + 1:,} tokens, and this model takes "
            f"{writer.longest_summary:,}. Shorten it.",
        )
        ids = empty if inputs.is_empty else inputs.ids.tolist()
        target = [*targets, END_ID] if targets else empty
        pairs.append([ids, target, inputs.is_cut, inputs.is_condensed])
    return pairs


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
