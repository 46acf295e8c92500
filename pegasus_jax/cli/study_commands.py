"""sweep and ratings. Run as a module, this is the process in which a sweep runs its stages."""

import contextlib
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pegasus_jax.api.options import EncodingFlags, ModuleFlags
from pegasus_jax.api.settings import gin_inputs
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.errors import Preempted, RunError, require
from pegasus_jax.runtime import stop
from pegasus_jax.runtime.memory import keep_freed_memory

if TYPE_CHECKING:
    from pegasus_jax.studies.sweep.cells import Cell

log = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, sweep)
    parser.epilog = "A study is a gin file, such as --gin_file studies/objective_laptop.gin."
    parser.add_argument("--workdir", required=True, metavar="DIR", help="local or gs://")
    parser.add_argument("--dry-run", action="store_true", help="check it, and list its stages")
    flags.add(parser, ModuleFlags)
    flags.add_json(parser)
    flags.add_gin(parser)

    text = "Have people rate summaries: blind sheets, and the table from the filled ones."
    group = commands.add_parser("ratings", help=text, description=text, allow_abbrev=False)
    actions = group.add_subparsers(title="actions", metavar="ACTION", required=True)

    parser = flags.add_command(actions, sheets)
    text = "an evaluation's folder, or rows with `prediction`, `reference` and `document`"
    parser.add_argument("systems", nargs="+", metavar="[NAME=]PATH", help=text)
    parser.add_argument("--out", required=True, metavar="DIR", help="for the key and the sheets")
    for flag, kind, default, text in (
        ("--examples", flags.positive, 100, "how many to draw"),
        ("--raters", flags.positive, 3, "how many people rate each summary"),
        ("--seed", int, 0, "of the sample, the ids and the orders"),
    ):
        text = f"{text} (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=text)
    flags.add(parser, EncodingFlags)

    parser = flags.add_command(actions, table)
    parser.add_argument("study", metavar="DIR", help="the --out of `ratings sheets`")
    text = "filled sheets: files, globs or folders (default: DIR/sheets)"
    parser.add_argument("files", nargs="*", metavar="FILE", help=text)
    text = "name the missing ratings and go on without them"
    parser.add_argument("--allow-missing", action="store_true", help=text)
    flags.add(parser, EncodingFlags)
    flags.add_json(parser)


def sweep(options: Options) -> None:
    """Run a study of several arms, to a table and plots. The same command again resumes."""
    from pegasus_jax.runtime import paths
    from pegasus_jax.studies.sweep.study import Study

    require(bool(options.workdir), "--workdir is empty. Check the command for an unset variable.")
    study, workdir = Study(*gin_inputs(options)), paths.as_path(options.workdir)

    with stop.listening():
        from pegasus_jax.studies.sweep import planning, run, tables
        from pegasus_jax.studies.sweep.worker import StageWorker

        run.SweepFolder(study, workdir).check_ours()
        cells = planning.plan(study, workdir)
        if options.dry_run:
            _list_stages(cells, as_json=options.json)
            return
        # With -P, as for our own command, files in the current folder hide no library.
        program = [sys.executable, "-P", "-m", __name__]
        with contextlib.closing(StageWorker(program)) as worker:
            scheduler, rows = run.run(study, cells, workdir, worker.execute)

    failed, waiting = map(scheduler.obstacles, ("failed", "waiting"))
    commands = {each.stage: each.stage.shell_command(study.config.launch_flags) for each in waiting}
    if options.json:
        records = list(map(tables.as_record, rows))
        console.show_json({"rows": records, "commands": list(commands.values())})
    else:
        if not scheduler.is_stopped and (failed or any(row.scores for row in rows)):
            console.show(tables.as_markdown(study, rows))
        for stage, command in commands.items():
            console.show(f"# {stage.kind}: {console.printable(stage.title)}\n{command}")
    log.info("The table is %s, with CSV and plots beside it.", workdir / run.MARKDOWN)
    if scheduler.is_stopped:
        raise Preempted("Stopped.")
    if failed:
        listed = "".join(f"\n  {each}" for each in failed)
        raise RunError(f"These stages failed, and the same command tries them again:{listed}")
    if waiting:
        raise Preempted("The study waits for the commands above to be run.")


def _list_stages(cells: Sequence["Cell"], *, as_json: bool) -> None:
    from pegasus_jax.studies.sweep.cells import Scheduler

    scheduler = Scheduler(None)
    outcomes = list(map(scheduler.settle, cells))
    for stage, obstacle in scheduler.visited.items():
        state = "done" if not obstacle else obstacle.state if obstacle.stage == stage else "to do"
        name, place = stage.folder.name, stage.tpu or "here"
        if as_json:
            console.show_json({"stage": name, "state": state, "where": place, "title": stage.title})
        else:
            console.show(f"{name:23}{state:8}{place:10}{console.printable(stage.title)}")
    if undecided := sum(bool(each.cell.trials) and not each.chosen for each in outcomes):
        log.info("Further stages follow from choices on validation. Rows undecided: %d.", undecided)


def sheets(options: Options) -> None:
    """Write blind, shuffled rating sheets for systems' predictions and the references."""
    from pegasus_jax.runtime import paths
    from pegasus_jax.studies.ratings import sheets as blind

    folder = paths.as_path(options.out)
    examples = blind.read_examples(options.systems, options.encoding)
    key = blind.write_study(
        examples, folder, size=options.examples, raters=options.raters, seed=options.seed
    )
    facts = {
        "study": key.study,
        "systems": ", ".join(key.systems),
        "examples": f"{len(key.by_example()):,} of {len(examples):,}",
        "rows in a sheet": len(key.items),
        "for the raters": folder / blind.SHEETS,
        "or for a crowd": folder / blind.CROWD,
        "for you alone": folder / blind.KEY_FILE,
    }
    console.show_facts(facts, as_json=False)


def table(options: Options) -> None:
    """Turn filled sheets into mean ratings, paired t-tests and the raters' agreement."""
    from pegasus_jax.runtime import paths
    from pegasus_jax.studies.ratings.sheets import SHEETS, read_key
    from pegasus_jax.studies.ratings.table import make_table, read_ratings

    folder = paths.as_path(options.study)
    key, files = read_key(folder), paths.expand(options.files or [folder / SHEETS])
    ratings = read_ratings(
        key, files, allow_missing=options.allow_missing, encoding=options.encoding
    )
    (console.show_json if options.json else _show_ratings)(make_table(key, ratings))


def _show_ratings(result: Mapping[str, Any]) -> None:
    rows = [
        ["", "mean", "difference", "99% interval", "p", "at p < 0.01"],
        ["reference", f"{result['reference']['mean']:.2f}", "", "", "", ""],
    ]
    for name, system in result["systems"].items():
        test = ["", "", "no test: the difference never varies"]
        if system["verdict"]:
            low, high = system["interval"]
            test = [f"{low:+.2f} to {high:+.2f}", f"{system['p']:.3g}", system["verdict"]]
        means = f"{system['mean']:.2f}", f"{system['difference']:+.2f}"
        rows.append([console.printable(name), *means, *test])
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *numbers, verdict in rows:
        cells = [name.ljust(first), *map(str.rjust, numbers, widths), verdict]
        console.show("  ".join(cells).rstrip())
    undefined = "none, as it needs summaries with two ratings, and ratings that vary"
    alpha = undefined if result["alpha"] is None else f"{result['alpha']:.3f}"
    console.show(
        f"\nExamples: {result['examples']:,}. Raters: {result['raters']:,}. "
        f"Ratings: {result['ratings']:,}.\n"
        f"Agreement (Krippendorff's ordinal alpha): {alpha}."
    )


if __name__ == "__main__":
    from pegasus_jax.cli.main import main

    console.set_up()
    keep_freed_memory()  # A stage would be too late: threads that have run keep their arenas.

    from pegasus_jax.studies.sweep.worker import serve

    serve(main)
