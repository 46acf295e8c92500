"""Scores predictions that are saved already, by `evaluate` or by anything else."""

import logging
from collections.abc import Iterator

from pegasus_jax import paths
from pegasus_jax.data.bad_rows import good_rows
from pegasus_jax.data.files import Fields, Row, read_file
from pegasus_jax.data.files.index import is_pipe
from pegasus_jax.errors import UserError, require
from pegasus_jax.evaluation import results
from pegasus_jax.evaluation.results import Prediction
from pegasus_jax.evaluation.scores import Scored, score_rows

log = logging.getLogger(__name__)


def score_file(name: paths.PathLike, language: str | None = None) -> Scored:
    """An evaluation's folder, or its predictions.jsonl, is scored as that evaluation was."""
    path = paths.as_path(name)
    folder = path.parent if path.name == results.PREDICTIONS else path
    setup = results.read_setup(folder) if results.SETUP in paths.names_in(folder) else None
    language = language or (setup.language if setup else "en")
    if setup:
        rows, path = results.read_predictions(folder), folder / results.PREDICTIONS
        if rows and results.digest_rows(rows) == setup.rows:
            return score_rows(rows, language, setup)
        if rows is not None and len(rows) < setup.examples:
            progress = (
                f"{path} has {len(rows):,} of its {setup.examples:,} rows. If the evaluation is "
                "unfinished, the same `evaluate` command finishes it."
            )
            require(bool(rows), progress)
            log.warning("%s", progress)
            return score_rows(rows, language)
        log.warning("%s was edited, so it is scored as any other file is.", path)
    texts = [row for file in paths.expand([path if setup else name]) for row in _read(file)]
    require(bool(texts), f"{name} has no rows. Give it a prediction and a reference in each.")
    rows = [Prediction(index, *row) for index, row in enumerate(texts)]
    if 0 < (lacking := sum(row.document is None for row in rows)) < len(rows):
        log.warning(
            "%d of %d rows have no document, so copying and the lead baseline are left out.",
            *(lacking, len(rows)),
        )
    return score_rows(rows, language)


def _read(file: paths.Path) -> Iterator[tuple[str, str, str | None]]:
    pairs = [row.values for row in good_rows(read_file(file, Fields.scored()), skip=None)]
    for pair, document in zip(pairs, _documents(file) or [None] * len(pairs), strict=True):
        yield pair[0], pair[1], document


def _documents(file: paths.Path) -> list[str | None]:
    """The field is optional, so it takes a second reading, which a pipe does not allow."""
    if is_pipe(file):
        return []
    try:
        records = list(read_file(file, Fields.pair("reference", "document")))
    except UserError:  # The file was readable a moment ago, so it lacks the field.
        return []
    return [record.values[1] if isinstance(record, Row) else None for record in records]
