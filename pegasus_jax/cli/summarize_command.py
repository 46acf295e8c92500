"""summarize."""

import dataclasses

from pegasus_jax.cli import console, decoding_flags, flags
from pegasus_jax.cli.flags import Commands, Options


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, summarize)
    decoding_flags.add_decoding(parser)
    parser.add_argument("files", nargs="*", metavar="FILE", help="else, or for -, standard input")
    text = "print this many summaries of each document, with scores"
    parser.add_argument("--n-best", type=flags.positive, metavar="N", help=text)
    flags.add_fields(parser)


def summarize(options: Options) -> None:
    """Summarize documents from files or standard input, in order."""
    checkpoint, run = decoding_flags.open_checkpoint(options)

    from pegasus_jax import hosts
    from pegasus_jax.cli.summarize_input import find_sources, read_documents
    from pegasus_jax.data.files import Fields

    sources = hosts.from_first(lambda: find_sources(options.files))
    unit = run.data.text_unit
    fields = Fields.text(run.data.input_field, "file" if unit == "auto" else unit)
    summarizer = decoding_flags.summarizer(checkpoint, run, options, options.n_best or 1)
    for number, result in enumerate(summarizer.results(read_documents(sources, fields)), 1):
        if options.json:
            facts = dataclasses.asdict(result)
            if not options.n_best:
                del facts["n_best"]
            console.show_json(facts)
        elif options.n_best:
            for each in result.n_best:
                console.show(f"{number}\t{each.score:.4f}\t{_one_line(each.summary)}")
        else:
            console.show(_one_line(result.summary))


def _one_line(summary: str) -> str:
    return console.printable(" ".join(summary.split()))
