"""What a run says of itself: in its checkpoints, and on the console as it starts."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from pegasus_jax.checkpoints.checkpoint import Adaptation, Checkpoint, Description, json_digest
from pegasus_jax.config.resolve import Run
from pegasus_jax.config.table import rule
from pegasus_jax.data.fingerprints import NO_DOCUMENTS, Fingerprints
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.weights import count_parameters
from pegasus_jax.store.origin import Origin
from pegasus_jax.text.window import reading_of, report_prefix
from pegasus_jax.training.step import count_trained
from pegasus_jax.training.workdir import manifest_digests

log = logging.getLogger(__name__)


def trained_documents(parent: Checkpoint | None, first: Iterable[int]) -> Fingerprints:
    """Its parent's, and those that the run is known from its start to train on."""
    return (parent.about.documents if parent else NO_DOCUMENTS).with_more(first)


def origin_of(run: Run) -> Origin:
    """Of a new run. Its steps stay out, so that an extended run equals a longer one."""
    settings = {
        key: value
        for key, value in run.config.values().items()
        if run.stage[0] in rule(key).digest and key != "Training.steps"
    }
    task = run.tasks[0]
    settings["vocabulary"] = task.vocabulary.resolve().digest
    data = json_digest(manifest_digests(task.settings.manifest))
    return Origin(run.source.digest if run.source else None, data, settings)


def describe(
    run: Run,
    resumed: Checkpoint | None,
    adaptation: Adaptation | None,
    first: Iterable[int],
    files: Mapping[str, str],
) -> Description:
    """`files` has the digests of the candidates that it ranks, and of the pairs that it drops."""
    parent, data, task = resumed or run.source, run.config.data, run.tasks[0]
    origin = list(parent.about.origin) if parent else []
    if not resumed:
        names, own = [each.name for each in run.tasks], origin_of(run)
        stage: dict[str, Any] = {
            "stage": run.stage,
            "tasks": names,
            "init_from": parent and parent.name,
        }
        stage["language_given"] = bool(run.given_language)
        origin.append(stage | {"weights": own.weights, "data": own.data, "run": own.digest})
    record: dict[str, Any] = {
        "config": run.config.values(),
        **manifest_digests(task.settings.manifest),
    }
    record["min_length_gives_way"] = _minimum_gives_way(run, resumed)
    # A run of an earlier release goes on cutting, but all of its steps are used alike.
    reading = reading_of(data)
    reading["long_documents"] = (resumed.about if resumed else data).long_documents
    was_trained = bool(parent and parent.about.decoder_trained)
    return Description(
        step=resumed.about.step if resumed else 0,
        model=run.config.model,
        vocabulary=task.vocabulary.resolve(),
        target_length=data.target_length,
        decoding=run.config.decoding,
        decoder_trained=run.layout.target_length > 0 or was_trained,
        origin=origin,
        run=record | dict(files),
        adaptation=adaptation,
        fields=fields_of(run),
        documents=trained_documents(parent, first if run.stage == "finetune" else ()),
        **reading,
    )


def _minimum_gives_way(run: Run, resumed: Checkpoint | None) -> bool:
    """Only one from --init-from does. A resumed run may name its own again, as config.gin does."""
    given = run.config.given.get("Decoding.min_length")
    if resumed and given in (None, resumed.about.decoding.min_length):
        return resumed.about.run.get("min_length_gives_way", False)
    return given is None and run.config.decoding.min_length > 0


def fields_of(run: Run) -> tuple[str, str]:
    """Of the first task that reads pairs by name, or else its parent's."""
    for fields in (task.fields() for task in run.tasks):
        if len(fields) == 2:
            return fields[0], fields[1]
    return run.config.data.preferred_fields


def log_plan(run: Run, mesh: Mesh, cases: int) -> None:
    config = run.config
    model, data, training, optimizer = config.model, config.data, config.training, config.optimizer
    if any(task.makes_gaps for task in run.tasks):
        objective = dataclasses.asdict(config.objective)
        if not config.objective.strategy:
            del objective["gap_ratio"]
        chosen = (f"{name}={value}" for name, value in objective.items() if value)
        log.info("Objective: %s; language %s.", ", ".join(chosen), data.language)
    if run.stage == "finetune" or (not config.objective.hides_spans and config.objective.strategy):
        report_prefix(max(task.data.prefix for task in run.tasks))
    fall = f"falling after {max(optimizer.flat_steps, optimizer.warmup_steps):,}"
    fall += (
        f" ({optimizer.schedule}, to {optimizer.decay_steps:,})" if optimizer.decay_steps else ""
    )
    fall = "then constant" if optimizer.schedule == "constant" else fall
    log.info(
        f"Model: {model.encoder_layers}+{model.decoder_layers} layers, hidden {model.hidden_size}, "
        f"{count_parameters(model):,} parameters; vocabulary of {run.vocabulary}.\n"
        f"Devices: {mesh.size} {mesh.devices.flat[0].device_kind} on {jax.process_count()} "
        f"host(s); mesh {','.join(itertools.starmap('{}={}'.format, mesh.shape.items()))}.\n"
        f"Steps: {training.steps:,}, of {training.batch_size} {'packed ' * data.pack}rows of "
        f"{data.input_length}/{data.target_length} tokens. Learning rate "
        f"{optimizer.learning_rate:g}, warm-up {optimizer.warmup_steps:,} steps, {fall}; "
        f"optimizer {optimizer.name}."
    )
    if (pattern := pattern_of(model)).is_local:
        log.info("Attention in %s. Packing is off, since it could not be exact.", pattern)
    if shorter := run.layout.shorter_inputs:
        lengths = ", ".join(map(str, shorter))
        log.info("Batches are grouped by length, and cut to %s tokens where that fits.", lengths)
    if config.lora.rank or optimizer.frozen:
        what = (
            f"an adapter of rank {config.lora.rank}" if config.lora.rank else "what is not frozen"
        )
        log.info(f"Training {what}: {count_trained(model, optimizer, config.lora):,} parameters.")
    if optimizer.warmup_steps > training.steps > 0:
        log.warning("The run ends before its warm-up does. Lower Optimizer.warmup_steps.")
    if cases:
        log.info("Validation: %d examples, every %d steps.", cases, training.eval_every)
    elif training.eval_every:
        log.info("No validation: too little data is held out. --validation-data gives some.")
