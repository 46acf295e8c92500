"""What evaluate and summarize share: their flags, and the Writer that these describe."""

import argparse
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pegasus_jax.cli import flags
from pegasus_jax.cli.flags import Options, Parser, bind
from pegasus_jax.errors import require

if TYPE_CHECKING:
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.config.sections import RunConfig
    from pegasus_jax.inference.checker import Checker
    from pegasus_jax.inference.writer import Writer
    from pegasus_jax.runtime import paths


def add_decoding(parser: Parser) -> None:
    parser.add_argument("--checkpoint", required=True, metavar="PATH", help=flags.CHECKPOINT_HELP)
    flags.add_input(parser)
    flags.add_long_documents(parser)
    text = "documents at a time; fewer of those over 1,024 tokens"
    parser.add_argument("--batch-size", type=flags.positive, default=16, metavar="N", help=text)
    flags.add_check(parser)
    flags.add_mesh(parser)
    flags.add_json(parser)
    _add_settings(parser)
    flags.add_gin(parser)


def _add_settings(parser: Parser) -> None:
    group: Any = parser.add_argument_group("decoding", "Those left out are the checkpoint's.")

    def add(name: str, text: str, **options: Any) -> None:
        bind(group, f"--{name.replace('_', '-')}", f"Decoding.{name}", text, **options)

    add("beam_size", "1 is greedy", type=int)
    add("alpha", "the length penalty's exponent", type=float, metavar="A")
    text = "paper or transformers: whose penalty and beam search; the number is --alpha"
    add("length_penalty", text)
    text = "Transformers' stop rule: false, true or never"
    add("early_stopping", text, type=_stop_rule, metavar="RULE")
    add("min_length", "tokens in a summary", type=int)
    add("max_length", "tokens in a summary", type=int)
    add("max_sentences", "keep at most this many sentences, all whole", type=int)
    add("force_start", "write BART's <s> first", action=argparse.BooleanOptionalAction)
    add("force_end", "keep the last token for the end id", action=argparse.BooleanOptionalAction)
    add("no_repeat_ngram_size", "no run of this many tokens comes twice; 0 is off", type=int)
    text = "above 1, written tokens are less likely; 1 is off"
    add("repetition_penalty", text, type=float, metavar="R")
    text = "above 0, the --n-best summaries avoid each other's tokens"
    add("diversity", text, type=float, metavar="D")
    add("temperature", "above 0, sample", type=float, metavar="T")
    add("top_k", "sample among this many likeliest tokens; 0 is off", type=int)
    text = "sample among the likeliest tokens that reach this probability; 1 is off"
    add("top_p", text, type=float, metavar="P")
    add("seed", "for sampling", type=int)


def _stop_rule(text: str) -> bool | str:
    rules: dict[str, bool | str] = {"false": False, "true": True, "never": "never"}
    if text.lower() not in rules:
        raise argparse.ArgumentTypeError(f"{text!r} is not false, true or never")
    return rules[text.lower()]


def open_model(
    options: Options, out: str | None = None, *, is_batch_job: bool = False
) -> tuple["Checkpoint", "RunConfig", Callable[[], "Writer"]]:
    """The checkpoint, the configuration with its settings where none are given, and a loader.

    If `out` has unfinished work, the checkpoint is the one that it was begun with.
    """
    from pegasus_jax.config import parsing
    from pegasus_jax.config.defaults import to_use
    from pegasus_jax.inference.job_folder import HeldWeights, JobFolder
    from pegasus_jax.inference.writer import Writer
    from pegasus_jax.loading.opening import check_vocab, open_on_all_hosts
    from pegasus_jax.runtime import devices, hosts, paths
    from pegasus_jax.runtime.compilation_cache import keep_compiled_programs
    from pegasus_jax.runtime.hardware import HardwareConfig
    from pegasus_jax.store import migrate
    from pegasus_jax.text.window import reading_of, report_prefix

    run = parsing.load(*flags.gin_inputs(options))
    hardware = run.hardware if is_batch_job else HardwareConfig()
    devices.start_devices(hardware, run.mesh, deterministic=False)
    keep_compiled_programs()
    name = options.checkpoint
    if out:
        path = paths.as_path(out)
        held = JobFolder(path).weights if is_batch_job else HeldWeights(path)
        name = hosts.from_first(lambda: held.standing_for(options.checkpoint))
        if hosts.from_first(lambda: _began_by_cutting(path, is_batch_job=is_batch_job)):
            run = migrate.go_on_cutting(run, out)
    checkpoint = open_on_all_hosts(name, run.data.vocab)
    if flag := vars(options)["Data.vocab"]:  # A gin file's may be meant for training.
        hosts.together(lambda: check_vocab(checkpoint, flag))
    _check_model(options, run, checkpoint)
    run = run.with_defaults(to_use(checkpoint.about, run))
    hosts.together(lambda: checkpoint.about.decoding_with(run.given_decoding()))  # Before the data.
    report_prefix(run.data.prefix)
    load_writer = functools.partial(
        Writer,
        checkpoint,
        run.given_decoding(),
        n_best=vars(options).get("n_best") or 1,
        reading=reading_of(run.data),
        batch_size=options.batch_size,
        mesh=run.mesh,
        compute=run.compute,
    )
    return checkpoint, run, load_writer


def _check_model(options: Options, run: "RunConfig", checkpoint: "Checkpoint") -> None:
    """A gin file's settings may be meant for training, but a flag's cannot be."""
    named = {each.partition("=")[0].strip() for each in options.gin_overrides}
    for name, own in vars(checkpoint.about.model).items():
        require(
            (key := f"Model.{name}") not in named or run.given.get(key) == own,
            f"{key} is {own!r} in {checkpoint.name}, and only `finetune` changes a model. Give the "
            "setting to that, with --init-from, and with --steps 0 if you like.",
        )


def open_checker(options: Options, run: "RunConfig | None" = None) -> "Checker | None":
    if (name := flags.checker_name(options)) is None:
        return None

    from pegasus_jax.inference.checker import Checker
    from pegasus_jax.runtime.compilation_cache import keep_compiled_programs

    if run:
        return Checker(name, mesh=run.mesh, compute=run.compute)
    checker = Checker(name)
    keep_compiled_programs()
    return checker


def _began_by_cutting(out: "paths.Path", *, is_batch_job: bool) -> bool:
    from pegasus_jax.evaluation.results import Results
    from pegasus_jax.inference.job_folder import JobFolder
    from pegasus_jax.runtime import paths

    if is_batch_job:
        return JobFolder(out).began_by_cutting()
    of_tasks = (out / name for name in paths.names_in(out))  # A mixture has a folder for each.
    return Results(out).began_by_cutting() or any(Results(x).began_by_cutting() for x in of_tasks)
