"""Decodes `DistanceCoder`'s boxes and computes their losses, for the wanted anchors only."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, bare_kernel
from anchorkit.kernels.cpu.distances_chunks import (
    Chunk,
    Distances,
    anchor_frames,
    for_each_chunk,
    weighted_sums,
)
from anchorkit.kernels.cpu.overlap import KINDS, iou_loss_and_slopes
from anchorkit.kernels.cpu.views import array, gradients_like, heads
from anchorkit.kernels.cpu.windows import box_at
from anchorkit.kernels.types import Maps, Targets


def decode_distances(deltas: Maps, wanted: Tensor, grid: GridTables) -> Tensor:
    """Compute `reference.decode_distances` with Numba."""
    levels, frames = heads(deltas), anchor_frames(grid)
    boxes = np.zeros((*wanted.shape, 4), float32)

    def decode(chunk: Chunk) -> None:
        _write_boxes(Distances(levels[chunk.level], chunk).means, frames, chunk.images, chunk.anchors, boxes)

    for_each_chunk(levels, array(wanted), decode, 10 + levels[0].width)
    return torch.from_numpy(boxes)


def distance_loss(deltas: Maps, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Compute `reference.distance_loss` with Numba."""
    (misses, errors), _ = regress(None, deltas, *arguments)
    return torch.from_numpy(misses.copy()), torch.from_numpy(errors.copy())


def distance_loss_backward(by_misses: Tensor, by_errors: Tensor, deltas: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `distance_loss` with respect to its maps."""
    return regress(np.stack([array(by_misses), array(by_errors)]), deltas, *arguments)[1]


def regress(
    upstream: Array | None,
    deltas: Maps,
    matched: Tensor,
    weights: Tensor | None,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
) -> tuple[Array, Maps]:
    """Return the (2, B) float32 losses and, given their (2, B) float32 `upstream`, the maps' gradients."""
    gradients = [] if upstream is None else gradients_like(deltas, zeroed=True)
    levels, outputs, frames = heads(deltas), heads(gradients), anchor_frames(grid)
    owners, boxes, offsets = array(matched), array(targets.boxes), array(targets.offsets)
    all_weights = None if weights is None else array(weights)

    def work(chunk: Chunk) -> Array:
        level, images, anchors = chunk
        distances = Distances(levels[level], chunk)
        rows = offsets[images] + owners[images, anchors]
        results = np.empty((9, len(rows)), float32)
        wanted, slopes, misses = results[:4], results[4:8], results[8]
        _compare(distances.means, frames, anchors, boxes, rows, KINDS[kind], misses, wanted, slopes)
        errors = distances.errors(wanted, frames, (width, height))
        own_weights = np.ones_like(misses) if all_weights is None else all_weights[images, anchors]
        if upstream is not None:
            by_miss, by_error = upstream.take(images, axis=1) * own_weights
            distances.write_gradients(
                outputs[level], slopes * by_miss, by_error, wanted, frames, (width, height)
            )
        return weighted_sums(chunk, own_weights, [misses, errors], len(owners))

    sums = for_each_chunk(levels, owners >= 0, work, 100 + 4 * levels[0].width)
    return sum(sums, np.zeros((2, len(owners)))).astype(float32), gradients


@bare_kernel
def _write_boxes(distances: Array, frames: Array, images: Array, anchors: Array, boxes: Array) -> None:
    for place in range(len(anchors)):
        image, anchor = np.uint64(images[place]), np.uint64(anchors[place])
        for axis in range(2):
            centre, side = frames[anchor, axis], frames[anchor, axis + 2]
            boxes[image, anchor, axis] = centre - distances[axis, place] * side
            boxes[image, anchor, axis + 2] = centre + distances[axis + 2, place] * side


@bare_kernel
def _compare(
    distances: Array,
    frames: Array,
    anchors: Array,
    boxes: Array,
    rows: Array,
    kind: int,
    misses: Array,
    wanted: Array,
    slopes: Array,
) -> None:
    """Compare n anchors' (4, n) distances with their `rows` of the boxes.

    Args:
        misses: (n,), is filled with 1 − IoU.
        wanted, slopes: (4, n), are filled with the true distances and the misses' derivatives.
    """
    for place in range(len(anchors)):
        x, y, width, height = box_at(frames, anchors[place])
        left, top, right, bottom = box_at(boxes, rows[place])
        box = left - x, top - y, right - x, bottom - y
        predicted = (
            -distances[0, place] * width,
            -distances[1, place] * height,
            distances[2, place] * width,
            distances[3, place] * height,
        )
        misses[place], by_box = iou_loss_and_slopes(predicted, box, kind)
        for axis in range(2):
            side = height if axis else width
            wanted[axis, place] = -box[axis] / side
            wanted[axis + 2, place] = box[axis + 2] / side
            slopes[axis, place] = (by_box[axis + 2] - 0.5 * by_box[axis]) * side
            slopes[axis + 2, place] = (by_box[axis + 2] + 0.5 * by_box[axis]) * side
