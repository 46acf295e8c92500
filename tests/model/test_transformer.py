import jax
import numpy as np
import pytest

from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.cross_entropy import logits
from pegasus_jax.model.kernels.reference import SegmentMask, attend
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import bind
from tests.model import reference
from tests.model.support import (
    BIASED,
    RELEASED,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)


@pytest.mark.parametrize("config", [BIASED, RELEASED], ids=["transformers", "released"])
def test_packed_rows_match_numpy_on_each_example_alone(config):
    runtime = Runtime.resolve(ComputeConfig(), mesh_of())

    def forward(weights, batch):
        model, segments = bind(config, weights), batch["input_segments"]
        encoded = model.encode(batch["inputs"], segments, batch["input_positions"], runtime)
        targets = batch["targets"], batch["target_segments"], batch["target_positions"]
        states = model.decode(*targets, encoded, segments, runtime)
        return jax.nn.log_softmax(logits(states, *model.output_weights(runtime)))

    weights, examples = random_weights(config), random_examples(7)
    batch = pack(examples, rows=4, per_row=3)
    actual = run(forward, weights, batch)
    expected = [
        reference.log_probabilities(weights, config, example["inputs"], example["targets"][:-1])
        for example in examples
    ]
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[batch["target_segments"] > 0], np.vstack(expected), atol=1e-5)


def test_attention_survives_scores_that_would_overflow():
    keys = np.float32([[[[900.0], [1000.0], [5000.0]]]])
    values = np.float32([[[[1.0], [2.0], [3.0]]]])
    mask = SegmentMask(np.int32([[1, 1]]), np.int32([[1, 1, 2]]))
    read = attend(np.float32([[[[1.0], [-1.0]]]]), keys, values, mask)
    np.testing.assert_allclose(read.ravel(), [2.0, 1.0])
