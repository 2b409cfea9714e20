"""Tests that tell the kinds of long YOLO row apart: an oriented box, a polygon, and a box with keypoints.

A row's values here are those after its class.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

_MARGIN = 0.75  # In box sizes from its centre. A landmark may lie a little outside, such as an ear.
_NEARLY_ALL = 0.9
_SKEW = 0.1  # How far apart the midpoints of a rectangle's diagonals may be drawn, as a share of a diagonal.

RowKind = Literal["oriented", "quadrilaterals", "polygons", "keypoints", "either"]
"""What long rows hold. Quadrilaterals are not rectangles, and "either" may be polygons or keypoints."""


def has_point_flags(values: Sequence[float]) -> bool:
    """Tell whether a row has what no polygon has: visibilities of 2, or -1 -1 for a point that is absent."""
    rest = values[4:]
    if max(values[:4]) > 1.5 or not (2 in rest or -1 in rest):
        return False
    if _has_visibilities(values):
        return True
    return len(rest) % 2 == 0 and (-1, -1) in zip(rest[::2], rest[1::2], strict=True)


def kind_of_rows(rows: Sequence[Sequence[float]]) -> RowKind:
    """Return what a sample of a dataset's long rows holds."""
    # A score or a track's id may follow the four corners.
    quadrilaterals = [row[:8] for row in rows if len(row) in (8, 9) and not has_point_flags(row)]
    if len(quadrilaterals) < _NEARLY_ALL * len(rows):
        return _polygons_or_keypoints(rows)
    if 2 * sum(map(_is_parallelogram, quadrilaterals)) >= len(quadrilaterals):
        return "oriented"
    kind = _polygons_or_keypoints(rows)
    return "quadrilaterals" if kind == "polygons" else kind


def _is_parallelogram(values: Sequence[float]) -> bool:
    """Tell whether four points, in any order, could be a rectangle in fractions of an image of any shape."""
    first, *others = zip(values[::2], values[1::2], strict=True)
    for index, opposite in enumerate(others):
        left, right = others[:index] + others[index + 1 :]
        gap = math.hypot(*((first[i] + opposite[i] - left[i] - right[i]) / 2 for i in (0, 1)))
        if gap <= _SKEW * max(math.dist(first, opposite), math.dist(left, right)):
            return True
    return False


def _polygons_or_keypoints(rows: Sequence[Sequence[float]]) -> RowKind:
    """Tell polygons from boxes that are followed by keypoints.

    Every row has the same number of keypoints, and they lie in the box that the first four values make. A
    small polygon can pass that test too, so the rows must also show that the size is not a vertex.
    """
    length, _ = Counter(map(len, rows)).most_common(1)[0]
    fitting = [row for row in rows if len(row) == length and (has_point_flags(row) or _points_fit(row))]
    if len(fitting) < _NEARLY_ALL * len(rows):
        return "polygons"
    decisive = sum(has_point_flags(r) or _has_visibilities(r) or not _near_box(r, *r[2:4]) for r in fitting)
    if 2 * decisive >= len(fitting):
        return "keypoints"
    return "either" if 2 * sum(map(_centre_is_among_points, fitting)) >= len(fitting) else "polygons"


def _has_visibilities(values: Sequence[float]) -> bool:
    return len(values) % 3 == 1 and set(values[6::3]) <= {-1, 0, 1, 2}


def _points(values: Sequence[float]) -> list[tuple[float, float]]:
    """Return the points after the box, without the absent ones, which are written as zeros or negatives."""
    step = 3 if _has_visibilities(values) else 2
    return [(x, y) for x, y in zip(values[4::step], values[5::step], strict=False) if x > 0 or y > 0]


def _near_box(values: Sequence[float], x: float, y: float) -> bool:
    return abs(x - values[0]) <= _MARGIN * values[2] and abs(y - values[1]) <= _MARGIN * values[3]


def _points_fit(values: Sequence[float]) -> bool:
    x, y, width, height = values[:4]
    in_image = abs(x - 0.5) + width / 2 <= 0.55 and abs(y - 0.5) + height / 2 <= 0.55
    is_whole = len(values) % 2 == 0 or _has_visibilities(values)
    return in_image and is_whole and all(_near_box(values, *point) for point in _points(values))


def _centre_is_among_points(values: Sequence[float]) -> bool:
    """Tell whether the first point lies among the others, as a box's centre does and a vertex does not."""
    points = _points(values)
    return all(
        len(points) > 1 and min(axis) < centre < max(axis)
        for centre, axis in zip(values[:2], zip(*points, strict=True), strict=False)
    )
