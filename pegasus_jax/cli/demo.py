"""demo: the whole job in miniature, offline, through the same commands that a user runs."""

import json
import logging
import shlex
import sys
from pathlib import Path

from pegasus_jax.cli import console, flags
from pegasus_jax.cli.docstrings import Docstring, read_docstrings
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.errors import require
from pegasus_jax.memory import keep_freed_memory

log = logging.getLogger(__name__)

_HELD_OUT = 250  # For validation, and as many for the test.
_SHOWN = 4


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, demo)
    parser.add_argument("--workdir", default="runs/demo", metavar="DIR", help="(%(default)s)")
    parser.add_argument("--steps", type=flags.positive, metavar="N", help="for each stage")
    parser.set_defaults(parse=commands.choices.__getitem__)


def demo(options: Options) -> None:
    """Train a tiny model to write the summary lines of Python docstrings, in a few minutes."""
    keep_freed_memory()  # Before the vocabulary's threads.

    from pegasus_jax import paths

    require(not paths.is_remote(options.workdir), "The demo runs offline. Give a local --workdir.")
    folder = Path(options.workdir).expanduser()
    paths.make_folder(paths.as_path(folder / "data"))
    corpus, train, validation, test = (
        folder / "data" / f"{name}.jsonl" for name in ("corpus", "train", "validation", "test")
    )
    vocabulary, pretrained, finetuned = (
        folder / n for n in ("spiece.model", "pretrain", "finetune")
    )
    steps = ["--steps", options.steps] if options.steps else []

    def run(title: str, command: str, *arguments: object) -> None:
        words = list(map(str, arguments))
        log.info("\n== %s\n$ pegasus-jax %s %s", title, command, shlex.join(words))
        parsed = options.parse(command).parse_args(words)
        parsed.gin_overrides = []
        parsed.command(parsed)

    if not test.exists():
        log.info("== Reading the docstrings of the standard library, NumPy, SciPy and JAX")
        _write_data(read_docstrings(), corpus, train, validation, test)
    if not vocabulary.exists():
        run("Vocabulary", "vocab", "--data", corpus, "--size", 2000, "--out", vocabulary)
    run(
        "Pre-training",
        *("pretrain", "--workdir", pretrained, "--gin_file", "runs/demo_pretrain.gin"),
        *("--data", corpus, "--vocab", vocabulary, *steps),
    )
    run(
        "Fine-tuning",
        *("finetune", "--workdir", finetuned, "--gin_file", "runs/demo_finetune.gin"),
        *("--init-from", pretrained, "--data", train, "--validation-data", validation, *steps),
    )
    best, results = finetuned / "best", folder / "test"
    run(
        "Evaluation",
        *("evaluate", "--checkpoint", best, "--data", test, "--out", results, "--overwrite"),
    )
    _show_results(test, results / "predictions.jsonl", best)


def _write_data(
    docstrings: list[Docstring], corpus: Path, train: Path, validation: Path, test: Path
) -> None:
    from pegasus_jax import paths
    from pegasus_jax.data.hashing import stable_hash

    def write(file: Path, rows: list[dict[str, str]]) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        paths.write_bytes(paths.as_path(file), lines.encode())

    docstrings = sorted(docstrings, key=lambda each: stable_hash(each.summary))
    pairs = [{"document": each.body, "summary": each.summary} for each in docstrings]
    # The held-out pairs stay out of the corpus, and so out of the vocabulary and pre-training.
    write(corpus, [{"text": " ".join(each)} for each in docstrings[2 * _HELD_OUT :]])
    write(train, pairs[2 * _HELD_OUT :])
    write(validation, pairs[_HELD_OUT : 2 * _HELD_OUT])
    write(test, pairs[:_HELD_OUT])


def _show_results(test: Path, predictions: Path, checkpoint: Path) -> None:
    from pegasus_jax.metrics.rouge import score
    from pegasus_jax.text.sentences import split_sentences

    pairs, rows = (
        [json.loads(line) for line in f.read_bytes().splitlines()] for f in (test, predictions)
    )
    systems = {
        "this model": [row["prediction"] for row in rows],
        "first sentence": [split_sentences(pair["document"])[0].text for pair in pairs],
    }
    console.show(f"\n== ROUGE on {len(rows)} held-out docstrings\n{'':16}ROUGE-1  ROUGE-2  ROUGE-L")
    for name, summaries in systems.items():
        scores = score(summaries, [pair["summary"] for pair in pairs])
        console.show(f"{name:14}" + "".join(f"{scores[f'rouge{kind}']:9.2f}" for kind in "12L"))
    console.show(f"\n== The first {_SHOWN} of them")
    for pair, row in zip(pairs[:_SHOWN], rows, strict=False):
        lines = {
            "body": f"{pair['document'][:150]}...",
            "author": pair["summary"],
            "model": row["prediction"],
        }
        console.show("".join(f"{k + ':':8}{console.printable(v)}\n" for k, v in lines.items()))
    program = sys.argv[0] if Path(sys.argv[0]).name == "pegasus-jax" else "pegasus-jax"
    console.show(
        "A model this small shows the pipeline, not the paper's quality. Try it on your own text:\n"
        "  echo 'The file is opened for reading, and its lines are returned as a list.' |\n"
        f"    {shlex.join([program, 'summarize', '--checkpoint', str(checkpoint)])}"
    )
