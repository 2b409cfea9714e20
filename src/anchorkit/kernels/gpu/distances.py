"""Decodes boxes that are four distances from an anchor's centre, and computes their losses and gradient.

Only the bins of wanted or positive anchors are read. A tile is one column wide if the head has no bins.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.points import LAST_BIN_MARGIN
from anchorkit.kernels.gpu.boxes import anchor_by_index, centre_and_sides, load_box
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel, power_of_two
from anchorkit.kernels.gpu.overlap import overlap_and_slopes
from anchorkit.kernels.gpu.softmax import summarise_softmax
from anchorkit.kernels.gpu.tiles import (
    Tiling,
    column_block,
    factor_stride,
    find_rows,
    find_tile,
    load_matches,
    places,
)
from anchorkit.kernels.types import Maps, Targets

MARGIN = tl.constexpr(LAST_BIN_MARGIN)


def decode_distances(deltas: Maps, wanted: Tensor, grid: GridTables) -> Tensor:
    """Compute `reference.decode_distances` with Triton."""
    boxes = wanted.new_empty((*wanted.shape, 4), dtype=torch.float32)
    distance_tiling(deltas).launch(_decode, *dense(wanted, grid.edges, grid.layout), grid.num_levels, boxes)
    return boxes


def distance_loss(deltas: Maps, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Compute `reference.distance_loss` with Triton."""
    misses, errors = distance_sums(deltas, *arguments)
    return misses.sum(dim=1), errors.sum(dim=1)


def distance_sums(
    deltas: Maps,
    matched: Tensor,
    weights: Tensor | None,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    """Return each tile's share of the two losses, both (B, tiles)."""
    tiling = distance_tiling(deltas)
    misses, errors = tiling.new_sums(), tiling.new_sums()
    inputs = _inputs(matched, weights, grid, targets, height, width)
    tiling.launch(_regress, *inputs, misses, 0, errors, 0, (1.0, 1.0), None, None, None, KIND=kind)
    return misses, errors


def distance_loss_backward(
    by_misses: Tensor,
    by_errors: Tensor,
    deltas: Maps,
    matched: Tensor,
    weights: Tensor | None,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
    gains: tuple[float, float] = (1.0, 1.0),
    divisor: Tensor | None = None,
) -> Maps:
    """Return the gradients of `distance_loss` with respect to its maps.

    The (B,) or () upstream ones are multiplied by `gains`, and divided by a () `divisor` that is above 1.
    """
    tiling = distance_tiling(deltas)
    gradients = tiling.new_gradients()
    tiling.launch(
        _regress,
        *_inputs(matched, weights, grid, targets, height, width),
        *(by_misses, factor_stride(by_misses), by_errors, factor_stride(by_errors), gains, divisor),
        *(gradients[0], places(gradients)),
        KIND=kind,
    )
    return tiling.restore_dtypes(gradients)


def distance_tiling(deltas: Maps) -> Tiling:
    """Return the tiles of maps with 4 · bins columns."""
    width = min(power_of_two(deltas[0].shape[3] // 4), 16)
    # Along rows, a thread holds the four sides of several anchors, and more than these spill its registers.
    in_rows = deltas[0].stride(3) == 1 and width > 8
    return Tiling(deltas, (64 if in_rows else 128) * width, width)


def _inputs(
    matched: Tensor, weights: Tensor | None, grid: GridTables, targets: Targets, height: int, width: int
) -> tuple[object, ...]:
    tensors = dense(matched, weights, targets.boxes, targets.offsets, grid.edges, grid.layout)
    return *tensors, grid.num_levels, (float(width), float(height))


@triton.jit
def read_side(tile: Blocks, SIDE: tl.constexpr, WIDTH: tl.constexpr, AXIS: tl.constexpr) -> Blocks:
    """Return a side's highest logit, log Σ exp(logit − highest) and distance."""
    rows, stride, bins, wanted = tile
    rows += SIDE * bins * stride
    if WIDTH == 1:
        distance = tl.load(rows, wanted, 0).to(tl.float32)
        summary = distance, distance, distance
    else:
        summary = summarise_softmax(rows, stride, wanted, bins, WIDTH, AXIS)
    return summary


@triton.jit
def _box_around(prior: Blocks, sides: Blocks) -> Blocks:
    """Return the box that four results of `read_side` give. `prior` is the anchor's centre and sides."""
    x, y, width, height = prior
    return (
        x - sides[0][2] * width,
        y - sides[1][2] * height,
        x + sides[2][2] * width,
        y + sides[3][2] * height,
    )


@kernel
def _decode(
    deltas: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    marked: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    boxes: Pointer,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    place = spot[0] * anchors + anchor
    wanted = tl.load(marked + place, present, 0) != 0
    zero = tl.full(anchor.shape, 0, tl.float32)
    box = zero, zero, zero, zero
    if tl.max(wanted.to(tl.int32)) > 0:
        rows, stride = find_rows(deltas, table, spot)
        prior = centre_and_sides(anchor_by_index(edges, layout, levels, tl.where(wanted, anchor, 0)))
        tile = rows, stride, columns // 4, wanted
        left, top = read_side(tile, 0, WIDTH, AXIS), read_side(tile, 1, WIDTH, AXIS)
        right, bottom = read_side(tile, 2, WIDTH, AXIS), read_side(tile, 3, WIDTH, AXIS)
        box = _box_around(prior, (left, top, right, bottom))
    for side in tl.static_range(4):
        tl.store(boxes + place * 4 + side, tl.where(wanted, box[side], 0.0), present)


@kernel
def _regress(
    deltas: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    matched: Pointer,
    weights: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    input_sides: Blocks,
    misses: Pointer,
    misses_stride: int,
    errors: Pointer,
    errors_stride: int,
    gains: Blocks,
    divisor: Pointer,
    gradients: Pointer,
    gradient_table: Blocks,
    KIND: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's two sums to `misses` and `errors`. Given `gradients`, those hold the upstream ones."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    _, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    if gradients is not None:
        output_rows, output_stride = find_rows(gradients, gradient_table, spot)

    if tl.max(positive.to(tl.int32)) > 0:
        rows, stride = find_rows(deltas, table, spot)
        tile = rows, stride, columns // 4, positive
        weight = 1.0 if weights is None else tl.load(weights + spot[0] * anchors + anchor, positive, 0)
        corners = anchor_by_index(edges, layout, levels, tl.where(positive, anchor, 0))
        prior = centre_and_sides(_from_centre(corners, corners))
        box = _from_centre(load_box(boxes, index, positive), corners)
        left, top = read_side(tile, 0, WIDTH, AXIS), read_side(tile, 1, WIDTH, AXIS)
        right, bottom = read_side(tile, 2, WIDTH, AXIS), read_side(tile, 3, WIDTH, AXIS)
        sides = left, top, right, bottom
        decoded = _box_around(prior, sides)
        overlap, by_x, by_y, by_width, by_height = overlap_and_slopes(decoded, box, KIND)
        gaps = prior[0] - box[0], prior[1] - box[1], box[2] - prior[0], box[3] - prior[1]

        if gradients is None:
            error = tl.full(anchor.shape, 0, tl.float32)
            for side in tl.static_range(4):
                unit = prior[2 + side % 2]
                fraction = tl.div_rn(unit, input_sides[side % 2])
                error += side_error(tile, sides[side], tl.div_rn(gaps[side], unit), fraction, side, WIDTH)
            tl.store(misses + tl.program_id(0), tl.sum(tl.where(positive, (1 - overlap) * weight, 0.0)))
            tl.store(errors + tl.program_id(0), tl.sum(tl.where(positive, 0.25 * error * weight, 0.0)))
        else:
            share = weight if divisor is None else weight / tl.maximum(tl.load(divisor), 1.0)
            by_overlap = -share * gains[0] * tl.load(misses + spot[0] * misses_stride)
            by_error = 0.25 * share * gains[1] * tl.load(errors + spot[0] * errors_stride)
            slopes = (
                by_width - 0.5 * by_x,
                by_height - 0.5 * by_y,
                by_width + 0.5 * by_x,
                by_height + 0.5 * by_y,
            )
            for side in tl.static_range(4):
                unit = prior[2 + side % 2]
                write_side(
                    tile,
                    sides[side],
                    tl.div_rn(gaps[side], unit),
                    tl.div_rn(unit, input_sides[side % 2]),
                    (by_overlap * slopes[side] * unit, by_error),
                    (output_rows, output_stride, present),
                    side,
                    WIDTH,
                    AXIS,
                )
    elif gradients is None:
        tl.store(misses + tl.program_id(0), 0.0)
        tl.store(errors + tl.program_id(0), 0.0)
    else:
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            tl.store(output_rows + column * output_stride, 0.0, present & (column < columns))


@triton.jit
def _from_centre(box: Blocks, anchor: Blocks) -> Blocks:
    """Move the origin to the anchor's centre, where float32 still resolves a tiny box's IoU."""
    x, y = 0.5 * (anchor[0] + anchor[2]), 0.5 * (anchor[1] + anchor[3])
    return box[0] - x, box[1] - y, box[2] - x, box[3] - y


@triton.jit
def _within_bins(target: Block, bins: Block) -> Block:
    return tl.minimum(tl.maximum(target, 0.0), (bins - 1).to(tl.float32) - MARGIN)


@triton.jit
def side_error(
    tile: Blocks, summary: Blocks, target: Block, fraction: Block, SIDE: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    """Return the distribution focal loss or, with no bins, L1 in units of which each is `fraction`."""
    rows, stride, bins, positive = tile
    peak, log_sum, distance = summary
    if WIDTH == 1:
        error = tl.abs(distance - target) * fraction
    else:
        target = _within_bins(target, bins)
        lower = rows + (SIDE * bins + target.to(tl.int32)) * stride
        share = target - tl.floor(target)
        below = tl.load(lower, positive, 0)
        above = tl.load(lower + stride, positive, 0)
        error = (1 - share) * (peak - below.to(tl.float32)) + share * (peak - above.to(tl.float32)) + log_sum
    return error


@triton.jit
def write_side(
    tile: Blocks,
    summary: Blocks,
    target: Block,
    fraction: Block,
    upstream: Blocks,
    output: Blocks,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
) -> None:
    """Write a side's gradient, given those of its distance and of its `side_error`."""
    rows, stride, bins, positive = tile
    peak, log_sum, distance = summary
    by_distance, by_error = upstream
    output_rows, output_stride, present = output
    if WIDTH == 1:
        sign = tl.where(distance > target, 1.0, tl.where(distance < target, -1.0, 0.0))
        gradient = by_distance + by_error * sign * fraction
        tl.store(output_rows + SIDE * output_stride, tl.where(positive, gradient, 0.0), present)
    else:
        target = _within_bins(target, bins)
        for start in range(0, bins, WIDTH):
            value = column_block(start, WIDTH, AXIS)
            column = SIDE * bins + value
            logit = tl.load(rows + column * stride, positive & (value < bins), 0).to(tl.float32)
            probability = tl.exp(logit - peak - log_sum)
            share = tl.maximum(1 - tl.abs(target - value), 0.0)
            gradient = by_distance * probability * (value - distance) + by_error * (probability - share)
            tl.store(
                output_rows + column * output_stride,
                tl.where(positive, gradient, 0.0),
                present & (value < bins),
            )
