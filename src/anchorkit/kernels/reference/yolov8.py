"""All the terms of YOLOv8 and later as one operator, which saves a GPU's host time."""

from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.distances import distance_loss
from anchorkit.kernels.reference.quality import quality_loss
from anchorkit.kernels.types import Maps, Targets


def yolov8_loss(
    maps: Maps,
    weights: list[float],
    total: Tensor,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return three () terms: `quality_loss` and the two sums of `distance_loss`, normalised.

    Each is multiplied by its own of the three `weights` and by the batch size, and divided by the () `total`
    quality, which counts as at least 1. `maps` are the logits' and then the deltas'.
    """
    levels = len(maps) // 2
    scales = [weight * len(matched) / total.clamp(min=1) for weight in weights]
    classes = quality_loss(maps[:levels], matched, quality, targets, scales[0])
    misses, errors = distance_loss(maps[levels:], matched, quality, grid, targets, kind, height, width)
    return classes, misses.sum() * scales[1], errors.sum() * scales[2]
