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


def distance_loss(deltas: Maps, matched: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Compute `reference.distance_loss` with Numba."""
    positives = _Positives(deltas, matched, *arguments)

    def add_up(chunk: Chunk) -> Array:
        distances, weights, misses, wanted, _ = positives.compare(chunk)
        errors = distances.errors(wanted, positives.frames, positives.input_sides)
        return weighted_sums(chunk, weights, [misses, errors], len(matched))

    sums = for_each_chunk(positives.levels, positives.mask, add_up, positives.nanoseconds)
    misses, errors = sum(sums, np.zeros((2, len(matched)))).astype(float32)
    return torch.from_numpy(misses.copy()), torch.from_numpy(errors.copy())


def distance_loss_backward(by_misses: Tensor, by_errors: Tensor, deltas: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `distance_loss` with respect to its maps."""
    positives = _Positives(deltas, *arguments)
    gradients = gradients_like(deltas, zeroed=True)
    outputs, upstream = heads(gradients), np.stack([array(by_misses), array(by_errors)])

    def differentiate(chunk: Chunk) -> None:
        distances, weights, _, wanted, slopes = positives.compare(chunk)
        by_miss, by_error = upstream.take(chunk.images, axis=1) * weights
        distances.write_gradients(
            outputs[chunk.level], slopes * by_miss, by_error, wanted, positives.frames, positives.input_sides
        )

    for_each_chunk(positives.levels, positives.mask, differentiate, 2 * positives.nanoseconds)
    return gradients


class _Positives:
    """The arguments of `distance_loss`, as arrays."""

    def __init__(
        self,
        deltas: Maps,
        matched: Tensor,
        weights: Tensor | None,
        grid: GridTables,
        targets: Targets,
        kind: str,
        height: int,
        width: int,
    ) -> None:
        self.levels = heads(deltas)
        self.frames = anchor_frames(grid)
        self.input_sides = width, height
        self.nanoseconds = 100 + 2 * self.levels[0].width
        self._matched = array(matched)
        self.mask = self._matched >= 0
        self._weights = None if weights is None else array(weights)
        self._boxes, self._offsets = array(targets.boxes), array(targets.offsets)
        self._kind = KINDS[kind]

    def compare(self, chunk: Chunk) -> tuple[Distances, Array, Array, Array, Array]:
        """Return the chunk's distances and weights, and what `_compare` fills."""
        _, images, anchors = chunk
        distances = Distances(self.levels[chunk.level], chunk)
        rows = self._offsets[images] + self._matched[images, anchors]
        misses = np.empty(len(rows), float32)
        wanted, slopes = np.empty((2, 4, len(rows)), float32)
        _compare(distances.means, self.frames, anchors, self._boxes, rows, self._kind, misses, wanted, slopes)
        weights = np.ones_like(misses) if self._weights is None else self._weights[images, anchors]
        return distances, weights, misses, wanted, slopes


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
