"""Finds clusters with more boxes than candidates, where some box gets no positive whatever is predicted.

An anchor learns one box, so the best possible assignment is a maximum bipartite matching. The boxes that a
failed search for an augmenting path passes through are those of such a cluster (Hall's theorem).
"""

from collections.abc import Iterator

import numpy as np

from anchorkit.analysis.audit.batches import Ints
from anchorkit.analysis.match_rules import Mask
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, kernel


def find_crowding(grid: GridTables, offsets: Ints, windows: Array, counts: Ints) -> tuple[Mask, Mask]:
    """Return two (N,) masks: the boxes of such clusters, and as many of them as can get no positive.

    Args:
        windows, counts: each box's (N, S, 4) windows, and the (N,) candidates in them.
    """
    crowded, left_out = np.zeros((2, len(counts)), bool)
    images = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    # Boxes with the fewest candidates go first, which keeps the searches short.
    order = np.lexsort([counts, images])
    _match(grid.layout.numpy(), grid.num_anchors, offsets, order, windows, counts, crowded, left_out)
    return crowded, left_out


@kernel
def _match(
    layout: Array,
    total: int,
    offsets: Array,
    order: Array,
    windows: Array,
    counts: Array,
    crowded: Array,
    left_out: Array,
) -> None:
    holders, held = np.full(total, -1), np.full(len(order), -1)
    queue, came_from, seen_by = np.empty_like(held), np.empty_like(held), np.full(len(order), -1)
    for image in range(len(offsets) - 1):
        boxes = order[offsets[image] : offsets[image + 1]]
        for newcomer in boxes[counts[boxes] > 0]:
            queue[0], came_from[newcomer], seen_by[newcomer] = newcomer, -1, newcomer
            done, length, free, box = 0, 1, -1, newcomer
            while free < 0 and done < length:
                box, done = queue[done], done + 1
                for anchor in _anchors(layout, windows[box]):
                    holder = holders[anchor]
                    if holder < 0:
                        free = anchor
                        break
                    if seen_by[holder] != newcomer and not crowded[holder]:
                        queue[length], came_from[holder], seen_by[holder] = holder, box, newcomer
                        length += 1
            if free < 0:
                crowded[queue[:length]], left_out[newcomer] = True, True
            while free >= 0:  # Each box on the path takes the anchor that the next one gives up.
                holders[free], held[box], free, box = box, free, held[box], came_from[box]
        for box in boxes:
            if held[box] >= 0:
                holders[held[box]] = -1


@kernel
def _anchors(layout: Array, windows: Array) -> Iterator[int]:
    for shape in range(len(layout)):
        first, per_cell, columns = layout[shape, 0], layout[shape, 1], layout[shape, 3]
        for row in range(windows[shape, 0], windows[shape, 1]):
            for column in range(windows[shape, 2], windows[shape, 3]):
                yield first + (row * columns + column) * per_cell
