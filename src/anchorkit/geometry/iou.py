"""Computes IoU, GIoU, DIoU and CIoU of upright boxes."""

import math
from typing import Literal

import torch
from torch import Tensor

from anchorkit.geometry.boxes import area

IoUKind = Literal["iou", "giou", "diou", "ciou"]

# The losses add this to their denominators, as torchvision's do. Matching adds nothing.
LOSS_EPSILON = 1e-7


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the (...) area that (..., 4) xyxy boxes share. They broadcast."""
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    return sides.relu()[..., 0] * sides.relu()[..., 1]


def overlap(first: Tensor, second: Tensor, kind: IoUKind = "iou", epsilon: float = 0.0) -> Tensor:
    """Return the (...) IoU of the given kind between (..., 4) xyxy boxes. They broadcast.

    Plain IoU uses the same order of operations as the frameworks, because that decides which matches tie.
    """
    shared = intersection(first, second)
    union = area(first) + area(second) - shared
    iou = shared / (union + epsilon)
    if kind == "iou":
        return iou
    if kind == "giou":
        hull = _hull_sides(first, second)
        hull_area = hull[..., 0] * hull[..., 1]
        return iou - (hull_area - union) / (hull_area + epsilon)
    diou = iou - centre_distance(first, second, epsilon)
    if kind == "diou":
        return diou
    aspect_gap = 4 / math.pi**2 * (_aspect_angle(first) - _aspect_angle(second)) ** 2
    trade_off = (aspect_gap / (1 - iou + aspect_gap + LOSS_EPSILON)).detach()
    return diou - trade_off * aspect_gap


def centre_distance(first: Tensor, second: Tensor, epsilon: float = 0.0) -> Tensor:
    """Return DIoU's (...) penalty: (distance between centres / the enclosing box's diagonal)²."""
    gap = 0.5 * (first[..., :2] + first[..., 2:]) - 0.5 * (second[..., :2] + second[..., 2:])
    return gap.square().sum(-1) / (_hull_sides(first, second).square().sum(-1) + epsilon)


def _hull_sides(first: Tensor, second: Tensor) -> Tensor:
    return torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])


def _aspect_angle(boxes: Tensor) -> Tensor:
    """Return atan(width / height), or 0 for a point. A head of plain distances can predict negative sides."""
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    sign = torch.where(height < 0, -1, 1)
    return torch.atan2(sign * width, sign * height)
