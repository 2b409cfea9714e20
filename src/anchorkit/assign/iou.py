"""Assignment by IoU thresholds: RetinaNet, Faster R-CNN and SSD."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets
from anchorkit.part import Fraction, Part, Threshold
from anchorkit.predictions import Predictions


@dataclass(frozen=True)
class IoUAssigner(Part):
    """Assigns each anchor to the box that it overlaps most, if their IoU is high enough.

    Attributes:
        background_iou: an anchor whose best IoU is below this is background.
        positive_iou: one at or above this is positive. Those in between are ignored.
        promotion: how a box also gets its best anchors whatever their IoU ("low-quality matches").
            "ties" (detectron2, torchvision): they turn positive, but each keeps its own best box.
            "claim-ties" (mmdetection): they go to this box, and later boxes overwrite earlier ones.
            "claim-first" (torchvision's SSD): likewise, but only the first of them.
            "bipartite" (Caffe's SSD): every box gets an anchor of its own, best pairs first.
        min_promoted_iou: promotion needs at least this IoU. It always needs some overlap.
        guarantee: a box still without a positive takes the best anchor that other boxes can spare.
    """

    background_iou: Threshold = 0.4
    positive_iou: Threshold = 0.5
    promotion: Literal["ties", "claim-ties", "claim-first", "bipartite", "none"] = "ties"
    min_promoted_iou: Fraction = 0.0
    guarantee: bool = False

    def _check(self) -> None:
        if self.background_iou > self.positive_iou:
            raise AnchorkitError(
                f"background_iou ({self.background_iou}) is above positive_iou ({self.positive_iou})."
            )

    @property
    def rule(self) -> MatchRule:
        promoted = None if self.promotion == "none" else self.min_promoted_iou
        return MatchRule(
            "iou",
            self.positive_iou,
            fallback_iou=0.0 if self.guarantee else promoted,
            guarantees=self.guarantee,
            centre_distance=math.inf,
        )

    @property
    def remedies(self) -> dict[str, Any]:
        """The settings that would leave fewer boxes unassigned, for the audit to try."""
        return {} if self.guarantee or self.promotion == "bipartite" else {"guarantee": True}

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        bipartite = self.promotion == "bipartite"
        promotion = "none" if bipartite else self.promotion
        matched = operators.match_iou(
            anchors.tables, targets, self.background_iou, self.positive_iou, promotion, self.min_promoted_iou
        )
        if bipartite:
            matched = operators.claim_anchors(matched, anchors.tables, targets, True, self.min_promoted_iou)
        if self.guarantee:
            matched = operators.claim_anchors(matched, anchors.tables, targets, False, 0.0)
        return Assignment(matched)
