"""Finds and marks the windows of anchors whose centres lie in a box."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, bare_kernel, inline
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, array, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import CENTRE_X, COLUMNS, FIRST, PER_CELL, STRIDE_X, WIDTH, X_START
from anchorkit.kernels.types import OBJECT, Targets

_Tests = tuple[bool, Any, Any, Any, bool]  # the settings of `centre_windows`, in float32


def centre_windows(
    grid: GridTables,
    targets: Targets,
    inside: bool,
    widen_below: float,
    min_side: float,
    radius: float,
    by_width: bool,
) -> Tensor:
    """Compute `reference.centre_windows` with Numba."""
    windows = np.zeros((targets.boxes.shape[0], grid.layout.shape[0], 4), np.int32)
    tests = inside, float32(widen_below), float32(min_side), float32(radius), by_width
    arguments = grid_arrays(grid), batch_arrays(targets), tests, windows
    run(KernelJob(_find_windows, len(windows), 15 * windows.size, arguments))
    return torch.from_numpy(windows)


def mark_windows(grid: GridTables, targets: Targets, windows: Tensor) -> Tensor:
    """Compute `reference.mark_windows` with Numba."""
    marked = np.zeros((targets.batch_size, grid.num_anchors), np.bool_)
    arguments = grid_arrays(grid), array(targets.offsets), array(windows), marked
    run(KernelJob(_mark_images, len(marked), 20 * windows.numel(), arguments))
    return torch.from_numpy(marked)


@bare_kernel
def _find_windows(
    start: int, stop: int, grid: GridArrays, batch: TargetArrays, tests: _Tests, windows: Array
) -> None:
    for box in range(start, stop):
        if batch.roles[box] == OBJECT:
            for shape in range(len(grid.layout)):
                for axis in range(2):
                    first, end = _passing_cells(grid, batch, tests, box, shape, axis)
                    if first >= end:
                        windows[box, shape, 2], windows[box, shape, 3] = 0, 0
                        break
                    windows[box, shape, 2 - 2 * axis], windows[box, shape, 3 - 2 * axis] = first, end


@inline
def _passing_cells(
    grid: GridArrays, batch: TargetArrays, tests: _Tests, box: int, shape: int, axis: int
) -> tuple[Any, Any]:
    """Return the start and stop of the columns (axis 0) or rows: estimated from the metrics, and trimmed."""
    inside, widen_below, min_side, radius, by_width = tests
    low, high = batch.boxes[box, axis], batch.boxes[box, axis + 2]
    middle = HALF * (low + high)
    if not inside:
        low, high = float32(-np.inf), float32(np.inf)
    elif widen_below > 0:
        half = HALF * (min_side if high - low < widen_below else high - low)
        low, high = middle - half, middle + half
    reach = radius * grid.metrics[shape, WIDTH if by_width else STRIDE_X + axis]
    near_bound, far_bound = float32(-np.inf), float32(np.inf)
    if len(batch.bounds):
        near_bound = batch.bounds[batch.images[box], axis]
        far_bound = batch.bounds[batch.images[box], axis + 2]

    origin = grid.metrics[shape, CENTRE_X + axis]
    stride = grid.metrics[shape, STRIDE_X + axis]
    cells = grid.layout[shape, COLUMNS - axis]
    edges = grid.layout[shape, X_START + axis]
    first = np.int64(np.floor(min(max((max(low, middle - reach) - origin) / stride, ZERO), float32(cells))))
    last = np.int64(
        np.ceil(min(max((min(high, middle + reach) - origin) / stride, -ONE), float32(cells - 1)))
    )
    for step in (1, -1):
        while first <= last:
            cell = edges + (first if step > 0 else last)
            near, far = grid.edges[cell, 0], grid.edges[cell, 1]
            centre = HALF * (near + far)
            if (
                low < centre < high
                and abs(centre - middle) < reach
                and near >= near_bound
                and far < far_bound
            ):
                break
            first, last = first + (step > 0), last - (step < 0)
    return first, last + 1


@inline
def window_at(windows: Array, box: int, shape: int) -> tuple[int, int, int, int]:
    """Return the start and stop of a window's rows, and then of its columns."""
    return windows[box, shape, 0], windows[box, shape, 1], windows[box, shape, 2], windows[box, shape, 3]


@bare_kernel
def _mark_images(
    start: int, stop: int, grid: GridArrays, offsets: Array, windows: Array, marked: Array
) -> None:
    for image in range(start, stop):
        mark(grid, windows[offsets[image] : offsets[image + 1]], marked[image])


@inline
def mark(grid: GridArrays, windows: Array, marked: Array) -> None:
    """Set the (A,) `marked` in each of one image's windows."""
    for box in range(len(windows)):
        for shape in range(len(grid.layout)):
            top, bottom, left, right = window_at(windows, box, shape)
            first, per_cell = grid.layout[shape, FIRST], grid.layout[shape, PER_CELL]
            for row in range(top, bottom):
                at = first + row * grid.layout[shape, COLUMNS] * per_cell
                for column in range(left, right):
                    marked[np.uint64(at + column * per_cell)] = True
