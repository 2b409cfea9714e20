"""Ignores the background anchors that already predict a box well, as YOLOv3 and v4 do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.coders import LOOSEST_CAP
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import (
    BACKGROUND,
    IGNORED,
    LAYOUT_WIDTH,
    LEVEL,
    METRICS_WIDTH,
    OBJECT,
    STRIDE,
    anchor_at,
    centre_and_sides,
    find_cell,
    iou_of,
    load_box,
)
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.tiles import Tiling, find_rows, find_tile, places
from anchorkit.kernels.types import Maps, Targets
from anchorkit.kernels.yolo import CellCoding

CAP = tl.constexpr(LOOSEST_CAP)


def ignore_predicted(
    deltas: Maps,
    logits: Maps,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    coding: CellCoding,
    min_iou: float,
    min_score: float,
) -> Tensor:
    """Compute `reference.ignore_predicted` with Triton."""
    result = torch.empty_like(matched, memory_format=torch.contiguous_format)
    scores = Tiling(logits)
    Tiling(deltas, 128, widest=1).launch(
        _ignore,
        *(scores.maps[0], places(scores.maps), scores.columns if min_score >= 0 else 0),
        *dense(matched, targets.boxes, targets.roles, targets.offsets, grid.edges, grid.layout, grid.metrics),
        *(tuple(map(float, coding.reach)), float(min_iou), float(min_score), result),
        SQUARED=coding.squared,
    )
    return result


@kernel
def _ignore(
    deltas: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    logits: Pointer,
    logit_table: Blocks,
    classes: int,
    matched: Pointer,
    boxes: Pointer,
    roles: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    reaches: Blocks,
    min_iou: float,
    min_score: float,
    result: Pointer,
    SQUARED: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    match = tl.load(matched + spot[0] * anchors + anchor, present, IGNORED)
    corners, unit, _, reach = load_cells(edges, layout, metrics, reaches, tl.where(present, anchor, 0))
    predicted, _rates = decode_cells(load_deltas(deltas, table, spot, present), corners, unit, reach, SQUARED)

    # A box that is not finite has an IoU of 0 or NaN, and neither is above the threshold.
    near = tl.full(anchor.shape, 0, tl.int1)
    for box in range(tl.load(offsets + spot[0]), tl.load(offsets + spot[0] + 1)):
        usable = tl.load(roles + box) == OBJECT
        near |= usable & (
            iou_of(load_box(boxes, box + tl.full((), 0, tl.int64), usable), predicted) > min_iou
        )
    near &= match == BACKGROUND

    rows, stride = find_rows(logits, logit_table, spot)
    top = tl.full(anchor.shape, float("-inf"), tl.float32)
    for column in range(tl.where(tl.max(near.to(tl.int32)) > 0, classes, 0)):
        logit = tl.load(rows + column * stride, near, 0).to(tl.float32)
        top = tl.where((logit > top) | (logit != logit), logit, top)
    ignored = near & (sigmoid(top) > min_score)
    tl.store(result + spot[0] * anchors + anchor, tl.where(ignored, IGNORED, match), present)


@triton.jit
def load_cells(edges: Pointer, layout: Pointer, metrics: Pointer, reaches: Blocks, anchor: Block) -> Blocks:
    """Return the corners, the x and y strides, the level and the `scale_xy` of anchors that all exist."""
    shape, row, column = find_cell(layout, len(reaches), anchor)
    entry = layout + shape * LAYOUT_WIDTH
    strides = metrics + shape * METRICS_WIDTH + STRIDE
    level, reach = tl.load(entry + LEVEL), tl.full(anchor.shape, 0, tl.float32)
    for other in tl.static_range(len(reaches)):
        reach = tl.where(level == other, reaches[other], reach)
    return anchor_at(edges, entry, row, column), (tl.load(strides), tl.load(strides + 1)), level, reach


@triton.jit
def load_deltas(deltas: Pointer, table: Blocks, spot: Blocks, mask: Block) -> Blocks:
    """Read the four deltas of a tile's anchors."""
    rows, stride = find_rows(deltas, table, spot)
    return (
        tl.load(rows, mask, 0).to(tl.float32),
        tl.load(rows + stride, mask, 0).to(tl.float32),
        tl.load(rows + 2 * stride, mask, 0).to(tl.float32),
        tl.load(rows + 3 * stride, mask, 0).to(tl.float32),
    )


@triton.jit
def decode_cells(raw: Blocks, anchor: Blocks, unit: Blocks, reach: Block, SQUARED: tl.constexpr) -> Blocks:
    """Return a `CellCoder`'s box, and how fast its centre and sides move with the four deltas."""
    prior = centre_and_sides(anchor)
    x, x_rate = _decode_centre(raw[0], prior[0], unit[0], reach)
    y, y_rate = _decode_centre(raw[1], prior[1], unit[1], reach)
    width, width_rate = _decode_side(raw[2], prior[2], SQUARED)
    height, height_rate = _decode_side(raw[3], prior[3], SQUARED)
    box = x - 0.5 * width, y - 0.5 * height, x + 0.5 * width, y + 0.5 * height
    return box, (x_rate, y_rate, width_rate, height_rate)


@triton.jit
def _decode_centre(delta: Block, centre: Block, stride: Block, reach: Block) -> Blocks:
    place = sigmoid(delta)
    return centre + (place - 0.5) * reach * stride, place * (1 - place) * reach * stride


@triton.jit
def _decode_side(delta: Block, anchor_side: Block, SQUARED: tl.constexpr) -> Blocks:
    if SQUARED:
        half = sigmoid(delta)
        side, growth = (2 * half) * (2 * half) * anchor_side, 2 * (1 - half)
    else:
        side = tl.exp(tl.where(delta > CAP, CAP, delta)) * anchor_side
        growth = tl.where(delta > CAP, 0.0, 1.0)
    return side, side * growth


@triton.jit
def sigmoid(x: Block) -> Block:
    """Return σ(x) with a correctly rounded division, so that zeros decode to the anchors exactly."""
    return tl.div_rn(1.0, 1 + tl.exp(-x))
