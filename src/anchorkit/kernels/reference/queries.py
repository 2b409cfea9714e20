"""Matches boxes that lie on no grid, such as proposals."""

import torch
from torch import Tensor

from anchorkit.geometry.iou import overlap
from anchorkit.kernels.reference.dense import each_image
from anchorkit.kernels.types import Targets


def best_boxes(queries: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Match boxes that lie on no grid: (B, R, 4) contiguous float32 xyxy predictions or proposals.

    Returns each query's highest IoU with a usable box of its image, (B, R) float32, and that box's index in
    the image, (B, R) int32; 0 and -1 where it overlaps none. A query that is not finite overlaps nothing.
    """
    best = queries.new_zeros(queries.shape[:2])
    index = torch.zeros_like(best, dtype=torch.int32)
    for image, span in each_image(targets):
        iou = overlap(targets.boxes[span, None], queries[image]).nan_to_num(0) * targets.usable[span, None]
        best[image], index[image] = iou.max(dim=0)
    return best, index.masked_fill(best == 0, -1)
