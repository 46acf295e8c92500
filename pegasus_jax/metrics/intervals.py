"""How far a mean could move on another sample of the same kind, or with another seed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

CONFIDENCE, RESAMPLES, SEED = 0.95, 1000, 0


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The percentile bootstrap interval of the mean. One value has none.

    Given the differences between two systems on the same examples, it is the paired interval.
    """
    if len(values) < 2:
        return None
    low, high = scipy.stats.bootstrap(
        (np.asarray(values, np.float64),),
        np.mean,
        n_resamples=RESAMPLES,
        batch=min(50, 1 + 2_000_000 // len(values)),
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=SEED,
    ).confidence_interval
    return float(low), float(high)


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


class Difference(NamedTuple):
    estimate: Estimate
    adjusted_p: float | None  # For the other comparisons of the same score.


Scores = Mapping[str, np.ndarray]  # By name, and then by seed and example.


def paired(pairs: Sequence[tuple[Scores, Scores]]) -> list[dict[str, Difference]]:
    """What each pair's first system gains on its second, in every score."""
    found: list[dict[str, Difference]] = [{} for _ in pairs]
    for name in pairs[0][0] if pairs else ():
        estimates = [estimate(ours[name] - theirs[name]) for ours, theirs in pairs]
        adjusted = iter(holm([each.p for each in estimates if each.p is not None]))
        for own, each in zip(found, estimates, strict=True):
            own[name] = Difference(each, None if each.p is None else next(adjusted))
    return found


def pseudo_values(counts_NK: np.ndarray, score: Callable[[np.ndarray], float]) -> np.ndarray:
    """Stand in for the examples' values, where a score is computed from their summed counts.

    Their mean is the score, and its standard error is the jackknife's.
    """
    sums_K = counts_NK.sum(0)
    without_N = np.array([score(sums_K - own) for own in counts_NK])
    return score(sums_K) + (len(counts_NK) - 1) * (without_N.mean() - without_N)


def p_text(value: float | None) -> str:
    return "" if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"
