"""Decodes `DistanceCoder`'s boxes and computes their losses, for the wanted anchors only.

Those anchors are copied side by side, a chunk at a time, so that the softmax over the bins vectorises across
anchors whatever the maps' strides.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.points import LAST_BIN_MARGIN
from anchorkit.kernels.cpu.compiler import Array, inline, kernel, loose_kernel, prefetch
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, exp, load, log, store
from anchorkit.kernels.cpu.overlap import KINDS, iou_loss_and_slopes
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
from anchorkit.kernels.cpu.windows import anchor_corners, box_at
from anchorkit.kernels.types import Maps, Targets

_SPAN = 1024  # anchors in a unit of work
# Anchors copied at once: a multiple of 16, but not a power of two, whose rows would share cache sets.
_CHUNK = 208
_NEGLIGIBLE = float32(-40)  # A bin's distance below the best is capped here, to avoid subnormals.
_COLUMNS_AHEAD = 3
_NOTHING = np.empty((0, 0), float32)


def decode_distances(deltas: Maps, wanted: Tensor, grid: GridTables) -> Tensor:
    """Compute `reference.decode_distances` with Numba."""
    boxes = np.zeros((*wanted.shape, 4), float32)
    shared = array(wanted), grid_arrays(grid), boxes
    run(*(_job(_decode, len(boxes), head, 0.3, *shared) for head in heads(deltas)))
    return torch.from_numpy(boxes)


def distance_loss(deltas: Maps, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Compute `reference.distance_loss` with Numba."""
    misses, errors = _regress(deltas, deltas, _NOTHING, *arguments).astype(float32)
    return torch.from_numpy(misses.copy()), torch.from_numpy(errors.copy())


def distance_loss_backward(by_misses: Tensor, by_errors: Tensor, deltas: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `distance_loss` with respect to its maps."""
    gradients = gradients_like(deltas, zeroed=True)
    _regress(deltas, gradients, np.stack([array(by_misses), array(by_errors)]), *arguments)
    return gradients


def _regress(
    deltas: Maps,
    gradients: Maps,
    upstream: Array,
    matched: Tensor,
    weights: Tensor | None,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
) -> Array:
    """Return the (2, B) losses and, given the (2, B) `upstream`, fill the gradients."""
    images = len(matched)
    rule = KINDS[kind], 1 / width, 1 / height
    shared = array(matched), _NOTHING if weights is None else array(weights), grid_arrays(grid)
    jobs, sums = [], []
    for head, gradient in zip(heads(deltas), heads(gradients), strict=True):
        sums.append(np.zeros((2, images, _spans(head))))
        arguments = gradient, upstream, *shared, batch_arrays(targets), rule, sums[-1]
        jobs.append(_job(_positives, images, head, 0.2, *arguments))
    run(*jobs)
    return np.concatenate(sums, axis=2).sum(axis=2)


def _job(function: Any, images: int, head: Head, cost_per_output: float, *arguments: Any) -> KernelJob:
    spans = _spans(head)
    return KernelJob(
        function, images * spans, cost_per_output * images * head.size, (spans, head, *arguments)
    )


def _spans(head: Head) -> int:
    return -(-head.cells * head.per_cell // _SPAN)


@kernel
def _decode(
    start: int, stop: int, spans: int, head: Head, wanted: Array, grid: GridArrays, boxes: Array
) -> None:
    chosen, starts = np.empty(_SPAN, np.int64), np.empty(_CHUNK, np.uint64)
    shares = np.empty((head.width, _CHUNK), float32)
    distances = np.empty((4, _CHUNK), float32)
    log_totals = np.empty((4, _CHUNK), float32)
    for unit in range(start, stop):
        image, span = divmod(unit, spans)
        count = 0
        for anchor in range(*_limits(head, span)):
            chosen[count] = anchor
            count += wanted[image, anchor]
        for first in range(0, count, _CHUNK):
            anchors = chosen[first : min(first + _CHUNK, count)]
            _read_distances(head, image, anchors, starts, shares, distances, log_totals)
            for place, anchor in enumerate(anchors):
                x, y, width, height = _centre_and_sides(grid, anchor)
                boxes[image, anchor, 0] = x - distances[0, place] * width
                boxes[image, anchor, 1] = y - distances[1, place] * height
                boxes[image, anchor, 2] = x + distances[2, place] * width
                boxes[image, anchor, 3] = y + distances[3, place] * height


@kernel
def _positives(
    start: int,
    stop: int,
    spans: int,
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    weights: Array,
    grid: GridArrays,
    batch: TargetArrays,
    rule: tuple[int, float, float],
    sums: Array,
) -> None:
    """Add up both losses over the positives and, given `upstream`, write their gradients."""
    kind, per_width, per_height = rule
    bins = head.width // 4
    values = head.values
    step = head.column_stride
    chosen, starts = np.empty(_SPAN, np.int64), np.empty(_CHUNK, np.uint64)
    shares = np.empty((head.width, _CHUNK), float32)
    distances = np.empty((4, _CHUNK), float32)
    log_totals = np.empty((4, _CHUNK), float32)
    wanted = np.empty((4, _CHUNK), float32)
    by_distances = np.empty((4, _CHUNK), float32)
    by_errors = np.empty(_CHUNK, float32)
    for unit in range(start, stop):
        image, span = divmod(unit, spans)
        count = 0
        for anchor in range(*_limits(head, span)):
            chosen[count] = anchor
            count += matched[image, anchor] >= 0
        for first in range(0, count, _CHUNK):
            anchors = chosen[first : min(first + _CHUNK, count)]
            _read_distances(head, image, anchors, starts, shares, distances, log_totals)
            for place, anchor in enumerate(anchors):
                x, y, width, height = _centre_and_sides(grid, anchor)
                left, top, right, bottom = box_at(batch.boxes, batch.offsets[image] + matched[image, anchor])
                box = left - x, top - y, right - x, bottom - y
                predicted = (
                    -distances[0, place] * width,
                    -distances[1, place] * height,
                    distances[2, place] * width,
                    distances[3, place] * height,
                )
                miss, slopes = iou_loss_and_slopes(predicted, box, kind)
                weight = weights[image, anchor] if len(weights) else ONE
                by_miss = upstream[0, image] * weight if len(upstream) else ZERO
                by_errors[place] = upstream[1, image] * weight / 4 if len(upstream) else ZERO

                error = 0.0
                for side in range(4):
                    outwards = -ONE if side < 2 else ONE
                    unit_side = height if side % 2 else width
                    target = outwards * box[side] / unit_side
                    by_edge = 0.5 * outwards * slopes[side % 2] + slopes[2 + side % 2]
                    by_distances[side, place] = by_miss * by_edge * unit_side
                    if bins == 1:
                        gap = distances[side, place] - target
                        scale = per_height if side % 2 else per_width
                        error += abs(gap) * unit_side * scale
                        by_distances[side, place] += by_errors[place] * np.sign(gap) * unit_side * scale
                    else:
                        wanted[side, place] = target = min(
                            max(target, ZERO), float32(bins - 1 - LAST_BIN_MARGIN)
                        )
                        at = np.int64(starts[place]) + (side * bins + int(target)) * step
                        upper = target - int(target)
                        error += log_totals[side, place] - (1 - upper) * load(values, at)
                        error -= upper * load(values, at + step)
                sums[0, image, span] += weight * miss
                sums[1, image, span] += weight * error / 4
            if len(upstream):
                _write_gradients(
                    gradient, image, anchors, starts, shares, distances, wanted, by_distances, by_errors
                )


@inline
def _limits(head: Head, span: int) -> tuple[int, int]:
    return head.first + span * _SPAN, head.first + min((span + 1) * _SPAN, head.cells * head.per_cell)


@inline
def _centre_and_sides(grid: GridArrays, anchor: int) -> tuple[Any, Any, Any, Any]:
    left, top, right, bottom = anchor_corners(grid, anchor)
    return left + HALF * (right - left), top + HALF * (bottom - top), right - left, bottom - top


@loose_kernel
def _read_distances(
    head: Head, image: int, anchors: Array, starts: Array, shares: Array, distances: Array, log_totals: Array
) -> None:
    """For n anchors, fill the first n columns of the arrays.

    Args:
        starts: where each anchor's outputs begin in `head.values`.
        shares: (4 · bins, ·): the softmax.
        distances, log_totals: (4, ·): its mean, and the log of the sum of the exponentials.
    """
    count = len(anchors)
    bins = head.width // 4
    for place in range(count):
        starts[place] = row_start(head, image, anchors[place])
    for column in range(head.width):
        values = head.values[column * head.column_stride :]
        row = (shares if bins > 1 else distances)[column]
        # There are too many planes for the processor's own prefetching to follow.
        if head.column_stride > 1:
            for place in range(0, count, 4):
                prefetch(values, np.int64(starts[place]) + _COLUMNS_AHEAD * head.column_stride)
        for place in range(count):
            row[place] = load(values, starts[place])

    totals = np.empty(count, float32)
    if bins > 1:
        for side in range(4):
            highest, mean = log_totals[side], distances[side]
            for place in range(count):
                highest[place] = -np.inf
                mean[place] = 0
                totals[place] = 0
            for value in range(bins):
                row = shares[side * bins + value]
                for place in range(count):
                    highest[place] = row[place] if row[place] > highest[place] else highest[place]
            for value in range(bins):
                row = shares[side * bins + value]
                for place in range(count):
                    gap = row[place] - highest[place]
                    row[place] = exp(_NEGLIGIBLE if gap < _NEGLIGIBLE else gap)
                    totals[place] += row[place]
            for place in range(count):
                highest[place] += log(totals[place])
                totals[place] = ONE / totals[place]
            for value in range(bins):
                row = shares[side * bins + value]
                for place in range(count):
                    row[place] *= totals[place]
                    mean[place] += float32(value) * row[place]


@loose_kernel
def _write_gradients(
    gradient: Head,
    image: int,
    anchors: Array,
    starts: Array,
    shares: Array,
    distances: Array,
    wanted: Array,
    by_distances: Array,
    by_errors: Array,
) -> None:
    count = len(anchors)
    bins = gradient.width // 4
    for place in range(count):
        starts[place] = row_start(gradient, image, anchors[place])
    for column in range(gradient.width):
        side = column // bins
        value = float32(column % bins)
        row = shares[column]
        mean = distances[side]
        target = wanted[side]
        by_mean = by_distances[side]
        if bins > 1:
            for place in range(count):
                target_share = max(ONE - abs(target[place] - value), ZERO)
                through_mean = by_mean[place] * row[place] * (value - mean[place])
                row[place] = through_mean + by_errors[place] * (row[place] - target_share)
        values = gradient.values[column * gradient.column_stride :]
        row = row if bins > 1 else by_mean
        if gradient.column_stride > 1:
            for place in range(0, count, 4):
                prefetch(values, np.int64(starts[place]) + _COLUMNS_AHEAD * gradient.column_stride)
        for place in range(count):
            store(values, starts[place], row[place])
