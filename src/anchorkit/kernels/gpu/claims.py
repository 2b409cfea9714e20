"""Gives each box one anchor of its own, by the Suitor algorithm.

Boxes and anchors rank their pairs by one strict order, so there is one stable matching, and the greedy rule
finds it. So does this, whatever the order in which programs run: a box proposes to the best anchor that would
have it, and the program carries on for whichever box that leaves without one. No program ever waits for
another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import OBJECT, anchor_by_index, iou_of, load_bounds, load_box, within
from anchorkit.kernels.gpu.keys import index_of, pack, value_of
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

# Above every packed IoU. A box that already has positives holds the best of them with this offer.
RESERVED = tl.constexpr(2**62)


def claim_anchors(
    matched: Tensor, grid: GridTables, targets: Targets, every_box: bool, min_iou: float
) -> Tensor:
    """Compute `reference.claim_anchors` with Triton."""
    matched = matched.contiguous()
    count = targets.boxes.shape[0]
    total = matched.numel()
    offers, reserved = targets.labels.new_zeros(total + count).split_with_sizes((total, count))
    size = block_size(512, total, 2**18)
    if count and not every_box:
        launch(
            _find_reserved,
            blocks(total, size),
            *dense(matched, targets.boxes, targets.roles, targets.offsets, targets.bounds),
            *dense(grid.edges, grid.layout),
            *(reserved, total, grid.num_anchors, grid.num_levels),
            ANCHORS=size,
        )
    sizes = walk_sizes(count)
    launch(
        _propose,
        blocks(count, sizes["BOXES"]),
        *dense(targets.boxes, targets.images, targets.roles, targets.offsets, targets.bounds),
        *dense(grid.edges, grid.layout, grid.metrics),
        *(reserved, offers, count, grid.layout.shape[0], grid.num_anchors, min_iou),
        **sizes,
    )
    claimed = torch.empty_like(matched, memory_format=torch.contiguous_format)
    launch(_accept, blocks(total, size), matched, offers, claimed, total, ANCHORS=size)
    return claimed


@kernel
def _find_reserved(
    matched: Pointer,
    boxes: Pointer,
    roles: Pointer,
    offsets: Pointer,
    bounds: Pointer,
    edges: Pointer,
    layout: Pointer,
    reserved: Pointer,
    total: tl.int64,
    anchors: int,
    levels: int,
    ANCHORS: tl.constexpr,
) -> None:
    """Find each box's positive of highest IoU."""
    place = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    number = tl.load(matched + place, place < total, -1)
    if tl.max(number) >= 0:
        place = tl.minimum(place, total - 1)
        image = place // anchors
        anchor = (place % anchors).to(tl.int32)
        index = tl.load(offsets + image) + number
        positive = (number >= 0) & (index < tl.load(offsets + image + 1))
        corners = anchor_by_index(edges, layout, levels, anchor)
        eligible = (tl.load(roles + index, positive, 0) == OBJECT) & within(
            corners, load_bounds(bounds, image)
        )
        iou = tl.where(eligible, iou_of(load_box(boxes, index, positive), corners), 0.0)
        tl.atomic_max(reserved + index, pack(iou, anchor), positive, sem="relaxed")


@kernel
def _propose(
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    offsets: Pointer,
    bounds: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    reserved: Pointer,
    offers: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    min_iou: float,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    grid = edges, layout, metrics, shapes
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    own_box, image, usable = load_objects(boxes, images, roles, index, count)
    limits = load_bounds(bounds, image)
    first_box = tl.load(offsets + image)
    held = offers + image * anchors

    # Each row acts for box `number`, which last lost the pair `lost` and is searching down to IoU `depth`.
    number = (index - first_box).to(tl.int32)
    lost = tl.full((BOXES, 1), RESERVED, tl.int64)
    depth = reachable_iou(grid, own_box, limits)

    kept = tl.load(reserved + index, index < count, 0)
    beaten = _offer(held, index_of(kept), lost, kept > 0, STEP)
    active = tl.where(kept > 0, beaten > 0, usable)
    number, lost, depth = _take_over(beaten, index_of(kept), number, lost, depth)

    while tl.max(active.to(tl.int32)) > 0:
        box = load_box(boxes, first_box + number, active)
        depth = tl.maximum(depth, min_iou)
        pair = _best_open_pair(grid, box, limits, number, held, lost, depth, min_iou, active, STEP)
        iou, anchor = value_of(pair), index_of(pair)

        # A pair above the depth searched is certainly the best. Otherwise search deeper, as far as `min_iou`.
        proposes = (pair > 0) & (iou >= depth)
        deepens = active & ~proposes & (depth > min_iou)
        depth = tl.where(pair > 0, iou, tl.where(depth > 1e-4, 0.7 * depth, 0.0))
        beaten = _offer(held, anchor, pack(iou, number), proposes, STEP)
        active = deepens | (beaten > 0)
        number, lost, depth = _take_over(beaten, anchor, number, lost, depth)


@triton.jit
def _best_open_pair(
    grid: Blocks,
    box: Blocks,
    limits: Blocks,
    number: Block,
    held: Pointer,
    lost: Block,
    depth: Block,
    min_iou: Block,
    active: Block,
    STEP: tl.constexpr,
) -> Block:
    """Return the packed IoU and anchor of the best pair after `lost` that would win its anchor, or 0.

    Offers only rise, so a stale one costs a refused proposal and no more.
    """
    best = tl.full(lost.shape, 0, tl.int64)
    for first in range(0, grid[3], SHAPES):
        _, exists, x, y = load_shapes(grid, first)
        windows = iou_windows(x, y, box, depth, active & exists)
        for start in range(0, walk_length(windows), STEP):
            anchor, corners, real = candidates(grid, first, windows, limits, start, STEP)
            iou = iou_of(box, corners)
            pair = pack(iou, anchor)
            wins = pack(iou, number) > tl.load(held + anchor, volatile=True)
            pair = tl.where(real & (iou > min_iou) & (iou > 0) & (pair < lost) & wins, pair, 0)
            best = tl.maximum(best, tl.max(pair, 1, keep_dims=True))
    return best


@triton.jit
def _offer(held: Pointer, anchor: Block, offer: Block, wanted: Block, STEP: tl.constexpr) -> Block:
    """Make an offer, and return the loser: this one, the one that it displaced, or 0."""
    # One lane of a full block makes the offer and a reduction shares the answer, so that all threads agree.
    lane = tl.arange(0, STEP)[None, :]
    offer = tl.where(wanted & (lane == 0), offer, 0)
    previous = tl.atomic_max(held + anchor + lane, offer, offer > 0, sem="relaxed")
    return tl.max(tl.where(offer > 0, tl.minimum(previous, offer), 0), 1, keep_dims=True)


@triton.jit
def _take_over(beaten: Block, anchor: Block, number: Block, lost: Block, depth: Block) -> Blocks:
    """Where an offer for `anchor` was beaten, act for its box from that pair on."""
    iou = value_of(beaten)
    return (
        tl.where(beaten > 0, index_of(beaten), number),
        tl.where(beaten > 0, pack(iou, anchor), lost),
        tl.where(beaten > 0, 0.9 * iou, depth),
    )


@kernel
def _accept(
    matched: Pointer, offers: Pointer, claimed: Pointer, total: tl.int64, ANCHORS: tl.constexpr
) -> None:
    anchor = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    present = anchor < total
    offer = tl.load(offers + anchor, present, 0)
    match = tl.where((offer > 0) & (offer < RESERVED), index_of(offer), tl.load(matched + anchor, present, 0))
    tl.store(claimed + anchor, match, present)
