"""The jitted training and validation steps, and the state that training carries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from pegasus_jax.errors import require
from pegasus_jax.model.config import NO_LORA, ComputeConfig, LoraConfig, ModelConfig
from pegasus_jax.model.gathering import copies_for_rows
from pegasus_jax.model.lora import abstract_adapter, attach
from pegasus_jax.model.loss import (
    BatchArrays,
    Loss,
    mean_losses,
    on_shortest_rows,
    predicted_tokens,
    summed_losses,
)
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.transformer import Transformer
from pegasus_jax.model.weights import (
    Weights,
    abstract_weights,
    bind,
    by_name,
    count_parameters,
    matching,
    matrix_axes,
    nested,
    shardings_of,
)
from pegasus_jax.runtime.sharding import batch_sharding, constrain, replicated
from pegasus_jax.training.config import OptimizerConfig, StepConfig
from pegasus_jax.training.optimizer import (
    abstract_moments,
    apply_gradients,
    check_optimizer,
    initial_moments,
    learning_rate,
)

# "step" (the steps done), "weights", "optimizer" and, with LoRA, "adapter".
TrainState = dict[str, Any]
Metrics = dict[str, jax.Array]

_ADAFACTOR = OptimizerConfig()
_MOST_KEPT = 10**9  # Parameters. Kept whole, each takes 2 bytes, or 8 with microbatches.
# Joining the queries', keys' and values' products copies more bytes than it saves.
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}


def abstract_state(
    model: ModelConfig,
    mesh: Mesh,
    optimizer: OptimizerConfig = _ADAFACTOR,
    lora: LoraConfig = NO_LORA,
) -> TrainState:
    state = _abstract_parameters(model, lora, mesh)
    step = jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated(mesh))
    moments = abstract_moments(optimizer, _trained(state, optimizer))
    return state | {"step": step, "optimizer": moments}


def initial_state(
    parameters: dict[str, Weights], abstract: TrainState, optimizer: OptimizerConfig = _ADAFACTOR
) -> TrainState:
    """Adds step 0 and a fresh optimizer to `weights` and any `adapter`, which a step consumes."""
    shardings = shardings_of(abstract)
    parameters = jax.device_put(parameters, {name: shardings.pop(name) for name in parameters})

    def fresh(trained: Weights) -> TrainState:
        return {"step": jnp.int32(0), "optimizer": initial_moments(optimizer, trained)}

    return parameters | jax.jit(fresh, out_shardings=shardings)(_trained(parameters, optimizer))


def count_trained(model: ModelConfig, optimizer: OptimizerConfig, lora: LoraConfig) -> int:
    trained = _trained(_abstract_parameters(model, lora, None), optimizer)
    return sum(leaf.size for leaf in jax.tree.leaves(trained))


def check_trainable(model: ModelConfig, optimizer: OptimizerConfig, lora: LoraConfig) -> None:
    """Refuses patterns that match nothing, and an optimizer that cannot take a step."""
    if lora.rank or optimizer.frozen:
        require(
            count_trained(model, optimizer, lora) > 0,
            "Optimizer.frozen leaves nothing to train. Remove one of its patterns.",
        )
    if optimizer.name != _ADAFACTOR.name:
        check_optimizer(optimizer, _trained(_abstract_parameters(model, lora, None), optimizer))


def _abstract_parameters(model: ModelConfig, lora: LoraConfig, mesh: Mesh | None) -> TrainState:
    adapter = {"adapter": abstract_adapter(model, lora, mesh)} if lora.rank else {}
    return {"weights": abstract_weights(model, mesh, lora.base_dtype), **adapter}


def _trained(state: TrainState, optimizer: OptimizerConfig) -> Weights:
    """What gets gradients: the adapter if there is one, or else the weights, less the frozen."""
    leaves = by_name(state.get("adapter", state["weights"]))
    frozen = matching(leaves, optimizer.frozen, "Optimizer.frozen")
    return nested({name: leaf for name, leaf in leaves.items() if name not in frozen})


def _with_trained(state: TrainState, trained: Weights) -> TrainState:
    item = "adapter" if "adapter" in state else "weights"
    return state | {item: nested(by_name(state[item]) | by_name(trained))}


def check_batch_size(batch_size: int, microbatches: int, shards: int) -> None:
    unit = shards * microbatches
    below = max(batch_size, 0) // unit * unit
    nearest = f"{below} or {below + unit}" if below else f"{unit}"
    require(
        batch_size > 0 and batch_size % unit == 0,
        f"--batch-size {batch_size} does not split into {microbatches} microbatch(es) on each of "
        f"{shards} device group(s) (the mesh's data times fsdp). "
        f"Use a multiple of {unit}, such as {nearest}.",
    )


def make_train_step(
    model_config: ModelConfig,
    compute: ComputeConfig,
    optimizer_config: OptimizerConfig,
    step_config: StepConfig,
    mesh: Mesh,
    lora: LoraConfig = NO_LORA,
    shorter_inputs: Sequence[int] = (),
    packed: bool = True,
    loss: Loss = mean_losses,
    steps: int = 1,
) -> jax.stages.Wrapped:
    """A jitted `(state, batch) -> (state, metrics)`, which consumes the state it is given."""
    shardings = shardings_of(abstract_state(model_config, mesh, optimizer_config, lora))
    passes = steps * step_config.microbatches // (1 + len(shorter_inputs))
    runtime = replace(Runtime.resolve(compute, mesh, packed=packed), passes=passes)
    if runtime.keep_gathered is None:
        runtime = replace(runtime, keep_gathered=count_parameters(model_config) <= _MOST_KEPT)
    # Either is chosen to save memory.
    if (lora.rank or not runtime.keep_gathered) and runtime.remat == "auto":
        runtime = replace(runtime, remat="save_matmuls")

    def train_step(state: TrainState, batch: BatchArrays) -> tuple[TrainState, Metrics]:
        weights = _gathered_ahead(state["weights"], model_config, step_config, runtime)
        fixed = state | {"weights": weights}

        def model_of(config: ModelConfig, trained: Weights) -> Transformer:
            whole = _with_trained(fixed, trained)
            model = bind(config, whole["weights"])
            attach(model, whole.get("adapter", {}), lora)
            return model

        steps_done, trained = state["step"], _trained(state, optimizer_config)
        key = jax.random.fold_in(jax.random.key(step_config.seed), steps_done)

        def differentiate(rows: BatchArrays) -> tuple[Weights, Metrics, jax.Array]:
            found = loss_gradients(
                model_config, trained, rows, key, step_config, runtime, loss, model_of
            )
            return *found, jnp.int32(rows["inputs"].shape[1])

        gradients, losses, input_length = on_shortest_rows(differentiate, batch, shorter_inputs)
        gradients = jax.lax.with_sharding_constraint(
            gradients, _trained(shardings, optimizer_config)
        )
        trained, moments = apply_gradients(
            optimizer_config, steps_done, trained, gradients, state["optimizer"]
        )
        metrics = {
            "loss": sum(losses.values(), jnp.zeros(())),
            "gradient_norm": optax.tree_utils.tree_norm(gradients),
            "learning_rate": learning_rate(optimizer_config, steps_done + 1),
            "examples": batch["input_segments"].max(axis=1).sum(),
            "input_tokens": jnp.sum(batch["input_segments"] != 0),
            "target_tokens": predicted_tokens(batch).get("targets", jnp.int32(0)),
        }
        if shorter_inputs:
            metrics["input_length"] = input_length
        for term in sorted(losses.keys() - {"targets"}):
            metrics[f"{term.removesuffix('_targets')}_loss"] = losses[term]
        return _with_trained(state, trained) | {
            "step": steps_done + 1,
            "optimizer": moments,
        }, metrics

    return jax.jit(
        train_step,
        in_shardings=(shardings, batch_sharding(mesh)),
        out_shardings=(shardings, replicated(mesh)),
        donate_argnums=0,
        compiler_options=_GPU_OPTIONS if runtime.platform == "gpu" else None,
    )


def make_loss_step(
    model_config: ModelConfig,
    compute: ComputeConfig,
    mesh: Mesh,
    shorter_inputs: Sequence[int] = (),
    packed: bool = True,
) -> jax.stages.Wrapped:
    """A jitted `(weights, batch) -> sums and counts`, without dropout or label smoothing."""
    runtime = Runtime.resolve(compute, mesh, packed=packed)

    def loss_step(weights: Weights, batch: BatchArrays) -> Metrics:
        def sum_losses(rows: BatchArrays) -> Metrics:
            return summed_losses(bind(model_config, weights), rows, 0.0, runtime)

        sums = on_shortest_rows(sum_losses, batch, shorter_inputs)
        counts = predicted_tokens(batch)
        metrics = {
            "loss_sum": sums.get("targets", jnp.zeros(())),
            "target_tokens": counts.get("targets", jnp.int32(0)),
        }
        if "mlm_targets" in sums:
            metrics |= {"mlm_loss_sum": sums["mlm_targets"], "mlm_tokens": counts["mlm_targets"]}
        return metrics

    return jax.jit(
        loss_step,
        in_shardings=(shardings_of(abstract_weights(model_config, mesh)), batch_sharding(mesh)),
        out_shardings=replicated(mesh),
    )


def loss_gradients(
    model: ModelConfig,
    trained: Weights,
    batch: BatchArrays,
    key: jax.Array,
    step_config: StepConfig,
    runtime: Runtime,
    loss: Loss = mean_losses,
    model_of: Callable[[ModelConfig, Weights], Transformer] = bind,
) -> tuple[Weights, Metrics]:
    """The gradients of the batch's loss, and that loss's terms."""
    held, exchange = jax.vjp(
        lambda each: _gathered_ahead(each, model, step_config, runtime), trained
    )
    if not _gathers_layers_ahead(step_config, runtime):
        when: Any = "in_both_passes" if runtime.keep_gathered is False else "once"
        runtime = replace(runtime, gathers_layers=when)

    def share_of_loss(
        trained: Weights, part: BatchArrays, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        dropping = runtime.with_dropout(step_config.dropout, key)
        shares = loss(model_of(model, trained), part, batch, step_config.label_smoothing, dropping)
        return sum(shares.values(), jnp.zeros(())), shares

    differentiate = jax.grad(share_of_loss, has_aux=True)
    if step_config.microbatches == 1:
        gradients, losses = differentiate(held, batch, key)
        return exchange(gradients)[0], losses

    def accumulate(totals: Weights, part_and_key: Any) -> tuple[Weights, Metrics]:
        gradients, shares = differentiate(held, *part_and_key)
        return jax.tree.map(jnp.add, totals, gradients), shares

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), held)
    parts = _split_rows(batch, step_config.microbatches, runtime.mesh)
    keys = jax.random.split(key, step_config.microbatches)
    gradients, shares = jax.lax.scan(accumulate, zeros, (parts, keys))
    losses = jax.tree.map(jnp.sum, shares)
    return exchange(jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, held))[0], losses


def _gathers_layers_ahead(step_config: StepConfig, runtime: Runtime) -> bool:
    """Otherwise each is gathered as it is reached, which can overlap with computing."""
    return step_config.microbatches > 1 and runtime.keep_gathered is not False


def _gathered_ahead(
    weights: Weights, model: ModelConfig, step_config: StepConfig, runtime: Runtime
) -> Weights:
    """With copies of what is gathered before the first microbatch: at least the tables."""
    everything = _gathers_layers_ahead(step_config, runtime)
    axes = matrix_axes(model)
    early = {name: own for name, own in axes.items() if everything or "/layers/" not in name}
    return copies_for_rows(weights, early, runtime.mesh, runtime.dtype)


def _split_rows(batch: BatchArrays, count: int, mesh: Mesh) -> BatchArrays:
    """Deals rows out in turn, so each microbatch takes an equal share of every device's rows."""
    return {
        name: constrain(x.reshape(-1, count, x.shape[1]).swapaxes(0, 1), mesh, None, "rows")
        for name, x in batch.items()
    }
