"""vocab, tasks and preview."""

import logging
from typing import TYPE_CHECKING, Any

from pegasus_jax.api import previewing, settings
from pegasus_jax.api.options import DataFlags, ModuleFlags, PreviewFlags
from pegasus_jax.cli import console, flags
from pegasus_jax.cli.flags import Commands, Options
from pegasus_jax.errors import UserError, require

if TYPE_CHECKING:
    from pegasus_jax.runtime import paths

log = logging.getLogger(__name__)

_EVERY_NTH_TEXT_CHECKS_COVERAGE = 20
_CHARACTERS_SHOWN = 10
_MASK_NAME = r"\[MASK[12]\]|<extra_id_\d+>"


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, vocab)
    flags.add(parser, DataFlags)
    flags.bind(parser, "--size", "Data.vocab_pieces", "pieces (default: 8,000)", type=int)
    parser.add_argument("--out", required=True, metavar="FILE", help="the model file to write")
    flags.bind(parser, "--type", "Data.vocab_type", "unigram (the default) or bpe")
    text = "fold case, so that the model reads and writes lower case"
    flags.bind(parser, "--lowercase", "Data.vocab_lowercase", text, action="store_true")
    text = "the most text to learn from (default: 2,500 a piece, and at least 20 million)"
    parser.add_argument("--sample-characters", type=flags.positive, metavar="N", help=text)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the sample")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier vocabulary")
    flags.add_json(parser)
    flags.add_gin(parser)

    parser = flags.add_command(commands, tasks)
    flags.add(parser, ModuleFlags)
    flags.add_json(parser)

    parser = flags.add_command(commands, preview)
    flags.add(parser, PreviewFlags)
    flags.add_json(parser)
    flags.add_gin(parser)


def vocab(options: Options) -> None:
    """Train a SentencePiece vocabulary on a sample of the data."""
    from pegasus_jax.runtime import paths
    from pegasus_jax.store.guard import require_ours

    run = settings.load(options)
    out = paths.as_path(options.out)
    require_ours(out, _is_our_vocabulary, "a vocabulary that pegasus-jax trained", "--out")

    from pegasus_jax.data.seqio import registry
    from pegasus_jax.data.seqio.bound import TaskSettings
    from pegasus_jax.data.stream import sampling
    from pegasus_jax.text.vocabulary_training import measure_coverage, train_vocabulary

    size = run.data.vocab_pieces
    characters = options.sample_characters or sampling.vocabulary_sample_size(size)
    found = registry.find_tasks(TaskSettings(run.data), pairs=bool(run.data.target_field))
    texts = sampling.sample_texts(registry.mixing_rates(found), characters, options.seed)
    for each in found:
        each.report("")
    # Coverage is measured on text that the trainer never saw, where there is enough to spare.
    unseen = texts
    if len(texts) >= 50 * _EVERY_NTH_TEXT_CHECKS_COVERAGE:
        unseen = texts[::_EVERY_NTH_TEXT_CHECKS_COVERAGE]
        del texts[::_EVERY_NTH_TEXT_CHECKS_COVERAGE]
    paths.make_folder(out.parent)
    log.info(f"Training {size:,} pieces on {sum(map(len, texts)):,} characters.")
    vocabulary = train_vocabulary(
        texts, size, run.data.vocab_type, lowercase=run.data.vocab_lowercase
    )
    require(
        options.overwrite or not out.exists() or out.read_bytes() == vocabulary.model,
        f"{options.out} exists already and is another vocabulary. Choose another --out, or pass "
        "--overwrite.",
    )
    paths.write_bytes(out, vocabulary.model)

    coverage = measure_coverage(vocabulary, unseen, () if unseen is texts else texts)
    if options.json:
        console.show_json(
            {
                "path": str(out),
                "ids": vocabulary.size,
                "sha256": vocabulary.digest,
                "unknown_rate": coverage.unknown_rate,
                "lost_characters": dict(coverage.lost_characters),
                "changed_characters": {
                    old: {"to": new, "count": count}
                    for old, new, count in coverage.changed_characters
                },
            }
        )
        return
    lost = [f"{char!r} ({count})" for char, count in coverage.lost_characters]
    changed = [f"{old!r} to {new!r} ({count})" for old, new, count in coverage.changed_characters]
    console.show(
        f"Wrote {options.out}: {vocabulary}.\n"
        f"Unknown tokens: {coverage.unknown_rate:.3%} of {coverage.tokens:,} in "
        f"{'the sample' if unseen is texts else 'held-out text'}.\n"
        f"Commonest lost characters: {_commonest(lost)}.\n"
        f"Commonest changed characters: {_commonest(changed)}."
    )


def _commonest(entries: list[str]) -> str:
    others = len(entries) - _CHARACTERS_SHOWN
    shown = ", ".join(entries[:_CHARACTERS_SHOWN]) or "none"
    return f"{shown}, and {others:,} more that --json lists" if others > 0 else shown


def _is_our_vocabulary(file: "paths.Path") -> bool:
    from sentencepiece import sentencepiece_model_pb2

    from pegasus_jax.text.vocabulary import Vocabulary

    try:
        vocabulary = Vocabulary.load(file)
    except UserError:
        return False
    if vocabulary.kind != "pegasus":
        return False
    # SentencePiece records the files that it learned from, and we give it none.
    proto = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.model)  # type: ignore[attr-defined]
    return not proto.trainer_spec.input


def tasks(options: Options) -> None:
    """List the tasks and mixtures. Reads no data."""
    from pegasus_jax.data.seqio import registry

    registry.import_tasks(vars(options)["Data.modules"] or ())
    for name in registry.registered_names():
        kind, source = registry.describe(name)
        if options.json:
            console.show_json({"name": name, "kind": kind, "source": source})
        else:
            console.show(f"{name:16}{kind:15}{source}")


def preview(options: Options) -> None:
    """Show the examples that training would make, and what is dropped, cut or unknown."""
    for example in previewing.examples(options, log.info if options.json else console.show):
        (console.show_json if options.json else _paint)(example)


def _paint(example: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    screen = Console(highlight=False)
    screen.rule(Text(example["task"]), align="left")
    for index, sentence in enumerate(example["sentences"]):
        score = f"{example['scores'][index]:.3f}" if example["scores"] else ""
        role = "gap" if index in example["masked"] else "kept" * (index in example["selected"])
        text = Text(console.printable(" ".join(sentence.split())), "bold yellow" if role else "")
        screen.print(Text(f"{index:3} {score:5} {role:4}", "cyan"), text, soft_wrap=True)
    for side, style in (("inputs", "dim"), ("targets", "green")):
        text = Text(console.printable(example[side]), style)
        text.highlight_regex(_MASK_NAME, "not dim bold yellow")
        screen.print(Text(f"\n{side}:", "bold"), text, soft_wrap=True)
    screen.print()
