"""Matches anchors to boxes by IoU thresholds. Each box visits only the anchors in its windows."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.floats import ZERO
from anchorkit.kernels.cpu.queries import match_queries
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import (
    Box,
    anchor_at,
    anchor_corners,
    best_anchor,
    box_at,
    grid_slack,
    iou_of,
    usable_cells,
    window,
)
from anchorkit.kernels.types import BACKGROUND, IGNORED, OBJECT, Targets

_NONE, _TIES, _CLAIM_TIES, _CLAIM_FIRST = range(4)
_PROMOTIONS = {"none": _NONE, "ties": _TIES, "claim-ties": _CLAIM_TIES, "claim-first": _CLAIM_FIRST}

# While an image is matched, an ignored anchor remembers its box as _BETWEEN - box, in case it is promoted.
_BETWEEN = IGNORED - 1
# For up to this many weakly promoted anchors, testing each against every box is faster than using windows.
_FEW_WEAK = 2048


def match_iou(
    grid: GridTables, targets: Targets, low: float, high: float, promotion: str, min_iou: float
) -> Tensor:
    """Compute `reference.match_iou` with Numba."""
    matched = np.empty((targets.batch_size, grid.num_anchors), np.int32)
    rule = float32(low), float32(high), _PROMOTIONS[promotion], float32(min_iou)
    cost = 0.1 * matched.size + 1000 * targets.boxes.shape[0]
    run(
        KernelJob(
            _match_images, len(matched), cost, (grid_arrays(grid), batch_arrays(targets), *rule, matched)
        )
    )
    return torch.from_numpy(matched)


def best_anchors(grid: GridTables, targets: Targets) -> tuple[Tensor, Tensor]:
    """Compute `reference.best_anchors` with Numba."""
    count = targets.boxes.shape[0]
    best, anchors = np.zeros(count, float32), np.full(count, -1, np.int64)
    run(
        KernelJob(
            _best_anchors,
            targets.batch_size,
            500 * count,
            (grid_arrays(grid), batch_arrays(targets), best, anchors),
        )
    )
    return torch.from_numpy(best), torch.from_numpy(anchors)


@kernel
def _match_images(
    start: int,
    stop: int,
    grid: GridArrays,
    batch: TargetArrays,
    low: Any,
    high: Any,
    promotion: int,
    min_iou: Any,
    result: Array,
) -> None:
    slack = grid_slack(grid)
    anchor_iou = np.empty(result.shape[1], float32)  # meaningful only where `matched` is not background
    for image in range(start, stop):
        matched = result[image]
        spans = usable_cells(grid, batch, image)
        matched[:] = BACKGROUND
        boxes = batch.boxes[batch.offsets[image] : batch.offsets[image + 1]]
        roles = batch.roles[batch.offsets[image] : batch.offsets[image + 1]]
        box_iou = np.zeros(len(boxes), float32)
        for index in range(len(boxes)):
            if roles[index] == OBJECT:
                box_iou[index] = _offer(
                    grid, spans, slack, box_at(boxes, index), index, low, high, matched, anchor_iou
                )
        if promotion != _NONE:
            _promote(
                grid, spans, slack, boxes, roles, box_iou, low, high, promotion, min_iou, matched, anchor_iou
            )
        for anchor in range(len(matched)):
            matched[anchor] = max(matched[anchor], np.int32(IGNORED))


@kernel
def _offer(
    grid: GridArrays,
    spans: Array,
    slack: float,
    box: Box,
    index: int,
    low: Any,
    high: Any,
    matched: Array,
    anchor_iou: Array,
) -> Any:
    """Give the box the anchors at `low` or more that have no better box yet. Return the highest IoU seen."""
    best = ZERO
    for shape in range(len(spans)):
        top, bottom, left, right = window(grid, spans, slack, shape, box, low)
        for row in range(top, bottom):
            for column in range(left, right):
                anchor, corners = anchor_at(grid, shape, row, column)
                iou = iou_of(box, corners)
                best = max(best, iou)
                if iou >= low and (matched[anchor] == BACKGROUND or iou > anchor_iou[anchor]):
                    matched[anchor] = index if iou >= high else _BETWEEN - index
                    anchor_iou[anchor] = iou
    return best


@kernel
def _promote(
    grid: GridArrays,
    spans: Array,
    slack: float,
    boxes: Array,
    roles: Array,
    box_iou: Array,
    low: Any,
    high: Any,
    promotion: int,
    min_iou: Any,
    matched: Array,
    anchor_iou: Array,
) -> None:
    # A *weak* anchor is promoted below `low`, where the windows may have left out its own best box.
    weak = np.empty(_FEW_WEAK, np.int64)
    weak_count = 0
    weakest = np.full(len(spans), np.inf, float32)
    no_claims = np.empty(0, np.int64)
    for index in range(len(boxes)):
        box = box_at(boxes, index)
        best = box_iou[index]
        first = -1
        if roles[index] != OBJECT or (promotion == _TIES and best >= high):
            continue
        if best < low or promotion == _CLAIM_FIRST:
            best, first = best_anchor(grid, spans, slack, box, index, no_claims)
        if best == 0 or best < min_iou:
            continue
        if promotion == _CLAIM_FIRST:
            matched[first] = index
            continue
        for shape in range(len(spans)):
            top, bottom, left, right = window(grid, spans, slack, shape, box, best)
            for row in range(top, bottom):
                for column in range(left, right):
                    anchor, corners = anchor_at(grid, shape, row, column)
                    if iou_of(box, corners) != best:
                        continue
                    if promotion == _CLAIM_TIES:
                        matched[anchor] = index
                    elif matched[anchor] <= _BETWEEN:
                        matched[anchor] = _BETWEEN - matched[anchor]
                    elif matched[anchor] == BACKGROUND:
                        matched[anchor], anchor_iou[anchor] = index, best
                        weakest[shape] = min(weakest[shape], best)
                        weak[weak_count % _FEW_WEAK] = anchor
                        weak_count += 1

    if weak_count > _FEW_WEAK:
        _contest_weak(grid, spans, slack, boxes, roles, weakest, low, matched, anchor_iou)
    elif weak_count:
        queries = np.empty((weak_count, 4), float32)
        owners = np.empty(weak_count, np.int32)
        for place in range(weak_count):
            for side, edge in enumerate(anchor_corners(grid, weak[place])):
                queries[place, side] = edge
        match_queries(queries, boxes, roles, np.empty(weak_count, float32), owners)
        for place in range(weak_count):
            matched[weak[place]] = owners[place]


@kernel
def _contest_weak(
    grid: GridArrays,
    spans: Array,
    slack: float,
    boxes: Array,
    roles: Array,
    weakest: Array,
    low: Any,
    matched: Array,
    anchor_iou: Array,
) -> None:
    """Hand each weak anchor to its best box, whose IoU is at least the shape's `weakest` promotion."""
    for shape in range(len(spans)):
        if weakest[shape] < low:
            for index in range(len(boxes)):
                if roles[index] != OBJECT:
                    continue
                box = box_at(boxes, index)
                top, bottom, left, right = window(grid, spans, slack, shape, box, weakest[shape])
                for row in range(top, bottom):
                    for column in range(left, right):
                        anchor, corners = anchor_at(grid, shape, row, column)
                        if matched[anchor] >= 0 and anchor_iou[anchor] < low:
                            iou = iou_of(box, corners)
                            if iou > anchor_iou[anchor] or (
                                iou == anchor_iou[anchor] and index < matched[anchor]
                            ):
                                matched[anchor], anchor_iou[anchor] = index, iou


@kernel
def _best_anchors(
    start: int, stop: int, grid: GridArrays, batch: TargetArrays, best: Array, anchors: Array
) -> None:
    slack, no_claims = grid_slack(grid), np.empty(0, np.int64)
    for image in range(start, stop):
        spans = usable_cells(grid, batch, image)
        for index in range(batch.offsets[image], batch.offsets[image + 1]):
            if batch.roles[index] == OBJECT:
                best[index], anchors[index] = best_anchor(
                    grid, spans, slack, box_at(batch.boxes, index), index, no_claims
                )
