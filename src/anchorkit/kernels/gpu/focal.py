"""Computes the sigmoid focal loss and its gradient in one pass over the logits.

One compiled kernel serves the forward and the backward pass. Its job is an argument.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.tiles import (
    Tiling,
    column_block,
    factor_stride,
    find_rows,
    find_tile,
    load_matches,
    places,
)
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets

LOG2_E = tl.constexpr(math.log2(math.e))
SUM = tl.constexpr(0)  # the loss alone
DRAFT = tl.constexpr(1)  # the loss, and the gradient for a guess
DIFFERENTIATE = tl.constexpr(2)  # the gradient alone
AMEND = tl.constexpr(3)  # the gradient, only of the images for which the guess was wrong


class FocalTerm(NamedTuple):
    """What the kernel needs besides the logits. With a `quality`, `gamma` must be 0."""

    matched: Tensor
    quality: Tensor | None
    targets: Targets
    alpha: float
    gamma: float
    scales: Tensor | None  # (B,) or (): factors on the images
    gain: float = 1.0
    divisor: Tensor | None = None  # (): divides the loss, if it is above 1


def focal_loss(
    logits: Maps,
    matched: Tensor,
    targets: Targets,
    alpha: float,
    gamma: float,
    scales: Tensor | None,
    draft: Draft | None = None,
) -> Tensor:
    """Compute `reference.focal_loss` with Triton."""
    term = FocalTerm(matched, None, targets, alpha, gamma, scales)
    return focal_sums(logits, term, None if scales is None else draft).sum(dim=1)


def focal_loss_backward(
    upstream: Tensor,
    logits: Maps,
    matched: Tensor,
    targets: Targets,
    alpha: float,
    gamma: float,
    scales: Tensor | None,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `focal_loss` with respect to its maps."""
    return focal_gradients(upstream, logits, FocalTerm(matched, None, targets, alpha, gamma, scales), written)


def focal_sums(logits: Maps, term: FocalTerm, draft: Draft | None) -> Tensor:
    """Return each tile's loss, (B, tiles), and write the draft if there is one."""
    tiling = Tiling(logits)
    sums = tiling.new_sums()
    # An argument that a job does not use gets any tensor of its type, so that nothing more is compiled.
    if draft is None:
        _launch(tiling, term, SUM, sums, tiling.maps, sums, 0, sums)
    else:
        written = Written(tiling.new_gradients(), sums.new_empty(()))
        _launch(tiling, term, DRAFT, sums, written.gradients, draft.guess, 0, written.upstream)
        draft.written = written
    return sums


def focal_gradients(upstream: Tensor, logits: Maps, term: FocalTerm, written: Written | None) -> Maps:
    """Return the logits' gradients, for a (B,) or () `upstream`."""
    tiling = Tiling(logits)
    gradients, guess = written or (tiling.new_gradients(), upstream)
    job = AMEND if written else DIFFERENTIATE
    _launch(tiling, term, job, upstream, gradients, upstream, factor_stride(upstream), guess)
    return tiling.restore_dtypes(gradients)


def _launch(
    tiling: Tiling, term: FocalTerm, job: tl.constexpr, sums: Tensor, gradients: Maps, *upstream: Tensor | int
) -> None:
    on_one, on_zero = (term.alpha, 1.0 - term.alpha) if term.alpha >= 0 else (1.0, 1.0)
    tiling.launch(
        _focal,
        *dense(term.matched, term.quality, term.targets.labels, term.targets.offsets),
        *(on_one * term.gain, on_zero * term.gain, term.gamma),
        *(term.scales, factor_stride(term.scales), term.divisor),
        *(job.value, sums, gradients[0], places(gradients), *upstream),
        POWER={0.0: "none", 2.0: "square"}.get(term.gamma, "any"),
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
    scales_stride: int,
    divisor: Pointer,
    job: int,
    sums: Pointer,
    gradients: Pointer,
    gradient_table: Blocks,
    upstream: Pointer,
    upstream_stride: int,
    guess: Pointer,
    POWER: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Do the `job` for one tile. `DRAFT` copies `upstream` to `guess`, and `AMEND` compares the two."""
    given = tl.load(upstream + tl.program_id(0) // tiles * upstream_stride, job != SUM, 0.0)
    tl.store(guess, given, (job == DRAFT) & (tl.program_id(0) == 0))
    if (job != AMEND) | (given != tl.load(guess, job == AMEND, 0.0)):
        spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
        rows, stride = find_rows(logits, table, spot)
        output_rows, output_stride = find_rows(gradients, gradient_table, spot)
        counted, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
        label = tl.load(labels + index, positive, -1).to(tl.int32)
        if quality is not None:
            shortfall = 1 - tl.load(quality + spot[0] * anchors + anchor, positive, 1)
        factor = 1.0 if scales is None else tl.load(scales + spot[0] * scales_stride)
        if divisor is not None:
            factor = tl.div_rn(factor, tl.maximum(tl.load(divisor), 1.0))
        scale = tl.where(counted, given * factor, 0.0)
        writes = present & (job != SUM)

        total = tl.full((anchor + column_block(0, WIDTH, AXIS)).shape, 0, tl.float32)
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            # A masked logit reads as a perfect prediction, whose loss and gradient are 0.
            score = tl.load(rows + column * stride, counted & (column < columns), float("-inf"))
            score = score.to(tl.float32)
            is_target = column == label
            loss, slope = _loss_and_slope(tl.where(is_target, -score, score), gamma, POWER)
            if quality is not None:
                loss += tl.where(is_target, shortfall * score, 0.0)
                slope -= tl.where(is_target, shortfall, 0.0)
            total += loss * tl.where(is_target, target_weight, other_weight)
            gradient = slope * tl.where(is_target, -target_weight, other_weight) * scale
            tl.store(output_rows + column * output_stride, gradient, writes & (column < columns))
        tl.store(sums + tl.program_id(0), tl.sum(total) * factor, job <= DRAFT)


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
