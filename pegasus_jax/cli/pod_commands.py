"""pod: what the scripts in launch/ run."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pegasus_jax.api.options import SliceFlags
from pegasus_jax.api.settings import checker_name, gin_inputs
from pegasus_jax.cli import console, flags, summary_commands, train_commands
from pegasus_jax.cli.flags import Commands, Options, Parser
from pegasus_jax.errors import require

if TYPE_CHECKING:
    from pegasus_jax.runtime.hardware import Slice
    from pegasus_jax.tpu.gke.cluster import JobSets
    from pegasus_jax.tpu.pod.checks import Checks
    from pegasus_jax.tpu.pod.control import VmJob
    from pegasus_jax.tpu.pod.records import JobRecords

_FlagTable = dict[str, tuple[str, dict[str, Any]]]

_STAGES = {
    "pretrain": "Pre-train",
    "finetune": "Fine-tune",
    "summarize": "Summarize files into --out",
}
_SWITCH, _NUMBER = {"action": "store_true"}, {"type": float, "metavar": "N"}
_DETACH_HELP = "leave the supervisor in the background of this machine"
# Each is None unless it is given, so that the other kind of launch can refuse it.
_VM_FLAGS: _FlagTable = {
    "--project": ("else gcloud's default", {}),
    "--runtime-version": ("else the generation's", {"metavar": "NAME"}),
    "--create-flag": (
        "for gcloud, as in --create-flag=--network=tpus",
        {"action": "append", "metavar": "FLAG"},
    ),
    "--internal-ip": ("for ssh to the workers", _SWITCH),
    "--release": ("delete the slice when the job ends", _SWITCH),
    "--detach": (_DETACH_HELP, _SWITCH),
    "--stall-minutes": (
        "without a step, before a restart; 4 times that if busy (default: 30)",
        _NUMBER,
    ),
    "--poll-seconds": ("between looks at the job (default: 30)", _NUMBER),
}
_GKE_FLAGS: _FlagTable = {
    "--image": ("built from the checkout's Dockerfile", {}),
    "--service-account": ("the pods' Kubernetes account", {"metavar": "NAME"}),
    "--node-selector": (
        "a label of the nodes to use",
        {"action": "append", "metavar": "KEY=VALUE"},
    ),
}


def add_commands(commands: Commands) -> None:
    text = "Train or summarize on a TPU pod, through preemptions."
    group = commands.add_parser("pod", help=text, description=text, allow_abbrev=False)
    group.set_defaults(is_for_a_pod=True)  # So its paths need not be on this machine.
    actions = group.add_subparsers(title="actions", metavar="ACTION", required=True)
    for stage, text in _STAGES.items():
        text = f"{text} on a slice. The same command again attaches, or resumes."
        parser = _add_action(actions, _launch, stage, text)
        parser.set_defaults(stage=stage)
        parser.epilog = "Then: attach, status, logs, stop or delete, with --workdir and any --gke."
        _add_launch_flags(parser)
        flags.add(parser, train_commands.STAGE_FLAGS.get(stage, SliceFlags), required="tpu")
        if stage == "summarize":
            summary_commands.add_summarize_flags(parser, needs_out=True)
        else:
            flags.add_gin(parser)
    _add_action(actions, attach).add_argument("--detach", action="store_true", help=_DETACH_HELP)
    flags.add_json(_add_action(actions, status))
    _add_action(actions, logs).add_argument("--follow", action="store_true", help="wait for more")
    _add_action(actions, stop)
    _add_action(actions, delete)


def _add_action(actions: Commands, run: Callable[[Options], None], *wording: str) -> Parser:
    parser = flags.add_command(actions, run, *wording)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="on gs://")
    if run is not attach:
        text = "the job is a JobSet, in kubectl's current context and namespace"
        parser.add_argument("--gke", action="store_true", help=text)
    return parser


def _add_launch_flags(parser: Parser) -> None:
    group = parser.add_argument_group("the job")
    text = "check it, and print the gcloud commands or the manifest"
    group.add_argument("--dry-run", action="store_true", help=text)
    group.add_argument("--zone", help="such as us-west4-a; TPU VMs need it")
    text = "of the slice to create or reuse, or of the JobSet; else from --workdir"
    group.add_argument("--name", help=text)
    capacity = group.add_mutually_exclusive_group()
    for kind, text in (("spot", "cheaper, and preemptible"), ("reserved", "from a reservation")):
        capacity.add_argument(
            f"--{kind}", dest="capacity", action="store_const", const=kind, help=text
        )
    for flag, metavar, text in (
        ("--ship", "PATH", "a further file or folder that a module reads"),
        ("--env", "NAME=VALUE", "a variable for the workers"),
    ):
        group.add_argument(flag, metavar=metavar, action="append", default=[], help=text)
    text = "the workers see local data and work directories at the same paths"
    group.add_argument("--shared-filesystem", action="store_true", help=text)
    text = "after failures with no new checkpoint (default: 3); on GKE, in all (default: 10)"
    group.add_argument("--retries", metavar="N", type=int, help=text)

    for title, table in (("TPU VMs only", _VM_FLAGS), ("GKE only", _GKE_FLAGS)):
        group = parser.add_argument_group(title)
        for flag, (text, settings) in table.items():
            group.add_argument(flag, default=None, help=text, **settings)


@console.interruptible()
def attach(options: Options) -> None:
    """Supervise a job from this machine, or follow it if another does."""
    job = _vm_job(options)
    (job.detach if options.detach else job.attach)()


def status(options: Options) -> None:
    """Show how far a job is, who supervises it, and whether its slice costs money."""
    facts = _job(options).status()
    if not options.json:
        if not options.gke:
            facts["supervisor"] = facts["supervisor"] or "none"
        facts = {key.replace("_", " "): value for key, value in facts.items() if value is not None}
    console.show_facts(facts, as_json=options.json)


def logs(options: Options) -> None:
    """Print the log of the supervisor and the workers."""
    for line in _job(options).logs(follow=options.follow):
        console.show(line)


@console.interruptible()
def stop(options: Options) -> None:
    """Have a job save and stop. Its slice is kept, unless it was launched with --release."""
    _job(options).stop()


@console.interruptible()
def delete(options: Options) -> None:
    """Stop a job, and delete the slice that it created. The work directory is kept."""
    _job(options).delete()


def _records(options: Options) -> "JobRecords":
    from pegasus_jax.tpu.pod.records import JobRecords

    require(bool(options.workdir), "--workdir is empty. Check the command for an unset variable.")
    return JobRecords(options.workdir)


def _job(options: Options) -> "VmJob | JobSets":
    from pegasus_jax.tpu.gke.cluster import JobSets

    return JobSets(_records(options)) if options.gke else _vm_job(options)


def _vm_job(options: Options) -> "VmJob":
    from pegasus_jax.tpu.pod.control import VmJob

    return VmJob(_records(options))


def _launch(options: Options) -> None:
    from pegasus_jax.runtime.hardware import Slice
    from pegasus_jax.tpu.pod.job import default_name

    for flag in _VM_FLAGS if options.gke else _GKE_FLAGS:
        require(
            getattr(options, flag[2:].replace("-", "_")) is None,
            f"{flag} is for TPU VMs, and would do nothing on GKE. Leave out {flag} or --gke."
            if options.gke
            else f"{flag} is for GKE. Add --gke, or leave out {flag}.",
        )
    for variable in options.env:
        require(
            re.match(r"[A-Za-z_]\w*=", variable) is not None,
            f"--env is {variable!r}. Write --env NAME=VALUE.",
        )
    name = options.name or default_name(str(_records(options).workdir))
    tpu, slices = Slice.parse(vars(options)["Hardware.tpu"]), vars(options)["Hardware.slices"]
    start = _launch_on_gke if options.gke else _launch_on_vms
    start(options, name, tpu, 1 if slices is None else slices)


def _launch_on_vms(options: Options, name: str, tpu: "Slice", slices: int) -> None:
    from pegasus_jax.tpu.pod.job import Policy, Request

    require(
        tpu.generation.runtime_version is not None,
        f"The launcher gets TPU VMs from the Cloud TPU API, which has no {tpu.name}. Add --gke "
        "--image IMAGE, or make the slice with Compute Engine and run "
        f"`pegasus-jax {options.stage}` on each of its VMs.",
    )
    require(options.zone is not None, "TPU VMs need --zone. Name one, such as --zone us-west4-a.")
    policy = Policy(**_given(options, "release", "retries", "stall_minutes", "poll_seconds"))
    request = Request(
        name=name,
        zone=options.zone,
        project=options.project,
        tpu=tpu.name,
        slices=slices,
        create_flags=options.create_flag or [],
        **_given(options, "capacity", "runtime_version", "internal_ip"),
    )

    from pegasus_jax.tpu.pod import launch

    checks = _load(options, tpu, slices)
    if options.dry_run:
        console.show(launch.dry_run(checks, request, policy))
    elif launch.launch(checks, request, policy):
        attach(options)
    elif (records := _records(options)).exist():
        _vm_job(options).tell_cost(records.read()[0])


def _launch_on_gke(options: Options, name: str, tpu: "Slice", slices: int) -> None:
    from pegasus_jax.tpu.gke.manifest import Workload

    require(
        options.image is not None,
        "--gke needs --image. Build the checkout's Dockerfile, push it, and name that image.",
    )
    require(
        options.dry_run or not options.shared_filesystem,
        "The pods mount no volume, so --shared-filesystem would lose what they write. Put the "
        "data and the work directory on gs://, or add your volume to what --dry-run prints.",
    )
    given = _given(options, "capacity", "zone", "node_selector", "service_account", "retries")
    workload = Workload(name, options.image, tpu, slices, **given)

    from pegasus_jax.tpu.gke import launch

    with contextlib.redirect_stdout(sys.stderr):  # A user's module may print.
        checks = _load(options, tpu, slices)
        manifest, has_work = launch.prepare(checks, workload)
    if options.dry_run:
        console.show(json.dumps(manifest, indent=2))
    else:
        launch.submit(checks.cargo, manifest, has_work=has_work)


def _given(options: Options, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _load(options: Options, tpu: "Slice", slices: int) -> "Checks":
    from pegasus_jax.tpu.pod.bundle import Cargo
    from pegasus_jax.tpu.pod.checks import BatchChecks, Checks

    stage, workdir = options.stage, str(_records(options).workdir)
    environment = dict(variable.split("=", 1) for variable in options.env)
    arguments = _batch_arguments(options) if stage == "summarize" else [f"--workdir={workdir}"]
    cargo = Cargo(stage, arguments, workdir, environment, options.ship, options.shared_filesystem)
    given = cargo, gin_inputs(options), options.dry_run
    if stage == "summarize":
        describe = functools.partial(summary_commands.batch_job, options)
        models = {"checkpoint": options.checkpoint, "checker": checker_name(options)}
        checks: Checks = BatchChecks(*given, **models, describe=describe)
    else:
        checks = Checks(*given)
    hardware = checks.config.hardware
    require(
        hardware.tpu is not None and (tpu.parse(hardware.tpu), hardware.slices) == (tpu, slices),
        f"The gin settings name {hardware.slices} x {hardware.tpu}, but the flags ask for "
        f"{slices} x {tpu.name}. Choose the slice with --tpu and --slices.",
    )
    return checks


def _batch_arguments(options: Options) -> list[str]:
    """Those of summarize that are no gin settings, with paths that hold in any folder."""
    from pegasus_jax.interop.folders import is_hub_name
    from pegasus_jax.runtime.paths import as_path

    models = {"checkpoint": options.checkpoint, "checker": checker_name(options)}
    values = {
        **{flag: x if is_hub_name(x) else as_path(x) for flag, x in models.items() if x},
        "out": as_path(options.out),
        "keep": ",".join(options.keep),
        "group-by": options.group_by,
        "n-best": options.n_best,
        "batch-size": options.batch_size,
    }
    given = [f"--{name}={value}" for name, value in values.items() if value]
    given += [f"--{name}" for name in ("together", "json") if getattr(options, name)]
    return [*given, *(str(as_path(each)) for each in options.files)]
