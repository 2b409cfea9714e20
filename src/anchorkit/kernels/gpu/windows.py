"""Finds the cells of each shape that can matter to a box, and walks over them.

Windows come from the grid's rounded metrics and err on the large side. What is computed within them comes
from the exact edges, so a window's size changes the cost and never the result.

Blocks here have a row for each box. Their columns are SHAPES shapes, or the candidates of one step of the
walk.
"""

from typing import Any

import triton
import triton.language as tl

from anchorkit.kernels.gpu.boxes import (
    CENTRE,
    COLUMNS,
    LAYOUT_WIDTH,
    METRICS_WIDTH,
    OBJECT,
    SIDE,
    STRIDE,
    anchor_at,
    anchor_index,
    area,
    iou_of,
    load_box,
    within,
)
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size

SHAPE_BITS = tl.constexpr(6)
SHAPES = tl.constexpr(2**SHAPE_BITS.value)

# How far an edge may lie from where the metrics put it, relative to the grid's extent: 16 roundings or more.
SLACK = tl.constexpr(2e-6)


def walk_sizes(count: int) -> dict[str, Any]:
    """Return the launch settings of a kernel that walks the windows of `count` boxes: a warp for each."""
    return {"BOXES": block_size(1, count, 128), "STEP": block_size(128, 512, 512), "num_warps": 1}


@triton.jit
def load_objects(boxes: Pointer, images: Pointer, roles: Pointer, index: Block, count: Block) -> Blocks:
    """Return the boxes at `index`, their images, and whether they may take anchors."""
    present = index < count
    usable = present & (tl.load(roles + index, present, 0) == OBJECT)
    return load_box(boxes, index, present), tl.load(images + index, present, 0), usable


@triton.jit
def load_shapes(grid: Blocks, first: Block) -> Blocks:
    """Return SHAPES shapes from `first` on, with their x and y axes. Past the end, the last one repeats.

    Args:
        grid: the tables' edges, layout and metrics, and the count of shapes.
    """
    _, layout, metrics, count = grid
    index = first + tl.arange(0, SHAPES)[None, :]
    shape = tl.minimum(index, count - 1)
    return shape, index < count, _load_axis(layout, metrics, shape, 0), _load_axis(layout, metrics, shape, 1)


@triton.jit
def _load_axis(layout: Pointer, metrics: Pointer, shape: Block, AXIS: tl.constexpr) -> Blocks:
    entry = metrics + shape * METRICS_WIDTH + AXIS
    centre = tl.load(entry + CENTRE)
    stride = tl.load(entry + STRIDE)
    side = tl.load(entry + SIDE)
    cells = tl.load(layout + shape * LAYOUT_WIDTH + COLUMNS - AXIS).to(tl.float32)
    return centre, stride, side, cells, (tl.abs(centre) + stride * cells + side) * SLACK


@triton.jit
def reachable_iou(grid: Blocks, box: Blocks, limits: Blocks) -> Block:
    """Return an IoU that some anchor really has with each box: the best among each shape's nearest cell."""
    reached = tl.full(box[0].shape, 0, tl.float32)
    for first in range(0, grid[3], SHAPES):
        shape, _, x, y = load_shapes(grid, first)
        column = _nearest_cell(x, box[0], box[2], limits[0], limits[2])
        row = _nearest_cell(y, box[1], box[3], limits[1], limits[3])
        anchor = anchor_at(grid[0], grid[1] + shape * LAYOUT_WIDTH, row, column)
        iou = tl.where(within(anchor, limits), iou_of(box, anchor), 0.0)
        reached = tl.maximum(reached, tl.max(iou, 1, keep_dims=True))
    return reached


@triton.jit
def _nearest_cell(axis: Blocks, low: Block, high: Block, low_limit: Block, high_limit: Block) -> Block:
    centre, stride, side, cells, _ = axis
    inset = 0.5 * (side + stride)
    aim = tl.minimum(tl.maximum(0.5 * (low + high), low_limit + inset), high_limit - inset)
    return tl.minimum(tl.maximum(tl.div_rn(aim - centre, stride) + 0.5, 0.0), cells - 1).to(tl.int32)


@triton.jit
def iou_windows(x: Blocks, y: Blocks, box: Blocks, threshold: Block, wanted: Block) -> Blocks:
    """Return windows that hold every anchor whose IoU with the box is above 0 and at least `threshold`."""
    threshold = tl.maximum(threshold * 0.9999 - 1e-30, 0.0)
    smallest = tl.maximum(x[2] - 2 * x[4], 0.0) * tl.maximum(y[2] - 2 * y[4], 0.0)
    needed = tl.div_rn(threshold * (area(box) + smallest), 1 + threshold)  # the least intersection
    widest = tl.minimum(box[2] - box[0], x[2] + 2 * x[4])
    tallest = tl.minimum(box[3] - box[1], y[2] + 2 * y[4])
    columns = _overlapping_cells(x, box[0], box[2], tl.div_rn(needed, tallest))
    rows = _overlapping_cells(y, box[1], box[3], tl.div_rn(needed, widest))
    return make_windows(columns, rows, wanted & (needed <= widest * tallest))


@triton.jit
def _overlapping_cells(axis: Blocks, low: Block, high: Block, overlap: Block) -> Blocks:
    centre, stride, side, cells, slack = axis
    reach = 0.5 * side + slack - overlap
    first = tl.ceil(tl.div_rn(low - reach - centre, stride))
    last = tl.floor(tl.div_rn(high + reach - centre, stride))
    return tl.minimum(tl.maximum(first, 0.0), cells), tl.minimum(tl.maximum(last, -1.0), cells - 1)


@triton.jit
def make_windows(columns: Blocks, rows: Blocks, wanted: Block) -> Blocks:
    """Lay windows end to end, given the first and last of their columns and rows as whole floats.

    Returns each window's first column, first row, width and count of cells, and where it ends in the walk.
    """
    width = tl.maximum(columns[1] - columns[0] + 1, 0.0).to(tl.int32)
    height = tl.maximum(rows[1] - rows[0] + 1, 0.0).to(tl.int32)
    size = tl.where(wanted, width * height, 0)
    return columns[0].to(tl.int32), rows[0].to(tl.int32), width, size, tl.cumsum(size, 1)


@triton.jit
def walk_length(windows: Blocks) -> Block:
    """Return the most cells that any box's walk has."""
    return tl.max(windows[4])


@triton.jit
def candidates(
    grid: Blocks, first: Block, windows: Blocks, limits: Blocks, start: Block, STEP: tl.constexpr
) -> Blocks:
    """Return STEP anchors of each box's walk from `start` on: their indices, their boxes, and which are real.

    The windows differ widely in size and most are empty, so each lane searches for its own.
    """
    left, top, width, size, end = windows
    window = tl.full((end.shape[0], STEP), 0, tl.int32)
    place = start + tl.arange(0, STEP)[None, :]
    for bit in tl.static_range(SHAPE_BITS - 1, -1, -1):
        passed = place >= tl.gather(end, window + ((1 << bit) - 1), 1)
        window = tl.where(passed, window + (1 << bit), window)
    real = place < tl.gather(end, window, 1)

    # Lanes past the end read the first anchor of all, so that no load needs a mask.
    place = place - tl.gather(end - size, window, 1)
    span = tl.maximum(tl.gather(width, window, 1), 1)
    row = tl.where(real, tl.gather(top, window, 1) + place // span, 0)
    column = tl.where(real, tl.gather(left, window, 1) + place % span, 0)
    entry = grid[1] + tl.where(real, first + window, 0) * LAYOUT_WIDTH
    anchor = anchor_at(grid[0], entry, row, column)
    return anchor_index(entry, row, column), anchor, real & within(anchor, limits)
