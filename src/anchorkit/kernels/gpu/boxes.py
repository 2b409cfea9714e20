"""Boxes and anchors inside a kernel, where a box is a tuple of its left, top, right and bottom.

The arithmetic repeats `geometry.iou` operation for operation, since its roundings decide which matches tie.
"""

import triton
import triton.language as tl

from anchorkit.kernels import types
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer

BACKGROUND, IGNORED = tl.constexpr(types.BACKGROUND), tl.constexpr(types.IGNORED)
OBJECT, CROWD = tl.constexpr(types.OBJECT), tl.constexpr(types.CROWD)

# The columns of `GridTables.layout` and `GridTables.metrics`. In the metrics, each y follows its x.
FIRST, PER_CELL, ROWS, COLUMNS, X_START, Y_START, LEVEL, LAYOUT_WIDTH = map(tl.constexpr, range(8))
CENTRE, STRIDE, SIDE, METRICS_WIDTH = map(tl.constexpr, (0, 2, 4, 6))


@triton.jit
def load_box(boxes: Pointer, index: Block, mask: Block) -> Blocks:
    """Read rows of an (n, 4) tensor. Where `mask` is false, the box is (0, 0, 1, 1)."""
    row = boxes + index.to(tl.int64) * 4
    return (
        tl.load(row, mask, 0),
        tl.load(row + 1, mask, 0),
        tl.load(row + 2, mask, 1),
        tl.load(row + 3, mask, 1),
    )


@triton.jit
def load_bounds(bounds: Pointer, image: Block) -> Blocks:
    """Read rows of `Targets.bounds`, which may be None."""
    if bounds is None:
        far = tl.full(image.shape, float("inf"), tl.float32)
        limits = -far, -far, far, far
    else:
        row = bounds + image * 4
        limits = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    return limits


@triton.jit
def within(anchor: Blocks, limits: Blocks) -> Block:
    """Tell which anchors lie inside the limits that `load_bounds` returned."""
    return (
        (anchor[0] >= limits[0])
        & (anchor[1] >= limits[1])
        & (anchor[2] < limits[2])
        & (anchor[3] < limits[3])
    )


@triton.jit
def anchor_at(edges: Pointer, entry: Pointer, row: Block, column: Block) -> Blocks:
    """Read the anchor in a cell of the grid. `entry` points to its shape's row of the layout."""
    x = edges + 2 * (tl.load(entry + X_START) + column)
    y = edges + 2 * (tl.load(entry + Y_START) + row)
    return tl.load(x), tl.load(y), tl.load(x + 1), tl.load(y + 1)


@triton.jit
def anchor_index(entry: Pointer, row: Block, column: Block) -> Block:
    """Return the index of the anchor in a cell. `entry` points to its shape's row of the layout."""
    return tl.load(entry + FIRST) + (row * tl.load(entry + COLUMNS) + column) * tl.load(entry + PER_CELL)


@triton.jit
def anchor_by_index(edges: Pointer, layout: Pointer, levels: Block, index: Block) -> Blocks:
    """Read the anchors at `index`, all of which must exist."""
    shape, row, column = find_cell(layout, levels, index)
    return anchor_at(edges, layout + shape * LAYOUT_WIDTH, row, column)


@triton.jit
def find_cell(layout: Pointer, levels: Block, index: Block) -> Blocks:
    """Return the shapes, rows and columns of the anchors at `index`, all of which must exist."""
    first_shape = tl.full(index.shape, 0, tl.int32)
    shape = 0
    for _ in range(levels):
        first_shape = tl.where(index >= tl.load(layout + shape * LAYOUT_WIDTH + FIRST), shape, first_shape)
        shape += tl.load(layout + shape * LAYOUT_WIDTH + PER_CELL)
    entry = layout + first_shape * LAYOUT_WIDTH
    per_cell, columns = tl.load(entry + PER_CELL), tl.load(entry + COLUMNS)
    place = index - tl.load(entry + FIRST)
    cell = place // per_cell
    return first_shape + place % per_cell, cell // columns, cell % columns


@triton.jit
def area(box: Blocks) -> Block:
    """Return a box's area."""
    return (box[2] - box[0]) * (box[3] - box[1])


@triton.jit
def centre_and_sides(box: Blocks) -> Blocks:
    """Return a box's centre x and y, width and height."""
    width, height = box[2] - box[0], box[3] - box[1]
    return box[0] + 0.5 * width, box[1] + 0.5 * height, width, height


@triton.jit
def intersection(first: Blocks, second: Blocks) -> Block:
    """Return the area of two boxes' intersection."""
    width = tl.minimum(first[2], second[2]) - tl.maximum(first[0], second[0])
    height = tl.minimum(first[3], second[3]) - tl.maximum(first[1], second[1])
    return tl.maximum(width, 0.0) * tl.maximum(height, 0.0)


@triton.jit
def iou_of(first: Blocks, second: Blocks) -> Block:
    """Return two boxes' IoU, rounded exactly as in the reference."""
    shared = intersection(first, second)
    return tl.div_rn(shared, area(first) + area(second) - shared)


@triton.jit
def centre_gap(first: Blocks, second: Blocks) -> Blocks:
    """Return the x and y of the first box's centre, minus those of the second's."""
    x = 0.5 * (first[0] + first[2]) - 0.5 * (second[0] + second[2])
    y = 0.5 * (first[1] + first[3]) - 0.5 * (second[1] + second[3])
    return x, y


@triton.jit
def hull_sides(first: Blocks, second: Blocks) -> Blocks:
    """Return the width and height of the smallest box that holds both."""
    width = tl.maximum(first[2], second[2]) - tl.minimum(first[0], second[0])
    height = tl.maximum(first[3], second[3]) - tl.minimum(first[1], second[1])
    return width, height
