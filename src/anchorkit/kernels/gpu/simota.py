"""SimOTA. The classes' BCE is summed once for each marked anchor, and a box then corrects it for its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels import types
from anchorkit.kernels.gpu.boxes import COLUMNS, LAYOUT_WIDTH, ROWS, anchor_index, iou_of, load_box
from anchorkit.kernels.gpu.centres import begin_walk, launch_walk, load_window, mark, walk_anchors
from anchorkit.kernels.gpu.contests import (
    add_picks,
    check_count,
    find_anchors,
    is_listed,
    launch_anchors,
    load_owners,
    new_shortlists,
    shortlist,
)
from anchorkit.kernels.gpu.keys import pack, pack_signed, value_of
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, blocks, dense, kernel
from anchorkit.kernels.gpu.scores import load_logits, sigmoid, usable_part
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile
from anchorkit.kernels.gpu.windows import load_objects
from anchorkit.kernels.types import Maps, Targets

COST_IOU_EPSILON = tl.constexpr(types.COST_IOU_EPSILON)
OUTSIDER_COST = tl.constexpr(types.OUTSIDER_COST)


def match_simota(
    logits: Maps,
    objectness: Tensor | None,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    iou_weight: float,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.match_simota` with Triton."""
    check_count(count)
    tiling = Tiling(logits)
    shape = targets.batch_size, grid.num_anchors
    # One allocation, so that one launch clears it.
    total = shape[0] * shape[1]
    parts = total, total, blocks(total, 8)
    picks, bids, flags = targets.labels.new_zeros(sum(parts)).split_with_sizes(parts)
    marked, absences = flags.view(torch.bool), predicted.new_empty(shape)
    matched, quality = windows.new_empty(shape), predicted.new_empty(shape)

    marks = marked, *dense(objectness), absences
    contest = *dense(predicted, targets.boxes, targets.offsets), picks, bids
    mark(marked, grid, targets, windows)
    tiling.launch(_sum_background_costs, *marks)
    launch_walk(
        _pick,
        grid,
        windows,
        *(*tiling.description(), *marks, *contest),
        *(*dense(targets.labels, targets.images, targets.roles), count, float(iou_weight)),
        warps=1,  # every box sweeps its whole image, so none holds up the rest
    )
    launch_anchors(_settle, matched, *contest, quality)
    return matched, quality


@triton.jit
def _probability(logit: Block, objectness: Pointer, place: Block, mask: Block) -> Block:
    score = sigmoid(logit)
    if objectness is not None:
        score = tl.sqrt_rn(score * sigmoid(tl.load(objectness + place, mask, 0)))
    return usable_part(score)


@triton.jit
def _negative_log(probability: Block) -> Block:
    """Return −ln, capped as in PyTorch's BCE."""
    return tl.minimum(-tl.log(probability), 100.0)


@kernel
def _sum_background_costs(
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    marked: Pointer,
    objectness: Pointer,
    absences: Pointer,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write each marked anchor's BCE if every class were absent."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    place = spot[0] * anchors + anchor
    wanted = tl.load(marked + place, present, 0) != 0
    if tl.max(wanted.to(tl.int32)) > 0:
        rows, stride = find_rows(logits, table, spot)
        total = tl.full((anchor + column_block(0, WIDTH, AXIS)).shape, 0, tl.float32)
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            logit = tl.load(rows + column * stride, wanted & (column < columns), float("-inf")).to(tl.float32)
            total += _negative_log(1 - _probability(logit, objectness, place, wanted))
        tl.store(absences + place, tl.sum(total, AXIS, keep_dims=True), wanted)


@triton.jit
def _dynamic_k(
    box: Blocks,
    usable: Block,
    predicted: Pointer,
    marked: Pointer,
    row: Block,
    anchors: Block,
    terms: Block,
    STEP: tl.constexpr,
) -> Block:
    """Return how many anchors each box picks, from a sweep over its image's marked ones."""
    lists = new_shortlists(tl.where(usable, terms, 0))
    for start in range(0, anchors, STEP):
        anchor = start + tl.arange(0, STEP)[None, :]
        offered = tl.load(marked + row + anchor, usable & (anchor < anchors), 0) != 0
        if tl.max(offered.to(tl.int32)) > 0:
            iou = usable_part(iou_of(box, load_box(predicted, row + anchor, offered)))
            lists = shortlist(lists, pack(iou, anchor), offered & (iou > 0))
    total = tl.sum(tl.where(is_listed(lists), value_of(lists), 0.0).to(tl.float64), 1, keep_dims=True)
    return tl.where(usable, tl.maximum(total.to(tl.int32), 1), 0)


@triton.jit
def _cost(head: Blocks, objectness: Pointer, truth: Blocks, anchor: Block, mask: Block) -> Block:
    logits, table, sizes, predicted, absences, iou_weight = head
    box, label, image, row = truth
    logit = load_logits(logits, table, sizes, image, anchor, label, mask)
    score = _probability(logit, objectness, row + anchor, mask)
    class_cost = tl.load(absences + row + anchor, mask, 0) - _negative_log(1 - score) + _negative_log(score)
    iou = usable_part(iou_of(box, load_box(predicted, row + anchor, mask)))
    return class_cost - iou_weight * tl.log(iou + COST_IOU_EPSILON)


@kernel
def _pick(
    windows: Pointer,
    layout: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    marked: Pointer,
    objectness: Pointer,
    absences: Pointer,
    predicted: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    picks: Pointer,
    bids: Pointer,
    labels: Pointer,
    images: Pointer,
    roles: Pointer,
    terms: int,
    iou_weight: float,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    box, image, usable = load_objects(boxes, images, roles, index, count)
    number, row = index - tl.load(offsets + image), image * anchors
    head = logits, table, sizes, predicted, absences, iou_weight
    truth = box, tl.load(labels + index, usable, 0), image, row
    lists = new_shortlists(_dynamic_k(box, usable, predicted, marked, row, anchors, terms, STEP))

    # Some box holds each marked anchor, and is cheaper than any that does not. So only holders bid.
    walk, length = begin_walk(windows, layout, shapes, index, usable)
    for start in range(0, length, STEP):
        anchor, real = walk_anchors(walk, start, STEP)
        merit = -_cost(head, objectness, truth, anchor, real)
        tl.atomic_max(bids + row + anchor, pack_signed(merit, number), real, sem="relaxed")
        lists = shortlist(lists, pack_signed(merit, anchor), real)

    # A box whose own windows left its list short looks at the other boxes' too.
    short = tl.min(lists, 1, keep_dims=True) < pack_signed(
        tl.full((), -0.5 * OUTSIDER_COST, tl.float32), index
    )
    if tl.max(short.to(tl.int32)) > 0:
        for shape in range(shapes):
            entry = layout + shape * LAYOUT_WIDTH
            top, bottom, left, right = load_window(walk, shape)
            rows, columns = tl.load(entry + ROWS), tl.load(entry + COLUMNS)
            for start in range(0, rows * columns, STEP):
                cell = start + tl.arange(0, STEP)[None, :]
                y, x = cell // columns, cell % columns
                other = anchor_index(entry, y, x)
                outside = short & (y < rows) & ((y < top) | (y >= bottom) | (x < left) | (x >= right))
                offered = tl.load(marked + row + other, outside, 0) != 0
                if tl.max(offered.to(tl.int32)) > 0:
                    cost = _cost(head, objectness, truth, other, offered) + OUTSIDER_COST
                    lists = shortlist(lists, pack_signed(-cost, other), offered)
    add_picks(picks + row, lists, number)


@kernel
def _settle(
    matched: Pointer,
    tiles: int,
    anchors: int,
    predicted: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    picks: Pointer,
    bids: Pointer,
    quality: Pointer,
    ANCHORS: tl.constexpr,
) -> None:
    image, _anchor, place, present = find_anchors(tiles, anchors, ANCHORS)
    owner = load_owners(picks, bids, place, present)
    box = load_box(boxes, tl.load(offsets + image) + owner, owner >= 0)
    iou = usable_part(iou_of(box, load_box(predicted, place, owner >= 0)))
    tl.store(matched + place, owner, present)
    tl.store(quality + place, tl.where(owner >= 0, iou, 0.0), present)
