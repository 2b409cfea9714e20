"""Combines the class loss and the distance losses, and adds up all three terms in one launch."""

from typing import Any

import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.distances import distance_loss_backward, distance_sums
from anchorkit.kernels.gpu.focal import FocalTerm, focal_sums
from anchorkit.kernels.gpu.launch import Pointer, kernel, launch
from anchorkit.kernels.gpu.quality import PLAIN_BCE, quality_loss_backward
from anchorkit.kernels.gpu.scaled import total_of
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
    """Compute `reference.yolov8_loss` with Triton."""
    levels = len(maps) // 2
    classes = focal_sums(maps[:levels], FocalTerm(matched, quality, targets, *PLAIN_BCE, scales[0]), draft)
    misses, errors = distance_sums(maps[levels:], matched, quality, grid, targets, *settings)
    terms = classes.new_empty(()), classes.new_empty(()), classes.new_empty(())
    launch(_add_up_terms, 1, classes, classes.numel(), misses, errors, misses.numel(), scales, *terms)
    return terms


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


@kernel
def _add_up_terms(
    classes: Pointer,
    class_count: int,
    misses: Pointer,
    errors: Pointer,
    box_count: int,
    scales: Pointer,
    class_term: Pointer,
    box_term: Pointer,
    distance_term: Pointer,
) -> None:
    tl.store(class_term, total_of(classes, class_count))
    tl.store(box_term, total_of(misses, box_count) * tl.load(scales + 1))
    tl.store(distance_term, total_of(errors, box_count) * tl.load(scales + 2))
