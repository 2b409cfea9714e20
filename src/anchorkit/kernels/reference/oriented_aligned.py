"""Task-aligned assignment of oriented boxes."""

from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.rotated import probiou
from anchorkit.kernels.reference.aligned import match_by_overlap
from anchorkit.kernels.reference.oriented_windows import in_outlines
from anchorkit.kernels.types import Maps, Targets


def match_oriented(
    logits: Maps,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    outlines: Tensor,
    count: int,
    score_power: float,
    iou_power: float,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Do what `match_aligned` does, by ProbIoU, among the anchors whose centres lie in each box's outline.

    Args:
        predicted: (B, A, 5) contiguous float32 oriented boxes, which need to be right only at those anchors.
    """
    oriented = targets.oriented_boxes
    assert oriented is not None

    def measure(image: int, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        boxes = oriented[span]
        held = in_outlines(grid, windows[span], outlines[span])
        return boxes, held, probiou(boxes[:, None], predicted[image])

    return match_by_overlap(logits, targets, measure, count, score_power, iou_power, keep_best)
