"""sweep."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.errors import Preempted, RunError, require
from pegasus_jax.training import stop

if TYPE_CHECKING:
    from pegasus_jax.studies.sweep.cells import Cell

log = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, sweep)
    parser.epilog = "A study is a gin file, such as --gin_file studies/objective_laptop.gin."
    parser.add_argument("--workdir", required=True, metavar="DIR", help="local or gs://")
    parser.add_argument("--dry-run", action="store_true", help="check it, and list its stages")
    flags.add_modules(parser)
    flags.add_json(parser)
    flags.add_gin(parser)


def sweep(options: Options) -> None:
    """Run a study of several arms, to a table and plots. The same command again resumes."""
    from pegasus_jax import paths
    from pegasus_jax.studies.sweep.study import Study

    require(bool(options.workdir), "--workdir is empty. Check the command for an unset variable.")
    study, workdir = Study(*flags.gin_inputs(options)), paths.as_path(options.workdir)

    with stop.listening():
        from pegasus_jax.studies.sweep import planning, run, tables
        from pegasus_jax.studies.sweep.worker import Worker

        run.check_workdir(workdir)
        cells = planning.plan(study, workdir)
        if options.dry_run:
            _list_stages(cells, as_json=options.json)
            return
        # With -P, as for our own command, files in the current folder hide no library.
        program = [sys.executable, "-P", "-m", "pegasus_jax.cli.sweep_worker"]
        with contextlib.closing(Worker(program)) as worker:
            scheduler, rows = run.run(study, cells, workdir, worker.execute)

    failed, waiting = map(scheduler.obstacles, ("failed", "waiting"))
    commands = {each.stage: each.stage.shell_command(study.config.launch_flags) for each in waiting}
    if options.json:
        console.show_json({"rows": tables.records(rows), "commands": list(commands.values())})
    else:
        if not scheduler.is_stopped and (failed or any(row.scores for row in rows)):
            console.show(tables.as_markdown(study, rows))
        for stage, command in commands.items():
            console.show(f"# {stage.kind}: {console.printable(stage.title)}\n{command}")
    log.info("The table is %s, with CSV and plots beside it.", workdir / run.MARKDOWN)
    if scheduler.is_stopped:
        raise Preempted("Stopped.")
    if failed:
        listed = "".join(f"\n  {f.stage.kind} ({f.stage.title}): {f.cause}" for f in failed)
        raise RunError(f"These stages failed, and the same command tries them again:{listed}")
    if waiting:
        raise Preempted("The study waits for the commands above to be run.")


def _list_stages(cells: Sequence["Cell"], *, as_json: bool) -> None:
    from pegasus_jax.studies.sweep import run

    scheduler, outcomes = run.look(cells)
    for stage, obstacle in scheduler.visited.items():
        state = "done" if not obstacle else obstacle.state if obstacle.stage == stage else "to do"
        name, place = stage.folder.name, stage.tpu[0] if stage.tpu else "here"
        if as_json:
            console.show_json({"stage": name, "state": state, "where": place, "title": stage.title})
        else:
            console.show(f"{name:23}{state:8}{place:10}{console.printable(stage.title)}")
    if undecided := sum(bool(each.cell.trials) and not each.chosen for each in outcomes):
        log.info("Further stages follow from choices on validation. Rows undecided: %d.", undecided)
