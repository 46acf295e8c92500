"""What a training loop of one's own needs: a model, its weights, its loss and its batches."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pegasus_jax.checkpoints import warm_start
from pegasus_jax.checkpoints.saver import save_alone
from pegasus_jax.config import parsing
from pegasus_jax.config.description import fields_of
from pegasus_jax.config.resolve import Site, resolve_run
from pegasus_jax.data.seqio import registry
from pegasus_jax.data.stream.prefetch import Prefetcher
from pegasus_jax.data.stream.stream import Stream
from pegasus_jax.decoding.shapes import SHORTEST_INPUT_ROW
from pegasus_jax.errors import require, some_of
from pegasus_jax.loading.opening import open_on_all_hosts
from pegasus_jax.loading.weights import load_weights
from pegasus_jax.model import cross_entropy
from pegasus_jax.model.config import ComputeConfig
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.kernels.check import check_kernels
from pegasus_jax.model.loss import BatchArrays, predicting_states, shares_of_mean, summed_losses
from pegasus_jax.model.runtime import Runtime
from pegasus_jax.model.weights import Weights, abstract_weights, bind, by_name
from pegasus_jax.runtime import hosts, paths
from pegasus_jax.runtime.hardware import MeshConfig
from pegasus_jax.runtime.sharding import make_mesh, row_shards
from pegasus_jax.store.guard import check_empty
from pegasus_jax.text.window import reading_of, report_prefix
from pegasus_jax.training.config import StepConfig


class Model:
    """A checkpoint's model, on all devices. It holds no weights: its methods are given them."""

    def __init__(self, checkpoint: paths.PathLike) -> None:
        hosts.connect()
        self._source, self._mesh = open_on_all_hosts(checkpoint), make_mesh(MeshConfig())
        self._about = self._source.about
        self._documents: set[int] = set()  # The fingerprints of those in its batches.
        # The CPU's own kernel has only first derivatives, and a user's loop may take others.
        compute = ComputeConfig(attention="reference" if jax.default_backend() == "cpu" else "auto")
        self._runtime = Runtime.resolve(compute, self._mesh)
        # For batches of the user's own, whose lengths are not known.
        check_kernels(self._about.model, ComputeConfig(), SHORTEST_INPUT_ROW, SHORTEST_INPUT_ROW)

    def load_weights(self) -> Weights:
        """A nested dictionary of fp32 arrays, sharded as in training."""
        weights = load_weights(self._source, self._mesh)
        return warm_start.with_decoder(weights, self._source, trains_decoder=True)

    def batches(self, batch_size: int, *, seed: int = 0, **data: Any) -> Iterator[BatchArrays]:
        """The endless batches that `finetune` would train on. `data` is gin's Data section."""
        given = {f"Data.{name}": _literal(value) for name, value in data.items()} | {
            "Training.init_from": str(self._source.path),
            "Training.batch_size": batch_size,
            "Step.seed": seed,
        }
        site = Site(
            row_shards(self._mesh),
            jax.process_count(),
            open_checkpoint=lambda *_, **__: self._source,
        )
        run = resolve_run("finetune", parsing.load((), parsing.as_bindings(given)), site)
        for task in run.tasks:
            task.open()
        used = reading_of(run.config.data)
        used["target_length"] = run.config.data.target_length
        used |= {"decoding": run.config.decoding, "fields": fields_of(run)}
        self._about = dataclasses.replace(self._about, **used)
        report_prefix(self._about.prefix)
        lengths = run.layout.input_length, run.layout.target_length
        check_kernels(self._about.model, ComputeConfig(), *lengths)
        reader = hosts.reader_of(self._mesh)
        own_rows = run.layout._replace(rows=batch_size // reader[1])
        stream = Stream(registry.mixing_rates(run.tasks), own_rows, seed, reader)

        def endless() -> Iterator[BatchArrays]:
            with contextlib.closing(Prefetcher(stream, self._mesh, batch_size, 0, ())) as coming:
                while True:
                    batch = coming.next().result()
                    self._documents.update(batch.documents)
                    yield batch.arrays

        return endless()

    def loss(
        self,
        weights: Weights,
        batch: BatchArrays,
        key: jax.Array | None = None,
        *,
        dropout: float = 0.1,
        label_smoothing: float = 0.0,
    ) -> jax.Array:
        """The mean over the target tokens. Without a key, nothing is dropped."""
        step = StepConfig(dropout, label_smoothing)
        runtime = self._runtime.with_dropout(step.dropout, key)
        sums = summed_losses(bind(self._about.model, weights), batch, step.label_smoothing, runtime)
        return self._unless_packed(shares_of_mean(sums, batch)["targets"], batch)

    def logits(
        self,
        weights: Weights,
        batch: BatchArrays,
        key: jax.Array | None = None,
        *,
        dropout: float = 0.1,
    ) -> jax.Array:
        """For each of `batch["targets"]`, over the vocabulary: to build another loss from."""
        model = bind(self._about.model, weights)
        runtime = self._runtime.with_dropout(StepConfig(dropout).dropout, key)
        states = predicting_states(model, batch, runtime)["targets"]
        table, bias = model.output_weights(runtime)
        logits = cross_entropy.logits(states, table.astype(runtime.dtype), bias)
        return self._unless_packed(logits, batch)

    def _unless_packed(self, result: jax.Array, batch: BatchArrays) -> jax.Array:
        """Under `jit` nothing can be raised, so there the result and its gradients are NaN."""
        if not pattern_of(self._about.model).is_local:
            return result
        is_packed = batch["input_segments"].max() > 1
        require(
            isinstance(is_packed, jax.core.Tracer) or not is_packed,
            "A model for long documents takes one document in a row. Give a batch that is not "
            "packed, as its own `batches` are.",
        )
        return result * jnp.where(is_packed, jnp.nan, 1)

    def save(self, weights: Weights, out: paths.PathLike, *, step: int = 0) -> None:
        """Writes a checkpoint into a new or empty folder, with the last `batches`' lengths."""
        folder = paths.as_path(out)
        hosts.from_first(lambda: check_empty(folder))
        given, wanted = (
            {(name, np.shape(leaf)) for name, leaf in by_name(tree).items()}
            for tree in (weights, abstract_weights(self._about.model))
        )
        require(
            given == wanted,
            "These are not this model's weights: they differ in "
            f"{some_of(sorted({name for name, _ in given ^ wanted}))}. Give a dictionary with the "
            "names and shapes that load_weights returns.",
        )
        stage = {"stage": "own loop", "tasks": [], "init_from": str(self._source.path)}
        met = itertools.chain.from_iterable(hosts.gather(list(self._documents)))
        about = dataclasses.replace(
            self._about,
            origin=[*self._about.origin, stage | {"weights": self._source.digest}],
            run={},
            adaptation=None,
            unfollowed={},
            decoder_trained=True,
            documents=self._about.documents.with_more(met),
        )
        stored = jax.tree.map(lambda leaf: leaf.astype(np.float32), weights)
        save_alone(stored, about.at(step), folder)


def _literal(value: Any) -> Any:
    """As gin can read it: paths become text."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_literal, value))
    return value.__fspath__() if hasattr(value, "__fspath__") else value
