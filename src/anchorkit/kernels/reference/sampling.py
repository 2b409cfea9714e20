"""Samples the anchors that a loss is computed on."""

import torch
from torch import Tensor

from anchorkit.kernels.types import BACKGROUND, IGNORED


def subsample(matched: Tensor, priority: Tensor, quotas: Tensor) -> Tensor:
    """Return a copy of `matched` (B, A) that ignores all but the anchors of highest priority.

    Args:
        priority: (B, A) contiguous float32. NaN counts as infinite, so that a broken head shows in the loss.
        quotas: (B, 2) contiguous int64: the most positives and the most background anchors that an image
            keeps.
    """
    order = priority.nan_to_num(torch.inf, torch.inf, -torch.inf).argsort(dim=1, descending=True, stable=True)
    ranked = matched.gather(1, order)
    for members, quota in zip((ranked >= 0, ranked == BACKGROUND), quotas.T, strict=True):
        ranked = ranked.masked_fill(members & (members.cumsum(dim=1) > quota[:, None]), IGNORED)
    return torch.empty_like(matched).scatter(1, order, ranked)
