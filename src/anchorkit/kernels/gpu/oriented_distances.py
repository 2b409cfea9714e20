"""Decodes `OrientedCoder`'s boxes, and computes their losses and gradient.

The tiles are those of the distances. Each anchor's angle is read through a table of its own, so it does not
matter whether the head gave it among them or apart.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry import angle_losses, points
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import anchor_by_index, centre_and_sides
from anchorkit.kernels.gpu.distances import distance_tiling, read_side, side_error, write_side
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.probiou import direction, load_oriented, probiou_and_slopes, turned
from anchorkit.kernels.gpu.scores import sigmoid as sigmoid_of
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile, load_matches, places
from anchorkit.kernels.types import Maps, Targets, box_parts

LEAST_ANGLE, HALF_TURN = tl.constexpr(points.LEAST_ANGLE), tl.constexpr(math.pi)
ASPECT_SCALE = tl.constexpr(angle_losses.ASPECT_SCALE)


def decode_oriented(maps: Maps, wanted: Tensor, grid: GridTables, sigmoid: bool) -> Tensor:
    """Compute `reference.decode_oriented` with Triton."""
    distances, angles = box_parts(Tiling(maps).maps)
    boxes = wanted.new_empty((*wanted.shape, 5), dtype=torch.float32)
    inputs = angles[0], places(angles), *dense(wanted, grid.edges, grid.layout), grid.num_levels
    distance_tiling(distances).launch(_decode, *inputs, boxes, SIGMOID=sigmoid)
    return boxes


def oriented_loss(
    maps: Maps,
    matched: Tensor,
    weights: Tensor,
    grid: GridTables,
    targets: Targets,
    sigmoid: bool,
    added_variance: float,
    height: int,
    width: int,
) -> Tensor:
    """Compute `reference.oriented_loss` with Triton."""
    distances, angles = box_parts(Tiling(maps).maps)
    tiling = distance_tiling(distances)
    sums = weights.new_empty((3, tiling.batch_size, tiling.tiles))
    inputs = _inputs(angles, matched, weights, grid, targets, added_variance, height, width)
    tiling.launch(_regress, *inputs, sums, sums.stride(0), 0, None, None, None, None, SIGMOID=sigmoid)
    return sums.sum(dim=2)


def oriented_loss_backward(
    by_sums: Tensor,
    maps: Maps,
    matched: Tensor,
    weights: Tensor,
    grid: GridTables,
    targets: Targets,
    sigmoid: bool,
    added_variance: float,
    height: int,
    width: int,
) -> Maps:
    """Return the gradients of `oriented_loss` with respect to its maps."""
    whole = Tiling(maps)
    distances, angles = box_parts(whole.maps)
    gradients = whole.new_gradients()
    by_distances, by_angles = box_parts(gradients)
    distance_tiling(distances).launch(
        _regress,
        *_inputs(angles, matched, weights, grid, targets, added_variance, height, width),
        *(by_sums, *by_sums.stride(), by_distances[0], places(by_distances), by_angles[0], places(by_angles)),
        SIGMOID=sigmoid,
    )
    return whole.restore_dtypes(gradients)


def _inputs(
    angles: Maps,
    matched: Tensor,
    weights: Tensor,
    grid: GridTables,
    targets: Targets,
    added_variance: float,
    height: int,
    width: int,
) -> tuple[object, ...]:
    tensors = dense(matched, weights, targets.oriented_boxes, targets.offsets, grid.edges, grid.layout)
    settings = float(width), float(height), float(added_variance)
    return angles[0], places(angles), *tensors, grid.num_levels, settings


@triton.jit
def _read_angle(angles: Pointer, table: Blocks, spot: Blocks, mask: Block, SIGMOID: tl.constexpr) -> Blocks:
    """Return the angle in radians, and its derivative by the head's output."""
    angle = tl.load(find_rows(angles, table, spot)[0], mask, 0).to(tl.float32)
    slope = tl.full(angle.shape, 1, tl.float32)
    if SIGMOID:
        share = sigmoid_of(angle)
        angle, slope = share * HALF_TURN + LEAST_ANGLE, share * (1 - share) * HALF_TURN
    return angle, slope


@kernel
def _decode(
    deltas: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    angles: Pointer,
    angle_table: Blocks,
    marked: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    boxes: Pointer,
    SIGMOID: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    place = spot[0] * anchors + anchor
    wanted = tl.load(marked + place, present, 0) != 0
    zero = tl.full(anchor.shape, 0, tl.float32)
    box = zero, zero, zero, zero, zero
    if tl.max(wanted.to(tl.int32)) > 0:
        rows, stride = find_rows(deltas, table, spot)
        tile = rows, stride, columns // 4, wanted
        prior = centre_and_sides(anchor_by_index(edges, layout, levels, tl.where(wanted, anchor, 0)))
        left, top = (
            read_side(tile, 0, WIDTH, AXIS)[2] * prior[2],
            read_side(tile, 1, WIDTH, AXIS)[2] * prior[3],
        )
        right = read_side(tile, 2, WIDTH, AXIS)[2] * prior[2]
        bottom = read_side(tile, 3, WIDTH, AXIS)[2] * prior[3]
        angle = _read_angle(angles, angle_table, spot, wanted, SIGMOID)[0]
        cos, sin = direction(angle)
        shift_x, shift_y = turned(0.5 * (right - left), 0.5 * (bottom - top), cos, sin)
        box = prior[0] + shift_x, prior[1] + shift_y, tl.abs(left + right), tl.abs(top + bottom), angle
    for column in tl.static_range(5):
        tl.store(boxes + place * 5 + column, tl.where(wanted, box[column], 0.0), present)


@triton.jit
def _probiou_term(
    distances: Blocks, shift: Blocks, box: Blocks, prior: Blocks, turn: Blocks, added_variance: Block
) -> Blocks:
    """Return 1 − ProbIoU's derivatives by the four distances and by the angle, and then itself.

    Args:
        shift: from the anchor's centre to the box's, along the box's axes.
        turn: the cosine and sine of the predicted angle less the box's.
    """
    # Lengths are in anchor sides, along the axes of the predicted box.
    per_unit = tl.div_rn(1.0, tl.sqrt_rn(prior[2] * prior[3]))
    scale_x, scale_y = prior[2] * per_unit, prior[3] * per_unit
    left, right = distances[0] * scale_x, distances[2] * scale_x
    top, bottom = distances[1] * scale_y, distances[3] * scale_y
    centre_x, centre_y = turned(shift[0] * per_unit, shift[1] * per_unit, turn[0], -turn[1])
    probiou, by_x, by_y, by_width, by_height, by_turn = probiou_and_slopes(
        (centre_x - 0.5 * (right - left), centre_y - 0.5 * (bottom - top)),
        (left + right, top + bottom),
        (box[2] * per_unit, box[3] * per_unit),
        turn,
        added_variance,
    )
    return (
        (by_width + 0.5 * by_x) * scale_x,
        (by_height + 0.5 * by_y) * scale_y,
        (by_width - 0.5 * by_x) * scale_x,
        (by_height - 0.5 * by_y) * scale_y,
        by_turn + by_x * centre_y - by_y * centre_x,
        1 - probiou,
    )


@triton.jit
def _angle_term(box: Blocks, turn: Blocks) -> Blocks:
    """Return `angle_loss`, and its derivative by the predicted angle."""
    cos, sin = turn
    aspect = tl.log(box[2] / box[3]) / ASPECT_SCALE
    squareness = tl.exp(-aspect * aspect)
    double_sin, double_cos = 2 * sin * cos, cos * cos - sin * sin
    return squareness * double_sin * double_sin, squareness * 4 * double_sin * double_cos


@kernel
def _regress(
    deltas: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    angles: Pointer,
    angle_table: Blocks,
    matched: Pointer,
    weights: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    settings: Blocks,
    sums: Pointer,
    term_stride: int,
    image_stride: int,
    gradients: Pointer,
    gradient_table: Blocks,
    angle_gradients: Pointer,
    angle_gradient_table: Blocks,
    SIGMOID: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's three sums to `sums`. Given `gradients`, that holds the upstream ones instead.

    Args:
        settings: the input's width and height, and the added variance.
    """
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    _, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    if gradients is None:
        own = sums + tl.program_id(0)
    else:
        own = sums + spot[0] * image_stride
        output_rows, output_stride = find_rows(gradients, gradient_table, spot)
        angle_rows = find_rows(angle_gradients, angle_gradient_table, spot)[0]

    if tl.max(positive.to(tl.int32)) > 0:
        rows, stride = find_rows(deltas, table, spot)
        tile = rows, stride, columns // 4, positive
        weight = tl.load(weights + spot[0] * anchors + anchor, positive, 0)
        prior = centre_and_sides(anchor_by_index(edges, layout, levels, tl.where(positive, anchor, 0)))
        left, top = read_side(tile, 0, WIDTH, AXIS), read_side(tile, 1, WIDTH, AXIS)
        right, bottom = read_side(tile, 2, WIDTH, AXIS), read_side(tile, 3, WIDTH, AXIS)
        sides = left, top, right, bottom
        angle, angle_slope = _read_angle(angles, angle_table, spot, positive, SIGMOID)
        box = load_oriented(boxes, index, positive)
        box_cos, box_sin = direction(box[4])
        shift = turned(box[0] - prior[0], box[1] - prior[1], box_cos, -box_sin)
        wanted = (
            tl.div_rn(0.5 * box[2] - shift[0], prior[2]),
            tl.div_rn(0.5 * box[3] - shift[1], prior[3]),
            tl.div_rn(0.5 * box[2] + shift[0], prior[2]),
            tl.div_rn(0.5 * box[3] + shift[1], prior[3]),
        )
        turn = direction(angle - box[4])
        slopes = _probiou_term((left[2], top[2], right[2], bottom[2]), shift, box, prior, turn, settings[2])
        miss = slopes[5]
        twist, twist_slope = _angle_term(box, turn)

        if gradients is None:
            error = tl.full(anchor.shape, 0, tl.float32)
            for side in tl.static_range(4):
                fraction = tl.div_rn(prior[2 + side % 2], settings[side % 2])
                error += side_error(tile, sides[side], wanted[side], fraction, side, WIDTH)
            terms = miss, 0.25 * error, twist
            for term in tl.static_range(3):
                tl.store(own + term * term_stride, tl.sum(tl.where(positive, terms[term] * weight, 0.0)))
        else:
            by_miss, by_error = weight * tl.load(own), 0.25 * weight * tl.load(own + term_stride)
            by_twist = weight * tl.load(own + 2 * term_stride)
            for side in tl.static_range(4):
                write_side(
                    tile,
                    sides[side],
                    wanted[side],
                    tl.div_rn(prior[2 + side % 2], settings[side % 2]),
                    (by_miss * slopes[side], by_error),
                    (output_rows, output_stride, present),
                    side,
                    WIDTH,
                    AXIS,
                )
            by_output = (by_miss * slopes[4] + by_twist * twist_slope) * angle_slope
            tl.store(angle_rows, tl.where(positive, by_output, 0.0), present)
    elif gradients is None:
        for term in tl.static_range(3):
            tl.store(own + term * term_stride, 0.0)
    else:
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            tl.store(output_rows + column * output_stride, 0.0, present & (column < columns))
        tl.store(angle_rows, 0.0, present)
