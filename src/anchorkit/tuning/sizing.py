"""Finding the input size that a given amount of compute allows."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from anchorkit.data import Dataset
from anchorkit.geometry.resize import Stretch, nominal_size
from anchorkit.recipes.recipe import Recipe

Cost = Callable[[Recipe], float]
"""Returns the mean multiply-adds of one of the user's images under a recipe."""

SMALLEST_SIDE = 64
_STEP = 32  # pixels
_SHORT_SIDE_STEP = 4  # A resize that is given by one number pads the images itself.
_THIN_ASPECT = 3
_MOST_STRETCH = 2  # for each side


def largest_within(recipe: Recipe, cost: Cost, most: float) -> Recipe | None:
    """Return the recipe at the largest input of the same aspect ratio that costs at most `most`, if any."""
    size = nominal_size(recipe.resize)
    longest = size if isinstance(size, int) else max(size)
    if isinstance(size, int):
        step = _SHORT_SIDE_STEP
    elif recipe.framework == "ultralytics":  # It rounds the size up to a multiple of the largest stride.
        step = max(_STEP, recipe.generator.strides[-1])
    else:
        step = _STEP

    def resized(side: int) -> Recipe:
        scaled = side if isinstance(size, int) else _in_steps(np.multiply(size, side / longest))
        return recipe.replace(image_size=scaled, fitted_size=None)

    # Compute is nearly proportional to the area, so the answer is close to this guess.
    guess = longest * math.sqrt(most / cost(recipe))
    smallest = step * max(int(0.7 * guess / step), math.ceil(SMALLEST_SIDE / step))
    sides = range(smallest, int(1.2 * guess) + _STEP, step)
    count = bisect.bisect_right(sides, most, key=lambda side: cost(resized(side)))
    return resized(sides[count - 1]) if count else None


def stretched_within(recipe: Recipe, dataset: Dataset, cost: Cost, most: float) -> Recipe | None:
    """Return a recipe that stretches images across thin boxes, such as text lines, if most are thin."""
    placed = recipe.resize.place(dataset.image_sizes)
    scales = (placed.resized / dataset.image_sizes)[dataset.box_images, ::-1]
    widths, heights = ((dataset.boxes[:, 2:] - dataset.boxes[:, :2]) * scales).T
    aspect = float(np.median(widths / heights))
    if 1 / _THIN_ASPECT < aspect < _THIN_ASPECT:
        return None
    factor = np.clip(aspect**0.25, 1 / _MOST_STRETCH, _MOST_STRETCH)
    size = _in_steps(np.median(placed.resized, axis=0) * (factor, 1 / factor))
    return largest_within(recipe.replace(resize=Stretch(size), fitted_size=None), cost, most)


def _in_steps(size: np.ndarray) -> tuple[int, int]:
    height, width = (_STEP * max(round(side / _STEP), 1) for side in size.tolist())
    return height, width
