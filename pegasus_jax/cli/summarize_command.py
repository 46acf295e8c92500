"""summarize."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pegasus_jax.cli import console, decoding_flags, flags
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.errors import require

if TYPE_CHECKING:
    pass


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, summarize)
    decoding_flags.add_decoding(parser)
    parser.add_argument("files", nargs="*", metavar="FILE", help="else standard input")
    flags.add_fields(parser)


def summarize(options: Options) -> None:
    """Summarize documents from files or standard input, in order."""
    require(
        bool(options.files) or not sys.stdin.isatty(),
        "There is nothing to summarize. Name some files, or pipe text into the command.",
    )
    checkpoint, run = decoding_flags.open_checkpoint(options)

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
    for summary in decoding_flags.summarizer(checkpoint, run, options).stream(documents):
        if options.json:
            console.show_json({"summary": summary})
        else:
            console.show(console.printable(" ".join(summary.split("\n"))))
