"""BERTScore against the references, and against the documents. It needs `pip install bert-score`.

pegasus-jax score predictions.jsonl --module bertscore.py --task meaning
"""

import functools

import bert_score

import pegasus_jax


@functools.cache
def scorer() -> bert_score.BERTScorer:
    return bert_score.BERTScorer("distilbert/distilbert-base-uncased", num_layers=5, device="cpu")


def bertscore(targets: list[str], predictions: list[str], documents: list[str]) -> dict[str, float]:
    """A metric with an argument named `documents` gets those too. This model reads 512 tokens."""
    _, _, f1 = scorer().score(predictions, targets)
    precision, _, _ = scorer().score(predictions, documents)
    return {"bertscore": 100 * f1.mean().item(), "grounded": 100 * precision.mean().item()}


pegasus_jax.register_summarization_task(
    "meaning", {"train": "train.jsonl", "validation": "validation.jsonl"}, metric_fns=[bertscore]
)
