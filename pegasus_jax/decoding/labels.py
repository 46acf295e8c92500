"""How likely a model finds a few tokens as the first of its answer."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pegasus_jax.decoding.shapes import padded_rows, snug_length
from pegasus_jax.model.config import ComputeConfig, ModelConfig
from pegasus_jax.model.cross_entropy import logits
from pegasus_jax.model.loss import predicting_states, unpacked
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import Weights, bind
from pegasus_jax.runtime import hosts
from pegasus_jax.runtime.sharding import replicated, row_shards
from pegasus_jax.text.ids import END_ID

_LENGTHS = 32, 4  # Multiples of the first, and so many to each doubling.
_TOKENS_ON_A_CPU, _TOKENS_ON_A_CHIP = 1024, 8192  # In a batch.


class BatchLabeller:
    """A prompt's own length decides its batch's shape, so other prompts never change its result."""

    def __init__(
        self, model: ModelConfig, compute: ComputeConfig, mesh: Mesh, labels: Sequence[int]
    ) -> None:
        runtime = Runtime.resolve(compute, mesh, packed=False)

        def log_probabilities(weights: Weights, prompts_BT: jax.Array) -> jax.Array:
            unread_B1 = jnp.full((len(prompts_BT), 1), END_ID)
            batch = unpacked("input", prompts_BT) | unpacked("target", unread_B1)
            bound = bind(model, weights)
            states_BD = predicting_states(bound, batch, runtime)["targets"][:, 0]
            table_VD, bias_V = bound.output_weights(runtime)
            logits_BV = logits(states_BD, table_VD.astype(runtime.dtype), bias_V)
            return jax.nn.log_softmax(logits_BV)[:, np.array(labels)]

        self._log_probabilities = jax.jit(log_probabilities, out_shardings=replicated(mesh))
        self._mesh, self._count, self.dtype = mesh, len(labels), runtime.dtype.name
        self._tokens = _TOKENS_ON_A_CPU if runtime.platform == "cpu" else _TOKENS_ON_A_CHIP

    def rows(self, length: int) -> int:
        return max(self._tokens // length, 1) * row_shards(self._mesh)

    def __call__(
        self,
        weights: Weights,
        prompts: Sequence[np.ndarray],
        after_batch: Callable[[], None] = lambda: None,
    ) -> np.ndarray:
        """Natural logs, by prompt and label. Every host must give all the prompts."""
        found = np.zeros((len(prompts), self._count))
        lengths = [snug_length(len(ids), *_LENGTHS) for ids in prompts]
        shortest_first = sorted(range(len(prompts)), key=lengths.__getitem__)
        for length, alike in itertools.groupby(shortest_first, lengths.__getitem__):
            while indices := list(itertools.islice(alike, rows := self.rows(length))):
                batch = padded_rows([prompts[index] for index in indices], rows, length)
                logs = self._log_probabilities(weights, hosts.spread_rows(batch, self._mesh))
                found[indices] = jax.device_get(logs)[: len(indices)]
                after_batch()
        return found
