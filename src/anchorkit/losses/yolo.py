"""YOLO's losses: objectness on every anchor, and classes and boxes on the pairs."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from anchorkit.geometry.constants import constant
from anchorkit.geometry.generators import check_level_count
from anchorkit.geometry.grid import Size
from anchorkit.kernels.yolo import YoloRule
from anchorkit.losses.criterion import Step, named_terms
from anchorkit.losses.yolo_sums import level_sums
from anchorkit.part import Fraction, NonNegative, Part, Positive
from anchorkit.predictions import HeadSpec

_YOLOV5_PIXELS = 640**2  # the input that its weights are for


@dataclass(frozen=True)
class DarknetLoss(Part):
    """Computes the loss of YOLOv3 and v4, summed over the batch, with the gradients that darknet uses.

    Darknet's optimiser divides by the batch size; yours must too, to use its learning rates.

    Attributes:
        favour_small_boxes: weigh each box term by 2 − the box's share of the image.
        label_smoothing: class targets are ε / 2 and 1 − ε / 2.
    """

    box_weight: NonNegative = 1.0
    objectness_weight: NonNegative = 1.0
    class_weight: NonNegative = 1.0
    favour_small_boxes: bool = True
    label_smoothing: Fraction = 0.0

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes, confidence="objectness")

    def per_image(self, terms: dict[str, Tensor], batch_size: int, image_size: Size) -> dict[str, Tensor]:
        return {name: term / batch_size for name, term in terms.items()}

    def compute(self, step: Step) -> dict[str, Tensor]:
        height, width = step.anchors.image_size
        rule = YoloRule(
            shares_anchors=step.assignment.shares_anchors,
            merges_classes=True,
            objectness="matched",
            smoothing=self.label_smoothing,
            image_area=float(height * width * self.favour_small_boxes),
        )
        weights = (self.class_weight,), (self.box_weight,), (self.objectness_weight,)
        return _weighted(level_sums(step, rule)[0], weights)


@dataclass(frozen=True)
class YoloV5Loss(Part):
    """Computes YOLOv5's loss: a mean within each level, summed over levels and times the batch size.

    An anchor's objectness target is its last pair's predicted IoU, of the box loss's kind or else CIoU. With
    one class there is no class term.

    Attributes:
        level_weights: on each level's objectness, finest first.
        label_smoothing: class targets are ε / 2 and 1 − ε / 2.
        class_positive_weight, objectness_positive_weight: BCE's weights on a target of 1.
        focal_gamma: above 0, both BCEs become focal losses with α = 0.25.
        iou_share: how much of a positive's objectness target is its IoU. The rest is 1.
        contested: which of the pairs on one anchor sets that target: the "last", or the one of "best" IoU.
    """

    box_weight: NonNegative = 0.05
    objectness_weight: NonNegative = 1.0
    class_weight: NonNegative = 0.5
    level_weights: tuple[NonNegative, ...] = (4.0, 1.0, 0.4)
    label_smoothing: Fraction = 0.0
    class_positive_weight: Positive = 1.0
    objectness_positive_weight: Positive = 1.0
    focal_gamma: NonNegative = 0.0
    iou_share: Fraction = 1.0
    contested: Literal["last", "best"] = "last"

    shares_anchors = True

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes, confidence="objectness")

    def check_levels(self, strides: tuple[int, ...]) -> None:
        check_level_count("level_weights", len(self.level_weights), strides)

    def with_finer_level(self) -> Self:
        return replace(self, level_weights=(self.level_weights[0], *self.level_weights))

    def with_coarser_level(self) -> Self:
        return replace(self, level_weights=(*self.level_weights, self.level_weights[-1] / 4))

    def with_levels(self, kept: slice) -> Self:
        return replace(self, level_weights=self.level_weights[kept])

    def per_image(self, terms: dict[str, Tensor], batch_size: int, image_size: Size) -> dict[str, Tensor]:
        terms = {name: term / batch_size for name, term in terms.items()}
        # A mean over fewer cells would weigh each object more.
        return terms | {"obj": terms["obj"] * (image_size[0] * image_size[1] / _YOLOV5_PIXELS)}

    def compute(self, step: Step) -> dict[str, Tensor]:
        levels = len(self.level_weights)
        objectness = tuple(self.objectness_weight * weight for weight in self.level_weights)
        weights = (self.class_weight,) * levels, (self.box_weight,) * levels, objectness
        return _weighted(self._level_terms(step), weights)

    def terms(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Return the class term, the box term and each level's objectness term, all before their weights."""
        classes, boxes, objectness = self._level_terms(step).unbind()
        return classes.sum(), boxes.sum(), objectness

    def _level_terms(self, step: Step) -> Tensor:
        """Return (3, L): each level's class, box and objectness means, times the batch size."""
        rule = YoloRule(
            shares_anchors=True,
            merges_classes=False,
            objectness=self.contested,
            smoothing=self.label_smoothing,
            iou_share=self.iou_share,
            class_positive_weight=self.class_positive_weight,
            objectness_positive_weight=self.objectness_positive_weight,
            gamma=self.focal_gamma,
        )
        sums, pairs = level_sums(step, rule)
        images, classes = step.predictions.batch_size, step.predictions.num_logits
        by_pair = constant((((classes > 1) * images / classes,), (images,), (0,)), sums)
        none = (0,) * len(step.anchors.levels)
        by_anchor = constant((none, none, tuple(1 / len(level) for level in step.anchors.levels)), sums)
        return sums * torch.addcdiv(by_anchor, by_pair, pairs.clamp(min=1))


def _weighted(terms: Tensor, weights: tuple[tuple[float, ...], ...]) -> dict[str, Tensor]:
    """Add up the (3, L) class, box and objectness terms over the levels."""
    return named_terms(("cls", "box", "obj"), (terms * constant(weights, terms)).sum(dim=1))
