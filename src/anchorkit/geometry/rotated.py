"""Oriented boxes as tensors: (cx, cy, w, h, angle), in pixels and radians clockwise on the screen.

Every function broadcasts and is differentiable. `oriented` has the same geometry for NumPy.
"""

import torch
from torch import Tensor

from anchorkit.geometry import rotated_formulas as formulas


def corners(boxes: Tensor) -> Tensor:
    """Return the (..., 4, 2) x, y corners of (..., 5) boxes: clockwise, from the top left at angle 0."""
    return formulas.corners(torch, boxes)


def enclosing(boxes: Tensor) -> Tensor:
    """Return the (..., 4) xyxy boxes that enclose (..., 5) boxes."""
    return formulas.enclosing(torch, boxes)


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the (...) area that (..., 5) boxes share, in square pixels."""
    shared = formulas.intersection(torch, widened(first), widened(second))
    return shared.to(_result_type(first, second))


def exact_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (...) IoU of (..., 5) boxes. It is NaN if either is not finite, or neither has an area."""
    result_type = _result_type(first, second)
    first, second = widened(first), widened(second)
    shared = formulas.intersection(torch, first, second)
    iou = shared / (formulas.area(first) + formulas.area(second) - shared)
    finite = first.isfinite().all(dim=-1) & second.isfinite().all(dim=-1)
    return iou.where(finite, torch.nan).to(result_type)


def probiou(first: Tensor, second: Tensor, added_variance: float = 0.0) -> Tensor:
    """Return the (...) ProbIoU of (..., 5) boxes, with Ultralytics' epsilons: equal boxes score 0.9995.

    Each box is a Gaussian with variances w²/12 and h²/12 along its axes, and ProbIoU is 1 minus their
    Hellinger distance. `added_variance` is added to both variances, as Ultralytics' loss adds 0.01.
    """
    result_type = _result_type(first, second)
    return formulas.probiou(torch, first.to(result_type), second.to(result_type), added_variance)


def has_float64(device: torch.device) -> bool:
    """Tell whether a device can compute in float64. Apple's MPS cannot."""
    return device.type != "mps"


def widened(boxes: Tensor) -> Tensor:
    """Return boxes in float64, or in float32 on a device that has no more.

    In float32, rounding moves the end of a long thin box by a fair share of its width.
    """
    return boxes.double() if has_float64(boxes.device) else boxes.float()


def with_direction(boxes: Tensor) -> Tensor:
    """Return (n, 5) boxes as the kernels read them: (6, n) float64 cx, cy, w / 2, h / 2, cos and sin."""
    x, y, width, height, angle = boxes.double().unbind(1)
    return torch.stack([x, y, width / 2, height / 2, angle.cos(), angle.sin()])


def _result_type(first: Tensor, second: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(first.dtype, second.dtype), torch.float32)
