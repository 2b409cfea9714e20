"""Computes YOLOX's terms, or their gradients. Of an anchor that is not positive, only objectness is read."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.coders import LOOSEST_CAP
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel, loose_kernel
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, load, store
from anchorkit.kernels.cpu.overlap import KINDS, iou_loss_and_slopes
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    ByShape,
    GridArrays,
    TargetArrays,
    array,
    batch_arrays,
    by_shape,
    gradients_like,
    grid_arrays,
    shape_start,
)
from anchorkit.kernels.cpu.windows import COLUMNS, FIRST, PER_CELL, ROWS, Box, anchor_at, box_at
from anchorkit.kernels.cpu.yolo import cross_entropy
from anchorkit.kernels.types import IGNORED, Maps, Targets
from anchorkit.kernels.yolo import YoloXRule, head_parts, levels_alike

_CLASSES, _BOXES, _OBJECTNESS, _L1, _COUNT = range(5)  # the places in the result
_NO_UPSTREAM = np.empty(0, float32)
_CAP = float32(LOOSEST_CAP)


class _Output(NamedTuple):
    """One part of the head's outputs, and its gradient."""

    maps: ByShape
    gradient: ByShape


def yolox_loss(maps: Maps, whole: bool, *arguments: Any) -> Tensor:
    """Compute `reference.yolox_loss` with Numba."""
    parts = head_parts(levels_alike(maps, whole), whole)
    return torch.from_numpy(_walk(parts, None, _NO_UPSTREAM, *arguments).astype(float32))


def yolox_loss_backward(upstream: Tensor, maps: Maps, whole: bool, *arguments: Any) -> Maps:
    """Return the gradients of `yolox_loss` with respect to its maps."""
    alike = levels_alike(maps, whole)
    gradients = gradients_like(alike, zeroed=True)
    _walk(head_parts(alike, whole), head_parts(gradients, whole), array(upstream), *arguments)
    return [gradient.to(view.dtype) for gradient, view in zip(gradients, maps, strict=True)]


def _walk(
    parts: tuple[Maps, ...],
    gradients: tuple[Maps, ...] | None,
    upstream: Array,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    rule: YoloXRule,
) -> Array:
    """Return the (5,) sums and, given `upstream`, fill the gradients."""
    outputs = [by_shape(part, grid) for part in parts]
    into = [by_shape(part, grid) for part in gradients] if gradients else outputs
    sums = np.zeros((len(matched), len(grid.layout), 5))
    scene = array(matched), array(quality), grid_arrays(grid), batch_arrays(targets)
    settings = parts[0][0].shape[3], (rule.in_pixels, KINDS[rule.kind], rule.squared)
    arguments = *map(_Output, outputs, into), upstream, *scene, *settings, sums
    run(KernelJob(_shapes, sums[..., 0].size, 3 * matched.numel() + 3000 * len(targets.boxes), arguments))
    return sums.sum(axis=(0, 1))


@kernel
def _shapes(
    start: int,
    stop: int,
    logits: _Output,
    deltas: _Output,
    objectness: _Output,
    upstream: Array,
    matched: Array,
    quality: Array,
    grid: GridArrays,
    batch: TargetArrays,
    classes: int,
    rule: tuple[bool, int, bool],
    sums: Array,
) -> None:
    """Compute the terms. A unit is one shape of one image."""
    layout = grid.layout
    backward = len(upstream) > 0
    room = max(matched.shape[1], classes, 4)
    row, wanted = np.empty(room, float32), np.empty(room, float32)
    for unit in range(start, stop):
        image, shape = divmod(unit, len(layout))
        first, step, columns = layout[shape, FIRST], layout[shape, PER_CELL], layout[shape, COLUMNS]
        cells = layout[shape, ROWS] * columns
        totals = sums[image, shape]

        at, stride = shape_start(objectness.maps, shape, image, 0)
        for cell in range(cells):
            match = matched[image, first + cell * step]
            row[cell] = load(objectness.maps.values, at + cell * stride)
            wanted[cell] = -ONE if match == IGNORED else ONE if match >= 0 else ZERO
        totals[_OBJECTNESS] = _entropies(row, wanted, cells)
        if backward:
            at, stride = shape_start(objectness.gradient, shape, image, 0)
            for cell in range(cells):
                store(objectness.gradient.values, at + cell * stride, upstream[_OBJECTNESS] * row[cell])

        for column in range(classes):
            wanted[column] = 0
        for cell in range(cells):
            anchor = first + cell * step
            if matched[image, anchor] < 0:
                continue
            index, spot = batch.offsets[image] + matched[image, anchor], (shape, image, cell)
            totals[_COUNT] += 1

            _read(logits.maps, spot, row, classes)
            wanted[batch.labels[index]] = quality[image, anchor]
            totals[_CLASSES] += _entropies(row, wanted, classes)
            wanted[batch.labels[index]] = 0
            if backward:
                _write(logits.gradient, spot, row, classes, upstream[_CLASSES])

            _read(deltas.maps, spot, row, 4)
            corners = anchor_at(grid, shape, cell // columns, cell % columns)[1]
            gains = (upstream[_BOXES], upstream[_L1]) if backward else (ZERO, ZERO)
            miss, error = _box_terms(row, corners, box_at(batch.boxes, index), rule, gains)
            totals[_BOXES] += miss
            totals[_L1] += error
            if backward:
                _write(deltas.gradient, spot, row, 4, ONE)


@inline
def _read(maps: ByShape, spot: tuple[int, int, int], row: Array, count: int) -> None:
    shape, image, cell = spot
    at, stride = shape_start(maps, shape, image, 0)
    for column in range(count):
        row[column] = load(maps.values, at + cell * stride + column * maps.places[shape, 3])


@inline
def _write(maps: ByShape, spot: tuple[int, int, int], row: Array, count: int, scale: Any) -> None:
    shape, image, cell = spot
    at, stride = shape_start(maps, shape, image, 0)
    for column in range(count):
        store(maps.values, at + cell * stride + column * maps.places[shape, 3], scale * row[column])


@loose_kernel
def _entropies(logits: Array, wanted: Array, count: int) -> float:
    """Return the BCE of the first `count` logits, and replace each by its slope. A target of -1 has none."""
    total = np.float64(0)
    for index in range(count):
        loss, slope = cross_entropy(logits[index], wanted[index], ONE, ZERO)
        total += loss if wanted[index] != -1 else ZERO
        logits[index] = slope if wanted[index] != -1 else ZERO
    return total


@inline
def _box_terms(
    deltas: Array, anchor: Box, box: Box, rule: tuple[bool, int, bool], gains: tuple[Any, Any]
) -> tuple[float, float]:
    """Return the box and L1 losses, and replace the four `deltas` by the gradient of both times `gains`."""
    in_pixels, kind, squared = rule
    left, right, x_rate, width_rate = _decode(deltas[0], deltas[2], anchor[0], anchor[2], in_pixels)
    top, bottom, y_rate, height_rate = _decode(deltas[1], deltas[3], anchor[1], anchor[3], in_pixels)
    miss, slopes = iou_loss_and_slopes((left, top, right, bottom), box, kind)
    by_miss = gains[0] * (2 * (1 - miss) if squared else 1.0)

    x, width = _encode(box[0], box[2], anchor[0], anchor[2], in_pixels)
    y, height = _encode(box[1], box[3], anchor[1], anchor[3], in_pixels)
    wanted, rates = (x, y, width, height), (x_rate, y_rate, width_rate, height_rate)
    error = 0.0
    for column in range(4):
        gap = deltas[column] - wanted[column]
        error += abs(gap)
        deltas[column] = by_miss * slopes[column] * rates[column] + gains[1] * np.sign(gap)
    return miss * (2 - miss) if squared else miss, error


@inline
def _decode(shift: Any, scale: Any, anchor_low: Any, anchor_high: Any, in_pixels: bool) -> Box:
    """Return one axis's decoded edges, and how fast its centre and its side move with their deltas."""
    if in_pixels:
        return shift - HALF * scale, shift + HALF * scale, ONE, ONE
    unit = anchor_high - anchor_low
    centre, side = anchor_low + shift * unit, np.exp(_CAP if scale > _CAP else scale) * unit
    return centre - HALF * side, centre + HALF * side, unit, ZERO if scale > _CAP else side


@inline
def _encode(low: Any, high: Any, anchor_low: Any, anchor_high: Any, in_pixels: bool) -> tuple[Any, Any]:
    centre, side, unit = low + HALF * (high - low), high - low, anchor_high - anchor_low
    return (centre, side) if in_pixels else ((centre - anchor_low) / unit, np.log(side / unit))
