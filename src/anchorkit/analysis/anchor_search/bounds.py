"""The bounds and rounding of fitted anchors. Sizes and ratios are given as natural logarithms."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from anchorkit.recipes.recipe import Recipe

Array = NDArray[np.float64]

# The range of an anchor's size, in strides. A smaller anchor falls between the level's cells, and a larger
# one exceeds their receptive field.
GRID_STRIDES, YOLO_STRIDES = (1.5, 8.0), (0.5, 12.0)
WIDEST_RATIO = np.log(100)
# Neighbouring values differ by at least these factors, because near-duplicate anchors only add cost.
SIZE_GAP, RATIO_GAP = np.log(1.1), np.log(1.15)

_LEEWAY = np.log(1.25)  # The range always includes the current sizes, with this margin.
_SMALLEST_SIZE = 2.0  # pixels


def size_range(
    recipe: Recipe, sizes: Sequence[Array], in_strides: tuple[float, float]
) -> tuple[Array, Array]:
    """Return each level's (L,) smallest and largest size, given its current `sizes`.

    The finest level must also take what is too small for any stride, and the coarsest what is too large.
    """
    low, high = np.outer(in_strides, recipe.generator.strides)
    low[0] = _SMALLEST_SIZE
    high[-1] = max(high[-1], *recipe.resize.input_size)
    return (
        np.minimum(np.log(low), [level.min() - _LEEWAY for level in sizes]),
        np.maximum(np.log(high), [level.max() + _LEEWAY for level in sizes]),
    )


def ascending(logs: Array, gap: float, low: Array | float, high: Array | float) -> Array:
    """Sort each row, and move its values so that they are `gap` apart and between `low` and `high`."""
    ladder = gap * np.arange(logs.shape[1])
    raised = np.maximum.accumulate(np.maximum(np.sort(logs), low) - ladder, axis=1)
    return np.minimum.accumulate(np.minimum(raised, high - ladder)[:, ::-1], axis=1)[:, ::-1] + ladder


def pixels(logs: Array) -> Array:
    """Return lengths in whole pixels, or in tenths below 10, where a whole pixel is a large step."""
    lengths = np.exp(logs)
    return np.where(lengths < 10, lengths.round(1).clip(min=0.1), lengths.round())


def two_digits(logs: Array) -> Array:
    """Return the values, rounded to two significant digits."""
    unit = 10 ** (np.floor(logs / np.log(10)) - 1)
    return ((np.exp(logs) / unit).round() * unit).round(9)
