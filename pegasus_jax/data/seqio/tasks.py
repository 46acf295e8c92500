"""Helpers that register SeqIO tasks whose runs resume exactly, and those tasks' preprocessors."""

import functools
import importlib
import inspect
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from pegasus_jax.data.config import DataConfig, Location
from pegasus_jax.data.in_memory import are_files, saved
from pegasus_jax.data.objectives import workers
from pegasus_jax.data.objectives.config import ObjectiveConfig
from pegasus_jax.data.objectives.examples import ExampleMaker
from pegasus_jax.data.readers.folders import is_only_a_split, named_split
from pegasus_jax.data.seqio.source import RecordSource, Supply
from pegasus_jax.data.seqio.vocabulary import SeqioVocabulary
from pegasus_jax.errors import require, suggest
from pegasus_jax.metrics import bleu, rouge, style
from pegasus_jax.runtime.typed import DataTable, checking_arguments
from pegasus_jax.text.window import without_prefix
from pegasus_jax.text.words import language_code

log = logging.getLogger(__name__)

Features = dict[str, tf.Tensor]
_DOCUMENTS_PER_CALL = 128


@checking_arguments
def register_pretraining_task(
    name: str,
    data: Location | os.PathLike[str] | DataTable,
    *,
    input_field: str | None = None,
    tfds_splits: Mapping[str, str] | None = None,
) -> seqio.Task:
    """Registers documents to pre-train on, with whichever objective a run chooses.

    `data` is the training files or a table, a dictionary of those by split, "tfds:NAME" or
    "hf:OWNER/NAME". It replaces a task that you registered under this name.
    """
    supply = Supply(_location(data), input_field, None, tfds_splits)
    return _register(make_task(name, supply, pairs=False))


@checking_arguments
def register_summarization_task(
    name: str,
    data: Location | os.PathLike[str] | DataTable,
    *,
    input_field: str | None = None,
    target_field: str | None = None,
    tfds_splits: Mapping[str, str] | None = None,
    metric_fns: Sequence[Callable] = (),
    postprocess_fn: Callable | None = None,
) -> seqio.Task:
    """Registers pairs of document and summary, scored by ROUGE and any `metric_fns`.

    `data` is as for `register_pretraining_task`. A metric with a parameter `documents`, after
    SeqIO's, is given those too.
    """
    supply = Supply(_location(data), input_field, target_field, tfds_splits)
    task = make_task(name, supply, pairs=True, metric_fns=metric_fns, postprocess_fn=postprocess_fn)
    return _register(task)


def _location(data: Any) -> Any:
    if not isinstance(data, Mapping):
        return data if are_files(data, "data") else saved(data, "data")
    tables = {split: own for split, own in data.items() if not are_files(own, f"data[{split!r}]")}
    # As in a DatasetDict that is given to a run, `dev` is the validation split.
    names = {split: named_split(split) if is_only_a_split(split) else split for split in tables}
    copies = {names[split]: saved(own, split) for split, own in tables.items()}
    require(len(copies) == len(tables), f"Two of {', '.join(tables)} name one split. Rename one.")
    return {split: own for split, own in data.items() if split not in tables} | copies


def _register(task: seqio.Task) -> seqio.Task:
    # First, or they would later take the place of a user's task. They come here themselves.
    built_in = getattr(importlib.import_module("pegasus_tasks"), "NAMES", ())
    is_known = task.name in seqio.TaskRegistry.names()
    is_replaceable = not is_known or is_ours(seqio.TaskRegistry.get(task.name))
    require(
        is_replaceable and task.name not in (*built_in, *seqio.MixtureRegistry.names()),
        f"Cannot register the task {task.name!r}: the name is taken. Choose another.",
    )
    if is_known:
        log.info("The task %s is registered again, and replaces the earlier one.", task.name)
        seqio.TaskRegistry.remove(task.name)
    seqio.TaskRegistry.add_provider(task.name, task)
    return task


def make_task(
    name: str,
    supply: Supply,
    *,
    pairs: bool,
    metric_fns: Sequence[Callable] = (),
    postprocess_fn: Callable | None = None,
) -> seqio.Task:
    """A task whose examples depend only on their record and seed, so that a position says all."""
    require(
        bool(re.fullmatch(r"[\w.:#]+", name)),  # SeqIO's rule.
        f"A task cannot be named {name!r}. Use only letters, digits, underscores and dots.",
    )
    tokenize, end = seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim
    steps = [tokenize, end] if pairs else [gap_sentences]
    source = RecordSource(name, supply, pairs=pairs)
    source.made_for = seqio.Task(
        name,
        source=source,
        output_features=output_features(),
        # A cache holds text, so it serves any vocabulary, and masks are new in each epoch.
        preprocessors=[seqio.CacheDatasetPlaceholder(), *steps],
        metric_fns=[text_metrics, *map(_as_seqio_takes_it, metric_fns)],
        postprocess_fn=postprocess_fn,
    )
    return source.made_for


def is_ours(task: seqio.Task) -> bool:
    """Whether `make_task` made it."""
    return getattr(task.source, "made_for", None) is task


def takes_documents(metric: Callable) -> bool:
    return "documents" in inspect.signature(metric).parameters


def _as_seqio_takes_it(metric: Callable) -> Callable:
    """SeqIO refuses any further parameter that has no default."""
    return functools.partial(metric, documents=None) if takes_documents(metric) else metric


def output_features(vocab: str | None = None) -> dict[str, seqio.Feature]:
    """`inputs` and `targets` in the run's vocabulary, for a SeqIO task of your own."""
    feature = seqio.Feature(SeqioVocabulary(vocab), add_eos=True)
    return {"inputs": feature, "targets": feature}


def text_metrics(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """All of our metrics that need no document, which SeqIO does not pass."""
    language = rouge.language_for(targets)
    return {
        **rouge.score(predictions, targets, language),
        "bleu": bleu.corpus_bleu(predictions, targets, language)[0],
        **style.describe(predictions, language=language),
    }


def gap_sentences(
    dataset: tf.data.Dataset,
    sequence_length: Mapping[str, int] | None,
    output_features: Mapping[str, seqio.Feature],
    *,
    language: str = DataConfig.language,
    prefix: str = DataConfig.prefix,
    **settings: Any,
) -> tf.data.Dataset:
    """Turns each `text` into `inputs` and `targets` by the objective: none, one, or one per window.

    `settings` are those of gin's Objective section. An example's randomness comes from its `seed`
    feature if it has one, else from SeqIO's. Other features of a fixed shape are carried along.
    """
    objective, vocabulary = objective_of(settings), output_features["inputs"].vocabulary
    require(
        isinstance(vocabulary, SeqioVocabulary),
        f"gap_sentences needs mask ids, which a {type(vocabulary).__name__} lacks. Give the task "
        "output_features=pegasus_jax.output_features().",
    )
    specs = dataset.element_spec if isinstance(dataset.element_spec, Mapping) else {}
    require(
        "text" in specs and specs["text"].is_compatible_with(tf.TensorSpec((), tf.string)),
        f"gap_sentences reads one string from the feature 'text', but gets {dataset.element_spec}. "
        "Put the document there in an earlier preprocessor, such as seqio.preprocessors.rekey.",
    )
    lengths = sequence_length or DataConfig().sequence_length
    make = ExampleMaker(
        objective,
        vocabulary.resolve(),
        language_code(language),
        lengths["inputs"],
        lengths["targets"],
        prefix,
    )
    sequences = workers.SEQUENCES if objective.mlm_rate else workers.SEQUENCES[:2]

    def make_arrays(texts: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        bare = [without_prefix(text, prefix.encode()) for text in texts]
        return workers.make_arrays(make, bare, seeds.tolist())[: 1 + 2 * len(sequences)]

    def make_examples(documents: Features) -> dict[str, Any]:
        facts, *arrays = tf.numpy_function(
            make_arrays,
            [documents["text"], documents["seed"]],
            [tf.int32] * (1 + 2 * len(sequences)),
            stateful=False,
        )
        document, inputs_cut, targets_cut = tf.unstack(tf.ensure_shape(facts, (None, 3)), axis=1)
        carried = {key: value for key, value in documents.items() if key not in ("text", "seed")}
        examples = {key: tf.gather(value, document) for key, value in carried.items()}
        examples.update(inputs_cut=inputs_cut > 0, targets_cut=targets_cut > 0)
        for key, ids, sizes in zip(sequences, arrays[::2], arrays[1::2], strict=True):
            ids, sizes = tf.ensure_shape(ids, (None,)), tf.ensure_shape(sizes, (None,))
            padded = tf.RaggedTensor.from_row_lengths(ids, sizes, validate=False).to_tensor()
            examples[key] = (padded, sizes)
        return examples

    def unpad(example: dict[str, Any]) -> Features:
        return example | {key: example[key][0][: example[key][1]] for key in sequences}

    if unbatchable := [key for key, spec in specs.items() if not _has_one_shape(spec)]:
        dataset = dataset.map(lambda x: {key: x[key] for key in x if key not in unbatchable})
    if "seed" not in dataset.element_spec:
        dataset = _add_seed(dataset)
    batches = dataset.batch(_DOCUMENTS_PER_CALL)
    return batches.map(make_examples, num_parallel_calls=4).unbatch().map(unpad)


def objective_of(settings: Mapping[str, Any]) -> ObjectiveConfig:
    known = vars(ObjectiveConfig())
    for name in settings:
        require(name in known, f"gap_sentences has no setting {name!r}. {suggest(name, known)}")
    return ObjectiveConfig(**settings)


def _has_one_shape(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and (not spec.shape or spec.shape.is_fully_defined())


@seqio.map_over_dataset(num_seeds=1)
def _add_seed(example: Features, seed: tf.Tensor) -> Features:
    # SeqIO gives every shard and task the same seeds. The text tells them apart.
    of_text = tf.strings.to_hash_bucket_fast(example["text"], 1 << 62)
    return example | {"seed": tf.bitwise.bitwise_xor(of_text, seed[0] % (1 << 62))}
