"""Oriented boxes as NumPy arrays: (cx, cy, w, h, angle), in pixels and radians clockwise on the screen.

Results are float64. This module does not import torch; `rotated` has corners and overlaps for tensors.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.geometry import rotated_formulas as formulas

Floats = NDArray[np.float64]

# Pairs and polygons are taken this many at a time, so that the temporaries stay in the cache.
_CHUNK = 4096
# Up to this many points, trying the direction of every pair is quicker than finding each convex hull.
_FEW_POINTS = 8


def corners(boxes: ArrayLike) -> Floats:
    """Return the (..., 4, 2) x, y corners of (..., 5) boxes: clockwise, from the top left at angle 0."""
    return formulas.corners(np, _floats(boxes))


def enclosing(boxes: ArrayLike) -> Floats:
    """Return the (..., 4) xyxy boxes that enclose (..., 5) boxes."""
    return formulas.enclosing(np, _floats(boxes))


def regularized(boxes: ArrayLike) -> Floats:
    """Return the same (..., 5) rectangles, written with w ≥ h and the angle in [−π/4, 3π/4)."""
    x, y, width, height, angle = formulas.columns(_floats(boxes))
    tall = height > width
    angle = np.where(tall, angle + np.pi / 2, angle)
    angle = angle - np.pi * np.floor((angle + np.pi / 4) / np.pi)
    # Rounding can leave the angle just outside either end. The two ends are the same direction.
    angle = np.where(angle >= 3 * np.pi / 4, -np.pi / 4, angle.clip(min=-np.pi / 4))
    return np.stack([x, y, np.where(tall, height, width), np.where(tall, width, height), angle], -1)


def from_upright(boxes: ArrayLike) -> Floats:
    """Return (..., 4) xyxy boxes as (..., 5) boxes at angle 0. They are not regularized."""
    left, top, right, bottom = np.moveaxis(_floats(boxes), -1, 0)
    centre = (left + right) / 2, (top + bottom) / 2
    return np.stack([*centre, right - left, bottom - top, np.zeros_like(left)], axis=-1)


def transformed(boxes: ArrayLike, matrix: ArrayLike) -> Floats:
    """Return regularized (..., 5) boxes after the (..., 2, 3) affine map (x, y) → matrix · (x, y, 1).

    Flips, rotations, shifts and equal scales are exact. Unequal scales and shears make a parallelogram. The
    box then has its centre, its area, and the length and direction of its longer side.
    """
    matrix = _floats(matrix)
    x, y, width, height, angle = formulas.columns(_floats(boxes))
    x_from_x, x_from_y, shift_x = (matrix[..., 0, column] for column in range(3))
    y_from_x, y_from_y, shift_y = (matrix[..., 1, column] for column in range(3))

    def mapped(along_x: Floats, along_y: Floats) -> tuple[Floats, Floats]:
        return x_from_x * along_x + x_from_y * along_y, y_from_x * along_x + y_from_y * along_y

    cos, sin = np.cos(angle), np.sin(angle)
    width_axis, height_axis = mapped(cos, sin), mapped(-sin, cos)
    width_scale, height_scale = np.hypot(*width_axis), np.hypot(*height_axis)
    area_scale = abs(x_from_x * y_from_y - x_from_y * y_from_x)
    wide = width * width_scale >= height * height_scale
    long_side = np.where(wide, width * width_scale, height * height_scale)
    short_side = area_scale * np.where(wide, height / width_scale, width / height_scale)
    angle = np.where(wide, np.arctan2(*width_axis[::-1]), np.arctan2(*height_axis[::-1]))
    x, y = mapped(x, y)
    # Rounding must not make a square's short side the longer, which would turn it by 90°.
    sides = long_side, np.minimum(short_side, long_side)
    return regularized(np.stack([x + shift_x, y + shift_y, *sides, angle], -1))


def from_corners(points: ArrayLike) -> Floats:
    """Return the regularized (N, 5) rectangles of least area around (N, K, 2) x, y points in any order.

    Points on one line give a height of 0, and a point that is not finite gives a row of NaN.
    """
    polygons = _floats(points)
    boxes = np.full((len(polygons), 5), np.nan)
    finite = np.flatnonzero(np.isfinite(polygons).all(axis=(1, 2)))
    # One side of the least rectangle lies along an edge of the convex hull.
    if polygons.shape[1] > _FEW_POINTS:
        for row in finite:
            hull = _convex_hull(polygons[row])[None]
            boxes[row] = _least_rectangles(hull, np.roll(hull, -1, axis=1) - hull)[0]
        return boxes
    starts, ends = np.array([*combinations(range(polygons.shape[1]), 2), (0, 0)]).T
    for first in range(0, len(finite), _CHUNK):
        rows = finite[first : first + _CHUNK]
        chunk = polygons[rows]
        boxes[rows] = _least_rectangles(chunk, chunk[:, ends] - chunk[:, starts])
    return boxes


def intersection(first: ArrayLike, second: ArrayLike) -> Floats:
    """Return the (...) area that (..., 5) boxes share, pair by pair. They broadcast."""
    return _by_chunks(_intersection, first, second)


def iou(first: ArrayLike, second: ArrayLike) -> Floats:
    """Return the (...) exact IoU of (..., 5) boxes, pair by pair, or 0 without an area. They broadcast."""
    return _by_chunks(_iou, first, second)


def probiou(first: ArrayLike, second: ArrayLike) -> Floats:
    """Return Ultralytics' (...) ProbIoU of (..., 5) boxes, pair by pair. They broadcast."""
    return _by_chunks(lambda ones, others: formulas.probiou(np, ones, others, 0.0), first, second)


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def _by_chunks(measure: Callable[[Floats, Floats], Floats], first: ArrayLike, second: ArrayLike) -> Floats:
    """Apply a measure of (n, 5) pairs to boxes that broadcast, without ever copying all the pairs."""
    columns = [*formulas.columns(_floats(first)), *formulas.columns(_floats(second))]
    flags: Final = ("external_loop", "buffered", "zerosize_ok")
    with np.nditer([*columns, None], flags, order="C", buffersize=_CHUNK) as chunks:
        for *pairs, measured in chunks:
            measured[...] = measure(np.stack(pairs[:5]).T, np.stack(pairs[5:]).T)
        return chunks.operands[-1]


def _intersection(first: Floats, second: Floats) -> Floats:
    # Most pairs lie apart, which the circles around them show without any trigonometry.
    diagonals = np.sqrt(first[:, 2] ** 2 + first[:, 3] ** 2) + np.sqrt(second[:, 2] ** 2 + second[:, 3] ** 2)
    apart = (first[:, 0] - second[:, 0]) ** 2 + (first[:, 1] - second[:, 1]) ** 2 > diagonals**2 / 4
    near = np.flatnonzero(~apart)
    shared = np.zeros(len(first))
    shared[near] = formulas.intersection(np, first[near], second[near])
    return shared


def _iou(first: Floats, second: Floats) -> Floats:
    shared = _intersection(first, second)
    union = formulas.area(first) + formulas.area(second) - shared
    return shared / np.where(union == 0, 1.0, union)


def _least_rectangles(polygons: Floats, directions: Floats) -> Floats:
    """Return the least (n, 5) rectangles around (n, K, 2) points with a side along one of (n, D, 2)."""
    origins = polygons[:, 0]
    offsets = polygons - origins[:, None]
    lengths = np.hypot(directions[..., 0], directions[..., 1])[..., None]
    along = np.where(lengths > 0, directions / np.where(lengths > 0, lengths, 1), (1.0, 0.0))
    axes = np.stack([along, along[..., ::-1] * (-1, 1)], axis=2)  # (n, D, along or across, x or y)
    low = np.zeros(axes.shape[:3])
    high = np.zeros(axes.shape[:3])
    for point in np.moveaxis(offsets[:, None, None], 3, 0):
        position = axes[..., 0] * point[..., 0] + axes[..., 1] * point[..., 1]
        np.minimum(low, position, out=low)
        np.maximum(high, position, out=high)
    areas = (high - low).prod(axis=2)
    # Of directions that tie but for rounding, take the first, so that a square's angle is repeatable.
    best = np.arange(len(areas)), np.argmax(areas <= areas.min(axis=1, keepdims=True) * (1 + 1e-9), axis=1)
    axes, low, high = axes[best], low[best], high[best]
    centres = origins + (axes * (low + high)[..., None] / 2).sum(axis=1)
    sides = high - low
    sides[sides < 1e-12 * sides.max(axis=1, keepdims=True)] = 0  # only rounding takes the points off a line
    return regularized(np.column_stack([centres, sides, np.arctan2(axes[:, 0, 1], axes[:, 0, 0])]))


def _convex_hull(points: Floats) -> Floats:
    """Return the (H, 2) vertices of the hull of (K, 2) points in order, by Andrew's monotone chain."""
    ordered = sorted(points.tolist())
    hull: list[list[float]] = []
    for sweep in (ordered, ordered[::-1]):
        chain: list[list[float]] = []
        for x, y in sweep:
            while len(chain) > 1:
                (older_x, older_y), (newer_x, newer_y) = chain[-2:]
                if (newer_x - older_x) * (y - older_y) > (newer_y - older_y) * (x - older_x):
                    break
                chain.pop()
            chain.append([x, y])
        hull += chain[:-1]
    return np.array(hull)
