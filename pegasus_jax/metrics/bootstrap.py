"""How far a mean could move on another sample of the same kind."""

from collections.abc import Sequence

import numpy as np
import scipy.stats

CONFIDENCE, RESAMPLES, SEED = 0.95, 1000, 0


def mean_interval(values: Sequence[float], seed: int = SEED) -> tuple[float, float] | None:
    """The percentile bootstrap interval of the mean. One value has none.

    Given the differences between two systems on the same examples, it is the paired interval.
    """
    if len(values) < 2:
        return None
    low, high = scipy.stats.bootstrap(
        (np.asarray(values, np.float64),),
        np.mean,
        n_resamples=RESAMPLES,
        batch=50,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=seed,
    ).confidence_interval
    return float(low), float(high)
