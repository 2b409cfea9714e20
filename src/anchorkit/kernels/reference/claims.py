"""Gives each box one anchor of its own."""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.dense import indices, iou_matrices
from anchorkit.kernels.types import Targets


def claim_anchors(
    matched: Tensor, grid: GridTables, targets: Targets, every_box: bool, min_iou: float
) -> Tensor:
    """Return a copy of `matched` (B, A) in which boxes have claimed one anchor each.

    The pair of a free box and a free anchor with the highest IoU is fixed, again and again, while that IoU is
    above `min_iou`. Ties go to the lowest anchor, then the lowest box. Unless `every_box`, a box that already
    has positives is not free, and neither is its positive of highest IoU.
    """
    matched = matched.clone()
    for image, _, iou in iou_matrices(grid, targets):
        boxes = indices(len(iou), iou)
        if not every_box:
            owned = matched[image] == boxes[:, None]
            settled = owned.any(dim=1).nonzero()[:, 0]
            _withdraw(iou, settled, torch.where(owned, iou, -1).argmax(dim=1)[settled])
        # No pair can displace a box and an anchor that are each other's best, so all such are fixed at once.
        while True:
            highest, wanted = iou.max(dim=1)
            mutual = ((highest > min_iou) & (iou[:, wanted].argmax(dim=0) == boxes)).nonzero()[:, 0]
            if not len(mutual):
                break
            matched[image, wanted[mutual]] = boxes[mutual]
            _withdraw(iou, mutual, wanted[mutual])
    return matched


def _withdraw(iou: Tensor, boxes: Tensor, anchors: Tensor) -> None:
    """Clear some boxes' rows and some anchors' columns of the (G, A) `iou`."""
    iou.index_fill_(0, boxes, 0).index_fill_(1, anchors, 0)
