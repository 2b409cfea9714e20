"""Matches boxes that lie on no grid. Every pair's IoU is computed, and none is stored."""

import torch
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.boxes import OBJECT, iou_of, load_box
from anchorkit.kernels.gpu.keys import index_of, pack, value_of
from anchorkit.kernels.gpu.launch import Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.types import Targets


def best_boxes(queries: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Compute `reference.best_boxes` with Triton."""
    batch_size, count = queries.shape[:2]
    best = queries.new_empty(batch_size, count)
    numbers = queries.new_empty(batch_size, count, dtype=torch.int32)
    size = block_size(128, count, 8192)
    tiles = blocks(count, size)
    launch(
        _match_queries,
        batch_size * tiles,
        *dense(queries, targets.boxes, targets.roles, targets.offsets),
        *(best, numbers, tiles, count),
        QUERIES=size,
        BOXES=block_size(8, targets.boxes.shape[0], 128),
    )
    return best, numbers


@kernel
def _match_queries(
    queries: Pointer,
    boxes: Pointer,
    roles: Pointer,
    offsets: Pointer,
    best: Pointer,
    numbers: Pointer,
    tiles: int,
    count: int,
    QUERIES: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    image = (tl.program_id(0) // tiles).to(tl.int64)
    place = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)[None, :]
    present = place < count
    query = load_box(queries, image * count + place, present)

    key = tl.full((1, QUERIES), 0, tl.int64)
    first, stop = tl.load(offsets + image), tl.load(offsets + image + 1)
    for start in range(first, stop, BOXES):
        index = start + tl.arange(0, BOXES)[:, None].to(tl.int64)
        usable = (index < stop) & (tl.load(roles + index, index < stop, 0) == OBJECT)
        # A query that is not finite has an IoU of 0 or NaN, and neither is above 0.
        iou = iou_of(load_box(boxes, index, usable), query)
        key = tl.maximum(
            key, tl.max(tl.where(usable & (iou > 0), pack(iou, index - first), 0), 0, keep_dims=True)
        )
    tl.store(best + image * count + place, value_of(key), present)
    tl.store(numbers + image * count + place, tl.where(key > 0, index_of(key), -1), present)
