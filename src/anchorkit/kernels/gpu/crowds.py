"""Ignores the anchors in crowd regions. Regions are few and large, so each anchor loops over them."""

import torch
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import (
    BACKGROUND,
    CROWD,
    IGNORED,
    anchor_by_index,
    area,
    intersection,
    load_box,
)
from anchorkit.kernels.gpu.launch import Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.types import Targets


def ignore_crowds(matched: Tensor, grid: GridTables, targets: Targets) -> Tensor:
    """Compute `reference.ignore_crowds` with Triton."""
    result = torch.empty_like(matched, memory_format=torch.contiguous_format)
    size = block_size(512, grid.num_anchors, 2**17)
    tiles = blocks(grid.num_anchors, size)
    launch(
        _ignore,
        targets.batch_size * tiles,
        *dense(matched, targets.boxes, targets.roles, targets.offsets, grid.edges, grid.layout),
        *(result, tiles, grid.num_anchors, grid.num_levels),
        ANCHORS=size,
        BOXES=256,
    )
    return result


@kernel
def _ignore(
    matched: Pointer,
    boxes: Pointer,
    roles: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    result: Pointer,
    tiles: int,
    anchors: int,
    levels: int,
    ANCHORS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    image = (tl.program_id(0) // tiles).to(tl.int64)
    anchor = tl.program_id(0) % tiles * ANCHORS + tl.arange(0, ANCHORS)
    present = anchor < anchors
    match = tl.load(matched + image * anchors + anchor, present, 0)
    corners = anchor_by_index(edges, layout, levels, tl.minimum(anchor, anchors - 1))
    half = 0.5 * area(corners)

    stop = tl.load(offsets + image + 1)
    for start in range(tl.load(offsets + image), stop, BOXES):
        index = start + tl.arange(0, BOXES).to(tl.int64)
        waiting = tl.where(tl.load(roles + index, index < stop, 0) == CROWD, index, stop)
        crowd = tl.min(waiting)
        while crowd < stop:
            covered = intersection(load_box(boxes, crowd, crowd < stop), corners) > half
            match = tl.where(covered & (match == BACKGROUND), IGNORED, match)
            crowd = tl.min(tl.where(waiting > crowd, waiting, stop))
    tl.store(result + image * anchors + anchor, match, present)
