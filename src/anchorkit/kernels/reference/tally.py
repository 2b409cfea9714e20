"""Counts the positive anchors of each box, by class and size."""

import torch
from torch import Tensor

from anchorkit.geometry.boxes import area
from anchorkit.geometry.size_bands import SIZE_EDGES
from anchorkit.kernels.types import Targets


def tally_positives(matched: Tensor, paired: Tensor | None, targets: Targets, num_classes: int) -> Tensor:
    """Return (classes, size bands, 3) int64: the usable boxes, those with no positive, and the positives.

    Args:
        matched: (B, A) int32.
        paired: (P,) contiguous int64: the packed box of each pair, or -1, to count in place of `matched`.
    """
    if paired is None:
        paired = torch.where(matched >= 0, matched + targets.offsets[:-1, None], -1).flatten()
    positives = paired.new_zeros(len(targets.boxes) + 1).index_add(0, paired + 1, torch.ones_like(paired))[1:]
    bands = (area(targets.boxes)[:, None] >= targets.boxes.new_tensor(SIZE_EDGES).square()).sum(dim=1)
    counts = torch.stack([torch.ones_like(positives), positives == 0, positives], dim=1)
    table = counts.new_zeros(num_classes, len(SIZE_EDGES) + 1, 3)
    return table.index_put((targets.labels, bands), counts * targets.usable[:, None], accumulate=True)
