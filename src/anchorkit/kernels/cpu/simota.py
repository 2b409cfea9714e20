"""SimOTA, one box at a time.

Costs are computed in a box's own windows. Its dynamic k needs its best IoUs among all of the image's
candidates, so those are packed into strips. Most strips lie elsewhere or hold nothing better, and are
skipped.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.centres import mark, window_at
from anchorkit.kernels.cpu.compiler import Array, inline, kernel, loose_inline, loose_kernel
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO, load, log, log1p, sigmoid
from anchorkit.kernels.cpu.ranking import offer
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    ByShape,
    GridArrays,
    TargetArrays,
    array,
    batch_arrays,
    by_shape,
    grid_arrays,
    shape_start,
)
from anchorkit.kernels.cpu.windows import (
    COLUMNS,
    FIRST,
    PER_CELL,
    ROWS,
    Box,
    box_area,
    box_at,
    iou_of,
    shared_area,
)
from anchorkit.kernels.types import BACKGROUND, COST_IOU_EPSILON, OBJECT, OUTSIDER_COST, Maps, Targets

_STRIP = 64
_CHUNK = 256  # anchors whose classes are summed together
_MOST_ENTROPY = float32(100)  # PyTorch caps its BCE here.
_NO_OBJECTNESS = np.empty((0, 0), float32)


def match_simota(
    logits: Maps,
    objectness: Tensor | None,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    iou_weight: float,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.match_simota` with Numba."""
    shape = targets.batch_size, grid.num_anchors
    matched, quality = np.full(shape, BACKGROUND, np.int32), np.zeros(shape, float32)
    outputs = (
        by_shape(logits, grid),
        _NO_OBJECTNESS if objectness is None else array(objectness),
        array(predicted),
    )
    scene = grid_arrays(grid), batch_arrays(targets), array(windows), logits[0].shape[3]
    arguments = *outputs, *scene, count, float32(iou_weight), matched, quality
    run(KernelJob(_match, len(matched), 2 * matched.size + 5000 * len(windows), arguments))
    return torch.from_numpy(matched), torch.from_numpy(quality)


@kernel
def _match(
    start: int,
    stop: int,
    logits: ByShape,
    objectness: Array,
    predicted: Array,
    grid: GridArrays,
    batch: TargetArrays,
    windows: Array,
    classes: int,
    count: int,
    iou_weight: Any,
    matched: Array,
    quality: Array,
) -> None:
    total = matched.shape[1]
    layout = grid.layout
    values, keys = np.empty(count, float32), np.empty(count, np.int64)
    for image in range(start, stop):
        first = batch.offsets[image]
        last = batch.offsets[image + 1]
        owners = matched[image]
        predictions = predicted[image]
        marked = np.zeros(total, np.bool_)
        mark(grid, windows[first:last], marked)
        candidates = np.flatnonzero(marked)
        corners, hulls = _strips(predictions, candidates)
        gates = np.full(total, -ONE)  # σ(objectness), or -1 for none
        if len(objectness):
            for anchor in candidates:
                gates[anchor] = sigmoid(objectness[image, anchor])
        all_absent = _costs_as_background(logits, grid, image, marked, gates, classes)
        holders = np.empty(total, np.int32)
        lowest_costs = np.full(total, np.inf, float32)

        for index in range(first, last):
            if batch.roles[index] != OBJECT:
                continue
            box = box_at(batch.boxes, index)
            wanted = _dynamic_k(box, corners, hulls, values, keys)
            values[:], keys[:] = -np.inf, -1
            for outside in (False, True):
                if outside and keys[wanted - 1] >= 0:  # The box's own windows held enough.
                    break
                for shape in range(len(layout)):
                    top, bottom, left, right = window_at(windows, index, shape)
                    origin, cell_stride = shape_start(logits, shape, image, batch.labels[index])
                    rows = (np.int32(0), layout[shape, ROWS]) if outside else (top, bottom)
                    columns = (np.int32(0), layout[shape, COLUMNS]) if outside else (left, right)
                    for row in range(rows[0], rows[1]):
                        for column in range(columns[0], columns[1]):
                            cell = row * layout[shape, COLUMNS] + column
                            anchor = layout[shape, FIRST] + cell * layout[shape, PER_CELL]
                            if outside and (
                                not marked[anchor] or (top <= row < bottom and left <= column < right)
                            ):
                                continue
                            score = _score(load(logits.values, origin + cell * cell_stride), gates[anchor])
                            cost = all_absent[anchor] - _as_absent(score) + min(-np.log(score), _MOST_ENTROPY)
                            cost -= iou_weight * np.log(
                                _iou(box, box_at(predictions, anchor)) + float32(COST_IOU_EPSILON)
                            )
                            if outside:
                                cost += float32(OUTSIDER_COST)
                            elif cost < lowest_costs[anchor]:
                                lowest_costs[anchor] = cost
                                holders[anchor] = index - first
                            offer(values[:wanted], keys[:wanted], -cost, anchor)
            for anchor in keys[:wanted]:
                if anchor >= 0:
                    # The count of boxes marks an anchor that several have picked.
                    owners[anchor] = index - first if owners[anchor] == BACKGROUND else last - first

        for anchor in candidates:
            if owners[anchor] == last - first:
                owners[anchor] = holders[anchor]
            if owners[anchor] >= 0:
                quality[image, anchor] = _iou(
                    box_at(batch.boxes, first + owners[anchor]), box_at(predictions, anchor)
                )


@inline
def _iou(box: Box, other: Box) -> Any:
    iou = iou_of(box, other)
    return iou if ZERO < iou < float32(np.inf) else ZERO


@kernel
def _strips(predicted: Array, candidates: Array) -> tuple[Array, Array]:
    """Return the candidates' corners, (strips, 4, _STRIP), and each strip's enclosing box, (strips, 4)."""
    corners = np.zeros((-(-len(candidates) // _STRIP), 4, _STRIP), float32)
    hulls = np.empty((len(corners), 4), float32)
    hulls[:, :2] = np.inf
    hulls[:, 2:] = -np.inf
    for index, anchor in enumerate(candidates):
        strip, place = divmod(index, _STRIP)
        for edge in range(4):
            corners[strip, edge, place] = value = predicted[anchor, edge]
            if value < hulls[strip, edge] if edge < 2 else value > hulls[strip, edge]:
                hulls[strip, edge] = value
    return corners, hulls


@kernel
def _dynamic_k(box: Box, corners: Array, hulls: Array, best: Array, keys: Array) -> int:
    """Return the box's k. `best` and `keys` are scratch space for its highest IoUs."""
    best[:], keys[:] = 0, 0
    ious = np.empty(corners.shape[2], float32)
    for strip in range(len(corners)):
        if not shared_area(box, box_at(hulls, strip)) >= best[-1] * box_area(box) * float32(0.999):
            continue
        better = np.int32(0)
        floor = best[-1]
        for place in range(len(ious)):
            other = (
                corners[strip, 0, place],
                corners[strip, 1, place],
                corners[strip, 2, place],
                corners[strip, 3, place],
            )
            ious[place] = _iou(box, other)
            better = np.int32(better + (ious[place] > floor))
        if better:
            for place in range(len(ious)):
                if ious[place] > best[-1]:
                    offer(best, keys, ious[place], 0)
    total = 0.0
    for iou in best:
        total += iou
    return min(max(int(total), 1), len(best))


@loose_kernel
def _costs_as_background(
    logits: ByShape, grid: GridArrays, image: int, marked: Array, gates: Array, classes: int
) -> Array:
    """Return (A,): each marked anchor's BCE, summed over the classes, as if they were all absent."""
    costs = np.empty(len(marked), float32)
    layout = grid.layout
    row = np.empty(_CHUNK, float32)
    own_gates = np.empty(_CHUNK, float32)
    sums = np.empty(_CHUNK, np.float64)
    for shape in range(len(layout)):
        first, per_cell = layout[shape, FIRST], layout[shape, PER_CELL]
        every_cell = np.flatnonzero(marked[first::per_cell][: layout[shape, ROWS] * layout[shape, COLUMNS]])
        for start in range(0, len(every_cell), _CHUNK):
            cells = every_cell[start : start + _CHUNK]
            for place in range(len(cells)):
                own_gates[place] = gates[first + cells[place] * per_cell]
                sums[place] = 0
            for label in range(classes):
                origin, cell_stride = shape_start(logits, shape, image, label)
                for place in range(len(cells)):
                    row[place] = load(logits.values, np.uint64(origin + cells[place] * cell_stride))
                for place in range(len(cells)):
                    sums[place] += _as_absent(_score(row[place], own_gates[place]))
            for place in range(len(cells)):
                costs[first + cells[place] * per_cell] = sums[place]
    return costs


@inline
def _score(logit: Any, gate: Any) -> Any:
    score = sigmoid(logit)
    return score if gate < 0 else np.sqrt(score * gate)


@loose_inline
def _as_absent(score: Any) -> Any:
    """Return −ln(1 − score), which keeps its relative precision for a small score."""
    odds = score / (ONE - score)
    entropy = log1p(odds) if score <= HALF else log(ONE + odds)
    return entropy if score < ONE else _MOST_ENTROPY
