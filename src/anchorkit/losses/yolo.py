"""YOLO's losses: objectness on every anchor, and classes and boxes on the pairs."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.assign.assignment import Pairs
from anchorkit.geometry.boxes import area
from anchorkit.geometry.coders import constant
from anchorkit.geometry.generators import check_level_count
from anchorkit.geometry.grid import Anchors, Size
from anchorkit.geometry.iou import IoUKind
from anchorkit.kernels.types import IGNORED
from anchorkit.losses.criterion import Step
from anchorkit.losses.regression import IoULoss
from anchorkit.part import Fraction, NonNegative, Part, Positive
from anchorkit.predictions import HeadSpec

_FOCAL_ALPHA = 0.25
_YOLOV5_PIXELS = 640**2  # the input that its weights are for


class _Rows(NamedTuple):
    """The head's outputs and the targets for P pairs. Padding holds harmless, finite values."""

    pairs: Pairs
    used: Tensor  # (P,) bool
    last: Tensor  # (P,) int64: the last pair on the same anchor
    logits: Tensor  # (P, C)
    deltas: Tensor  # (P, 4)
    objectness: Tensor  # (B, A)
    boxes: Tensor  # (P, 4) xyxy, in strides from the anchor's centre
    anchors: Anchors  # likewise

    @classmethod
    def gather(cls, step: Step) -> "_Rows":
        pairs = step.assignment.every_pair(step.targets)
        anchors = step.anchors.take(pairs.anchors)
        # Near the origin, float32 still resolves the IoU of a tiny box at the far side of the image.
        origin = (0.5 * (anchors.boxes[:, :2] + anchors.boxes[:, 2:])).repeat(1, 2)
        unit = anchors.strides.repeat(1, 2)
        local = Anchors((anchors.boxes - origin) / unit, torch.ones_like(anchors.strides), anchors.levels)
        used = pairs.anchors >= 0
        boxes = torch.where(used[:, None], (step.targets.boxes[pairs.boxes] - origin) / unit, local.boxes)
        last = pairs.last_on_anchor(*step.assignment.matched.shape)
        logits, deltas, objectness = step.predictions.rows(pairs.images, pairs.anchors)
        assert objectness is not None
        return cls(pairs, used, last, logits, deltas, objectness, boxes, local)


@dataclass(frozen=True)
class DarknetLoss(Part):
    """YOLOv3 and v4: sums over the batch, whose gradients are the ones that darknet writes.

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
        rows, matched = _Rows.gather(step), step.assignment.matched
        is_last = rows.used & (rows.last == torch.arange(rows.last.shape[0], device=matched.device))

        box = step.box_loss.per_pair(rows.deltas, rows.boxes, rows.anchors, step.coder)
        if self.favour_small_boxes:
            height, width = step.anchors.image_size
            box = box * (2 - (area(step.targets.boxes)[rows.pairs.boxes] / (height * width)).clamp(max=1))
        trains_box = rows.used if step.assignment.shares_anchors else is_last

        # An anchor learns the classes of all its boxes at once, in its last pair.
        present = torch.zeros_like(rows.logits)
        labels = step.targets.labels[rows.pairs.boxes]
        present.view(-1).scatter_(0, rows.last * present.shape[1] + labels, 1.0)
        classes = _cross_entropy(rows.logits, _smoothed(present, self.label_smoothing)).sum(dim=1)

        objectness = _cross_entropy(rows.objectness, (matched >= 0).float())
        return {
            "cls": self.class_weight * (classes * is_last).sum(),
            "box": self.box_weight * (box * trains_box).sum(),
            "obj": self.objectness_weight * objectness.masked_fill(matched == IGNORED, 0).sum(),
        }


@dataclass(frozen=True)
class YoloV5Loss(Part):
    """YOLOv5: means within each level, summed over levels, times the batch size as in the original.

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

    def per_image(self, terms: dict[str, Tensor], batch_size: int, image_size: Size) -> dict[str, Tensor]:
        terms = {name: term / batch_size for name, term in terms.items()}
        # A mean over fewer cells would weigh each object more.
        return terms | {"obj": terms["obj"] * (image_size[0] * image_size[1] / _YOLOV5_PIXELS)}

    def compute(self, step: Step) -> dict[str, Tensor]:
        classes, boxes, level_means = self.terms(step)
        objectness = (level_means * constant(self.level_weights, level_means)).sum()
        return {
            "cls": self.class_weight * classes,
            "box": self.box_weight * boxes,
            "obj": self.objectness_weight * objectness,
        }

    def terms(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Return the class term, the box term and each level's objectness term, all before their weights."""
        rows, matched, levels = _Rows.gather(step), step.assignment.matched, step.anchors.levels
        batch_size, num_classes = matched.shape[0], rows.logits.shape[1]
        used = rows.used.float()
        on_level = used.new_zeros(len(levels)).index_add(0, rows.anchors.levels, used)
        share = used * batch_size / on_level.clamp(min=1)[rows.anchors.levels]

        box = miss = step.box_loss.per_pair(rows.deltas, rows.boxes, rows.anchors, step.coder)
        if getattr(step.box_loss, "kind", None) not in get_args(IoUKind):
            miss = _CIOU.per_pair(rows.deltas, rows.boxes, rows.anchors, step.coder)
        iou = (1 - miss.detach()).clamp(min=0)
        iou = (
            iou[rows.last] if self.contested == "last" else rows.pairs.highest_on_anchor(iou, *matched.shape)
        )
        if self.iou_share < 1:
            iou = 1 - self.iou_share + self.iou_share * iou
        quality = rows.pairs.spread(iou, 0.0, *matched.shape)
        objectness = _cross_entropy(
            rows.objectness, quality, self.objectness_positive_weight, self.focal_gamma
        )
        by_level = (
            objectness.masked_fill(matched == IGNORED, 0).sum(dim=0).split([len(level) for level in levels])
        )
        level_means = torch.stack([level.mean() for level in by_level])

        labels = step.targets.labels[rows.pairs.boxes]
        wanted = _smoothed(
            torch.zeros_like(rows.logits).scatter_(1, labels[:, None], 1.0), self.label_smoothing
        )
        classes = _cross_entropy(rows.logits, wanted, self.class_positive_weight, self.focal_gamma).mean(
            dim=1
        )
        return (num_classes > 1) * (classes * share).sum(), (box * share).sum(), level_means


_CIOU = IoULoss("ciou")


def _smoothed(present: Tensor, smoothing: float) -> Tensor:
    return present * (1 - smoothing) + smoothing / 2 if smoothing else present


def _cross_entropy(
    logits: Tensor, wanted: Tensor, positive_weight: float = 1.0, gamma: float = 0.0
) -> Tensor:
    weight = None if positive_weight == 1 else constant(positive_weight, logits)
    loss = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
    if not gamma:
        return loss
    miss = wanted * (-logits).sigmoid() + (1 - wanted) * logits.sigmoid()
    alpha = wanted * _FOCAL_ALPHA + (1 - wanted) * (1 - _FOCAL_ALPHA)
    return loss * alpha * miss.clamp(min=1e-30) ** gamma  # at 0, the power's gradient is infinite for γ < 1
