"""YOLO's assignment: a box picks shapes by its sides alone, in the cell under its centre."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment, Pairs, may_count, used_slots
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.types import BACKGROUND, IGNORED, Targets
from anchorkit.kernels.yolo import cell_coding
from anchorkit.part import Fraction, Part, Positive
from anchorkit.predictions import Predictions


@dataclass(frozen=True)
class ShapeAssigner(Part):
    """Assigns each box the anchor shape of highest IoU when centres are aligned, as YOLOv3 and v4 do.

    Attributes:
        extra_shape_iou: it also takes every shape above this IoU. None takes only the best.
        share_anchors: boxes that land on one anchor all train its box outputs. Otherwise only the last does.
        ignore_iou: a background anchor whose *predicted* box has a higher IoU with some box is ignored.
        ignore_class_score: if given, it must also predict some class with a higher probability than this.
    """

    extra_shape_iou: Fraction | None = None
    share_anchors: bool = False
    ignore_iou: Fraction | None = 0.7
    ignore_class_score: Fraction | None = None

    @property
    def rule(self) -> MatchRule:
        return MatchRule("shape-iou", shares_anchors=self.share_anchors, centre_distance=0.5)

    @property
    def remedies(self) -> dict[str, Any]:
        """The settings that would leave fewer boxes unassigned, for the audit to try."""
        return {} if self.share_anchors else {"share_anchors": True}

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        pairs = _pairs(self._cells(anchors, targets), targets, box_axis=0)
        assignment = Assignment.from_pairs(pairs, anchors, targets, self.share_anchors)
        if predictions is None or self.ignore_iou is None:
            return assignment

        matched, score = assignment.matched, self.ignore_class_score
        if coding := cell_coding(coder, len(anchors.levels)):
            outputs = predictions.delta_maps, predictions.logit_maps
            deltas, logits = ([view.detach() for view in maps] for maps in outputs)
            limits = self.ignore_iou, -1.0 if score is None else score
            matched = operators.ignore_predicted(
                deltas, logits, matched, anchors.tables, targets, coding, *limits
            )
            return replace(assignment, matched=matched)

        with torch.no_grad():
            predicted = coder.decode(predictions.deltas, anchors.take()).contiguous()
            ignored = operators.best_boxes(predicted, targets)[0] > self.ignore_iou
            if score is not None:
                ignored = _confident(ignored, predictions, score)
        return replace(assignment, matched=matched.masked_fill(ignored & (matched == BACKGROUND), IGNORED))

    def _cells(self, anchors: AnchorGrid, targets: Targets) -> Tensor:
        """Return (N, S) int64: the anchor of each shape that each box takes, or -1."""
        threshold = torch.inf if self.extra_shape_iou is None else self.extra_shape_iou
        return _cells_above(threshold, anchors, targets)


@dataclass(frozen=True)
class MaskedShapeAssigner(ShapeAssigner):
    """Assigns as darknet does when its masks repeat or leave out some shapes, as in the tiny models.

    A shape that is on several levels trains on all of them.

    Attributes:
        unmasked: the (width, height) of shapes on no level. A box that is nearest to one gets no best anchor.
    """

    unmasked: tuple[tuple[Positive, Positive], ...] = ()

    def for_new_shapes(self) -> ShapeAssigner:
        """Return the rule for shapes that were fitted afresh, each of which is on one level."""
        return ShapeAssigner(
            self.extra_shape_iou, self.share_anchors, self.ignore_iou, self.ignore_class_score
        )

    def _cells(self, anchors: AnchorGrid, targets: Targets) -> Tensor:
        own = torch.cat([level.cell_anchors for level in anchors.levels])
        shapes = torch.cat([own[:, 2:] - own[:, :2], own.new_tensor(self.unmasked).view(-1, 2)])
        sides = (targets.boxes[:, 2:] - targets.boxes[:, :2])[:, None]
        shared = torch.minimum(sides, shapes).prod(dim=2)
        iou = shared / (sides.prod(dim=2) + shapes.prod(dim=1) - shared)
        taken = (shapes[iou.argmax(dim=1), None] == shapes).all(dim=2)
        if self.extra_shape_iou is not None:
            taken |= iou > self.extra_shape_iou
        return _cells_above(-1.0, anchors, targets).masked_fill(~taken[:, : len(own)], -1)


@dataclass(frozen=True)
class SideRatioAssigner(Part):
    """Assigns each box every anchor shape that is close to it in both width and height, as YOLOv5 does.

    Attributes:
        max_side_ratio: each side must differ from the anchor's by a smaller factor than this.
        neighbours: it also takes the two neighbouring cells that its centre is nearest to.
    """

    max_side_ratio: Annotated[float, msgspec.Meta(gt=1, le=1e6)] = 4.0
    neighbours: bool = True

    @property
    def rule(self) -> MatchRule:
        distance = 1.0 if self.neighbours else 0.5
        return MatchRule("side-ratio", self.max_side_ratio, shares_anchors=True, centre_distance=distance)

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        cells = operators.pair_cells(
            anchors.tables, targets, *anchors.image_size, "ratio", self.max_side_ratio, self.neighbours
        )
        # The last pair on an anchor sets its objectness, so the order is YOLOv5's: level, cell, shape, box.
        levels = [level.index for level in anchors.levels for _ in range(level.anchors_per_cell)]
        moves = cells.shape[2]
        order = tuple(
            shape * moves + move
            for level in anchors.levels
            for move in range(moves)
            for shape in range(len(levels))
            if levels[shape] == level.index
        )
        table = cells.flatten(1).T.index_select(0, constant(order, cells, torch.int64))
        return Assignment.from_pairs(
            _pairs(table, targets, box_axis=1), anchors, targets, shares_anchors=True
        )


def _cells_above(shape_iou: float, anchors: AnchorGrid, targets: Targets) -> Tensor:
    return operators.pair_cells(
        anchors.tables, targets, *anchors.image_size, "iou", shape_iou, False
    ).flatten(1)


def _confident(among: Tensor, predictions: Predictions, score: float) -> Tensor:
    """Return (B, A) bool: those of the anchors in `among` that predict some class above `score`."""
    if not may_count(among.device):
        top = torch.cat([view.amax(dim=3).flatten(1) for view in predictions.logit_maps], dim=1)
        return among & (top.float().sigmoid() > score)
    images, anchors = among.nonzero().T.contiguous()
    logits = operators.gather_rows(predictions.logit_maps, images, anchors, -1)[0]
    return among.index_put((images, anchors), logits.amax(dim=1).sigmoid() > score)


def _pairs(table: Tensor, targets: Targets, box_axis: int) -> Pairs:
    """List, row after row, a table of anchors that has a row or a column for each box."""
    anchors = table.flatten()
    width = table.shape[1]
    slots = used_slots(anchors)
    boxes = slots % width if box_axis else slots // width
    anchors = anchors.index_select(0, slots) if may_count(table.device) else anchors
    return Pairs(targets.images.index_select(0, boxes), anchors, boxes)
