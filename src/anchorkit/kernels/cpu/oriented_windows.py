"""Finds the anchors whose centres lie in oriented boxes."""

from typing import Any

import numpy as np
import torch
from numpy import float32, float64
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.centres import window_at
from anchorkit.kernels.cpu.compiler import Array, bare_kernel, inline
from anchorkit.kernels.cpu.floats import HALF
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.cpu.windows import COLUMNS, FIRST, PER_CELL, X_START, Y_START
from anchorkit.kernels.types import MAX_COORDINATE, Targets

# An outline, as `holds` tests it: a corner's x and y, and of both edges from it x, y and the squared length.
Edges = tuple[Any, Any, Any, Any, Any, Any, Any, Any]

_NO_OUTLINE = np.array([0, 0, 1, 1, 0], float32)


def outline_boxes(
    boxes: Tensor, widen_below: float, min_side: float, drop_below: float, margin: float
) -> tuple[Tensor, Tensor]:
    """Compute `reference.outline_boxes` with NumPy, which needs no compiling and is as quick for so few."""
    given = array(boxes)
    shorter = np.minimum(given[:, 2], given[:, 3])
    invalid = ~((np.abs(given) <= MAX_COORDINATE).all(axis=1) & (shorter > 0) & (shorter >= drop_below))
    outlines = given.copy()
    outlines[:, 2:4][given[:, 2:4] < widen_below] = min_side
    outlines[invalid] = _NO_OUTLINE
    x, y, width, height, angle = outlines.T
    cos, sin = np.abs(directions(angle))
    reach_x, reach_y = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    enclosing = np.stack([x - reach_x, y - reach_y, x + reach_x, y + reach_y], axis=1)
    enclosing += np.array([-margin, -margin, margin, margin], float32)
    enclosing[invalid] = 0
    return torch.from_numpy(outlines), torch.from_numpy(enclosing)


def scan_outlines(
    grid: GridTables, targets: Targets, windows: Tensor, outlines: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `reference.scan_outlines` with Numba."""
    counts = np.zeros(windows.shape[:2], np.int32)
    marked = np.zeros((targets.batch_size, grid.num_anchors), np.bool_)
    inputs = grid.layout.numpy(), cell_centres(grid), array(targets.offsets), array(windows)
    run(KernelJob(_scan, len(marked), 50 * windows.numel(), (*inputs, edges_of(outlines), counts, marked)))
    return torch.from_numpy(counts), torch.from_numpy(marked)


def directions(angles: Array) -> Array:
    """Return the (2, N) float32 cosines and sines of N angles, rounded from float64 as in the reference."""
    angles = angles.astype(float64)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(float32)


def cell_centres(grid: GridTables) -> Array:
    """Return (E,) float32: the middle of each pair of the grid's edges."""
    edges = grid.edges.numpy()
    return HALF * (edges[:, 0] + edges[:, 1])


def edges_of(outlines: Tensor) -> Array:
    """Return the `Edges` of (N, 5) outlines as (N, 8) float32, by the operations of `reference.holds`."""
    columns = array(outlines).T
    centres, halves = columns[:2], HALF * columns[2:4]
    cos, sin = directions(columns[4])
    along, across = halves[0] * np.stack([cos, sin]), halves[1] * np.stack([-sin, cos])
    corner = centres + along + across
    rows = [*corner]
    for x, y in (centres + along - across - corner, centres - along + across - corner):
        rows += x, y, x * x + y * y
    return np.stack(rows, axis=1)


@inline
def edges_at(edges: Array, box: int) -> Edges:
    """Return one row of what `edges_of` made."""
    row = edges[box]
    return row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]


@inline
def holds(edges: Edges, x: Any, y: Any) -> Any:
    """Tell whether an outline holds a point."""
    x, y = x - edges[0], y - edges[1]
    first, second = x * edges[2] + y * edges[3], x * edges[5] + y * edges[6]
    return (first >= 0) & (first <= edges[4]) & (second >= 0) & (second <= edges[7])


@bare_kernel
def _scan(
    start: int,
    stop: int,
    layout: Array,
    centres: Array,
    offsets: Array,
    windows: Array,
    outlines: Array,
    counts: Array,
    marked: Array,
) -> None:
    for image in range(start, stop):
        flags = marked[image]
        for box in range(offsets[image], offsets[image + 1]):
            edges = edges_at(outlines, box)
            for shape in range(len(layout)):
                top, bottom, left, right = window_at(windows, box, shape)
                per_cell, x_start = layout[shape, PER_CELL], layout[shape, X_START]
                count = 0
                for row in range(top, bottom):
                    y = centres[layout[shape, Y_START] + row]
                    at = layout[shape, FIRST] + row * layout[shape, COLUMNS] * per_cell
                    for column in range(left, right):
                        is_held = holds(edges, centres[np.uint64(x_start + column)], y)
                        flags[np.uint64(at + column * per_cell)] |= is_held
                        count += is_held
                counts[box, shape] = count
