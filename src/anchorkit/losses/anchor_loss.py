"""The loss of RetinaNet, the RPN and SSD: sample, add up a class term and a box term, and normalise."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from anchorkit.assign.assignment import Assignment
from anchorkit.assign.samplers import BalancedSampler, HardNegativeMiner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.constants import constant
from anchorkit.kernels import operators
from anchorkit.kernels.dispatch import backend_for
from anchorkit.kernels.types import IGNORED
from anchorkit.losses.classification import FocalLoss, SoftmaxLoss, class_term, focal_settings
from anchorkit.losses.criterion import Step
from anchorkit.losses.regression import IoULoss, SmoothL1Loss
from anchorkit.part import Fraction, NonNegative, Part, Positive
from anchorkit.predictions import HeadSpec

Normalizer = Literal[
    "running-positives", "image-positives", "batch-positives", "sampled", "budget", "locations"
]
_Regression = tuple[list[float], float, str, float]  # the last four arguments of `box_loss`


@dataclass(frozen=True)
class AnchorLoss(Part):
    """Computes a classification loss on the sampled anchors, and a box loss on the positives among them.

    Attributes:
        normalizer: what divides both sums. Counts are at least 1.
            "running-positives" (detectron2's RetinaNet): a moving average of the batch's positives.
            "image-positives" (torchvision's RetinaNet): each image's positives, then the mean over images.
            "batch-positives" (SSD): the batch's positives.
            "sampled" (torchvision's RPN): the anchors that the batch sampled.
            "budget" (detectron2's RPN): the sampler's budget for the batch, however much of it was filled.
            "locations" (the Faster R-CNN paper): the budget for classes, and the batch's cells for boxes.
                The paper's λ is a `box_weight` of 10.
        momentum, initial_positives: the moving average's decay and its start.
    """

    classification: FocalLoss | SoftmaxLoss = field(default_factory=FocalLoss)
    sampler: BalancedSampler | HardNegativeMiner | None = None
    normalizer: Normalizer = "batch-positives"
    class_weight: NonNegative = 1.0
    box_weight: NonNegative = 1.0
    momentum: Fraction = 0.9
    initial_positives: Positive = 100.0

    shares_anchors = False

    def _check(self) -> None:
        if self.normalizer in ("budget", "locations") and not (self.sampler and self.sampler.budget):
            raise AnchorkitError(
                f"The normalizer {self.normalizer!r} needs a BalancedSampler, for its budget."
            )
        if self.sampler and self.sampler.needs_softmax and not self.classification.softmax:
            raise AnchorkitError("HardNegativeMiner ranks by softmax loss. Use SoftmaxLoss, or sampler=None.")

    @property
    def running_start(self) -> float | None:
        """Where the recipe's running normaliser starts, if this criterion keeps one."""
        return self.initial_positives if self.normalizer == "running-positives" else None

    def head(self, num_classes: int) -> HeadSpec:
        softmax = self.classification.softmax
        return HeadSpec(num_classes + softmax, softmax=softmax)

    def compute(self, step: Step) -> dict[str, Tensor]:
        logits, matched = step.predictions.logit_maps, step.assignment.matched
        if self.sampler is not None:
            matched = self.sampler.keep(matched, logits, step.generator)
        regression = _regression(step)
        scales = self._scales(matched, step)
        # Kernel launches dominate on a GPU, and one operator for both terms needs fewer.
        if backend_for(matched.device) == "triton" and regression and type(self.classification) is FocalLoss:
            maps = [*logits, *step.predictions.delta_maps]
            settings = *focal_settings(self.classification), *regression
            classes, boxes = operators.focal_box_loss(
                maps, scales, matched, step.anchors.tables, step.targets, *settings
            )
            return {"cls": classes, "box": boxes}
        return {
            "cls": class_term(self.classification, logits, matched, step.targets, scales[0]),
            "box": (_box_loss_per_image(matched, step, regression) * scales[1]).sum(),
        }

    def _scales(self, matched: Tensor, step: Step) -> Tensor:
        """Return the (2, B) float32 factors on each image's class sum and box sum."""
        if self.normalizer.endswith("-positives"):
            running = step.running_positives
            rate = 1 - self.momentum if step.training else 0.0
            per_image = self.normalizer == "image-positives"
            scales, count = operators.loss_scales(
                matched, running, rate, per_image, self.class_weight, self.box_weight
            )
            if running is not None and step.training:
                running.copy_(count)
            return scales

        images = matched.shape[0]
        weights = constant((self.class_weight, self.box_weight), step.targets.boxes)
        if self.normalizer == "sampled":
            scales = weights / (matched != IGNORED).count_nonzero().clamp(min=1)
        else:
            assert self.sampler and self.sampler.budget
            budget = self.sampler.budget * images
            cells = sum(level.grid_size[0] * level.grid_size[1] for level in step.anchors.levels)
            box_divisor = budget if self.normalizer == "budget" else cells * images
            scales = torch.stack([weights[0] / budget, weights[1] / box_divisor])
        return scales[:, None].expand(2, images)


def _regression(step: Step) -> _Regression | None:
    """Describe the coder and the box loss to the kernels, or return None if they do not know the formulas."""
    coder, loss = step.coder, step.box_loss
    # Exact types, because a subclass may have changed the formula that the kernel repeats.
    if type(coder) is DeltaCoder and (type(loss) is SmoothL1Loss or type(loss) is IoULoss):
        kind, beta = (loss.kind, 0.0) if isinstance(loss, IoULoss) else ("smooth-l1", loss.beta)
        return list(coder.weights), coder.cap, kind, beta
    return None


def _box_loss_per_image(matched: Tensor, step: Step, regression: _Regression | None) -> Tensor:
    if regression:
        deltas = step.predictions.delta_maps
        return operators.box_loss(deltas, matched, step.anchors.tables, step.targets, *regression)
    sampled = Assignment(matched, most_positives=step.assignment.most_positives)
    positives = replace(step, assignment=sampled).positives()
    losses = step.box_losses(positives) * positives.used
    return losses.new_zeros(matched.shape[0]).index_add(0, positives.pairs.images, losses)
