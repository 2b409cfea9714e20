"""Overlaps of oriented boxes, in float64. `geometry.rotated_formulas` explains the formulas."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from anchorkit.geometry.rotated import with_direction
from anchorkit.geometry.rotated_formulas import PROBIOU_EPSILON, ROUNDING_EPSILONS
from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import array

Rectangle = tuple[Any, Any, Any, Any, Any, Any]  # cx, cy, half width, half height, cos, sin
Point = tuple[Any, Any]

_NOISE = ROUNDING_EPSILONS * float(np.finfo(np.float64).eps)
_NEGLIGIBLE = 50.0  # Past this distance between Gaussians, their ProbIoU is the same in float64.


def oriented_iou(first: Tensor, second: Tensor, probabilistic: bool) -> Tensor:
    """Compute `reference.oriented_iou` with Numba."""
    table = first.new_empty(*first.shape[:2], second.shape[1])
    rows = first.shape[0] * first.shape[1]
    arguments = rectangles(first), rectangles(second), first.shape[1], array(table.flatten(0, 1))
    run(KernelJob(_fill_probiou if probabilistic else _fill_iou, rows, 5 * table.numel(), arguments))
    return table


def rectangles(boxes: Tensor) -> Array:
    """Return (..., 5) boxes as the (6, n) float64 array that `rectangle_at` reads."""
    return array(with_direction(boxes.flatten(0, -2)))


@kernel
def _fill_iou(start: int, stop: int, first: Array, second: Array, rows: int, table: Array) -> None:
    columns = table.shape[1]
    close = np.empty(columns, np.int64)
    gathered, scores = np.empty((6, columns)), np.empty(columns)
    for row in range(start, stop):
        box = rectangle_at(first, row)
        offset = row // rows * columns
        # Most pairs lie apart, and keep this pass's 0. The others are gathered, so that their IoU vectorises.
        for column in range(columns):
            other = rectangle_at(second, offset + column)
            table[row, column] = may_exceed(box, other, 0.0) | _is_undefined(box, other)
        count = 0
        for column in range(columns):
            if table[row, column]:
                close[count] = column
                count += 1
        for field in range(6):
            for place in range(count):
                gathered[field, place] = second[field, np.uint64(offset + close[place])]
        for place in range(count):
            scores[place] = exact_iou(box, rectangle_at(gathered, place))
        for place in range(count):
            table[row, np.uint64(close[place])] = scores[place]


@kernel
def _fill_probiou(start: int, stop: int, first: Array, second: Array, rows: int, table: Array) -> None:
    columns = table.shape[1]
    for row in range(start, stop):
        box = rectangle_at(first, row)
        offset = row // rows * columns
        for column in range(columns):
            table[row, column] = _probiou(box, rectangle_at(second, offset + column))


@inline
def rectangle_at(columns: Array, index: int) -> Rectangle:
    """Read a column of what `rectangles` returned."""
    at = np.uint64(index)
    return columns[0, at], columns[1, at], columns[2, at], columns[3, at], columns[4, at], columns[5, at]


@inline
def reach_of(box: Rectangle) -> Point:
    """Return the half width and half height of the enclosing upright box."""
    cos, sin = abs(box[4]), abs(box[5])
    return box[2] * cos + box[3] * sin, box[2] * sin + box[3] * cos


@inline
def may_exceed(first: Rectangle, second: Rectangle, threshold: Any) -> bool:
    """Tell whether two boxes' IoU can be above `threshold`, by bounds that do not branch."""
    needed = threshold / (1.0 + threshold) * (_area(first) + _area(second))
    # They share no more than the first does with what encloses the second in the first's frame.
    seen = _seen_from(first, second)
    reach_x, reach_y = reach_of(seen)
    width = min(first[2], seen[0] + reach_x) - max(-first[2], seen[0] - reach_x)
    height = min(first[3], seen[1] + reach_y) - max(-first[3], seen[1] - reach_y)
    most = min(max(width, 0.0) * max(height, 0.0), _area(second))
    # Nor more than the parallelogram where two of their strips cross, which rules out most thin boxes.
    like_sides = 4 * min(first[2] * second[2], first[3] * second[3])
    unlike_sides = 4 * min(first[2] * second[3], first[3] * second[2])
    return (most > needed) & (like_sides >= needed * abs(seen[5])) & (unlike_sides >= needed * abs(seen[4]))


@inline
def exact_iou(first: Rectangle, second: Rectangle) -> float:
    """Return two boxes' IoU."""
    if _is_undefined(first, second):
        return np.nan
    x, y, half_width, half_height, cos, sin = _seen_from(first, second)
    width_x, width_y = half_width * cos, half_width * sin
    height_x, height_y = -half_height * sin, half_height * cos
    shared = 0.0
    # The edges are opposite in pairs, so each turn of the loop takes one along the width and one across it.
    for sign in (1.0, -1.0):
        start = x - sign * (width_x + height_x), y - sign * (width_y + height_y)
        corner = x + sign * (width_x - height_x), y + sign * (width_y - height_y)
        end = x + sign * (width_x + height_x), y + sign * (width_y + height_y)
        shared -= _edge_integral(start, corner, first[2], first[3])
        shared -= _edge_integral(corner, end, first[2], first[3])
    if shared <= _NOISE * _area(first):
        shared = 0.0
    shared = min(shared, _area(first), _area(second))
    return shared / (_area(first) + _area(second) - shared)


@inline
def _probiou(first: Rectangle, second: Rectangle) -> float:
    x, y, _, _, cos, sin = _seen_from(first, second)
    first_along, first_across = first[2] * first[2] / 3, first[3] * first[3] / 3
    second_along, second_across = second[2] * second[2] / 3, second[3] * second[3] / 3
    along, across = x * cos + y * sin, y * cos - x * sin
    gap = first_across * x * x + first_along * y * y
    gap += second_across * along * along + second_along * across * across
    if_parallel = (first_along + second_along) * (first_across + second_across)
    if_crossed = (first_along + second_across) * (first_across + second_along)
    determinant = if_parallel * cos * cos + if_crossed * sin * sin
    position = gap / (determinant + PROBIOU_EPSILON) / 4
    if position > _NEGLIGIBLE:
        return 1 - math.sqrt(1 + PROBIOU_EPSILON)
    spreads = abs(first[2] * first[3] * second[2] * second[3]) / 9
    shape = determinant / (4 * spreads + PROBIOU_EPSILON) + PROBIOU_EPSILON
    likeness = np.minimum(math.exp(-position) / math.sqrt(shape), math.exp(-PROBIOU_EPSILON))
    return 1 - math.sqrt(1 - likeness + PROBIOU_EPSILON)


@inline
def _is_undefined(first: Rectangle, second: Rectangle) -> bool:
    """Tell whether either box is not finite, or neither has an area."""
    total = first[0] + first[1] + first[2] + first[3] + first[4]
    total += second[0] + second[1] + second[2] + second[3] + second[4]
    return (total * 0 != 0) | (_area(first) + _area(second) == 0)


@inline
def _area(box: Rectangle) -> float:
    return 4 * max(box[2], 0.0) * max(box[3], 0.0)


@inline
def _seen_from(first: Rectangle, second: Rectangle) -> Rectangle:
    """Return the second box in the frame where the first is upright and centred on the origin."""
    x, y = second[0] - first[0], second[1] - first[1]
    cos, sin = first[4], first[5]
    turn_cos, turn_sin = second[4] * cos + second[5] * sin, second[5] * cos - second[4] * sin
    return x * cos + y * sin, y * cos - x * sin, second[2], second[3], turn_cos, turn_sin


@inline
def _clamped(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@inline
def _edge_integral(start: Point, end: Point, reach_x: float, reach_y: float) -> float:
    entry_x, exit_x = _clamped(start[0], -reach_x, reach_x), _clamped(end[0], -reach_x, reach_x)
    if entry_x == exit_x:
        return 0.0
    slope = (end[1] - start[1]) / (end[0] - start[0])
    entry_y, exit_y = start[1] + slope * (entry_x - start[0]), end[1] - slope * (end[0] - exit_x)
    clamped_entry, clamped_exit = _clamped(entry_y, -reach_y, reach_y), _clamped(exit_y, -reach_y, reach_y)
    middle = (clamped_entry + clamped_exit) / 2
    beyond = (exit_y - clamped_exit) * (clamped_exit - middle)
    beyond -= (entry_y - clamped_entry) * (clamped_entry - middle)
    rise = 1.0 if exit_y == entry_y else exit_y - entry_y
    return (exit_x - entry_x) * (middle + beyond / rise)
