"""Operators that choose anchors by where their centres lie.

A *window* is a box's candidates among the anchors of one shape: a rectangle of cells. `windows` is
(N, S, 4) contiguous int32: the start and stop of the rows, then of the columns. An empty one is all zeros.
"""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.dense import each_image
from anchorkit.kernels.types import Targets


def centre_windows(
    grid: GridTables,
    targets: Targets,
    inside: bool,
    widen_below: float,
    min_side: float,
    radius: float,
    by_width: bool,
) -> Tensor:
    """Return the `windows` of each usable box: the anchors within the bounds whose centres pass these tests.

    Args:
        inside: the centre lies strictly inside the box. If `widen_below` is above 0, the box is first made
            again from its centre and sides, and a side under `widen_below` pixels becomes `min_side`.
        radius: on each axis, the centre lies less than this many strides from the box's. It may be infinite.
        by_width: `radius` counts the shape's widths instead, on both axes.
    """
    boxes = targets.boxes
    middles = 0.5 * (boxes[:, :2] + boxes[:, 2:])
    lows = boxes[:, :2]
    highs = boxes[:, 2:]
    if widen_below > 0:
        half = 0.5 * torch.where(highs - lows < widen_below, min_side, highs - lows)
        lows, highs = middles - half, middles + half

    windows = boxes.new_zeros((len(boxes), len(grid.layout), 4), dtype=torch.int32)
    for shape, (_, _, rows, columns, x_start, y_start, _) in enumerate(grid.layout.tolist()):
        for place, axis, start, count in ((0, 1, y_start, rows), (2, 0, x_start, columns)):
            near, far = grid.edges[start : start + count].T
            centres = 0.5 * (near + far)
            unit = grid.metrics[shape, 4 if by_width else 2 + axis]
            passes = ((centres - middles[:, axis, None]).abs() < radius * unit) & targets.usable[:, None]
            if inside:
                passes &= (centres > lows[:, axis, None]) & (centres < highs[:, axis, None])
            if targets.bounds is not None:
                bounds = targets.bounds[targets.images]
                passes &= (near >= bounds[:, axis, None]) & (far < bounds[:, axis + 2, None])
            first = passes.int().argmax(dim=1)
            windows[:, shape, place] = first
            windows[:, shape, place + 1] = first + passes.sum(dim=1)
    return windows * (windows[..., 1::2] > windows[..., 0::2]).all(dim=2, keepdim=True)


def mark_windows(grid: GridTables, targets: Targets, windows: Tensor) -> Tensor:
    """Return (B, A) bool: the anchors that lie in a window of some box of the image."""
    marked = windows.new_zeros((targets.batch_size, grid.num_anchors), dtype=torch.bool)
    for image, span in each_image(targets):
        marked[image] = in_windows(grid, windows[span]).any(dim=0)
    return marked


def in_windows(grid: GridTables, windows: Tensor) -> Tensor:
    """Return (G, A) bool: the anchors in each of G boxes' windows."""
    shapes, rows, columns = anchor_cells(grid)
    top, bottom, left, right = (bound[:, shapes] for bound in windows.unbind(dim=2))
    return (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)


def anchor_cells(grid: GridTables) -> Tensor:
    """Return (3, A) int64: each anchor's shape, row and column."""
    table = grid.layout.new_empty((3, grid.num_anchors), dtype=torch.int64)
    for shape, (first, per_cell, rows, columns, *_) in enumerate(grid.layout.tolist()):
        cells = torch.arange(rows * columns, device=table.device)
        places = torch.stack([torch.full_like(cells, shape), cells // columns, cells % columns])
        table[:, first + cells * per_cell] = places
    return table
