"""Finds the anchors whose centres lie in oriented boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels import types
from anchorkit.kernels.gpu.boxes import LAYOUT_WIDTH, anchor_at, anchor_index
from anchorkit.kernels.gpu.centres import launch_walk, load_window
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.probiou import direction, load_oriented
from anchorkit.kernels.types import Targets

MAX_COORDINATE = tl.constexpr(types.MAX_COORDINATE)


def outline_boxes(
    boxes: Tensor, widen_below: float, min_side: float, drop_below: float, margin: float
) -> tuple[Tensor, Tensor]:
    """Compute `reference.outline_boxes` with Triton."""
    count = boxes.shape[0]
    outlines, enclosing = boxes.new_empty((count, 5)), boxes.new_empty((count, 4))
    size = block_size(128, count, 2**14)
    rule = float(widen_below), float(min_side), float(drop_below), float(margin)
    launch(_outline, blocks(count, size), *dense(boxes), outlines, enclosing, count, rule, BLOCK=size)
    return outlines, enclosing


def scan_outlines(
    grid: GridTables, targets: Targets, windows: Tensor, outlines: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `reference.scan_outlines` with Triton."""
    counts = windows.new_empty(windows.shape[:2])
    marked = windows.new_zeros((targets.batch_size, grid.num_anchors), dtype=torch.bool)
    launch_walk(_scan, grid, windows, *dense(grid.edges, outlines, targets.images), counts, marked)
    return counts, marked


@triton.jit
def _rounded_direction(angle: Block) -> Blocks:
    """Return an angle's cosine and sine, rounded from float64 as in the reference."""
    cos, sin = direction(angle.to(tl.float64), 8)
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def load_outline(outlines: Pointer, index: Block, mask: Block) -> Blocks:
    """Return the x and y of an outline's corner, and of the two edges from it, as `reference.holds` does."""
    x, y, width, height, angle = load_oriented(outlines, index, mask)
    cos, sin = _rounded_direction(angle)
    along_x, along_y = 0.5 * width * cos, 0.5 * width * sin
    across_x, across_y = -(0.5 * height * sin), 0.5 * height * cos
    corner_x, corner_y = x + along_x + across_x, y + along_y + across_y
    return (
        corner_x,
        corner_y,
        x + along_x - across_x - corner_x,
        y + along_y - across_y - corner_y,
        x - along_x + across_x - corner_x,
        y - along_y + across_y - corner_y,
    )


@triton.jit
def holds_centre(outline: Blocks, anchor: Blocks) -> Block:
    """Tell whether an outline holds an anchor's centre."""
    corner_x, corner_y, first_x, first_y, second_x, second_y = outline
    x, y = 0.5 * (anchor[0] + anchor[2]) - corner_x, 0.5 * (anchor[1] + anchor[3]) - corner_y
    first, second = x * first_x + y * first_y, x * second_x + y * second_y
    held = (first >= 0) & (first <= first_x * first_x + first_y * first_y)
    return held & (second >= 0) & (second <= second_x * second_x + second_y * second_y)


@kernel
def _outline(
    boxes: Pointer, outlines: Pointer, enclosing: Pointer, count: int, rule: Blocks, BLOCK: tl.constexpr
) -> None:
    widen_below, min_side, drop_below, margin = rule
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = index < count
    box = load_oriented(boxes, index, present)
    shorter = tl.minimum(box[2], box[3])
    valid = (shorter > 0) & (shorter >= drop_below)
    for column in tl.static_range(5):
        valid &= tl.abs(box[column]) <= MAX_COORDINATE
    x, y, angle = tl.where(valid, box[0], 0.0), tl.where(valid, box[1], 0.0), tl.where(valid, box[4], 0.0)
    width = tl.where(valid, tl.where(box[2] < widen_below, min_side, box[2]), 1.0)
    height = tl.where(valid, tl.where(box[3] < widen_below, min_side, box[3]), 1.0)
    outline = x, y, width, height, angle
    for column in tl.static_range(5):
        tl.store(outlines + index * 5 + column, outline[column], present)

    cos, sin = _rounded_direction(angle)
    reach_x = 0.5 * (width * tl.abs(cos) + height * tl.abs(sin))
    reach_y = 0.5 * (width * tl.abs(sin) + height * tl.abs(cos))
    around = x - reach_x - margin, y - reach_y - margin, x + reach_x + margin, y + reach_y + margin
    for column in tl.static_range(4):
        tl.store(enclosing + index * 4 + column, tl.where(valid, around[column], 0.0), present)


@kernel
def _scan(
    windows: Pointer,
    layout: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    edges: Pointer,
    outlines: Pointer,
    images: Pointer,
    counts: Pointer,
    marked: Pointer,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BOXES + tl.arange(0, BOXES)[:, None]
    present = index < count
    flags = marked + tl.load(images + index, present, 0) * anchors
    outline = load_outline(outlines, index, present)
    for shape in range(shapes):
        entry = layout + shape * LAYOUT_WIDTH
        top, bottom, left, right = load_window((windows + index * shapes * 4, layout, shapes, present), shape)
        size, width = (bottom - top) * (right - left), tl.maximum(right - left, 1)
        found = tl.full((BOXES, STEP), 0, tl.int32)
        for start in range(0, tl.max(size), STEP):
            place = start + tl.arange(0, STEP)[None, :]
            real = place < size
            # Lanes past the end get the grid's first cell, so that no load from the grid needs a mask.
            row, column = tl.where(real, top + place // width, 0), tl.where(real, left + place % width, 0)
            held = real & holds_centre(outline, anchor_at(edges, entry, row, column))
            tl.store(flags + anchor_index(entry, row, column), 1, held)
            found += held.to(tl.int32)
        tl.store(counts + index * shapes + shape, tl.sum(found, 1, keep_dims=True), present)
