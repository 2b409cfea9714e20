"""Greedy non-maximum suppression."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.iou import centre_distance, overlap
from anchorkit.geometry.rotated import exact_iou

_FEW_BOXES = 256  # For up to this many, NMS is not worth the second that importing torchvision takes.
_SLAB = 1024  # boxes that NMS compares with each other at a time


def nms(
    boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, exponent: float, limit: int
) -> Tensor:
    """Return (n,) bool: the boxes that greedy NMS keeps, at most `limit` in each image.

    A kept box suppresses later ones of its image and group whose IoU with it is above `threshold`, compared
    in float32. If `exponent` is not 0, DIoU's penalty to that power is first subtracted from the IoU.

    Args:
        boxes: (n, 4) contiguous, finite float32 xyxy, image after image, each image's best first.
        groups: (n,) contiguous int64, small and not negative: classes or levels.
        offsets: (B + 1,) int64: where each image's boxes start.
    """

    def exceeds(earlier: Tensor, later: Tensor) -> Tensor:
        score = overlap(earlier[:, None], later)
        if exponent:
            score = score - centre_distance(earlier[:, None], later) ** exponent
        return score > threshold

    keep = torch.zeros_like(groups, dtype=torch.bool)
    for start, stop in pairwise(offsets.tolist()):
        image = slice(start, stop)
        if exponent or stop - start <= _FEW_BOXES:
            kept = _kept_by_matrices(boxes[image], groups[image], exceeds, limit)
        else:
            kept = _kept_by_torchvision(boxes[image], groups[image], threshold)
        keep[image].index_fill_(0, kept[:limit], True)
    return keep


def oriented_nms(boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, limit: int) -> Tensor:
    """Return what `nms` does, for (n, 5) float32 or float64 oriented boxes.

    Their exact IoU is computed in float64, and rounded to float32 before it meets the threshold.
    """

    def exceeds(earlier: Tensor, later: Tensor) -> Tensor:
        # Only boxes whose circumscribed circles meet can overlap. The margin is for rounding.
        radii = 0.501 * (earlier[:, None, 2:4].norm(dim=2) + later[:, 2:4].norm(dim=1))
        table = torch.hypot(earlier[:, None, 0] - later[:, 0], earlier[:, None, 1] - later[:, 1]) <= radii
        rows, columns = table.nonzero(as_tuple=True)
        table[rows, columns] = exact_iou(earlier[rows], later[columns]).float() > threshold
        return table

    keep = torch.zeros_like(groups, dtype=torch.bool)
    for start, stop in pairwise(offsets.tolist()):
        image = slice(start, stop)
        kept = _kept_by_matrices(boxes[image], groups[image], exceeds, limit)
        keep[image].index_fill_(0, kept[:limit], True)
    return keep


def _kept_by_matrices(
    boxes: Tensor, groups: Tensor, exceeds: Callable[[Tensor, Tensor], Tensor], limit: int
) -> Tensor:
    """Return the rising indices of one image's kept boxes, or at least the first `limit` of them.

    `exceeds` takes n and m boxes, and returns (n, m) bool: which pairs overlap by more than the threshold.
    """

    def suppresses(earlier: Tensor, later: Tensor) -> Tensor:
        rivals = (groups[earlier, None] == groups[later]) & (earlier[:, None] < later)
        return rivals & exceeds(boxes[earlier], boxes[later])

    kept = groups[:0]
    for slab in torch.arange(len(boxes), device=boxes.device).split(_SLAB):
        if len(kept) >= limit:
            break
        spared = torch.ones_like(slab, dtype=torch.bool)
        for earlier in kept.split(_SLAB):
            spared &= ~suppresses(earlier, slab).any(dim=0)
        within = suppresses(slab, slab)
        # A box is kept if no kept box suppresses it. Each round settles one more link of every such chain.
        alive = spared
        while not torch.equal(alive, update := spared & ~(within & alive[:, None]).any(dim=0)):
            alive = update
        kept = torch.cat([kept, slab[alive]])
    return kept


def _kept_by_torchvision(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Return the rising indices of one image's kept boxes.

    Each group has a call of its own, since `batched_nms` moves groups apart, which rounds their corners.
    """
    import torchvision

    sorted_groups, order = groups.sort(stable=True)
    sizes = sorted_groups.unique_consecutive(return_counts=True)[1].tolist()
    scores = -torch.arange(max(sizes), dtype=torch.float32, device=boxes.device)  # no two tie
    kept = [
        members[torchvision.ops.nms(corners, scores[: len(members)], float(np.float32(threshold)))]
        for members, corners in zip(order.split(sizes), boxes[order].split(sizes), strict=True)
    ]
    return torch.cat(kept).sort().values
