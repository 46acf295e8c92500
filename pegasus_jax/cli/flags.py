"""Makes a command's parser from the declarations of its flags."""

import argparse
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from pegasus_jax.api.keywords import Options as Options
from pegasus_jax.api.options import flags_of
from pegasus_jax.errors import require

Parser = argparse.ArgumentParser

CHECKPOINT_HELP = (
    "a work directory (its latest step), WORKDIR/best or one step; or a hub name, a Transformers "
    "folder or a TensorFlow checkpoint"
)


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


def add(parser: Parser, *groups: type, required: str = "") -> None:
    """The flags that `api.options` declares."""
    decoding = parser.add_argument_group("decoding", "Those left out are the checkpoint's.")
    for name, (kind, flag) in flags_of(*groups).items():
        is_decoding = str(flag.setting).startswith("Decoding.")
        parsing: dict[str, Any] = {"dest": flag.setting or name, "default": None}
        parsing["required"] = name == required
        if kind is bool:
            parsing["action"] = argparse.BooleanOptionalAction if is_decoding else "store_true"
        elif typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            parsing |= {"choices": choices, "metavar": "|".join(choices)}
        else:
            reader = positive if flag.is_positive else _READERS.get(kind, str)
            is_whole = int in (kind, flag.parsing.get("type"))
            parsing |= {
                "type": reader,
                "metavar": "N" if is_whole else "R" if kind is float else "NAME",
            }
        place: Any = decoding if is_decoding else parser
        place.add_argument(f"--{name.replace('_', '-')}", help=flag.text, **parsing | flag.parsing)


def add_checkpoint(parser: Parser) -> None:
    parser.add_argument("--checkpoint", required=True, metavar="PATH", help=CHECKPOINT_HELP)


def bind(parser: Parser, flag: str, setting: str, text: str, **options: Any) -> None:
    """A flag that sets one gin setting."""
    if "action" not in options:
        options.setdefault("metavar", "N" if options.get("type") is int else "NAME")
    parser.add_argument(flag, dest=setting, help=f"{text} [{setting}]", default=None, **options)


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")


def add_gin(parser: Parser) -> None:
    group = parser.add_argument_group("gin", "--gin.NAME=VALUE sets any setting.")
    many: dict[str, Any] = {"action": "append", "default": []}
    group.add_argument("--gin_file", metavar="FILE", help="a path, or a built-in file", **many)
    group.add_argument("--gin_bindings", metavar="BINDING", help="NAME = VALUE", **many)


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


def _stop_rule(text: str) -> bool | str:
    rules: dict[str, bool | str] = {"false": False, "true": True, "never": "never"}
    if text.lower() not in rules:
        raise argparse.ArgumentTypeError(f"{text!r} is not false, true or never")
    return rules[text.lower()]


_READERS: dict[Any, Callable] = {int: int, float: float, bool | Literal["never"]: _stop_rule}
