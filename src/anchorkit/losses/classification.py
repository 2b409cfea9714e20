"""Classification losses for `AnchorLoss`."""

from dataclasses import dataclass

from torch import Tensor

from anchorkit.kernels import operators
from anchorkit.kernels.types import Maps, Targets
from anchorkit.part import Fraction, NonNegative, Part


@dataclass(frozen=True)
class FocalLoss(Part):
    """Sigmoid focal loss, αₜ (1 − pₜ)^γ · BCE. With no `alpha` and `gamma` 0 it is plain BCE."""

    alpha: Fraction | None = 0.25
    gamma: NonNegative = 2.0

    softmax = False

    def per_image(self, logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
        """Return the (B,) float32 sums over the anchors that are not ignored."""
        return operators.focal_loss(logits, matched, targets, *focal_settings(self), None)


@dataclass(frozen=True)
class SoftmaxLoss(Part):
    """Softmax cross-entropy, with background in column 0."""

    softmax = True

    def per_image(self, logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
        """Return the (B,) float32 sums over the anchors that are not ignored."""
        return operators.softmax_loss(logits, matched, targets)


def focal_settings(loss: FocalLoss) -> tuple[float, float]:
    """Return alpha and gamma as the operators take them."""
    return -1.0 if loss.alpha is None else loss.alpha, loss.gamma


def class_term(
    loss: FocalLoss | SoftmaxLoss, logits: Maps, matched: Tensor, targets: Targets, scales: Tensor
) -> Tensor:
    """Return the () sum of the images' losses, each times its own of the (B,) float32 `scales`."""
    if type(loss) is FocalLoss:  # Exactly, because a subclass may have changed `per_image`.
        return operators.focal_loss(logits, matched, targets, *focal_settings(loss), scales).sum()
    return (loss.per_image(logits, matched, targets) * scales).sum()
