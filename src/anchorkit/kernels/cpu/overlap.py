"""The IoU, GIoU, DIoU and CIoU losses, with the derivatives that autograd gives for `overlap`."""

import math
from typing import Any

import numpy as np

from anchorkit.geometry.iou import LOSS_EPSILON
from anchorkit.kernels.cpu.compiler import inline
from anchorkit.kernels.cpu.floats import aspect_angle
from anchorkit.kernels.cpu.windows import Box

IOU, GIOU, DIOU, CIOU = range(4)
KINDS = {"iou": IOU, "giou": GIOU, "diou": DIOU, "ciou": CIOU}

Four = tuple[Any, Any, Any, Any]  # for x, y, width and height


@inline
def iou_loss_and_slopes(predicted: Box, box: Box, kind: int) -> tuple[float, Four]:
    """Return the loss, and its derivatives with respect to the predicted box's centre and sides."""
    left, top, right, bottom = predicted
    width, shared_x, hull_x, gap_x = _measure(left, right, box[0], box[2])
    height, shared_y, hull_y, gap_y = _measure(top, bottom, box[1], box[3])
    box_width, box_height = np.float64(box[2] - box[0]), np.float64(box[3] - box[1])

    shared = shared_x * shared_y
    union = width * height + box_width * box_height - shared
    iou = shared / (union + LOSS_EPSILON)
    loss, by_union = 1 - iou, iou / (union + LOSS_EPSILON)
    by_hull_x = by_hull_y = by_gap = by_angle = 0.0
    if kind == GIOU:
        hull = hull_x * hull_y + LOSS_EPSILON
        loss += (hull_x * hull_y - union) / hull
        by_union -= 1 / hull
        by_hull_x = (union + LOSS_EPSILON) / hull**2 * hull_y
        by_hull_y = (union + LOSS_EPSILON) / hull**2 * hull_x
    if kind >= DIOU:
        diagonal = hull_x**2 + hull_y**2 + LOSS_EPSILON
        penalty = (gap_x**2 + gap_y**2) / diagonal
        loss += penalty
        by_gap = 2 / diagonal
        by_hull_x = -2 * penalty * hull_x / diagonal
        by_hull_y = -2 * penalty * hull_y / diagonal
    if kind == CIOU:
        angle = aspect_angle(width, height) - aspect_angle(box_width, box_height)
        aspect_gap = 4 / math.pi**2 * angle**2
        trade_off = aspect_gap / (1 - iou + aspect_gap + LOSS_EPSILON)
        loss += trade_off * aspect_gap
        by_angle = trade_off * 8 / math.pi**2 * angle / (width**2 + height**2) if width or height else 0.0

    by_shared = -1 / (union + LOSS_EPSILON) - by_union if shared > 0 else 0.0
    by_x, by_width = _chain(left, right, box[0], box[2], by_shared * shared_y, by_hull_x)
    by_y, by_height = _chain(top, bottom, box[1], box[3], by_shared * shared_x, by_hull_y)
    by_x, by_width = by_x + by_gap * gap_x, by_width + (by_union + by_angle) * height
    by_y = by_y + by_gap * gap_y
    by_height = by_height + (by_union - by_angle) * width
    return loss, (by_x, by_y, by_width, by_height)


@inline
def _measure(low: Any, high: Any, box_low: Any, box_high: Any) -> Four:
    """Return one axis's side, overlap, enclosing side and gap between centres."""
    shared = min(high, box_high) - max(low, box_low)
    hull = max(high, box_high) - min(low, box_low)
    return (
        np.float64(high - low),
        max(shared, 0.0),
        np.float64(hull),
        0.5 * ((low + high) - (box_low + box_high)),
    )


@inline
def _chain(
    low: Any, high: Any, box_low: Any, box_high: Any, by_shared: float, by_hull: float
) -> tuple[float, float]:
    """Carry derivatives by one axis's overlap and enclosing side to its centre and side."""
    # An edge inside the box moves the overlap, and one outside it moves the enclosing box. On a tie, autograd
    # gives half to each.
    low_inside = 0.5 + 0.5 * np.sign(low - box_low)
    high_inside = 0.5 + 0.5 * np.sign(box_high - high)
    outwards_low = low_inside * by_shared + (1 - low_inside) * by_hull
    outwards_high = high_inside * by_shared + (1 - high_inside) * by_hull
    return outwards_high - outwards_low, 0.5 * (outwards_high + outwards_low)
