"""The examples that some settings would train on, as text."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.config.sections import RunConfig
from pegasus_jax.data.objectives.examples import ExampleMaker
from pegasus_jax.data.readers.records import good_rows
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.seqio.bound import BoundTask, TaskSettings
from pegasus_jax.data.stream import sampling
from pegasus_jax.runtime.hashing import stable_hash
from pegasus_jax.text.ids import END_ID, IdLayout
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.text.window import without_prefix

log = logging.getLogger(__name__)

_NO_GAPS: dict[str, Any] = {"sentences": [], "scores": None, "selected": [], "masked": []}
_STAND_IN_CHARACTERS = 1_000_000
_RECORDS_SEARCHED_PER_EXAMPLE = 1000


def previews(
    config: RunConfig, limit: int, report: Callable[[str], None], *, has_model: bool
) -> Iterator[dict[str, Any]]:
    """After the last, it reports on a sample of each task."""
    tasks = registry.find_tasks(TaskSettings(config.data), pairs=bool(config.data.target_field))
    if not has_model:  # So that a tiny model's own defaults do not apply.
        config = config.with_bound({"Objective.strategy": config.objective.strategy})
    # With --target-field, files that are not registered hold pairs, as they do in fine-tuning.
    gaps = [task.makes_gaps for task in tasks]
    is_finetuning = not (all(gaps) if config.data.target_field else any(gaps))
    site = Site(can_read=lambda path: path != config.training.init_from)  # It needs no weights.
    run = resolve_run("finetune" if is_finetuning else "pretrain", config, site)
    tasks = list(run.tasks)
    if not run.vocabulary:
        log.info("No --vocab is given, so token counts are those of a small stand-in.")
        small = sampling.vocabulary_from_sample(registry.mixing_rates(tasks), _STAND_IN_CHARACTERS)
        tasks = [registry.rebind(task, vocabulary=small) for task in tasks]

    for task in tasks:
        task.report("")
    per_task = [_examples(task, run.config.step.seed, limit) for task in tasks]
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*per_task)))
    yield from itertools.islice(in_turn, limit)

    for task, rate in registry.mixing_rates(tasks).items():
        sample = sampling.survey(task, run.layout)
        share = f" ({rate:.1%} of the mixture)" if len(tasks) > 1 else ""
        report(
            f"{task.name}{share}, a sample: {sampling.describe_counts(sample.counts)}.\n"
            f"Packing fill: {sample.input_fill:.1%} of input rows, "
            f"{sample.target_fill:.1%} of target rows."
        )
        sampling.warn_of_suspect_data(task.name, sample.counts)


def _examples(task: BoundTask, seed: int, limit: int) -> Iterator[dict[str, Any]]:
    """The first examples of a task, in the order of its files."""
    data, vocabulary = task.data, task.vocabulary.resolve()
    searched = limit * _RECORDS_SEARCHED_PER_EXAMPLE

    masks = _mask_names(task, vocabulary.ids)

    def shown(example: Any) -> dict[str, str]:
        sides = {"inputs": example.inputs, "targets": example.targets}
        spelled = {key: _spell(ids, vocabulary, masks) for key, ids in sides.items()}
        return {"task": task.name} | spelled

    if not task.makes_gaps:
        for outcome in itertools.islice(task.one_pass(data.train_split, shuffle=False), searched):
            yield from (_NO_GAPS | shown(example) for example in outcome.examples)
        return
    lengths = data.input_length, data.target_length
    make = ExampleMaker(task.settings.objective, vocabulary, data.language, *lengths, data.prefix)
    # A share that training holds out is shown too, so that these are the file's first documents.
    records = dataclasses.replace(task.task.source.open(data.train_split), validation_share=0)
    rows = itertools.islice(good_rows(records.in_order(), data.skip_bad_rows), searched)
    for index, row in enumerate(rows):
        texts = [without_prefix(text, data.prefix) for text in row.values]
        for example in make(texts, [stable_hash(seed, index)]):
            gaps = example.gaps
            yield shown(example) | {
                "sentences": [sentence.text for sentence in gaps.sentences],
                "scores": gaps.scores,
                "selected": gaps.selected,
                "masked": sorted(gaps.masked),
            }


def _mask_names(task: BoundTask, ids: IdLayout) -> dict[int | None, str]:
    sentinels = {each: f"<extra_id_{place}>" for place, each in enumerate(ids.sentinels)}
    # Where one id serves as both masks, it is shown as the first.
    masks = {ids.token_mask: "[MASK2]"} | {ids.sentence_mask: "[MASK1]"}
    # T5's masks are sentinels too, and are named for what the task uses them as.
    uses_masks = any(not objective.hides_spans for objective in task.objectives)
    return sentinels | masks if uses_masks else masks | sentinels


def _spell(ids: np.ndarray, vocabulary: Vocabulary, masks: dict[int | None, str]) -> str:
    """What the model sees, with its masks written out."""
    parts = []
    for is_mask, group in itertools.groupby(ids[ids != END_ID].tolist(), masks.__contains__):
        run = list(group)
        parts.append(" ".join(map(masks.__getitem__, run)) if is_mask else vocabulary.decode(run))
    return " ".join(part.strip(" ") for part in parts).replace(" \n", "\n").replace("\n ", "\n")
