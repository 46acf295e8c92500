"""Loss, and for summaries greedy ROUGE, on a fixed set of held-out examples."""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Mapping

import jax
import seqio
from jax.sharding import Mesh

from pegasus_jax import hosts
from pegasus_jax.data import settings
from pegasus_jax.data.examples import one_pass
from pegasus_jax.data.packing import Layout, pack_all
from pegasus_jax.data.tasks import PegasusTask
from pegasus_jax.decoding.batches import BatchDecoder
from pegasus_jax.errors import require
from pegasus_jax.evaluation.cases import Case, collect_cases
from pegasus_jax.metrics.rouge import f1_per_example, mean_scores, warn_of_ignored_letters
from pegasus_jax.model.weights import Weights
from pegasus_jax.training.config import RunConfig
from pegasus_jax.training.step import make_loss_step

log = logging.getLogger(__name__)

_DECODED_TOGETHER = 32


def validation_cases(config: RunConfig, rates: Mapping[seqio.Task, float]) -> list[Case]:
    """The same on every host, and whatever the mixture's weights, so that scores compare."""
    if not config.training.eval_every:
        return []
    tasks = [task for task in rates if "validation" in task.splits]
    if config.data.validation_files:
        tasks = [task for task in tasks if isinstance(task, PegasusTask)][:1]  # All read those.
        require(
            bool(tasks),
            "--validation-data cannot be read by a SeqIO task that our helpers did not make. "
            "Give that task a validation split.",
        )
    cases: list[Case] = []
    for task in tasks:
        share = math.ceil(config.training.validation_examples / len(tasks))
        outcomes = itertools.islice(one_pass(task, "validation", shuffle=True), share)
        cases += collect_cases(task, outcomes)[0][:share]
    return cases


class Validator:
    def __init__(
        self, config: RunConfig, cases: list[Case], layout: Layout, mesh: Mesh, *, rouge: bool
    ) -> None:
        self._cases, self._mesh, self._language = cases, mesh, config.data.language
        self._vocabulary = settings.current().resolve_vocabulary()
        rows = config.training.batch_size // config.step.microbatches
        whole_batch = layout._replace(rows=rows, pack=True)
        self._batches = list(pack_all((case.example for case in cases), whole_batch))
        self._loss_step = make_loss_step(config.model, config.compute, mesh)
        self._decoder = None
        if rouge:
            warn_of_ignored_letters((case.reference for case in cases), self._language)
            length = config.decoding.max_length or config.data.target_length
            greedy = dataclasses.replace(
                config.decoding, beam_size=1, temperature=0.0, max_length=length
            )
            self._decoder = BatchDecoder(
                config.model,
                config.compute,
                greedy,
                mesh,
                min(max(rows, _DECODED_TOGETHER), len(cases)),
                config.data.input_length,
            )

    def __call__(
        self, weights: Weights, should_stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        """None if told to stop, which is asked before every batch."""
        sums: dict[str, float] = collections.defaultdict(float)
        for batch in self._batches:
            if should_stop():
                return None
            arrays = {key: hosts.spread_rows(rows, self._mesh) for key, rows in batch.items()}
            for key, value in jax.device_get(self._loss_step(weights, arrays)).items():
                sums[key] += float(value)
        loss = sums["loss_sum"] / max(1, sums["target_tokens"])
        scores = {"validation_loss": loss + sums["mlm_loss_sum"] / max(1, sums["mlm_tokens"])}
        if self._decoder:
            summaries: dict[int, str] = {}
            for decoded in self._decoder(weights, [case.example.inputs for case in self._cases]):
                if should_stop():
                    return None
                summaries |= {
                    index: self._vocabulary.decode(found.tokens_NL[0])
                    for index, found in decoded.items()
                }
            predictions = [summaries[index] for index in range(len(self._cases))]
            references = [case.reference for case in self._cases]
            rouge = mean_scores(f1_per_example(predictions, references, self._language))
            scores |= {f"validation_{name}": value for name, value in rouge.items()}
        return scores


def merit(scores: Mapping[str, float]) -> float:
    """What picks the best checkpoint: the mean of ROUGE-1, -2 and -L, or else a low loss."""
    if "validation_rouge1" not in scores:
        return -scores["validation_loss"]
    return sum(scores[f"validation_rouge{kind}"] for kind in "12L") / 3
