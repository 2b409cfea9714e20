"""Computes the box loss and its gradient. Only the positives' deltas are read."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import anchor_by_index, centre_and_sides, load_box
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.overlap import overlap_and_slopes
from anchorkit.kernels.gpu.tiles import Tiling, find_rows, find_tile, load_matches, places
from anchorkit.kernels.types import Maps, Targets

TILE = 256


def box_loss(deltas: Maps, *arguments: Any) -> Tensor:
    """Compute `reference.box_loss` with Triton."""
    return box_sums(deltas, None, *arguments).sum(dim=1)


def box_loss_backward(upstream: Tensor, deltas: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `box_loss` with respect to its maps."""
    return box_gradients(upstream, deltas, None, *arguments)


def box_sums(deltas: Maps, *arguments: Any) -> Tensor:
    """Return each tile's loss, (B, tiles). The `arguments` start with (B,) factors on the images, or None."""
    tiling = Tiling(deltas, TILE, widest=1)
    sums = tiling.new_sums()
    _launch(tiling, (sums, None, None, 0), *arguments)
    return sums


def box_gradients(upstream: Tensor, deltas: Maps, *arguments: Any) -> Maps:
    """Return the deltas' gradients. The `arguments` are those of `box_sums`."""
    tiling = Tiling(deltas, TILE, widest=1)
    gradients = tiling.new_gradients()
    _launch(tiling, (gradients[0], places(gradients), upstream, upstream.stride(0)), *arguments)
    return tiling.restore_dtypes(gradients)


def _launch(
    tiling: Tiling,
    output: tuple[object, ...],
    scales: Tensor | None,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    weights: list[float],
    cap: float,
    kind: str,
    beta: float,
) -> None:
    tiling.launch(
        _regress,
        *dense(matched, targets.boxes, targets.offsets, grid.edges, grid.layout),
        *(grid.num_levels, tuple(map(float, weights)), cap, beta, scales, *output),
        KIND=kind,
        num_warps=8,
    )


@kernel
def _regress(
    deltas: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    matched: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    weights: Blocks,
    cap: float,
    beta: float,
    scales: Pointer,
    output: Pointer,
    output_table: Blocks,
    upstream: Pointer,
    upstream_stride: int,
    KIND: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's loss to `output` or, given `upstream`, its gradient."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    _, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    loss = tl.full(anchor.shape, 0, tl.float32)
    slopes = loss, loss, loss, loss
    if tl.max(positive.to(tl.int32)) > 0:
        rows, stride = find_rows(deltas, table, spot)
        predicted = (
            tl.load(rows, positive, 0).to(tl.float32),
            tl.load(rows + stride, positive, 0).to(tl.float32),
            tl.load(rows + 2 * stride, positive, 0).to(tl.float32),
            tl.load(rows + 3 * stride, positive, 0).to(tl.float32),
        )
        prior = centre_and_sides(anchor_by_index(edges, layout, levels, tl.where(positive, anchor, 0)))
        box = load_box(boxes, index, positive)
        if KIND == "smooth-l1":
            loss, slopes = _delta_loss(predicted, prior, centre_and_sides(box), weights, beta)
        else:
            loss, slopes = _overlap_loss(predicted, prior, box, weights, cap, KIND)

    factor = 1.0 if scales is None else tl.load(scales + spot[0])
    if upstream is None:
        tl.store(output + tl.program_id(0), tl.sum(tl.where(positive, loss, 0.0)) * factor)
    else:
        output_rows, output_stride = find_rows(output, output_table, spot)
        scale = tl.load(upstream + spot[0] * upstream_stride) * factor
        for column in tl.static_range(4):
            gradient = tl.where(positive, slopes[column] * scale, 0.0)
            tl.store(output_rows + output_stride * column, gradient, present)


@triton.jit
def _delta_loss(predicted: Blocks, prior: Blocks, box: Blocks, weights: Blocks, beta: Block) -> Blocks:
    x, by_x = _smooth_l1(predicted[0] - tl.div_rn(box[0] - prior[0], prior[2]) * weights[0], beta)
    y, by_y = _smooth_l1(predicted[1] - tl.div_rn(box[1] - prior[1], prior[3]) * weights[1], beta)
    width, by_width = _smooth_l1(predicted[2] - tl.log(tl.div_rn(box[2], prior[2])) * weights[2], beta)
    height, by_height = _smooth_l1(predicted[3] - tl.log(tl.div_rn(box[3], prior[3])) * weights[3], beta)
    return x + y + width + height, (by_x, by_y, by_width, by_height)


@triton.jit
def _smooth_l1(error: Block, beta: Block) -> Blocks:
    sign = tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, 0.0))
    slope = tl.where((tl.abs(error) >= beta) | (beta == 0), sign, tl.div_rn(error, beta))
    return tl.where(tl.abs(error) < beta, 0.5 * error * slope, tl.abs(error) - 0.5 * beta), slope


@triton.jit
def _overlap_loss(
    predicted: Blocks, prior: Blocks, box: Blocks, weights: Blocks, cap: Block, KIND: tl.constexpr
) -> Blocks:
    x = tl.div_rn(predicted[0], weights[0]) * prior[2] + prior[0]
    y = tl.div_rn(predicted[1], weights[1]) * prior[3] + prior[1]
    width, width_rate = _decode_side(predicted[2], prior[2], weights[2], cap)
    height, height_rate = _decode_side(predicted[3], prior[3], weights[3], cap)
    decoded = x - 0.5 * width, y - 0.5 * height, x + 0.5 * width, y + 0.5 * height
    overlap, by_x, by_y, by_width, by_height = overlap_and_slopes(decoded, box, KIND)
    return 1 - overlap, (
        -by_x * tl.div_rn(prior[2], weights[0]),
        -by_y * tl.div_rn(prior[3], weights[1]),
        -by_width * width_rate,
        -by_height * height_rate,
    )


@triton.jit
def _decode_side(delta: Block, anchor_side: Block, weight: Block, cap: Block) -> Blocks:
    """Return the decoded side, and its derivative by `delta`. NaN passes the cap."""
    log_scale = tl.div_rn(delta, weight)
    side = tl.exp(tl.where(log_scale > cap, cap, log_scale)) * anchor_side
    return side, tl.where(log_scale > cap, 0.0, tl.div_rn(side, weight))
