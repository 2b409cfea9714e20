"""Task-aligned assignment of upright boxes, one box at a time.

IoU is at most the ratio of two boxes' areas, which rules out most pairs in a crowded image before they are
listed. `aligned_contest` has the rest of the method.
"""

import math
from typing import Any

import numpy as np
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import LOSS_EPSILON
from anchorkit.kernels.cpu.aligned_contest import (
    SLACK,
    Contest,
    begin_box,
    hold_contests,
    least_iou,
    pick_best,
    rank_listed,
    read_logits,
    whole_vectors,
)
from anchorkit.kernels.cpu.centres import window_at
from anchorkit.kernels.cpu.compiler import Array, bare_kernel, inline
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, aspect_angle
from anchorkit.kernels.cpu.views import ByShape, array, by_shape, shape_start
from anchorkit.kernels.cpu.windows import COLUMNS, FIRST, PER_CELL, Box, box_area, box_at, shared_area
from anchorkit.kernels.types import Maps, Targets

_EPSILON, _ASPECT_SCALE = float32(LOSS_EPSILON), float32(4 / math.pi**2)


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
    outputs, layout, guesses = by_shape(logits, grid), grid.layout.numpy(), array(predicted)
    boxes, labels, cells = array(targets.boxes), array(targets.labels), array(windows)

    def pick(contest: Contest, corners: Array, image: int, span: slice) -> None:
        own = boxes[span], labels[span], cells[span]
        _pick(contest, corners, outputs, image, guesses[image], layout, *own, complete)

    return hold_contests(pick, grid, targets, count, score_power, iou_power, keep_best)


@bare_kernel
def _pick(
    contest: Contest,
    corners: Array,
    logits: ByShape,
    image: int,
    predicted: Array,
    layout: Array,
    boxes: Array,
    labels: Array,
    windows: Array,
    complete: bool,
) -> None:
    anchors, held_ious, areas = contest.anchors, contest.held_ious, corners[4]
    for anchor in range(len(predicted)):
        areas[anchor] = box_area(box_at(predicted, anchor))
    for index in range(len(boxes)):
        box = box_at(boxes, index)
        area = box_area(box)
        begin_box(contest)
        for shape in range(len(layout) - 1, -1, -1):
            top, bottom, left, right = window_at(windows, index, shape)
            if top == bottom:
                continue
            first, per_cell, columns = layout[shape, FIRST], layout[shape, PER_CELL], layout[shape, COLUMNS]
            least = least_iou(contest)
            end = np.uint64(0)
            for row in range(top, bottom):
                for cell in range(row * columns + left, row * columns + right):
                    anchors[end] = at = np.uint64(first + cell * per_cell)
                    # It is listed if the box could pick it, or could win it in a contest.
                    needed = min(least, held_ious[at]) * SLACK
                    end += np.uint64(min(area, areas[at]) >= needed * max(area, areas[at]))
            count = np.int64(end)
            for place in range(count):
                for edge in range(4):
                    corners[edge, place] = predicted[anchors[place], edge]
            _write_ious(box, corners, count, complete, contest.ious)
            origin, stride = shape_start(logits, shape, image, labels[index])
            read_logits(contest, count, logits.values, origin, stride, first, per_cell)
            rank_listed(contest, count, index)
        pick_best(contest, index)


@inline
def _write_ious(box: Box, corners: Array, count: int, complete: bool, ious: Array) -> None:
    angle = aspect_angle(box[2] - box[0], box[3] - box[1])
    for place in range(whole_vectors(count)):
        other = corners[0, place], corners[1, place], corners[2, place], corners[3, place]
        shared = shared_area(box, other)
        iou = shared / (box_area(box) + box_area(other) - shared + _EPSILON)
        iou = _complete_iou(iou, box, angle, other) if complete else iou
        ious[place] = iou if ZERO < iou < float32(np.inf) else ZERO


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
