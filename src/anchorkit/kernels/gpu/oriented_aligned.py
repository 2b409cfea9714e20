"""Task-aligned assignment of oriented boxes, on the kernels of `aligned`."""

from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.aligned import match_by_overlap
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
    """Compute `reference.match_oriented` with Triton."""
    powers = float(score_power), float(iou_power)
    return match_by_overlap(
        logits, predicted, grid, targets, windows, outlines, count, powers, "probiou", keep_best
    )
