"""Operators that read a head's outputs in training. All compute in float32, whatever the head's dtype."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.grid import Anchors, GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, IoUKind, overlap
from anchorkit.geometry.points import DistanceCoder
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import IGNORED, Maps, Targets


def focal_loss(logits: Maps, matched: Tensor, targets: Targets, alpha: float, gamma: float) -> Tensor:
    """Return (B,): αₜ (1 − pₜ)^γ · BCE, summed over the classes of the anchors that are not ignored.

    A negative `alpha` weighs both targets by 1. Ignored anchors add nothing even where their logits are NaN.
    """
    scores = flatten(logits)
    counted = (matched != IGNORED)[..., None]
    is_target = functional.one_hot(_classes(matched, targets), scores.shape[-1] + 1)[..., 1:].bool()
    error = torch.where(is_target, -scores, scores).masked_fill(~counted, 0)  # the logit of 1 − pₜ
    loss = -functional.logsigmoid(-error)
    if gamma:
        loss = loss * (gamma * functional.logsigmoid(error)).exp()
    if alpha >= 0:
        loss = loss * torch.where(is_target, alpha, 1 - alpha)
    return (loss * counted).sum(dim=(1, 2))


def softmax_loss(logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
    """Return (B,): cross-entropy summed over the anchors that are not ignored. Background is column 0."""
    counted = matched != IGNORED
    scores = flatten(logits).masked_fill(~counted[..., None], 0)
    loss = -scores.log_softmax(dim=-1).gather(2, _classes(matched, targets)[..., None])
    return (loss[..., 0] * counted).sum(dim=1)


def background_loss(logits: Maps) -> Tensor:
    """Return (B, A): each anchor's cross-entropy if it were background. It has no gradient."""
    return -flatten(logits).detach().log_softmax(dim=-1)[..., 0]


def box_loss(
    deltas: Maps,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    weights: list[float],
    cap: float,
    kind: str,
    beta: float,
) -> Tensor:
    """Return (B,): the regression loss summed over positives, under `DeltaCoder(weights, cap)`.

    `kind` is "smooth-l1", on the four deltas with `beta` (0 for L1), or a kind of IoU, for 1 − IoU of the
    decoded box.
    """
    coder = DeltaCoder((weights[0], weights[1], weights[2], weights[3]), cap)
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    predicted, anchors = flatten(deltas)[images, positives], anchor_boxes(grid)[positives]
    boxes = targets.boxes[targets.offsets[images] + matched[images, positives]]
    if kind == "smooth-l1":
        wanted = coder.encode(boxes, anchors)
        loss = functional.smooth_l1_loss(predicted, wanted, beta=beta, reduction="none").sum(dim=1)
    else:
        loss = 1 - overlap(coder.decode(predicted, anchors), boxes, cast(IoUKind, kind), LOSS_EPSILON)
    return loss.new_zeros(len(matched)).index_add(0, images, loss)


def loss_scales(
    matched: Tensor,
    running: Tensor | None,
    rate: float,
    per_image: bool,
    class_weight: float,
    box_weight: float,
) -> tuple[Tensor, Tensor]:
    """Return the (2, B) factors on each image's class sum and box sum, and the () count behind them.

    The count is of the batch's positives, and at least 1. Given the () `running` count, it is that one, moved
    towards the batch's by the share `rate`. Each weight is divided by it or, if `per_image`, by B times the
    image's own positives, which also count as at least 1.
    """
    positives = (matched >= 0).sum(dim=1)
    count = positives.sum().clamp(min=1).float()
    count = count if running is None else running.lerp(count, rate)
    divisors = positives.clamp(min=1).float() * len(matched) if per_image else count.expand(len(matched))
    return torch.stack([class_weight / divisors, box_weight / divisors]), count


def focal_box_loss(
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    alpha: float,
    gamma: float,
    weights: list[float],
    cap: float,
    kind: str,
    beta: float,
) -> tuple[Tensor, Tensor]:
    """Return two () sums over the images: of `focal_loss` and of `box_loss`, times their (2, B) `scales`.

    `maps` are the logits' and then the deltas'.
    """
    levels = len(maps) // 2
    classes = focal_loss(maps[:levels], matched, targets, alpha, gamma)
    boxes = box_loss(maps[levels:], matched, grid, targets, weights, cap, kind, beta)
    return (classes * scales[0]).sum(), (boxes * scales[1]).sum()


def quality_loss(logits: Maps, matched: Tensor, quality: Tensor, targets: Targets) -> Tensor:
    """Return (B,): BCE, summed over the classes of the anchors that are not ignored.

    A positive's target is its `quality`, (B, A) contiguous float32, for its box's class. All others are 0.
    Ignored anchors add nothing even where their logits are NaN.
    """
    counted = (matched != IGNORED)[..., None]
    scores = flatten(logits).masked_fill(~counted, 0)
    is_target = functional.one_hot(_classes(matched, targets), scores.shape[-1] + 1)[..., 1:].bool()
    wanted = torch.where(is_target, quality[..., None], 0)
    loss = -functional.logsigmoid(-scores) - wanted * scores  # PyTorch's BCE rounds away a background's 1e-5
    return (loss * counted).sum(dim=(1, 2))


def distance_loss(
    deltas: Maps,
    matched: Tensor,
    weights: Tensor | None,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    """Return two (B,) sums over positives, under a `DistanceCoder` whose maps have 4 · bins columns.

    The first is of 1 − IoU, of the given `kind`, for the decoded box, whose sides may be negative. The second
    is of the coder's `distance_loss`, for an input of `height` × `width` pixels.

    Args:
        weights: (B, A) contiguous float32, on each positive's two terms. None weighs them all by 1.
    """
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    predicted, anchors = flatten(deltas)[images, positives], anchor_boxes(grid)[positives]
    coder = DistanceCoder(predicted.shape[1] // 4)
    # Near the origin, float32 still resolves the IoU of a tiny box at the far side of the image.
    origin = (0.5 * (anchors[:, :2] + anchors[:, 2:])).repeat(1, 2)
    boxes = targets.boxes[targets.offsets[images] + matched[images, positives]] - origin
    local = Anchors.plain(anchors - origin)

    misses = 1 - overlap(coder.decode(predicted, local), boxes, cast(IoUKind, kind), LOSS_EPSILON)
    errors = coder.distance_loss(predicted, boxes, local, (height, width))
    weight = 1 if weights is None else weights[images, positives]
    sums = predicted.new_zeros(len(matched))
    return sums.index_add(0, images, misses * weight), sums.index_add(0, images, errors * weight)


def gather_rows(maps: Maps, images: Tensor, anchors: Tensor, column: int) -> tuple[Tensor, Tensor]:
    """Read some anchors' outputs, and one output of every anchor, so that both share one gradient tensor.

    Args:
        images, anchors: (P,) int64, contiguous. They may repeat. Anchor -1 reads zeros.
        column: which of the K outputs to read for every anchor, or -1 for none.

    Returns:
        (P, K) float32, and (B, A) float32 or (B, 0).
    """
    outputs = flatten(maps)
    rows = outputs[images, anchors].masked_fill(anchors[:, None] < 0, 0)
    return rows, outputs[..., column] if column >= 0 else outputs[:, :0, 0]


def _classes(matched: Tensor, targets: Targets) -> Tensor:
    """Return (B, A) int64: 1 + the label for positives, and 0 for the rest."""
    with_background = functional.pad(targets.labels + 1, (0, 1))
    return with_background[torch.where(matched >= 0, targets.offsets[:-1, None] + matched, -1)]
