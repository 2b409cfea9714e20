"""Whether a difference is more than noise. Intervals are at 95%."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Gain(NamedTuple):
    """The change in a mean, and the half-width of its interval."""

    change: float
    noise: float

    def exceeds(self, least: float) -> bool:
        return self.change > max(self.noise, least)


def paired_gain(before: NDArray[np.float64], after: NDArray[np.float64], units: NDArray[np.int64]) -> Gain:
    """Compare (N,) values of the same boxes. Those in one of the `units`, an image say, are dependent."""
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    change, freedom = float(np.mean(after - before)), len(sizes) - 1
    if not freedom:
        return Gain(change, np.inf)
    residuals = np.bincount(units, after - before) - change * sizes
    error = np.sqrt(np.sum(residuals**2) * len(sizes) / freedom) / len(units)
    return Gain(change, float(_student(freedom) * error))


def unpaired_gain(before: ArrayLike, after: ArrayLike) -> Gain:
    """Compare two independent samples, such as each seed's AP, by Student's test with pooled variance."""
    old, new = np.asarray(before, np.float64), np.asarray(after, np.float64)
    change, freedom = float(new.mean() - old.mean()), len(old) + len(new) - 2
    if freedom < 1:
        return Gain(change, np.inf)
    variance = (old.var() * len(old) + new.var() * len(new)) / freedom
    return Gain(change, float(_student(freedom) * np.sqrt(variance * (1 / len(old) + 1 / len(new)))))


def _student(freedom: int) -> float:
    """Return Student's t at 97.5%, to within 2%."""
    return 1.96 + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3 + 3 / freedom**4
