"""The entry point: parses the command line, and turns errors into exit statuses."""

import argparse
import gc
import glob
import importlib.metadata
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from pegasus_jax.cli import (
    checkpoint_commands,
    console,
    corpus_commands,
    data_commands,
    demo,
    pod_commands,
    score_commands,
    study_commands,
    summary_commands,
    train_commands,
)
from pegasus_jax.cli.flags import split_gin_overrides
from pegasus_jax.errors import Preempted, RunError, UserError, is_disk_full, lack_of_memory
from pegasus_jax.runtime.memory import TPU_FILES

EXIT_FAILED, EXIT_USER_ERROR, EXIT_PREEMPTED, EXIT_INTERRUPTED = 1, 2, 75, 130
_FAREWELL_SECONDS = 30
_COUNTS_OF_HOSTS = {"JAX_NUM_PROCESSES", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}
_COMMAND_MODULES = (
    demo,
    data_commands,
    corpus_commands,
    train_commands,
    pod_commands,
    score_commands,
    summary_commands,
    study_commands,
    checkpoint_commands,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pegasus-jax",
        description="PEGASUS: gap-sentence pre-training and abstractive summarization.",
        epilog="Exit status: 0 done; 2 wrong input or configuration; 75 stopped and saved, run "
        "the same command again; 1 anything else.",
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("pegasus-jax")
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.add_commands(commands)
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    arguments, overrides = split_gin_overrides(arguments)
    parser = build_parser()
    options, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown and not hasattr(options, "beam_options"):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.beam_options = unknown
    if overrides and not hasattr(options, "gin_bindings"):
        raise UserError("This command takes no gin bindings. Leave out the --gin. flags.")
    options.gin_overrides = overrides
    options.parse = _parse  # The demo runs other commands.
    return options


def main(arguments: Sequence[str]) -> int:
    console.set_up()
    # Full collections, while the libraries load, would take a quarter of the start-up.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        options = _parse(arguments)
        if not vars(options).get("is_for_a_pod") and not _may_have_other_hosts():
            from pegasus_jax.cli.first_look import refuse_missing_paths

            refuse_missing_paths(options)
        options.command(options)
    except UserError as error:
        console.complain(f"error: {error}")
        return EXIT_USER_ERROR
    except Preempted as stop:
        console.complain(f"{stop} Run the same command again to go on.")
        return EXIT_PREEMPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
    except PermissionError as error:
        console.complain(f"error: {error}. Check the path and its permissions.")
        return EXIT_USER_ERROR
    except Exception as error:
        if not (message := _explain(error)):
            raise
        console.complain(f"error: {message}")
        return EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return 0


def _may_have_other_hosts() -> bool:
    """Hosts must refuse together, and a file may be on the first alone."""
    return bool(os.environ.keys() & _COUNTS_OF_HOSTS) or any(map(glob.glob, TPU_FILES))


def _explain(error: Exception) -> str | None:
    """None for a bug, which keeps its traceback."""
    if lack := lack_of_memory(error):
        return (
            f"{lack} Free some, or ask for less: where a model runs, a lower --batch-size, "
            "--beam-size or --input-length."
        )
    if isinstance(error, OSError) and is_disk_full(error):
        where = f" for {error.filename}" if error.filename else ""
        return (
            f"The disk is full{where} ({error.strerror}). Free some space, and run the same "
            "command again."
        )
    if type(error).__module__ in ("gcsfs.retry", "google.auth.exceptions"):  # By way of a library.
        return f"Cloud Storage failed: {error}"
    return str(error) if isinstance(error, RunError | OSError) else None


def run() -> None:
    if os.environ.keys() & _COUNTS_OF_HOSTS:
        console.keep_native_output_off_stdout()
    try:
        status = main(sys.argv[1:])
    except Exception:
        traceback.print_exc()
        status = EXIT_FAILED
    if status == EXIT_USER_ERROR:
        # If the error was this host's alone, the others never come to JAX's farewell.
        watchdog = threading.Timer(_FAREWELL_SECONDS, os._exit, [status])
        watchdog.daemon = True
        watchdog.start()
    if status not in (EXIT_FAILED, EXIT_INTERRUPTED):
        sys.exit(status)
    # An orderly exit waits for the other hosts and for saves, which after a failure may never come.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
