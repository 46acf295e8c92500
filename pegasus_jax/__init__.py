"""PEGASUS in JAX. The names below are the whole public API; each loads when first used."""

import importlib
import typing

if typing.TYPE_CHECKING:  # For editors.
    from pegasus_jax.api.exporting import export as export
    from pegasus_jax.api.previewing import preview as preview
    from pegasus_jax.api.scoring import compare as compare
    from pegasus_jax.api.scoring import evaluate as evaluate
    from pegasus_jax.api.scoring import score as score
    from pegasus_jax.api.trained_run import TrainedRun as TrainedRun
    from pegasus_jax.api.training import finetune as finetune
    from pegasus_jax.api.training import pretrain as pretrain
    from pegasus_jax.data.seqio.tasks import gap_sentences as gap_sentences
    from pegasus_jax.data.seqio.tasks import output_features as output_features
    from pegasus_jax.data.seqio.tasks import register_pretraining_task as register_pretraining_task
    from pegasus_jax.data.seqio.tasks import (
        register_summarization_task as register_summarization_task,
    )
    from pegasus_jax.data.seqio.vocabulary import SeqioVocabulary as SeqioVocabulary
    from pegasus_jax.errors import Preempted as Preempted
    from pegasus_jax.errors import RunError as RunError
    from pegasus_jax.errors import UserError as UserError
    from pegasus_jax.inference.checker import Checker as Checker
    from pegasus_jax.inference.summarizer import Summarizer as Summarizer
    from pegasus_jax.own_loop import Model as Model
    from pegasus_jax.training.optimizer import register_optimizer as register_optimizer
    from pegasus_jax.training.trackers import register_tracker as register_tracker

_HOMES = {
    "Checker": "inference.checker",
    "Model": "own_loop",
    "Preempted": "errors",
    "RunError": "errors",
    "SeqioVocabulary": "data.seqio.vocabulary",
    "Summarizer": "inference.summarizer",
    "TrainedRun": "api.trained_run",
    "UserError": "errors",
    "compare": "api.scoring",
    "evaluate": "api.scoring",
    "export": "api.exporting",
    "finetune": "api.training",
    "gap_sentences": "data.seqio.tasks",
    "output_features": "data.seqio.tasks",
    "pretrain": "api.training",
    "preview": "api.previewing",
    "register_optimizer": "training.optimizer",
    "register_pretraining_task": "data.seqio.tasks",
    "register_summarization_task": "data.seqio.tasks",
    "register_tracker": "training.trackers",
    "score": "api.scoring",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pegasus_jax.runtime import display

    display.log_into_the_notebook()
    with display.quiet_tensorflow():
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return globals().setdefault(name, getattr(home, name))
