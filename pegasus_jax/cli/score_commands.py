"""evaluate, score and compare."""

from pegasus_jax.api import scoring
from pegasus_jax.api.options import REFERENCES_HELP, CompareFlags, EvaluateFlags, ScoreFlags
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.evaluation.shown import score_tables


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, evaluate)
    flags.add_checkpoint(parser)
    flags.add(parser, EvaluateFlags)
    flags.add_json(parser)
    flags.add_gin(parser)

    parser = flags.add_command(commands, score)
    text = "rows with `prediction`, `reference` and perhaps `document`; or an evaluation's folder"
    parser.add_argument("file", metavar="FILE", help=text)
    parser.add_argument("references", nargs="*", metavar="REFERENCES", help=REFERENCES_HELP)
    flags.add(parser, ScoreFlags)
    flags.add_json(parser)

    parser = flags.add_command(commands, compare)
    text = "evaluations' folders, or files as `score` takes them; each is set against the first"
    parser.add_argument("systems", nargs="+", metavar="PREDICTIONS", help=text)
    flags.add(parser, CompareFlags)
    flags.add_json(parser)


def evaluate(options: Options) -> None:
    """Summarize a split or files with references, score the result, and write a report."""
    scores = scoring.evaluation(options)
    console.show_result(scores, score_tables(scores), as_json=options.json)


def score(options: Options) -> None:
    """Score saved predictions against their references."""
    scores = scoring.scores_of_file(options)
    console.show_result(scores, score_tables(scores), as_json=options.json)


def compare(options: Options) -> None:
    """Tell whether systems differ in their scores by more than chance."""
    found = scoring.differences([(each, each) for each in options.systems], options)
    console.show_result(found, found.tables(), as_json=options.json)
