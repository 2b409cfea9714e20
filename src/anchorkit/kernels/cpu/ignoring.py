"""Ignores the background anchors that already predict a box well, as YOLOv3 and v4 do."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.coders import LOOSEST_CAP
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel, prefetch
from anchorkit.kernels.cpu.floats import HALF, ONE, load
from anchorkit.kernels.cpu.queries import match_queries
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    CELLS_AHEAD,
    ByShape,
    GridArrays,
    TargetArrays,
    array,
    batch_arrays,
    by_shape,
    grid_arrays,
    shape_start,
)
from anchorkit.kernels.cpu.windows import COLUMNS, FIRST, LEVEL, PER_CELL, ROWS, STRIDE_X, STRIDE_Y, anchor_at
from anchorkit.kernels.types import BACKGROUND, IGNORED, Maps, Targets
from anchorkit.kernels.yolo import CellCoding

_CAP, _TWO = float32(LOOSEST_CAP), float32(2)


def ignore_predicted(
    deltas: Maps,
    logits: Maps,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    coding: CellCoding,
    min_iou: float,
    min_score: float,
) -> Tensor:
    """Compute `reference.ignore_predicted` with Numba."""
    result = array(matched).copy()
    outputs = by_shape(deltas, grid), by_shape(logits, grid)
    coder = np.array(coding.reach, float32), coding.squared
    limits = logits[0].shape[3], float32(min_iou), float32(min_score)
    arguments = *outputs, grid_arrays(grid), batch_arrays(targets), *coder, *limits, result
    cost = 25 * result.size + 0.2 * grid.num_anchors * len(targets.boxes)
    run(KernelJob(_ignore, len(result) * len(grid.layout), cost, arguments))
    return torch.from_numpy(result)


@kernel
def _ignore(
    start: int,
    stop: int,
    deltas: ByShape,
    logits: ByShape,
    grid: GridArrays,
    batch: TargetArrays,
    reaches: Array,
    squared: bool,
    classes: int,
    min_iou: Any,
    min_score: Any,
    matched: Array,
) -> None:
    """Mark those anchors as ignored. A unit is one shape of one image."""
    for unit in range(start, stop):
        image, shape = divmod(unit, len(grid.layout))
        first, last = batch.offsets[image], batch.offsets[image + 1]
        if first == last:
            continue
        predicted = _decode(deltas, grid, image, shape, reaches[grid.layout[shape, LEVEL]], squared)
        ious = np.empty(len(predicted), float32)
        owners = np.empty(len(predicted), np.int32)
        match_queries(predicted, batch.boxes[first:last], batch.roles[first:last], ious, owners)

        at, step = shape_start(logits, shape, image, 0)
        for cell in range(len(ious)):
            anchor = grid.layout[shape, FIRST] + cell * grid.layout[shape, PER_CELL]
            if ious[cell] > min_iou and matched[image, anchor] == BACKGROUND:
                top = float32(-np.inf)
                if min_score >= 0:
                    for column in range(classes):
                        logit = load(logits.values, at + cell * step + column * logits.places[shape, 3])
                        top = np.maximum(top, logit)
                if _sigmoid(top) > min_score:
                    matched[image, anchor] = IGNORED


@inline
def _decode(deltas: ByShape, grid: GridArrays, image: int, shape: int, reach: Any, squared: bool) -> Array:
    """Return (cells, 4) xyxy pixels: what one shape predicts in each of its cells."""
    rows, columns = grid.layout[shape, ROWS], grid.layout[shape, COLUMNS]
    boxes = np.empty((rows * columns, 4), float32)
    values = deltas.values
    gap = deltas.places[shape, 3]
    start, step = shape_start(deltas, shape, image, 0)
    stride_x, stride_y = grid.metrics[shape, STRIDE_X], grid.metrics[shape, STRIDE_Y]
    for row in range(rows):
        for column in range(columns):
            cell = row * columns + column
            anchor = anchor_at(grid, shape, row, column)[1]
            at = start + cell * step
            prefetch(values, at + CELLS_AHEAD * step)
            boxes[cell, 0], boxes[cell, 2], _, _ = decode_axis(
                load(values, at), load(values, at + 2 * gap), anchor[0], anchor[2], stride_x, reach, squared
            )
            boxes[cell, 1], boxes[cell, 3], _, _ = decode_axis(
                load(values, at + gap),
                load(values, at + 3 * gap),
                anchor[1],
                anchor[3],
                stride_y,
                reach,
                squared,
            )
    return boxes


@inline
def decode_axis(
    shift: Any, scale: Any, low: Any, high: Any, stride: Any, reach: Any, squared: bool
) -> tuple[Any, Any, Any, Any]:
    """Return one axis's edges under a `CellCoder`, and its centre's and side's slopes by their deltas."""
    place = _sigmoid(shift)
    anchor_side = high - low
    centre = (low + HALF * anchor_side) + (place - HALF) * reach * stride
    if squared:
        half = _sigmoid(scale)
        side = (_TWO * half) * (_TWO * half) * anchor_side
        growth = _TWO * (ONE - half)
    else:
        side = np.exp(_CAP if scale > _CAP else scale) * anchor_side
        growth = float32(scale <= _CAP)
    return centre - HALF * side, centre + HALF * side, place * (ONE - place) * reach * stride, side * growth


@inline
def _sigmoid(x: Any) -> Any:
    """Return σ(x) by the C library's exp, so that zeros decode to the anchors exactly and NaN propagates."""
    return ONE / (ONE + np.exp(-x))
