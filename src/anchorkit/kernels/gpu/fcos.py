"""Computes FCOS's centre-ness loss. One compiled kernel serves the forward and the backward pass."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.boxes import anchor_by_index, centre_and_sides, load_box
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.tiles import Tiling, find_rows, find_tile, load_matches, places
from anchorkit.kernels.gpu.yolo import cross_entropy
from anchorkit.kernels.types import Maps, Targets

TILE = 256


def centerness_loss(maps: Maps, *arguments: Any) -> Tensor:
    """Compute `reference.centerness_loss` with Triton."""
    tiling = Tiling(maps, TILE)
    sums = tiling.new_sums()
    _launch(tiling, False, sums, tiling.maps, *arguments)
    return sums.sum(dim=1)


def centerness_loss_backward(upstream: Tensor, maps: Maps, *arguments: Any) -> Maps:
    """Return the gradients of `centerness_loss` with respect to its maps."""
    tiling = Tiling(maps, TILE)
    gradients = tiling.new_gradients()
    _launch(tiling, True, upstream, gradients, *arguments)
    return tiling.restore_dtypes(gradients)


def _launch(
    tiling: Tiling,
    backward: bool,
    sums: Tensor,
    gradients: Maps,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
) -> None:
    tiling.launch(
        _centerness,
        *dense(matched, targets.boxes, targets.offsets, grid.edges, grid.layout),
        *(grid.num_levels, int(backward), sums, sums.stride(0), gradients[0], places(gradients)),
    )


@kernel
def _centerness(
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    matched: Pointer,
    boxes: Pointer,
    offsets: Pointer,
    edges: Pointer,
    layout: Pointer,
    levels: int,
    backward: int,
    sums: Pointer,
    image_stride: int,
    gradients: Pointer,
    gradient_table: Blocks,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the tile's loss to `sums`. In the backward pass, `sums` holds the upstream gradients instead."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    _, positive, index = load_matches(matched, offsets, spot[0], anchors, anchor, present)
    x, y, _, _ = centre_and_sides(anchor_by_index(edges, layout, levels, tl.where(positive, anchor, 0)))
    box = load_box(boxes, index, positive)
    wanted = tl.sqrt_rn(_balance(x - box[0], box[2] - x) * _balance(y - box[1], box[3] - y))
    logit = tl.load(find_rows(logits, table, spot)[0], positive, 0).to(tl.float32)
    loss, slope = cross_entropy(logit, wanted, 1.0, 0.0, False)
    if backward != 0:
        gradient = tl.where(positive, slope * tl.load(sums + spot[0] * image_stride), 0.0)
        tl.store(find_rows(gradients, gradient_table, spot)[0], gradient, present)
    else:
        tl.store(sums + tl.program_id(0), tl.sum(tl.where(positive, loss, 0.0)))


@triton.jit
def _balance(near: Block, far: Block) -> Block:
    """Return the shorter of the distances to two edges, over the longer."""
    return tl.div_rn(tl.maximum(tl.minimum(near, far), 0.0), tl.maximum(near, far))
