"""Ignores the background anchors that already predict a box well, as YOLOv3 and v4 do."""

from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.dense import flatten
from anchorkit.kernels.reference.queries import best_boxes
from anchorkit.kernels.reference.yolo import cell_coder, every_anchor
from anchorkit.kernels.types import BACKGROUND, IGNORED, Maps, Targets
from anchorkit.kernels.yolo import CellCoding


def ignore_predicted(
    deltas: Maps,
    logits: Maps,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    coding: CellCoding,
    min_iou: float,
    min_score: float,
) -> Tensor:
    """Return a copy of `matched` (B, A) that ignores the background anchors that predict some box well.

    Such an anchor's decoded box has an IoU above `min_iou` with a usable box. Unless `min_score` is negative,
    it also gives some class a probability above that.
    """
    ignored = best_boxes(cell_coder(coding).decode(flatten(deltas), every_anchor(grid)), targets)[0] > min_iou
    if min_score >= 0:
        ignored &= flatten(logits).amax(dim=2).sigmoid() > min_score
    return matched.masked_fill(ignored & (matched == BACKGROUND), IGNORED)
