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
        return operators.focal_loss(
            logits, matched, targets, -1.0 if self.alpha is None else self.alpha, self.gamma
        )


@dataclass(frozen=True)
class SoftmaxLoss(Part):
    """Softmax cross-entropy, with background in column 0."""

    softmax = True

    def per_image(self, logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
        """Return the (B,) float32 sums over the anchors that are not ignored."""
        return operators.softmax_loss(logits, matched, targets)
