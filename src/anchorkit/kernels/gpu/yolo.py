"""Computes YOLO's three loss terms in one launch, and their gradients in another.

A program takes a tile of anchors and follows each one's chain of pairs. So no row is gathered, and each
gradient is added up in a fixed order and written once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels import yolo
from anchorkit.kernels.gpu.boxes import IGNORED, area, centre_and_sides, load_box
from anchorkit.kernels.gpu.focal import log1p
from anchorkit.kernels.gpu.ignoring import decode_cells, load_cells, load_deltas
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.overlap import overlap_and_slopes
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile, places
from anchorkit.kernels.types import Maps, Targets
from anchorkit.kernels.yolo import CellCoding, LinkedPairs, YoloRule, head_parts, levels_alike

ALPHA, LEAST_MISS = tl.constexpr(yolo.FOCAL_ALPHA), tl.constexpr(yolo.LEAST_MISS)
TILE = 1024


def yolo_loss(
    maps: Maps, whole: bool, matched: Tensor, pairs: LinkedPairs, grid: GridTables, *arguments: Any
) -> Tensor:
    """Compute `reference.yolo_loss` with Triton."""
    parts = head_parts(levels_alike(maps, whole), whole)
    tiling = Tiling(parts[0], TILE)
    sums = matched.new_empty((4, grid.num_levels, tiling.batch_size * tiling.tiles), dtype=torch.float32)
    _launch(tiling, parts, (sums, *[None] * 6, 0, 0), matched, pairs, grid, *arguments)
    return sums.sum(dim=2)


def yolo_loss_backward(upstream: Tensor, maps: Maps, whole: bool, *arguments: Any) -> Maps:
    """Return the gradients of `yolo_loss` with respect to its maps."""
    alike = levels_alike(maps, whole)
    parts = head_parts(alike, whole)
    gradients = [torch.empty_like(view) for view in alike]
    output = upstream, *described(head_parts(gradients, whole)), *upstream.stride()
    _launch(Tiling(parts[0], TILE), parts, output, *arguments)
    return [gradient.to(view.dtype) for gradient, view in zip(gradients, maps, strict=True)]


def described(parts: tuple[Maps, ...]) -> list[object]:
    """Return a kernel's arguments for some parts of a head: each one's first map and its table."""
    return [argument for part in parts for argument in (part[0], places(part))]


def _launch(
    tiling: Tiling,
    parts: tuple[Maps, ...],
    output: tuple[object, ...],
    matched: Tensor,
    pairs: LinkedPairs,
    grid: GridTables,
    targets: Targets,
    coding: CellCoding,
    kind: str,
    rule: YoloRule,
) -> None:
    tiling.launch(
        _terms,
        *described(parts[1:]),
        *dense(matched, pairs.boxes, pairs.last, pairs.previous, targets.boxes, targets.labels),
        *dense(grid.edges, grid.layout, grid.metrics),
        *(tuple(map(float, coding.reach)), *map(float, rule[3:]), *output),
        SQUARED=coding.squared,
        KIND=kind,
        SHARES=rule.shares_anchors,
        MERGES=rule.merges_classes,
        TARGET=rule.objectness,
        FOCAL=rule.gamma > 0,
    )


@kernel
def _terms(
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
    paired: Pointer,
    last: Pointer,
    previous: Pointer,
    boxes: Pointer,
    labels: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    reaches: Blocks,
    smoothing: float,
    image_area: float,
    iou_share: float,
    class_positive_weight: float,
    objectness_positive_weight: float,
    gamma: float,
    sums: Pointer,
    by_logits: Pointer,
    by_logits_table: Blocks,
    by_deltas: Pointer,
    by_deltas_table: Blocks,
    by_objectness: Pointer,
    by_objectness_table: Blocks,
    term_stride: int,
    level_stride: int,
    SQUARED: tl.constexpr,
    KIND: tl.constexpr,
    SHARES: tl.constexpr,
    MERGES: tl.constexpr,
    TARGET: tl.constexpr,
    FOCAL: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's (4, L) `sums`. In the backward pass, `sums` holds the upstream gradients instead."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    match = tl.load(matched + spot[0] * anchors + anchor, present, IGNORED)
    chains = tl.load(last + spot[0] * anchors + anchor, present, -1), paired, previous
    has_pairs, any_pairs = chains[0] >= 0, tl.max(chains[0]) >= 0
    corners, unit, level, reach = load_cells(edges, layout, metrics, reaches, tl.where(present, anchor, 0))

    zero = tl.full(anchor.shape, 0, tl.float32)
    count = zero
    box_loss = zero
    iou = zero
    box_slopes = zero, zero, zero, zero
    if any_pairs:
        raw = load_deltas(deltas, delta_table, spot, has_pairs)
        count, box_loss, iou, box_slopes = _box_terms(
            raw, corners, unit, reach, chains, boxes, image_area, SQUARED, KIND, SHARES, TARGET
        )

    if TARGET == "matched":
        quality = (match >= 0).to(tl.float32)
    else:
        quality = tl.where(has_pairs, iou * iou_share + (1 - iou_share), 0.0)
    score = tl.load(find_rows(objectness, objectness_table, spot)[0], match != IGNORED, 0).to(tl.float32)
    score_loss, score_slope = cross_entropy(score, quality, objectness_positive_weight, gamma, FOCAL)

    rows, stride = find_rows(logits, table, spot)
    if by_logits is None:
        class_loss = zero
        for start in range(0, tl.where(any_pairs, columns, 0), WIDTH):
            column = column_block(start, WIDTH, AXIS)
            losses, _ = _class_terms(
                rows + column * stride, column, columns, chains, labels, count,
                smoothing, class_positive_weight, gamma, MERGES, FOCAL,
            )  # fmt: skip
            class_loss += tl.sum(losses, AXIS, keep_dims=True)
        terms = class_loss, box_loss, tl.where(match != IGNORED, score_loss, 0.0), count
        for other in range(len(reaches)):
            for term in tl.static_range(4):
                place = (term * len(reaches) + other) * tl.num_programs(0) + tl.program_id(0)
                tl.store(sums + place, tl.sum(tl.where(level == other, terms[term], 0.0)))
    else:
        gains = sums + level * level_stride
        into, into_stride = find_rows(by_logits, by_logits_table, spot)
        gain = tl.where(has_pairs, tl.load(gains), 0.0)
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            slopes = tl.full((anchor + column).shape, 0, tl.float32)
            if any_pairs:
                slopes = _class_terms(
                    rows + column * stride, column, columns, chains, labels, count,
                    smoothing, class_positive_weight, gamma, MERGES, FOCAL,
                )[1]  # fmt: skip
            tl.store(into + column * into_stride, slopes * gain, present & (column < columns))
        into, into_stride = find_rows(by_deltas, by_deltas_table, spot)
        gain = tl.load(gains + term_stride)
        for side in tl.static_range(4):
            tl.store(into + side * into_stride, tl.where(has_pairs, box_slopes[side] * gain, 0.0), present)
        gradient = tl.where(match != IGNORED, score_slope * tl.load(gains + 2 * term_stride), 0.0)
        tl.store(find_rows(by_objectness, by_objectness_table, spot)[0], gradient, present)


@triton.jit
def _box_terms(
    raw: Blocks,
    corners: Blocks,
    unit: Blocks,
    reach: Block,
    chains: Blocks,
    boxes: Pointer,
    image_area: Block,
    SQUARED: tl.constexpr,
    KIND: tl.constexpr,
    SHARES: tl.constexpr,
    TARGET: tl.constexpr,
) -> Blocks:
    """Return each anchor's count of pairs, its box loss, its objectness's IoU, and the loss's four slopes."""
    pair, paired, previous = chains
    origin = 0.5 * (corners[0] + corners[2]), 0.5 * (corners[1] + corners[3])
    anchor = _in_strides(corners, origin, unit)
    predicted, rates = decode_cells(raw, anchor, (1.0, 1.0), reach, SQUARED)

    zero = tl.full(pair.shape, 0, tl.float32)
    count = zero
    total = zero
    iou = zero
    by_x = zero
    by_y = zero
    by_width = zero
    by_height = zero
    while tl.max(pair) >= 0:
        live = pair >= 0
        is_last = (pair >= 0) & (count == 0)
        box = load_box(boxes, tl.load(paired + pair, live, 0), live)
        if KIND == "darknet":
            loss, slopes = _darknet_loss(raw, anchor, _in_strides(box, origin, unit), reach)
        else:
            overlap, x, y, width, height = overlap_and_slopes(predicted, _in_strides(box, origin, unit), KIND)
            loss = 1 - overlap
            slopes = -x * rates[0], -y * rates[1], -width * rates[2], -height * rates[3]
            sets_iou = live if TARGET == "best" else is_last
            iou = tl.where(sets_iou & ((overlap > iou) | (overlap != overlap)), overlap, iou)
        trains = live if SHARES else is_last
        weight = tl.where(image_area > 0, 2 - tl.minimum(tl.div_rn(area(box), image_area), 1.0), 1.0)
        total += tl.where(trains, weight * loss, 0.0)
        by_x += tl.where(trains, weight * slopes[0], 0.0)
        by_y += tl.where(trains, weight * slopes[1], 0.0)
        by_width += tl.where(trains, weight * slopes[2], 0.0)
        by_height += tl.where(trains, weight * slopes[3], 0.0)
        count += live.to(tl.float32)
        pair = tl.load(previous + pair, live, -1)
    return count, total, iou, (by_x, by_y, by_width, by_height)


@triton.jit
def _in_strides(box: Blocks, origin: Blocks, unit: Blocks) -> Blocks:
    return (
        tl.div_rn(box[0] - origin[0], unit[0]),
        tl.div_rn(box[1] - origin[1], unit[1]),
        tl.div_rn(box[2] - origin[0], unit[0]),
        tl.div_rn(box[3] - origin[1], unit[1]),
    )


@triton.jit
def _darknet_loss(raw: Blocks, anchor: Blocks, box: Blocks, reach: Block) -> Blocks:
    prior, wanted = centre_and_sides(anchor), centre_and_sides(box)
    x, by_x = cross_entropy(raw[0], _place_in_cell(wanted[0] - prior[0], reach), 1.0, 0.0, False)
    y, by_y = cross_entropy(raw[1], _place_in_cell(wanted[1] - prior[1], reach), 1.0, 0.0, False)
    wider = raw[2] - tl.log(tl.div_rn(wanted[2], prior[2]))
    taller = raw[3] - tl.log(tl.div_rn(wanted[3], prior[3]))
    return x + y + 0.5 * (wider * wider + taller * taller), (by_x, by_y, wider, taller)


@triton.jit
def _place_in_cell(shift: Block, reach: Block) -> Block:
    return tl.minimum(tl.maximum(tl.div_rn(shift, reach) + 0.5, 0.0), 1.0)


@triton.jit
def _class_terms(
    logits: Pointer,
    column: Block,
    columns: Block,
    chains: Blocks,
    labels: Pointer,
    count: Block,
    smoothing: Block,
    positive_weight: Block,
    gamma: Block,
    MERGES: tl.constexpr,
    FOCAL: tl.constexpr,
) -> Blocks:
    """Return the losses and the slopes of some columns, summed over each anchor's `count` pairs."""
    pair, paired, previous = chains
    counted = (pair >= 0) & (column < columns)
    logit = tl.load(logits, counted, 0).to(tl.float32)
    hits = tl.full(logit.shape, 0, tl.float32)
    while tl.max(pair) >= 0:
        label = tl.load(labels + tl.load(paired + pair, pair >= 0, 0), pair >= 0, -1).to(tl.int32)
        hits += (column == label).to(tl.float32)
        pair = tl.load(previous + pair, pair >= 0, -1)
    if MERGES:
        hits, count = tl.minimum(hits, 1.0), tl.minimum(count, 1.0)
    absent, by_absent = cross_entropy(logit, 0.5 * smoothing, positive_weight, gamma, FOCAL)
    there, by_there = cross_entropy(logit, 1 - 0.5 * smoothing, positive_weight, gamma, FOCAL)
    return (
        tl.where(counted, (count - hits) * absent + hits * there, 0.0),
        tl.where(counted, (count - hits) * by_absent + hits * by_there, 0.0),
    )


@triton.jit
def cross_entropy(
    logit: Block, wanted: Block, positive_weight: Block, gamma: Block, FOCAL: tl.constexpr
) -> Blocks:
    """Return the BCE, or its focal form, and its derivative by the logit."""
    small = tl.exp(-tl.abs(logit))
    likelier = 1 / (1 + small)
    yes = tl.where(logit < 0, small * likelier, likelier)
    no = tl.where(logit < 0, likelier, small * likelier)
    on_yes, on_no = positive_weight * wanted, 1 - wanted
    loss = (on_yes + on_no) * log1p(small) + tl.where(logit < 0, -on_yes, on_no) * logit
    slope = on_no * yes - on_yes * no
    if FOCAL:
        miss = tl.maximum(wanted * no + on_no * yes, LEAST_MISS)
        focus = (wanted * ALPHA + on_no * (1 - ALPHA)) * tl.exp(gamma * tl.log(miss))
        loss, slope = focus * loss, focus * (slope + gamma * loss * (on_no - wanted) * (yes * no / miss))
    return loss, slope
