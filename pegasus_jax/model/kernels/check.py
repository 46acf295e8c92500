"""Compares a fused kernel with the reference, on the hardware at hand, before it is trusted."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pegasus_jax.errors import RunError
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.family import biases_scores, pattern_of
from pegasus_jax.model.kernels import choice
from pegasus_jax.model.kernels.reference import SegmentMask
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh

_TOLERANCE = 0.03  # Of the relative error. Rounding to bfloat16 gives under 0.01.

log = logging.getLogger(__name__)

# The segment ids of a row's queries and of its keys. Eleven parts end inside a kernel's tiles.
_PADDED = "11111111000", "11111111100"
_FULL = "11111111111", "11111111111"
_EMPTY = "00000000000", "00000000000"
_PACKED = "11122223300", "12222233333"  # The padding queries see no key at all.
_CROWDED = "12345678900", "11234567899"  # More examples than cuDNN has offsets for.
_UNPACKED_BATCHES = (_PADDED, _FULL), (_EMPTY, _PADDED)
_PACKED_BATCHES = (_PADDED, _PACKED), (_EMPTY, _PACKED), (_PACKED, _CROWDED), (_CROWDED, _PADDED)


class KernelTrial(NamedTuple):
    kernel: str
    case: str
    error: float  # NaN if the kernel raised, or gave a number that is not finite.
    fault: str | None


def check_kernels(
    model: ModelConfig,
    compute: ComputeConfig,
    inputs: int,
    targets: int,
    candidates: int = 0,
    *,
    packed: bool = True,
    trains: bool = True,
) -> list[KernelTrial]:
    """For rows of these lengths. With no targets, only the encoder's attention is checked.

    All hosts must call it. A kernel that fails on one gives way to the plain one on all, for the
    rest of the process, unless the user named it.
    """
    mesh = make_mesh(MeshConfig(), jax.local_devices()[:1])
    runtime = Runtime.resolve(compute, mesh, packed=packed)
    pattern = pattern_of(model)
    encoding = dataclasses.replace(runtime, packed=packed and not pattern.is_local)
    cases = [(encoding, *shape, False) for shape in pattern.attentions(inputs)]
    cases += [(runtime, targets, targets, True)] * bool(targets)
    if biases_scores(model):
        for each, queries, keys, _ in cases:
            _say_if_it_gives_way(choice.kernel_name(each, model.head_size, queries, keys))
        cases = []
    cases += [(runtime, targets, inputs, False)] * bool(targets)
    cases += [(runtime, (1 + candidates) * targets, inputs, False)] * bool(candidates)
    trials = list(_until_a_fault(cases, model.head_size, trains))
    everyones = hosts.gather([(each.kernel, each.fault) for each in trials if each.fault])
    for host, faults in enumerate(everyones):
        for kernel, fault in faults:
            where = f"on host {host}" if len(everyones) > 1 else "here"
            message = f"{kernel} attention failed its check {where}: {fault}"
            if compute.attention != "auto":
                raise RunError(f"{message}\nLeave out Compute.attention, or set it to 'plain'.")
            if kernel not in choice.failed:
                log.warning("%s\nUsing plain attention, which is slower.", message)
                choice.failed.add(kernel)
    return trials


@functools.cache  # Once in a process.
def _say_if_it_gives_way(kernel: str) -> None:
    if kernel in choice.FUSED:
        log.info(
            "%s attention cannot take this model's position bias, so self-attention uses the "
            "plain kernel.",
            kernel,
        )


def encoder_kernel(model: ModelConfig, runtime: Runtime, length: int) -> str:
    queries, keys = pattern_of(model).attentions(length)[0]
    return choice.kernel_name(runtime, model.head_size, queries, keys, biases_scores(model))


def _until_a_fault(
    cases: list[tuple[Runtime, int, int, bool]], width: int, trains: bool
) -> Iterator[KernelTrial]:
    for runtime, queries, keys, causal in cases:
        kernel = choice.kernel_name(runtime, width, queries, keys)
        if kernel not in choice.FUSED:
            continue
        compare = jax.jit(functools.partial(_error, runtime, width, trains))
        masks = _masks(queries, keys, causal, runtime.packed)
        try:
            error = float(np.max([jax.device_get(compare(mask)) for mask in masks]))
            fault = None if error < _TOLERANCE else f"it is off the reference by {error:.1%}."
        except Exception as failure:  # Another version of JAX, or of a driver, may raise anything.
            error, fault = math.nan, f"{type(failure).__name__}: {failure}"
        kind = f"{'packed' if runtime.packed else 'unpacked'}{', causal' * causal}"
        yield KernelTrial(kernel, f"{queries:,} × {keys:,}, {kind}", error, fault)
        if fault:
            return


def _masks(queries: int, keys: int, causal: bool, packed: bool) -> Iterator[SegmentMask]:
    def stretched(rows: tuple[str, ...], length: int) -> jax.Array:
        parts = np.array([list(map(int, row)) for row in rows], np.int32)
        return jax.device_put(parts[:, parts.shape[1] * np.arange(length) // length])

    for batch in _PACKED_BATCHES if packed else _UNPACKED_BATCHES:
        own, other = zip(*batch, strict=True)
        yield SegmentMask(
            stretched(own, queries), stretched(own if causal else other, keys), causal
        )


def _error(runtime: Runtime, width: int, trains: bool, mask: SegmentMask) -> jax.Array:
    """The worst relative error of the output and any gradients. NaN if one is not finite."""
    (rows, queries), keys = mask.queries_BT.shape, mask.keys_BS.shape[1]
    *arguments, d_read = (
        jax.random.normal(jax.random.key(seed), (rows, 2, length, width), runtime.dtype)
        for seed, length in enumerate((queries, keys, keys, queries))
    )
    counts_BT = (mask.queries_BT != 0) & mask.dense().any(2)

    def results(runtime: Runtime) -> list[jax.Array]:
        def read(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            read_BHTK = choice.attend(queries, keys, values, mask, runtime)
            # Not a boolean factor, which the compiler would turn into a choice that hides NaN.
            return read_BHTK * jax.lax.optimization_barrier(
                counts_BT[:, None, :, None].astype(read_BHTK.dtype)
            )

        found = [read(*arguments)]  # Without a derivative, it is another kernel.
        if trains:
            output, pull_back = jax.vjp(read, *arguments)
            found += [output, *pull_back(d_read)]
        return [x.astype(jnp.float32) for x in found]

    expected = results(dataclasses.replace(runtime, attention="reference"))
    pairs = zip(results(runtime), expected, strict=True)
    return jnp.stack([jnp.linalg.norm(x - y) / jnp.linalg.norm(y) for x, y in pairs]).max()
