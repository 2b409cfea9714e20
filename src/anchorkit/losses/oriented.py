"""The losses of oriented boxes, as in Ultralytics' OBB models."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anchorkit.geometry.angle_losses import angle_loss, probiou_loss
from anchorkit.geometry.coders import BoxCoder, CoderTraits
from anchorkit.geometry.grid import Anchors, Size
from anchorkit.geometry.points import OrientedCoder
from anchorkit.kernels import operators
from anchorkit.losses.criterion import Step
from anchorkit.losses.points import quality_of, quality_terms
from anchorkit.part import NonNegative, Part, declared
from anchorkit.predictions import HeadSpec


@dataclass(frozen=True)
class ProbIoULoss(Part):
    """Computes 1 − ProbIoU of the decoded oriented box (Llerena et al., 2021).

    Attributes:
        added_variance: is added to both boxes' variances, in square anchor sides. It bounds the gradient of a
            box that is thinner than a stride.
    """

    added_variance: NonNegative = 0.01

    oriented = True

    def per_pair(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: BoxCoder) -> Tensor:
        return probiou_loss(coder.decode(deltas, anchors), boxes, anchors, self.added_variance)


@dataclass(frozen=True)
class OrientedLoss(Part):
    """Computes Ultralytics' loss for oriented boxes: the terms of `YoloV8Loss`, and one for the angle.

    Attributes:
        angle_weight: on sin²(2 · the angle's error), which counts less the longer the box is.
    """

    box_weight: NonNegative = 7.5
    class_weight: NonNegative = 0.5
    distance_weight: NonNegative = 1.5
    angle_weight: NonNegative = 1.0

    oriented = True
    shares_anchors = False

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes)

    def compute(self, step: Step) -> dict[str, Tensor]:
        quality = quality_of(step.assignment)
        names = "box", "l1" if step.predictions.box_channels == 5 else "dfl", "angle"
        weights = dict(zip(names, (self.box_weight, self.distance_weight, self.angle_weight), strict=True))
        return quality_terms(step, quality, self.class_weight, weights, _box_terms(step, quality))

    def per_image(self, terms: dict[str, Tensor], batch_size: int, image_size: Size) -> dict[str, Tensor]:
        return {name: term / batch_size for name, term in terms.items()}


def _box_terms(step: Step, quality: Tensor) -> Tensor:
    """Return (3, B) sums over the positives, weighted by the (B, A) quality: box, distances and angle."""
    coder = step.coder
    loss = step.box_loss
    grid = step.anchors
    matched = step.assignment.matched
    # Exact types, because a subclass may have changed the formula that the kernel repeats.
    if type(coder) is OrientedCoder and type(loss) is ProbIoULoss:
        settings = coder.angle == "sigmoid", loss.added_variance, *grid.image_size
        return operators.oriented_loss(
            step.predictions.box_maps, matched, quality, grid.tables, step.targets, *settings
        )

    positives = step.positives()
    deltas = step.predictions.delta_rows(positives.pairs.images, positives.pairs.anchors)
    boxes = step.box_losses(positives, deltas)
    distances = torch.zeros_like(boxes)
    distance_loss = declared(CoderTraits, coder).distance_loss
    if distance_loss is not None:
        distances = distance_loss(deltas, positives.boxes, positives.anchors, grid.image_size)
    angles = angle_loss(coder.decode(deltas, positives.anchors), positives.boxes)
    terms = torch.stack([boxes, distances, angles]) * positives.quality
    return terms.new_zeros(3, matched.shape[0]).index_add(1, positives.pairs.images, terms)
