"""Decodes `OrientedCoder`'s boxes and computes their losses, for the wanted anchors only."""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32, float64
from torch import Tensor

from anchorkit.geometry.angle_losses import ASPECT_SCALE
from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.points import LEAST_ANGLE
from anchorkit.kernels.cpu.compiler import Array, bare_kernel
from anchorkit.kernels.cpu.distances_chunks import (
    Chunk,
    Distances,
    anchor_frames,
    for_each_chunk,
    read_columns,
    weighted_sums,
    write_columns,
)
from anchorkit.kernels.cpu.floats import HALF
from anchorkit.kernels.cpu.probiou import probiou_loss_and_slopes, turned
from anchorkit.kernels.cpu.views import Head, array, gradients_like, heads
from anchorkit.kernels.cpu.windows import box_at
from anchorkit.kernels.types import Maps, Targets, box_parts

_HALF_TURN = float32(math.pi)


def decode_oriented(maps: Maps, wanted: Tensor, grid: GridTables, sigmoid: bool) -> Tensor:
    """Compute `reference.decode_oriented` with Numba."""
    levels, angle_levels = map(heads, box_parts(maps))
    frames = anchor_frames(grid)
    boxes = np.zeros((*wanted.shape, 5), float32)

    def decode(chunk: Chunk) -> None:
        distances = Distances(levels[chunk.level], chunk).means
        angles = _read_angles(angle_levels[chunk.level], chunk, sigmoid)[0]
        _write_boxes(distances, angles, frames, chunk.images, chunk.anchors, boxes)

    for_each_chunk(levels, array(wanted), decode, 15 + levels[0].width)
    return torch.from_numpy(boxes)


def oriented_loss(maps: Maps, *arguments: Any) -> Tensor:
    """Compute `reference.oriented_loss` with Numba."""
    return torch.from_numpy(_regress(None, maps, *arguments)[0])


def oriented_loss_backward(by_sums: Tensor, maps: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `oriented_loss` with respect to its maps."""
    return _regress(array(by_sums), maps, *arguments)[1]


def _regress(
    upstream: Array | None,
    maps: Maps,
    matched: Tensor,
    weights: Tensor,
    grid: GridTables,
    targets: Targets,
    sigmoid: bool,
    added_variance: float,
    height: int,
    width: int,
) -> tuple[Array, Maps]:
    """Return the (3, B) float32 losses and, given their (3, B) float32 `upstream`, the maps' gradients."""
    assert targets.oriented_boxes is not None
    gradients = [] if upstream is None else gradients_like(maps, zeroed=True)
    levels, angle_levels = map(heads, box_parts(maps))
    outputs, angle_outputs = map(heads, box_parts(gradients)) if gradients else ([], [])
    frames, boxes = anchor_frames(grid), _described(array(targets.oriented_boxes))
    owners, all_weights, offsets = array(matched), array(weights), array(targets.offsets)

    def work(chunk: Chunk) -> Array:
        level, images, anchors = chunk
        distances = Distances(levels[level], chunk)
        angles, angle_slopes = _read_angles(angle_levels[level], chunk, sigmoid)
        rows = offsets[images] + owners[images, anchors]
        results = np.empty((12, len(rows)), float32)
        losses, wanted, slopes = results[:2], results[2:6], results[6:]
        _compare(
            distances.means,
            angles,
            frames,
            anchors,
            boxes,
            rows,
            float(added_variance),
            losses,
            wanted,
            slopes,
        )
        errors = distances.errors(wanted, frames, (width, height))
        own_weights = all_weights[images, anchors]
        if upstream is not None:
            by_miss, by_error, by_twist = upstream.take(images, axis=1) * own_weights
            by_means = slopes[:4] * by_miss
            distances.write_gradients(outputs[level], by_means, by_error, wanted, frames, (width, height))
            by_angles = slopes[4:5] * by_miss + slopes[5:] * by_twist
            write_columns(angle_outputs[level], chunk, by_angles * angle_slopes)
        return weighted_sums(chunk, own_weights, [losses[0], errors, losses[1]], len(owners))

    sums = for_each_chunk(levels, owners >= 0, work, 150 + 4 * levels[0].width)
    return sum(sums, np.zeros((3, len(owners)))).astype(float32), gradients


def _described(boxes: Array) -> Array:
    """Return (N, 7) float64: the centre, the sides, the angle's cosine and sine, and its term's weight."""
    x, y, width, height, angle = boxes.astype(float64).T
    squareness = np.exp(-((np.log(width / height) / ASPECT_SCALE) ** 2))
    return np.stack([x, y, width, height, np.cos(angle), np.sin(angle), squareness], axis=1)


def _read_angles(head: Head, chunk: Chunk, sigmoid: bool) -> tuple[Array, Any]:
    """Return (3, n) float32: the angles, their cosines and their sines; and the angles' derivatives."""
    radians = read_columns(head, chunk)[0]
    slopes = float32(1)
    if sigmoid:
        shares = 1 / (1 + np.exp(-radians))
        radians = float32(LEAST_ANGLE) + shares * _HALF_TURN
        slopes = shares * (1 - shares) * _HALF_TURN
    return np.stack([radians, np.cos(radians), np.sin(radians)]), slopes


@bare_kernel
def _write_boxes(
    distances: Array, angles: Array, frames: Array, images: Array, anchors: Array, boxes: Array
) -> None:
    for place in range(len(anchors)):
        image, anchor = np.uint64(images[place]), np.uint64(anchors[place])
        x, y, width, height = box_at(frames, anchor)
        left, right = distances[0, place] * width, distances[2, place] * width
        top, bottom = distances[1, place] * height, distances[3, place] * height
        shift = turned(HALF * (right - left), HALF * (bottom - top), angles[1, place], angles[2, place])
        boxes[image, anchor, 0] = x + shift[0]
        boxes[image, anchor, 1] = y + shift[1]
        boxes[image, anchor, 2] = abs(left + right)
        boxes[image, anchor, 3] = abs(top + bottom)
        boxes[image, anchor, 4] = angles[0, place]


@bare_kernel
def _compare(
    distances: Array,
    angles: Array,
    frames: Array,
    anchors: Array,
    boxes: Array,
    rows: Array,
    added_variance: float,
    losses: Array,
    wanted: Array,
    slopes: Array,
) -> None:
    """Compare n anchors' (4, n) distances and their angles with their `rows` of the boxes.

    Args:
        boxes: as `_described` returns them.
        losses: (2, n), is filled with 1 − ProbIoU and the angle's term.
        wanted: (4, n), is filled with the true distances.
        slopes: (6, n), is filled with the first loss's derivatives by the distances and by the angle, and
            then the second's by the angle.
    """
    for place in range(len(anchors)):
        x, y, unit_x, unit_y = box_at(frames, anchors[place])
        row = rows[place]
        box_x, box_y, box_width, box_height = box_at(boxes, row)
        box_cos, box_sin = boxes[row, 4], boxes[row, 5]
        shift_x, shift_y = turned(box_x - x, box_y - y, box_cos, -box_sin)
        wanted[0, place] = (0.5 * box_width - shift_x) / unit_x
        wanted[1, place] = (0.5 * box_height - shift_y) / unit_y
        wanted[2, place] = (0.5 * box_width + shift_x) / unit_x
        wanted[3, place] = (0.5 * box_height + shift_y) / unit_y

        # From here on lengths are in anchor sides, along the axes of the predicted box.
        per_unit = 1 / math.sqrt(float64(unit_x) * unit_y)
        scale_x, scale_y = unit_x * per_unit, unit_y * per_unit
        left, right = distances[0, place] * scale_x, distances[2, place] * scale_x
        top, bottom = distances[1, place] * scale_y, distances[3, place] * scale_y
        own_cos, own_sin = float64(angles[1, place]), float64(angles[2, place])
        cos, sin = turned(own_cos, own_sin, box_cos, -box_sin)
        centre_x, centre_y = turned(shift_x * per_unit, shift_y * per_unit, cos, -sin)
        losses[0, place], by_gap, by_sides, by_turn = probiou_loss_and_slopes(
            (centre_x - 0.5 * (right - left), centre_y - 0.5 * (bottom - top)),
            (left + right, top + bottom),
            (box_width * per_unit, box_height * per_unit),
            (cos, sin),
            added_variance,
        )
        slopes[0, place] = (by_sides[0] + 0.5 * by_gap[0]) * scale_x
        slopes[1, place] = (by_sides[1] + 0.5 * by_gap[1]) * scale_y
        slopes[2, place] = (by_sides[0] - 0.5 * by_gap[0]) * scale_x
        slopes[3, place] = (by_sides[1] - 0.5 * by_gap[1]) * scale_y
        slopes[4, place] = by_turn + by_gap[0] * centre_y - by_gap[1] * centre_x

        double_sin, double_cos = 2 * sin * cos, cos * cos - sin * sin
        losses[1, place] = boxes[row, 6] * double_sin * double_sin
        slopes[5, place] = boxes[row, 6] * 4 * double_sin * double_cos
