"""Task-aligned assignment of oriented boxes, one box at a time.

Two Gaussians overlap by at most 2 · √(area₁ · area₂) / (area₁ + area₂), which rules out most pairs in a
crowded image before they are listed. `aligned_contest` has the rest of the method.
"""

from typing import Any

import numpy as np
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.rotated_formulas import PROBIOU_EPSILON
from anchorkit.kernels.cpu.aligned_contest import (
    SLACK,
    Contest,
    begin_box,
    hold_contests,
    least_iou,
    pick_best,
    rank_listed,
    read_logits,
    whole_vectors,
)
from anchorkit.kernels.cpu.centres import window_at
from anchorkit.kernels.cpu.compiler import Array, bare_kernel, inline
from anchorkit.kernels.cpu.floats import ONE, ZERO, exp
from anchorkit.kernels.cpu.oriented_windows import cell_centres, edges_at, edges_of, holds
from anchorkit.kernels.cpu.probiou import turned
from anchorkit.kernels.cpu.views import ByShape, array, by_shape, shape_start
from anchorkit.kernels.cpu.windows import COLUMNS, FIRST, PER_CELL, X_START, Y_START
from anchorkit.kernels.types import Maps, Targets

_EPSILON = float32(PROBIOU_EPSILON)
_FAR = float32(40)  # Past this Bhattacharyya distance ProbIoU has long been 0.


def match_oriented(
    logits: Maps,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    outlines: Tensor,
    count: int,
    score_power: float,
    iou_power: float,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.match_oriented` with Numba."""
    assert targets.oriented_boxes is not None
    outputs, guesses = by_shape(logits, grid), array(predicted)
    tables = grid.layout.numpy(), cell_centres(grid)
    boxes, edges = array(targets.oriented_boxes), edges_of(outlines)
    labels, cells = array(targets.labels), array(windows)

    def pick(contest: Contest, listed: Array, image: int, span: slice) -> None:
        own = _gaussians(boxes[span]), labels[span], cells[span], edges[span]
        _pick(contest, listed, outputs, image, _gaussians(guesses[image]), *tables, *own)

    return hold_contests(pick, grid, targets, count, score_power, iou_power, keep_best)


def _gaussians(boxes: Array) -> Array:
    """Return (7, n) float32 of (n, 5) boxes: x, y, the two variances, cosine, sine, and √(their product)."""
    gaussians = np.empty((7, len(boxes)), float32)
    gaussians[:5] = boxes.T
    with np.errstate(all="ignore"):  # A diverged head's boxes get a ProbIoU of 0.
        np.sin(gaussians[4], out=gaussians[5])
        np.cos(gaussians[4], out=gaussians[4])
        np.abs(gaussians[2] * gaussians[3] / 12, out=gaussians[6])
        gaussians[2:4] *= gaussians[2:4] / 12
    return gaussians


@bare_kernel
def _pick(
    contest: Contest,
    listed: Array,
    logits: ByShape,
    image: int,
    predicted: Array,
    layout: Array,
    centres: Array,
    boxes: Array,
    labels: Array,
    windows: Array,
    outlines: Array,
) -> None:
    anchors, held_ious, spreads = contest.anchors, contest.held_ious, predicted[6]
    for index in range(len(labels)):
        edges, spread = edges_at(outlines, index), boxes[6, index]
        begin_box(contest)
        for shape in range(len(layout) - 1, -1, -1):
            top, bottom, left, right = window_at(windows, index, shape)
            if top == bottom:
                continue
            first, per_cell, columns = layout[shape, FIRST], layout[shape, PER_CELL], layout[shape, COLUMNS]
            x_start = layout[shape, X_START]
            least = least_iou(contest)
            end = np.uint64(0)
            for row in range(top, bottom):
                y = centres[layout[shape, Y_START] + row]
                for column in range(left, right):
                    anchors[end] = at = np.uint64(first + (row * columns + column) * per_cell)
                    # It is listed if the box could pick it, or could win it in a contest.
                    may_matter = _may_reach(min(least, held_ious[at]), spread, spreads[at])
                    end += np.uint64(may_matter & holds(edges, centres[np.uint64(x_start + column)], y))
            count = np.int64(end)
            for value in range(6):
                for place in range(count):
                    listed[value, place] = predicted[value, anchors[place]]
            _write_probious(boxes, index, listed, count, contest.ious)
            origin, stride = shape_start(logits, shape, image, labels[index])
            read_logits(contest, count, logits.values, origin, stride, first, per_cell)
            rank_listed(contest, count, index)
        pick_best(contest, index)


@inline
def _may_reach(probiou: Any, spread: Any, other_spread: Any) -> Any:
    """Tell whether Gaussians whose variances have these geometric means could have such a ProbIoU."""
    needed = (probiou * (float32(2) - probiou) * SLACK) * (spread + other_spread)
    return float32(4) * spread * other_spread + _EPSILON >= needed * needed


@inline
def _write_probious(boxes: Array, index: int, listed: Array, count: int, ious: Array) -> None:
    """Compute `rotated.probiou`, from 0 up, with the exponential of its logarithm cancelled."""
    x, y, along, across = boxes[0, index], boxes[1, index], boxes[2, index], boxes[3, index]
    box_cos, box_sin, spread = boxes[4, index], boxes[5, index], boxes[6, index]
    for place in range(whole_vectors(count)):
        other_along, other_across = listed[2, place], listed[3, place]
        cos, sin = turned(listed[4, place], listed[5, place], box_cos, -box_sin)
        gap_x, gap_y = turned(listed[0, place] - x, listed[1, place] - y, box_cos, -box_sin)
        other_x, other_y = turned(gap_x, gap_y, cos, -sin)
        position = across * gap_x * gap_x + along * gap_y * gap_y
        position += other_across * other_x * other_x + other_along * other_y * other_y
        determinant = (along + other_along) * (across + other_across) * cos * cos
        determinant += (along + other_across) * (across + other_along) * sin * sin
        distance = float32(0.25) * position / (determinant + _EPSILON)
        ratio = determinant / (float32(4) * spread * np.sqrt(other_along * other_across) + _EPSILON)
        overlap = exp(-(_FAR if distance > _FAR else distance)) / np.sqrt(ratio + _EPSILON)
        overlap = ONE - _EPSILON if overlap > ONE - _EPSILON else overlap
        # This is 1 − √(1 − overlap + ε), in a form that keeps the digits of a small result.
        iou = (overlap - _EPSILON) / (ONE + np.sqrt(ONE - overlap + _EPSILON))
        ious[place] = iou if iou > ZERO else ZERO
