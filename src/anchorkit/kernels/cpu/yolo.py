"""Computes YOLO's three loss terms in one pass over the anchors, and their gradients in another.

An anchor's outputs are read, and its gradient written, once however many pairs it has.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel, loose_inline, loose_kernel, prefetch
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, falling_exp, load, log1p, store
from anchorkit.kernels.cpu.ignoring import decode_axis
from anchorkit.kernels.cpu.overlap import KINDS, Four, iou_loss_and_slopes
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    CELLS_AHEAD,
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
from anchorkit.kernels.cpu.windows import (
    COLUMNS,
    FIRST,
    LEVEL,
    PER_CELL,
    ROWS,
    STRIDE_X,
    STRIDE_Y,
    Box,
    anchor_at,
    box_at,
)
from anchorkit.kernels.types import IGNORED, Maps, Targets
from anchorkit.kernels.yolo import (
    FOCAL_ALPHA,
    LEAST_MISS,
    CellCoding,
    LinkedPairs,
    YoloRule,
    head_parts,
    levels_alike,
)

_CLASSES, _BOXES, _OBJECTNESS, _PAIRS = range(4)  # the rows of the result
_DARKNET = -1
_MATCHED, _LAST, _BEST = range(3)
_TARGETS = {"matched": _MATCHED, "last": _LAST, "best": _BEST}
_NO_UPSTREAM = np.empty((0, 0), float32)
_SATURATED = float32(40)
_ALPHA = float32(FOCAL_ALPHA)
_LEAST_MISS = float32(LEAST_MISS)
_ROWS_AHEAD = 4


class Chains(NamedTuple):
    """`LinkedPairs` as arrays."""

    boxes: Array
    last: Array
    previous: Array


class LossSettings(NamedTuple):
    """A `CellCoding`, a kind of box loss and a `YoloRule`, in float32 and small integers."""

    classes: int
    reaches: Array
    squared: bool
    kind: int
    shares_anchors: bool
    merges_classes: bool
    objectness: int
    smoothing: Any
    image_area: Any
    iou_share: Any
    class_positive_weight: Any
    objectness_positive_weight: Any
    gamma: Any


def yolo_loss(maps: Maps, whole: bool, *arguments: Any) -> Tensor:
    """Compute `reference.yolo_loss` with Numba."""
    parts = head_parts(levels_alike(maps, whole), whole)
    return torch.from_numpy(_walk(parts, None, _NO_UPSTREAM, *arguments).astype(float32))


def yolo_loss_backward(upstream: Tensor, maps: Maps, whole: bool, *arguments: Any) -> Maps:
    """Return the gradients of `yolo_loss` with respect to its maps."""
    alike = levels_alike(maps, whole)
    gradients = gradients_like(alike, zeroed=True)
    _walk(head_parts(alike, whole), head_parts(gradients, whole), array(upstream), *arguments)
    return [gradient.to(view.dtype) for gradient, view in zip(gradients, maps, strict=True)]


def _walk(
    parts: tuple[Maps, ...],
    gradients: tuple[Maps, ...] | None,
    upstream: Array,
    matched: Tensor,
    pairs: LinkedPairs,
    grid: GridTables,
    targets: Targets,
    coding: CellCoding,
    kind: str,
    rule: YoloRule,
) -> Array:
    """Return the (4, L) sums or, given `upstream`, fill the gradients."""
    outputs = [by_shape(part, grid) for part in parts]
    into = [by_shape(part, grid) for part in gradients] if gradients else outputs
    settings = LossSettings(
        *(parts[0][0].shape[3], np.array(coding.reach, float32), coding.squared, KINDS.get(kind, _DARKNET)),
        *(rule.shares_anchors, rule.merges_classes, _TARGETS[rule.objectness]),
        *map(float32, rule[3:]),
    )
    chains = Chains(array(pairs.boxes), array(pairs.last), array(pairs.previous))
    tables = grid_arrays(grid)
    sums = np.zeros((len(matched), len(grid.layout), 4))
    shared = upstream, array(matched), chains, tables, batch_arrays(targets), settings, sums
    cost = 5 * matched.numel() + (100 + settings.classes) * len(chains.boxes)
    run(KernelJob(_shapes, sums[..., 0].size, cost, (*outputs, *into, *shared)))
    by_level = np.zeros((4, grid.num_levels))
    np.add.at(by_level.T, tables.layout[:, LEVEL], sums.sum(axis=0))
    return by_level


@kernel
def _shapes(
    start: int,
    stop: int,
    logits: ByShape,
    deltas: ByShape,
    objectness: ByShape,
    by_logits: ByShape,
    by_deltas: ByShape,
    by_objectness: ByShape,
    upstream: Array,
    matched: Array,
    chains: Chains,
    grid: GridArrays,
    batch: TargetArrays,
    rule: LossSettings,
    sums: Array,
) -> None:
    """Compute the three terms. A unit is one shape of one image."""
    for unit in range(start, stop):
        image, shape = divmod(unit, len(grid.layout))
        first = grid.layout[shape, FIRST]
        step = grid.layout[shape, PER_CELL]
        level = grid.layout[shape, LEVEL]
        end = first + step * grid.layout[shape, ROWS] * grid.layout[shape, COLUMNS]
        matches = matched[image, first:end:step]
        last = chains.last[image, first:end:step]
        cells, quality = np.flatnonzero(last >= 0), np.zeros(len(last), float32)
        gains = upstream[:, level].copy() if len(upstream) else np.empty(0, float32)
        spot = image, shape
        into = sums[image, shape]

        into[_BOXES], into[_PAIRS] = _box_terms(
            deltas, by_deltas, gains, spot, cells, last, chains, grid, batch, rule, quality
        )
        into[_CLASSES] = _class_terms(logits, by_logits, gains, spot, cells, last, chains, batch.labels, rule)
        into[_OBJECTNESS] = _objectness_terms(objectness, by_objectness, gains, spot, matches, quality, rule)


@kernel
def _box_terms(
    deltas: ByShape,
    gradient: ByShape,
    gains: Array,
    spot: tuple[int, int],
    cells: Array,
    last: Array,
    chains: Chains,
    grid: GridArrays,
    batch: TargetArrays,
    rule: LossSettings,
    quality: Array,
) -> tuple[float, int]:
    """Return the sum over the pairs in `cells`, and their count. Fill in those cells' objectness targets."""
    image, shape = spot
    start, step = shape_start(deltas, shape, image, 0)
    into, into_step = shape_start(gradient, shape, image, 0)
    values = deltas.values
    gap = deltas.places[shape, 3]
    reach = rule.reaches[grid.layout[shape, LEVEL]]
    unit = grid.metrics[shape, STRIDE_X], grid.metrics[shape, STRIDE_Y]
    boxes = batch.boxes
    paired = chains.boxes
    previous = chains.previous
    columns = grid.layout[shape, COLUMNS]
    total, count = 0.0, 0
    for place, cell in enumerate(cells):
        prefetch(values, start + cells[min(place + _ROWS_AHEAD, len(cells) - 1)] * step)
        at = start + cell * step
        corners = anchor_at(grid, shape, cell // columns, cell % columns)[1]
        raw = load(values, at), load(values, at + gap), load(values, at + 2 * gap), load(values, at + 3 * gap)
        origin = HALF * (corners[0] + corners[2]), HALF * (corners[1] + corners[3])
        anchor = _in_strides(corners, origin, unit)
        left, right, x_rate, width_rate = decode_axis(
            raw[0], raw[2], anchor[0], anchor[2], ONE, reach, rule.squared
        )
        top, bottom, y_rate, height_rate = decode_axis(
            raw[1], raw[3], anchor[1], anchor[3], ONE, reach, rule.squared
        )
        rates = (ONE, ONE, ONE, ONE) if rule.kind == _DARKNET else (x_rate, y_rate, width_rate, height_rate)

        pair = last[cell]
        iou = 0.0
        by = 0.0, 0.0, 0.0, 0.0
        while pair >= 0:
            box = box_at(boxes, paired[pair])
            is_last = pair == last[cell]
            if rule.kind == _DARKNET:
                loss, slopes = _darknet_loss(raw, anchor, _in_strides(box, origin, unit), reach)
            else:
                loss, slopes = iou_loss_and_slopes(
                    (left, top, right, bottom), _in_strides(box, origin, unit), rule.kind
                )
            if is_last or rule.objectness == _BEST:
                iou = np.maximum(iou, 1 - loss)
            if is_last or rule.shares_anchors:
                area = (box[2] - box[0]) * (box[3] - box[1])
                weight = 2.0 - min(area / rule.image_area, 1.0) if rule.image_area else 1.0
                total += weight * loss
                by = (
                    by[0] + weight * slopes[0],
                    by[1] + weight * slopes[1],
                    by[2] + weight * slopes[2],
                    by[3] + weight * slopes[3],
                )
            pair = previous[pair]
            count = count + 1
        quality[cell] = iou * rule.iou_share + (1 - rule.iou_share)
        if len(gains):
            for column in range(4):
                at = into + cell * into_step + column * gradient.places[shape, 3]
                store(gradient.values, at, gains[_BOXES] * by[column] * rates[column])
    return total, count


@inline
def _in_strides(box: Box, origin: tuple[Any, Any], unit: tuple[Any, Any]) -> Box:
    (x, y), (across, down) = origin, unit
    return (box[0] - x) / across, (box[1] - y) / down, (box[2] - x) / across, (box[3] - y) / down


@inline
def _darknet_loss(raw: Four, anchor: Box, box: Box, reach: Any) -> tuple[float, Four]:
    across, by_x, by_width = _darknet_axis(raw[0], raw[2], anchor[0], anchor[2], box[0], box[2], reach)
    down, by_y, by_height = _darknet_axis(raw[1], raw[3], anchor[1], anchor[3], box[1], box[3], reach)
    return across + down, (by_x, by_y, by_width, by_height)


@inline
def _darknet_axis(
    shift: Any, scale: Any, anchor_low: Any, anchor_high: Any, low: Any, high: Any, reach: Any
) -> tuple[Any, Any, Any]:
    side, anchor_side = high - low, anchor_high - anchor_low
    place = ((low + HALF * side) - (anchor_low + HALF * anchor_side)) / reach + HALF
    centre, by_shift = cross_entropy(shift, min(max(place, ZERO), ONE), ONE, ZERO)
    error = np.float64(scale - np.log(side / anchor_side))
    return centre + 0.5 * error * error, np.float64(by_shift), error


@loose_kernel
def _class_terms(
    logits: ByShape,
    gradient: ByShape,
    gains: Array,
    spot: tuple[int, int],
    cells: Array,
    last: Array,
    chains: Chains,
    labels: Array,
    rule: LossSettings,
) -> float:
    """Return the class term. A row is scored as if no class were present, and corrected at its labels."""
    image, shape = spot
    start, step = shape_start(logits, shape, image, 0)
    into, into_step = shape_start(gradient, shape, image, 0)
    values = logits.values
    gap = logits.places[shape, 3]
    paired = chains.boxes
    previous = chains.previous
    row = np.empty(rule.classes, float32)
    losses = np.empty(rule.classes, float32)
    slopes = np.empty(rule.classes, float32)
    hits = np.zeros(rule.classes, float32)
    absent = HALF * rule.smoothing
    weight = rule.class_positive_weight
    gamma = rule.gamma
    total = 0.0
    for place, cell in enumerate(cells):
        ahead = cells[min(place + _ROWS_AHEAD, len(cells) - 1)]
        if gap == 1:
            for column in range(0, rule.classes, 16):
                prefetch(values, start + ahead * step + column)
                prefetch(gradient.values, into + ahead * into_step + column)
        _read(values, start + cell * step, gap, row)

        pair = last[cell]
        count = ZERO
        while pair >= 0:
            label = labels[paired[pair]]
            hits[label], count = (ONE, ONE) if rule.merges_classes else (hits[label] + ONE, count + ONE)
            pair = previous[pair]
        if len(gains) and not gamma:  # Each loop keeps only the arithmetic that it needs.
            for column in range(len(row)):
                slopes[column] = count * cross_entropy(row[column], absent, weight, ZERO)[1]
        elif not gamma:
            for column in range(len(row)):
                losses[column] = count * cross_entropy(row[column], absent, weight, ZERO)[0]
        else:
            for column in range(len(row)):
                loss, slope = cross_entropy(row[column], absent, weight, gamma)
                losses[column], slopes[column] = count * loss, count * slope

        pair = last[cell]
        while pair >= 0:
            label, pair = labels[paired[pair]], previous[pair]
            if hits[label]:
                loss, slope = cross_entropy(row[label], ONE - absent, weight, gamma)
                others = (count - hits[label]) / count
                losses[label] = others * losses[label] + hits[label] * loss
                slopes[label] = others * slopes[label] + hits[label] * slope
                hits[label] = 0
        if len(gains):
            _write(
                gradient.values, into + cell * into_step, gradient.places[shape, 3], slopes, gains[_CLASSES]
            )
        else:
            total += _sum(losses)
    return total


@loose_kernel
def _objectness_terms(
    objectness: ByShape,
    gradient: ByShape,
    gains: Array,
    spot: tuple[int, int],
    matches: Array,
    quality: Array,
    rule: LossSettings,
) -> float:
    image, shape = spot
    start, step = shape_start(objectness, shape, image, 0)
    into, into_step = shape_start(gradient, shape, image, 0)
    scores = np.empty(len(matches), float32)
    counted = np.empty(len(matches), np.bool_)
    for cell in range(len(scores)):
        prefetch(objectness.values, start + (cell + CELLS_AHEAD) * step)
        scores[cell], counted[cell] = load(objectness.values, start + cell * step), matches[cell] != IGNORED
    if rule.objectness == _MATCHED:
        for cell in range(len(scores)):
            quality[cell] = matches[cell] >= 0
    backward = len(gains) > 0
    weight = rule.objectness_positive_weight
    gamma = rule.gamma
    for cell in range(len(scores)):
        loss, slope = cross_entropy(scores[cell], quality[cell], weight, gamma)
        scores[cell] = (slope if backward else loss) if counted[cell] else ZERO
    if backward:
        for cell in range(len(scores)):
            prefetch(gradient.values, into + (cell + CELLS_AHEAD) * into_step)
            store(gradient.values, into + cell * into_step, gains[_OBJECTNESS] * scores[cell])
    return sum([np.float64(_sum(scores[first : first + 512])) for first in range(0, len(scores), 512)])


@loose_inline
def cross_entropy(logit: Any, wanted: Any, positive_weight: Any, gamma: Any) -> tuple[Any, Any]:
    """Return the BCE, which is focal if `gamma` is above 0, and its derivative by the logit."""
    small = falling_exp(logit, _SATURATED)
    likelier = ONE / (ONE + small) if logit == logit else logit
    tail = log1p(small)
    yes, no = (small * likelier, likelier) if logit < 0 else (likelier, small * likelier)
    on_yes, on_no = positive_weight * wanted, ONE - wanted
    loss = (on_yes + on_no) * tail + (-on_yes * logit if logit < 0 else on_no * logit)
    slope = on_no * yes - on_yes * no
    if not gamma:
        return loss, slope
    miss = max(wanted * no + on_no * yes, _LEAST_MISS)
    focus = (wanted * _ALPHA + on_no * (ONE - _ALPHA)) * miss**gamma
    return focus * loss, focus * (slope + gamma * loss * (on_no - wanted) * (yes * no / miss))


@inline
def _read(values: Array, start: int, step: int, row: Array) -> None:
    first = np.uint64(start)  # unsigned, and with a loop of its own for a step of 1, so that it vectorises
    if step == 1:
        for column in range(len(row)):
            row[column] = load(values, first + np.uint64(column))
    else:
        for column in range(len(row)):
            row[column] = load(values, start + column * step)


@inline
def _write(values: Array, start: int, step: int, row: Array, scale: Any) -> None:
    first: Any = np.uint64(start)
    if step == 1:
        for column in range(len(row)):
            store(values, first + np.uint64(column), scale * row[column])
    else:
        for column in range(len(row)):
            store(values, start + column * step, scale * row[column])


@loose_inline
def _sum(values: Array) -> Any:
    total = ZERO
    for index in range(len(values)):
        total += values[index]
    return total
