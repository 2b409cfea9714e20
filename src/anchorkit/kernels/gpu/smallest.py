"""FCOS's assignment: boxes bid for the anchors in their windows, and the smallest wins."""

import torch
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import BACKGROUND, LEVEL, anchor_at, anchor_index, area
from anchorkit.kernels.gpu.centres import begin_walk, launch_walk, walk_cells
from anchorkit.kernels.gpu.contests import find_anchors, launch_anchors
from anchorkit.kernels.gpu.keys import index_of, pack_signed
from anchorkit.kernels.gpu.launch import Pointer, dense, kernel
from anchorkit.kernels.gpu.windows import load_objects
from anchorkit.kernels.types import ROUNDING_AREA, Targets


def match_smallest(
    grid: GridTables, targets: Targets, windows: Tensor, ranges: Tensor, closed: bool, round_areas: bool
) -> Tensor:
    """Compute `reference.match_smallest` with Triton."""
    bids = targets.labels.new_zeros(targets.batch_size, grid.num_anchors)
    launch_walk(
        _bid,
        grid,
        windows,
        *dense(targets.boxes, targets.images, targets.roles, targets.offsets),
        *(*dense(grid.edges, ranges), bids, ROUNDING_AREA if round_areas else 0.0),
        CLOSED=closed,
    )
    matched = torch.empty_like(bids, dtype=torch.int32)
    launch_anchors(_award, matched, bids)
    return matched


@kernel
def _bid(
    windows: Pointer,
    layout: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    offsets: Pointer,
    edges: Pointer,
    ranges: Pointer,
    bids: Pointer,
    ceiling: float,
    CLOSED: tl.constexpr,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    box, image, usable = load_objects(boxes, images, roles, index, count)
    key = pack_signed(ceiling - area(box), index - tl.load(offsets + image))
    walk, length = begin_walk(windows, layout, shapes, index, usable)
    for start in range(0, length, STEP):
        entry, row, column, real = walk_cells(walk, start, STEP)
        left, top, right, bottom = anchor_at(edges, entry, row, column)
        x, y = 0.5 * (left + right), 0.5 * (top + bottom)
        farthest = tl.maximum(tl.maximum(x - box[0], box[2] - x), tl.maximum(y - box[1], box[3] - y))
        ends = ranges + 2 * tl.load(entry + LEVEL)
        low, high = tl.load(ends), tl.load(ends + 1)
        in_range = (farthest >= low) & (farthest <= high) if CLOSED else (farthest > low) & (farthest < high)
        bid = tl.where(real & in_range, key, 0)
        tl.atomic_max(bids + image * anchors + anchor_index(entry, row, column), bid, bid > 0, sem="relaxed")


@kernel
def _award(matched: Pointer, tiles: int, anchors: int, bids: Pointer, ANCHORS: tl.constexpr) -> None:
    _image, _anchor, place, present = find_anchors(tiles, anchors, ANCHORS)
    bid = tl.load(bids + place, present, 0)
    tl.store(matched + place, tl.where(bid > 0, index_of(bid), BACKGROUND), present)
