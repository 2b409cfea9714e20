"""Ultralytics' rule for suppressing oriented boxes, without its N × N matrix.

The rule is Fast NMS by ProbIoU: a box goes if it overlaps any better one, even one that goes too. So no
verdict depends on another, and only the pairs that lie close enough to overlap need to be measured.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from ultralytics.utils import metrics

_PAIRS_AT_A_TIME = {"cpu": 2**17, "cuda": 2**22}
_LONGEST_DISTANCE = 20.0  # At this Bhattacharyya distance, ProbIoU is below 0 in float32.
_SLACK = 1.05  # for rounding


def fast_nms(boxes: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Return (n,) bool: the boxes whose ProbIoU with every earlier box of their group is at most `threshold`.

    Args:
        boxes: (n, 5) finite float32 oriented boxes, each group's best first.
        groups: (n,) int64, not negative.
    """
    keep = torch.ones_like(groups, dtype=torch.bool)
    for first, second in _nearby_pairs(boxes[:, :2], _reach(boxes, threshold), groups):
        better, worse = torch.minimum(first, second), torch.maximum(first, second)
        # This is Ultralytics' own function, so that a pair at the threshold is rounded to the same side.
        overlaps = metrics.probiou(boxes.index_select(0, better), boxes.index_select(0, worse))
        keep[worse[overlaps.flatten() > threshold]] = False
    return keep


def _reach(boxes: Tensor, threshold: float) -> Tensor:
    """Return (n, 2) pixels along x and y. Boxes further apart than the sum of theirs are not above threshold.

    Along any axis, the Bhattacharyya distance of two Gaussians is at least gap² / (4 (σ₁² + σ₂²)), and
    ProbIoU is 1 − √(1 − exp(−distance)).
    """
    distance = -math.log(max(1 - (1 - threshold) ** 2, math.exp(-_LONGEST_DISTANCE)))
    own_variances = boxes[:, 2:4].square() / 12
    cosine_squared = boxes[:, 4:].cos().square()
    variances = torch.lerp(own_variances.flip(1), own_variances, cosine_squared)
    return _SLACK * 2 * (distance * variances).sqrt()


def _nearby_pairs(centres: Tensor, reach: Tensor, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, a bounded number at a time, the indices of every two boxes of one group that are within reach.

    Once the boxes are sorted by where their reach begins along x, each one's partners follow it directly.
    """
    near, far = (centres - reach).double(), (centres + reach).double()
    line = groups * (far[:, 0].max() - near[:, 0].min() + 1)  # The groups lie one after another along x.
    lefts, order = (near[:, 0] + line).sort()
    rights = (far[:, 0] + line)[order]
    rows, row_reach = centres[order, 1], reach[order, 1]
    places = torch.arange(len(order), device=order.device)
    counts = torch.searchsorted(lefts, rights, right=True) - places - 1
    starts = counts.cumsum(0) - counts

    step = _PAIRS_AT_A_TIME.get(order.device.type, _PAIRS_AT_A_TIME["cpu"])
    marks = torch.arange(0, int(counts.sum()), step, device=order.device)
    for start, stop in pairwise([*torch.searchsorted(starts, marks).tolist(), len(order)]):
        first = torch.repeat_interleave(counts[start:stop]) + start
        number = torch.arange(len(first), device=order.device) + starts[start : start + 1]
        second = first + 1 + number - starts.index_select(0, first)
        gaps = (rows.index_select(0, first) - rows.index_select(0, second)).abs()
        is_near = gaps <= row_reach.index_select(0, first) + row_reach.index_select(0, second)
        near_pairs = is_near.nonzero()[:, 0]
        yield order[first[near_pairs]], order[second[near_pairs]]
