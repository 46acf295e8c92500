"""preview."""

import html
import logging
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from pegasus_jax.api import settings
from pegasus_jax.api.keywords import Options, as_options, gin_options, with_keywords
from pegasus_jax.api.options import Bindings, GinFiles, PreviewFlags
from pegasus_jax.runtime.display import without_mathematics

log = logging.getLogger(__name__)


class Previews(list[dict[str, Any]]):
    """What `preview --json` prints."""

    def _repr_html_(self) -> str:
        return without_mathematics("<hr>".join(map(_as_html, self)))


@with_keywords
def preview(
    *, gin_files: GinFiles = (), gin_bindings: Bindings = (), **flags: Unpack[PreviewFlags]
) -> Previews:
    """The first examples that training would make. A notebook shows their gap sentences marked.

    The keywords are the command's flags:
    """
    gin = gin_options(gin_files, gin_bindings)
    options = as_options(PreviewFlags, flags, **gin)
    return Previews(examples(options, log.info))


def examples(options: Options, report: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    config = settings.load(options)

    from pegasus_jax.config.previews import previews

    return previews(config, options.limit, report, has_model=bool(options.model))


def _as_html(example: dict[str, Any]) -> str:
    sentences = enumerate(map(html.escape, example["sentences"]))
    marked = (
        f"<mark>{text}</mark>" if at in example["selected"] else text for at, text in sentences
    )
    parts = {
        "The document, with its gap sentences marked": " ".join(marked),
        "The model reads": html.escape(example["inputs"]),
        "It learns to write": html.escape(example["targets"]),
    }
    return "".join(f"<p><b>{name}:</b> {text}</p>" for name, text in parts.items() if text)
