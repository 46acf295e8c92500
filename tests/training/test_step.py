import dataclasses
import math
import re

import jax
import numpy as np
import pytest

from pegasus_jax.errors import UserError
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.loss import summed_losses
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import bind
from pegasus_jax.runtime.sharding import batch_sharding
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.step import (
    abstract_state,
    check_batch_size,
    initial_state,
    make_loss_step,
    make_train_step,
)
from tests.model import reference
from tests.model.support import (
    MODEL,
    compile_quickly,
    mesh_of,
    pack,
    random_examples,
    random_weights,
    run,
)

pytestmark = pytest.mark.medium

EXAMPLES = random_examples(7)
WEIGHTS = random_weights(MODEL)
BATCH = pack(EXAMPLES, rows=4, per_row=2)
WITH_MLM = pack(EXAMPLES, rows=4, per_row=2, mlm=True)
MLM_ALONE = {name: x for name, x in WITH_MLM.items() if not name.startswith("target")}


def fresh_state(steps_done=0):
    state = initial_state({"weights": WEIGHTS}, abstract_state(MODEL, mesh_of()))
    return state | {"step": state["step"] + steps_done}


def train_step(batch, **settings):
    step = make_train_step(
        MODEL, ComputeConfig(), OptimizerConfig(), StepConfig(**settings), mesh_of()
    )
    return compile_quickly(step, abstract_state(MODEL, mesh_of()), batch)


@pytest.fixture(scope="module")
def step():
    return train_step(BATCH)


def test_a_batch_is_learned_without_host_transfers(step):
    state, batch = fresh_state(), jax.device_put(BATCH, batch_sharding(mesh_of()))
    with jax.transfer_guard("disallow"):
        for _ in range(150):
            state, _ = step(state, batch)
    assert reference.mean_loss(WEIGHTS, MODEL, EXAMPLES) > 4
    assert reference.mean_loss(jax.device_get(state["weights"]), MODEL, EXAMPLES) < 1


def test_the_old_state_is_donated(step):
    state = fresh_state()
    step(state, BATCH)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


def loss_at(step, steps_done):
    return float(step(fresh_state(steps_done), BATCH)[1]["loss"])


def test_dropout_repeats_at_the_same_step_and_differs_at_the_next(step):
    assert loss_at(step, 5) == loss_at(step, 5) != loss_at(step, 6)


@pytest.mark.slow
def test_dropout_differs_with_the_seed(step):
    assert loss_at(train_step(BATCH, seed=1), 5) not in (loss_at(step, 5), loss_at(step, 6))


def test_a_batch_of_padding_changes_no_weight(step):
    state, metrics = step(fresh_state(), jax.tree.map(np.zeros_like, BATCH))
    jax.tree.map(np.testing.assert_array_equal, state["weights"], WEIGHTS)
    assert metrics["loss"] == metrics["gradient_norm"] == metrics["examples"] == 0
    state, _ = step(state, BATCH)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_mlm_adds_its_own_mean_loss():
    _, metrics = train_step(WITH_MLM, dropout=0.0, microbatches=2)(fresh_state(), WITH_MLM)
    mlm_loss = reference.mean_mlm_loss(WEIGHTS, MODEL, EXAMPLES)
    total = mlm_loss + reference.mean_loss(WEIGHTS, MODEL, EXAMPLES)
    assert [metrics["mlm_loss"], metrics["loss"]] == pytest.approx([mlm_loss, total], rel=1e-6)


@pytest.mark.slow
def test_mlm_alone_trains_the_encoder_only():
    state, metrics = train_step(MLM_ALONE, dropout=0.0)(fresh_state(), MLM_ALONE)
    mlm_loss = reference.mean_mlm_loss(WEIGHTS, MODEL, EXAMPLES)
    assert metrics["loss"] == metrics["mlm_loss"] == pytest.approx(mlm_loss, rel=1e-6)
    assert metrics["target_tokens"] == 0
    moved = jax.tree.map(lambda new, old: np.any(new != old), state["weights"], WEIGHTS)
    assert all(jax.tree.leaves([moved["encoder"], moved["embedding"]]))
    assert not any(jax.tree.leaves(moved["decoder"]))


def test_the_loss_step_gives_plain_sums_and_counts():
    sums = run(make_loss_step(MODEL, ComputeConfig(), mesh_of(2, 2, 2)), WEIGHTS, WITH_MLM)
    tokens = sum(len(example["targets"]) for example in EXAMPLES)
    picked = sum(np.count_nonzero(example["mlm_targets"]) for example in EXAMPLES)
    assert sums == pytest.approx(
        {
            "loss_sum": tokens * reference.mean_loss(WEIGHTS, MODEL, EXAMPLES),
            "target_tokens": tokens,
            "mlm_loss_sum": picked * reference.mean_mlm_loss(WEIGHTS, MODEL, EXAMPLES),
            "mlm_tokens": picked,
        },
        rel=1e-6,
    )


def test_a_sharded_step_holds_no_whole_logits_and_moves_no_rows():
    model, mesh = dataclasses.replace(MODEL, vocab_size=5003), mesh_of(2, 4, 1)
    compute, accumulating = ComputeConfig(loss_chunk_tokens=20), StepConfig(0.0, microbatches=2)
    step = make_train_step(model, compute, OptimizerConfig(), accumulating, mesh)
    batch = pack([], rows=128, per_row=3)  # 120 targets a device in each microbatch.
    program = compile_quickly(step, abstract_state(model, mesh), batch).as_text()

    shapes = [map(int, shape.split(",")) for shape in re.findall(r"f32\[([\d,]+)\]", program)]
    assert max(map(math.prod, shapes)) == 20 * 5003
    exchanged = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)\(", program)
    lengths = {str(x.shape[1]) for x in batch.values()}
    assert exchanged
    assert not lengths & set(re.findall(r"\d+", " ".join(exchanged)))


def test_each_remat_policy_keeps_less_than_the_one_before():
    def kept_for_the_backward_pass(remat):
        runtime = Runtime.resolve(ComputeConfig(remat=remat), mesh_of())

        def loss(weights):
            return summed_losses(bind(MODEL, weights), BATCH, 0.0, runtime)

        backward = jax.eval_shape(lambda weights: jax.vjp(loss, weights)[1], WEIGHTS)
        return sum(leaf.size for leaf in jax.tree.leaves(backward))

    sizes = [*map(kept_for_the_backward_pass, ["none", "save_matmuls", "save_attention", "full"])]
    assert sizes[0] > sizes[1] > sizes[2] > sizes[3]


@pytest.mark.parametrize(("size", "remedy"), [(20, "such as 16 or 24"), (4, "as 8."), (0, "as 8.")])
def test_a_batch_that_does_not_split_is_refused(size, remedy):
    check_batch_size(24, 2, 4)
    with pytest.raises(UserError, match=f"--batch-size {size} .*{remedy}"):
        check_batch_size(size, 2, 4)


@pytest.mark.parametrize(
    "settings", [{"dropout": 1.0}, {"label_smoothing": -0.1}, {"microbatches": 0}, {"seed": -1}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))} is"):
        StepConfig(**settings)
