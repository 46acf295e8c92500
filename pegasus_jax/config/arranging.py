"""Chooses the mesh, remat and microbatches for a model on a TPU slice, by arithmetic alone.

The launcher and the workers must agree without a compiler, so memory is estimated with a margin.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from pegasus_jax.config.sections import RunConfig
from pegasus_jax.data.packing import Layout
from pegasus_jax.model.family import pattern_of
from pegasus_jax.model.remat import FASTEST_FIRST, kept_values, scores_held
from pegasus_jax.model.runtime import TPU_LOSS_CHUNK
from pegasus_jax.model.weights import abstract_weights, count_parameters, matrix_axes
from pegasus_jax.runtime.hardware import Slice
from pegasus_jax.runtime.sharding import mesh_shape

_USABLE_MEMORY = 0.8
_SMALL_SHARE = 2**26  # Parameters. Updating so few takes a chip a millisecond or two.
_FEWEST_TOKENS = 8192  # In a microbatch. With fewer, adding up gradients costs what remat would.


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """One way to spread a step over the devices. Sizes are in bytes, for one device."""

    config: RunConfig
    layout: Layout
    mesh: tuple[int, int, int]
    remat: str
    microbatches: int
    keep_gathered: bool

    def applied(self) -> RunConfig:
        config, compute = self.config, self.config.compute
        left_out = {
            "Mesh.fsdp": (config.mesh.fsdp is None, self.mesh[1]),
            "Compute.remat": (compute.remat == "auto", self.remat),
            "Compute.keep_gathered": (compute.keep_gathered is None, self.keep_gathered),
            "Step.microbatches": ("Step.microbatches" not in config.bound, self.microbatches),
        }
        chosen = {key: value for key, (is_open, value) in left_out.items() if is_open}
        return dataclasses.replace(config.with_values(chosen), for_slice=frozenset(chosen))

    @property
    def rows(self) -> int:
        """That a device computes at once."""
        return self.layout.rows // (self.mesh[0] * self.mesh[1] * self.microbatches)

    @property
    def fits(self) -> bool:
        chip = Slice.parse(str(self.config.hardware.tpu)).generation
        return self.memory <= _USABLE_MEMORY * chip.hbm_gib * 2**30

    @property
    def memory(self) -> float:
        model, (_, fsdp, tensor), width = self.config.model, self.mesh, self._width
        table, layers = self._parameters
        is_accumulated = self.microbatches > 1
        # Weights, gradients and updates, and perhaps two moments.
        arrays = 3 if self.config.optimizer.name == "adafactor" else 5
        stored = 4 * arrays * (table + layers) / (fsdp * tensor)
        # The table is whole: itself in both types, and its gradients from the loss and the ids.
        gathered: float = (width + 12 + 4 * is_accumulated) * table
        gathered += self.keep_gathered * (width + (width + 4) * is_accumulated) * layers / tensor
        predicted = self.rows * max(self.layout.decoded_length, self.layout.mlm * self._inputs)
        chunk = min(predicted, self.config.compute.loss_chunk_tokens or TPU_LOSS_CHUNK)
        logits = (4 + width) * chunk * model.vocab_size / tensor
        one_layer = self.rows * self._inputs * (12 * model.hidden_size + 4 * model.ffn_size)
        # A TPU pads a narrow head to 128 lanes, so attention's results count twice.
        lengths = self.layout.input_length, self.layout.decoded_length
        kept = self.rows * kept_values(model, *lengths, attention_padding=2)[self.remat]
        attention = self.config.compute.attention
        scores = 8 * scores_held(model, attention, self.rows, lengths[0]) / tensor
        return stored + gathered + logits + scores + width * (kept + one_layer)

    @property
    def sent(self) -> tuple[float, float]:
        """Of matrices and their gradients, around rings: within the slice, and to other slices."""
        (data, fsdp, tensor), (table, layers) = self.mesh, self._parameters
        repeats = 1 if self.keep_gathered else self.microbatches
        gathered = table + layers * repeats * (1 if self.keep_gathered else 2)
        summed = 0 if self.config.lora.rank else table + layers * repeats
        slices, size = self.config.hardware.slices, self._width / tensor
        within = (gathered + summed) * (1 - 1 / fsdp) + 2 * summed / fsdp * (1 - slices / data)
        return size * within, size * 2 * summed / fsdp * (1 - 1 / slices)

    @property
    def _parameters(self) -> tuple[int, int]:
        """The tables', and the rest."""
        model = self.config.model
        weights = abstract_weights(model)
        tables = sum(weights[name].size for name in matrix_axes(model) if name in weights)
        return tables, count_parameters(model) - tables

    @property
    def _width(self) -> int:
        return 4 if self.config.compute.dtype == "float32" else 2

    @property
    def _inputs(self) -> int:
        return pattern_of(self.config.model).encoded(self.layout.input_length)


def arrange(config: RunConfig, layout: Layout) -> Arrangement:
    """The fastest that fits and agrees with what the user has set, or else the smallest."""

    def slowness(each: Arrangement) -> tuple[bool, bool]:
        tokens = each.rows * (layout.input_length + layout.decoded_length)
        return each.microbatches > 1 and tokens < _FEWEST_TOKENS, not each.keep_gathered

    candidates = sorted(_candidates(config, layout), key=slowness)
    fitting = (each for each in candidates if each.fits)
    return next(fitting, None) or min(candidates, key=lambda each: each.memory)


def _candidates(config: RunConfig, layout: Layout) -> Iterator[Arrangement]:
    compute, mesh = config.compute, _mesh(config)
    remats = FASTEST_FIRST if compute.remat == "auto" else [compute.remat]
    keeps = [True, False] if compute.keep_gathered is None else [compute.keep_gathered]
    is_given = "Step.microbatches" in config.bound
    counts = (
        [config.step.microbatches] if is_given else _divisors(layout.rows // mesh[0] // mesh[1])
    )
    for remat, count, keep in itertools.product(remats, counts, keeps):
        if keep or remat != "none":
            yield Arrangement(config, layout, mesh, remat, count, keep)


def _mesh(config: RunConfig) -> tuple[int, int, int]:
    """A forward pass waits for what it gathers, so weights are split no further than pays."""
    slices = config.hardware.slices
    devices = Slice.parse(str(config.hardware.tpu)).devices * slices
    data, widest, tensor = mesh_shape(config.mesh, devices, slices)
    # Between slices, a device sends its own share of the gradient, so that should be small.
    if config.mesh.data or config.mesh.fsdp or slices > 1:
        return data, widest, tensor
    shares = count_parameters(config.model) / tensor / _SMALL_SHARE
    fsdp = next((size for size in _divisors(widest) if size >= shares), widest)
    return data * widest // fsdp, fsdp, tensor


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
