"""The formulas of oriented boxes, written once for NumPy and PyTorch.

Call them through `oriented` (NumPy) or `rotated` (PyTorch), which document them. `xp` is the `numpy` or
`torch` module. Boxes are (..., 5) and broadcast.
"""

from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any

# The signs of the half width and half height at each corner, clockwise on the screen from the top left.
CORNER_SIGNS = ((-1, -1), (1, -1), (1, 1), (-1, 1))
# For boxes that lie apart, the four edges' terms cancel to within this many epsilons of the first's area.
ROUNDING_EPSILONS = 16
# Ultralytics' ProbIoU adds this to its denominators, and under its logarithm and its root.
PROBIOU_EPSILON = 1e-7
PROBIOU_MAX_DISTANCE = 100.0


def columns(boxes: Array) -> list[Array]:
    return [boxes[..., column] for column in range(5)]


def area(boxes: Array) -> Array:
    return boxes[..., 2].clip(min=0) * boxes[..., 3].clip(min=0)


def corners(xp: ModuleType, boxes: Array) -> Array:
    x, y, width, height, angle = columns(boxes)
    points = _corner_points(x, y, width / 2, height / 2, xp.cos(angle), xp.sin(angle))
    return xp.stack([xp.stack(point, -1) for point in points], -2)


def enclosing(xp: ModuleType, boxes: Array) -> Array:
    x, y, width, height, angle = columns(boxes)
    cos, sin = abs(xp.cos(angle)), abs(xp.sin(angle))
    reach_x = (width * cos + height * sin) / 2
    reach_y = (width * sin + height * cos) / 2
    return xp.stack([x - reach_x, y - reach_y, x + reach_x, y + reach_y], -1)


def intersection(xp: ModuleType, first: Array, second: Array) -> Array:
    """Integrate around the second box, in the frame where the first is upright and centred on the origin.

    Clamping the second box's outline into the first gives a closed path that encloses exactly what the two
    share, so the area is −∮ clamp(y) d clamp(x). Each edge's term is continuous in its ends. No point is
    classed as inside or outside, so touching and parallel edges need no cases of their own.
    """
    first_x, first_y, first_width, first_height, first_angle = columns(first)
    second_x, second_y, second_width, second_height, second_angle = columns(second)
    x, y = _in_frame(xp, second_x - first_x, second_y - first_y, first_angle)
    turn = second_angle - first_angle
    points = _corner_points(x, y, second_width / 2, second_height / 2, xp.cos(turn), xp.sin(turn))
    edges = zip(points, points[1:] + points[:1], strict=True)
    shared: Array = -sum(_edge_integral(xp, *edge, first_width / 2, first_height / 2) for edge in edges)
    noise = ROUNDING_EPSILONS * xp.finfo(shared.dtype).eps * area(first)
    shared = xp.where(shared <= noise, 0.0, shared)
    # The cap also gives 0 for a box with a negative side.
    smaller = xp.minimum(area(first), area(second))
    return xp.where(shared > smaller, smaller, shared)


def probiou(xp: ModuleType, first: Array, second: Array, added_variance: float) -> Array:
    """Compute the Bhattacharyya distance from sums of positive terms, which stay accurate for thin boxes."""
    gap_x, gap_y = second[..., 0] - first[..., 0], second[..., 1] - first[..., 1]

    def gaussian(boxes: Array) -> tuple[Array, Array, Array]:
        """Return the variances along the box's two axes, and gapᵀ · adj(covariance) · gap."""
        along = boxes[..., 2] ** 2 / 12 + added_variance
        across = boxes[..., 3] ** 2 / 12 + added_variance
        gap_along, gap_across = _in_frame(xp, gap_x, gap_y, boxes[..., 4])
        return along, across, across * gap_along**2 + along * gap_across**2

    first_along, first_across, first_gap = gaussian(first)
    second_along, second_across, second_gap = gaussian(second)
    turn = second[..., 4] - first[..., 4]
    if_parallel = (first_along + second_along) * (first_across + second_across)
    if_crossed = (first_along + second_across) * (first_across + second_along)
    determinant = if_parallel * xp.cos(turn) ** 2 + if_crossed * xp.sin(turn) ** 2  # of the covariances' sum
    tiny = xp.finfo(determinant.dtype).tiny  # keeps the roots' gradients finite for a box with no area
    first_spread = xp.sqrt((first_along * first_across).clip(min=tiny))
    second_spread = xp.sqrt((second_along * second_across).clip(min=tiny))

    epsilon = PROBIOU_EPSILON
    position = (first_gap + second_gap) / (determinant + epsilon) / 4
    shape = xp.log(determinant / (4 * first_spread * second_spread + epsilon) + epsilon) / 2
    distance = (position + shape).clip(epsilon, PROBIOU_MAX_DISTANCE)
    return 1 - xp.sqrt(epsilon - xp.expm1(-distance))


def _in_frame(xp: ModuleType, x: Array, y: Array, angle: Array) -> tuple[Array, Array]:
    cos, sin = xp.cos(angle), xp.sin(angle)
    return x * cos + y * sin, y * cos - x * sin


def _corner_points(
    x: Array, y: Array, half_width: Array, half_height: Array, cos: Array, sin: Array
) -> list[tuple[Array, Array]]:
    width_x, width_y = half_width * cos, half_width * sin
    height_x, height_y = -half_height * sin, half_height * cos
    return [
        (x + (right * width_x + down * height_x), y + (right * width_y + down * height_y))
        for right, down in CORNER_SIGNS
    ]


def _edge_integral(
    xp: ModuleType, start: tuple[Array, Array], end: tuple[Array, Array], reach_x: Array, reach_y: Array
) -> Array:
    """Return ∫ clamp(y) d clamp(x) along an edge, with x clamped to ±reach_x and y to ±reach_y."""
    (start_x, start_y), (end_x, end_y) = start, end
    entry_x, exit_x = xp.clip(start_x, -reach_x, reach_x), xp.clip(end_x, -reach_x, reach_x)
    run = xp.where(end_x == start_x, 1.0, end_x - start_x)
    entry_y = start_y + (end_y - start_y) * ((entry_x - start_x) / run).clip(0, 1)
    exit_y = end_y - (end_y - start_y) * ((end_x - exit_x) / run).clip(0, 1)

    # The mean of clamp(y) is the middle of the clamped ends, moved towards each limit by the share beyond it.
    clamped_entry, clamped_exit = xp.clip(entry_y, -reach_y, reach_y), xp.clip(exit_y, -reach_y, reach_y)
    middle = (clamped_entry + clamped_exit) / 2
    beyond = (exit_y - clamped_exit) * (clamped_exit - middle)
    beyond = beyond - (entry_y - clamped_entry) * (clamped_entry - middle)
    rise = xp.where(exit_y == entry_y, 1.0, exit_y - entry_y)
    return (exit_x - entry_x) * (middle + beyond / rise)
