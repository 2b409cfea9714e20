"""Ignores the anchors that lie in crowd regions."""

from torch import Tensor

from anchorkit.geometry.boxes import area
from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import intersection
from anchorkit.kernels.reference.dense import anchor_boxes, each_image
from anchorkit.kernels.types import BACKGROUND, CROWD, IGNORED, Targets


def ignore_crowds(matched: Tensor, grid: GridTables, targets: Targets) -> Tensor:
    """Return a copy of `matched` (B, A) that ignores background anchors more than half inside a crowd."""
    matched, anchors = matched.clone(), anchor_boxes(grid)
    for image, span in each_image(targets):
        crowds = targets.boxes[span][targets.roles[span] == CROWD]
        covered = (intersection(crowds[:, None], anchors) > 0.5 * area(anchors)).any(dim=0)
        matched[image].masked_fill_(covered & (matched[image] == BACKGROUND), IGNORED)
    return matched
