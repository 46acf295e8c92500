"""Results go to standard output; everything else, and no library's chatter, to standard error."""

import contextlib
import itertools
import json
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from pegasus_jax.runtime.display import Part, Rows, as_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the line feed.


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            complain(f"warning: {record.getMessage()}")
        elif is_first_host():
            complain(record.getMessage())


def set_up() -> None:
    """Call before JAX or TensorFlow loads. PEGASUS_VERBOSE=1 lets their messages through."""
    logger = logging.getLogger("pegasus_jax")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A terminal may be unable to show a document's text.
            stream.reconfigure(errors="backslashreplace")
    if os.environ.get("PEGASUS_VERBOSE"):
        logging.basicConfig(level=logging.INFO)
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its banner ignores the log level.
    warnings.simplefilter("ignore")
    for name in ("absl", "asyncio", "gcsfs", "tensorflow", "root"):  # Gin logs to the root.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(event: Any) -> None:
    """Once one array of a checkpoint has failed, each of the others finds Orbax's loop closed."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def keep_native_output_off_stdout() -> None:
    """Gloo, which joins CPU hosts, announces each connection on standard output."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2 if os.environ.get("PEGASUS_VERBOSE") else os.open(os.devnull, os.O_WRONLY), 1)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A closed terminal and SIGTERM act as Ctrl-C does, so that a command can tidy up."""
    earlier = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


def is_first_host() -> bool:
    jax = sys.modules.get("jax")
    return not (jax and jax.distributed.is_initialized()) or jax.process_index() == 0


def complain(message: str) -> None:
    try:
        tqdm.write(printable(message), file=sys.stderr)
    except OSError:  # A closed terminal or pipe must not stop a run from saving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def show(text: str) -> None:
    if is_first_host():
        print(printable(text), flush=True)


def show_json(value: Any) -> None:
    show(json.dumps(value))


def show_facts(facts: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        show_json(facts)
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        show(f"{name:{width}}  {as_text(value)}")


def show_result(facts: Mapping[str, Any], parts: Iterable[Part], *, as_json: bool) -> None:
    if as_json:
        show_json(facts)
    else:
        show("\n\n".join(part if isinstance(part, str) else _aligned(part) for part in parts))


def _aligned(table: Rows) -> str:
    rows = [list(map(printable, row)) for row in table]
    first, *widths = (max(map(len, x)) for x in itertools.zip_longest(*rows, fillvalue=""))

    def line(name: str, *cells: str) -> str:
        padded = (f"  {cell:>{max(width, 14)}}" for cell, width in zip(cells, widths, strict=False))
        return (name.ljust(first) + "".join(padded)).rstrip()

    return "\n".join(itertools.starmap(line, rows))


def printable(text: str) -> str:
    """Text from a document, with no control character left to steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
