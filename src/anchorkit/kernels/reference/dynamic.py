"""Assignment that reads predictions. Ties go to the lowest index.

Both rules take `predicted`, (B, A, 4) contiguous float32 xyxy boxes, which need to be right only where
`mark_windows` is true. Both return `matched`, (B, A) int32, and each anchor's quality, (B, A) float32 and 0
for background. A score or an IoU that is NaN counts as 0. Nothing here has a gradient.
"""

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.grid import Anchors, GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, overlap
from anchorkit.geometry.points import DistanceCoder
from anchorkit.kernels.reference.dense import anchor_boxes, each_image, flatten
from anchorkit.kernels.reference.windows import in_windows
from anchorkit.kernels.types import (
    ALIGNMENT_EPSILON,
    BACKGROUND,
    COST_IOU_EPSILON,
    OUTSIDER_COST,
    Maps,
    Targets,
)


def decode_distances(deltas: Maps, wanted: Tensor, grid: GridTables) -> Tensor:
    """Return (B, A, 4) float32: `DistanceCoder`'s boxes where `wanted`, (B, A) bool, and zeros elsewhere.

    The maps have 4 · bins columns.
    """
    outputs = flatten(deltas).detach()
    boxes = DistanceCoder(outputs.shape[2] // 4).decode(outputs, Anchors.plain(anchor_boxes(grid)))
    return boxes.masked_fill(~wanted[..., None], 0)


def match_aligned(
    logits: Maps,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    score_power: float,
    iou_power: float,
    complete: bool,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment: a box picks the `count` anchors of its windows that align best, if above 0.

    Alignment is σ(the box's class)^`score_power` · IoU^`iou_power`, where IoU is the predicted box's, or with
    `complete` its CIoU from 0 up. An anchor that several boxes pick goes to the highest IoU among all boxes
    whose windows hold it. With `keep_best`, a box then keeps only its best-aligned anchor, if above 0.

    Quality is alignment, scaled so that a box's highest equals its highest IoU, both among those it keeps.
    """
    scores = flatten(logits).detach().sigmoid().nan_to_num(0)
    matched = windows.new_full(scores.shape[:2], BACKGROUND)
    quality = scores.new_zeros(scores.shape[:2])
    for image, span in each_image(targets):
        held = in_windows(grid, windows[span])
        boxes, labels = targets.boxes[span], targets.labels[span]
        iou = overlap(boxes[:, None], predicted[image], "ciou" if complete else "iou", LOSS_EPSILON)
        # PyTorch's arctangent and power round differently at the end of a tensor than in its middle. So a
        # duplicate box takes the values of its first copy, and the two tie exactly.
        same_box = (boxes[:, None] == boxes).all(dim=2)
        iou = iou.nan_to_num(0, 0, 0).clamp(min=0)[_first(same_box)]
        alignment = scores[image, :, labels].T ** score_power * iou**iou_power
        alignment = alignment[_first(same_box & (labels[:, None] == labels))] * held
        iou = iou * held

        picked = _highest(alignment, count) & (alignment > 0)
        kept = _resolved(picked, iou)
        if keep_best:
            kept &= _highest(alignment * kept, 1) & (alignment > 0)

        alignment, iou = alignment * kept, iou * kept
        best_iou, best_alignment = iou.amax(dim=1, keepdim=True), alignment.amax(dim=1, keepdim=True)
        quality[image] = (alignment * best_iou / (best_alignment + ALIGNMENT_EPSILON)).amax(dim=0)
        matched[image] = _owners(kept)
    return matched, quality


def match_simota(
    logits: Maps,
    objectness: Tensor | None,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    iou_weight: float,
) -> tuple[Tensor, Tensor]:
    """SimOTA: a usable box picks its k cheapest anchors, among those in any box's windows.

    k is the sum of its `count` highest IoUs among them, added in float64, rounded down and at least 1. The
    cost is the BCE of all the classes, less `iou_weight` · ln IoU, plus `OUTSIDER_COST` outside the box's own
    windows. An anchor that several boxes pick goes to the cheapest of all boxes. Quality is the IoU.

    Args:
        objectness: (B, A) contiguous float32 logits. With them, a class's probability is
            √(σ(class) · σ(objectness)), and otherwise σ(class).
    """
    scores = flatten(logits).detach().sigmoid()
    if objectness is not None:
        scores = (scores * objectness.detach().sigmoid()[..., None]).sqrt()
    scores = scores.nan_to_num(0)
    as_absent, as_present = (
        functional.binary_cross_entropy(scores, torch.full_like(scores, target), reduction="none")
        for target in (0, 1)
    )
    class_costs = as_absent.sum(dim=2, keepdim=True) - as_absent + as_present  # (B, A, C), by the box's class

    matched = windows.new_full(scores.shape[:2], BACKGROUND)
    quality = scores.new_zeros(scores.shape[:2])
    for image, span in each_image(targets):
        held = in_windows(grid, windows[span])
        offered = held.any(dim=0) & targets.usable[span, None]
        iou = overlap(targets.boxes[span, None], predicted[image]).nan_to_num(0, 0, 0).clamp(min=0) * offered
        cost = class_costs[image, :, targets.labels[span]].T - iou_weight * (iou + COST_IOU_EPSILON).log()
        merit = torch.where(offered, -(cost + OUTSIDER_COST * ~held), -torch.inf)

        # MPS has no float64.
        wanted = (iou * _highest(iou, count)).cpu().double().sum(dim=1, keepdim=True).long().clamp(min=1)
        kept = _resolved(_highest(merit, wanted.to(iou.device)) & offered, merit)
        matched[image], quality[image] = _owners(kept), (iou * kept).amax(dim=0)
    return matched, quality


def _first(mask: Tensor) -> Tensor:
    """Return the index of each row's first true value."""
    return mask.int().argmax(dim=1)


def _highest(values: Tensor, count: int | Tensor) -> Tensor:
    """Return (G, A) bool: each row's `count` highest values."""
    return values.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < count


def _resolved(picked: Tensor, merit: Tensor) -> Tensor:
    """Return (G, A) bool: `picked`, but an anchor with several picks goes to the box of highest merit."""
    best = torch.arange(len(merit), device=merit.device)[:, None] == merit.argmax(dim=0)
    return torch.where(picked.sum(dim=0) > 1, best, picked)


def _owners(kept: Tensor) -> Tensor:
    return torch.where(kept.any(dim=0), kept.int().argmax(dim=0), BACKGROUND)
