"""Flags that several commands share. Each is shorthand for a gin binding."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pegasus_jax.errors import UserError, require
from pegasus_jax.metrics.support import DEFAULT_CHECKER

Options = argparse.Namespace
Parser = argparse.ArgumentParser

VOCAB_HELP = "a SentencePiece model or a tokenizer.json, where no checkpoint gives one"
CHECKER_HELP = f"the T5 that judges support (default: {DEFAULT_CHECKER})"
CHECKPOINT_HELP = (
    "a work directory (its latest step), WORKDIR/best or one step; or a hub name, a Transformers "
    "folder or a TensorFlow checkpoint"
)
FILES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "FILE"}
_ENCODING_HELP = "of text files that are not Unicode, such as cp1250 or shift_jis"


class Commands(Protocol):
    """What `add_subparsers` returns, for which argparse has no public name."""

    def add_parser(self, name: str, **options: Any) -> Parser: ...


def add_command(
    commands: Commands, run: Callable[[Options], None], name: str = "", text: str = ""
) -> Parser:
    """Unless told, names and describes a command after its function."""
    name, text = name or run.__name__, text or str(run.__doc__)
    parser = commands.add_parser(
        name, help=text.splitlines()[0], description=text, allow_abbrev=False
    )
    parser.set_defaults(command=run)
    return parser


def bind(parser: Parser, flag: str, setting: str, text: str, **options: Any) -> None:
    """A flag that sets one gin setting."""
    if "action" not in options or options["action"] == "extend":
        options.setdefault("metavar", "N" if options.get("type") is int else "NAME")
    parser.add_argument(flag, dest=setting, help=f"{text} [{setting}]", default=None, **options)


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")


def add_gin(parser: Parser) -> None:
    group = parser.add_argument_group("gin", "--gin.NAME=VALUE sets any setting.")
    many: dict[str, Any] = {"action": "append", "default": []}
    group.add_argument("--gin_file", metavar="FILE", help="a path, or a built-in file", **many)
    group.add_argument("--gin_bindings", metavar="BINDING", help="NAME = VALUE", **many)


def add_modules(parser: Parser) -> None:
    text = "a .py file or module that registers tasks, optimizers or trackers"
    bind(parser, "--module", "Data.modules", text, action="extend", nargs=1, metavar="FILE_OR_NAME")


def add_fields(parser: Parser) -> None:
    bind(parser, "--input-field", "Data.input_field", "the field with the document")
    text = "in plain text, a document is a file, paragraph or line"
    bind(parser, "--text-unit", "Data.text_unit", text, metavar="UNIT")
    bind(parser, "--encoding", "Data.encoding", _ENCODING_HELP)


def add_encoding(parser: Parser) -> None:
    """For a command without gin settings."""
    parser.add_argument("--encoding", metavar="NAME", help=_ENCODING_HELP)


def add_data(parser: Parser) -> None:
    bind(parser, "--data", "Data.files", "files, globs or folders, or tfds:NAME", **FILES)
    bind(parser, "--task", "Data.task", "a task or mixture; with --data it reads those files")
    add_modules(parser)
    add_fields(parser)
    bind(parser, "--target-field", "Data.target_field", "the field with the summary")
    text = "skip and count broken rows"
    bind(parser, "--skip-bad-rows", "Data.skip_bad_rows", text, action="store_true")
    bind(parser, "--language", "Data.language", "an ISO 639 code, such as de", metavar="CODE")


def add_examples(parser: Parser) -> None:
    add_input(parser)
    bind(parser, "--target-length", "Data.target_length", "tokens in a target row", type=int)


def add_input(parser: Parser) -> None:
    bind(parser, "--vocab", "Data.vocab", VOCAB_HELP, metavar="FILE")
    bind(parser, "--input-length", "Data.input_length", "tokens in an input row", type=int)
    text = "put before each document, in place of the checkpoint's; '' for none"
    bind(parser, "--prefix", "Data.prefix", text, metavar="TEXT")


def add_long_documents(parser: Parser) -> None:
    text = "of a document that does not fit, read the principal sentences (whole) or the start"
    bind(
        parser,
        "--long-documents",
        "Data.long_documents",
        text,
        metavar="whole|cut",
        choices=("whole", "cut"),
    )


def add_objective(parser: Parser) -> None:
    text = "random, lead, ind_orig, ind_uniq, seq_orig, seq_uniq, stochastic, long, mlm, mlm_gsg"
    text += " or span_corruption"
    parser.add_argument("--objective", metavar="NAME", help=text)
    text = "the share of sentences to choose, or in span corruption of tokens"
    bind(parser, "--gap-ratio", "Objective.gap_ratio", text, type=float, metavar="R")


def add_check(parser: Parser) -> None:
    text = "have a model check each sentence against its document"
    parser.add_argument("--check", action="store_true", help=text)
    parser.add_argument("--checker", metavar="PATH", help=f"implies --check; {CHECKER_HELP}")


def checker_name(options: Options) -> str | None:
    """None if nothing is to be checked."""
    return DEFAULT_CHECKER if options.check and options.checker is None else options.checker


def add_mesh(parser: Parser) -> None:
    parser.add_argument("--mesh", metavar="data=2,fsdp=2,tensor=2", help="devices on each axis")


def add_tpu(parser: Parser, *, required: bool = False) -> None:
    text = "a slice such as v5e-256; applies its preset from gin/hardware"
    bind(parser, "--tpu", "Hardware.tpu", text, metavar="SLICE", required=required)
    bind(parser, "--slices", "Hardware.slices", "how many such slices", type=int)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def split_gin_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The ordinary arguments, and the bindings of the --gin.NAME=VALUE ones."""
    overrides = [each.removeprefix("--gin.") for each in arguments if each.startswith("--gin.")]
    for override in overrides:
        require("=" in override, f"--gin.{override} has no value. Write --gin.{override}=VALUE.")
    return [each for each in arguments if not each.startswith("--gin.")], overrides


def gin_inputs(options: Options) -> tuple[list[str], list[str]]:
    """Gin files and bindings. Flags override files, and explicit bindings override flags."""
    from pegasus_jax.config import parsing

    given = {name: value for name, value in vars(options).items() if value is not None}
    presets = [
        parsing.preset(kind, given[kind]) for kind in ("model", "objective") if kind in given
    ]
    values = {name: value for name, value in given.items() if "." in name}
    if "mesh" in given:
        values |= {"Mesh.data": None, "Mesh.fsdp": None, "Mesh.tensor": 1} | _mesh(given["mesh"])
    files = given.get("gin_file", [])
    if "Hardware.tpu" in values:
        slices = values.setdefault("Hardware.slices", 1)
        files = parsing.with_hardware_presets(files, values["Hardware.tpu"], slices)
    bindings = [
        *parsing.as_bindings(values),
        *given.get("gin_bindings", ()),
        *options.gin_overrides,
    ]
    return [*files, *presets], bindings


def _mesh(text: str) -> dict[str, int]:
    sizes = {}
    for part in text.replace(" ", "").split(","):
        axis, _, size = part.partition("=")
        if axis not in ("data", "fsdp", "tensor") or not size.isdecimal():
            raise UserError(
                f"--mesh has {part!r}. Give sizes to data, fsdp or tensor, as in "
                "--mesh data=2,fsdp=2,tensor=2."
            )
        sizes[f"Mesh.{axis}"] = int(size)
    return sizes
