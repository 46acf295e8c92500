"""Intervals and tests for scores that vary both with the examples and with the seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from pegasus_jax.metrics.bootstrap import CONFIDENCE


class Estimate(NamedTuple):
    mean: float
    # None with a single example.
    low: float | None = None
    high: float | None = None
    p: float | None = None  # Two-sided, that the true mean is 0.


def estimate(scores_SN: np.ndarray) -> Estimate:
    """The mean over seeds and examples. Given differences, this is the paired test.

    All seeds are scored on the same examples, so their scores are not independent. The variances
    of the seeds' means and of the examples' means are added, with Satterthwaite's degrees of
    freedom: Clark's min F' (1973). With one seed it is Student's t over the examples.
    """
    mean = float(scores_SN.mean())
    if scores_SN.shape[1] < 2:
        return Estimate(mean)
    margins = [means for means in (scores_SN.mean(0), scores_SN.mean(1)) if len(means) > 1]
    parts = [(float(means.var(ddof=1)) / len(means), len(means) - 1) for means in margins]
    variance = sum(part for part, _ in parts)
    if variance < 1e-20:
        return Estimate(mean, mean, mean, float(abs(mean) < 1e-10))
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    error = math.sqrt(variance)
    low, high = scipy.stats.t.interval(CONFIDENCE, freedom, mean, error)
    p = 2 * scipy.stats.t.sf(abs(mean) / error, freedom)
    return Estimate(mean, float(low), float(high), float(p))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them is at most the level."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()
