"""Overlaps of oriented boxes, in float64. `geometry.rotated_formulas` explains the formulas.

Inside a kernel, a rectangle is a tuple of its cx, cy, half width, half height, cos and sin.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.rotated import with_direction
from anchorkit.geometry.rotated_formulas import PROBIOU_EPSILON, ROUNDING_EPSILONS
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch

_NOISE = tl.constexpr(ROUNDING_EPSILONS * torch.finfo(torch.float64).eps)
_EPSILON = tl.constexpr(PROBIOU_EPSILON)
_LEAST_UNLIKENESS = tl.constexpr(-math.expm1(-PROBIOU_EPSILON))


def oriented_iou(first: Tensor, second: Tensor, probabilistic: bool) -> Tensor:
    """Compute `reference.oriented_iou` with Triton."""
    table = first.new_empty(*first.shape[:2], second.shape[1])
    pairs = table.numel()
    rectangles = dense(*(with_direction(boxes.flatten(0, 1)).T for boxes in (first, second)))
    block = block_size(256, pairs, 2**16)
    arguments = *rectangles, table, pairs, first.shape[1], second.shape[1]
    launch(_fill_table, blocks(pairs, block), *arguments, PROBABILISTIC=probabilistic, BLOCK=block)
    return table


@kernel
def _fill_table(
    first: Pointer,
    second: Pointer,
    table: Pointer,
    pairs: tl.int64,
    rows: int,
    columns: int,
    PROBABILISTIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Take a run of the flat table, so that aligned pairs, as (P, 1, 1), fill their blocks too."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = pair < pairs
    row = pair // columns
    box = load_rectangle(first, row, exists)
    other = load_rectangle(second, row // rows * columns + pair % columns, exists)
    if PROBABILISTIC:
        score = _probiou(box, other)
    else:
        score = tl.zeros((BLOCK,), tl.float64)
        if tl.max(may_exceed(box, other, 0.0).to(tl.int32)) > 0:
            score = exact_iou(box, other)
        score = tl.where(_is_undefined(box, other), float("nan"), score)
    tl.store(table + pair, score, exists)


@triton.jit
def load_rectangle(rectangles: Pointer, index: Block, mask: Block) -> Blocks:
    """Read rows of an (n, 6) tensor. Where `mask` is false, the rectangle is a point."""
    row = rectangles + index.to(tl.int64) * 6
    return (
        tl.load(row, mask, 0),
        tl.load(row + 1, mask, 0),
        tl.load(row + 2, mask, 0),
        tl.load(row + 3, mask, 0),
        tl.load(row + 4, mask, 1),
        tl.load(row + 5, mask, 0),
    )


@triton.jit
def may_exceed(first: Blocks, second: Blocks, threshold: Block) -> Block:
    """Tell whether two boxes' IoU can be above `threshold`, by the bounds that the CPU kernel uses."""
    x, y, cos, sin = _seen_from(first, second)
    reach_x = second[2] * tl.abs(cos) + second[3] * tl.abs(sin)
    reach_y = second[2] * tl.abs(sin) + second[3] * tl.abs(cos)
    width = tl.minimum(first[2], x + reach_x) - tl.maximum(-first[2], x - reach_x)
    height = tl.minimum(first[3], y + reach_y) - tl.maximum(-first[3], y - reach_y)
    most = tl.minimum(tl.maximum(width, 0.0) * tl.maximum(height, 0.0), _area(second))
    threshold = tl.zeros((), tl.float64) + threshold
    needed = (_area(first) + _area(second)) * (threshold / (threshold + 1))
    like_sides = 4 * tl.minimum(first[2] * second[2], first[3] * second[3])
    unlike_sides = 4 * tl.minimum(first[2] * second[3], first[3] * second[2])
    return (most > needed) & (like_sides >= needed * tl.abs(sin)) & (unlike_sides >= needed * tl.abs(cos))


@triton.jit
def exact_iou(first: Blocks, second: Blocks) -> Block:
    """Return the IoU of two finite boxes."""
    x, y, cos, sin = _seen_from(first, second)
    # From the centre to the bottom right corner, and to the top right one.
    lower_x, lower_y = second[2] * cos - second[3] * sin, second[2] * sin + second[3] * cos
    upper_x, upper_y = second[2] * cos + second[3] * sin, second[2] * sin - second[3] * cos
    shared = -_edge_integral(x - lower_x, y - lower_y, x + upper_x, y + upper_y, first[2], first[3])
    shared -= _edge_integral(x + upper_x, y + upper_y, x + lower_x, y + lower_y, first[2], first[3])
    shared -= _edge_integral(x + lower_x, y + lower_y, x - upper_x, y - upper_y, first[2], first[3])
    shared -= _edge_integral(x - upper_x, y - upper_y, x - lower_x, y - lower_y, first[2], first[3])
    shared = tl.where(shared <= _area(first) * _NOISE, 0.0, shared)
    shared = tl.minimum(shared, tl.minimum(_area(first), _area(second)))
    return shared / (_area(first) + _area(second) - shared)


@triton.jit
def _probiou(first: Blocks, second: Blocks) -> Block:
    x, y, cos, sin = _seen_from(first, second)
    first_along, first_across = first[2] * first[2] / 3, first[3] * first[3] / 3
    second_along, second_across = second[2] * second[2] / 3, second[3] * second[3] / 3
    along, across = x * cos + y * sin, y * cos - x * sin
    gap = first_across * x * x + first_along * y * y
    gap += second_across * along * along + second_along * across * across
    determinant = (first_along + second_along) * (first_across + second_across) * cos * cos
    determinant += (first_along + second_across) * (first_across + second_along) * sin * sin
    spreads = tl.abs(first[2] * first[3] * second[2] * second[3]) / 9
    shape = determinant / (4 * spreads + _EPSILON) + _EPSILON
    unlikeness = 1 - tl.exp(-gap / (determinant + _EPSILON) / 4) / tl.sqrt(shape)
    return 1 - tl.sqrt(tl.where(unlikeness < _LEAST_UNLIKENESS, _LEAST_UNLIKENESS, unlikeness) + _EPSILON)


@triton.jit
def _is_undefined(first: Blocks, second: Blocks) -> Block:
    """Tell whether either box is not finite, or neither has an area."""
    total = first[0] + first[1] + first[2] + first[3] + first[4]
    total += second[0] + second[1] + second[2] + second[3] + second[4]
    return (total * 0 != 0) | (_area(first) + _area(second) == 0)


@triton.jit
def _area(box: Blocks) -> Block:
    return 4 * tl.maximum(box[2], 0.0) * tl.maximum(box[3], 0.0)


@triton.jit
def _seen_from(first: Blocks, second: Blocks) -> Blocks:
    """Return the second box's cx, cy, cos and sin, in the frame where the first is upright and centred."""
    x, y = second[0] - first[0], second[1] - first[1]
    cos, sin = first[4], first[5]
    turn_cos, turn_sin = second[4] * cos + second[5] * sin, second[5] * cos - second[4] * sin
    return x * cos + y * sin, y * cos - x * sin, turn_cos, turn_sin


@triton.jit
def _clamped(value: Block, reach: Block) -> Block:
    return tl.minimum(tl.maximum(value, -reach), reach)


@triton.jit
def _edge_integral(
    start_x: Block, start_y: Block, end_x: Block, end_y: Block, reach_x: Block, reach_y: Block
) -> Block:
    entry_x, exit_x = _clamped(start_x, reach_x), _clamped(end_x, reach_x)
    slope = (end_y - start_y) / tl.where(entry_x == exit_x, 1.0, end_x - start_x)
    entry_y, exit_y = start_y + slope * (entry_x - start_x), end_y - slope * (end_x - exit_x)
    clamped_entry, clamped_exit = _clamped(entry_y, reach_y), _clamped(exit_y, reach_y)
    middle = (clamped_entry + clamped_exit) * 0.5
    beyond = (exit_y - clamped_exit) * (clamped_exit - middle)
    beyond -= (entry_y - clamped_entry) * (clamped_entry - middle)
    return (exit_x - entry_x) * (middle + beyond / tl.where(exit_y == entry_y, 1.0, exit_y - entry_y))
