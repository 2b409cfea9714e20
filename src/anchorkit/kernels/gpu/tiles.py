"""Cuts a head's maps, of any strides, into tiles of anchors, so that one launch covers every level.

A program takes one tile of one image, and steps through its K columns. The tile is turned so that
neighbouring threads read neighbouring memory: along the anchors in NCHW planes, else along the columns.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.boxes import IGNORED
from anchorkit.kernels.gpu.launch import (
    TRITON_VERSION,
    Block,
    Blocks,
    Pointer,
    block_size,
    blocks,
    has_wide_blocks,
    launch,
    power_of_two,
)
from anchorkit.kernels.types import Maps

# A table has a row for each map, and travels among a kernel's arguments. Triton specialises on a tuple's
# integers whatever it is told, so each is sent as 2 · (value + BIAS) + 1: 64 bits wide, odd, and never 1.
Table = tuple[tuple[int, ...], ...]
BIAS = tl.constexpr(2**61)

# The axis of a block that Triton spreads over neighbouring threads when it does not know the strides.
THREAD_AXIS = 0 if TRITON_VERSION < (3, 7) else 1


class Tiling:
    """The tiles of some maps. On a GPU a program holds up to `tile` values at once, in `widest` columns."""

    def __init__(self, maps: Maps, tile: int = 2048, widest: int = 16) -> None:
        self._dtypes = [view.dtype for view in maps]
        self.maps = maps if len(set(self._dtypes)) == 1 else [view.float() for view in maps]
        shapes = tuple([view.shape for view in maps])
        self.batch_size, _, _, self.columns = shapes[0]
        self.sizes, self.tiles, self.anchors, self._constants = _plan(
            shapes, self.maps[0].stride(), tile, widest, has_wide_blocks()
        )

    def description(self) -> tuple[Tensor, Table, Table]:
        """Return the arguments with which a kernel can `locate` any anchor."""
        return self.maps[0], places(self.maps), self.sizes

    def launch(self, function: Any, *arguments: Any, **constants: Any) -> None:
        """Run a program for each tile of each image. The kernel's first six arguments describe the maps."""
        head = *self.description(), self.tiles, self.anchors, self.columns
        launch(function, self.batch_size * self.tiles, *head, *arguments, **self._constants, **constants)

    def new_sums(self) -> Tensor:
        """Return (B, tiles) float32: a number for each program. With no atomics, a sum repeats exactly."""
        return self.maps[0].new_empty((self.batch_size, self.tiles), dtype=torch.float32)

    def new_gradients(self) -> Maps:
        return [torch.empty_like(view) for view in self.maps]

    def restore_dtypes(self, gradients: Maps) -> Maps:
        """Undo the conversion that maps of mixed dtypes get."""
        return [
            view if view.dtype == dtype else view.to(dtype)
            for view, dtype in zip(gradients, self._dtypes, strict=True)
        ]


def places(maps: Maps) -> Table:
    """Return each map's distance from the first and its four strides, in elements."""
    origin, size = maps[0].data_ptr(), maps[0].element_size()
    return tuple([_encode(((view.data_ptr() - origin) // size, *view.stride())) for view in maps])


def factor_stride(factors: Tensor | None) -> int:
    """Return the step from one image's factor to the next, in a (B,) tensor or a () one that all share."""
    return factors.stride(0) if factors is not None and factors.ndim else 0


@functools.lru_cache(256)
def _plan(
    shapes: tuple[torch.Size, ...], strides: tuple[int, ...], tile: int, widest: int, wide: bool
) -> tuple[Table, int, int, dict[str, Any]]:
    """Return a table, the counts of tiles and anchors, and the kernels' constants.

    The table has each map's first tile, first anchor, cells and anchors per cell.
    """
    _, cell_stride, slot_stride, column_stride = strides
    width = min(power_of_two(shapes[0][3]), widest)
    in_rows = column_stride == 1 and width > 1
    # Along rows a thread needs a pointer for each of its values, so it has registers for half as many.
    height = min(tile // width // (2 if in_rows else 1), 1024)
    if wide:
        height = block_size(height, max(cells * per_cell for _, cells, per_cell, _ in shapes), 2**13)
    constants = {
        "ANCHORS": height,
        "WIDTH": width,
        "AXIS": THREAD_AXIS if in_rows else 1 - THREAD_AXIS,  # the tile's axis of columns
        "BY_SLOT": shapes[0][2] > 1 and cell_stride < slot_stride,
    }
    rows = []
    tiles = 0
    anchors = 0
    for _, cells, per_cell, _ in shapes:
        rows.append(_encode((tiles, anchors, cells, per_cell)))
        tiles += blocks(cells * per_cell, height)
        anchors += cells * per_cell
    return tuple(rows), tiles, anchors, constants


@functools.lru_cache(1024)
def _encode(values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(2 * (value + BIAS.value) + 1 for value in values)


@triton.jit
def decode(row: Blocks) -> Blocks:
    """Undo `_encode` on one row of a table."""
    values = (row[0] >> 1) - BIAS, (row[1] >> 1) - BIAS, (row[2] >> 1) - BIAS, (row[3] >> 1) - BIAS
    if len(row) == 5:
        values = values[0], values[1], values[2], values[3], (row[4] >> 1) - BIAS  # type: ignore[assignment]
    return values


@triton.jit
def _pick(table: Blocks, level: Block) -> Blocks:
    row = table[0]
    for other in tl.static_range(1, len(table)):
        if level == other:
            row = table[other]
    return decode(row)


@triton.jit
def find_tile(
    sizes: Blocks, tiles: Block, ANCHORS: tl.constexpr, AXIS: tl.constexpr, BY_SLOT: tl.constexpr
) -> Blocks:
    """Return this program's spot (image, map, cells, slots in a cell), its anchors, and which exist."""
    image = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    level = tl.full((), 0, tl.int32)
    for other in tl.static_range(1, len(sizes)):
        level += (tile >= (sizes[other][0] >> 1) - BIAS).to(tl.int32)
    row = _pick(sizes, level)
    first_tile, first_anchor = row[0].to(tl.int32), row[1].to(tl.int32)
    cells, per_cell = row[2].to(tl.int32), row[3].to(tl.int32)

    place = (tile - first_tile) * ANCHORS + tl.expand_dims(tl.arange(0, ANCHORS), AXIS)
    if BY_SLOT:
        cell, slot = place % cells, place // cells
    else:
        cell, slot = place // per_cell, place % per_cell
    return (image, level, cell, slot), first_anchor + cell * per_cell + slot, place < cells * per_cell


@triton.jit
def find_rows(maps: Pointer, table: Blocks, spot: Blocks) -> Blocks:
    """Return pointers to column 0 of a tile's anchors, and the stride between columns."""
    image, level, cell, slot = spot
    offset, image_stride, cell_stride, slot_stride, column_stride = _pick(table, level)
    return maps + (offset + image * image_stride) + (cell * cell_stride + slot * slot_stride), column_stride


@triton.jit
def locate(maps: Pointer, table: Blocks, sizes: Blocks, image: Block, anchor: Block) -> Blocks:
    """Return pointers to column 0 of anchors in any of the maps, and their strides between columns."""
    row = tl.full(anchor.shape, 0, tl.int64)
    stride = tl.full(anchor.shape, 0, tl.int64)
    for level in tl.static_range(len(sizes)):
        _, first, _, per_cell = decode(sizes[level])
        offset, image_stride, cell_stride, slot_stride, column_stride = decode(table[level])
        place, slots = (anchor - first).to(tl.int32), per_cell.to(tl.int32)
        here = offset + image * image_stride + place // slots * cell_stride + place % slots * slot_stride
        row = tl.where(place >= 0, here, row)
        stride = tl.where(place >= 0, column_stride, stride)
    return maps + row, stride


@triton.jit
def column_block(start: Block, WIDTH: tl.constexpr, AXIS: tl.constexpr) -> Block:
    """Return WIDTH column indices from `start` on, along the tile's axis of columns."""
    return start + tl.expand_dims(tl.arange(0, WIDTH), 1 - AXIS)


@triton.jit
def load_matches(
    matched: Pointer, offsets: Pointer, image: Block, anchors: Block, anchor: Block, present: Block
) -> Blocks:
    """Return which anchors count, which are positive, and the positives' places among the packed boxes."""
    match = tl.load(matched + image * anchors + anchor, present, IGNORED)
    index = tl.load(offsets + image) + match
    return match != IGNORED, (match >= 0) & (index < tl.load(offsets + image + 1)), index
