"""Computes FCOS's centre-ness loss on the positives alone."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, load, store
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
from anchorkit.kernels.cpu.windows import anchor_corners, box_at
from anchorkit.kernels.cpu.yolo import cross_entropy
from anchorkit.kernels.types import Maps, Targets

_NO_UPSTREAM = np.empty(0, float32)


def centerness_loss(maps: Maps, *arguments: Any) -> Tensor:
    """Compute `reference.centerness_loss` with Numba."""
    return torch.from_numpy(_walk(maps, [], _NO_UPSTREAM, *arguments).astype(float32))


def centerness_loss_backward(upstream: Tensor, maps: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `centerness_loss` with respect to its maps."""
    gradients = gradients_like(maps, zeroed=True)
    _walk(maps, gradients, array(upstream), *arguments)
    return gradients


def _walk(
    maps: Maps, gradients: Maps, upstream: Array, matched: Tensor, grid: GridTables, targets: Targets
) -> Array:
    """Return each image's loss and, given `upstream`, fill the gradients."""
    sums = np.zeros(len(matched))
    shared = upstream, array(matched), grid_arrays(grid), batch_arrays(targets), sums
    levels = heads(maps)
    for head, gradient in zip(levels, heads(gradients) or levels, strict=True):
        _positives(head, gradient, *shared)
    return sums


@kernel
def _positives(
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    grid: GridArrays,
    batch: TargetArrays,
    sums: Array,
) -> None:
    for image in range(len(matched)):
        boxes = matched[image, head.first : head.first + head.cells * head.per_cell]
        for place in range(len(boxes)):
            if boxes[place] < 0:
                continue
            anchor = head.first + place
            left, top, right, bottom = anchor_corners(grid, anchor)
            box = box_at(batch.boxes, batch.offsets[image] + boxes[place])
            wanted = np.sqrt(_balance(left, right, box[0], box[2]) * _balance(top, bottom, box[1], box[3]))
            loss, slope = cross_entropy(load(head.values, row_start(head, image, anchor)), wanted, ONE, ZERO)
            sums[image] += loss
            if len(upstream):
                store(gradient.values, row_start(gradient, image, anchor), upstream[image] * slope)


@inline
def _balance(anchor_low: Any, anchor_high: Any, low: Any, high: Any) -> Any:
    """Return the shorter of the distances from the anchor's centre to two edges, over the longer."""
    centre = anchor_low + HALF * (anchor_high - anchor_low)
    return max(min(centre - low, high - centre), ZERO) / max(centre - low, high - centre)
