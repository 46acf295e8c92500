"""From a compiled program to seconds. None of this has been checked against a TPU."""

import collections
import dataclasses
from typing import Self

from pegasus_jax.hardware import Generation
from pegasus_jax.tpu.hlo import BETWEEN_SLICES, KernelCall, Program

# A kernel is taken to keep the matrix units busy for at least this share of its time.
CAUTIOUS_KERNEL_SHARE = 0.2
LINKS_USED = 2  # A ring, in both directions. A chip has four or six.
BETWEEN_SLICES_BYTES_PER_SECOND = 3e9  # For one chip: a v5e host's 100 Gbit/s, over four.


@dataclasses.dataclass(frozen=True)
class StepEstimate:
    compiler_seconds: float
    kernel_seconds: tuple[float, float]  # At best, and cautiously.
    bytes_sent: dict[str, int]  # By one chip, by kind of collective.
    collective_seconds: float

    @classmethod
    def of(cls, program: Program, chip: Generation) -> Self:
        sent: dict[str, float] = collections.defaultdict(float)
        for each in program.collectives:
            sent[each.kind] += each.bytes_sent
        between = sent.get(BETWEEN_SLICES, 0)
        within = (sum(sent.values()) - between) / (LINKS_USED * chip.link_bytes_per_second)
        busy = sum(_splash_flops(call, chip) for call in program.kernels) / chip.peak_flops
        return cls(
            compiler_seconds=program.cycles / chip.clock_hertz,
            kernel_seconds=(busy, busy / CAUTIOUS_KERNEL_SHARE),
            bytes_sent={kind: round(size) for kind, size in sorted(sent.items())},
            collective_seconds=within + between / BETWEEN_SLICES_BYTES_PER_SECOND,
        )

    @property
    def compute_seconds(self) -> float:
        return self.compiler_seconds + self.kernel_seconds[1]

    @property
    def seconds(self) -> float:
        """With the collectives hidden as far as there is compute to hide them."""
        return max(self.compute_seconds, self.collective_seconds)

    @property
    def best_seconds(self) -> float:
        return max(self.compiler_seconds + self.kernel_seconds[0], self.collective_seconds)


def _splash_flops(call: KernelCall, chip: Generation) -> int:
    """What the matrix units are occupied for: masked blocks count, and so do idle lanes."""
    # Before the queries and keys come tables of blocks, in integers.
    queries, keys = [x.shape for x in call.operands if "f" in x.dtype][:2]
    rows, heads, length, width = queries if len(queries) == 4 else (1, *queries)
    products = 2 if "fwd" in call.name else 5
    width += -width % chip.matrix_unit_width
    return call.times * products * 2 * rows * heads * length * keys[-2] * width
