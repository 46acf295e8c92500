"""What `preview` prints."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import seqio
from rich.console import Console
from rich.text import Text

from pegasus_jax.cli import console
from pegasus_jax.data import registry, sampling, settings
from pegasus_jax.data.bad_rows import good_rows
from pegasus_jax.data.examples import one_pass
from pegasus_jax.data.hashing import stable_hash
from pegasus_jax.data.objectives.examples import ExampleMaker
from pegasus_jax.data.tasks import makes_gaps
from pegasus_jax.text.ids import END_ID, SENTENCE_MASK_ID, TOKEN_MASK_ID
from pegasus_jax.text.vocabulary import Vocabulary
from pegasus_jax.training.config import ROWS_PER_DEVICE, RunConfig
from pegasus_jax.training.vocabulary import vocabulary_from_sample

log = logging.getLogger(__name__)

_MASKS = {SENTENCE_MASK_ID: "[MASK1]", TOKEN_MASK_ID: "[MASK2]"}
_STAND_IN_CHARACTERS = 1_000_000
_RECORDS_SEARCHED_PER_EXAMPLE = 1000


def show_preview(config: RunConfig, limit: int, *, has_model: bool, as_json: bool) -> None:
    with settings.use(settings.Settings(config.data)):
        tasks = registry.find_tasks(pairs=bool(config.data.target_field))
    if has_model and all(map(makes_gaps, tasks)):
        config = config.for_documents()
    with settings.use(settings.Settings(config.data, config.objective)) as given:
        rates = registry.mixing_rates(tasks)
        vocabulary = given.resolve_vocabulary() if given.vocabulary_path else None
        vocabulary = vocabulary or registry.own_vocabulary(tasks)
        if not vocabulary:
            log.info("No --vocab is given, so token counts are those of a small stand-in.")
            vocabulary = vocabulary_from_sample(rates, _STAND_IN_CHARACTERS)

    with settings.use(dataclasses.replace(given, vocabulary=vocabulary)):
        registry.check_vocabularies(tasks, vocabulary)
        per_task = [_examples(task, config, vocabulary, limit) for task in tasks]
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*per_task)))
        for example in itertools.islice(in_turn, limit):
            if as_json:
                console.show_json(example)
            else:
                _paint(example)

        rows = config.with_defaults({"Training.batch_size": ROWS_PER_DEVICE}).training.batch_size
        report = log.info if as_json else console.show
        for task, rate in rates.items():
            sample = sampling.survey(task, registry.batch_layout(tasks, rows))
            share = f" ({rate:.1%} of the mixture)" if len(rates) > 1 else ""
            report(
                f"{task.name}{share}, a sample: {sampling.describe_counts(sample.counts)}.\n"
                f"Packing fill: {sample.input_fill:.1%} of input rows, "
                f"{sample.target_fill:.1%} of target rows."
            )
            sampling.warn_of_suspect_data(task.name, sample.counts)


def _examples(
    task: seqio.Task, config: RunConfig, vocabulary: Vocabulary, limit: int
) -> Iterator[dict[str, Any]]:
    """The first examples of a task, in the order of its files."""
    data, searched = config.data, limit * _RECORDS_SEARCHED_PER_EXAMPLE

    def shown(example: Any) -> dict[str, str]:
        sides = {"inputs": example.inputs, "targets": example.targets}
        return {"task": task.name} | {key: _spell(ids, vocabulary) for key, ids in sides.items()}

    if not makes_gaps(task):
        for outcome in itertools.islice(one_pass(task, data.train_split, shuffle=False), searched):
            no_gaps: dict[str, Any] = {
                "sentences": [],
                "scores": None,
                "selected": [],
                "masked": [],
            }
            yield from (no_gaps | shown(example) for example in outcome.examples)
        return
    make = ExampleMaker(
        config.objective, vocabulary, data.language, data.input_length, data.target_length
    )
    # A share that training holds out is shown too, so that these are the file's first documents.
    records = dataclasses.replace(task.source.open(data.train_split), validation_share=0)
    rows = itertools.islice(good_rows(records.in_order(), data.skip_bad_rows), searched)
    for index, row in enumerate(rows):
        for example in make(row.values, [stable_hash(config.step.seed, index)]):
            gaps = example.gaps
            yield shown(example) | {
                "sentences": [sentence.text for sentence in gaps.sentences],
                "scores": gaps.scores,
                "selected": gaps.selected,
                "masked": sorted(gaps.masked),
            }


def _spell(ids: np.ndarray, vocabulary: Vocabulary) -> str:
    """What the model sees, with its masks written out."""
    parts = []
    for is_mask, group in itertools.groupby(ids[ids != END_ID].tolist(), _MASKS.__contains__):
        run = list(group)
        parts.append(" ".join(map(_MASKS.__getitem__, run)) if is_mask else vocabulary.decode(run))
    return " ".join(part.strip(" ") for part in parts).replace(" \n", "\n").replace("\n ", "\n")


def _paint(example: dict[str, Any]) -> None:
    screen = Console(highlight=False)
    screen.rule(Text(example["task"]), align="left")
    for index, sentence in enumerate(example["sentences"]):
        score = f"{example['scores'][index]:.3f}" if example["scores"] else ""
        role = "gap" if index in example["masked"] else "kept" * (index in example["selected"])
        text = Text(console.printable(" ".join(sentence.split())), "bold yellow" if role else "")
        screen.print(Text(f"{index:3} {score:5} {role:4}", "cyan"), text, soft_wrap=True)
    for side, style in (("inputs", "dim"), ("targets", "green")):
        text = Text(console.printable(example[side]), style)
        text.highlight_words(list(_MASKS.values()), "not dim bold yellow")
        screen.print(Text(f"\n{side}:", "bold"), text, soft_wrap=True)
    screen.print()
