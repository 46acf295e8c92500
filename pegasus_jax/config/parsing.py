"""From gin files and bindings to frozen dataclasses. Nothing below this module knows of gin."""

import contextlib
import dataclasses
import io
import os
import re
import tokenize
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import chardet
import gin
import pegasus_gin

from pegasus_jax.config.sections import SECTIONS, RunConfig
from pegasus_jax.data.config import TFDS_PREFIX
from pegasus_jax.data.readers.hub import HubData, is_on_hub
from pegasus_jax.data.readers.open_file import UNICODE
from pegasus_jax.errors import UserError, require, suggest
from pegasus_jax.interop.folders import is_hub_name
from pegasus_jax.runtime import internals, paths
from pegasus_jax.runtime.hardware import Slice
from pegasus_jax.runtime.typed import as_declared
from pegasus_jax.store import migrate
from pegasus_jax.text.words import language_code, stop_words

GIN_FOLDER = paths.Path(next(filter(os.path.isdir, pegasus_gin.__path__)))
_PATH_SETTINGS = (
    "Data.files",
    "Data.sources",
    "Data.tfds_dir",
    "Data.validation_files",
    "Data.vocab",
    "Training.checker",
    "Training.init_from",
)
_INCLUDE = re.compile(r"^include '(?:gin/)?(.*)'$", re.MULTILINE)
_SETTINGS: list[str] = []


def register(name: str, section: Any) -> None:
    gin.register(name, module="pegasus_jax")(section)
    _SETTINGS.extend(f"{name}.{field.name}" for field in dataclasses.fields(section))


for _name, _section in SECTIONS.items():
    register(_name, _section)


def preset(kind: str, name: str) -> str:
    """The built-in gin file for a --model or an --objective."""
    names = [file.stem for file in (GIN_FOLDER / f"{kind}s").glob("*.gin")]
    require(name in names, f"There is no {kind} {name!r}. {suggest(name, names)}")
    return str(GIN_FOLDER / f"{kind}s" / f"{name}.gin")


def with_hardware_presets(files: Sequence[str], tpu: str, slices: int) -> list[str]:
    """The gin files for a --tpu, and then the user's, which may tune them."""
    chosen, folder = Slice.parse(tpu), GIN_FOLDER / "hardware"
    generation = str(folder / f"{chosen.generation.name}.gin")
    own = (folder / f"{name}.gin" for name in (chosen.name, f"{chosen.name}x{slices}"))
    ordered = [generation, *(str(file) for file in own if file.exists())]
    for file in files:
        # A run's record has the XLA flags of the hardware that it was on before.
        ordered += [file, generation] if os.path.basename(file) == "config.gin" else [file]
    return ordered


def parse(files: Sequence[paths.PathLike], bindings: Sequence[str]) -> str:
    """Replaces gin's state, and returns it as text."""
    gin.clear_config()
    for file in files:
        _parse(f"include {os.fspath(file)!r}", os.fspath(file))
    for binding in bindings:
        _parse(migrate.gin_text(binding, "A binding"), f"the binding {binding!r}")
    text = gin.config_str()
    _refuse_unused_macros(text)
    return text


def load(files: Sequence[paths.PathLike] = (), bindings: Sequence[str] = ()) -> RunConfig:
    """Later files override earlier ones, and bindings override files."""
    _refuse_scopes(parse(files, bindings))
    given: dict[str, Any] = {}
    for name, section in SECTIONS.items():
        try:
            values = gin.get_bindings(f"pegasus_jax.{name}")
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} uses a macro that has no value. Define it. {error}") from error
        kinds = typing.get_type_hints(section)
        given |= {f"{name}.{k}": checked(f"{name}.{k}", x, kinds[k]) for k, x in values.items()}
    config = RunConfig(given)
    for name in SECTIONS:
        if name != "Model":  # That needs its family's and its checkpoint's settings first.
            getattr(config, name.lower())  # Refuses wrong values before anything is loaded.
    if config.objective.stop_list:
        stop_words(config.data.language)
    return config


@contextlib.contextmanager
def skipping_files(is_skipped: Callable[[str], bool]) -> Iterator[None]:
    """Has `load` take some gin files for empty, without looking for them."""
    stop_skipping = internals.prefer_gin_reader(lambda name: io.StringIO(), is_skipped)
    try:
        yield
    finally:
        stop_skipping()


def as_bindings(values: Mapping[str, Any]) -> list[str]:
    return [f"{name} = {value!r}" for name, value in values.items()]


def _find(name: str) -> paths.Path | None:
    """A gin file by its path, or by its name among the built-in ones, with or without gin/."""
    built_in = GIN_FOLDER / name.removeprefix("gin/")
    files = (paths.as_path(name), built_in)
    return next((file for file in files if paths.exists(file) and not file.is_dir()), None)


def _open(name: str) -> io.StringIO:
    file = typing.cast(paths.Path, _find(name))
    content = paths.read_bytes(file)
    found = chardet.detect(content, include_encodings=UNICODE, no_match_encoding="utf-8")
    source = content.decode(found["encoding"] or "utf-8")
    if file.parent.parent == GIN_FOLDER:  # A user's file of the same name must not alter a recipe.
        source = _INCLUDE.sub(lambda found: f"include {str(GIN_FOLDER / found[1])!r}", source)
    text = io.StringIO(migrate.gin_text(source, name), newline=None)
    text.name = name
    return text


# Ahead of gin's own reader, which knows neither gs:// nor a byte order mark.
internals.prefer_gin_reader(_open, _find)


def _no_such_file(name: str) -> UserError:
    known = [str(file.relative_to(GIN_FOLDER)) for file in GIN_FOLDER.glob("*/*.gin")]
    return UserError(f"There is no gin file {name}. {suggest(name, known)}")


def _parse(text: str, source: str) -> None:
    try:
        gin.parse_config(text)
    except paths.StorageError:
        raise
    except OSError as error:
        missing = re.search(r"Unable to open file: (.*?)\. Searched", str(error))
        if not missing:
            raise UserError(f"Cannot read {source}: {str(error).splitlines()[0]}") from error
        raise _no_such_file(missing[1]) from error
    except TypeError as error:
        # Gin's search for a missing runs/NAME.gin takes a local runs/ folder for a package.
        included = re.search(r"include ['\"](.*?)['\"]", str(error))
        if not included:
            raise
        raise _no_such_file(included[1]) from error
    except (SyntaxError, tokenize.TokenError, UnicodeError) as error:
        line = getattr(error, "text", None)
        where = f" at {line.strip()!r}" if line and line.strip() != text.strip() else ""
        raise UserError(
            f"Cannot parse {source}{where}. A binding is NAME = VALUE, in UTF-8, with a Python "
            """value. Text needs quotes, in a shell twice: --gin.Data.task="'xsum'"."""
        ) from error
    except (ValueError, ImportError) as error:
        raise UserError(f"In {source}: {_explain(str(error))}") from error


def _explain(message: str) -> str:
    if field := re.search(
        r"Configurable '([\w.]+)' doesn't have a parameter named '(\w+)'", message
    ):
        section = field[1].rpartition(".")[2]
        elsewhere = [name for name in _SETTINGS if name.endswith(f".{field[2]}")]
        near = elsewhere or [name for name in _SETTINGS if name.startswith(f"{section}.")]
        name = f"{section}.{field[2]}"
        return f"there is no setting {name}. {suggest(name, near)}"
    if unknown := re.search(r"No configurable matching '([\w.]+)'", message):
        sections = {name.partition(".")[0] for name in _SETTINGS}
        return f"there is no section {unknown[1]}. {suggest(unknown[1], sections)}"
    return message


def _refuse_unused_macros(text: str) -> None:
    """Gin accepts any macro, so a mistyped one would do nothing, silently."""
    for name in re.findall(r"^([\w/]+) = ", text, re.MULTILINE):
        require(
            re.search(rf"%{name}\b", text) is not None,
            f"{name} is set, but it is not a setting and nothing refers to %{name}. A setting has "
            "a section, as in Training.steps; a work directory's config.gin lists them all.",
        )


def _refuse_scopes(text: str) -> None:
    if scoped := re.search(rf"^[\w/]+/((?:{'|'.join(SECTIONS)})\.\w+)", text, re.MULTILINE):
        raise UserError(f"{scoped[0]} has a scope, and would be ignored. Write {scoped[1]}.")


def checked(name: str, value: Any, kind: Any) -> Any:
    value = as_declared(name, value, kind)
    if name == "Data.language":
        return language_code(value)
    if name == "Data.modules":
        return tuple(_absolute(module) if module.endswith(".py") else module for module in value)
    if name in ("Data.files", "Data.validation_files") and isinstance(value, str):
        value = (value,)
    if name in ("Training.init_from", "Training.checker") and is_hub_name(value):
        return value
    return _absolute(value) if name in _PATH_SETTINGS else value


def _absolute(value: Any) -> Any:
    """Makes paths absolute, so that a saved configuration replays from any folder."""
    if isinstance(value, dict):
        return {key: _absolute(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_absolute, value))
    if value is None or value.startswith(TFDS_PREFIX):
        return value
    if is_on_hub(value):
        return str(HubData.of(value))
    require(value != "", "An empty path was given. Check the command for an unset variable.")
    return str(paths.as_path(value))
