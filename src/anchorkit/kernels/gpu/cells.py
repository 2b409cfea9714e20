"""Pairs each box with shapes and with the cells under its centre, as YOLOv3 to v5 do."""

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import LAYOUT_WIDTH, anchor_index
from anchorkit.kernels.gpu.keys import index_of, pack
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.windows import SHAPES, load_objects, load_shapes
from anchorkit.kernels.types import Targets


def pair_cells(
    grid: GridTables, targets: Targets, height: int, width: int, rule: str, threshold: float, neighbours: bool
) -> Tensor:
    """Compute `reference.pair_cells` with Triton."""
    count, shapes = targets.boxes.shape[0], grid.layout.shape[0]
    pairs = targets.labels.new_empty(count, shapes, 5 if neighbours else 1)
    size = block_size(2, count, 1024)
    launch(
        _pair,
        blocks(count, size),
        *dense(targets.boxes, targets.images, targets.roles, grid.edges, grid.layout, grid.metrics),
        *(pairs, count, shapes, float(height), float(width), threshold),
        RULE=rule,
        MOVES=pairs.shape[2],
        BOXES=size,
    )
    return pairs


@kernel
def _pair(
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    pairs: Pointer,
    count: int,
    shapes: int,
    height: float,
    width: float,
    threshold: float,
    RULE: tl.constexpr,
    MOVES: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    grid = edges, layout, metrics, shapes
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    box, _image, usable = load_objects(boxes, images, roles, index, count)
    best = tl.full((BOXES, 1), 0, tl.int64)
    if RULE == "iou":
        for first in range(0, shapes, SHAPES):
            shape, exists, x, y = load_shapes(grid, first)
            key = pack(_shape_iou(x, y, box, height, width), shape)
            best = tl.maximum(best, tl.max(key, 1, keep_dims=True))

    for first in range(0, shapes, SHAPES):
        shape, exists, x, y = load_shapes(grid, first)
        if RULE == "iou":
            chosen = (_shape_iou(x, y, box, height, width) > threshold) | (shape == index_of(best))
        else:
            chosen = tl.maximum(_side_ratio(x, box[0], box[2]), _side_ratio(y, box[1], box[3])) < threshold
        chosen &= usable

        column = _in_cells(x, 0.5 * (box[0] + box[2]))
        row = _in_cells(y, 0.5 * (box[1] + box[3]))
        moves = (
            (chosen, column, row),
            (chosen & _leans(column), column - 0.5, row),
            (chosen & _leans(row), column, row - 0.5),
            (chosen & _leans(x[3] - column), column + 0.5, row),
            (chosen & _leans(y[3] - row), column, row + 0.5),
        )
        entry = layout + shape * LAYOUT_WIDTH
        place = pairs + (index.to(tl.int64) * shapes + shape) * MOVES
        for move in tl.static_range(MOVES):
            anchor = anchor_index(entry, _cell(y, moves[move][2]), _cell(x, moves[move][1]))
            tl.store(place + move, tl.where(moves[move][0], anchor, -1), (index < count) & exists)


@triton.jit
def _shape_iou(x: Blocks, y: Blocks, box: Blocks, height: Block, width: Block) -> Block:
    box_width = tl.div_rn(box[2] - box[0], width)
    box_height = tl.div_rn(box[3] - box[1], height)
    shape_width, shape_height = tl.div_rn(x[2], width), tl.div_rn(y[2], height)
    shared = tl.minimum(box_width, shape_width) * tl.minimum(box_height, shape_height)
    return tl.div_rn(shared, box_width * box_height + shape_width * shape_height - shared)


@triton.jit
def _side_ratio(axis: Blocks, low: Block, high: Block) -> Block:
    ratio = tl.div_rn(_in_cells(axis, high - low), tl.div_rn(axis[2], axis[1]))
    return tl.maximum(ratio, tl.div_rn(1.0, ratio))


@triton.jit
def _in_cells(axis: Blocks, pixels: Block) -> Block:
    """Go from pixels to a fraction of the image and then to cells, rounding as YOLO's own code does."""
    return tl.div_rn(pixels, axis[3] * axis[1]) * axis[3]


@triton.jit
def _leans(room: Block) -> Block:
    return (room - tl.floor(room) < 0.5) & (room > 1)


@triton.jit
def _cell(axis: Blocks, position: Block) -> Block:
    return tl.minimum(tl.maximum(position, 0.0), axis[3] - 1).to(tl.int32)
