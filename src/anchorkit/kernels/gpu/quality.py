"""Computes BCE against each positive's quality, with the focal loss's kernel."""

from torch import Tensor

from anchorkit.kernels.gpu.focal import FocalTerm, focal_gradients, focal_sums
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets

PLAIN_BCE = -1.0, 0.0  # alpha and gamma


def quality_loss(
    logits: Maps,
    matched: Tensor,
    quality: Tensor,
    targets: Targets,
    scale: Tensor,
    draft: Draft | None = None,
) -> Tensor:
    """Compute `reference.quality_loss` with Triton."""
    return focal_sums(logits, FocalTerm(matched, quality, targets, *PLAIN_BCE, scale), draft).sum()


def quality_loss_backward(
    upstream: Tensor,
    logits: Maps,
    matched: Tensor,
    quality: Tensor,
    targets: Targets,
    scale: Tensor,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `quality_loss` with respect to its maps."""
    return focal_gradients(upstream, logits, FocalTerm(matched, quality, targets, *PLAIN_BCE, scale), written)
