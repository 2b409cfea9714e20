"""ProbIoU's loss, with the derivatives that autograd gives for `rotated.probiou`."""

import math
from typing import Any

from anchorkit.geometry.rotated_formulas import PROBIOU_EPSILON, PROBIOU_MAX_DISTANCE
from anchorkit.kernels.cpu.compiler import inline

Pair = tuple[Any, Any]


@inline
def turned(x: Any, y: Any, cos: Any, sin: Any) -> Pair:
    """Return a vector turned clockwise on the screen by the angle of this cosine and sine."""
    return x * cos - y * sin, x * sin + y * cos


@inline
def probiou_loss_and_slopes(
    gap: Pair, sides: Pair, box_sides: Pair, turn: Pair, added_variance: float
) -> tuple[float, Pair, Pair, float]:
    """Return 1 − ProbIoU, and its derivatives by the gap, by the predicted sides and by the turn.

    Args:
        gap: from the predicted centre to the true one, along the predicted box's axes.
        turn: the cosine and sine of the predicted angle less the true one.
    """
    cos, sin = turn
    along, across = sides[0] * sides[0] / 12 + added_variance, sides[1] * sides[1] / 12 + added_variance
    box_along = box_sides[0] * box_sides[0] / 12 + added_variance
    box_across = box_sides[1] * box_sides[1] / 12 + added_variance
    gap_x, gap_y = gap
    box_x, box_y = turned(gap_x, gap_y, cos, sin)
    position = (
        across * gap_x * gap_x
        + along * gap_y * gap_y
        + box_across * box_x * box_x
        + box_along * box_y * box_y
    )
    if_parallel = (along + box_along) * (across + box_across)
    if_crossed = (along + box_across) * (across + box_along)
    determinant = if_parallel * cos * cos + if_crossed * sin * sin
    spread = 4 * math.sqrt(along * across * box_along * box_across)
    per_determinant, per_spread = 0.25 / (determinant + PROBIOU_EPSILON), 1 / (spread + PROBIOU_EPSILON)
    ratio = determinant * per_spread + PROBIOU_EPSILON

    distance = position * per_determinant + 0.5 * math.log(ratio)
    is_low, is_high = distance < PROBIOU_EPSILON, distance > PROBIOU_MAX_DISTANCE
    overlap = math.exp(-(PROBIOU_EPSILON if is_low else PROBIOU_MAX_DISTANCE if is_high else distance))
    loss = math.sqrt(1 - overlap + PROBIOU_EPSILON)

    by_distance = 0.0 if is_low or is_high else 0.5 * overlap / loss
    by_position = by_distance * per_determinant
    by_log = 0.5 * by_distance * per_spread / ratio
    by_determinant = by_log - 4 * by_position * position * per_determinant
    by_log_variance = -0.5 * by_log * determinant * per_spread * spread
    by_along = by_position * gap_y * gap_y + (by_log_variance / along if along > 0 else 0.0)
    by_along += by_determinant * ((across + box_across) * cos * cos + (across + box_along) * sin * sin)
    by_across = by_position * gap_x * gap_x + (by_log_variance / across if across > 0 else 0.0)
    by_across += by_determinant * ((along + box_along) * cos * cos + (along + box_across) * sin * sin)
    by_box_x, by_box_y = 2 * by_position * box_across * box_x, 2 * by_position * box_along * box_y
    by_x, by_y = turned(by_box_x, by_box_y, cos, -sin)
    by_gap = by_x + 2 * by_position * across * gap_x, by_y + 2 * by_position * along * gap_y
    by_turn = (
        by_box_y * box_x - by_box_x * box_y + by_determinant * 2 * sin * cos * (if_crossed - if_parallel)
    )
    return loss, by_gap, (by_along * sides[0] / 6, by_across * sides[1] / 6), by_turn
