"""A recipe at the input size that some compute allows."""

import bisect
import math

import numpy as np

from anchorkit.data import Dataset
from anchorkit.geometry.resize import Stretch
from anchorkit.models.flops import multiply_adds
from anchorkit.recipes.recipe import Recipe

SMALLEST_SIDE = 64
_STEP = 32
_THIN, _MOST_STRETCH = 3, 2  # a ratio of sides; and a factor for each side


def size_of(recipe: Recipe) -> int | tuple[int, int]:
    return getattr(recipe.resize, "nominal_size", recipe.resize.input_size)


def largest_within(recipe: Recipe, most: float) -> Recipe | None:
    """Return the recipe at the largest size, of the same aspect, that takes `most` multiply-adds or fewer."""
    size = size_of(recipe)
    longest = size if isinstance(size, int) else max(size)

    def at(side: int) -> Recipe:
        scaled = side if isinstance(size, int) else _in_steps(np.multiply(size, side / longest))
        return recipe.replace(image_size=scaled, fitted_size=None)

    # Compute is nearly in proportion to the area, so the answer is near this.
    guess, step = longest * math.sqrt(most / multiply_adds(recipe)), 4 if isinstance(size, int) else _STEP
    sides = range(max(step * int(0.7 * guess / step), SMALLEST_SIDE), int(1.2 * guess) + _STEP, step)
    count = bisect.bisect_right(sides, most, key=lambda side: multiply_adds(at(side)))
    return at(sides[count - 1]) if count else None


def stretched_within(recipe: Recipe, dataset: Dataset, most: float) -> Recipe | None:
    """Where most boxes are thin one way, as lines of text are, trade pixels along them for pixels across."""
    placed = recipe.resize.place(dataset.image_sizes)
    scales = (placed.resized / dataset.image_sizes)[dataset.box_images, ::-1]
    widths, heights = ((dataset.boxes[:, 2:] - dataset.boxes[:, :2]) * scales).T
    aspect = float(np.median(widths / heights))
    if 1 / _THIN < aspect < _THIN:
        return None
    factor = np.clip(aspect**0.25, 1 / _MOST_STRETCH, _MOST_STRETCH)
    size = _in_steps(np.median(placed.resized, axis=0) * (factor, 1 / factor))
    # Stretched images fill the input, where others may use only a part of the largest.
    used = placed.padded.prod(axis=1).mean() / math.prod(recipe.resize.input_size)
    return largest_within(recipe.replace(resize=Stretch(size), fitted_size=None), most * used)


def _in_steps(size: np.ndarray) -> tuple[int, int]:
    height, width = (_STEP * max(round(side / _STEP), 1) for side in size.tolist())
    return height, width
