"""Greedy NMS. Each box is compared only with the kept boxes of its group, and an image stops at its limit."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF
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
