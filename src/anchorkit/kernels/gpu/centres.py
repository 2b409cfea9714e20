"""Finds the windows of anchors whose centres pass a box's tests, and walks over them.

Blocks here have a row for each box. Their columns are the cells of one axis, or one step of the walk.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import (
    COLUMNS,
    LAYOUT_WIDTH,
    METRICS_WIDTH,
    SIDE,
    STRIDE,
    X_START,
    anchor_index,
    load_bounds,
)
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.windows import load_objects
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
    """Compute `reference.centre_windows` with Triton."""
    count, shapes = targets.boxes.shape[0], grid.layout.shape[0]
    windows = targets.boxes.new_empty((count, shapes, 4), dtype=torch.int32)
    size = block_size(8, count, 1024)
    launch(
        _frame,
        blocks(count, size) * shapes,
        *dense(targets.boxes, targets.images, targets.roles, targets.bounds),
        *dense(grid.edges, grid.layout, grid.metrics),
        *(windows, count, shapes, (float(widen_below), float(min_side), float(radius))),
        INSIDE=inside,
        BY_WIDTH=by_width,
        BOXES=size,
        CELLS=block_size(32, 256, 256),
        num_warps=1,
    )
    return windows


def mark_windows(grid: GridTables, targets: Targets, windows: Tensor) -> Tensor:
    """Compute `reference.mark_windows` with Triton."""
    marked = windows.new_zeros((targets.batch_size, grid.num_anchors), dtype=torch.bool)
    mark(marked, grid, targets, windows)
    return marked


def mark(marked: Tensor, grid: GridTables, targets: Targets, windows: Tensor) -> None:
    """Set the windows' anchors in `marked`, which is B · A bool."""
    launch_walk(_mark, grid, windows, *dense(targets.images), marked)


def launch_walk(
    function: Any, grid: GridTables, windows: Tensor, *arguments: Any, warps: int = 4, **constants: Any
) -> None:
    """Run a program for each box. The kernel's first five arguments describe the windows and the grid.

    Args:
        warps: for each box. More warps shorten the wait for one large box, and one does the least work.
    """
    count, shapes, _ = windows.shape
    size = block_size(1, count, 128)
    head = *dense(windows, grid.layout), count, shapes, grid.num_anchors
    step = block_size(max(64 * warps, 128), grid.num_anchors, 1024)
    launch(
        function, blocks(count, size), *head, *arguments, BOXES=size, STEP=step, num_warps=warps, **constants
    )


@kernel
def _frame(
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    bounds: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    windows: Pointer,
    count: int,
    shapes: int,
    rule: Blocks,
    INSIDE: tl.constexpr,
    BY_WIDTH: tl.constexpr,
    BOXES: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    shape = tl.program_id(0) % shapes
    index = tl.program_id(0) // shapes * BOXES + tl.arange(0, BOXES)[:, None]
    box, image, usable = load_objects(boxes, images, roles, index, count)
    limits = load_bounds(bounds, image)
    tables = edges, layout + shape * LAYOUT_WIDTH, metrics + shape * METRICS_WIDTH
    left, width = _passing_cells(tables, box, limits, rule, 0, INSIDE, BY_WIDTH, CELLS)
    top, height = _passing_cells(tables, box, limits, rule, 1, INSIDE, BY_WIDTH, CELLS)

    window = top, top + height, left, left + width
    filled = usable & (width > 0) & (height > 0)
    row = windows + (index.to(tl.int64) * shapes + shape) * 4
    for place in tl.static_range(4):
        tl.store(row + place, tl.where(filled, window[place], 0), index < count)


@triton.jit
def _passing_cells(
    tables: Blocks,
    box: Blocks,
    limits: Blocks,
    rule: Blocks,
    AXIS: tl.constexpr,
    INSIDE: tl.constexpr,
    BY_WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
) -> Blocks:
    """Return the first column (on axis 0) or row that passes the tests, and how many do."""
    edges, entry, measures = tables
    widen_below, min_side, radius = rule
    low, high = box[AXIS], box[AXIS + 2]
    middle = 0.5 * (low + high)
    if widen_below > 0:
        half = 0.5 * tl.where(high - low < widen_below, min_side, high - low)
        low, high = middle - half, middle + half
    reach = radius * tl.load(measures + (SIDE if BY_WIDTH else STRIDE + AXIS))

    cells = tl.load(entry + COLUMNS - AXIS)
    pairs = edges + 2 * tl.load(entry + X_START + AXIS)
    passed = tl.full((low.shape[0], CELLS), 0, tl.int32)
    first = passed + cells
    for start in range(0, cells, CELLS):
        cell = start + tl.arange(0, CELLS)[None, :]
        near = tl.load(pairs + 2 * cell, cell < cells, 0)
        far = tl.load(pairs + 2 * cell + 1, cell < cells, 0)
        centre = 0.5 * (near + far)
        passes = (cell < cells) & (tl.abs(centre - middle) < reach)
        passes &= (near >= limits[AXIS]) & (far < limits[AXIS + 2])
        if INSIDE:
            passes &= (centre > low) & (centre < high)
        first = tl.where(passes, tl.minimum(first, cell), first)
        passed += passes.to(tl.int32)
    return tl.min(first, 1, keep_dims=True), tl.sum(passed, 1, keep_dims=True)


@triton.jit
def load_window(walk: Blocks, shape: Block) -> Blocks:
    """Return the top, bottom, left and right of each box's window for a shape."""
    windows, _, _, wanted = walk
    row = windows + shape * 4
    return (
        tl.load(row, wanted, 0),
        tl.load(row + 1, wanted, 0),
        tl.load(row + 2, wanted, 0),
        tl.load(row + 3, wanted, 0),
    )


@triton.jit
def begin_walk(windows: Pointer, layout: Pointer, shapes: Block, index: Block, wanted: Block) -> Blocks:
    """Lay the windows of each `wanted` box end to end. Return that walk, and its greatest length."""
    walk = windows + index.to(tl.int64) * shapes * 4, layout, shapes, wanted
    length = tl.full(index.shape, 0, tl.int32)
    for shape in range(shapes):
        top, bottom, left, right = load_window(walk, shape)
        length += (bottom - top) * (right - left)
    return walk, tl.max(length)


@triton.jit
def walk_cells(walk: Blocks, start: Block, STEP: tl.constexpr) -> Blocks:
    """Return STEP cells from `start` on: their shapes' rows of the layout, rows, columns, and which are real.

    Points have a few shapes, so going through them all is quicker than a search.
    """
    _, layout, shapes, wanted = walk
    own_shape = tl.full((wanted.shape[0], STEP), 0, tl.int32)
    place = own_shape + start + tl.arange(0, STEP)[None, :]
    for shape in range(shapes):
        top, bottom, left, right = load_window(walk, shape)
        size = (bottom - top) * (right - left)
        beyond = (own_shape == shape) & (place >= size)
        own_shape = own_shape + beyond.to(tl.int32)
        place = tl.where(beyond, place - size, place)

    # Lanes past the end get a cell of the first shape, so that no load from the grid needs a mask.
    real = own_shape < shapes
    own_shape, place = tl.where(real, own_shape, 0), tl.where(real, place, 0)
    top, bottom, left, right = load_window(walk, own_shape)
    width = tl.maximum(right - left, 1)
    return layout + own_shape * LAYOUT_WIDTH, top + place // width, left + place % width, real


@triton.jit
def walk_anchors(walk: Blocks, start: Block, STEP: tl.constexpr) -> Blocks:
    """Return the indices of STEP anchors from `start` on, and which are real."""
    entry, row, column, real = walk_cells(walk, start, STEP)
    return anchor_index(entry, row, column), real


@kernel
def _mark(
    windows: Pointer,
    layout: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    images: Pointer,
    marked: Pointer,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    row = marked + tl.load(images + index, index < count, 0) * anchors
    walk, length = begin_walk(windows, layout, shapes, index, index < count)
    for start in range(0, length, STEP):
        anchor, real = walk_anchors(walk, start, STEP)
        tl.store(row + anchor, 1, real)
