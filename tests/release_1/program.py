"""A user's program, written against the first release. It uses every public Python name.

Run it in a copy of stored/. It prints JSON. Never adapt it to a change: it must go on working.
"""

import glob
import json

import seqio
import tensorflow as tf

import pegasus_jax
import pegasus_tasks  # noqa: F401

(pretrained,) = glob.glob("sweep/stages/pretrain-*")
(finetuned,) = glob.glob("sweep/stages/finetune-*")
(vocab,) = glob.glob("sweep/stages/vocab-*/spiece.model")
with open("test.jsonl") as file:
    rows = [json.loads(line) for line in file]
documents, references = ([row[key] for row in rows] for key in ("document", "summary"))


def longest(targets, predictions):
    return {"longest": max(map(len, predictions))}


def pairs(split, shuffle_files, seed=None):
    return tf.data.Dataset.from_tensor_slices({"inputs": documents, "targets": references})


def losses(workdir):
    with open(f"{workdir}/metrics.jsonl") as lines:
        return [json.loads(line)["loss"] for line in lines]


pegasus_jax.register_pretraining_task(
    name="wire", data="corpus", input_field="text", tfds_splits=None
)
tickets = pegasus_jax.register_summarization_task(
    name="tickets",
    data={"train": "train.jsonl", "test": ["test.jsonl"]},
    input_field="document",
    target_field="summary",
    tfds_splits=None,
    metric_fns=[longest],
)
seqio.TaskRegistry.add(
    "plain",
    seqio.FunctionDataSource(pairs, ["train"]),
    pegasus_jax.output_features(vocab=vocab),
    [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
)
seqio.MixtureRegistry.add("both", [("tickets", 2), ("plain", 1)])

small = [
    f"Training.init_from = {pretrained!r}",
    *("Training.steps = 4", "Training.batch_size = 8", "Training.eval_every = 0"),
    *("Data.input_length = 48", "Data.target_length = 24", "Step.dropout = 0"),
]
pegasus_jax.pretrain(
    workdir="more",
    gin_files=["objectives/stochastic.gin"],
    gin_bindings=[*small, "Data.task = 'wire'"],
)
pegasus_jax.finetune(workdir="mixed", gin_files=(), gin_bindings=[*small, "Data.task = 'both'"])

summarizer = pegasus_jax.Summarizer(
    checkpoint=finetuned,
    n_best=2,
    input_length=16,
    batch_size=4,
    beam_size=2,
    max_length=6,
    long_documents="cut",  # The changelog's upgrade step.
)
summaries = summarizer.summarize(documents=documents)
results = list(summarizer.results(documents=documents))
vocabulary = pegasus_jax.SeqioVocabulary(vocab=vocab)
try:
    pegasus_jax.Summarizer("nowhere")
except (pegasus_jax.UserError, pegasus_jax.RunError, pegasus_jax.Preempted) as error:
    refusal = type(error).__name__

exact = {
    "ids": [vocabulary.encode(text) for text in references],
    "text": vocabulary.decode(vocabulary.encode(documents[0])),
    "splits": sorted(tickets.splits),
    "summaries": summaries,
    "results": [
        [r.summary, r.truncated, r.unfinished, [n.summary for n in r.n_best]] for r in results
    ],
    "refusal": refusal,
}
close = {
    "pretraining": losses("more"),
    "fine-tuning": losses("mixed"),
    "scores": [each.score for result in results for each in (result, *result.n_best)],
    "rouge": pegasus_jax.score(predictions=summaries, references=references, language="en"),
}
print(json.dumps({"exact": exact, "close": close}))
