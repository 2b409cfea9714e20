"""Chains together the pairs of a box and an anchor that share their anchor."""

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.kernels.types import BACKGROUND, Targets


def link_pairs(
    images: Tensor, anchors: Tensor, boxes: Tensor, targets: Targets, num_anchors: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Chain the pairs on each anchor. Return `matched`, and the `last` and `previous` of `LinkedPairs`.

    `matched` has each anchor's last pair's box. A pair whose image, anchor or box is absent is padding.

    Args:
        images, anchors, boxes: (P,) int64. The boxes count among the packed targets.
    """
    shape = targets.batch_size, num_anchors
    pairs = torch.stack([images, anchors, boxes], dim=1)
    used = (
        ((pairs >= 0) & (pairs < pairs.new_tensor([*shape, len(targets.boxes)]))).all(dim=1).nonzero()[:, 0]
    )
    places, order = (images * num_anchors + anchors)[used].sort(stable=True)
    order = used[order]
    ends = places != functional.pad(places, (0, 1), value=-1)[1:]

    previous, last = torch.full_like(anchors, -1), anchors.new_full(shape, -1)
    previous[order[1:]] = order.masked_fill(ends, -1)[:-1]
    last.view(-1)[places[ends]] = order[ends]
    matched = torch.full_like(last, BACKGROUND)
    matched.view(-1)[places[ends]] = (boxes[order] - targets.offsets[images[order]])[ends]
    return matched.int(), last.int(), previous.int()
