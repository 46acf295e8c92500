"""How progress and results are shown, on a terminal and in a notebook."""

import base64
import contextlib
import functools
import html
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

Rows = Sequence[Sequence[str]]  # A table. The first row heads it, and so does one after a blank.
Part = str | Rows  # A paragraph or a table.

_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
_quieting = threading.Lock()
_said_once: list[Any] = []


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class _IntoTheCell(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_a_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_a_warning else sys.stdout
        print("warning: " * is_a_warning + record.getMessage(), file=stream, flush=True)


def log_into_the_notebook() -> None:
    """Unless its owner has set up logging to show or to hide our progress."""
    logger = logging.getLogger("pegasus_jax")
    is_set_up = logger.handlers or logger.level or logger.isEnabledFor(logging.INFO)
    if in_a_notebook() and not is_set_up:
        logger.handlers, logger.propagate = [_IntoTheCell()], False
        logger.setLevel(logging.INFO)


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """It only reads data, but complains of CUDA unless these are set as it loads."""
    with _quieting:  # A thread that comes second finds them set, and leaves them to the first.
        wanted = {} if os.environ.get("PEGASUS_VERBOSE") else _QUIET
        earlier = {k: os.environ.get(k) for k in wanted if os.environ.get(k) != wanted[k]}
        os.environ.update(wanted)
    try:
        yield
    finally:
        with _quieting:
            for name, value in earlier.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def said_once(warn: Callable[..., None]) -> Callable[..., None]:
    """For each run, however often it is called with the same arguments."""
    _said_once.append(remembering := functools.cache(warn))
    return remembering


def forget_what_was_said() -> None:
    for each in _said_once:
        each.cache_clear()


class _TextBar(tqdm):
    monitor_interval = 0  # Or a thread would outlive it.


class _NotebookBar(_TextBar):
    """Plain HTML, which needs no widgets and stays in a saved notebook."""

    _place: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import display

        text = "" if msg == "" else f"{self.n:,}/{self.total:,} {self.desc}"
        bar = f'<progress value="{self.n}" max="{self.total}"></progress> {html.escape(text)}'
        content = {"text/plain": text, "text/html": text and bar}
        if self._place:
            self._place.update(content, raw=True)
        else:
            self._place = display(content, raw=True, display_id=True)
        return True


def progress_bar(done: int, total: int, *, is_wanted: bool, stays: bool) -> tqdm:
    """It is disabled where nobody would see it move."""
    common = {"initial": done, "total": total, "leave": stays, "miniters": 1}
    if in_a_notebook():
        return _NotebookBar(disable=not is_wanted, file=io.StringIO(), mininterval=0.5, **common)
    layout, is_shown = "{n_fmt}/{total_fmt} |{bar}| {desc}", is_wanted and sys.stderr.isatty()
    return _TextBar(disable=not is_shown, dynamic_ncols=True, bar_format=layout, **common)


def as_text(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
    return str(value)


def as_html(parts: Iterable[Part], plots: dict[str, str] | None = None) -> str:
    """`plots` are SVG, by caption."""
    pieces = [f"<p>{html.escape(x)}</p>" if isinstance(x, str) else _table(x) for x in parts]
    for caption, svg in (plots or {}).items():
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        title = html.escape(caption)
        pieces.append(
            f'<div style="display: inline-block">{title}<br>'
            f'<img src="{source}" alt="{title}" style="margin: 0"></div>'
        )
    return without_mathematics("".join(pieces))


def without_mathematics(markup: str) -> str:
    """A notebook would set what lies between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def _table(rows: Rows) -> str:
    lines, tag = [], "th"
    for row in rows:
        cells = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in row)
        lines.append(f"<tr>{''.join(cells)}</tr>" * any(row))
        tag = "td" if any(row) else "th"
    return f"<table>{''.join(lines)}</table>"
