"""Selects the highest scores of a head's output, ahead of NMS."""

import torch
from torch import Tensor

from anchorkit.kernels.types import Maps


def select_top(maps: Maps, threshold: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """From each image and each map, select the `count` highest values above `threshold`, compared in float32.

    NaN is never selected. Returns the images and the indices, both (n,) int64, and the (n,) float32 values,
    ordered by image and then index. An index is anchor · K + column, with anchors counted across the maps.
    """
    values = [view.flatten(1).float() for view in maps]
    masks = [_highest(level, level > threshold, count) for level in values]
    images, indices = torch.cat(masks, dim=1).nonzero(as_tuple=True)
    return images, indices, torch.cat(values, dim=1)[images, indices]


def _highest(values: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Return (B, n) bool: each row's `count` highest values among those allowed."""
    if count >= values.shape[1]:
        return allowed
    values = values.masked_fill(~allowed, -torch.inf)
    cut = values.topk(count + 1, dim=1).values[:, -1:]  # the highest value that may be left out
    above = values > cut
    level = allowed & (values == cut)
    return above | (
        level & (level.cumsum(dim=1, dtype=torch.int32) <= count - above.sum(dim=1, keepdim=True))
    )


def select_per_class(logits: Maps, threshold: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each image and class, select the `count` highest softmax probabilities above `threshold`.

    Column 0, background, gives none. Returns (n,) int64 rows, each image · K + column, (n,) int64 anchors and
    (n,) float32 probabilities, ordered by row and then anchor.
    """
    return select_top([probabilities_by_class(logits)], threshold, count)


def probabilities_by_class(logits: Maps) -> Tensor:
    """Return the softmax as one (B · K, A, 1, 1) float32 map, with 0 for background."""
    by_class = torch.cat([view.permute(0, 3, 1, 2).flatten(2) for view in logits], dim=2)
    probabilities = by_class.softmax(dim=1, dtype=torch.float32)
    probabilities[:, 0] = 0
    return probabilities.flatten(0, 1)[:, :, None, None]
