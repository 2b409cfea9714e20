"""The two losses of an oriented box against its target, which Ultralytics adds to the distances' own."""

import torch
from torch import Tensor

from anchorkit.geometry.boxes import area
from anchorkit.geometry.grid import Anchors
from anchorkit.geometry.rotated import probiou

# The angle term fades by e where the log of a box's aspect ratio reaches this.
ASPECT_SCALE = 3.0


def probiou_loss(predicted: Tensor, boxes: Tensor, anchors: Anchors, added_variance: float) -> Tensor:
    """Return (P,): 1 − ProbIoU of (P, 5) boxes, measured in anchor sides, as is `added_variance`."""
    unit = area(anchors.boxes).sqrt()[:, None]
    scale = torch.cat([unit.expand(-1, 4), torch.ones_like(unit)], dim=1)
    return 1 - probiou(predicted / scale, boxes / scale, added_variance)


def angle_loss(predicted: Tensor, boxes: Tensor) -> Tensor:
    """Return (P,): sin²(2 · the angle between (P, 5) boxes), times exp(−ln²(w / h) / 9) of the true box.

    It gives a square an angle to learn, since ProbIoU is the same at every angle of one.
    """
    squareness = (-((boxes[:, 2] / boxes[:, 3]).log() / ASPECT_SCALE).square()).exp()
    return squareness * (2 * (predicted[:, 4] - boxes[:, 4])).sin().square()
