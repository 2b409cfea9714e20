"""IoU, GIoU, DIoU and CIoU with their derivatives, which follow autograd's through `geometry.iou.overlap`."""

import math

import triton
import triton.language as tl

from anchorkit.geometry.iou import LOSS_EPSILON
from anchorkit.kernels.gpu.boxes import area, centre_gap, hull_sides, intersection
from anchorkit.kernels.gpu.launch import Block, Blocks

EPSILON = tl.constexpr(LOSS_EPSILON)
RIGHT_ANGLE, ASPECT_SCALE = tl.constexpr(math.pi / 2), tl.constexpr(4 / math.pi**2)


@triton.jit
def overlap_and_slopes(box: Blocks, target: Blocks, KIND: tl.constexpr) -> Blocks:
    """Return the overlap, and its derivatives by the box's centre x, centre y, width and height.

    A name `by_x` is the overlap's derivative with respect to x.
    """
    width, height = box[2] - box[0], box[3] - box[1]
    shared = intersection(box, target)
    union = area(box) + area(target) - shared
    iou = tl.div_rn(shared, union + EPSILON)
    value = iou
    by_union = -tl.div_rn(iou, union + EPSILON)

    hull_width, hull_height = hull_sides(box, target)
    zero = tl.full(iou.shape, 0, tl.float32)
    by_x = zero
    by_y = zero
    by_width = zero
    by_height = zero
    by_hull_width = zero
    by_hull_height = zero
    if KIND == "giou":
        hull = hull_width * hull_height
        waste = tl.div_rn(hull - union, hull + EPSILON)
        value -= waste
        by_union += tl.div_rn(1.0, hull + EPSILON)
        by_hull = tl.div_rn(waste - 1, hull + EPSILON)
        by_hull_width, by_hull_height = by_hull * hull_height, by_hull * hull_width
    elif KIND != "iou":
        gap_x, gap_y = centre_gap(box, target)
        diagonal = hull_width * hull_width + hull_height * hull_height + EPSILON
        penalty = tl.div_rn(gap_x * gap_x + gap_y * gap_y, diagonal)
        value -= penalty
        rate = tl.div_rn(2.0, diagonal)
        by_x, by_y = -rate * gap_x, -rate * gap_y
        by_hull_width = rate * penalty * hull_width
        by_hull_height = rate * penalty * hull_height
    if KIND == "ciou":
        turn = _angle(width, height) - _angle(target[2] - target[0], target[3] - target[1])
        aspect_gap = turn * turn * ASPECT_SCALE
        trade_off = tl.div_rn(aspect_gap, 1 - iou + aspect_gap + EPSILON)  # held constant, as in the paper
        value -= trade_off * aspect_gap
        length = width * width + height * height
        spin = tl.where(length == 0, 0.0, tl.div_rn(2 * trade_off * turn * ASPECT_SCALE, length))
        by_width, by_height = -spin * height, spin * width

    by_shared = tl.div_rn(1.0, union + EPSILON) - by_union
    across = _shared_side(box[0], box[2], target[0], target[2])
    down = _shared_side(box[1], box[3], target[1], target[3])
    by_left, by_right = _edge_slopes(
        box[0], box[2], target[0], target[2], across, by_shared * down, by_hull_width
    )
    by_top, by_bottom = _edge_slopes(
        box[1], box[3], target[1], target[3], down, by_shared * across, by_hull_height
    )
    return (
        value,
        by_x + by_left + by_right,
        by_y + by_top + by_bottom,
        by_width + by_union * height + 0.5 * (by_right - by_left),
        by_height + by_union * width + 0.5 * (by_bottom - by_top),
    )


@triton.jit
def _shared_side(low: Block, high: Block, target_low: Block, target_high: Block) -> Block:
    return tl.maximum(tl.minimum(high, target_high) - tl.maximum(low, target_low), 0.0)


@triton.jit
def _edge_slopes(
    low: Block,
    high: Block,
    target_low: Block,
    target_high: Block,
    side: Block,
    by_side: Block,
    by_hull: Block,
) -> Blocks:
    """Return the derivatives by two edges. An inner edge moves the shared side, and an outer one the hull's.

    Edges that coincide move half of each, as under `torch.minimum`.
    """
    by_side = tl.where(side > 0, by_side, 0.0)
    by_both = 0.5 * (by_side + by_hull)
    by_low = tl.where(low == target_low, by_both, tl.where(low > target_low, by_side, by_hull))
    by_high = tl.where(high == target_high, by_both, tl.where(high < target_high, by_side, by_hull))
    return -by_low, by_high


@triton.jit
def _angle(width: Block, height: Block) -> Block:
    """Return atan(width / height), or 0 for a point, by a fit within 2e-8. The interpreter has no atan."""
    negative = (width < 0) != (height < 0)
    width, height = tl.abs(width), tl.abs(height)
    longer = tl.maximum(width, height)
    ratio = tl.where(longer == 0, 0.0, tl.div_rn(tl.minimum(width, height), longer))
    x = ratio * ratio
    series = ((0.00276628348 * x - 0.015731249) * x + 0.0421376235) * x - 0.0745685481
    series = ((series * x + 0.106183706) * x - 0.141977978) * x + 0.19991872
    angle = ((series * x - 0.333330367) * x + 0.999999982) * ratio
    angle = tl.where(width > height, -angle + RIGHT_ANGLE, angle)
    return tl.where(negative, -angle, angle)
