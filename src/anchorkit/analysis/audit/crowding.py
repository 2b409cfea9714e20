"""Finds clusters with more boxes than candidates, where some box gets no positive whatever is predicted.

An anchor learns one box, so the best possible assignment is a maximum bipartite matching. The boxes that a
failed search for an augmenting path passes through are those of such a cluster (Hall's theorem).
"""

import math
from collections.abc import Iterator

import numpy as np

from anchorkit.analysis.audit.batches import Ints
from anchorkit.analysis.match_rules import Mask
from anchorkit.assign.windows import OrientedWindows, Windows
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, kernel

_EDGE = 1e-3  # Pixels. A centre on an outline's edge is a candidate, however it is rounded.


def find_crowding(grid: GridTables, offsets: Ints, windows: Windows, counts: Ints) -> tuple[Mask, Mask]:
    """Return two (N,) masks: the boxes of such clusters, and as many of them as can get no positive.

    Args:
        windows, counts: each box's candidates, and (N,) how many they are.
    """
    crowded, left_out = np.zeros((2, len(counts)), bool)
    images = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    # Boxes with the fewest candidates go first, which keeps the searches short.
    order = np.lexsort([counts, images])
    outlines = np.zeros((len(counts), 0), np.float32)
    if isinstance(windows, OrientedWindows):
        outlines = windows.outlines.contiguous().numpy()
    tables = grid.layout.numpy(), grid.metrics.numpy()
    _match(
        *tables, grid.num_anchors, offsets, order, windows.cells.numpy(), outlines, counts, crowded, left_out
    )
    return crowded, left_out


@kernel
def _match(
    layout: Array,
    metrics: Array,
    total: int,
    offsets: Array,
    order: Array,
    windows: Array,
    outlines: Array,
    counts: Array,
    crowded: Array,
    left_out: Array,
) -> None:
    holders = np.full(total, -1)  # each anchor's box
    held = np.full(len(order), -1)  # each box's anchor
    queue = np.empty_like(held)
    came_from = np.empty_like(held)
    seen_by = np.full(len(order), -1)
    for image in range(len(offsets) - 1):
        boxes = order[offsets[image] : offsets[image + 1]]
        for newcomer in boxes[counts[boxes] > 0]:
            queue[0] = box = newcomer
            came_from[newcomer] = -1
            seen_by[newcomer] = newcomer
            done, length = 0, 1
            free = -1
            while free < 0 and done < length:
                box = queue[done]
                done += 1
                for anchor in _anchors(layout, metrics, windows[box], outlines[box]):
                    holder = holders[anchor]
                    if holder < 0:
                        free = anchor
                        break
                    if seen_by[holder] != newcomer and not crowded[holder]:
                        queue[length] = holder
                        came_from[holder] = box
                        seen_by[holder] = newcomer
                        length += 1
            if free < 0:
                crowded[queue[:length]] = True
                left_out[newcomer] = True
            while free >= 0:  # Each box on the path takes the anchor that the next one gives up.
                given_up = held[box]
                holders[free] = box
                held[box] = free
                free = given_up
                box = came_from[box]
        for box in boxes:
            if held[box] >= 0:
                holders[held[box]] = -1


@kernel
def _anchors(layout: Array, metrics: Array, windows: Array, outline: Array) -> Iterator[int]:
    """Yield the anchors of a box's (S, 4) windows whose centres lie in its (5,) outline, if it has one."""
    for shape in range(len(layout)):
        first, per_cell, columns = layout[shape, 0], layout[shape, 1], layout[shape, 3]
        for row in range(windows[shape, 0], windows[shape, 1]):
            for column in range(windows[shape, 2], windows[shape, 3]):
                x = metrics[shape, 0] + column * metrics[shape, 2]
                y = metrics[shape, 1] + row * metrics[shape, 3]
                if not len(outline) or _is_inside(x, y, outline):
                    yield first + (row * columns + column) * per_cell


@kernel
def _is_inside(x: float, y: float, outline: Array) -> bool:
    cos, sin = math.cos(outline[4]), math.sin(outline[4])
    along = (x - outline[0]) * cos + (y - outline[1]) * sin
    across = (y - outline[1]) * cos - (x - outline[0]) * sin
    return bool(abs(along) <= outline[2] / 2 + _EDGE and abs(across) <= outline[3] / 2 + _EDGE)
