"""Ranking by normalised Wasserstein distance, for tiny objects (NWD-RKA; Xu et al., 2022)."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment, resolve_conflicts
from anchorkit.geometry.boxes import centres_and_sides
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets
from anchorkit.part import Part
from anchorkit.predictions import Predictions

_SIDE_WEIGHT = 0.25  # the distance is between half-sides


@dataclass(frozen=True)
class WassersteinAssigner(Part):
    """Assigns each box its most similar anchors. An anchor that two boxes want goes to the more similar.

    Similarity is exp(−W / c), where W is the distance between the vectors (x, y, width / 2, height / 2). The
    dataset's constant c does not change a ranking, so it is no parameter here.

    Attributes:
        anchors_per_box: the paper takes 3 for RetinaNet and 2 for the RPN.
    """

    anchors_per_box: Annotated[int, msgspec.Meta(ge=1, le=128)] = 3

    rule = MatchRule(centre_distance=math.inf)

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        nearest = operators.nearest_anchors(
            anchors.tables, targets, self.anchors_per_box, _SIDE_WEIGHT, False
        )[:, 0]
        centres, sides = centres_and_sides(targets.boxes[:, None])
        anchor_centres, anchor_sides = centres_and_sides(anchors.take(nearest).boxes)
        distance = (centres - anchor_centres).square().sum(-1) + _SIDE_WEIGHT * (
            sides - anchor_sides
        ).square().sum(-1)
        return resolve_conflicts(nearest, -distance, anchors, targets)
