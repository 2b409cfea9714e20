"""What keeps fitted numbers sane and readable. Sizes and ratios come as natural logarithms."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from anchorkit.recipes.recipe import Recipe

Array = NDArray[np.float64]

# An anchor's size in strides. Below the range a level cannot place it; above, a cell sees too little of it.
GRID_STRIDES, YOLO_STRIDES = (1.5, 8.0), (0.5, 12.0)
WIDEST_RATIO = np.log(100)
# Neighbours differ by these factors, because twin anchors add cost and no information.
SIZE_GAP, RATIO_GAP = np.log(1.1), np.log(1.15)

_LEEWAY = np.log(1.25)  # the range always holds the current sizes, with this much room
_SMALLEST_SIZE = 2.0  # pixels


def size_range(
    recipe: Recipe, sizes: Sequence[Array], in_strides: tuple[float, float]
) -> tuple[Array, Array]:
    """Return (L,) each level's smallest and largest size, given its current `sizes`.

    The finest level must also take what is too small for any stride, and the coarsest what is too large.
    """
    low, high = np.outer(in_strides, recipe.generator.strides)
    low[0], high[-1] = _SMALLEST_SIZE, max(high[-1], *recipe.resize.input_size)
    return (
        np.minimum(np.log(low), [level.min() - _LEEWAY for level in sizes]),
        np.maximum(np.log(high), [level.max() + _LEEWAY for level in sizes]),
    )


def ascending(logs: Array, gap: float, low: Array | float, high: Array | float) -> Array:
    """Sort each row, and move its numbers as needed to be `gap` apart and from `low` to `high`."""
    ladder = gap * np.arange(logs.shape[1])
    raised = np.maximum.accumulate(np.maximum(np.sort(logs), low) - ladder, axis=1)
    return np.minimum.accumulate(np.minimum(raised, high - ladder)[:, ::-1], axis=1)[:, ::-1] + ladder


def pixels(logs: Array) -> Array:
    """Return whole pixels, or tenths below 10, where a whole one is a large step."""
    lengths = np.exp(logs)
    return np.where(lengths < 10, lengths.round(1).clip(min=0.1), lengths.round())


def two_digits(logs: Array) -> Array:
    """Return numbers of two significant digits."""
    unit = 10 ** (np.floor(logs / np.log(10)) - 1)
    return ((np.exp(logs) / unit).round() * unit).round(9)
