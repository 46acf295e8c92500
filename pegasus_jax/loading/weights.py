"""The weights that a checkpoint stands for: its own, or its base's with its adapter merged in."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pegasus_jax.checkpoints.arrays import abstract_trained, checksums, restore
from pegasus_jax.checkpoints.checkpoint import Adaptation, Checkpoint, is_run_step, json_digest
from pegasus_jax.checkpoints.holding import hold
from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import is_hub_name, split_revision
from pegasus_jax.loading.opening import open_on_all_hosts
from pegasus_jax.model import lora
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.weights import Weights, abstract_weights, by_name, nested
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh
from pegasus_jax.text.vocabulary import Vocabulary

_REMEDY = (
    "Put the base back. If it has moved, write the adapter again with `pegasus-jax import ADAPTER "
    "--base PATH --out DIR`, or resume its run with --init-from PATH."
)


def one_device() -> Mesh:
    return make_mesh(MeshConfig(), jax.devices()[:1])


def load_weights(checkpoint: Checkpoint, mesh: Mesh) -> Weights:
    """In fp32, and sharded over the mesh. All hosts must call it."""
    about = checkpoint.about
    own = restore(checkpoint, abstract_trained(about, mesh))[about.trained]
    if not about.adaptation:
        return own
    base, _ = load_base(about.adaptation, about.model, mesh, about.vocabulary)
    merged = lora.merge(base, own, about.adaptation.lora)
    return jax.tree.map(lambda weight: weight.astype(jnp.float32), merged)


def load_base(
    adaptation: Adaptation, model: ModelConfig, mesh: Mesh, vocabulary: Vocabulary | None
) -> tuple[Weights, Adaptation]:
    """The weights as the adapter sees them, and the adaptation with their digest and commit."""
    name = hosts.from_first(lambda: adaptation.place)
    try:
        base = open_on_all_hosts(name, vocabulary, as_base=True)
    except UserError as error:
        cause = str(error).removeprefix(f"Cannot use {name}. ").partition(". ")[0]
        raise UserError(f"The adapter's base, {name}, is missing. {cause}. {_REMEDY}") from error
    changed = f"The adapter's base, {name}, does not hold the weights that it was trained on. "
    require(base.about.model == model and not base.about.adaptation, changed + _REMEDY)
    weights = by_name(load_weights(base, mesh))
    # Of the arrays, not the files, so that it holds for the same model in any format.
    digest = json_digest(checksums(weights))
    require(adaptation.base_digest in (None, digest), changed + _REMEDY)
    for key, leaf in by_name(abstract_weights(model, mesh, adaptation.lora.base_dtype)).items():
        # One at a time. A first step would copy, all at once, what a CPU took over from NumPy.
        weights[key] = weights[key].astype(leaf.dtype, copy=True).block_until_ready()
    if is_hub_name(name):  # A branch or a tag may move on.
        pinned = f"{split_revision(name)[0]}@{base.about.origin[-1]['revision']}"
        adaptation = dataclasses.replace(adaptation, base=pinned)
    return nested(weights), dataclasses.replace(adaptation, base_digest=digest, base_files=None)


def with_base_held(adaptation: Adaptation, folder: paths.Path) -> Adaptation:
    """Copies a verified base into the adapter's folder, if its own run may remove it."""

    def copied() -> str | None:
        place, copy = adaptation.place, folder / adaptation.copy_name
        if place != adaptation.copy and (is_hub_name(place) or not is_run_step(paths.Path(place))):
            return None
        hold(Checkpoint.read(paths.Path(place)), copy)
        return str(copy)

    return dataclasses.replace(adaptation, copy=hosts.from_first(copied))
