"""Restoring a checkpoint's arrays onto any mesh, and proving that they are the ones saved."""

import hashlib
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pegasus_jax.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint, Description
from pegasus_jax.errors import RunError, require
from pegasus_jax.model.lora import abstract_adapter
from pegasus_jax.model.weights import abstract_weights, by_name
from pegasus_jax.runtime import hosts

Tree = dict[str, Any]

# Part of the format. They are even, so each element's weight is odd and any change to it shows.
_AXIS_FACTORS = np.array([0x9E3779B2, 0x85EBCA76, 0xC2B2AE3E], np.uint32)
# Faults of the machine or the storage service, which say nothing about the checkpoint.
_PASSING_FAULTS = re.compile(
    "UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED|"
    "MemoryError|PermissionError|ConnectionError|TimeoutError|HttpError|"
    "Forbidden|ClientConnector|ClientOSError|ClientPayloadError|ServerDisconnected|ProxyError|"
    "RefreshError|Too many open files|Input/output error|Stale file handle"
)


def restore(checkpoint: Checkpoint, abstract: Tree) -> Tree:
    """Reads the items of `abstract`, sharded as it says. Hosts read their own shards.

    All hosts must call it, and if any finds damage they all raise DamagedCheckpoint.
    """
    if read := checkpoint.read_foreign:
        require(
            all(theirs == checkpoint.checksums for theirs in hosts.gather(checkpoint.checksums)),
            f"The hosts have different weights at {checkpoint.path}. Give each the same files.",
        )
        return hosts.together(
            lambda: {k: _read_foreign(read, tree) for k, tree in abstract.items()}
        )
    import orbax.checkpoint as ocp  # It is slow to load.

    restored: Tree = {item: {} for item in abstract}
    fault = None
    handler = ocp.StandardCheckpointHandler()
    try:
        for item in filter(abstract.get, abstract):  # An optimizer may have no state.
            restored[item] = handler.restore(
                checkpoint.path / item, args=ocp.args.StandardRestore(abstract[item])
            )
    except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself too.
        cause = error.__cause__ or error
        fault = f"{type(cause).__name__}: {cause}"
    if fault := next(filter(None, hosts.gather(fault)), None):
        if _PASSING_FAULTS.search(fault):
            raise RunError(f"Cannot restore {checkpoint.path}, though it may be sound: {fault}")
        raise DamagedCheckpoint(checkpoint.path, fault)
    for name, checksum in checksums(restored).items():
        if checksum != checkpoint.checksums[name]:
            raise DamagedCheckpoint(checkpoint.path, f"{name} is not the array that was saved")
    return restored


def abstract_trained(about: Description, mesh: Mesh) -> Tree:
    """The item that every checkpoint of this description has."""
    if about.adaptation:
        return {"adapter": abstract_adapter(about.model, about.adaptation.lora, mesh)}
    return {"weights": abstract_weights(about.model, mesh)}


def _read_foreign(read_weight: Callable[[str], np.ndarray], abstract: Tree) -> Tree:
    """A host holds one whole weight at a time, and keeps only its own shards of it."""

    def read(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        weight = read_weight(jax.tree_util.keystr(path, simple=True, separator="/"))
        weight = weight.reshape(leaf.shape)  # A table of one row is read as a vector.
        array = jax.make_array_from_callback(leaf.shape, leaf.sharding, weight.__getitem__)
        return array.block_until_ready()

    return jax.tree.map_with_path(read, abstract)


def checksums(tree: Tree) -> dict[str, int]:
    """A 32-bit sum of each array, computed where it lies, and the same on every mesh."""
    # One at a time: in one program, a CPU would hold a second copy of them all.
    return {name: int(_checksum(array)) for name, array in by_name(tree).items()}


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    weight = jnp.ones(array.shape, jnp.uint32)
    for axis, factor in zip(range(array.ndim), itertools.cycle(_AXIS_FACTORS)):
        weight += factor * jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return jnp.sum(array.view(f"uint{8 * array.itemsize}").astype(jnp.uint32) * weight)


def digest(weights: Tree) -> str:
    """SHA-256 of the names, shapes and bytes of weights that one host holds whole."""
    sha = hashlib.sha256()
    for name, array in sorted(by_name(weights).items()):
        sha.update(f"{name}{array.shape}".encode())
        sha.update(np.ascontiguousarray(array, "<f4").data)
    return sha.hexdigest()
