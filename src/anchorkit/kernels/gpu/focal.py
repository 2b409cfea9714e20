"""Computes the sigmoid focal loss in one pass over the logits, and its gradient in another."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile, load_matches, places
from anchorkit.kernels.types import Maps, Targets

LOG2_E = tl.constexpr(math.log2(math.e))


def focal_loss(logits: Maps, matched: Tensor, targets: Targets, alpha: float, gamma: float) -> Tensor:
    """Compute `reference.focal_loss` with Triton."""
    return focal_sums(logits, None, matched, None, targets, alpha, gamma).sum(dim=1)


def focal_loss_backward(
    upstream: Tensor, logits: Maps, matched: Tensor, targets: Targets, alpha: float, gamma: float
) -> Maps:
    """Return the gradients of `focal_loss` with respect to its maps."""
    return focal_gradients(upstream, logits, None, matched, None, targets, alpha, gamma)


def focal_sums(logits: Maps, *arguments: Any) -> Tensor:
    """Return each tile's loss, (B, tiles). The `arguments` start with (B,) factors on the images, or None."""
    tiling = Tiling(logits)
    sums = tiling.new_sums()
    _launch(tiling, (sums, None, None, 0), *arguments)
    return sums


def focal_gradients(upstream: Tensor, logits: Maps, *arguments: Any) -> Maps:
    """Return the logits' gradients. The `arguments` are those of `focal_sums`."""
    tiling = Tiling(logits)
    gradients = tiling.new_gradients()
    _launch(tiling, (gradients[0], places(gradients), upstream, upstream.stride(0)), *arguments)
    return tiling.restore_dtypes(gradients)


def _launch(
    tiling: Tiling,
    output: tuple[object, ...],
    scales: Tensor | None,
    matched: Tensor,
    quality: Tensor | None,
    targets: Targets,
    alpha: float,
    gamma: float,
) -> None:
    weights = (alpha, 1.0 - alpha) if alpha >= 0 else (1.0, 1.0)
    tiling.launch(
        _focal,
        *dense(matched, quality, targets.labels, targets.offsets),
        *(*weights, gamma, scales, *output),
        POWER={0.0: "none", 2.0: "square"}.get(gamma, "any"),
        exact=False,
    )


@kernel
def _focal(
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    matched: Pointer,
    quality: Pointer,
    labels: Pointer,
    offsets: Pointer,
    target_weight: float,
    other_weight: float,
    gamma: float,
    scales: Pointer,
    output: Pointer,
    output_table: Blocks,
    upstream: Pointer,
    upstream_stride: int,
    POWER: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's loss to `output` or, given `upstream`, its gradient."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    rows, stride = find_rows(logits, table, spot)
    counted, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    label = tl.load(labels + index, positive, -1).to(tl.int32)
    if quality is not None:
        shortfall = 1 - tl.load(quality + spot[0] * anchors + anchor, positive, 1)
    factor = 1.0 if scales is None else tl.load(scales + spot[0])
    if upstream is not None:
        output_rows, output_stride = find_rows(output, output_table, spot)
        scale = tl.where(counted, tl.load(upstream + spot[0] * upstream_stride) * factor, 0.0)

    total = tl.full((anchor + column_block(0, WIDTH, AXIS)).shape, 0, tl.float32)
    for start in range(0, columns, WIDTH):
        column = column_block(start, WIDTH, AXIS)
        # A masked logit reads as a perfect prediction, whose loss and gradient are 0.
        score = tl.load(rows + column * stride, counted & (column < columns), float("-inf")).to(tl.float32)
        is_target = column == label
        loss, slope = _loss_and_slope(tl.where(is_target, -score, score), gamma, POWER)
        if quality is not None:
            loss += tl.where(is_target, shortfall * score, 0.0)
            slope -= tl.where(is_target, shortfall, 0.0)
        if upstream is None:
            total += loss * tl.where(is_target, target_weight, other_weight)
        else:
            gradient = slope * tl.where(is_target, -target_weight, other_weight) * scale
            tl.store(output_rows + column * output_stride, gradient, present & (column < columns))
    if upstream is None:
        tl.store(output + tl.program_id(0), tl.sum(total) * factor)


@triton.jit
def _loss_and_slope(error: Block, gamma: Block, POWER: tl.constexpr) -> Blocks:
    """Return σ(error)^γ · softplus(error), and its derivative."""
    # `exp2` and `rsqrt` are one instruction each, where `exp` and a division are four.
    small = tl.exp2(tl.abs(error) * -LOG2_E)
    tail = log1p(small)
    entropy = tl.maximum(error, 0.0) + tail
    root = tl.rsqrt(1 + small)
    likelier = root * root
    wrong = tl.where(error >= 0, likelier, small * likelier)
    if POWER == "none":
        loss, slope = entropy, wrong
    else:
        focus = wrong * wrong if POWER == "square" else tl.exp(gamma * (tl.minimum(error, 0.0) - tail))
        right = tl.where(error >= 0, small * likelier, likelier)
        loss, slope = focus * entropy, focus * (wrong + gamma * right * entropy)
    return loss, slope


@triton.jit
def log1p(x: Block) -> Block:
    """Return log(1 + x) for x in [0, 1], by a Chebyshev fit that is within 4e-8 of it in relative terms.

    `tl.log(1 + x)` takes more instructions, and rounds away the small x of nearly every background logit.
    """
    series = ((0.00512610212 * x - 0.0290740646) * x + 0.0775160866) * x - 0.136022476
    series = ((series * x + 0.190768807) * x - 0.24835399) * x + 0.333181217
    return ((series * x - 0.49999445) * x + 0.999999966) * x
