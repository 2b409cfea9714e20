"""Tests of whether a difference is larger than noise. All confidence intervals are at 95%."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Gain(NamedTuple):
    """The change in a mean, and the half-width of its confidence interval."""

    change: float
    noise: float

    def exceeds(self, least: float) -> bool:
        """Return whether the change is larger than both its noise and `least`."""
        return self.change > max(self.noise, least)


def paired_gain(before: NDArray[np.float64], after: NDArray[np.float64], units: NDArray[np.int64]) -> Gain:
    """Compare two (N,) measurements of the same boxes, with a paired t-test that allows for clusters.

    Args:
        units: (N,) each box's cluster, usually its image. Boxes in one cluster are not independent.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    change = float(np.mean(after - before))
    degrees_of_freedom = len(sizes) - 1
    if not degrees_of_freedom:
        return Gain(change, np.inf)
    residuals = np.bincount(units, after - before) - change * sizes
    standard_error = np.sqrt(np.sum(residuals**2) * len(sizes) / degrees_of_freedom) / len(units)
    return Gain(change, _half_width(standard_error, degrees_of_freedom))


def unpaired_gain(before: ArrayLike, after: ArrayLike) -> Gain:
    """Compare two independent samples, such as each seed's AP, with Student's t-test on pooled variance."""
    old, new = np.asarray(before, np.float64), np.asarray(after, np.float64)
    change = float(new.mean() - old.mean())
    degrees_of_freedom = len(old) + len(new) - 2
    if degrees_of_freedom < 1:
        return Gain(change, np.inf)
    variance = (old.var() * len(old) + new.var() * len(new)) / degrees_of_freedom
    standard_error = np.sqrt(variance * (1 / len(old) + 1 / len(new)))
    return Gain(change, _half_width(standard_error, degrees_of_freedom))


def _half_width(standard_error: float, degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # Student's t quantile. scipy.stats takes far longer to import.

    return float(stdtrit(degrees_of_freedom, 0.975) * standard_error)
