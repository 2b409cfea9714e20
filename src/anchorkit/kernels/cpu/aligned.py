"""Task-aligned assignment, box after box.

A box's windows are copied into a few flat arrays, where CIoU and alignment vectorise. One pass then
keeps the box's best anchors, and each anchor's best box in case several should pick it.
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
from anchorkit.kernels.cpu.threads import Job, run
from anchorkit.kernels.cpu.views import (
    Batch,
    ByShape,
    Grid,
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
        Job(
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
    grid: Grid,
    batch: Batch,
    windows: Array,
    rule: _Rule,
    matched: Array,
    quality: Array,
) -> None:
    count, total = rule[0], matched.shape[1]
    anchors, corners = np.empty(total, np.uint32), np.empty((4, total), float32)
    ious, alignments = np.empty(total, float32), np.empty(total, float32)
    best_alignments, best_places = np.empty(count, float32), np.empty(count, np.int64)
    # For each anchor: the box that it would go to if contested, and that pair's and its last pick's measures.
    holders, held, picked = (
        np.empty(total, np.int32),
        np.empty((total, 2), float32),
        np.empty((total, 2), float32),
    )
    for image in range(start, stop):
        first, boxes, owners = (
            batch.offsets[image],
            batch.offsets[image + 1] - batch.offsets[image],
            matched[image],
        )
        picks, pick_count = np.empty(min(boxes * count, total), np.int64), 0
        held[: total if boxes else 0] = 0
        for box in range(boxes):
            found = _copy_windows(
                logits, predicted[image], grid, windows, image, first + box, batch.labels[first + box],
                anchors, corners, alignments,
            )  # fmt: skip
            _align(box_at(batch.boxes, first + box), corners, found, rule, ious, alignments)

            best_alignments[:], best_places[:] = 0, -1
            for place in range(found):
                anchor = anchors[place]
                if ious[place] > held[anchor, _IOU]:
                    holders[anchor], held[anchor, _IOU], held[anchor, _ALIGNMENT] = (
                        box,
                        ious[place],
                        alignments[place],
                    )
                if alignments[place] >= best_alignments[count - 1] and alignments[place] > 0:
                    offer(best_alignments, best_places, alignments[place], (np.int64(anchor) << 32) + place)

            for key in best_places:
                if key < 0:
                    break
                anchor, place = int(key >> 32), int(key & 0xFFFFFFFF)
                if owners[anchor] == BACKGROUND:
                    picks[pick_count], owners[anchor] = anchor, box
                    picked[anchor, _IOU], picked[anchor, _ALIGNMENT] = ious[place], alignments[place]
                    pick_count += 1
                else:
                    owners[anchor] = boxes  # contested
        picks = picks[:pick_count]
        for anchor in picks:
            if owners[anchor] == boxes:
                owners[anchor] = holders[anchor]
                picked[anchor, _IOU], picked[anchor, _ALIGNMENT] = (
                    held[anchor, _IOU],
                    held[anchor, _ALIGNMENT],
                )
        _rate(picks, picked, boxes, rule[4], owners, quality[image])


@kernel
def _copy_windows(
    logits: ByShape,
    predicted: Array,
    grid: Grid,
    windows: Array,
    image: int,
    box: int,
    label: int,
    anchors: Array,
    corners: Array,
    own_logits: Array,
) -> int:
    """Copy each candidate's index, predicted corners and logit of the box's class. Return their count."""
    found, values = np.uint64(0), logits.values
    for shape in range(len(grid.layout)):
        top, bottom, left, right = window_at(windows, box, shape)
        first, per_cell, columns = (
            grid.layout[shape, FIRST],
            grid.layout[shape, PER_CELL],
            grid.layout[shape, COLUMNS],
        )
        origin, cell_stride = shape_start(logits, shape, image, label)
        for row in range(top, bottom):
            for cell in range(row * columns + left, row * columns + right):
                anchors[found] = anchor = np.uint64(first + cell * per_cell)
                for edge in range(4):
                    corners[edge, found] = predicted[anchor, edge]
                own_logits[found] = load(values, np.uint64(origin + cell * cell_stride))
                found += np.uint64(1)
    return int(found)


@kernel
def _align(box: Box, corners: Array, found: int, rule: _Rule, ious: Array, alignments: Array) -> None:
    """Fill `ious`, and turn `alignments` from logits into what their name says."""
    _, score_power, iou_power, complete, _ = rule
    lefts, tops, rights, bottoms = corners[0], corners[1], corners[2], corners[3]
    angle = aspect_angle(box[2] - box[0], box[3] - box[1])
    for place in range(found):
        other = lefts[place], tops[place], rights[place], bottoms[place]
        shared = shared_area(box, other)
        iou = shared / (box_area(box) + box_area(other) - shared + _EPSILON)
        iou = _completed(iou, box, angle, other) if complete else iou
        ious[place] = iou if ZERO < iou < float32(np.inf) else ZERO

    usual = iou_power == 6 and (score_power == HALF or score_power == 1)
    for place in range(found if usual else 0):
        score, cube = sigmoid(alignments[place]), ious[place] * ious[place] * ious[place]
        alignments[place] = (np.sqrt(score) if score_power == HALF else score) * (cube * cube)
    for place in range(0 if usual else found):
        alignments[place] = sigmoid(alignments[place]) ** score_power * ious[place] ** iou_power


@inline
def _completed(iou: Any, box: Box, angle: Any, other: Box) -> Any:
    """Return CIoU, by the operations of `geometry.iou.overlap`."""
    gap_x = HALF * (box[0] + box[2]) - HALF * (other[0] + other[2])
    gap_y = HALF * (box[1] + box[3]) - HALF * (other[1] + other[3])
    hull_x, hull_y = (
        max(box[2], other[2]) - min(box[0], other[0]),
        max(box[3], other[3]) - min(box[1], other[1]),
    )
    penalty = (gap_x * gap_x + gap_y * gap_y) / (hull_x * hull_x + hull_y * hull_y + _EPSILON)
    turn = angle - aspect_angle(other[2] - other[0], other[3] - other[1])
    aspect_gap = _ASPECT_SCALE * (turn * turn)
    return iou - penalty - aspect_gap / (ONE - iou + aspect_gap + _EPSILON) * aspect_gap


@kernel
def _rate(picks: Array, picked: Array, boxes: int, keep_best: bool, owners: Array, quality: Array) -> None:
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
