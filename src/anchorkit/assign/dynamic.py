"""The assigners that read the network's predictions: task-aligned assignment and SimOTA."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import msgspec
import torch
from torch import Tensor

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment, may_count
from anchorkit.assign.windows import OrientedWindows, Windows
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.geometry.points import DistanceCoder, OrientedCoder
from anchorkit.kernels import operators
from anchorkit.kernels.types import Maps, Targets
from anchorkit.part import NonNegative, Part, Positive
from anchorkit.predictions import Predictions

AnchorCount = Annotated[int, msgspec.Meta(ge=1, le=128)]

_RULE = MatchRule("centre", reads_predictions=True, needs_sigmoid=True)


@dataclass(frozen=True)
class TaskAlignedAssigner(Part):
    """Gives each box the anchors inside it that predict it best, as TOOD (Feng et al., 2021) and YOLOv8 do.

    The alignment of a box and an anchor is score^`score_power` · IoU^`iou_power`, and must be above 0. If
    several boxes pick one anchor, it goes to the box with the highest IoU among all those that contain it.
    A match's quality is its alignment, scaled so that each box's highest quality equals its highest IoU.

    Attributes:
        anchors_per_box: how many anchors each box picks (top-k).
        score_power, iou_power: the papers' α and β.
        iou_kind: "ciou", clamped at 0, as in Ultralytics; "iou", as in TOOD; or "probiou", which is for
            oriented boxes. Their candidates lie inside the rotated box, or on its edge.
        min_side: a box looks for anchor centres as if its sides were at least this many pixels. Ultralytics
            takes its second level's stride; before 8.4 it took 0.
        widen_below: only sides under this many pixels are widened. By default `min_side`.
        keep_best: once conflicts are resolved, a box keeps only its best anchor, as in a one-to-one head.
        drop_below: an oriented box with a side under this many pixels gets no anchor. Ultralytics takes 2.
    """

    anchors_per_box: AnchorCount = 10
    score_power: NonNegative = 0.5
    iou_power: Positive = 6.0
    iou_kind: Literal["ciou", "iou", "probiou"] = "ciou"
    min_side: NonNegative = 16.0
    widen_below: NonNegative | None = None
    keep_best: bool = False
    drop_below: NonNegative | None = None

    rule = _RULE

    @property
    def oriented(self) -> bool:
        """Whether it assigns oriented boxes."""
        return self.iou_kind == "probiou"

    def candidates(self, anchors: AnchorGrid, targets: Targets) -> Windows:
        """Return the anchors whose centres lie inside each box, once its short sides are widened."""
        below = self.min_side if self.widen_below is None else min(self.widen_below, self.min_side)
        if self.oriented:
            return OrientedWindows.of_outlines(
                anchors, targets, below, self.min_side, drop_below=self.drop_below or 0.0
            )
        return Windows(
            operators.centre_windows(anchors.tables, targets, True, below, self.min_side, math.inf, False)
        )

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        """Pick each box's positives among its candidates."""
        predictions = _require_predictions(self, predictions)
        windows = self.candidates(anchors, targets)
        boxes = predicted_boxes(predictions, anchors, targets, windows, coder)
        return match_task_aligned(self, anchors, targets, windows, predictions.logit_maps, boxes)

    def with_finer_level(self) -> Self:
        """Return the assigner for a model with one more level at half the finest stride."""
        return self._scaled(0.5)

    def with_levels(self, kept: slice) -> Self:
        """Return the assigner for a model that keeps only these levels."""
        return self._scaled(2 ** (kept.start or 0))

    def _check(self) -> None:
        if self.drop_below and not self.oriented:
            raise AnchorkitError("drop_below is for oriented boxes. Leave it out, or set iou_kind='probiou'.")

    def _scaled(self, factor: float) -> Self:
        widen_below = None if self.widen_below is None else self.widen_below * factor
        return replace(self, min_side=self.min_side * factor, widen_below=widen_below)


@dataclass(frozen=True)
class SimOTAAssigner(Part):
    """Gives each box the k lowest-cost anchors near its centre, as YOLOX (Ge et al., 2021) does.

    The cost of a box and an anchor is the classification BCE, less `iou_cost` · ln IoU. If several boxes pick
    one anchor, it goes to the box for which its cost is lowest. A match's quality is its IoU.

    Attributes:
        centre_radius: candidates lie less than this many strides from the box's centre, on each axis.
        anchors_per_box: k is the sum of this many of the box's highest IoUs, and so at most this.
        iou_cost: the weight of the IoU term in the cost.
    """

    centre_radius: Positive = 1.5
    anchors_per_box: AnchorCount = 10
    iou_cost: NonNegative = 3.0

    rule = _RULE

    def candidates(self, anchors: AnchorGrid, targets: Targets) -> Windows:
        """Return the anchors whose centres lie within `centre_radius` strides of each box's centre."""
        return Windows.of_centres(anchors, targets, inside=False, radius=self.centre_radius)

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        """Pick each box's positives among its candidates."""
        predictions = _require_predictions(self, predictions)
        windows = self.candidates(anchors, targets)
        with torch.no_grad():
            objectness = predictions.objectness
        matched, quality = operators.match_simota(
            [view.detach() for view in predictions.logit_maps],
            None if objectness is None else objectness.detach().float().contiguous(),
            predicted_boxes(predictions, anchors, targets, windows, coder),
            anchors.tables,
            targets,
            windows.cells,
            self.anchors_per_box,
            self.iou_cost,
        )
        return Assignment(
            matched, quality=quality, most_positives=targets.boxes.shape[0] * self.anchors_per_box
        )


def match_task_aligned(
    assigner: TaskAlignedAssigner,
    anchors: AnchorGrid,
    targets: Targets,
    windows: Windows,
    logit_maps: Maps,
    boxes: Tensor,
) -> Assignment:
    """Run task-aligned assignment on given candidates.

    Args:
        assigner: the settings.
        anchors: the grid of A anchors.
        targets: the ground truth of B images.
        windows: each box's candidates.
        logit_maps: the predicted class logits.
        boxes: the predicted boxes, as `predicted_boxes` gives them. Only candidates are read.
    """
    inputs = [view.detach() for view in logit_maps], boxes, anchors.tables, targets, windows.cells
    alignment = assigner.anchors_per_box, assigner.score_power, assigner.iou_power
    if assigner.oriented:
        assert isinstance(windows, OrientedWindows)
        matched, quality = operators.match_oriented(*inputs, windows.outlines, *alignment, assigner.keep_best)
    else:
        complete = assigner.iou_kind == "ciou"
        matched, quality = operators.match_aligned(*inputs, *alignment, complete, assigner.keep_best)
    most_per_box = 1 if assigner.keep_best else assigner.anchors_per_box
    return Assignment(matched, quality=quality, most_positives=targets.boxes.shape[0] * most_per_box)


def _require_predictions(assigner: Part, predictions: Predictions | None) -> Predictions:
    if predictions is None:
        raise AnchorkitError(
            f"{type(assigner).__name__} needs predictions. Without them, ask for its candidates."
        )
    return predictions


@torch.no_grad()
def predicted_boxes(
    predictions: Predictions, anchors: AnchorGrid, targets: Targets, windows: Windows, coder: BoxCoder
) -> Tensor:
    """Decode the predicted boxes: (B, A, 4) xyxy or (B, A, 5) oriented, contiguous float32 pixels.

    Those outside `windows` may be zeros.
    """
    # This tests for the exact type, because a subclass may have changed the formula that the kernel repeats.
    fused = type(coder) in (DistanceCoder, OrientedCoder)
    if not fused and not may_count(anchors.device):
        return coder.decode(predictions.deltas.float(), anchors.take()).float().contiguous()
    wanted = windows.marked(anchors, targets)
    if type(coder) is OrientedCoder:
        maps = [view.detach() for view in predictions.box_maps]
        return operators.decode_oriented(maps, wanted, anchors.tables, coder.angle == "sigmoid")
    if fused:
        return operators.decode_distances(
            [view.detach() for view in predictions.delta_maps], wanted, anchors.tables
        )
    images, indices = wanted.nonzero(as_tuple=True)
    boxes = coder.decode(predictions.delta_rows(images, indices), anchors.take(indices)).float()
    return boxes.new_zeros(*wanted.shape, boxes.shape[1]).index_put_((images, indices), boxes)
