"""Attention on a CPU, in C, which is compiled when it is first wanted.

Every 16 or so queries get only the run of keys that they see, and their scores never leave the
cache. XLA gains nothing from blocks that small, since it repacks the operands of each product.
"""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from pegasus_jax.model.kernels.reference import ATTENTION_OUTPUT, SegmentMask
from pegasus_jax.runtime.home import users_cache

log = logging.getLogger(__name__)

Arrays = tuple[jax.Array, ...]

WIDEST_BLOCK = 32  # Of queries, on any CPU. A head's width must be a multiple of it too.
_SOURCE, _NAME = Path(__file__).with_suffix(".c"), "pegasus_attend"
_FLAGS = "-O3", "-march=native", "-fno-fast-math", "-ffp-contract=fast", "-fPIC"


def attend(
    queries_BHTK: jax.Array, keys_BHSK: jax.Array, values_BHSK: jax.Array, mask: SegmentMask
) -> jax.Array:
    """The kernel takes the projections' layout, so the compiler drops these transposes."""
    arrays = (x.swapaxes(1, 2) for x in (queries_BHTK, keys_BHSK, values_BHSK))
    return checkpoint_name(_attend(*arrays, mask), ATTENTION_OUTPUT).swapaxes(1, 2)


def attend_in_a_step(
    queries_BHTK: jax.Array,
    keys_BHSK: jax.Array,
    values_BHSK: jax.Array,
    visible_BTS: jax.Array,
    *bias_BH1S: jax.Array,
) -> jax.Array:
    """Of decoding, without gradients. Each head goes as a row, so a cache is read where it lies."""
    (rows, heads, count, _), slots = queries_BHTK.shape, keys_BHSK.shape[2]
    arrays = [jax.lax.collapse(x, 0, 2)[:, :, None] for x in (queries_BHTK, keys_BHSK, values_BHSK)]
    biases = (x.reshape(rows * heads, slots) for x in bias_BH1S)
    assert count <= WIDEST_BLOCK
    own_bits_T = jnp.uint32(1) << jnp.arange(count, dtype=jnp.uint32)
    tags_BS = (visible_BTS * own_bits_T[:, None]).sum(1, jnp.uint32)
    mask = _as_rules(own_bits_T, own_bits_T, slots, tags_BS)
    return _call(1, arrays, mask, *biases)[0].reshape(queries_BHTK.shape)


@jax.custom_vjp
def _attend(*arguments: Any) -> jax.Array:
    return _call(1, arguments[:3], _of_segments(arguments[3]))[0]


def _backward(arguments: Any, d_read_BTHK: jax.Array) -> Any:
    return *_call(3, arguments[:3], _of_segments(arguments[3]), d_read_BTHK), None


_attend.defvjp(lambda *arguments: (_attend(*arguments), arguments), _backward)


def _of_segments(mask: SegmentMask) -> Arrays:
    last = jnp.arange(mask.queries_BT.shape[1]) if mask.causal else mask.keys_BS.shape[1]
    return _as_rules(~0, mask.queries_BT, jnp.where(mask.queries_BT == 0, -1, last), mask.keys_BS)


def _as_rules(examined: Any, wanted: jax.Array, last: Any, tags_BS: jax.Array) -> Arrays:
    """As `Rule` in native.c. The queries that fill a last block see nothing."""
    rows, count = len(tags_BS), wanted.shape[-1]
    parts = [jnp.broadcast_to(x, (rows, count)).astype(jnp.int32) for x in (examined, wanted, last)]
    filled = jnp.pad(
        jnp.stack(parts), [(0, 0), (0, 0), (0, -count % WIDEST_BLOCK)], constant_values=-1
    )
    rules = filled.reshape(3, rows, -1, WIDEST_BLOCK).transpose(1, 2, 0, 3)
    return rules, tags_BS.astype(jnp.int32)


def _call(results: int, arrays: Any, mask: Arrays, *last: jax.Array) -> Any:
    (queries_BTHK, keys_BSHK, values_BSHK), (rules, tags_GS) = arrays, mask
    (rows, count, heads, width), (masks, slots) = queries_BTHK.shape, tags_GS.shape
    # C would read past the end of anything else.
    assert keys_BSHK.shape == values_BSHK.shape == (rows, slots, heads, width)
    assert rules.shape[1] * WIDEST_BLOCK >= count
    assert rows % masks == 0
    assert all(x.dtype == jnp.float32 for x in (*arrays, *last))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[:results]]
    call = jax.ffi.ffi_call(f"{_NAME}_{width}", shapes, vmap_method="sequential")
    return call(*arrays, *mask, *last)


@functools.cache
def is_loaded(width: int) -> bool:
    """For heads of this width."""
    if width % WIDEST_BLOCK:
        return False
    try:
        function = ctypes.CDLL(str(_built(width)))[_NAME]
    except (OSError, AttributeError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "").strip()[-300:] or error
        log.info("Attention goes without its C kernel, and so is a little slower: %s", cause)
        return False
    jax.ffi.register_ffi_target(f"{_NAME}_{width}", jax.ffi.pycapsule(function))
    return True


def _built(width: int) -> Path:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, f"-DWIDTH={width}"]
    compiler += ["-I", jax.ffi.include_dir(), str(_SOURCE)]
    run = functools.partial(subprocess.run, check=True, capture_output=True, errors="replace")
    # The macros name the compiler and this CPU's instructions: machines may share a home folder.
    made_from = f"{_FLAGS} {run([*compiler, '-E', '-P', '-dD']).stdout}".encode()
    library = users_cache() / f"attention-{hashlib.sha256(made_from).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            run([*compiler, "-shared", "-o", f"{folder}/new.so"])
            with open(f"{folder}/new.so", "rb") as file:
                os.fsync(file)  # Loading half a library would kill every later process.
            os.replace(f"{folder}/new.so", library)
    return library
