"""Computes the box losses on the positives alone, with hand-derived gradients."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF, load, store
from anchorkit.kernels.cpu.overlap import KINDS, Four, iou_loss_and_slopes
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    GridArrays,
    Head,
    TargetArrays,
    array,
    batch_arrays,
    gradients_like,
    grid_arrays,
    heads,
    row_start,
)
from anchorkit.kernels.cpu.windows import Box, anchor_corners, box_at
from anchorkit.kernels.types import Maps, Targets

_SMOOTH_L1 = -1
_KINDS = {"smooth-l1": _SMOOTH_L1, **KINDS}
_NO_UPSTREAM = np.empty(0, float32)


def box_loss(deltas: Maps, *arguments: Any) -> Tensor:
    """Compute `reference.box_loss` with Numba."""
    return torch.from_numpy(_regress(deltas, deltas, _NO_UPSTREAM, *arguments).astype(float32))


def box_loss_backward(upstream: Tensor, deltas: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `box_loss` with respect to its maps."""
    gradients = gradients_like(deltas, zeroed=True)
    _regress(deltas, gradients, array(upstream), *arguments)
    return gradients


def _regress(
    deltas: Maps,
    gradients: Maps,
    upstream: Array,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    weights: list[float],
    cap: float,
    kind: str,
    beta: float,
) -> Array:
    """Return each image's loss and, given `upstream`, fill the gradients."""
    images = len(matched)
    rule = tuple(map(float32, weights)), float32(cap), _KINDS[kind], beta
    sums = np.zeros((len(deltas), images))
    shared = upstream, array(matched), grid_arrays(grid), batch_arrays(targets), rule
    levels = zip(heads(deltas), heads(gradients), sums, strict=True)
    run(
        *(
            KernelJob(_positives, images, 0.1 * images * head.size, (head, into, *shared, level))
            for head, into, level in levels
        )
    )
    return sums.sum(axis=0)


@kernel
def _positives(
    start: int,
    stop: int,
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    grid: GridArrays,
    batch: TargetArrays,
    rule: tuple[Four, Any, int, float],
    sums: Array,
) -> None:
    weights, cap, kind, beta = rule
    values, step = head.values, head.column_stride
    for image in range(start, stop):
        boxes = matched[image, head.first : head.first + head.cells * head.per_cell]
        for place in range(len(boxes)):
            if boxes[place] < 0:
                continue
            at = row_start(head, image, head.first + place)
            anchor = anchor_corners(grid, head.first + place)
            deltas = (
                load(values, at),
                load(values, at + step),
                load(values, at + 2 * step),
                load(values, at + 3 * step),
            )
            box = box_at(batch.boxes, batch.offsets[image] + boxes[place])
            if kind == _SMOOTH_L1:
                loss, slopes = _smooth_l1_loss(deltas, anchor, box, weights, beta)
            else:
                loss, slopes = _iou_loss(deltas, anchor, box, weights, cap, kind)
            sums[image] += loss
            at = row_start(gradient, image, head.first + place)
            if len(upstream):
                for column in range(4):
                    store(
                        gradient.values,
                        at + column * gradient.column_stride,
                        upstream[image] * slopes[column],
                    )


@inline
def _smooth_l1_loss(deltas: Four, anchor: Box, box: Box, weights: Four, beta: float) -> tuple[float, Four]:
    x, width = _encode(anchor[0], anchor[2], box[0], box[2])
    y, height = _encode(anchor[1], anchor[3], box[1], box[3])
    loss_x, slope_x = _smooth_l1(deltas[0] - x * weights[0], beta)
    loss_y, slope_y = _smooth_l1(deltas[1] - y * weights[1], beta)
    loss_width, slope_width = _smooth_l1(deltas[2] - width * weights[2], beta)
    loss_height, slope_height = _smooth_l1(deltas[3] - height * weights[3], beta)
    return loss_x + loss_y + loss_width + loss_height, (slope_x, slope_y, slope_width, slope_height)


@inline
def _encode(anchor_low: Any, anchor_high: Any, low: Any, high: Any) -> tuple[Any, Any]:
    anchor_side, side = anchor_high - anchor_low, high - low
    return ((low + HALF * side) - (anchor_low + HALF * anchor_side)) / anchor_side, np.log(side / anchor_side)


@inline
def _smooth_l1(error: Any, beta: float) -> tuple[Any, Any]:
    if abs(error) < beta:
        return 0.5 * error * error / beta, error / beta
    return abs(error) - 0.5 * beta, np.float64(np.sign(error))


@inline
def _iou_loss(deltas: Four, anchor: Box, box: Box, weights: Four, cap: Any, kind: int) -> tuple[float, Four]:
    """Return an IoU loss of the decoded box, and its derivatives with respect to the four deltas."""
    left, right, x_rate, width_rate = _decode(
        deltas[0], deltas[2], anchor[0], anchor[2], weights[0], weights[2], cap
    )
    top, bottom, y_rate, height_rate = _decode(
        deltas[1], deltas[3], anchor[1], anchor[3], weights[1], weights[3], cap
    )
    loss, (by_x, by_y, by_width, by_height) = iou_loss_and_slopes((left, top, right, bottom), box, kind)
    return loss, (by_x * x_rate, by_y * y_rate, by_width * width_rate, by_height * height_rate)


@inline
def _decode(
    shift: Any, scale: Any, low: Any, high: Any, shift_weight: Any, scale_weight: Any, cap: Any
) -> Four:
    """Return one axis's decoded edges, and how fast its centre and its side move with their deltas."""
    anchor_side, log_scale = high - low, scale / scale_weight
    centre = shift / shift_weight * anchor_side + (low + HALF * anchor_side)
    side = np.exp(cap if log_scale > cap else log_scale) * anchor_side
    return (
        centre - HALF * side,
        centre + HALF * side,
        anchor_side / shift_weight,
        side / scale_weight * float32(log_scale <= cap),
    )
