"""Checks the fused kernels, then times training and beam search on one device of this machine.

It needs only JAX, Flax and Optax. Transformers runs too, if it is installed for that device.
"""

import argparse
import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

from benchmarks import beam, long, models, train_step, turns
from benchmarks.turns import MATMUL, OURS, Contender, Record
from pegasus_jax.errors import RunError
from pegasus_jax.model.config import AttentionKernel, ComputeConfig, ModelConfig, Remat
from pegasus_jax.model.flops import training_flops

PEER, UNPACKED = "Transformers", f"{OURS}, without packing"


class Case(NamedTuple):
    model: ModelConfig
    inputs: int
    targets: int


class Device(NamedTuple):
    platform: str
    kind: str
    peak_flops: float | None


BASE = models.MODELS["base"]
CASES = {
    "base": Case(BASE, **train_step.LENGTHS),
    "large": Case(models.MODELS["large"], **train_step.LENGTHS),
    "long": Case(long.in_blocks(BASE), long.COMPARED[-1], long.TARGETS),
    "beam": Case(BASE, beam.INPUT_LENGTH, beam.LENGTH),
}


def shrunk(case: Case) -> Case:
    model = ModelConfig(128, 16, 32, 2, 1, 1)
    return Case(long.in_blocks(model, 8, 4) if case.model.block_size else model, 16, 4)


def find_device() -> Device:
    import jax

    from pegasus_jax.runtime import devices, hosts
    from pegasus_jax.runtime.hardware import HardwareConfig, MeshConfig
    from pegasus_jax.runtime.sharding import make_mesh

    hosts.connect()
    device = jax.devices()[0]
    peak = devices.peak_flops(HardwareConfig(), make_mesh(MeshConfig(), [device]))
    return Device(device.platform, device.device_kind, peak)


def kernel_trials(cases: list[Case], attention: AttentionKernel) -> list[Any]:
    from pegasus_jax.model.kernels.check import check_kernels
    from pegasus_jax.runtime import hosts

    hosts.connect()
    # Models with heads of one width have the same attention.
    alike = {(m.hidden_size // m.heads, m.block_size, i, t): (m, i, t) for m, i, t in cases}
    compute = ComputeConfig(attention=attention)
    return [
        tuple(trial)
        for model, inputs, targets in alike.values()
        for packed in ((False,) if model.block_size else (False, True))
        for trial in check_kernels(model, compute, inputs, targets, packed=packed)
    ]


def checked_kernel(cases: list[Case], attention: AttentionKernel) -> AttentionKernel:
    """The one that a job would use."""
    try:
        trials = turns.apart(kernel_trials, cases, attention)
    except RunError as failure:
        raise SystemExit(f"{failure} For this command, that is --attention plain.") from None
    if not trials:
        print("\nNo fused kernel is used here, so none was checked.", flush=True)
        return attention
    print("\n| Kernel, queries × keys, rows | Off the reference by |\n|---|---|")
    for name, error in {f"{kernel}, {case}": error for kernel, case, error, _ in trials}.items():
        print(f"| {name} | {error:.2%} |", flush=True)
    return "plain" if any(fault for *_, fault in trials) else attention


def has_peer(device: Device) -> bool:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("Transformers is left out: it is not installed with PyTorch.")
        return False
    found = turns.apart(models.torch_device)
    if found != {"gpu": "cuda"}.get(device.platform, device.platform):
        print(f"Transformers is left out: PyTorch would run on {found}.")
        return False
    return True


class Contest(NamedTuple):
    title: str
    unit: str
    flops_per_unit: float
    ours: dict[str, Contender]
    peer: Callable[[Path], Contender]  # From the folder of its model.


def training(name: str, case: Case, options: argparse.Namespace, device: Device) -> Contest:
    model, lengths = case.model, {"inputs": case.inputs, "targets": case.targets}
    rows = 1 if model.block_size else options.batch_size
    steps = 1 if device.platform == "cpu" else 10  # So that the host can run ahead, as in a job.
    step = functools.partial(train_step.ours, model, rows, options.remat, lengths, steps=steps)
    step = functools.partial(step, attention=options.attention)
    ours: dict[str, Contender] = {OURS: functools.partial(step, packed=not model.block_size)}
    if device.platform == "gpu" and not model.block_size:  # Only cuDNN makes use of knowing.
        ours[UNPACKED] = functools.partial(step, packed=False)
    return Contest(
        f"Training step: {name}, {rows} full row(s) of {case.inputs:,}/{case.targets} tokens",
        "Steps",
        training_flops(model, rows, lengths),
        ours,
        lambda at: functools.partial(train_step.peer, model, rows, at, lengths, steps=steps),
    )


def decoding(case: Case, options: argparse.Namespace) -> Contest:
    count = options.batch_size
    sizes = case.model, count, case.targets, case.inputs
    return Contest(
        f"Beam {beam.BEAM}: base, {count} documents, {case.inputs} in, exactly {case.targets} out",
        "Documents",
        beam.document_flops(case.model, case.targets, case.inputs),
        {OURS: functools.partial(beam.ours, *sizes, at_once=count, attention=options.attention)},
        lambda at: functools.partial(beam.transformers_peer, at, *sizes),
    )


def one_by_one(contenders: dict[str, Contender], rounds: int) -> dict[str, Record]:
    """Each has the device to itself. One that fails, as for lack of memory, has no record."""
    records: dict[str, Record] = {}
    for name, contender in contenders.items():
        try:
            records |= turns.take_turns({name: contender}, rounds)
        except SystemExit as failure:
            print(f"\n{failure} If memory ran out, lower --batch-size.", file=sys.stderr)
    return records


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--batch-size", type=int, default=32, help="of every case but long")
    parser.add_argument("--attention", choices=get_args(AttentionKernel), default="auto")
    parser.add_argument("--remat", choices=get_args(Remat), default="auto", help="for training")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the command")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    if options.batch_size < 1:
        parser.error("--batch-size must be 1 or more")
    return options


def main() -> int:
    """This process never starts JAX or PyTorch, which would take the device from the others."""
    options = parse()
    cases = {name: shrunk(CASES[name]) if options.tiny else CASES[name] for name in options.cases}
    device, rounds = turns.apart(find_device), 1 if options.tiny else 5
    peak = f"{device.peak_flops / 1e12:,.0f} TFLOP/s" if device.peak_flops else "not known"
    print(f"The device is one {device.kind}. Its peak in bfloat16 is {peak}.")
    with_peer, is_whole = has_peer(device), True
    options.attention = checked_kernel(list(cases.values()), options.attention)
    matmul = turns.take_turns({MATMUL: models.matmul}, rounds)
    for name, case in cases.items():
        trains = name != "beam"
        contest = training(name, case, options, device) if trains else decoding(case, options)
        contenders = contest.ours
        with tempfile.TemporaryDirectory() as folder:
            if with_peer:
                turns.apart(models.save_transformers_own, case.model, Path(folder))
                contenders = contenders | {PEER: contest.peer(Path(folder))}
            records = one_by_one(contenders, rounds)
        is_whole &= len(records) == len(contenders)
        if OURS in records:
            flops = contest.flops_per_unit, device.peak_flops
            turns.show(contest.title, contest.unit, records | matmul, *flops)
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
