"""How unevenly anchors share their positives among the boxes.

A box's weight in the loss grows with its number of positives. Anchors that cluster around the commonest shape
cover it no better and drown out the rarer shapes, so AP falls even as coverage rises.
"""

import numpy as np

from anchorkit.analysis.anchor_search.closed_form import Floats
from anchorkit.kernels.cpu.compiler import kernel

# Lower counts are raised to this. If every box has few positives, evening them out lowers AP.
_LOWEST_COUNT = 10

_ZERO, _HALF, _ONE, _FOUR = map(np.float32, (0, 0.5, 1, 4))
_SIXTH, _TWELFTH = np.float32(1 / 6), np.float32(1 / 12)


def imbalance(positives: Floats) -> Floats:
    """Return the (P,) log of the mean of (P, N) counts over their geometric mean. Equal counts give 0."""
    counts = np.maximum(positives, _LOWEST_COUNT)
    return np.log(counts.mean(axis=1)) - np.log(counts).mean(axis=1)


@kernel
def expected_positives(candidates: Floats, strides: Floats, sides: Floats, threshold: np.float32) -> Floats:
    """Return the (P, N) number of anchors that reach the IoU `threshold`, averaged over a box's position.

    That is the area of the offsets at which a shape reaches the threshold, over the area of a cell.

    Args:
        candidates: (P, S, 2) widths and heights of the S shapes of P candidates, in pixels.
        strides: (S,) the stride of each shape's level, in pixels.
        sides: (2, N) the boxes' widths and heights, in pixels.
    """
    widths, heights = sides[0], sides[1]
    positives = np.zeros((len(candidates), len(widths)), np.float32)
    needed_share = threshold / (_ONE + threshold)  # The overlap must be this share of the areas' sum.
    for candidate in range(len(candidates)):
        counts = positives[candidate]
        for shape, stride in enumerate(strides):
            width, height = candidates[candidate, shape]
            per_quadrant_area = _FOUR / (stride * stride)
            for box in range(len(counts)):
                across, down = min(widths[box], width), min(heights[box], height)
                needed = needed_share * (widths[box] * heights[box] + width * height)
                spare = _ONE - needed / (across * down)  # the share of the largest overlap that may be lost
                # Within these offsets the overlap is the largest. Two strips and a corner lie beyond them.
                free_x, free_y = _HALF * abs(widths[box] - width), _HALF * abs(heights[box] - height)
                strips = spare * (free_x * down + free_y * across)
                # A series for spare + (1 − spare) log(1 − spare), since a logarithm would not vectorise.
                corner = spare * spare * (_HALF + spare * (_SIXTH + spare * _TWELFTH)) * across * down
                area = free_x * free_y + strips + corner
                counts[box] += per_quadrant_area * area if spare > 0 else _ZERO
    return positives
