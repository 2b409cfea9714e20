"""Adaptive training sample selection (Zhang et al., 2020)."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment, resolve_conflicts
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.geometry.iou import overlap
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets
from anchorkit.part import Part
from anchorkit.predictions import Predictions

_INSIDE_MARGIN = 0.01  # pixels, as in the authors' code and mmdetection


@dataclass(frozen=True)
class ATSSAssigner(Part):
    """Gives each box its own IoU threshold: the mean plus the standard deviation over its nearest anchors.

    Anchors that reach it, with their centre inside the box, are positive. An anchor that several boxes want
    goes to the one with the highest IoU.

    Attributes:
        candidates_per_level: how many anchors with the nearest centres a box considers on each level.
    """

    candidates_per_level: Annotated[int, msgspec.Meta(ge=1, le=128)] = 9

    rule = MatchRule(centre_distance=math.inf)

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        nearest = operators.nearest_anchors(
            anchors.tables, targets, self.candidates_per_level, 0.0, True
        ).flatten(1)
        found = nearest >= 0
        candidates = anchors.take(nearest).boxes
        boxes = targets.boxes[:, None]
        iou = overlap(boxes, candidates) * found

        # Measured from the highest, equal IoUs are exactly their own mean.
        count = found.sum(dim=1, keepdim=True)
        highest = iou.amax(dim=1, keepdim=True)
        precise = iou.float() if iou.device.type == "mps" else iou.double()  # hides the summation order
        mean = highest + ((precise - highest) * found).sum(dim=1, keepdim=True) / count.clamp(min=1)
        variance = ((iou - mean) * found).square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)
        threshold = (mean + variance.sqrt()).float()

        centres = 0.5 * (candidates[..., :2] + candidates[..., 2:])
        room = torch.minimum(centres - boxes[..., :2], boxes[..., 2:] - centres)
        inside = torch.minimum(room[..., 0], room[..., 1]) > _INSIDE_MARGIN
        return resolve_conflicts(
            torch.where(found & inside & (iou >= threshold), nearest, -1), iou, anchors, targets
        )
