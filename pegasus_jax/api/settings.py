"""From a command's options to its gin settings, and to the models that they describe."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from pegasus_jax.api.keywords import Options
from pegasus_jax.errors import require
from pegasus_jax.metrics.support import DEFAULT_CHECKER

if TYPE_CHECKING:
    from pegasus_jax.checkpoints.checkpoint import Checkpoint
    from pegasus_jax.config.sections import RunConfig
    from pegasus_jax.inference.checker import Checker
    from pegasus_jax.inference.writer import Writer
    from pegasus_jax.runtime import paths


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


def load(options: Options) -> "RunConfig":
    from pegasus_jax.config import parsing

    return parsing.load(*gin_inputs(options))


def _mesh(given: str | Mapping[str, int]) -> dict[str, int]:
    parts = given.split(",") if isinstance(given, str) else [f"{k}={given[k]}" for k in given]
    sizes = {}
    for part in (part.replace(" ", "") for part in parts):
        axis, _, size = part.partition("=")
        require(
            axis in ("data", "fsdp", "tensor") and size.isdecimal(),
            f"--mesh has {part!r}. Give sizes to data, fsdp or tensor, as in "
            "--mesh data=2,fsdp=2,tensor=2.",
        )
        sizes[f"Mesh.{axis}"] = int(size)
    return sizes


def checker_name(options: Options) -> str | None:
    """None if nothing is to be checked."""
    return DEFAULT_CHECKER if options.check and options.checker is None else options.checker


def open_model(
    options: Options, out: str | None = None, *, is_batch_job: bool = False
) -> tuple["Checkpoint", "RunConfig", Callable[[], "Writer"]]:
    """The checkpoint, the configuration with its settings where none are given, and a loader.

    If `out` has unfinished work, the checkpoint is the one that it was begun with.
    """
    run = load(options)  # JAX loads only for sound settings.

    from pegasus_jax.config.defaults import to_use
    from pegasus_jax.inference.job_folder import HeldWeights, JobFolder
    from pegasus_jax.inference.writer import Writer
    from pegasus_jax.loading.opening import check_vocab, open_on_all_hosts
    from pegasus_jax.runtime import devices, hosts, paths
    from pegasus_jax.runtime.compilation_cache import keep_compiled_programs
    from pegasus_jax.runtime.hardware import HardwareConfig
    from pegasus_jax.store import migrate
    from pegasus_jax.text.window import reading_of, report_prefix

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
    if (name := checker_name(options)) is None:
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
