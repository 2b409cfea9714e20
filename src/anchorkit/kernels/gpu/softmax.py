"""Computes the softmax cross-entropy without a tensor of probabilities."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile, load_matches, places
from anchorkit.kernels.types import Maps, Targets


def softmax_loss(logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
    """Compute `reference.softmax_loss` with Triton."""
    tiling = Tiling(logits)
    sums = tiling.new_sums()
    tiling.launch(
        _cross_entropy, *dense(matched, targets.labels, targets.offsets), sums, None, None, 0, exact=False
    )
    return sums.sum(dim=1)


def softmax_loss_backward(upstream: Tensor, logits: Maps, matched: Tensor, targets: Targets) -> Maps:
    """Return the gradients of `softmax_loss` with respect to its maps."""
    tiling = Tiling(logits)
    gradients = tiling.new_gradients()
    tiling.launch(
        _cross_entropy,
        *dense(matched, targets.labels, targets.offsets),
        *(gradients[0], places(gradients), upstream, upstream.stride(0)),
        exact=False,
    )
    return tiling.restore_dtypes(gradients)


def background_loss(logits: Maps) -> Tensor:
    """Compute `reference.background_loss` with Triton."""
    tiling = Tiling(logits)
    losses = logits[0].new_empty((tiling.batch_size, tiling.anchors), dtype=torch.float32)
    tiling.launch(_background, losses, exact=False)
    return losses


@kernel
def _cross_entropy(
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    matched: Pointer,
    labels: Pointer,
    offsets: Pointer,
    output: Pointer,
    output_table: Blocks,
    upstream: Pointer,
    upstream_stride: int,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's loss to `output` or, given `upstream`, its gradient."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    rows, stride = find_rows(logits, table, spot)
    counted, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    target = tl.load(labels + index, positive, -1).to(tl.int32) + 1
    peak, log_sum, _mean = summarise_softmax(rows, stride, counted, columns, WIDTH, AXIS)

    if upstream is None:
        chosen = tl.load(rows + target * stride, counted & (target < columns), 0).to(tl.float32)
        tl.store(output + tl.program_id(0), tl.sum(tl.where(counted, peak - chosen + log_sum, 0.0)))
    else:
        output_rows, output_stride = find_rows(output, output_table, spot)
        scale = tl.load(upstream + spot[0] * upstream_stride)
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            score = tl.load(rows + column * stride, counted & (column < columns), 0).to(tl.float32)
            slope = tl.exp(score - peak - log_sum) - tl.where(column == target, 1.0, 0.0)
            gradient = tl.where(counted, slope * scale, 0.0)
            tl.store(output_rows + column * output_stride, gradient, present & (column < columns))


@kernel
def _background(
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    losses: Pointer,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    rows, stride = find_rows(logits, table, spot)
    peak, log_sum, _mean = summarise_softmax(rows, stride, present, columns, WIDTH, AXIS)
    tl.store(
        losses + spot[0] * anchors + anchor,
        peak - tl.load(rows, present, 0).to(tl.float32) + log_sum,
        present,
    )


@triton.jit
def summarise_softmax(
    rows: Pointer, stride: Block, wanted: Block, columns: Block, WIDTH: tl.constexpr, AXIS: tl.constexpr
) -> Blocks:
    """Return each row's highest logit, log Σ exp(logit − highest), and the mean column under its softmax."""
    # The start is finite, so that a block of nothing but −inf adds 0 and not NaN.
    peak = tl.full(wanted.shape, -3.4028234e38, tl.float32)
    total = tl.full(wanted.shape, 0, tl.float32)
    moment = tl.full(wanted.shape, 0, tl.float32)
    for start in range(0, columns, WIDTH):
        column = column_block(start, WIDTH, AXIS)
        score = tl.load(rows + column * stride, wanted & (column < columns), float("-inf")).to(tl.float32)
        higher = tl.max(tl.where(score > peak, score, peak), AXIS, keep_dims=True)
        decay, weight = tl.exp(peak - higher), tl.exp(score - higher)
        total = total * decay + tl.sum(weight, AXIS, keep_dims=True)
        moment = moment * decay + tl.sum(weight * column, AXIS, keep_dims=True)
        peak = higher
    return peak, tl.log(total), tl.div_rn(moment, total)
