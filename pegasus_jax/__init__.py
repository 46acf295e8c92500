"""PEGASUS in JAX. The names below are the whole public API; each loads when first used."""

import importlib
from typing import Any

_HOMES = {
    "Checker": "inference.checker",
    "Model": "own_loop",
    "Preempted": "errors",
    "RunError": "errors",
    "SeqioVocabulary": "data.seqio.vocabulary",
    "Summarizer": "inference.summarizer",
    "UserError": "errors",
    "finetune": "api",
    "gap_sentences": "data.seqio.tasks",
    "output_features": "data.seqio.tasks",
    "pretrain": "api",
    "register_optimizer": "training.optimizer",
    "register_pretraining_task": "data.seqio.tasks",
    "register_summarization_task": "data.seqio.tasks",
    "register_tracker": "training.trackers",
    "score": "metrics.rouge",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
