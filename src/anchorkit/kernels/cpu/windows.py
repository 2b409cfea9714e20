"""Finds the window of cells in which one shape can reach a given IoU with one box.

The intersection is overlap_x(column) · overlap_y(row), and each factor peaks at the nearest cell. An IoU of t
needs an intersection of t · (area₁ + area₂) / (1 + t), which most shapes cannot give at all, and the rest
only near the box. Windows are slightly too large. Inside one, IoU is computed from the exact edges, with the
same operations as in the reference.
"""

import math
from typing import Any

import numpy as np
from numpy import float32

from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import ZERO
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays

Box = tuple[Any, Any, Any, Any]  # float32 xyxy

FIRST, PER_CELL, ROWS, COLUMNS, X_START, Y_START, LEVEL = range(7)  # of `layout`
CENTRE_X, CENTRE_Y, STRIDE_X, STRIDE_Y, WIDTH, HEIGHT = range(6)  # of `metrics`

# An edge is within a few roundings of where `metrics` puts it; this is 16, relative to the coordinates.
_ROUNDING = 1e-6


@inline
def box_at(boxes: Array, index: int) -> Box:
    """Return one row of an (n, 4) array as a tuple."""
    return boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]


@inline
def box_area(box: Box) -> Any:
    """Return a box's area."""
    return (box[2] - box[0]) * (box[3] - box[1])


@inline
def shared_area(first: Box, second: Box) -> Any:
    """Return the area of two boxes' intersection."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return max(width, ZERO) * max(height, ZERO)


@inline
def iou_of(first: Box, second: Box) -> Any:
    """Return two boxes' IoU, rounded exactly as in the reference."""
    shared = shared_area(first, second)
    return shared / (box_area(first) + box_area(second) - shared)


@inline
def anchor_at(grid: GridArrays, shape: int, row: int, column: int) -> tuple[Any, Box]:
    """Return the index and the corners of one anchor."""
    layout, edges = grid.layout, grid.edges
    # Unsigned indices spare Numba's test for negative ones.
    x = np.uint32(layout[shape, X_START] + column)
    y = np.uint32(layout[shape, Y_START] + row)
    index = layout[shape, FIRST] + (row * layout[shape, COLUMNS] + column) * layout[shape, PER_CELL]
    return np.uint32(index), (edges[x, 0], edges[y, 0], edges[x, 1], edges[y, 1])


@inline
def anchor_corners(grid: GridArrays, anchor: int) -> Box:
    """Return the corners of the anchor with this index."""
    layout = grid.layout
    shape = 0
    while (
        shape + layout[shape, PER_CELL] < len(layout)
        and anchor >= layout[shape + layout[shape, PER_CELL], FIRST]
    ):
        shape += layout[shape, PER_CELL]
    cell, slot = divmod(anchor - layout[shape, FIRST], layout[shape, PER_CELL])
    row, column = divmod(cell, layout[shape, COLUMNS])
    return anchor_at(grid, shape + slot, row, column)[1]


@kernel
def usable_cells(grid: GridArrays, batch: TargetArrays, image: int) -> Array:
    """Return (S, 4): each shape's start and stop of the rows, then of the columns, within the bounds."""
    spans = np.zeros((len(grid.layout), 4), np.int64)
    for shape in range(len(spans)):
        for place, count, start, axis in ((0, ROWS, Y_START, 1), (2, COLUMNS, X_START, 0)):
            low = 0
            high = int(grid.layout[shape, count])
            if len(batch.bounds):
                edges = grid.edges[grid.layout[shape, start] :]
                while low < high and not edges[low, 0] >= batch.bounds[image, axis]:
                    low += 1
                while low < high and not edges[high - 1, 1] < batch.bounds[image, axis + 2]:
                    high -= 1
            spans[shape, place], spans[shape, place + 1] = low, high
    return spans


@kernel
def grid_slack(grid: GridArrays) -> float:
    """Return how far, in pixels, an anchor's edge may be from where `metrics` puts it."""
    reach = 0.0
    for shape in range(len(grid.layout)):
        metrics, layout = grid.metrics[shape], grid.layout[shape]
        reach = max(reach, layout[COLUMNS] * metrics[STRIDE_X] + metrics[WIDTH])
        reach = max(reach, layout[ROWS] * metrics[STRIDE_Y] + metrics[HEIGHT])
    return _ROUNDING * reach


@inline
def nearest_cell(grid: GridArrays, spans: Array, shape: int, box: Box) -> tuple[int, int]:
    """Return the usable row and column whose centre is nearest the box's."""
    row = (0.5 * (box[1] + box[3]) - grid.metrics[shape, CENTRE_Y]) / grid.metrics[shape, STRIDE_Y]
    column = (0.5 * (box[0] + box[2]) - grid.metrics[shape, CENTRE_X]) / grid.metrics[shape, STRIDE_X]
    row, column = int(np.rint(row)), int(np.rint(column))
    return min(max(row, spans[shape, 0]), spans[shape, 1] - 1), min(
        max(column, spans[shape, 2]), spans[shape, 3] - 1
    )


@inline
def has_cells(spans: Array, shape: int) -> bool:
    """Tell whether any cell of a shape lies within the `spans` that `usable_cells` returned."""
    return bool(spans[shape, 0] < spans[shape, 1] and spans[shape, 2] < spans[shape, 3])


@inline
def window(
    grid: GridArrays, spans: Array, slack: float, shape: int, box: Box, iou: float
) -> tuple[int, int, int, int]:
    """Return the start and stop of the rows, then of the columns, outside which IoU stays below `iou`."""
    metrics = grid.metrics
    left = np.float64(box[0])
    top = np.float64(box[1])
    right = np.float64(box[2])
    bottom = np.float64(box[3])
    width = np.float64(metrics[shape, WIDTH])
    height = np.float64(metrics[shape, HEIGHT])
    areas = (right - left) * (bottom - top) + max(width - slack, 0.0) * max(height - slack, 0.0)
    needed = areas * (iou / (1 + iou) * (1 - 10 * _ROUNDING))
    most_x = min(right - left, width + slack)
    most_y = min(bottom - top, height + slack)
    if most_x * most_y < needed:
        return 0, 0, 0, 0

    # The anchor's centre may move until its overlap on this axis is all that the other axis needs.
    spare_x = 0.5 * width - needed / most_y + slack
    spare_y = 0.5 * height - needed / most_x + slack
    x, y = metrics[shape, CENTRE_X], metrics[shape, CENTRE_Y]
    per_x = 1 / np.float64(metrics[shape, STRIDE_X])
    per_y = 1 / np.float64(metrics[shape, STRIDE_Y])
    return (
        max(math.ceil((top - spare_y - y) * per_y), spans[shape, 0]),
        min(math.floor((bottom + spare_y - y) * per_y) + 1, spans[shape, 1]),
        max(math.ceil((left - spare_x - x) * per_x), spans[shape, 2]),
        min(math.floor((right + spare_x - x) * per_x) + 1, spans[shape, 3]),
    )


@inline
def claim_key(iou: Any, box_index: int) -> int:
    """Order claims on an anchor: the higher IoU wins, and then the lower box."""
    return (int(float32(iou).view(np.int32)) << 32) - box_index


@kernel
def best_anchor(
    grid: GridArrays, spans: Array, slack: float, box: Box, box_index: int, claims: Array
) -> tuple[Any, int]:
    """Return the box's highest IoU and the first anchor that has it, or 0 and -1.

    `claims` is empty, or holds a `claim_key` for each anchor; then only anchors that the box would win count.
    """
    best = ZERO
    best_index = -1
    # The nearest cells give a high IoU cheaply, which keeps the windows of the second round small.
    for whole_window in (False, True):
        for shape in range(len(spans)):
            top, bottom, left, right = window(grid, spans, slack, shape, box, best)
            if not whole_window and top < bottom and left < right:
                top, left = nearest_cell(grid, spans, shape, box)
                bottom, right = top + 1, left + 1
            for row in range(top, bottom):
                for column in range(left, right):
                    anchor, corners = anchor_at(grid, shape, row, column)
                    iou = iou_of(box, corners)
                    better = iou > best or (iou == best and anchor < best_index)
                    if better and (len(claims) == 0 or claim_key(iou, box_index) > claims[anchor]):
                        best = iou
                        best_index = int(anchor)
    return best, best_index
