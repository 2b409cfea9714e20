"""Gives each box one anchor of its own, in competition with the other boxes."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, array, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import (
    anchor_corners,
    best_anchor,
    box_at,
    claim_key,
    grid_slack,
    iou_of,
    usable_cells,
)
from anchorkit.kernels.types import OBJECT, Targets

_RESERVED = np.iinfo(np.int64).max


def claim_anchors(
    matched: Tensor, grid: GridTables, targets: Targets, every_box: bool, min_iou: float
) -> Tensor:
    """Compute `reference.claim_anchors` with Numba."""
    result = array(matched).copy()
    arguments = grid_arrays(grid), batch_arrays(targets), every_box, float32(min_iou), result
    run(KernelJob(_claim_anchors, len(result), 0.5 * result.size + 500 * targets.boxes.shape[0], arguments))
    return torch.from_numpy(result)


@kernel
def _claim_anchors(
    start: int, stop: int, grid: GridArrays, batch: TargetArrays, every_box: bool, min_iou: Any, result: Array
) -> None:
    """Let each box take the best anchor that it can win, and the box that it displaces try again.

    This gives the same result as repeatedly fixing the best free pair, because there is only one stable
    matching.
    """
    slack, claims = grid_slack(grid), np.zeros(result.shape[1], np.int64)
    for image in range(start, stop):
        first = batch.offsets[image]
        matched = result[image]
        spans = usable_cells(grid, batch, image)
        boxes = batch.boxes[first : batch.offsets[image + 1]]
        held = np.full(len(boxes), -1, np.int64)
        if not every_box:
            _reserve_best_positives(grid, boxes, matched, held, claims)
        for newcomer in range(len(boxes)):
            index = newcomer if batch.roles[first + newcomer] == OBJECT and held[newcomer] < 0 else -1
            while index >= 0:
                iou, anchor = best_anchor(grid, spans, slack, box_at(boxes, index), index, claims)
                if not iou > min_iou:
                    break
                displaced = int(matched[anchor]) if claims[anchor] else -1
                claims[anchor], matched[anchor], held[index] = claim_key(iou, index), index, anchor
                index = displaced
        for anchor in held:
            if anchor >= 0:
                claims[anchor] = 0


@kernel
def _reserve_best_positives(
    grid: GridArrays, boxes: Array, matched: Array, held: Array, claims: Array
) -> None:
    best = np.full(len(boxes), -1, float32)
    for anchor in range(len(matched)):
        index = matched[anchor]
        if index >= 0:
            iou = iou_of(box_at(boxes, index), anchor_corners(grid, anchor))
            if iou > best[index]:
                best[index], held[index] = iou, anchor
    for anchor in held:
        if anchor >= 0:
            claims[anchor] = _RESERVED
