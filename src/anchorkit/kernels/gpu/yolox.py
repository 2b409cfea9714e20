"""Computes YOLOX's terms in one launch, and their gradients in another of the same compiled kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.coders import LOOSEST_CAP
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import anchor_by_index, centre_and_sides, load_box
from anchorkit.kernels.gpu.ignoring import load_deltas
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.overlap import overlap_and_slopes
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile, load_matches
from anchorkit.kernels.gpu.yolo import TILE, cross_entropy, described
from anchorkit.kernels.types import Maps, Targets
from anchorkit.kernels.yolo import YoloXRule, head_parts, levels_alike

CAP = tl.constexpr(LOOSEST_CAP)


def yolox_loss(maps: Maps, whole: bool, *arguments: Any) -> Tensor:
    """Compute `reference.yolox_loss` with Triton."""
    parts = head_parts(levels_alike(maps, whole), whole)
    tiling = Tiling(parts[0], TILE)
    sums = maps[0].new_empty((5, tiling.batch_size * tiling.tiles), dtype=torch.float32)
    _launch(tiling, False, sums, parts, parts, *arguments)
    return sums.sum(dim=1)


def yolox_loss_backward(upstream: Tensor, maps: Maps, whole: bool, *arguments: Any) -> Maps:
    """Return the gradients of `yolox_loss` with respect to its maps."""
    alike = levels_alike(maps, whole)
    parts = head_parts(alike, whole)
    gradients = [torch.empty_like(view) for view in alike]
    _launch(Tiling(parts[0], TILE), True, upstream, parts, head_parts(gradients, whole), *arguments)
    return [gradient.to(view.dtype) for gradient, view in zip(gradients, maps, strict=True)]


def _launch(
    tiling: Tiling,
    backward: bool,
    sums: Tensor,
    parts: tuple[Maps, ...],
    gradients: tuple[Maps, ...],
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    rule: YoloXRule,
) -> None:
    tiling.launch(
        _yolox_terms,
        *described(parts[1:]),
        *dense(matched, quality, targets.boxes, targets.labels, targets.offsets, grid.edges, grid.layout),
        *(grid.num_levels, int(backward), sums, sums.stride(0), *described(gradients)),
        IN_PIXELS=rule.in_pixels,
        KIND=rule.kind,
        SQUARED=rule.squared,
    )


@kernel
def _yolox_terms(
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    deltas: Pointer,
    delta_table: Blocks,
    objectness: Pointer,
    objectness_table: Blocks,
    matched: Pointer,
    quality: Pointer,
    boxes: Pointer,
    labels: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    backward: int,
    sums: Pointer,
    term_stride: int,
    by_logits: Pointer,
    by_logits_table: Blocks,
    by_deltas: Pointer,
    by_deltas_table: Blocks,
    by_objectness: Pointer,
    by_objectness_table: Blocks,
    IN_PIXELS: tl.constexpr,
    KIND: tl.constexpr,
    SQUARED: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's five `sums`. In the backward pass, `sums` holds the upstream gradients instead."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    counted, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    any_positive, writes = tl.max(positive.to(tl.int32)) > 0, backward != 0
    class_gain, box_gain = tl.load(sums, writes, 0.0), tl.load(sums + term_stride, writes, 0.0)
    objectness_gain = tl.load(sums + 2 * term_stride, writes, 0.0)
    l1_gain = tl.load(sums + 3 * term_stride, writes, 0.0)

    score = tl.load(find_rows(objectness, objectness_table, spot)[0], counted, 0).to(tl.float32)
    confidence, slope = cross_entropy(score, positive.to(tl.float32), 1.0, 0.0, False)
    by_score = tl.where(counted, slope * objectness_gain, 0.0)
    tl.store(find_rows(by_objectness, by_objectness_table, spot)[0], by_score, present & writes)

    zero = tl.full(anchor.shape, 0, tl.float32)
    regression = zero, zero, zero, zero, zero, zero
    if any_positive:
        raw = load_deltas(deltas, delta_table, spot, positive)
        corners = anchor_by_index(edges, layout, levels, tl.where(positive, anchor, 0))
        box = load_box(boxes, index, positive)
        regression = _box_terms(raw, corners, box, box_gain, l1_gain, IN_PIXELS, KIND, SQUARED)
    into, into_stride = find_rows(by_deltas, by_deltas_table, spot)
    for side in tl.static_range(4):
        tl.store(into + side * into_stride, tl.where(positive, regression[2 + side], 0.0), present & writes)

    rows, stride = find_rows(logits, table, spot)
    class_rows, class_stride = find_rows(by_logits, by_logits_table, spot)
    label = tl.load(labels + index, positive, -1).to(tl.int32)
    wanted = tl.load(quality + spot[0] * anchors + anchor, positive, 0)
    classes = zero
    for start in range(0, tl.where(any_positive | writes, columns, 0), WIDTH):
        column = column_block(start, WIDTH, AXIS)
        by_classes = tl.full((anchor + column).shape, 0, tl.float32)
        if any_positive:
            read = positive & (column < columns)
            logit = tl.load(rows + column * stride, read, 0).to(tl.float32)
            losses, slopes = cross_entropy(logit, tl.where(column == label, wanted, 0.0), 1.0, 0.0, False)
            classes += tl.sum(tl.where(read, losses, 0.0), AXIS, keep_dims=True)
            by_classes = tl.where(read, slopes * class_gain, 0.0)
        tl.store(class_rows + column * class_stride, by_classes, present & writes & (column < columns))

    if backward == 0:
        own = sums + tl.program_id(0)
        tl.store(own, tl.sum(classes))
        tl.store(own + term_stride, tl.sum(tl.where(positive, regression[0], 0.0)))
        tl.store(own + 2 * term_stride, tl.sum(tl.where(counted, confidence, 0.0)))
        tl.store(own + 3 * term_stride, tl.sum(tl.where(positive, regression[1], 0.0)))
        tl.store(own + 4 * term_stride, tl.sum(positive.to(tl.float32)))


@triton.jit
def _box_terms(
    raw: Blocks,
    anchor: Blocks,
    box: Blocks,
    box_gain: Block,
    l1_gain: Block,
    IN_PIXELS: tl.constexpr,
    KIND: tl.constexpr,
    SQUARED: tl.constexpr,
) -> Blocks:
    """Return the box loss, the L1 loss, and the four deltas' gradients of both times their gains."""
    left, right, x_rate, width_rate = _decode(raw[0], raw[2], anchor[0], anchor[2], IN_PIXELS)
    top, bottom, y_rate, height_rate = _decode(raw[1], raw[3], anchor[1], anchor[3], IN_PIXELS)
    overlap, by_x, by_y, by_width, by_height = overlap_and_slopes((left, top, right, bottom), box, KIND)
    by_overlap = -box_gain * (2 * overlap if SQUARED else 1.0)

    x, y, width, height = centre_and_sides(box)
    if not IN_PIXELS:
        across, down = anchor[2] - anchor[0], anchor[3] - anchor[1]
        x, y = tl.div_rn(x - anchor[0], across), tl.div_rn(y - anchor[1], down)
        width, height = tl.log(tl.div_rn(width, across)), tl.log(tl.div_rn(height, down))
    error = tl.abs(raw[0] - x) + tl.abs(raw[1] - y) + tl.abs(raw[2] - width) + tl.abs(raw[3] - height)
    return (
        1 - (overlap * overlap if SQUARED else overlap),
        error,
        by_overlap * by_x * x_rate + l1_gain * _sign(raw[0] - x),
        by_overlap * by_y * y_rate + l1_gain * _sign(raw[1] - y),
        by_overlap * by_width * width_rate + l1_gain * _sign(raw[2] - width),
        by_overlap * by_height * height_rate + l1_gain * _sign(raw[3] - height),
    )


@triton.jit
def _decode(shift: Block, scale: Block, low: Block, high: Block, IN_PIXELS: tl.constexpr) -> Blocks:
    """Return one axis's decoded edges, and how fast its centre and its side move with their deltas."""
    if IN_PIXELS:
        centre, side = shift, scale
        centre_rate = tl.full(shift.shape, 1, tl.float32)
        side_rate = centre_rate
    else:
        centre_rate = high - low
        centre, side = low + shift * centre_rate, tl.exp(tl.where(scale > CAP, CAP, scale)) * centre_rate
        side_rate = tl.where(scale > CAP, 0.0, side)
    return centre - 0.5 * side, centre + 0.5 * side, centre_rate, side_rate


@triton.jit
def _sign(value: Block) -> Block:
    return tl.where(value > 0, 1.0, tl.where(value < 0, -1.0, 0.0))
