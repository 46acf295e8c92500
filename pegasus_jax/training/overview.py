"""What a run says of itself before it starts."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping

import jax
import seqio
from jax.sharding import Mesh

from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.model.weights import count_parameters
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.training.config import RunConfig

log = logging.getLogger(__name__)


def log_data(config: RunConfig, rates: Mapping[seqio.Task, float]) -> None:
    for task, rate in rates.items():
        share = f", {rate:.1%} of the mixture" if len(rates) > 1 else ""
        if not isinstance(task, PegasusTask):
            log.info(
                "Task %s%s: not made by our helpers, so it resumes by replay, which takes longer "
                "the further the run is.",
                *(task.name, share),
            )
            continue
        records = task.source.open(config.data.train_split)
        if records.validation_share:
            share += f"; {records.validation_share:.1%} held out for validation"
        log.info(
            "Task %s: %s records from %s%s.",
            task.name,
            f"{len(records):,}",
            records.description,
            share,
        )


def log_plan(
    config: RunConfig, vocabulary: Vocabulary, mesh: Mesh, cases: int, is_pretraining: bool
) -> None:
    model, data, training, optimizer = config.model, config.data, config.training, config.optimizer
    if is_pretraining:
        objective = dataclasses.asdict(config.objective)
        if not config.objective.strategy:
            del objective["gap_ratio"]
        chosen = (f"{name}={value}" for name, value in objective.items() if value)
        log.info("Objective: %s; language %s.", ", ".join(chosen), data.language)
    log.info(
        f"Model: {model.encoder_layers}+{model.decoder_layers} layers, hidden {model.hidden_size}, "
        f"{count_parameters(model):,} parameters; vocabulary of {vocabulary}.\n"
        f"Devices: {mesh.size} {mesh.devices.flat[0].device_kind} on {jax.process_count()} "
        f"host(s); mesh {','.join(itertools.starmap('{}={}'.format, mesh.shape.items()))}.\n"
        f"Steps: {training.steps:,}, of {training.batch_size} {'packed ' * data.pack}rows of "
        f"{data.input_length}/{data.target_length} tokens. Learning rate "
        f"{optimizer.learning_rate:g}, warm-up {optimizer.warmup_steps:,} steps, falling after "
        f"{max(optimizer.flat_steps, optimizer.warmup_steps):,}."
    )
    if optimizer.warmup_steps > training.steps > 0:
        log.warning("The run ends before its warm-up does. Lower Optimizer.warmup_steps.")
    if cases:
        log.info("Validation: %d examples, every %d steps.", cases, training.eval_every)
    elif training.eval_every:
        log.info("No validation: too little data to hold any out. --validation-data gives some.")
