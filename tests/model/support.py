"""A very small model, random weights and batches for it, and comparisons."""

import dataclasses

import jax
import numpy as np

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.weights import abstract_weights
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh

# A prime vocabulary size: no mesh divides it.
MODEL = ModelConfig(vocab_size=131, hidden_size=16, ffn_size=40, heads=4, logit_bias=True)
WIDE = dataclasses.replace(MODEL, heads=2)  # cuDNN's heads are multiples of 8.
BIASED = dataclasses.replace(MODEL, attention_bias=True, encoder_layers=3)
RELEASED = dataclasses.replace(
    MODEL,
    logit_bias=False,
    position_frequencies="tensorflow",
    start_token="zero",
    layer_norm_epsilon=1e-12,
)


def mesh_of(data=1, fsdp=1, tensor=1):
    return make_mesh(MeshConfig(data, fsdp, tensor), jax.devices()[: data * fsdp * tensor])


def compile_quickly(function, *arguments):
    """At these sizes nearly all the time goes into optimizing machine code, so skip that."""
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    return jitted.lower(*arguments).compile({"xla_backend_optimization_level": 0})


def run(function, *arguments):
    return jax.device_get(compile_quickly(function, *arguments)(*arguments))


def random_weights(config, seed=0):
    """Unlike fresh weights, these have biases and scales that matter."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        mean = 1.0 if path[-1].key == "scale" else 0.0
        return rng.normal(mean, 0.25, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, abstract_weights(config))


def random_examples(count, seed=0):
    """Inputs of 2 to 6 ids and targets of 1 to 5."""
    rng = np.random.default_rng(seed)

    def ids(length):
        return [*rng.integers(105, MODEL.vocab_size, length - 1), 1]

    examples = []
    for _ in range(count):
        inputs = ids(rng.integers(2, 7))
        picked = np.where(rng.random(len(inputs)) < 0.4, ids(len(inputs)), 0)
        examples.append(
            {"inputs": inputs, "targets": ids(rng.integers(1, 6)), "mlm_targets": picked}
        )
    return examples


def pack(examples, rows, per_row=1, mlm=False):
    """Fills rows in order, and leaves the rest all padding."""
    batch = {}
    for side, length in (("input", 6 * per_row + 1), ("target", 5 * per_row)):
        features = [f"{side}s", *(["mlm_targets"] if mlm and side == "input" else [])]
        for name in [*features, f"{side}_segments", f"{side}_positions"]:
            batch[name] = np.zeros((rows, length), np.int32)
        for index, example in enumerate(examples):
            row, segment = divmod(index, per_row)
            start, size = np.count_nonzero(batch[f"{side}_segments"][row]), len(example[f"{side}s"])
            span = row, slice(start, start + size)
            batch[f"{side}_segments"][span] = segment + 1
            batch[f"{side}_positions"][span] = range(size)
            for name in features:
                batch[name][span] = example[name]
    return batch


def assert_trees_close(actual, expected, tolerance):
    """Each array agrees within the tolerance, as a share of its largest expected magnitude."""

    def check(path, got, wanted):
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(
            got,
            wanted,
            rtol=0,
            atol=tolerance * np.abs(wanted).max(),
            equal_nan=False,
            err_msg=jax.tree_util.keystr(path),
        )

    jax.tree.map_with_path(check, actual, expected)
