"""evaluate and score."""

import json
from typing import TYPE_CHECKING

from pegasus_jax.cli import console, decoding_flags, flags
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.errors import require

if TYPE_CHECKING:
    pass


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, evaluate)
    decoding_flags.add_decoding(parser)
    flags.add_data(parser)
    parser.add_argument("--split", metavar="S", help="of --task (default: test, else validation)")
    parser.add_argument("--limit", type=flags.positive, metavar="N", help="only the first records")
    parser.add_argument("--out", metavar="DIR", help="for predictions.jsonl and scores.json")

    parser = flags.add_command(commands, score)
    parser.add_argument("file", metavar="FILE", help="rows with `prediction` and `reference`")
    parser.add_argument("--language", default="en", metavar="CODE", help="an ISO 639 code")
    flags.add_json(parser)


def evaluate(options: Options) -> None:
    """Summarize a split or files with references, and score the result with ROUGE."""
    checkpoint, run = decoding_flags.open_checkpoint(options)

    from pegasus_jax import paths
    from pegasus_jax.data import registry, settings
    from pegasus_jax.evaluation import evaluator

    data, split = evaluator.data_to_score(run.data, options.split, checkpoint.about.run)
    vocabulary = checkpoint.about.vocabulary
    with settings.use(settings.Settings(data, run.objective, vocabulary)):
        task, *others = registry.find_tasks(pairs=True)
        require(not others, "evaluate takes one task, not a mixture. Name one with --task.")
        registry.check_vocabularies([task], vocabulary)
        split = split or ("test" if "test" in task.splits else "validation")
        out = options.out and paths.as_path(options.out)
        if out:
            paths.make_folder(out)
        cases = evaluator.load_cases(task, split, options.limit)
        scores, rows = evaluator.evaluate(
            decoding_flags.summarizer(checkpoint, run, options), task, cases
        )
    if out and console.is_first_host():
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        paths.write_bytes(out / "predictions.jsonl", lines.encode())
        paths.write_bytes(out / "scores.json", json.dumps(scores, indent=2).encode())
    console.show_facts(scores, as_json=options.json)


def score(options: Options) -> None:
    """Score saved predictions against their references with ROUGE."""
    from pegasus_jax import paths
    from pegasus_jax.data.bad_rows import good_rows
    from pegasus_jax.data.files import Fields, read_file
    from pegasus_jax.metrics import rouge

    files = paths.expand([options.file])
    records = (record for file in files for record in read_file(file, Fields.scored()))
    pairs = [row.values for row in good_rows(records, skip=None)]
    require(
        bool(pairs), f"{options.file} has no rows. Give it a prediction and a reference in each."
    )
    predictions, references = zip(*pairs, strict=True)
    scores = rouge.score(predictions, references, options.language)
    console.show_facts({"examples": len(pairs), **scores}, as_json=options.json)
