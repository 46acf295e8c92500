"""Runs a Beam pipeline, and brings back its result or the reason that it failed."""

import argparse
import contextlib
import json
import logging
import os
import re
import shlex
import sys
import urllib.parse
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from pegasus_jax import paths
from pegasus_jax.errors import RunError, UserError, require

# Beam's default, DirectRunner, would download Prism.
IN_PROCESS = "FnApiRunner"
SCRATCH_PREFIX = ".beam-"
_EXPLAINED = re.compile(r"<(UserError|RunError): ([\w%/,.:~ -]+)>")


def pipeline_options(arguments: Sequence[str]) -> PipelineOptions:
    options = PipelineOptions(list(arguments))
    standard, direct = options.view_as(StandardOptions), options.view_as(DirectOptions)
    standard.runner = standard.runner or IN_PROCESS
    parsers: list[argparse.ArgumentParser] = []
    with _quiet(options):
        options.get_all_options(add_extra_args_fn=parsers.append)
    unknown = parsers[0].parse_known_args(arguments)[1]
    if not is_local(options):  # A job server has options of its own. None is spelled as ours are.
        unknown = [each for each in unknown if re.match(r"--\w+-", each)]
    require(
        not unknown,
        f"{' '.join(unknown)} is neither a flag of this command nor a Beam pipeline option. "
        "See --help.",
    )
    require(direct.direct_num_workers >= 0, "--direct_num_workers is negative. Give 1 or more.")
    try:
        beam.runners.create_runner(standard.runner)
    except (ValueError, ImportError, AttributeError) as error:
        raise UserError(f"Beam cannot use --runner {standard.runner}. {error}") from error
    return options


def is_local(options: PipelineOptions) -> bool:
    return bool(re.search("(?i)fnapi|direct|prism", options.view_as(StandardOptions).runner))


def run(
    build: Callable[[beam.Pipeline], beam.PCollection], options: PipelineOptions, folder: paths.Path
) -> Any:
    """The one JSON value that the pipeline ends in. It comes back through a file in `folder`."""
    with scratch_file(folder) as result, _quiet(options):
        try:
            pipeline = beam.Pipeline(_in_processes(options), options)
        except ValueError as error:
            raise UserError(f"The Beam options are incomplete or wrong. {error}") from error
        try:
            with pipeline:
                _ = build(pipeline) | "Hand back" >> beam.Map(_write_json, str(result))
        except Exception as error:
            if found := _EXPLAINED.search(str(error)):
                kind = UserError if found[1] == "UserError" else RunError
                raise kind(urllib.parse.unquote(found[2], errors="surrogatepass")) from error
            if "Channel closed prematurely" in str(error):
                raise RunError(
                    "A worker process died, perhaps for lack of memory. Run the command again, "
                    "with fewer --direct_num_workers."
                ) from error
            raise
        if not paths.exists(result):
            raise RunError(
                f"The job left no result in {folder}. It was cancelled, or its workers see other "
                "files than this machine does: on a cluster, use gs:// paths."
            )
        return json.loads(paths.read_bytes(result))


@contextlib.contextmanager
def scratch_file(folder: paths.Path) -> Iterator[paths.Path]:
    file = folder / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}"
    try:
        yield file
    finally:
        if paths.exists(file):
            file.unlink()


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """For workers. A runner passes on only an error's text, in which `run` finds this again."""
    try:
        yield
    except (UserError, OSError) as error:
        kind = "UserError" if isinstance(error, UserError | PermissionError) else "RunError"
        message = urllib.parse.quote(str(error), safe="/,.: ", errors="surrogatepass")
        raise RuntimeError(f"<{kind}: {message}>") from error


def _in_processes(options: PipelineOptions) -> FnApiRunner | None:
    """Several workers get a process each, as with `multi_processing` but without its chatter."""
    direct = options.view_as(DirectOptions)
    is_default = options.view_as(StandardOptions).runner == IN_PROCESS
    if (
        not is_default
        or direct.direct_num_workers == 1
        or direct.direct_running_mode != "in_memory"
    ):
        return None
    command = shlex.join([sys.executable, "-m", "apache_beam.runners.worker.sdk_worker_main"])
    command += "" if os.environ.get("PEGASUS_VERBOSE") else " 2>/dev/null"
    return FnApiRunner(SubprocessSDKEnvironment.from_command_string(command))


def _write_json(value: Any, file: str) -> None:
    with explaining_errors():
        paths.write_bytes(paths.Path(file), json.dumps(value).encode())


@contextlib.contextmanager
def _quiet(options: PipelineOptions) -> Iterator[None]:
    """A local runner logs the traceback of each error. A cluster's log is worth having."""
    root = logging.getLogger()
    level = root.level
    if is_local(options) and not os.environ.get("PEGASUS_VERBOSE"):
        root.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        root.setLevel(level)
