"""Turns tensors into the arrays that the kernels take, sharing their memory."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline
from anchorkit.kernels.cpu.floats import load, store
from anchorkit.kernels.cpu.memory import borrow
from anchorkit.kernels.types import Maps, Targets

CELLS_AHEAD = 48  # how far a walk over one output of every cell prefetches
_HELD_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_BOUNDS = np.empty((0, 4), np.float32)


class GridArrays(NamedTuple):
    """`GridTables` as arrays."""

    edges: Array
    layout: Array
    metrics: Array


class TargetArrays(NamedTuple):
    """`Targets` as arrays. If there are no bounds, `bounds` has no rows."""

    boxes: Array
    labels: Array
    images: Array
    roles: Array
    offsets: Array
    bounds: Array


class Head(NamedTuple):
    """One (B, cells, per_cell, width) map: the memory that it spans, and its strides in elements."""

    values: Array  # read with `floats.load`
    first: int  # the index of its first anchor
    cells: int
    per_cell: int
    width: int
    image_stride: int
    cell_stride: int
    slot_stride: int
    column_stride: int

    @property
    def size(self) -> int:
        """The number of its elements for each image."""
        return self.cells * self.per_cell * self.width


class ByShape(NamedTuple):
    """All of a head output's maps, for a kernel that walks a box's windows on every level."""

    values: Array  # from the first map in memory to the last, gaps included; read with `floats.load`
    places: Array  # (S, 4) int64: each shape's start in `values`, and its image, cell and column strides


def array(tensor: Tensor) -> Array:
    """Return a tensor as a contiguous array, which is a copy only if the tensor is not contiguous."""
    return tensor.contiguous().numpy(force=True)


def grid_arrays(grid: GridTables) -> GridArrays:
    """Return the grid's tables as arrays."""
    return GridArrays(grid.edges.numpy(), grid.layout.numpy(), grid.metrics.numpy())


def batch_arrays(targets: Targets) -> TargetArrays:
    """Return the targets as arrays."""
    boxes, labels, images, roles, offsets, bounds, *_ = targets
    limits = _NO_BOUNDS if bounds is None else array(bounds)
    return TargetArrays(array(boxes), array(labels), array(images), array(roles), array(offsets), limits)


def heads(maps: Maps) -> list[Head]:
    """Return a `Head` for each map."""
    result = []
    first = 0
    for view in maps:
        images, cells, per_cell, width = view.shape
        image_stride, cell_stride, slot_stride, column_stride = view.stride()
        last = (images - 1) * image_stride + (cells - 1) * cell_stride
        last += (per_cell - 1) * slot_stride + (width - 1) * column_stride
        span = view.detach().as_strided((last + 1 if view.numel() else 0,), (1,))
        values = (span if view.dtype == torch.float32 else span.view(_HELD_AS[view.dtype])).numpy()
        result.append(
            Head(values, first, cells, per_cell, width, image_stride, cell_stride, slot_stride, column_stride)
        )
        first += cells * per_cell
    return result


def by_shape(maps: Maps, grid: GridTables) -> ByShape:
    """Return one array for all the maps, so that a kernel compiles once however many there are."""
    if len({view.dtype for view in maps}) > 1:
        maps = [torch.cat([view.flatten(1, 2).float() for view in maps], dim=1)[:, :, None]]
    levels, size = heads(maps), maps[0].element_size()
    lowest = min(range(len(maps)), key=lambda level: maps[level].data_ptr())
    starts = [(view.data_ptr() - maps[lowest].data_ptr()) // size for view in maps]
    places = []
    for first, per_cell, *_, level in grid.layout.tolist():
        head, start = (levels[level], starts[level]) if len(maps) > 1 else (levels[0], 0)
        cell, slot = divmod(first - head.first, head.per_cell)
        start += cell * head.cell_stride + slot * head.slot_stride
        places.append(
            (start, head.image_stride, head.cell_stride * per_cell // head.per_cell, head.column_stride)
        )
    length = max(start + len(head.values) for start, head in zip(starts, levels, strict=True))
    return ByShape(
        np.lib.stride_tricks.as_strided(levels[lowest].values, (length,), (size,)), np.array(places)
    )


@inline
def shape_start(outputs: ByShape, shape: int, image: int, column: int) -> tuple[int, int]:
    """Return where one output of a shape's first cell lies in the values, and the stride between cells."""
    places = outputs.places
    return places[shape, 0] + image * places[shape, 1] + column * places[shape, 3], places[shape, 2]


def is_rows(view: Tensor) -> bool:
    """Tell whether each image's part of a map is contiguous, anchor after anchor."""
    return _is_packed(view, (3, 2, 1))


def is_planes(view: Tensor) -> bool:
    """Tell whether each image's part of a map is contiguous channel after channel, as in NCHW."""
    return _is_packed(view, (1, 3, 2))


def _is_packed(view: Tensor, fastest_first: tuple[int, ...]) -> bool:
    sizes, strides, step = view.shape, view.stride(), 1
    for axis in fastest_first:
        if sizes[axis] > 1 and strides[axis] != step:
            return False
        step *= sizes[axis]
    return True


def dense(maps: Maps) -> Maps:
    """Return the maps as rows or planes, copying those that are neither."""
    return [view if is_rows(view) or is_planes(view) else view.contiguous() for view in maps]


def gradients_like(maps: Maps, zeroed: bool) -> Maps:
    """Return what `torch.empty_like` would, but in memory that an earlier gradient may have left mapped."""
    gradients = []
    for view in maps:
        memory = torch.from_numpy(borrow(max(view.numel(), 1) * view.element_size(), zeroed))
        strides = torch.empty_like(view, device="meta").stride()
        gradients.append(view.new_empty(0).set_(memory.untyped_storage(), 0, view.shape, strides))
    return gradients


@inline
def row_start(head: Head, image: int, anchor: int) -> int:
    """Return where an anchor's first output lies in `head.values`."""
    cell, slot = divmod(anchor - head.first, head.per_cell)
    return image * head.image_stride + cell * head.cell_stride + slot * head.slot_stride


@inline
def read_row(head: Head, start: int, row: Array) -> None:
    """Fill the float32 `row` with the outputs of the anchor that begins at `start`."""
    values = head.values[start:]
    step = head.column_stride
    if step == 1:  # a loop of its own, so that it vectorises
        for column in range(len(row)):
            row[column] = load(values, column)
    else:
        for column in range(len(row)):
            row[column] = load(values, column * step)


@inline
def add_to_row(head: Head, start: int, row: Array, scale: Any) -> None:
    """Add `scale` times the float32 `row` to the outputs of the anchor that begins at `start`."""
    values = head.values[start:]
    step = head.column_stride
    if step == 1:
        for column in range(len(row)):
            store(values, column, load(values, column) + scale * row[column])
    else:
        for column in range(len(row)):
            store(values, column * step, load(values, column * step) + scale * row[column])
