"""Task-aligned assignment, one box at a time.

A box's windows are visited from the coarsest level down. IoU is at most the ratio of two boxes' areas, which
rules out most pairs in a crowded image. The rest are copied into flat arrays, where CIoU and alignment
vectorise. One pass then keeps the box's best anchors, and each anchor's best box in case several boxes pick
it.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import LOSS_EPSILON
from anchorkit.kernels.cpu.centres import window_at
from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, aspect_angle, load, sigmoid
from anchorkit.kernels.cpu.ranking import offer
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    ByShape,
    GridArrays,
    TargetArrays,
    array,
    batch_arrays,
    by_shape,
    grid_arrays,
    shape_start,
)
from anchorkit.kernels.cpu.windows import COLUMNS, FIRST, PER_CELL, Box, box_area, box_at, shared_area
from anchorkit.kernels.types import ALIGNMENT_EPSILON, BACKGROUND, Maps, Targets

_EPSILON, _ASPECT_SCALE = float32(LOSS_EPSILON), float32(4 / math.pi**2)
_IOU, _ALIGNMENT = range(2)
_SLACK = float32(0.999)  # for rounding in a bound
_VECTOR = 8

_Rule = tuple[int, Any, Any, bool, bool]  # the settings of `match_aligned`, in float32


def match_aligned(
    logits: Maps,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    score_power: float,
    iou_power: float,
    complete: bool,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.match_aligned` with Numba."""
    shape = targets.batch_size, grid.num_anchors
    matched, quality = np.full(shape, BACKGROUND, np.int32), np.zeros(shape, float32)
    rule = count, float32(score_power), float32(iou_power), complete, keep_best
    arguments = (
        by_shape(logits, grid),
        array(predicted),
        grid_arrays(grid),
        batch_arrays(targets),
        array(windows),
    )
    run(
        KernelJob(
            _match, len(matched), 2 * matched.size + 2000 * len(windows), (*arguments, rule, matched, quality)
        )
    )
    return torch.from_numpy(matched), torch.from_numpy(quality)


@kernel
def _match(
    start: int,
    stop: int,
    logits: ByShape,
    predicted: Array,
    grid: GridArrays,
    batch: TargetArrays,
    windows: Array,
    rule: _Rule,
    matched: Array,
    quality: Array,
) -> None:
    count, total = rule[0], matched.shape[1]
    anchors = np.empty(total + 1, np.uint32)
    corners = np.zeros((4, total), float32)
    areas = np.empty(total, float32)
    ious, alignments = np.zeros(total, float32), np.zeros(total, float32)
    best_alignments = np.empty(count, float32)
    best_places = np.empty(count, np.int64)
    # For each anchor: the box that it would go to if contested, and that pair's IoU and alignment.
    holders = np.empty(total, np.int32)
    held_ious = np.empty(total, float32)
    held_alignments = np.empty(total, float32)
    picked = np.empty((total, 2), float32)
    for image in range(start, stop):
        first = batch.offsets[image]
        boxes = batch.offsets[image + 1] - batch.offsets[image]
        owners, predictions = matched[image], predicted[image]
        picks = np.empty(min(boxes * count, total), np.int64)
        pick_count = 0
        if boxes:
            for anchor in range(total):
                held_ious[anchor], areas[anchor] = 0, box_area(box_at(predictions, anchor))
        for box in range(boxes):
            found = 0
            own = box_at(batch.boxes, first + box)
            for rank in range(count):
                best_alignments[rank] = 0
                best_places[rank] = -1
            for shape in range(len(grid.layout) - 1, -1, -1):
                window = window_at(windows, first + box, shape)
                begin = found
                if window[0] == window[1]:
                    continue
                # A score is at most 1, so a lower IoU than this cannot be among the box's best.
                least_iou = best_alignments[count - 1] ** (ONE / rule[2])
                found = _shortlist(
                    grid.layout, shape, window, box_area(own), least_iou, areas, held_ious, anchors, begin
                )
                origin, stride = shape_start(logits, shape, image, batch.labels[first + box])
                _copy(
                    logits.values,
                    origin,
                    stride,
                    grid.layout,
                    shape,
                    predictions,
                    anchors,
                    begin,
                    found,
                    corners,
                    alignments,
                )
                _align(own, corners, begin, found, rule, ious, alignments)
                for place in range(begin, found):
                    anchor = anchors[place]
                    iou = ious[place]
                    alignment = alignments[place]
                    if iou > held_ious[anchor]:
                        holders[anchor] = box
                        held_ious[anchor] = iou
                        held_alignments[anchor] = alignment
                    if alignment >= best_alignments[count - 1] and alignment > 0:
                        offer(best_alignments, best_places, alignment, (np.int64(anchor) << 32) + place)

            for key in best_places:
                if key < 0:
                    break
                anchor, place = int(key >> 32), int(key & 0xFFFFFFFF)
                if owners[anchor] == BACKGROUND:
                    picks[pick_count], owners[anchor] = anchor, box
                    picked[anchor, _IOU] = ious[place]
                    picked[anchor, _ALIGNMENT] = alignments[place]
                    pick_count += 1
                else:
                    owners[anchor] = boxes  # contested
        picks = picks[:pick_count]
        for anchor in picks:
            if owners[anchor] == boxes:
                owners[anchor] = holders[anchor]
                picked[anchor, _IOU], picked[anchor, _ALIGNMENT] = held_ious[anchor], held_alignments[anchor]
        _write_quality(picks, picked, boxes, rule[4], owners, quality[image])


@inline
def _shortlist(
    layout: Array,
    shape: int,
    window: tuple[int, int, int, int],
    area: Any,
    least_iou: Any,
    areas: Array,
    held_ious: Array,
    anchors: Array,
    found: int,
) -> Any:
    """Append the window's anchors that could be picked by this box, or go to it. Return the new length."""
    top, bottom, left, right = window
    first = layout[shape, FIRST]
    per_cell = layout[shape, PER_CELL]
    columns = layout[shape, COLUMNS]
    end = np.uint64(found)
    for row in range(top, bottom):
        for cell in range(row * columns + left, row * columns + right):
            anchors[end] = anchor = np.uint64(first + cell * per_cell)
            needed = min(least_iou, held_ious[anchor]) * _SLACK
            end += np.uint64(min(area, areas[anchor]) >= needed * max(area, areas[anchor]))
    return np.int64(end)


@inline
def _copy(
    logits: Array,
    origin: int,
    cell_stride: int,
    layout: Array,
    shape: int,
    predicted: Array,
    anchors: Array,
    start: int,
    stop: int,
    corners: Array,
    own_logits: Array,
) -> None:
    """Copy the predicted corners of one shape's `anchors`, and their logits of the box's class."""
    first = np.uint32(layout[shape, FIRST])
    per_cell = np.uint32(layout[shape, PER_CELL])
    for place in range(np.uint64(start), np.uint64(stop)):
        anchor = anchors[place]
        for edge in range(4):
            corners[edge, place] = predicted[anchor, edge]
        cell = np.uint32(anchor - first) if per_cell == 1 else np.uint32(anchor - first) // per_cell
        own_logits[place] = load(logits, np.uint64(origin + np.int64(cell) * cell_stride))


@kernel
def _align(
    box: Box, corners: Array, start: int, stop: int, rule: _Rule, ious: Array, alignments: Array
) -> None:
    """Fill `ious` from `start` to `stop`, and turn the logits there in `alignments` into alignments."""
    _, score_power, iou_power, complete, _ = rule
    lefts = corners[0, start:]
    tops = corners[1, start:]
    rights = corners[2, start:]
    bottoms = corners[3, start:]
    ious, alignments = ious[start:], alignments[start:]
    # Whole vectors are quicker than a few values one by one, and what lies past the end is never read.
    found = min(-(-(stop - start) // _VECTOR) * _VECTOR, len(ious))
    angle = aspect_angle(box[2] - box[0], box[3] - box[1])
    for place in range(found):
        other = lefts[place], tops[place], rights[place], bottoms[place]
        shared = shared_area(box, other)
        iou = shared / (box_area(box) + box_area(other) - shared + _EPSILON)
        iou = _complete_iou(iou, box, angle, other) if complete else iou
        ious[place] = iou if ZERO < iou < float32(np.inf) else ZERO

    usual = iou_power == 6 and (score_power == HALF or score_power == 1)
    if usual:
        for place in range(found):
            score = sigmoid(alignments[place])
            cube = ious[place] * ious[place] * ious[place]
            alignments[place] = (np.sqrt(score) if score_power == HALF else score) * (cube * cube)
    else:
        for place in range(stop - start):
            alignments[place] = sigmoid(alignments[place]) ** score_power * ious[place] ** iou_power


@inline
def _complete_iou(iou: Any, box: Box, angle: Any, other: Box) -> Any:
    """Return CIoU, by the operations of `geometry.iou.overlap`."""
    gap_x = HALF * (box[0] + box[2]) - HALF * (other[0] + other[2])
    gap_y = HALF * (box[1] + box[3]) - HALF * (other[1] + other[3])
    hull_x = max(box[2], other[2]) - min(box[0], other[0])
    hull_y = max(box[3], other[3]) - min(box[1], other[1])
    penalty = (gap_x * gap_x + gap_y * gap_y) / (hull_x * hull_x + hull_y * hull_y + _EPSILON)
    turn = angle - aspect_angle(other[2] - other[0], other[3] - other[1])
    aspect_gap = _ASPECT_SCALE * (turn * turn)
    return iou - penalty - aspect_gap / (ONE - iou + aspect_gap + _EPSILON) * aspect_gap


@kernel
def _write_quality(
    picks: Array, picked: Array, boxes: int, keep_best: bool, owners: Array, quality: Array
) -> None:
    """Give each picked anchor its quality. Under `keep_best`, all but a box's best become background."""
    best_iou, best_alignment = np.zeros(boxes, float32), np.zeros(boxes, float32)
    best_anchor = np.full(boxes, -1, np.int64)
    for anchor in picks:
        box, alignment = owners[anchor], picked[anchor, _ALIGNMENT]
        best_iou[box] = max(best_iou[box], picked[anchor, _IOU])
        if alignment > best_alignment[box] or (
            alignment == best_alignment[box] and anchor < best_anchor[box]
        ):
            best_alignment[box], best_anchor[box] = alignment, anchor
    for anchor in picks:
        box = owners[anchor]
        if keep_best and anchor != best_anchor[box]:
            owners[anchor] = BACKGROUND
        else:
            scale = picked[anchor, _IOU] if keep_best else best_iou[box]
            quality[anchor] = (
                picked[anchor, _ALIGNMENT] * scale / (best_alignment[box] + float32(ALIGNMENT_EPSILON))
            )
