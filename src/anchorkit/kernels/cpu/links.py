"""Chains the pairs that share an anchor."""

import numpy as np
import torch
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.types import BACKGROUND, Targets


def link_pairs(
    images: Tensor, anchors: Tensor, boxes: Tensor, targets: Targets, num_anchors: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.link_pairs` with Numba."""
    shape = targets.batch_size, num_anchors
    matched = np.full(shape, BACKGROUND, np.int32)
    last = np.full(shape, -1, np.int32)
    previous = _link(array(images), array(anchors), array(boxes), array(targets.offsets), matched, last)
    return torch.from_numpy(matched), torch.from_numpy(last), torch.from_numpy(previous)


@kernel
def _link(images: Array, anchors: Array, boxes: Array, offsets: Array, matched: Array, last: Array) -> Array:
    previous = np.full(len(anchors), -1, np.int32)
    for pair in range(len(anchors)):
        image, anchor, box = images[pair], anchors[pair], boxes[pair]
        if 0 <= image < last.shape[0] and 0 <= anchor < last.shape[1] and 0 <= box < offsets[-1]:
            previous[pair], last[image, anchor] = last[image, anchor], pair
            matched[image, anchor] = box - offsets[image]
    return previous
