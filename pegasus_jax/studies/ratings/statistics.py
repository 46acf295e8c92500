"""The paper's table. A statistic that is not defined is None, never NaN."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from pegasus_jax.errors import require
from pegasus_jax.studies.ratings.filled import Ratings
from pegasus_jax.studies.ratings.key import REFERENCE, Key

log = logging.getLogger(__name__)

LEVEL = 0.01


def make_table(key: Key, ratings: Ratings) -> dict[str, Any]:
    """What `ratings table --json` prints."""
    groups = list(key.by_example().values())
    # Every system is judged on the same examples, or the means would not compare.
    whole = [items for items in groups if all(ratings[item.id] for item in items)]
    require(bool(whole), "No example has a rating for each of its summaries. Get more ratings.")
    if len(whole) < len(groups):
        log.warning(
            "%d of %d examples have a summary that nobody rated, and are left out for all systems.",
            *(len(groups) - len(whole), len(groups)),
        )
    items = [item for group in whole for item in group]
    given = {item.id: list(ratings[item.id].values()) for item in items}
    medians = {
        system: np.array([np.median(given[item.id]) for item in items if item.system == system])
        for system in key.systems
    }
    reference = medians.pop(REFERENCE)
    return {
        "study": key.study,
        "examples": len(whole),
        "raters": len({rater for item in items for rater in ratings[item.id]}),
        "ratings": sum(map(len, given.values())),
        "alpha": ordinal_alpha(given.values()),
        "reference": {"mean": float(reference.mean())},
        "systems": {name: _compare(each, reference) for name, each in medians.items()},
    }


def _compare(medians: np.ndarray, reference: np.ndarray) -> dict[str, Any]:
    differences = medians - reference
    means = {"mean": float(medians.mean()), "difference": float(differences.mean())}
    if np.ptp(differences) == 0:  # t would divide by zero. Medians are halves, so this is exact.
        return means | dict.fromkeys(("interval", "t", "p", "verdict"))
    test = stats.ttest_rel(medians, reference)
    direction = "better" if test.statistic > 0 else "worse"
    return means | {
        "interval": [float(end) for end in test.confidence_interval(1 - LEVEL)],
        "t": float(test.statistic),
        "p": float(test.pvalue),
        "verdict": direction if test.pvalue < LEVEL else "not significant",
    }


def ordinal_alpha(units: Iterable[Sequence[int]]) -> float | None:
    """Krippendorff's alpha, given the ratings of each unit. Its raters may differ in number."""
    pairable = [unit for unit in units if len(unit) > 1]
    values = [value for unit in pairable for value in unit]
    if len(set(values)) < 2:
        return None
    # His ordinal distance is the squared difference of mid-ranks, which sums to variances.
    ranks = stats.rankdata(values)
    ends = np.cumsum([len(unit) for unit in pairable])
    observed = sum(len(unit) * unit.var(ddof=1) for unit in np.split(ranks, ends[:-1]))
    return float(1 - observed / (len(ranks) * ranks.var(ddof=1)))
