import dataclasses
import math

import jax
import numpy as np
import pytest

from pegasus_jax.model.config import ModelConfig
from pegasus_jax.model.weights import abstract_weights, count_parameters, init_weights
from pegasus_jax.training.step import abstract_state
from tests.model.support import BIASED, mesh_of

LARGE = ModelConfig(96103, 1024, 4096, 16, 16, 16)
SMALL = ModelConfig(1001, 64, 256, 4, 2, 2)


def by_name(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {"/".join(entry.key for entry in path): leaf for path, leaf in leaves}


@pytest.fixture(scope="module")
def fresh():
    return jax.device_get(init_weights(SMALL, mesh_of(), seed=3))


def test_large_has_the_published_size_and_a_small_optimizer_state():
    assert count_parameters(LARGE) == 568_503_296
    moments = jax.tree.leaves(abstract_state(LARGE, mesh_of())["optimizer"])
    assert sum(leaf.size for leaf in moments) < 0.01 * 568_503_296
    assert all(leaf.size for leaf in moments)


@pytest.mark.parametrize("shape", [(1, 8, 1), (1, 4, 2)])
def test_large_is_spread_evenly_despite_its_odd_vocabulary(shape):
    leaves = jax.tree.leaves(abstract_weights(LARGE, mesh_of(*shape)))
    held = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in leaves)
    assert held < 1.01 * count_parameters(LARGE) / 8


def test_names_and_shapes_are_the_checkpoint_format():
    expected = {"embedding": (131, 16), "logit_bias": (131,)}
    square = dict.fromkeys(["query", "key", "value", "output"], (16, 16))
    encoder = {"self_attention": square, "feed_forward": {"expand": (16, 40), "contract": (40, 16)}}
    decoder = encoder | {"cross_attention": square}
    for stack, depth, blocks in (("encoder", 3, encoder), ("decoder", 2, decoder)):
        expected |= {f"{stack}/final_norm/{name}": (16,) for name in ("scale", "bias")}
        for block, kernels in blocks.items():
            prefix = f"{stack}/layers/{block}"
            expected |= {f"{prefix}/norm/{name}": (depth, 16) for name in ("scale", "bias")}
            for name, shape in kernels.items():
                expected[f"{prefix}/{name}/kernel"] = (depth, *shape)
                expected[f"{prefix}/{name}/bias"] = (depth, shape[1])
    weights = by_name(abstract_weights(BIASED))
    assert {name: leaf.shape for name, leaf in weights.items()} == expected
    assert {leaf.dtype.name for leaf in weights.values()} == {"float32"}

    plain = dataclasses.replace(BIASED, attention_bias=False, logit_bias=False)
    assert expected.keys() - by_name(abstract_weights(plain)).keys() == {"logit_bias"} | {
        name for name in expected if name.endswith(tuple(f"{part}/bias" for part in square))
    }


def test_first_values_follow_the_paper(fresh):
    kernels = []
    for name, value in by_name(fresh).items():
        if name == "embedding":
            assert value.var() == pytest.approx(1 / 64, rel=0.03)
            assert np.abs(value).max() > 3.5 * value.std()
        elif name.endswith("kernel"):
            variance = 2 / sum(value.shape[1:])
            assert value.var() == pytest.approx(variance, rel=0.05)
            assert np.abs(value).max() == pytest.approx(math.sqrt(3 * variance), rel=0.01)
            kernels += [layer.ravel()[:4096] for layer in value]
        else:
            assert np.all(value == name.endswith("scale"))
    assert np.abs(np.corrcoef(kernels) - np.eye(len(kernels))).max() < 0.08


@pytest.mark.slow
def test_first_values_depend_on_the_seed_but_not_the_mesh(fresh):
    mesh = mesh_of(1, 4, 2)
    sharded = init_weights(SMALL, mesh, seed=3)
    jax.tree.map(np.testing.assert_array_equal, sharded, fresh)
    assert sharded["embedding"].addressable_shards[0].data.shape == (1001, 8)
    assert np.mean(init_weights(SMALL, mesh, seed=4)["embedding"] == fresh["embedding"]) < 0.01
