"""The criteria of the families with anchor points: FCOS, YOLOX, and Ultralytics' YOLOv8 to YOLO26."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.boxes import centres_and_sides
from anchorkit.geometry.coders import CoderTraits
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import Size
from anchorkit.geometry.points import DistanceCoder
from anchorkit.kernels import operators
from anchorkit.kernels.types import IGNORED
from anchorkit.losses.classification import FocalLoss
from anchorkit.losses.criterion import Positives, Step
from anchorkit.losses.regression import IoULoss, SmoothL1Loss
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
        positives = step.positives()
        predictions = step.predictions
        assert predictions.objectness_maps is not None
        images, anchors, _ = positives.pairs
        predicted = operators.gather_rows(
            predictions.objectness_maps, images.contiguous(), anchors.contiguous(), -1
        )[0]
        centerness = _cross_entropy(predicted[:, 0], _centerness(positives))
        classes = self.classification.per_image(predictions.logit_maps, step.assignment.matched, step.targets)
        count = positives.used.sum().clamp(min=1)
        return {
            "cls": self.class_weight * classes.sum() / count,
            "box": self.box_weight * _box_terms(step, None)[0].sum() / count,
            "ctr": self.centerness_weight * (centerness * positives.used).sum() / count,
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
        positives = step.positives()
        matched = step.assignment.matched
        logits, deltas, objectness = step.predictions.rows(positives.pairs.images, positives.pairs.anchors)
        wanted = torch.zeros_like(logits).scatter_(1, positives.labels[:, None], positives.quality[:, None])
        assert objectness is not None
        objectness = _cross_entropy(objectness, (matched >= 0).float()).masked_fill(matched == IGNORED, 0)

        count = positives.used.sum().clamp(min=1)
        share = positives.used / count
        terms = {
            "cls": self.class_weight * (_cross_entropy(logits, wanted).sum(dim=1) * share).sum(),
            "box": self.box_weight * (step.box_losses(positives, deltas) * share).sum(),
            "obj": self.objectness_weight * objectness.sum() / count,
        }
        if self.l1_weight:
            errors = _L1.per_pair(deltas, positives.boxes, positives.anchors, step.coder)
            terms["l1"] = self.l1_weight * (errors * share).sum()
        return terms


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
        matched, quality = step.assignment.matched, step.assignment.quality
        quality = (matched >= 0).float() if quality is None else quality
        classes = operators.quality_loss(step.predictions.logit_maps, matched, quality, step.targets)
        boxes, distances = _box_terms(step, quality)

        sums = {"cls": classes, "box": boxes}
        weights = [self.class_weight, self.box_weight]
        if distances is not None:
            sums["l1" if step.predictions.box_channels == 4 else "dfl"] = distances
            weights.append(self.distance_weight)
        gains = constant(tuple(weight * matched.shape[0] for weight in weights), quality)
        terms = torch.stack(list(sums.values())).sum(dim=1) * (gains / quality.sum().clamp(min=1))
        return dict(zip(sums, terms.unbind(), strict=True))

    def per_image(self, terms: dict[str, Tensor], batch_size: int, image_size: Size) -> dict[str, Tensor]:
        return {name: term / batch_size for name, term in terms.items()}


def _box_terms(step: Step, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return (B,) sums over the positives: of the box loss, and of the coder's `distance_loss` if it has one.

    Args:
        weights: (B, A) float32, or None for 1.
    """
    coder = step.coder
    loss = step.box_loss
    grid = step.anchors
    matched = step.assignment.matched
    # Exact types, because a subclass may have changed the formula that the kernel repeats.
    if type(coder) is DistanceCoder and type(loss) is IoULoss:
        maps = step.predictions.delta_maps
        return operators.distance_loss(
            maps, matched, weights, grid.tables, step.targets, loss.kind, *grid.image_size
        )

    positives = step.positives()
    images, anchors, _ = positives.pairs
    deltas = step.predictions.delta_rows(images, anchors)
    weight = positives.used if weights is None else positives.quality

    def by_image(losses: Tensor) -> Tensor:
        return losses.new_zeros(matched.shape[0]).index_add(0, images, losses * weight)

    boxes = by_image(step.box_losses(positives, deltas))
    distance_loss = declared(CoderTraits, coder).distance_loss
    if distance_loss is None:
        return boxes, None
    return boxes, by_image(distance_loss(deltas, positives.boxes, positives.anchors, grid.image_size))


def _centerness(positives: Positives) -> Tensor:
    centres = centres_and_sides(positives.anchors.boxes)[0]
    near, far = centres - positives.boxes[:, :2], positives.boxes[:, 2:] - centres
    return (near.minimum(far).relu() / near.maximum(far)).prod(dim=1).sqrt()


def _cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
