"""How much each remat policy keeps for the backward pass, and which one a GPU has room for."""

import math
from dataclasses import replace

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.family import biases_scores, pattern_of
from pegasus_jax.model.kernels.plain import SCORES_AT_ONCE
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import count_parameters, projections, tokens_through
from pegasus_jax.runtime.sharding import row_shards

# Never "none", which would store fp32 copies from each norm only to spare cheap operations.
FASTEST_FIRST = ("save_matmuls", "save_attention", "full")
_STATE_BYTES = 16  # For a parameter: itself, its gradient, and AdamW's two moments.


def with_fitting_remat(
    runtime: Runtime, model: ModelConfig, rows: int, inputs: int, targets: int
) -> Runtime:
    if not runtime.fits_remat:
        return runtime
    mesh = runtime.mesh
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    if not limit:  # Not every allocator tells.
        return runtime
    limit -= limit % 2**30  # Every host must choose alike, though drivers reserve unlike amounts.
    parameters = count_parameters(model)
    copy_bytes = runtime.dtype.itemsize
    state = parameters * (_STATE_BYTES / (mesh.shape["fsdp"] * mesh.shape["tensor"]) + copy_bytes)
    state += parameters * (4 + copy_bytes) * (row_shards(mesh) > 1)  # Whole gradients, at most.
    # The other half is for the layer at work, the logits and the libraries' workspaces.
    room = (limit - state) / 2 / copy_bytes / (rows / row_shards(mesh))
    kept = kept_values(model, inputs, targets)
    fitting = (name for name in FASTEST_FIRST if kept[name] <= room)
    return replace(runtime, remat=next(fitting, "full"))


def kept_values(
    model: ModelConfig, inputs: int, targets: int, attention_padding: int = 1
) -> dict[str, int]:
    """How many 16-bit numbers the layers keep for one row, under each policy."""
    encoded = pattern_of(model).encoded(inputs)
    encoder, decoder = model.encoder_layers * encoded, model.decoder_layers * targets
    layer_inputs = model.hidden_size * (encoder + decoder)
    read = model.heads * model.head_size * (encoder + 2 * decoder)
    attention = layer_inputs + attention_padding * read
    matmuls = attention + sum(
        layers * tokens_through(name, encoded, inputs, targets) * outputs
        for name, (layers, _, outputs) in projections(model).items()
    )
    if model.norm == "before":  # A layer's last product is needed only by a norm that follows it.
        matmuls -= layer_inputs
    return {
        "none": 3 * matmuls,  # Roughly.
        "save_matmuls": matmuls,
        "save_attention": attention,
        "full": layer_inputs,
    }


def scores_held(model: ModelConfig, attention: str, rows: int, inputs: int) -> int:
    """At once, on a TPU, each with its gradient. Splash never holds all of a row's."""
    pattern, is_biased = pattern_of(model), biases_scores(model)
    of_a_row = model.heads * pattern.pairs(inputs)
    # The bias is as large as the scores of one row, or of one chunk of it.
    of_a_part = model.heads * max(map(math.prod, pattern.attentions(inputs)))
    plain = min(of_a_row, max(of_a_part, SCORES_AT_ONCE)) * (attention == "plain" or is_biased)
    return is_biased * of_a_part + (rows * of_a_row if attention == "reference" else plain)
