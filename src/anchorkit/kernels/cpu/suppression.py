"""Greedy NMS. Each box is compared only with the kept boxes of its group, and an image stops at its limit."""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF
from anchorkit.kernels.cpu.rotated_iou import (
    Rectangle,
    exact_iou,
    may_exceed,
    reach_of,
    rectangle_at,
    rectangles,
)
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.cpu.windows import Box, box_at, iou_of

_BLOCK = 256  # kept boxes that one vectorised test covers


def nms(
    boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, exponent: float, limit: int
) -> Tensor:
    """Compute `reference.nms` with Numba."""
    keep = np.zeros(len(boxes), np.bool_)
    arguments = (
        array(boxes),
        array(groups),
        array(offsets),
        float32(threshold),
        float32(exponent),
        limit,
        keep,
    )
    run(KernelJob(_suppress, len(offsets) - 1, 50 * len(keep), arguments))
    return torch.from_numpy(keep)


@kernel
def _suppress(
    start: int,
    stop: int,
    boxes: Array,
    groups: Array,
    offsets: Array,
    threshold: Any,
    exponent: Any,
    limit: int,
    keep: Array,
) -> None:
    for image in range(start, stop):
        first = offsets[image]
        last = offsets[image + 1]
        kept_count = 0
        if first == last:
            continue
        # Each group's kept boxes lie side by side, in one array for each edge.
        starts = np.zeros(groups[first:last].max() + 2, np.int64)
        for index in range(first, last):
            starts[groups[index] + 1] += 1
        for group in range(1, len(starts)):
            starts[group] += starts[group - 1]
        stops, kept = starts.copy(), np.empty((4, last - first), float32)

        for index in range(first, last):
            if kept_count >= limit:
                break
            box = box_at(boxes, index)
            group = groups[index]
            if not _is_suppressed(box, kept, starts[group], stops[group], threshold, exponent):
                for side in range(4):
                    kept[side, stops[group]] = box[side]
                stops[group] += 1
                keep[index] = True
                kept_count += 1


@inline
def _is_suppressed(box: Box, kept: Array, start: int, stop: int, threshold: Any, exponent: Any) -> bool:
    for first in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - first)
        overlaps = False
        for place in range(count):
            overlaps |= iou_of(box, _kept_box(kept, first + place)) > threshold
        if overlaps and exponent == 0:
            return True
        # DIoU's penalty only lowers the score, so it matters only where plain IoU would suppress.
        if overlaps:
            for place in range(count):
                other = _kept_box(kept, first + place)
                iou = iou_of(box, other)
                if iou > threshold and iou - _centre_distance(box, other) ** exponent > threshold:
                    return True
    return False


@inline
def _kept_box(kept: Array, index: int) -> Box:
    at = np.uint64(index)
    return kept[0, at], kept[1, at], kept[2, at], kept[3, at]


@inline
def _centre_distance(first: Box, second: Box) -> Any:
    x = HALF * (first[0] + first[2]) - HALF * (second[0] + second[2])
    y = HALF * (first[1] + first[3]) - HALF * (second[1] + second[3])
    width = max(first[2], second[2]) - min(first[0], second[0])
    height = max(first[3], second[3]) - min(first[1], second[1])
    return (x * x + y * y) / (width * width + height * height)


def oriented_nms(boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, limit: int) -> Tensor:
    """Compute `reference.oriented_nms` with Numba.

    An exact IoU is slow, so each group's kept boxes are filed by their centres in a coarse grid. A box visits
    only the cells whose boxes reach it, and computes the IoU only where cheap bounds are above the threshold.
    """
    keep = np.zeros(len(boxes), np.bool_)
    arguments = rectangles(boxes), array(groups), array(offsets), float32(threshold), limit, keep
    run(KernelJob(_suppress_oriented, len(offsets) - 1, 300 * len(keep), arguments))
    return torch.from_numpy(keep)


@kernel
def _suppress_oriented(
    start: int,
    stop: int,
    boxes: Array,
    groups: Array,
    offsets: Array,
    threshold: Any,
    limit: int,
    keep: Array,
) -> None:
    for image in range(start, stop):
        first = offsets[image]
        last = offsets[image + 1]
        kept_count = 0
        if first == last or limit <= 0:
            continue
        cells, group_cells, starts = _file_in_cells(boxes, groups, first, last, limit)
        # Each cell's kept boxes lie side by side, and `extents` holds the upright box around their cores.
        stops, kept = starts.copy(), np.empty((6, last - first))
        extents = np.empty((len(starts), 4))
        for cell in range(len(starts)):
            extents[cell, 0] = extents[cell, 1] = np.inf
            extents[cell, 2] = extents[cell, 3] = -np.inf
        close = np.empty(last - first, np.bool_)

        for index in range(first, last):
            if kept_count >= limit:
                break
            box = rectangle_at(boxes, index)
            core = _core(box, threshold)
            own = cells[index - first]
            # A duplicate most often finds the box that suppresses it in its own cell, so that comes first.
            suppressed = _overlaps_any(box, kept, starts[own], stops[own], threshold, close)
            for cell in range(group_cells[groups[index]], group_cells[groups[index] + 1]):
                if suppressed:
                    break
                if _meets(core, extents, cell) and cell != own:
                    suppressed = _overlaps_any(box, kept, starts[cell], stops[cell], threshold, close)
            if not suppressed:
                for axis in range(2):
                    extents[own, axis] = min(extents[own, axis], core[axis])
                    extents[own, axis + 2] = max(extents[own, axis + 2], core[axis + 2])
                for column in range(6):
                    kept[column, stops[own]] = box[column]
                stops[own] += 1
                keep[index] = True
                kept_count += 1


@inline
def _file_in_cells(
    boxes: Array, groups: Array, first: int, last: int, limit: int
) -> tuple[Array, Array, Array]:
    """Return the cell of each box of an image, each group's first cell, and each cell's first place."""
    group_count = 0
    left = right = boxes[0, first]
    top = bottom = boxes[1, first]
    for index in range(first, last):
        group_count = max(group_count, groups[index] + 1)
        left, right = min(left, boxes[0, index]), max(right, boxes[0, index])
        top, bottom = min(top, boxes[1, index]), max(bottom, boxes[1, index])
    counts = np.zeros(group_count, np.int64)
    for index in range(first, last):
        counts[groups[index]] += 1
    sides = np.zeros(group_count, np.int64)
    group_cells = np.zeros(group_count + 1, np.int64)
    for group in range(group_count):
        # For n kept boxes, about √n cells of √n boxes make the least work.
        sides[group] = math.ceil(math.sqrt(math.sqrt(min(counts[group], limit))))
        group_cells[group + 1] = group_cells[group] + sides[group] * sides[group]

    cells = np.zeros(last - first, np.int64)
    starts = np.zeros(group_cells[-1] + 1, np.int64)
    for index in range(first, last):
        side = sides[groups[index]]
        column = min(int(side * (boxes[0, index] - left) / (right - left + 1)), side - 1)
        row = min(int(side * (boxes[1, index] - top) / (bottom - top + 1)), side - 1)
        cell = group_cells[groups[index]] + row * side + column
        cells[index - first] = cell
        starts[cell + 1] += 1
    for cell in range(1, len(starts)):
        starts[cell] += starts[cell - 1]
    return cells, group_cells, starts


@inline
def _core(box: Rectangle, threshold: Any) -> Box:
    """Return an upright box about the centre. If two boxes' IoU is above the threshold, their cores meet.

    An IoU of t needs t / (1 + t) of the sum of their areas. Shrink both by s = (1 − t) / (1 + t). If a line
    then parts them, each has at most (1 − s) / 2 = t / (1 + t) of its area across that line.
    """
    scale = (1.0 - threshold) / (1.0 + threshold)
    reach_x, reach_y = reach_of(box)
    reach_x, reach_y = scale * reach_x, scale * reach_y
    return box[0] - reach_x, box[1] - reach_y, box[0] + reach_x, box[1] + reach_y


@inline
def _meets(core: Box, extents: Array, cell: int) -> bool:
    at = np.uint64(cell)
    in_x = (core[0] <= extents[at, 2]) & (extents[at, 0] <= core[2])
    in_y = (core[1] <= extents[at, 3]) & (extents[at, 1] <= core[3])
    return in_x & in_y


@inline
def _overlaps_any(box: Rectangle, kept: Array, start: int, stop: int, threshold: Any, close: Array) -> bool:
    any_close = False
    for place in range(stop - start):
        close[place] = may_exceed(box, rectangle_at(kept, start + place), threshold)
        any_close |= close[place]
    if any_close:
        for place in range(stop - start):
            if close[place] and float32(exact_iou(box, rectangle_at(kept, start + place))) > threshold:
                return True
    return False
