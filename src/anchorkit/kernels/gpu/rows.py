"""Reads some anchors' rows and one whole column of a head's output, with one gradient for both."""

import torch
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.launch import Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile, locate, places
from anchorkit.kernels.types import Maps


def gather_rows(maps: Maps, images: Tensor, anchors: Tensor, column: int) -> tuple[Tensor, Tensor]:
    """Compute `reference.gather_rows` with Triton."""
    tiling = Tiling(maps, widest=1)
    count = images.shape[0]
    rows = maps[0].new_empty((count, tiling.columns), dtype=torch.float32)
    size = block_size(8, count, 4096)
    launch(
        _read_rows,
        blocks(count, size),
        *(*tiling.description(), tiling.batch_size, tiling.anchors, tiling.columns),
        *(*dense(images, anchors), rows, count),
        ROWS=size,
        WIDTH=32,
    )
    values = rows.new_empty((tiling.batch_size, tiling.anchors if column >= 0 else 0))
    if column >= 0:
        tiling.launch(_read_column, values, column)
    return rows, values


def gather_rows_backward(
    by_rows: Tensor, by_column: Tensor, maps: Maps, images: Tensor, anchors: Tensor, column: int
) -> Maps:
    """Return the gradients of `gather_rows` with respect to its maps."""
    tiling = Tiling(maps)
    gradients = tiling.new_gradients()
    by_values = by_column.contiguous() if column >= 0 else None
    Tiling(gradients).launch(_write_column, by_values, column)

    # Sorting brings an anchor's repeats together. They are then added in a fixed order and rounded once.
    count = images.shape[0]
    if count:
        absent = (anchors < 0) | (anchors >= tiling.anchors)
        keys, order = anchors.add(images, alpha=tiling.anchors).masked_fill_(absent, -1).sort(stable=True)
        size = block_size(8, count, 4096)
        launch(
            _write_rows,
            blocks(count, size),
            *(
                gradients[0],
                places(gradients),
                tiling.sizes,
                tiling.batch_size,
                tiling.anchors,
                tiling.columns,
            ),
            *(keys, order, by_rows.contiguous(), by_values, count, column),
            ROWS=size,
            WIDTH=32,
        )
    return tiling.restore_dtypes(gradients)


@kernel
def _read_rows(
    maps: Pointer,
    table: Blocks,
    sizes: Blocks,
    batch_size: int,
    anchors: int,
    columns: int,
    images: Pointer,
    chosen: Pointer,
    output: Pointer,
    count: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    image = tl.load(images + index, index < count, 0)
    anchor = tl.load(chosen + index, index < count, -1)
    real = (anchor >= 0) & (anchor < anchors) & (image >= 0) & (image < batch_size)
    rows, stride = locate(maps, table, sizes, image, anchor)
    for start in range(0, columns, WIDTH):
        column = column_block(start, WIDTH, 1)
        value = tl.load(rows + column * stride, real & (column < columns), 0).to(tl.float32)
        tl.store(output + index * columns + column, value, (index < count) & (column < columns))


@kernel
def _read_column(
    maps: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    output: Pointer,
    chosen: int,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    rows, stride = find_rows(maps, table, spot)
    value = tl.load(rows + chosen * stride, present & (chosen < columns), 0).to(tl.float32)
    tl.store(output + spot[0] * anchors + anchor, value, present)


@kernel
def _write_column(
    gradients: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    by_values: Pointer,
    chosen: int,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Write the chosen column's gradient, and zeros in the rest."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    rows, stride = find_rows(gradients, table, spot)
    value = tl.full(anchor.shape, 0, tl.float32)
    if by_values is not None:
        value = tl.load(by_values + spot[0] * anchors + anchor, present, 0)
    for start in range(0, columns, WIDTH):
        column = column_block(start, WIDTH, AXIS)
        tl.store(rows + column * stride, tl.where(column == chosen, value, 0.0), present & (column < columns))


@kernel
def _write_rows(
    gradients: Pointer,
    table: Blocks,
    sizes: Blocks,
    batch_size: int,
    anchors: int,
    columns: int,
    keys: Pointer,
    order: Pointer,
    by_rows: Pointer,
    by_values: Pointer,
    count: int,
    chosen: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write the gradient of each run of equal `keys`, which are image · A + anchor, from its first row."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.load(keys + index, index < count, -1)
    image = key // anchors
    leads = (
        (key >= 0)
        & (image < batch_size)
        & (key != tl.load(keys + index - 1, (index > 0) & (index < count), -1))
    )
    rows, stride = locate(gradients, table, sizes, image, key % anchors)
    for start in range(0, columns, WIDTH):
        column = column_block(start, WIDTH, 1)
        total = tl.full((ROWS, WIDTH), 0, tl.float32)
        if by_values is not None:
            total = tl.where(column == chosen, tl.load(by_values + key, leads, 0), total)
        member, running = index, leads
        while tl.max(running.to(tl.int32)) > 0:
            source = tl.load(order + member, running, 0)
            total += tl.load(by_rows + source * columns + column, running & (column < columns), 0)
            member += 1
            running &= tl.load(keys + member, running & (member < count), -1) == key
        tl.store(rows + column * stride, total, leads & (column < columns))
