"""What can be checked of a plan without the TPU compiler: traced kernels, and steps for CPUs."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from pegasus_jax.model.kernels import splash
from pegasus_jax.model.kernels.reference import SegmentMask
from pegasus_jax.runtime.hardware import GENERATIONS, MeshConfig
from pegasus_jax.runtime.sharding import batch_sharding, make_mesh
from pegasus_jax.tpu.estimates import Array, KernelCall, Program, StepEstimate, read_program

V5E = GENERATIONS["v5e"]


def traced_kernels(rows, heads, queries, keys, width):
    """The Pallas calls of attention and its gradient."""
    mask = SegmentMask(jnp.ones((rows, queries), int), jnp.ones((rows, keys), int), causal=False)
    arrays = [jnp.zeros((rows, heads, length, width)) for length in (queries, keys, keys)]
    gradient = jax.grad(lambda qkv: splash.attend(*qkv, mask, interpret=False).sum())

    def calls(jaxpr):
        for each in jaxpr.eqns:
            if each.primitive.name == "pallas_call":
                yield each
            else:
                for inner in jaxprs_in_params(each.params):
                    yield from calls(inner)

    return list(calls(jax.make_jaxpr(gradient)(arrays).jaxpr))


def counted_flops(jaxpr):
    """Of the matrix products that the kernel's own code has."""
    total = 0
    for each in jaxpr.eqns:
        if each.primitive.name == "dot_general":
            ((axis,), _), _ = each.params["dimension_numbers"]
            total += 2 * each.outvars[0].aval.size * each.invars[0].aval.shape[axis]
        inner = sum(map(counted_flops, jaxprs_in_params(each.params)))
        total += each.params.get("length", 1) * inner
    return total


def estimated_flops(call):
    operands = [Array(x.aval.dtype.name, x.aval.shape) for x in call.invars]
    program = Program(kernels=[KernelCall(call.params["name"], operands, times=1)])
    return StepEstimate.of(program, V5E).kernel_seconds[0] * V5E.peak_flops


@pytest.mark.parametrize("shape", [(3, 4, 256, 128), (2, 1, 1024, 1536)])
def test_a_kernels_time_is_that_of_the_products_in_its_code(shape):
    full, narrow = (traced_kernels(*shape, width) for width in (V5E.matrix_unit_width, 64))
    counted = [
        math.prod(call.params["grid_mapping"].grid) * counted_flops(call.params["jaxpr"])
        for call in full
    ]
    assert len(counted) == 2
    assert list(map(estimated_flops, full)) == pytest.approx(counted)
    # Narrow heads leave lanes idle, and take as long.
    assert list(map(estimated_flops, narrow)) == pytest.approx(counted)


@pytest.mark.parametrize(
    ("function", "sent"),
    [
        (jnp.exp, {"all-gather": 7 * 4000}),  # A ring passes on the other seven rows.
        (lambda x: x.sum(0), {"all-reduce": 2 * 7 * 500}),  # Seven eighths of a row, twice.
    ],
)
def test_the_bytes_that_a_device_sends(function, sent):
    mesh = make_mesh(MeshConfig(fsdp=8), jax.devices())
    rows = jax.ShapeDtypeStruct((8, 1000), jnp.float32, sharding=batch_sharding(mesh))
    whole = jax.jit(function, out_shardings=NamedSharding(mesh, PartitionSpec()))
    program = read_program(whole.lower(rows).compile().as_text())
    assert StepEstimate.of(program, V5E).bytes_sent == sent
