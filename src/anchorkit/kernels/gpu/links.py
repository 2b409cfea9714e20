"""Chains the pairs that share an anchor, with no sort.

A link keeps the highest pair that it is offered, and the loser is offered to the winner's own link. Every
pair ends in one link, below that link's owner, so the chain is in order whichever program runs first.
"""

import torch
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.boxes import BACKGROUND
from anchorkit.kernels.gpu.launch import Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.types import Targets


def link_pairs(
    images: Tensor, anchors: Tensor, boxes: Tensor, targets: Targets, num_anchors: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.link_pairs` with Triton."""
    count = anchors.shape[0]
    batch_size = targets.batch_size
    last = anchors.new_full((batch_size, num_anchors), -1, dtype=torch.int32)
    previous, matched = last.new_full((count,), -1), torch.empty_like(last)
    size = block_size(128, count, 2**16)
    launch(
        _link,
        blocks(count, size),
        *(*dense(images, anchors, boxes), last, previous),
        *(count, batch_size, num_anchors, targets.boxes.shape[0]),
        PAIRS=size,
    )
    size = block_size(1024, last.numel(), 2**18)
    launch(
        _match_last,
        blocks(last.numel(), size),
        *(last, *dense(boxes, targets.offsets), matched, last.numel(), num_anchors),
        ANCHORS=size,
    )
    return matched, last, previous


@kernel
def _link(
    images: Pointer,
    anchors: Pointer,
    boxes: Pointer,
    last: Pointer,
    previous: Pointer,
    count: int,
    batch_size: int,
    num_anchors: int,
    num_boxes: int,
    PAIRS: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    image = tl.load(images + pair, pair < count, 0)
    box = tl.load(boxes + pair, pair < count, 0)
    anchor = tl.load(anchors + pair, pair < count, -1)
    used = (anchor >= 0) & (anchor < num_anchors) & (image >= 0) & (image < batch_size)
    used &= (box >= 0) & (box < num_boxes)
    held = tl.where(used, tl.atomic_max(last + image * num_anchors + anchor, pair, used, sem="relaxed"), -1)
    while tl.max(held) >= 0:
        winner, pair = tl.maximum(held, pair), tl.minimum(held, pair)
        held = tl.where(held >= 0, tl.atomic_max(previous + winner, pair, held >= 0, sem="relaxed"), -1)


@kernel
def _match_last(
    last: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    matched: Pointer,
    total: int,
    num_anchors: int,
    ANCHORS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    pair = tl.load(last + place, place < total, -1)
    box = tl.load(boxes + pair, pair >= 0, 0) - tl.load(offsets + place // num_anchors, pair >= 0, 0)
    tl.store(matched + place, tl.where(pair >= 0, box, BACKGROUND), place < total)
