"""The class loss of YOLOv8 and later: BCE against each match's quality."""

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.kernels.reference.dense import flatten, target_classes
from anchorkit.kernels.types import IGNORED, Maps, Targets


def quality_loss(logits: Maps, matched: Tensor, quality: Tensor, targets: Targets, scale: Tensor) -> Tensor:
    """Return (): the BCE of every class of the anchors that are not ignored, summed, times the () `scale`.

    A positive's target is its `quality`, (B, A) contiguous float32, for its box's class. All others are 0.
    Ignored anchors add nothing even where their logits are NaN.
    """
    counted = (matched != IGNORED)[..., None]
    scores = flatten(logits).masked_fill(~counted, 0)
    is_target = functional.one_hot(target_classes(matched, targets), scores.shape[-1] + 1)[..., 1:].bool()
    wanted = torch.where(is_target, quality[..., None], 0)
    loss = -functional.logsigmoid(-scores) - wanted * scores  # PyTorch's BCE rounds away a background's 1e-5
    return (loss * counted).sum() * scale
