"""prepare and overlap."""

import importlib
import logging
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pegasus_jax.api.options import FILES, EncodingFlags
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options, Parser
from pegasus_jax.errors import UserError, how_to_add

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions

_WORDS: dict[str, Any] = {"type": flags.positive, "metavar": "N"}
_CORPUS_HELP = "files, globs or folders, tfds:NAME or hf:OWNER/NAME"
_SHOWN_MATCHES = 10


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, prepare)
    add = parser.add_argument
    add("--data", required=True, help=_CORPUS_HELP, **FILES)
    add("--out", required=True, metavar="DIR", help="for the corpus")
    add("--input-field", metavar="NAME", help="the field with the document")
    add("--min-words", help="drop shorter documents", **_WORDS)
    add("--max-words", help="drop longer documents", **_WORDS)
    add("--domains", metavar="FILE", help="keep only these domains and their subdomains")
    add("--url-field", metavar="NAME", help="the field with the address (with --domains: url)")
    text = "of the documents, chosen by a hash of their text (default: 0.001)"
    add("--validation-share", type=float, default=0.001, metavar="R", help=text)
    text = "training files (default: one for each 64 MiB of input)"
    add("--shards", type=flags.positive, metavar="N", help=text)
    add("--seed", type=int, default=0, metavar="N", help="of the shuffle")
    _add_shared(parser)

    parser = flags.add_command(commands, overlap)
    add = parser.add_argument
    add("--data", default=[], help="the test set, with documents and summaries", **FILES)
    add("--task", metavar="NAME", help="a summarization task; with --data it reads those files")
    add("--split", metavar="S", help="of --task (default: test, else validation)")
    text = "a .py file or module that registers tasks"
    add("--module", action="append", default=[], metavar="FILE_OR_NAME", help=text)
    add("--input-field", metavar="NAME", help="the test set's field with the document")
    add("--target-field", metavar="NAME", help="the test set's field with the summary")
    add("--corpus", required=True, help=_CORPUS_HELP, **FILES)
    add("--corpus-field", metavar="NAME", help="the corpus's field with the document")
    add("--min-target-words", default=2, help="shorter targets never match (default: 2)", **_WORDS)
    text = "folders of `evaluate --out`, to score without the matched examples"
    add("--predictions", nargs="+", action="extend", default=[], metavar="DIR", help=text)
    add("--out", metavar="DIR", help="for each target's recall and all matching documents")
    add("--clean-corpus", metavar="DIR", help="for the corpus without the matching documents")
    _add_shared(parser)


def _add_shared(parser: Parser) -> None:
    text = "in a plain text corpus, a document is a file, paragraph or line"
    parser.add_argument("--text-unit", default="auto", metavar="UNIT", help=text)
    flags.add(parser, EncodingFlags)
    parser.add_argument("--skip-bad-rows", action="store_true", help="skip and count broken rows")
    parser.add_argument("--overwrite", action="store_true", help="replace finished output")
    flags.add_json(parser)
    own_flags = ["--help", *re.findall(r"--[\w-]+", parser.format_usage())]
    parser.set_defaults(beam_options=[], own_flags=own_flags)
    parser.epilog = (
        "Any other flag is a Beam pipeline option, such as --direct_num_workers=4 for four "
        "processes here, or --runner=DataflowRunner."
    )


@console.interruptible()
def prepare(options: Options) -> None:
    """Make a corpus of raw files: filtered, without duplicates, split, shuffled and counted."""
    pipeline = _pipeline_options(options)

    from pegasus_jax.corpus import prepare as job
    from pegasus_jax.corpus import sources
    from pegasus_jax.data.readers import Fields
    from pegasus_jax.data.readers.prepared import VALIDATION

    listed = None if options.domains is None else job.read_domains(options.domains)
    recipe = job.Recipe(
        options.min_words, options.max_words, listed, options.validation_share, options.seed
    )
    url_field = options.url_field or ("url" if listed else None)
    kind = sources.TextAndUrl if url_field else Fields
    fields = kind("text", options.input_field, url_field, options.text_unit, options.encoding)
    record = job.prepare(
        sources.open_corpus(options.data, fields, options.skip_bad_rows, for_training=True),
        recipe,
        options.out,
        pipeline,
        shards=options.shards,
        overwrite=options.overwrite,
    )
    if options.json:
        console.show_json(record)
        return
    dropped = {f"dropped: {reason}": count for reason, count in record["dropped"].items() if count}
    kept = {f"kept: {split}": record[split] for split in ("train", "validation")}
    console.show_facts({"records": record["records"], **kept, **dropped}, as_json=False)
    validation = f" --validation-data {os.path.join(options.out, VALIDATION)}"
    console.show(f"\nTrain with --data {options.out}{validation if record['validation'] else ''}")


@console.interruptible()
def overlap(options: Options) -> None:
    """Find the test targets that are in a pre-training corpus, by bigram recall."""
    pipeline = _pipeline_options(options)

    from pegasus_jax.corpus import overlap as job
    from pegasus_jax.corpus import sources, targets
    from pegasus_jax.data.config import DataConfig

    data = DataConfig(
        task=options.task,
        files=tuple(options.data),
        modules=tuple(options.module),
        input_field=options.input_field,
        target_field=options.target_field,
        encoding=options.encoding,
        skip_bad_rows=options.skip_bad_rows,
    )
    unit, for_training = options.text_unit, bool(options.clean_corpus)
    fields = sources.CorpusText("text", options.corpus_field, None, unit, options.encoding)
    corpus = sources.open_corpus(
        options.corpus, fields, options.skip_bad_rows, for_training=for_training
    )
    result = job.overlap(
        targets.load_targets(data, options.split),
        corpus,
        pipeline,
        target_patterns=options.data,
        min_words=options.min_target_words,
        predictions=options.predictions,
        out=options.out,
        clean_corpus=options.clean_corpus,
        overwrite=options.overwrite,
    )
    console.show_json(result) if options.json else _show_overlap(result)


def _pipeline_options(options: Options) -> "PipelineOptions":
    _import_extra("beam", "apache_beam", "This command needs Apache Beam")

    from apache_beam.options.pipeline_options import StandardOptions

    from pegasus_jax.corpus import runner
    from pegasus_jax.corpus.beam_internals import DATAFLOW_CLIENT

    if "dataflow" in str(StandardOptions(options.beam_options).runner).lower():
        _import_extra("dataflow", DATAFLOW_CLIENT, "Dataflow needs apache-beam[gcp]")
    return runner.pipeline_options(options.beam_options, options.own_flags)


def _import_extra(extra: str, module: str, need: str) -> None:
    logging.disable(logging.WARNING)  # Beam warns of each cloud library that it does without.
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{need} ({error}). {how_to_add(extra)}") from error
    finally:
        logging.disable(logging.NOTSET)


def _show_overlap(result: Mapping[str, Any]) -> None:
    facts = {"examples": result["examples"]}
    facts |= {name: f"{result[name]:,} ({share:.2%})" for name, share in result["shares"].items()}
    facts |= {name: result[name] for name in ("too_short", "documents", "matching_documents")}
    facts |= {"bad_rows": result["bad_rows"]} if result["bad_rows"] else {}
    console.show_facts(facts, as_json=False)
    for name, subsets in result["scores"].items():
        console.show(f"\n{name}\n{'':18}" + "".join(f"{key:>10}" for key in subsets["all"]))
        for subset, scores in subsets.items():
            examples, *means = scores.values()
            console.show(f"{subset:18}{examples:>10,}" + "".join(f"{x:>10.2f}" for x in means))
    longest = sorted(result["matches"], key=lambda row: -len(row["target"]))[:_SHOWN_MATCHES]
    if longest:
        console.show("\nThe longest matched targets (--out lists all):")
    for row in longest:
        target = " ".join(row["target"].split())[:200]
        place = f"{row['recall']:.2f} in {row['file']}:{row['line']}"
        console.show(f"  {row['index']}: {target}\n    {place}")
