import dataclasses
import math

import jax
import jax.extend
import pytest

from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.flops import training_flops
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import loss_gradients
from tests.model.support import MODEL, mesh_of, pack, random_examples, random_weights


def traced_flops(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        inner = sum(map(traced_flops, jax.extend.core.jaxprs_in_params(equation.params)))
        total += equation.params.get("length", 1) * inner
    return total


@pytest.mark.parametrize(("mlm", "targets"), [(False, True), (True, True), (True, False)])
def test_the_count_is_that_of_the_traced_products(mlm, targets):
    model = dataclasses.replace(MODEL, encoder_layers=3)
    batch = pack(random_examples(4), rows=2, per_row=2, mlm=mlm)
    batch = {name: x for name, x in batch.items() if targets or not name.startswith("target")}
    runtime = Runtime.resolve(ComputeConfig(attention="reference"), mesh_of())
    traced = jax.make_jaxpr(
        lambda weights: loss_gradients(model, weights, batch, None, StepConfig(0), runtime)
    )(random_weights(model))
    lengths = {name: x.shape[1] for name, x in batch.items()}
    masked_half = 6 * 2 * model.decoder_layers * lengths.get("targets", 0) ** 2 * model.hidden_size
    assert training_flops(model, 2, lengths) == traced_flops(traced.jaxpr) - masked_half
