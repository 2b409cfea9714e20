"""Combines the focal loss, the box loss and their normaliser, as the GPU's operators do to save launches."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.focal import focal_loss, focal_loss_backward
from anchorkit.kernels.cpu.regression import box_loss, box_loss_backward
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets


def loss_scales(
    matched: Tensor,
    running: Tensor | None,
    rate: float,
    per_image: bool,
    class_weight: float,
    box_weight: float,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.loss_scales` with Numba."""
    positives = np.array([np.count_nonzero(image >= 0) for image in array(matched)])
    count = max(int(positives.sum()), 1)
    moved = count if running is None else float(running) + rate * (count - float(running))
    divisors = np.maximum(positives, 1) * len(matched) if per_image else np.full(len(matched), moved)
    scales = np.array([[class_weight], [box_weight]]) / divisors
    return torch.from_numpy(scales.astype(float32)), torch.from_numpy(np.array(moved, float32))


def focal_box_loss(
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    alpha: float,
    gamma: float,
    *regression: Any,
    draft: Draft | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.focal_box_loss` with Numba."""
    levels = len(maps) // 2
    classes = focal_loss(maps[:levels], matched, targets, alpha, gamma, scales[0], draft)
    boxes = box_loss(maps[levels:], matched, grid, targets, *regression)
    return classes.sum(), (boxes * scales[1]).sum()


def focal_box_loss_backward(
    by_classes: Tensor,
    by_boxes: Tensor,
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    alpha: float,
    gamma: float,
    *regression: Any,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `focal_box_loss` with respect to its maps."""
    levels = len(maps) // 2
    return [
        *focal_loss_backward(by_classes, maps[:levels], matched, targets, alpha, gamma, scales[0], written),
        *box_loss_backward(by_boxes * scales[1], maps[levels:], matched, grid, targets, *regression),
    ]
