"""The sigmoid focal loss."""

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.kernels.reference.dense import flatten, target_classes
from anchorkit.kernels.types import IGNORED, Maps, Targets


def focal_loss(
    logits: Maps, matched: Tensor, targets: Targets, alpha: float, gamma: float, scales: Tensor | None
) -> Tensor:
    """Return (B,): αₜ (1 − pₜ)^γ · BCE, summed over the classes of the anchors that are not ignored.

    A negative `alpha` weighs both targets by 1. Ignored anchors add nothing even where their logits are NaN.

    Args:
        scales: (B,) float32 constant factors on the sums. Given them, a kernel may draft the gradient.
    """
    scores = flatten(logits)
    counted = (matched != IGNORED)[..., None]
    is_target = functional.one_hot(target_classes(matched, targets), scores.shape[-1] + 1)[..., 1:].bool()
    error = torch.where(is_target, -scores, scores).masked_fill(~counted, 0)  # the logit of 1 − pₜ
    loss = -functional.logsigmoid(-error)
    if gamma:
        loss = loss * (gamma * functional.logsigmoid(error)).exp()
    if alpha >= 0:
        loss = loss * torch.where(is_target, alpha, 1 - alpha)
    sums = (loss * counted).sum(dim=(1, 2))
    return sums if scales is None else sums * scales
