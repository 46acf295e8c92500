"""ratings sheets and ratings table."""

from collections.abc import Mapping
from typing import Any

from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options


def add_commands(commands: Commands) -> None:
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

    parser = flags.add_command(actions, table)
    parser.add_argument("study", metavar="DIR", help="the --out of `ratings sheets`")
    text = "filled sheets: files, globs or folders (default: DIR/sheets)"
    parser.add_argument("files", nargs="*", metavar="FILE", help=text)
    text = "name the missing ratings and go on without them"
    parser.add_argument("--allow-missing", action="store_true", help=text)
    flags.add_json(parser)


def sheets(options: Options) -> None:
    """Write blind, shuffled rating sheets for systems' predictions and the references."""
    from pegasus_jax import paths
    from pegasus_jax.studies.ratings.key import FILE
    from pegasus_jax.studies.ratings.sheets import CROWD, SHEETS, write_study
    from pegasus_jax.studies.ratings.systems import read_examples

    folder, examples = paths.as_path(options.out), read_examples(options.systems)
    key = write_study(
        examples, folder, size=options.examples, raters=options.raters, seed=options.seed
    )
    facts = {
        "study": key.study,
        "systems": console.printable(", ".join(key.systems)),
        "examples": f"{len(key.by_example()):,} of {len(examples):,}",
        "rows in a sheet": len(key.items),
        "for the raters": folder / SHEETS,
        "or for a crowd": folder / CROWD,
        "for you alone": folder / FILE,
    }
    console.show_facts(facts, as_json=False)


def table(options: Options) -> None:
    """Turn filled sheets into mean ratings, paired t-tests and the raters' agreement."""
    from pegasus_jax import paths
    from pegasus_jax.studies.ratings.filled import read_ratings
    from pegasus_jax.studies.ratings.key import read_key
    from pegasus_jax.studies.ratings.sheets import SHEETS

    folder = paths.as_path(options.study)
    key, files = read_key(folder), paths.expand(options.files or [folder / SHEETS])
    ratings = read_ratings(key, files, allow_missing=options.allow_missing)

    from pegasus_jax.studies.ratings.statistics import make_table

    (console.show_json if options.json else _show)(make_table(key, ratings))


def _show(result: Mapping[str, Any]) -> None:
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
