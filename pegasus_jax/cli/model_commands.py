"""evaluate, summarize, score and inspect."""

import dataclasses
import json
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options, Parser, bind
from pegasus_jax.errors import require

if TYPE_CHECKING:
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.summarizer import Summarizer
    from pegasus_jax.training.config import RunConfig

log = logging.getLogger(__name__)

_CHECKPOINT_HELP = "a work directory (its latest step), WORKDIR/best, or one step"


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, evaluate)
    _add_decoding(parser)
    flags.add_data(parser)
    parser.add_argument("--split", metavar="S", help="of --task (default: test, else validation)")
    parser.add_argument("--limit", type=flags.positive, metavar="N", help="only the first records")
    parser.add_argument("--out", metavar="DIR", help="for predictions.jsonl and scores.json")

    parser = flags.add_command(commands, summarize)
    _add_decoding(parser)
    parser.add_argument("files", nargs="*", metavar="FILE", help="else standard input")
    flags.add_fields(parser)

    parser = flags.add_command(commands, score)
    parser.add_argument("file", metavar="FILE", help="rows with `prediction` and `reference`")
    parser.add_argument("--language", default="en", metavar="CODE", help="an ISO 639 code")
    flags.add_json(parser)

    parser = flags.add_command(commands, inspect)
    parser.add_argument("path", metavar="PATH", help=_CHECKPOINT_HELP)
    flags.add_json(parser)


def _add_decoding(parser: Parser) -> None:
    parser.add_argument("--checkpoint", required=True, metavar="PATH", help=_CHECKPOINT_HELP)
    bind(parser, "--beam-size", "Decoding.beam_size", "1 is greedy", type=int)
    bind(parser, "--alpha", "Decoding.alpha", "the length penalty", type=float, metavar="A")
    bind(parser, "--min-length", "Decoding.min_length", "tokens in a summary", type=int)
    bind(parser, "--max-length", "Decoding.max_length", "tokens in a summary", type=int)
    flags.add_input_length(parser)
    parser.add_argument(
        "--batch-size", type=flags.positive, default=16, metavar="N", help="documents at a time"
    )
    flags.add_mesh(parser)
    flags.add_json(parser)
    flags.add_gin(parser)


def _open_checkpoint(options: Options) -> tuple["Checkpoint", "RunConfig"]:
    """The checkpoint, and the configuration with its settings where none are given."""
    from pegasus_jax import config, hosts
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.training.config import section_values

    run = config.load(*flags.gin_inputs(options))
    hosts.connect()
    checkpoint = Checkpoint.find(options.checkpoint)
    about = checkpoint.about
    own = {
        f"Data.{key}": getattr(about, key) for key in ("language", "input_length", "target_length")
    }
    return checkpoint, run.with_defaults(own | section_values("Decoding", about.decoding))


def _summarizer(checkpoint: "Checkpoint", run: "RunConfig", options: Options) -> "Summarizer":
    from pegasus_jax.summarizer import Summarizer

    return Summarizer(
        checkpoint,
        **dataclasses.asdict(run.decoding),
        input_length=run.data.input_length,
        batch_size=options.batch_size,
        mesh=run.mesh,
        compute=run.compute,
    )


def evaluate(options: Options) -> None:
    """Summarize a split or files with references, and score the result with ROUGE."""
    checkpoint, run = _open_checkpoint(options)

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
        scores, rows = evaluator.evaluate(_summarizer(checkpoint, run, options), task, cases)
    if out and console.is_first_host():
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        paths.write_bytes(out / "predictions.jsonl", lines.encode())
        paths.write_bytes(out / "scores.json", json.dumps(scores, indent=2).encode())
    console.show_facts(scores, as_json=options.json)


def summarize(options: Options) -> None:
    """Summarize documents from files or standard input, in order."""
    require(
        bool(options.files) or not sys.stdin.isatty(),
        "There is nothing to summarize. Name some files, or pipe text into the command.",
    )
    checkpoint, run = _open_checkpoint(options)

    from pegasus_jax import paths
    from pegasus_jax.data.bad_rows import good_rows
    from pegasus_jax.data.files import BadRow, Fields, Row, read_file, read_standard_input

    def at_least_one(records: Iterator[Row | BadRow]) -> Iterator[Row | BadRow]:
        """An empty file is an empty document, so that the lines still match the files."""
        yield next(records, Row(("",), 1))
        yield from records

    unit = run.data.text_unit
    fields = Fields.text(run.data.input_field, "file" if unit == "auto" else unit)
    if options.files in ([], ["-"]):
        records = read_standard_input(fields)
    else:
        files = [file for name in options.files for file in paths.expand([name])]
        records = (record for file in files for record in at_least_one(read_file(file, fields)))
    documents = (row.values[0] for row in good_rows(records, skip=None))
    for summary in _summarizer(checkpoint, run, options).stream(documents):
        if options.json:
            console.show_json({"summary": summary})
        else:
            console.show(console.printable(" ".join(summary.split("\n"))))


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


def inspect(options: Options) -> None:
    """Verify a checkpoint, and show its step, model, vocabulary, origin and digest."""
    import jax

    # One CPU reads any checkpoint, and leaves the accelerators to the job that is using them.
    jax.config.update("jax_platforms", "cpu")

    from pegasus_jax.checkpoints.arrays import digest, restore
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.model.weights import abstract_weights, count_parameters
    from pegasus_jax.sharding import MeshConfig, make_mesh

    checkpoint = Checkpoint.find(options.path)
    about = checkpoint.about
    abstract = abstract_weights(about.model, make_mesh(MeshConfig(), jax.devices()[:1]))
    facts: dict[str, Any] = {
        "path": str(checkpoint.path),
        "step": about.step,
        "parameters": count_parameters(about.model),
        "digest": digest(restore(checkpoint, {"weights": abstract})["weights"]),
        "model": dataclasses.asdict(about.model),
        "vocabulary": {"ids": about.vocabulary.size, "sha256": about.vocabulary.digest},
        "language": about.language,
        "input_length": about.input_length,
        "target_length": about.target_length,
        "origin": about.origin,
    }
    if not options.json:
        facts["model"] = ", ".join(f"{key}={value}" for key, value in facts["model"].items())
        facts["vocabulary"] = str(about.vocabulary)
        facts["origin"] = ", then ".join(
            f"{each['stage']} on {' + '.join(each['tasks'])} for {each['steps']:,} steps"
            for each in about.origin
        )
    console.show_facts(facts, as_json=options.json)
