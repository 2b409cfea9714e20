"""Combines the class loss and the distance losses, as the GPU's operator does to save the host's time."""

from typing import Any

from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.distances import distance_loss, distance_loss_backward
from anchorkit.kernels.cpu.quality import quality_loss, quality_loss_backward
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets


def yolov8_loss(
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    *settings: Any,
    draft: Draft | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.yolov8_loss` with Numba."""
    levels = len(maps) // 2
    by_class, by_miss, by_error = scales.unbind()
    # The assigner has just read these deltas, and the logits would push them out of the cache.
    misses, errors = distance_loss(maps[levels:], matched, quality, grid, targets, *settings)
    classes = quality_loss(maps[:levels], matched, quality, targets, by_class, draft)
    return classes, misses.sum() * by_miss, errors.sum() * by_error


def yolov8_loss_backward(
    by_classes: Tensor,
    by_misses: Tensor,
    by_errors: Tensor,
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    *settings: Any,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `yolov8_loss` with respect to its maps."""
    levels = len(maps) // 2
    by_class, by_miss, by_error = scales.unbind()
    upstream = (by_misses * by_miss).expand(len(matched)), (by_errors * by_error).expand(len(matched))
    return [
        *quality_loss_backward(by_classes, maps[:levels], matched, quality, targets, by_class, written),
        *distance_loss_backward(*upstream, maps[levels:], matched, quality, grid, targets, *settings),
    ]
