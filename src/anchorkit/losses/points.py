"""The criteria of the families with anchor points: FCOS, YOLOX, and Ultralytics' YOLOv8 to YOLO26."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.assign.assignment import Assignment
from anchorkit.geometry.coders import CoderTraits
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import Size
from anchorkit.geometry.points import CornerCoder, DistanceCoder
from anchorkit.kernels import operators
from anchorkit.kernels.types import IGNORED
from anchorkit.kernels.yolo import PixelCoder, YoloXRule
from anchorkit.losses.classification import FocalLoss, class_term
from anchorkit.losses.criterion import Step, named_terms
from anchorkit.losses.regression import IoULoss, SmoothL1Loss, SquaredIoULoss
from anchorkit.part import NonNegative, Part, declared
from anchorkit.predictions import HeadSpec

_L1 = SmoothL1Loss(beta=0)


@dataclass(frozen=True)
class FCOSLoss(Part):
    """Computes FCOS's loss: focal loss on every anchor, and box and centre-ness losses on the positives.

    All terms are divided by the number of positives.
    Centre-ness learns √(min(l, r) / max(l, r) · min(t, b) / max(t, b)) of the distances to the box's edges.
    """

    classification: FocalLoss = field(default_factory=FocalLoss)
    class_weight: NonNegative = 1.0
    box_weight: NonNegative = 1.0
    centerness_weight: NonNegative = 1.0

    shares_anchors = False

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes, confidence="centerness")

    def compute(self, step: Step) -> dict[str, Tensor]:
        predictions, matched = step.predictions, step.assignment.matched
        assert predictions.objectness_maps is not None
        scales, count = operators.loss_scales(matched, None, 0.0, False, self.class_weight, self.box_weight)
        classes = class_term(self.classification, predictions.logit_maps, matched, step.targets, scales[0])
        boxes = _box_terms(step, None)[0]
        centerness = operators.centerness_loss(
            predictions.objectness_maps, matched, step.anchors.tables, step.targets
        )
        return {
            "cls": classes,
            "box": (boxes * scales[1]).sum(),
            "ctr": centerness.sum() * (self.centerness_weight / count),
        }


@dataclass(frozen=True)
class YoloXLoss(Part):
    """Computes YOLOX's loss: objectness on every anchor, and class and box losses on the positives.

    All terms are divided by the number of positives. A positive's class target is its match's quality.

    Attributes:
        l1_weight: on an L1 term over the raw box outputs. YOLOX sets it to 1 for its last epochs.
    """

    box_weight: NonNegative = 5.0
    objectness_weight: NonNegative = 1.0
    class_weight: NonNegative = 1.0
    l1_weight: NonNegative = 0.0

    shares_anchors = False

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes, confidence="objectness")

    def compute(self, step: Step) -> dict[str, Tensor]:
        weights = {"cls": self.class_weight, "box": self.box_weight, "obj": self.objectness_weight}
        if self.l1_weight:
            weights["l1"] = self.l1_weight
        sums = _yolox_sums(step, bool(self.l1_weight))
        scales = constant(tuple(weights.values()), sums) / sums[-1].detach().clamp(min=1)
        return named_terms(weights, sums[: len(weights)] * scales)


@dataclass(frozen=True)
class YoloV8Loss(Part):
    """Computes Ultralytics' loss: BCE on every anchor, and box losses on the positives.

    A positive's match quality is its class target and its box losses' weight.
    All terms are divided by the batch's total quality and, as in Ultralytics, multiplied by the batch size.

    Attributes:
        distance_weight: on a `DistanceCoder`'s own term: "dfl", the distribution focal loss, or with one bin
            "l1". Other coders have no such term.
    """

    box_weight: NonNegative = 7.5
    class_weight: NonNegative = 0.5
    distance_weight: NonNegative = 1.5

    shares_anchors = False

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes)

    def compute(self, step: Step) -> dict[str, Tensor]:
        predictions, grid, matched = step.predictions, step.anchors, step.assignment.matched
        quality = quality_of(step.assignment)
        distance_name = "l1" if predictions.box_channels == 4 else "dfl"
        if kind := _fused_iou_kind(step):
            maps = [*predictions.logit_maps, *predictions.delta_maps]
            gains = [self.class_weight, self.box_weight, self.distance_weight]
            classes, boxes, distances = operators.yolov8_loss(
                maps,
                gains,
                quality.sum(),
                matched,
                quality,
                grid.tables,
                step.targets,
                kind,
                *grid.image_size,
            )
            return {"cls": classes, "box": boxes, distance_name: distances}

        sums = _box_terms(step, quality)
        weights = {"box": self.box_weight} | ({distance_name: self.distance_weight} if len(sums) > 1 else {})
        return quality_terms(step, quality, self.class_weight, weights, torch.stack(sums))

    def per_image(self, terms: dict[str, Tensor], batch_size: int, image_size: Size) -> dict[str, Tensor]:
        return {name: term / batch_size for name, term in terms.items()}


def quality_of(assignment: Assignment) -> Tensor:
    """Return (B, A) float32: the quality of each match, which is 1 if the assigner gave none."""
    return (assignment.matched >= 0).float() if assignment.quality is None else assignment.quality


def quality_terms(
    step: Step, quality: Tensor, class_weight: float, weights: dict[str, float], sums: Tensor
) -> dict[str, Tensor]:
    """Return "cls", the BCE against `quality`, and then T other terms, all normalised as in `YoloV8Loss`.

    Args:
        weights, sums: the other terms' names with their weights, and their (T, B) sums.
    """
    logits, matched = step.predictions.logit_maps, step.assignment.matched
    gains = tuple(weight * matched.shape[0] for weight in (class_weight, *weights.values()))
    scales = constant(gains, quality) / quality.sum().clamp(min=1)
    classes = operators.quality_loss(logits, matched, quality, step.targets, scales[0])
    return {"cls": classes} | named_terms(weights, sums.sum(dim=1) * scales[1:])


def _fused_iou_kind(step: Step) -> str | None:
    """Return the box loss's kind of IoU if `operators.distance_loss` can compute it, and otherwise None."""
    # Exact types, because a subclass may have changed the formula that the kernel repeats.
    if type(step.coder) is DistanceCoder and type(step.box_loss) is IoULoss:
        return step.box_loss.kind
    return None


def _box_terms(step: Step, weights: Tensor | None) -> tuple[Tensor, ...]:
    """Return (B,) sums over the positives: of the box loss, and of the coder's `distance_loss` if it has one.

    Args:
        weights: (B, A) float32, or None for 1.
    """
    grid, matched = step.anchors, step.assignment.matched
    if kind := _fused_iou_kind(step):
        maps = step.predictions.delta_maps
        return operators.distance_loss(
            maps, matched, weights, grid.tables, step.targets, kind, *grid.image_size
        )

    positives = step.positives()
    images, anchors, _ = positives.pairs
    deltas = step.predictions.delta_rows(images, anchors)
    weight = positives.used if weights is None else positives.quality

    def by_image(losses: Tensor) -> Tensor:
        return losses.new_zeros(matched.shape[0]).index_add(0, images, losses * weight)

    boxes = by_image(step.box_losses(positives, deltas))
    distance_loss = declared(CoderTraits, step.coder).distance_loss
    if distance_loss is None:
        return (boxes,)
    return boxes, by_image(distance_loss(deltas, positives.boxes, positives.anchors, grid.image_size))


def _yolox_sums(step: Step, with_l1: bool) -> Tensor:
    """Return what `operators.yolox_loss` does, under any coder and box loss. L1 may be left out."""
    coder, loss, matched = step.coder, step.box_loss, step.assignment.matched
    # Exact types, because a subclass may have changed the formula that the kernel repeats.
    if type(coder) in (CornerCoder, PixelCoder) and (type(loss) is IoULoss or type(loss) is SquaredIoULoss):
        kind, squared = (loss.kind, False) if isinstance(loss, IoULoss) else ("iou", True)
        rule = YoloXRule(type(coder) is PixelCoder, kind, squared)
        maps, whole = step.predictions.yolo_maps()
        quality = quality_of(step.assignment)
        return operators.yolox_loss(maps, whole, matched, quality, step.anchors.tables, step.targets, rule)

    positives = step.positives()
    logits, deltas, objectness = step.predictions.rows(positives.pairs.images, positives.pairs.anchors)
    assert objectness is not None
    wanted = torch.zeros_like(logits).scatter_(1, positives.labels[:, None], positives.quality[:, None])
    terms = [
        _cross_entropy(logits, wanted).sum(dim=1) * positives.used,
        step.box_losses(positives, deltas) * positives.used,
        _cross_entropy(objectness, (matched >= 0).float()).masked_fill(matched == IGNORED, 0),
        _L1.per_pair(deltas, positives.boxes, positives.anchors, coder) * positives.used if with_l1 else None,
        positives.used,
    ]
    return torch.stack([term.sum() for term in terms if term is not None])


def _cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
