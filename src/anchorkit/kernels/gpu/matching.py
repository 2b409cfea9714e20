"""Matches by IoU thresholds: boxes bid for the anchors in their windows, and the highest bid wins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import BACKGROUND, IGNORED, iou_of, load_bounds
from anchorkit.kernels.gpu.keys import LAST_INDEX, index_of, pack, value_of
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.windows import (
    SHAPES,
    candidates,
    iou_windows,
    load_objects,
    load_shapes,
    reachable_iou,
    walk_length,
    walk_sizes,
)
from anchorkit.kernels.types import Targets

# With a box's index added, a bid that beats every IoU and every earlier box's claim.
CLAIM = tl.constexpr(2**62)


def match_iou(
    grid: GridTables, targets: Targets, low: float, high: float, promotion: str, min_iou: float
) -> Tensor:
    """Compute `reference.match_iou` with Triton."""
    count, shapes = targets.boxes.shape[0], grid.layout.shape[0]
    total = targets.batch_size * grid.num_anchors
    threshold = min(low, high)

    # One allocation, so that one launch clears it.
    parts = total, targets.batch_size * shapes, blocks(total, 8)
    bids, floors, flags = targets.labels.new_zeros(sum(parts)).split_with_sizes(parts)
    promoted = flags.view(torch.int8)

    best = None
    if promotion != "none":
        best = _best_keys(grid, targets, floors if promotion == "ties" else None, threshold, min_iou)
    sizes = walk_sizes(count)
    launch(
        _bid,
        blocks(count, sizes["BOXES"]),
        *dense(targets.boxes, targets.images, targets.roles, targets.offsets, targets.bounds),
        *dense(grid.edges, grid.layout, grid.metrics),
        *(best, floors, bids, promoted, count, shapes, grid.num_anchors, threshold, min_iou),
        PROMOTION=promotion,
        **sizes,
    )
    matched = bids.new_empty((targets.batch_size, grid.num_anchors), dtype=torch.int32)
    size = block_size(1024, total, 2**18)
    launch(_award, blocks(total, size), bids, promoted, matched, total, low, high, ANCHORS=size)
    return matched


def best_anchors(grid: GridTables, targets: Targets) -> tuple[Tensor, Tensor]:
    """Compute `reference.best_anchors` with Triton."""
    keys = _best_keys(grid, targets, None, 0.0, 0.0)
    anchors = ((keys & LAST_INDEX.value) ^ LAST_INDEX.value).masked_fill_(keys == 0, -1)
    return (keys >> 32).int().view(torch.float32), anchors


def _best_keys(
    grid: GridTables, targets: Targets, floors: Tensor | None, low: float, min_iou: float
) -> Tensor:
    """Return (N,) int64: each box's highest IoU packed with the first anchor that has it, or 0."""
    count = targets.boxes.shape[0]
    best, sizes = targets.labels.new_empty(count), walk_sizes(count)
    launch(
        _find_best,
        blocks(count, sizes["BOXES"]),
        *dense(targets.boxes, targets.images, targets.roles, targets.bounds),
        *dense(grid.edges, grid.layout, grid.metrics),
        *(best, floors, count, grid.layout.shape[0], low, min_iou),
        **sizes,
    )
    return best


@kernel
def _find_best(
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    bounds: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    best: Pointer,
    floors: Pointer,
    count: int,
    shapes: int,
    low: float,
    min_iou: float,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    grid = edges, layout, metrics, shapes
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    box, image, usable = load_objects(boxes, images, roles, index, count)
    limits = load_bounds(bounds, image)
    reached = reachable_iou(grid, box, limits)
    key = tl.full((BOXES, 1), 0, tl.int64)
    for first in range(0, shapes, SHAPES):
        _, exists, x, y = load_shapes(grid, first)
        windows = iou_windows(x, y, box, reached, usable & exists)
        for start in range(0, walk_length(windows), STEP):
            anchor, corners, real = candidates(grid, first, windows, limits, start, STEP)
            iou = iou_of(box, corners)
            key = tl.maximum(key, tl.max(tl.where(real & (iou > 0), pack(iou, anchor), 0), 1, keep_dims=True))
    tl.store(best + index, key, index < count)

    if floors is not None:
        highest = value_of(key)
        _lower_floors(
            grid, box, highest, (highest > 0) & (highest >= min_iou) & (highest < low), floors, image
        )


@triton.jit
def _lower_floors(
    grid: Blocks, box: Blocks, highest: Block, wanted: Block, floors: Pointer, image: Block
) -> None:
    """Record, for each image and shape, the least IoU at which an anchor may be promoted.

    A promoted anchor goes to its own best box. That box's IoU with it may be under the low threshold, but it
    is not under the promoter's, so every box must search the shape down to this floor. The bits are stored
    inverted: zero is then no floor, and the maximum is the lowest.
    """
    inverted = (highest.to(tl.int32, bitcast=True) ^ LAST_INDEX).to(tl.int64)
    for first in range(0, grid[3], SHAPES):
        shape, exists, x, y = load_shapes(grid, first)
        floor = tl.where(iou_windows(x, y, box, highest, wanted & exists)[3] > 0, inverted, 0)
        tl.atomic_max(floors + image * grid[3] + shape, floor, floor > 0, sem="relaxed")


@triton.jit
def _load_floors(floors: Pointer, low: Block) -> Block:
    inverted = tl.load(floors).to(tl.int32)
    return tl.where(inverted > 0, (inverted ^ LAST_INDEX).to(tl.float32, bitcast=True), low)


@kernel
def _bid(
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    offsets: Pointer,
    bounds: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    best: Pointer,
    floors: Pointer,
    bids: Pointer,
    promoted: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    low: float,
    min_iou: float,
    PROMOTION: tl.constexpr,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    grid = edges, layout, metrics, shapes
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    box, image, usable = load_objects(boxes, images, roles, index, count)
    limits = load_bounds(bounds, image)
    number, row = index - tl.load(offsets + image), image * anchors
    if PROMOTION != "none":
        key = tl.load(best + index, usable, 0)
        highest = value_of(key)
        promotes = (highest > 0) & (highest >= min_iou)
    if PROMOTION == "claim-first":
        tl.atomic_max(bids + row + index_of(key), number + CLAIM, promotes, sem="relaxed")

    for first in range(0, shapes, SHAPES):
        shape, exists, x, y = load_shapes(grid, first)
        threshold = _load_floors(floors + image * shapes + shape, low)
        if PROMOTION == "claim-ties":
            threshold = tl.where(promotes, tl.minimum(threshold, highest), threshold)
        windows = iou_windows(x, y, box, threshold, usable & exists)
        for start in range(0, walk_length(windows), STEP):
            anchor, corners, real = candidates(grid, first, windows, limits, start, STEP)
            iou = iou_of(box, corners)
            bid = pack(iou, number)
            if PROMOTION == "claim-ties":
                bid = tl.where(promotes & (iou == highest), number + CLAIM, bid)
            if PROMOTION == "ties":
                tl.store(promoted + row + anchor, 1, real & promotes & (iou == highest))
            tl.atomic_max(bids + row + anchor, bid, real & (iou > 0), sem="relaxed")


@kernel
def _award(
    bids: Pointer,
    promoted: Pointer,
    matched: Pointer,
    total: tl.int64,
    low: float,
    high: float,
    ANCHORS: tl.constexpr,
) -> None:
    anchor = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    present = anchor < total
    bid = tl.load(bids + anchor, present, 0)
    iou = value_of(bid)
    positive = (iou >= high) | (tl.load(promoted + anchor, present, 0) != 0)
    match = tl.where(positive, index_of(bid), tl.where(iou >= low, IGNORED, BACKGROUND))
    match = tl.where(bid >= CLAIM, (bid - CLAIM).to(tl.int32), match)
    tl.store(matched + anchor, tl.where(bid > 0, match, BACKGROUND), present)
