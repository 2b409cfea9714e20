"""Combines the class loss and the distance losses, and adds up all three terms in one launch."""

from typing import Any

import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.distances import distance_loss_backward, distance_sums
from anchorkit.kernels.gpu.focal import FocalTerm, focal_gradients, focal_sums
from anchorkit.kernels.gpu.launch import Pointer, kernel, launch
from anchorkit.kernels.gpu.quality import PLAIN_BCE
from anchorkit.kernels.gpu.scaled import total_of
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets


def yolov8_loss(
    maps: Maps,
    weights: list[float],
    total: Tensor,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    *settings: Any,
    draft: Draft | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.yolov8_loss` with Triton."""
    levels = len(maps) // 2
    class_gain, *gains = (float(weight) * matched.shape[0] for weight in weights)
    term = FocalTerm(matched, quality, targets, *PLAIN_BCE, None, class_gain, total)
    classes = focal_sums(maps[:levels], term, draft)
    misses, errors = distance_sums(maps[levels:], matched, quality, grid, targets, *settings)
    terms = classes.new_empty(()), classes.new_empty(()), classes.new_empty(())
    launch(_add_up_terms, 1, classes, classes.numel(), misses, errors, misses.numel(), *gains, total, *terms)
    return terms


def yolov8_loss_backward(
    by_classes: Tensor,
    by_misses: Tensor,
    by_errors: Tensor,
    maps: Maps,
    weights: list[float],
    total: Tensor,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    *settings: Any,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `yolov8_loss` with respect to its maps."""
    levels = len(maps) // 2
    class_gain, box_gain, distance_gain = (float(weight) * matched.shape[0] for weight in weights)
    term = FocalTerm(matched, quality, targets, *PLAIN_BCE, None, class_gain, total)
    gains = box_gain, distance_gain
    regression: tuple[Any, ...] = matched, quality, grid, targets, *settings, gains, total
    return [
        *focal_gradients(by_classes, maps[:levels], term, written),
        *distance_loss_backward(by_misses, by_errors, maps[levels:], *regression),
    ]


@kernel
def _add_up_terms(
    classes: Pointer,
    class_count: int,
    misses: Pointer,
    errors: Pointer,
    box_count: int,
    box_gain: float,
    distance_gain: float,
    total: Pointer,
    class_term: Pointer,
    box_term: Pointer,
    distance_term: Pointer,
) -> None:
    divisor = tl.maximum(tl.load(total), 1.0)
    tl.store(class_term, total_of(classes, class_count))
    tl.store(box_term, total_of(misses, box_count) * box_gain / divisor)
    tl.store(distance_term, total_of(errors, box_count) * distance_gain / divisor)
