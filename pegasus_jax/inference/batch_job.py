"""`summarize --out`: any number of rows, into one file, through any number of interruptions."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from pegasus_jax.checkpoints.checkpoint import Checkpoint
from pegasus_jax.data.readers import Fields, Row
from pegasus_jax.data.readers.fields import whole_characters
from pegasus_jax.data.readers.reading import KeptFields
from pegasus_jax.errors import require
from pegasus_jax.inference.archive import Archive, find_files
from pegasus_jax.inference.checker import Checker
from pegasus_jax.inference.grouping import Grouping
from pegasus_jax.inference.job_folder import JobFolder
from pegasus_jax.inference.outputs import writer_for
from pegasus_jax.inference.resuming import summarize_rest
from pegasus_jax.inference.writer import Candidate, Result, Writer
from pegasus_jax.metrics.support import CheckedSentence
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.store.guard import require_outside
from pegasus_jax.store.origin import Origin
from pegasus_jax.text.window import Document, Input

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class BatchJob:
    inputs: Sequence[str]
    fields: Fields
    out: paths.Path
    keep: Sequence[str]  # Each FIELD, or NAME=FIELD.
    skip_bad_rows: bool
    n_best: int | None
    grouping: Grouping | None = None
    is_checked: bool = False

    def __post_init__(self) -> None:
        writer_for(self.out)
        names = [*self.kept_names, *self.own_columns]
        for name, field in zip(self.kept_names, self.kept_fields.keep, strict=True):
            require(bool(name and field), "--keep has an empty name. Write it as in id,url.")
            require(
                names.count(name) == 1,
                f"The output would have two fields named {name!r}. Give the kept one another "
                f"name, as in --keep original_{name}={field}.",
            )

    @property
    def kept_names(self) -> list[str]:
        return [each.partition("=")[0].strip() for each in self.keep]

    @property
    def kept_fields(self) -> KeptFields:
        keep = tuple(each.split("=", 1)[-1].strip() for each in self.keep)
        return KeptFields(**vars(self.fields), keep=keep)

    @functools.cached_property
    def own_columns(self) -> dict[str, Any]:
        candidate = vars(Candidate("", 0.0, False))
        columns = candidate | {"truncated": False}
        columns |= {"n_best": [candidate]} if self.n_best else {}
        if self.is_checked:
            columns |= {"support": 0.0, "sentences": [vars(CheckedSentence("", 0.0, "", False))]}
        return columns | ({"error": ""} if self.skip_bad_rows else {})

    def check_out(self) -> None:
        require_outside(self.out.parent, [self.out.name], self.inputs)
        JobFolder(self.out).check_ours()


def run_batch_job(
    job: BatchJob,
    checkpoint: Checkpoint,
    load_writer: Callable[[], Writer],
    checker: Checker | None = None,
) -> dict[str, Any]:
    """All hosts must call it, and only the first reads and writes. Returns the counts."""
    folder = JobFolder(job.out)
    archive: Archive  # The first host's.
    documents: list[Document] = []  # Of the group that is being summarized.

    def read() -> dict[str, Any]:
        nonlocal archive
        files = find_files(job.inputs)
        job.check_out()
        folder.lease.acquire()
        archive = Archive(files, job.kept_fields, job.skip_bad_rows, job.grouping)
        return archive.counts

    def begin() -> int | None:
        settings: dict[str, Any] = {"skip_bad_rows": job.skip_bad_rows, "n_best": job.n_best}
        settings |= {"keep": ",".join(job.keep), "input_length": writer.input_length}
        settings |= {"dtype": writer.dtype, **vars(writer.decoding), **writer.rules}
        settings |= {"grouping": vars(job.grouping)} if job.grouping else {}
        settings |= {"checker": checker.digest} if checker else {}
        if writer.window.long_documents == "whole" or job.grouping or checker:
            settings["language"] = writer.window.language  # Which finds the sentences.
        origin = Origin(checkpoint.digest, archive.digest, settings)
        return folder.begin(origin, checkpoint, archive.narrowest_mode(job.out.parent))

    def ids_from(start: int) -> Iterator[Input]:
        # A bad row goes through as an empty document, and so keeps its number.
        for row, _ in itertools.islice(archive.rows(), start, None):
            documents.append(row.values if isinstance(row, Row) else "")
            yield writer.document_ids(documents[-1])

    def save(results: list[Result]) -> None:
        rows = list(map(dataclasses.asdict, results))
        if checker:
            pairs = zip(documents[-len(rows) :], (each.summary for each in results), strict=False)
            checks = checker.checks(pairs, writer.window.language)
            rows = [row | dataclasses.asdict(x) for row, x in zip(rows, checks, strict=True)]
        documents.clear()
        if hosts.is_first():
            folder.save([{k: x for k, x in row.items() if k in job.own_columns} for row in rows])

    def output_rows() -> Iterator[list[Any]]:
        """The kept values come from the input again, since the journal's JSON would lose types."""
        for (row, kept), result in zip(archive.rows(), folder.saved_rows(), strict=True):
            values = result if isinstance(row, Row) else {"error": whole_characters(row.message)}
            yield [*kept, *map(values.get, job.own_columns)]

    def write(file: IO[bytes]) -> None:
        writer_for(job.out)(dict.fromkeys(job.kept_names) | job.own_columns, output_rows(), file)

    try:
        counts, writer = hosts.from_first(read), load_writer()
        writer.go_on_from(lambda: folder.earlier_origin(checkpoint))
        done, total = hosts.from_first(begin), counts["rows"]
        if done is None:
            log.info(f"{job.out} is finished already.")
        else:
            log.info(f"{done:,} of {total:,} rows are done. Progress is saved in {folder.path}.")
            summarize_rest(writer, ids_from, done, total, save, folder.journal)
            hosts.from_first(lambda: folder.finish(write))
            log.info(f"Wrote {total:,} rows to {job.out}.")
        hosts.from_first(folder.weights.release)
    finally:
        folder.lease.release()
    if counts["bad_rows"] and hosts.is_first():
        log.warning(f"{counts['bad_rows']:,} bad rows have no summary. Their `error` says why.")
    return counts
