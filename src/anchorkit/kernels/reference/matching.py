"""Matches anchors to boxes by IoU thresholds."""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.dense import indices, iou_matrices
from anchorkit.kernels.types import BACKGROUND, IGNORED, Targets


def match_iou(
    grid: GridTables, targets: Targets, low: float, high: float, promotion: str, min_iou: float
) -> Tensor:
    """Return `matched`, (B, A) int32: each anchor's best box at IoU ≥ `high`, else ignored at ≥ `low` > 0.

    A box whose highest IoU is above 0 and at least `min_iou` then promotes the anchors that reach it:

    - "ties": all of them, and each goes to its own best box, which may be another.
    - "claim-ties": all of them, and they go to this box. Later boxes overwrite earlier ones.
    - "claim-first": the first of them, likewise.
    - "none": none.

    Thresholds are compared in float32.
    """
    matched = targets.boxes.new_full((targets.batch_size, grid.num_anchors), BACKGROUND, dtype=torch.int32)
    for image, _, iou in iou_matrices(grid, targets):
        anchor_iou, anchor_box = iou.max(dim=0)
        row = torch.where(anchor_iou >= high, anchor_box, torch.where(anchor_iou >= low, IGNORED, BACKGROUND))
        if promotion != "none":
            highest, first = iou.max(dim=1, keepdim=True)
            reaching = indices(iou.shape[1], iou) == first if promotion == "claim-first" else iou == highest
            promoted = reaching & (highest > 0) & (highest >= min_iou)
            last_box = torch.where(promoted, indices(len(iou), iou)[:, None], -1).amax(dim=0)
            row = torch.where(last_box >= 0, anchor_box if promotion == "ties" else last_box, row)
        matched[image] = row
    return matched


def best_anchors(grid: GridTables, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU, (N,) float32, and that anchor, (N,) int64; 0 and -1 for none."""
    best = targets.boxes.new_zeros(len(targets.boxes))
    anchor = torch.zeros_like(targets.labels)
    for _, span, iou in iou_matrices(grid, targets):
        best[span], anchor[span] = iou.max(dim=1)
    return best, anchor.masked_fill(best == 0, -1)
