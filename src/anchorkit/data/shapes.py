"""The upright box around each shape that people draw, as xyxy. Angles are clockwise on the screen."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]

_UNDEFINED = (math.nan,) * 4


def from_xywh(x: float, y: float, width: float, height: float) -> Box:
    """Return the box of a top left corner and a size."""
    return x, y, x + width, y + height


def from_centre(x: float, y: float, width: float, height: float) -> Box:
    """Return the box of a centre and a size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around(points: Sequence[float]) -> Box:
    """Return the box around x1, y1, x2, y2, and so on."""
    if len(points) < 4 or len(points) % 2:
        raise ValueError(f"{len(points)} coordinates do not make a shape")
    if math.isnan(sum(points)):  # min and max would pass over a NaN.
        return _UNDEFINED
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_rotated(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """Return the box around a rectangle that is rotated about `pivot`, by default its centre."""
    x1, y1, x2, y2 = box
    if not degrees or x2 <= x1 or y2 <= y1:  # Rotation would hide that it is reversed or empty.
        return box
    x0, y0 = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = _direction(degrees)
    offsets = [(x - x0, y - y0) for x in (x1, x2) for y in (y1, y2)]
    return around([v for x, y in offsets for v in (x0 + x * cos - y * sin, y0 + x * sin + y * cos)])


def rotated(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> tuple[float, ...]:
    """Return the (cx, cy, w, h, radians) of the same rotated rectangle, or () if it is not rotated."""
    if not degrees:
        return ()
    x1, y1, x2, y2 = box
    x = (x1 + x2) / 2
    y = (y1 + y2) / 2
    x0, y0 = pivot or (x, y)
    cos, sin = _direction(degrees)
    centre = x0 + (x - x0) * cos - (y - y0) * sin, y0 + (x - x0) * sin + (y - y0) * cos
    return *centre, x2 - x1, y2 - y1, math.radians(degrees)


def around_oriented(x: float, y: float, width: float, height: float, radians: float) -> Box:
    """Return the box around an oriented box."""
    return around_rotated(from_centre(x, y, width, height), math.degrees(radians))


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    """Return the box around a rotated ellipse whose centre is (x, y)."""
    cos, sin = _direction(degrees)
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return from_centre(x, y, 2 * half_width, 2 * half_height)


def _direction(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees % 360)  # NaN for an infinite angle, where cos would raise.
    return math.cos(angle), math.sin(angle)
