"""Finds each box's nearest anchors one at a time, in windows that widen as the distance grows."""

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import LAYOUT_WIDTH, LEVEL, centre_gap, load_bounds
from anchorkit.kernels.gpu.keys import LAST_INDEX, index_of, pack, value_of
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.windows import (
    SHAPES,
    SLACK,
    candidates,
    load_objects,
    load_shapes,
    make_windows,
    walk_length,
    walk_sizes,
)
from anchorkit.kernels.types import Targets

# A packed infinite distance: after every real pair.
NOTHING = tl.constexpr(0x7F800000 << 32)


def nearest_anchors(
    grid: GridTables, targets: Targets, count: int, side_weight: float, per_level: bool
) -> Tensor:
    """Compute `reference.nearest_anchors` with Triton."""
    boxes = targets.boxes.shape[0]
    groups = grid.num_levels if per_level else 1
    nearest = targets.labels.new_full((boxes, groups, count), -1)
    sizes = walk_sizes(boxes * groups)
    launch(
        _find_nearest,
        blocks(boxes * groups, sizes["BOXES"]) if count else 0,
        *dense(targets.boxes, targets.images, targets.roles, targets.bounds),
        *dense(grid.edges, grid.layout, grid.metrics),
        *(nearest, boxes, grid.layout.shape[0], groups, count, side_weight),
        **sizes,
    )
    return nearest


@kernel
def _find_nearest(
    boxes: Pointer,
    images: Pointer,
    roles: Pointer,
    bounds: Pointer,
    edges: Pointer,
    layout: Pointer,
    metrics: Pointer,
    nearest: Pointer,
    count: int,
    shapes: int,
    groups: int,
    wanted: int,
    side_weight: float,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    grid = edges, layout, metrics, shapes
    row = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    box, image, active = load_objects(boxes, images, roles, row // groups, count)
    limits = load_bounds(bounds, image)

    rank = tl.full((BOXES, 1), 0, tl.int32)
    previous = tl.full((BOXES, 1), -1, tl.int64)
    reach = tl.full((BOXES, 1), 0, tl.float32)  # the squared distance that the windows certainly cover
    while tl.max(active.to(tl.int32)) > 0:
        following = tl.full((BOXES, 1), NOTHING, tl.int64)
        for first in range(0, shapes, SHAPES):
            shape, exists, x, y = load_shapes(grid, first)
            in_group = (groups == 1) | (tl.load(layout + shape * LAYOUT_WIDTH + LEVEL) == row % groups)
            windows = _distance_windows(x, y, box, reach, side_weight, active & exists & in_group)
            for start in range(0, walk_length(windows), STEP):
                anchor, corners, real = candidates(grid, first, windows, limits, start, STEP)
                # With the index inverted, the least key is the nearest anchor and then the lowest.
                key = pack(_distance(box, corners, side_weight), anchor ^ LAST_INDEX)
                key = tl.where(real & (key > previous), key, NOTHING)
                following = tl.minimum(following, tl.min(key, 1, keep_dims=True))

        # What lies past the reach is only a bound, and the next round searches that far.
        distance = value_of(following)
        certain = active & (distance <= reach)
        found = certain & (following < NOTHING)
        tl.store(nearest + row.to(tl.int64) * wanted + rank, index_of(following) ^ LAST_INDEX, found)
        rank += found.to(tl.int32)
        previous = tl.where(found, following, previous)
        active = tl.where(certain, found & (rank < wanted), active)
        reach = distance


@triton.jit
def _distance(box: Blocks, anchor: Blocks, side_weight: Block) -> Block:
    x, y = centre_gap(box, anchor)
    width = (box[2] - box[0]) - (anchor[2] - anchor[0])
    height = (box[3] - box[1]) - (anchor[3] - anchor[1])
    return (x * x + y * y) + side_weight * (width * width + height * height)


@triton.jit
def _distance_windows(
    x: Blocks, y: Blocks, box: Blocks, reach: Block, side_weight: Block, wanted: Block
) -> Blocks:
    """Return windows that hold every anchor within `reach`, and the ring of cells around those."""
    width = tl.maximum(tl.abs(box[2] - box[0] - x[2]) - 2 * x[4], 0.0)
    height = tl.maximum(tl.abs(box[3] - box[1] - y[2]) - 2 * y[4], 0.0)
    radius = tl.sqrt_rn(tl.maximum(reach * 1.00001 - side_weight * (width * width + height * height), 0.0))
    return make_windows(
        _cells_around(x, box[0], box[2], radius), _cells_around(y, box[1], box[3], radius), wanted
    )


@triton.jit
def _cells_around(axis: Blocks, low: Block, high: Block, radius: Block) -> Blocks:
    centre, stride, _, cells, slack = axis
    middle = 0.5 * (low + high) - centre
    radius = radius + slack + tl.abs(middle) * SLACK
    first = tl.floor(tl.div_rn(middle - radius, stride))
    last = tl.ceil(tl.div_rn(middle + radius, stride))
    return tl.minimum(tl.maximum(first, 0.0), cells - 1), tl.minimum(tl.maximum(last, 0.0), cells - 1)
