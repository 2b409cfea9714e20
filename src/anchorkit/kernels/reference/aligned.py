"""Task-aligned assignment, which reads the model's predictions.

This and SimOTA take `predicted`, (B, A, 4) contiguous float32 xyxy boxes, which need to be right only where
`mark_windows` is true. Both return `matched`, (B, A) int32, and each anchor's quality, (B, A) float32 and 0
for background. A score or an IoU that is NaN counts as 0. Neither has a gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, overlap
from anchorkit.kernels.reference.centres import in_windows
from anchorkit.kernels.reference.contests import owners, resolved, top_mask
from anchorkit.kernels.reference.dense import each_image, flatten
from anchorkit.kernels.types import ALIGNMENT_EPSILON, BACKGROUND, Maps, Targets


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
    """Give each box the `count` anchors of its windows that have the highest alignment above 0.

    Alignment is σ(the box's class)^`score_power` · IoU^`iou_power`, where IoU is the predicted box's, or with
    `complete` its CIoU from 0 up. An anchor that several boxes pick goes to the highest IoU among all boxes
    whose windows hold it. With `keep_best`, a box then keeps only its best-aligned anchor, if above 0.

    Quality is alignment, scaled so that a box's highest equals its highest IoU, both among those it keeps.
    """

    def measure(image: int, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        boxes = targets.boxes[span]
        iou = overlap(boxes[:, None], predicted[image], "ciou" if complete else "iou", LOSS_EPSILON)
        return boxes, in_windows(grid, windows[span]), iou

    return match_by_overlap(logits, targets, measure, count, score_power, iou_power, keep_best)


def match_by_overlap(
    logits: Maps,
    targets: Targets,
    measure: Callable[[int, slice], tuple[Tensor, Tensor, Tensor]],
    count: int,
    score_power: float,
    iou_power: float,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Do what `match_aligned` does, for any candidates and any kind of IoU.

    Args:
        measure: takes an image and its span of the targets. It returns the image's G boxes, their (G, A) bool
            candidates, and their (G, A) IoU with the predicted boxes.
    """
    scores = flatten(logits).detach().sigmoid().nan_to_num(0)
    matched = scores.new_full(scores.shape[:2], BACKGROUND, dtype=torch.int32)
    quality = scores.new_zeros(scores.shape[:2])
    for image, span in each_image(targets):
        boxes, held, iou = measure(image, span)
        labels = targets.labels[span]
        # PyTorch's arctangent and power round differently at the end of a tensor than in its middle. So a
        # duplicate box takes the values of its first copy, and the two tie exactly.
        same_box = (boxes[:, None] == boxes).all(dim=2)
        iou = iou.nan_to_num(0, 0, 0).clamp(min=0)[_first(same_box)]
        alignment = scores[image, :, labels].T ** score_power * iou**iou_power
        alignment = alignment[_first(same_box & (labels[:, None] == labels))] * held
        iou = iou * held

        picked = top_mask(alignment, count) & (alignment > 0)
        kept = resolved(picked, iou)
        if keep_best:
            kept &= top_mask(alignment * kept, 1) & (alignment > 0)

        alignment, iou = alignment * kept, iou * kept
        best_iou = iou.amax(dim=1, keepdim=True)
        best_alignment = alignment.amax(dim=1, keepdim=True)
        quality[image] = (alignment * best_iou / (best_alignment + ALIGNMENT_EPSILON)).amax(dim=0)
        matched[image] = owners(kept)
    return matched, quality


def _first(mask: Tensor) -> Tensor:
    """Return the index of each row's first true value."""
    return mask.int().argmax(dim=1)
