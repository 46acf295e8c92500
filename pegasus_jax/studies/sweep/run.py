"""A whole sweep, in its work directory."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence

from pegasus_jax import paths
from pegasus_jax.errors import UserError, require
from pegasus_jax.studies.sweep import plots, tables
from pegasus_jax.studies.sweep.cells import Cell
from pegasus_jax.studies.sweep.rows import Row, Tabulator
from pegasus_jax.studies.sweep.schedule import Outcome, Scheduler
from pegasus_jax.studies.sweep.stages import Stage
from pegasus_jax.studies.sweep.study import Study
from pegasus_jax.training.lease import Lease

FORMAT = 1
_MARKER, MARKDOWN, _CSV = "sweep.json", "results.md", "results.csv"


def check_workdir(workdir: paths.Path) -> None:
    names = [name for name in paths.names_in(workdir) if not name.startswith(".")]
    if _MARKER not in names:
        require(
            set(names) <= {"lease.json"},
            f"{workdir} holds files, and no sweep. Choose a new or an empty --workdir.",
        )
        return
    require(
        _read_marker(workdir)["format"] <= FORMAT,
        f"{workdir} was written by a later release. Upgrade pegasus-jax.",
    )


def look(cells: Sequence[Cell]) -> tuple[Scheduler, list[Outcome]]:
    scheduler = Scheduler(None)
    return scheduler, [scheduler.settle(cell) for cell in cells]


def run(
    study: Study, cells: Sequence[Cell], workdir: paths.Path, execute: Callable[[Stage], int]
) -> tuple[Scheduler, list[Row]]:
    with _holding(workdir):
        tabulator, outcomes = Tabulator(study), look(cells)[1]
        # At once, so that no kill leaves the results of the study as it was before.
        _remove_results(workdir)
        _write_tables(study, rows := tabulator.rows(outcomes), workdir)
        scheduler = Scheduler(execute)
        for index, cell in enumerate(cells):
            if (outcome := scheduler.settle(cell)) != outcomes[index]:
                outcomes[index] = outcome
                _write_tables(study, rows := tabulator.rows(outcomes), workdir)
        tasks = list(dict.fromkeys(row.task for row in rows if row.scores))
        _write_marker(workdir, [f"{task}.png" for task in tasks])
        for task in tasks:
            image = plots.draw(study, task, [row for row in rows if row.task == task])
            paths.write_bytes(workdir / f"{task}.png", image)
    return scheduler, rows


@contextlib.contextmanager
def _holding(workdir: paths.Path) -> Iterator[None]:
    lease = Lease(workdir)  # Not `leasing`, which would take the accelerators from the worker.
    try:
        lease.acquire()
        yield
    finally:
        lease.release()


def _remove_results(workdir: paths.Path) -> None:
    present = paths.names_in(workdir)
    images = _read_marker(workdir)["plots"] if _MARKER in present else []
    for name in {MARKDOWN, _CSV, *images}.intersection(present):
        (workdir / name).unlink()
    _write_marker(workdir, [])


def _write_tables(study: Study, rows: Sequence[Row], workdir: paths.Path) -> None:
    paths.write_bytes(workdir / MARKDOWN, tables.as_markdown(study, rows).encode())
    paths.write_bytes(workdir / _CSV, tables.as_csv(rows))


def _read_marker(workdir: paths.Path) -> dict:
    try:
        facts = json.loads(paths.read_bytes(workdir / _MARKER))
        return {"format": int(facts["format"]), "plots": list(facts.get("plots", ()))}
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{workdir / _MARKER} is not a sweep's. Choose another --workdir."
        ) from error


def _write_marker(workdir: paths.Path, images: list[str]) -> None:
    paths.write_bytes(workdir / _MARKER, json.dumps({"format": FORMAT, "plots": images}).encode())
