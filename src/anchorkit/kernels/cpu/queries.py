"""Matches boxes that lie on no grid, such as proposals, by comparing every pair."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import TargetArrays, array, batch_arrays
from anchorkit.kernels.cpu.windows import box_at, iou_of
from anchorkit.kernels.types import OBJECT, Targets

_QUERY_BLOCK = 512


def best_boxes(queries: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Compute `reference.best_boxes` with Numba."""
    images, count = queries.shape[:2]
    best = np.empty((images, count), float32)
    index = np.empty((images, count), np.int32)
    cost = count * (2 * images + 0.2 * targets.boxes.shape[0])
    run(KernelJob(_best_boxes_of_images, images, cost, (array(queries), batch_arrays(targets), best, index)))
    return torch.from_numpy(best), torch.from_numpy(index)


@kernel
def _best_boxes_of_images(
    start: int, stop: int, queries: Array, batch: TargetArrays, best: Array, index: Array
) -> None:
    for image in range(start, stop):
        first, last = batch.offsets[image], batch.offsets[image + 1]
        match_queries(
            queries[image], batch.boxes[first:last], batch.roles[first:last], best[image], index[image]
        )


@kernel
def match_queries(queries: Array, boxes: Array, roles: Array, best: Array, index: Array) -> None:
    """Fill in what `best_boxes` gives for one image."""
    # One array for each edge, so that the inner loop vectorises over queries.
    block = np.empty((4, _QUERY_BLOCK), float32)
    lefts, tops, rights, bottoms = block[0], block[1], block[2], block[3]
    best[:] = 0
    index[:] = -1
    for start in range(0, len(queries), _QUERY_BLOCK):
        block_best = best[start : start + _QUERY_BLOCK]
        block_index = index[start : start + _QUERY_BLOCK]
        for q in range(len(block_best)):
            lefts[q], tops[q], rights[q], bottoms[q] = box_at(queries, start + q)
        for box_index in range(len(boxes)):
            box = box_at(boxes, box_index)
            if roles[box_index] == OBJECT:
                for q in range(len(block_best)):
                    iou = iou_of(box, (lefts[q], tops[q], rights[q], bottoms[q]))
                    better = iou > block_best[q]
                    block_index[q] = np.int32(box_index) if better else block_index[q]
                    block_best[q] = iou if better else block_best[q]
