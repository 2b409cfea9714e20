"""Oriented boxes inside a kernel, their ProbIoU, and its derivatives.

A box is a tuple of its cx, cy, width, height and angle. The formulas are those of `rotated.probiou`.
"""

import math

import triton
import triton.language as tl

from anchorkit.geometry.rotated_formulas import PROBIOU_EPSILON, PROBIOU_MAX_DISTANCE
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer

EPSILON, MAX_DISTANCE = tl.constexpr(PROBIOU_EPSILON), tl.constexpr(PROBIOU_MAX_DISTANCE)

# A right angle in three parts. The first two have so few bits that their multiples are exact in float32.
_COARSE, _FINE = tl.constexpr(201 / 2**7), tl.constexpr(2029 / 2**22)
_REST = tl.constexpr(math.pi / 2 - _COARSE.value - _FINE.value)
_PER_RIGHT_ANGLE = tl.constexpr(2 / math.pi)


@triton.jit
def load_oriented(boxes: Pointer, index: Block, mask: Block) -> Blocks:
    """Read rows of an (n, 5) tensor. Where `mask` is false, the box is (0, 0, 1, 1, 0)."""
    row = boxes + index.to(tl.int64) * 5
    return (
        tl.load(row, mask, 0),
        tl.load(row + 1, mask, 0),
        tl.load(row + 2, mask, 1),
        tl.load(row + 3, mask, 1),
        tl.load(row + 4, mask, 0),
    )


@triton.jit
def direction(angle: Block, TERMS: tl.constexpr = 4) -> Blocks:
    """Return an angle's cosine and sine. float32 needs 4 terms of each series after the first, and float64 8.

    `tl.cos` and `tl.sin` would each bring a branch for huge angles, which takes local memory.
    """
    quarters = tl.floor(angle * _PER_RIGHT_ANGLE + 0.5)
    rest = angle - quarters * _COARSE - quarters * _FINE - quarters * _REST
    square = rest * rest
    cos = tl.full(angle.shape, 1, angle.dtype)
    sin = cos
    for power in tl.static_range(2 * TERMS, 0, -2):
        cos = 1 - square * (1.0 / (power * (power - 1))) * cos
        sin = 1 - square * (1.0 / (power * (power + 1))) * sin
    sin *= rest
    quadrant = quarters.to(tl.int32)
    is_odd, sign = (quadrant & 1) != 0, tl.where((quadrant & 2) != 0, -1.0, 1.0)
    return sign * tl.where(is_odd, -sin, cos), sign * tl.where(is_odd, cos, sin)


@triton.jit
def turned(x: Block, y: Block, cos: Block, sin: Block) -> Blocks:
    """Return a vector turned clockwise on the screen by the angle of this cosine and sine."""
    return x * cos - y * sin, x * sin + y * cos


@triton.jit
def probiou_of(box: Blocks, guess: Blocks) -> Block:
    """Return the ProbIoU of a box and a predicted one."""
    box_cos, box_sin = direction(box[4])
    cos, sin = direction(guess[4] - box[4])
    along, across = turned(box[0] - guess[0], box[1] - guess[1], box_cos, -box_sin)
    gap_x, gap_y = turned(along, across, cos, -sin)
    return probiou_and_slopes((gap_x, gap_y), (guess[2], guess[3]), (box[2], box[3]), (cos, sin), 0.0)[0]


@triton.jit
def probiou_and_slopes(
    gap: Blocks, sides: Blocks, box_sides: Blocks, turn: Blocks, added_variance: Block
) -> Blocks:
    """Return ProbIoU, and the derivatives of 1 minus it: by the gap's x and y, the two sides and the turn.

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
    position = across * gap_x * gap_x + along * gap_y * gap_y
    position += box_across * box_x * box_x + box_along * box_y * box_y
    if_parallel = (along + box_along) * (across + box_across)
    if_crossed = (along + box_across) * (across + box_along)
    determinant = if_parallel * cos * cos + if_crossed * sin * sin
    spread = 4 * tl.sqrt_rn(along * across) * tl.sqrt_rn(box_along * box_across)
    per_determinant = tl.div_rn(0.25, determinant + EPSILON)
    ratio = tl.div_rn(determinant, spread + EPSILON) + EPSILON

    distance = position * per_determinant + 0.5 * tl.log(ratio)
    is_low, is_high = distance < EPSILON, distance > MAX_DISTANCE
    clamped = tl.where(is_low, EPSILON, distance)
    overlap = tl.exp(-clamped)
    # Near 0 a series keeps the digits that 1 − e^−distance would lose.
    missing = tl.where(clamped < 0.01, clamped * (1 - clamped * (0.5 - clamped / 6)), 1 - overlap)
    loss = tl.sqrt_rn(missing + EPSILON)

    by_distance = tl.where(is_low | is_high, 0.0, 0.5 * overlap / loss)
    by_position = by_distance * per_determinant
    by_log = 0.5 * by_distance / (ratio * (spread + EPSILON))
    by_determinant = by_log - 4 * by_position * position * per_determinant
    by_log_variance = -0.5 * by_log * determinant * (spread / (spread + EPSILON))
    by_along = by_position * gap_y * gap_y + tl.where(along > 0, by_log_variance / along, 0.0)
    by_along += by_determinant * ((across + box_across) * cos * cos + (across + box_along) * sin * sin)
    by_across = by_position * gap_x * gap_x + tl.where(across > 0, by_log_variance / across, 0.0)
    by_across += by_determinant * ((along + box_along) * cos * cos + (along + box_across) * sin * sin)
    by_box_x, by_box_y = 2 * by_position * box_across * box_x, 2 * by_position * box_along * box_y
    by_x, by_y = turned(by_box_x, by_box_y, cos, -sin)
    return (
        (overlap - EPSILON) / (1 + loss),  # 1 − loss, in a form that keeps the digits of a small result
        by_x + 2 * by_position * across * gap_x,
        by_y + 2 * by_position * along * gap_y,
        by_along * sides[0] / 6,
        by_across * sides[1] / 6,
        by_box_y * box_x - by_box_x * box_y + by_determinant * 2 * sin * cos * (if_crossed - if_parallel),
    )
