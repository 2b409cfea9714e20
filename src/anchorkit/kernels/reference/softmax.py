"""The softmax cross-entropy, for training and for hard-negative mining."""

from torch import Tensor

from anchorkit.kernels.reference.dense import flatten, target_classes
from anchorkit.kernels.types import IGNORED, Maps, Targets


def softmax_loss(logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
    """Return (B,): cross-entropy summed over the anchors that are not ignored. Background is column 0."""
    counted = matched != IGNORED
    scores = flatten(logits).masked_fill(~counted[..., None], 0)
    loss = -scores.log_softmax(dim=-1).gather(2, target_classes(matched, targets)[..., None])
    return (loss[..., 0] * counted).sum(dim=1)


def background_loss(logits: Maps) -> Tensor:
    """Return (B, A): each anchor's cross-entropy if it were background. It has no gradient."""
    return -flatten(logits).detach().log_softmax(dim=-1)[..., 0]
