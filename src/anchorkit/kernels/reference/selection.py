"""Operators that keep the best of many. Ties go to the lowest index."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.iou import centre_distance, overlap
from anchorkit.kernels.types import BACKGROUND, IGNORED, Maps

_FEW_BOXES = 256  # NMS on no more is not worth the second that importing torchvision takes
_SLAB = 1024  # boxes that NMS compares with each other at a time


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
    cut = values.topk(count + 1, dim=1).values[:, -1:]  # the best that may find no room
    above, level = values > cut, allowed & (values == cut)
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
    keep = torch.zeros_like(groups, dtype=torch.bool)
    for start, stop in pairwise(offsets.tolist()):
        image = slice(start, stop)
        if exponent or stop - start <= _FEW_BOXES:
            kept = _kept_by_matrices(boxes[image], groups[image], threshold, exponent, limit)
        else:
            kept = _kept_by_torchvision(boxes[image], groups[image], threshold)
        keep[image].index_fill_(0, kept[:limit], True)
    return keep


def _kept_by_matrices(boxes: Tensor, groups: Tensor, threshold: float, exponent: float, limit: int) -> Tensor:
    """Return the rising indices of one image's kept boxes, or at least the first `limit` of them."""

    def suppresses(earlier: Tensor, later: Tensor) -> Tensor:
        score = overlap(boxes[earlier, None], boxes[later])
        if exponent:
            score = score - centre_distance(boxes[earlier, None], boxes[later]) ** exponent
        return (score > threshold) & (groups[earlier, None] == groups[later]) & (earlier[:, None] < later)

    kept = groups[:0]
    for slab in torch.arange(len(boxes), device=boxes.device).split(_SLAB):
        if len(kept) >= limit:
            break
        spared, within = ~suppresses(kept, slab).any(dim=0), suppresses(slab, slab)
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
