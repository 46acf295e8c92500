"""summarize."""

import atexit
import collections
import dataclasses
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pegasus_jax.api.options import FieldFlags, WriterFlags
from pegasus_jax.api.settings import checker_name, open_checker, open_model
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options, Parser
from pegasus_jax.errors import require
from pegasus_jax.runtime import stop

if TYPE_CHECKING:
    from pegasus_jax.config.sections import RunConfig
    from pegasus_jax.data.readers import Fields
    from pegasus_jax.inference.batch_job import BatchJob
    from pegasus_jax.inference.grouping import Grouping
    from pegasus_jax.metrics.support import Check


def add_commands(commands: Commands) -> None:
    add_summarize_flags(flags.add_command(commands, summarize))


def add_summarize_flags(parser: Parser, *, needs_out: bool = False) -> None:
    flags.add_checkpoint(parser)
    flags.add(parser, FieldFlags, WriterFlags)
    flags.add_json(parser)
    flags.add_gin(parser)
    text = "files, globs or folders" if needs_out else "else, or for -, standard input"
    parser.add_argument("files", nargs="+" if needs_out else "*", metavar="FILE", help=text)
    text = "give this many summaries of each document, with scores"
    parser.add_argument("--n-best", type=flags.positive, metavar="N", help=text)
    groups = parser.add_mutually_exclusive_group()
    text = "one summary for the rows that share a value of this field"
    groups.add_argument("--group-by", metavar="FIELD", help=text)
    groups.add_argument("--together", action="store_true", help="one summary of all the input")
    text = "write a .jsonl, .csv or .parquet file; the same command again resumes"
    parser.add_argument("--out", required=needs_out, metavar="FILE", help=text)
    parser.add_argument(
        "--keep",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="FIELD,...",
        help="fields to copy into --out; NAME=FIELD renames one",
    )
    text = "record a broken row in --out, with the reason, and go on"
    flags.bind(parser, "--skip-bad-rows", "Data.skip_bad_rows", text, action="store_true")


def summarize(options: Options) -> None:
    """Summarize documents from files or standard input, in order."""
    if options.out is None:
        _print_summaries(options)
        atexit.register(gc.freeze)  # No file is open, so leaving need not collect every object.
        return
    with stop.listening():
        checkpoint, run, load_writer = open_model(options, options.out, is_batch_job=True)

        from pegasus_jax.inference.batch_job import run_batch_job

        job = batch_job(options, run)
        counts = run_batch_job(job, checkpoint, load_writer, open_checker(options, run))
    if options.json:
        console.show_json(counts)


def batch_job(options: Options, run: "RunConfig") -> "BatchJob":
    from pegasus_jax.inference.batch_job import BatchJob
    from pegasus_jax.runtime import paths

    require(bool(options.out), "--out is empty. Check the command for an unset variable.")
    out, skips = paths.as_path(options.out), run.data.skip_bad_rows
    # The field of --group-by comes first, under any name that --keep gives it.
    own = [each for each in options.keep if each.split("=", 1)[-1].strip() == options.group_by]
    keep = (own[:1] or _group_field(options)) + [each for each in options.keep if each not in own]
    given = options.files, _fields(run), out, keep, skips, options.n_best, _grouping(options)
    return BatchJob(*given, is_checked=checker_name(options) is not None)


def _group_field(options: Options) -> list[str]:
    require(options.group_by != "", "--group-by is empty. Check the command for an unset variable.")
    return [options.group_by] if options.group_by else []


def _grouping(options: Options) -> "Grouping | None":
    from pegasus_jax.inference.grouping import Grouping

    is_by_field = bool(_group_field(options))
    return Grouping(is_by_field) if is_by_field or options.together else None


def _fields(run: "RunConfig") -> "Fields":
    from pegasus_jax.data.readers import Fields

    data = run.data
    unit = "file" if data.text_unit == "auto" else data.text_unit
    return Fields("document", data.input_field, None, unit, data.encoding, data.preferred_fields)


def _print_summaries(options: Options) -> None:
    require(
        not options.keep and not vars(options)["Data.skip_bad_rows"],
        "--keep and --skip-bad-rows say what goes into a file. Add --out FILE, or leave them out.",
    )
    _, run, load_writer = open_model(options)
    checker = open_checker(options, run)

    from pegasus_jax.data.readers.reading import KeptFields
    from pegasus_jax.inference.checked_results import checked_results
    from pegasus_jax.inference.documents import find_sources, read_documents, read_groups
    from pegasus_jax.inference.outputs import for_json
    from pegasus_jax.runtime import hosts

    sources, fields = hosts.from_first(lambda: find_sources(options.files)), _fields(run)
    keys: collections.deque[Any] = collections.deque()  # Of the groups that await their summaries.

    def groups(grouping: "Grouping") -> Iterator[Any]:
        wanted = KeptFields(**vars(fields), keep=tuple(_group_field(options)))
        for group, kept in read_groups(sources, wanted, grouping):
            keys.extend(kept)
            yield group

    documents = groups(how) if (how := _grouping(options)) else read_documents(sources, fields)
    for number, (result, check) in enumerate(checked_results(load_writer(), checker, documents), 1):
        facts = {"group": for_json(keys.popleft())} if keys else {}
        if options.json:
            facts |= dataclasses.asdict(result) | (dataclasses.asdict(check) if check else {})
            if not options.n_best:
                del facts["n_best"]
            console.show_json(facts)
            continue
        ranked = [f"{number}\t{x.score:.4f}\t{_one_line(x.summary)}" for x in result.n_best]
        best, *others = ranked if options.n_best else [_one_line(result.summary)]
        console.show("\n".join([best, *(_doubts(check) if check else ()), *others]))


def _doubts(check: "Check") -> Iterator[str]:
    for each in (sentence for sentence in check.sentences if sentence.doubtful):
        yield f"  doubtful, support {each.support:.2f}: {_one_line(each.text)}"
        yield f"    the document says: {_one_line(each.evidence) or 'nothing like it'}"


def _one_line(summary: str) -> str:
    return console.printable(" ".join(summary.split()))
