"""Reads chosen anchors out of a head's maps, and writes their gradients back."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, kernel, prefetch
from anchorkit.kernels.cpu.floats import ONE, load, store
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    CELLS_AHEAD,
    Head,
    add_to_row,
    array,
    gradients_like,
    heads,
    read_row,
    row_start,
)
from anchorkit.kernels.types import Maps


def gather_rows(maps: Maps, images: Tensor, anchors: Tensor, column: int) -> tuple[Tensor, Tensor]:
    """Compute `reference.gather_rows` with Numba."""
    count = sum(view.shape[1] * view.shape[2] for view in maps) if column >= 0 else 0
    rows = np.zeros((len(images), maps[0].shape[3]), float32)
    dense = np.empty((maps[0].shape[0], count), float32)
    _move(maps, images, anchors, column, rows, dense, False)
    return torch.from_numpy(rows), torch.from_numpy(dense)


def gather_rows_backward(
    by_rows: Tensor, by_column: Tensor, maps: Maps, images: Tensor, anchors: Tensor, column: int
) -> Maps:
    """Return the gradients of `gather_rows` with respect to its maps."""
    gradients = gradients_like(maps, zeroed=True)
    _move(gradients, images, anchors, column, array(by_rows), array(by_column), True)
    return gradients


def _move(
    maps: Maps, images: Tensor, anchors: Tensor, column: int, rows: Array, dense: Array, backward: bool
) -> None:
    shared = array(images), array(anchors), column, rows, dense, backward
    batch_size = len(dense)
    # Reading a column, or writing anything to fresh memory, touches every page.
    per_element = 0.3 if backward or column >= 0 else 0
    costs = [rows.size / len(maps) + per_element * view.numel() for view in maps]
    run(
        *(
            KernelJob(_move_images, batch_size, cost, (head, *shared))
            for head, cost in zip(heads(maps), costs, strict=True)
        )
    )


@kernel
def _move_images(
    start: int,
    stop: int,
    head: Head,
    images: Array,
    anchors: Array,
    column: int,
    rows: Array,
    dense: Array,
    backward: bool,
) -> None:
    values = head.values
    if column >= 0:
        for image in range(start, stop):
            for slot in range(head.per_cell):
                at = row_start(head, image, head.first + slot) + column * head.column_stride
                for cell in range(head.cells):
                    anchor = head.first + cell * head.per_cell + slot
                    prefetch(values, at + (cell + CELLS_AHEAD) * head.cell_stride)
                    if backward:
                        store(values, at + cell * head.cell_stride, dense[image, anchor])
                    else:
                        dense[image, anchor] = load(values, at + cell * head.cell_stride)
    for row in range(len(rows)):
        if start <= images[row] < stop and 0 <= anchors[row] - head.first < head.cells * head.per_cell:
            at = row_start(head, images[row], anchors[row])
            if backward:
                add_to_row(head, at, rows[row], ONE)
            else:
                read_row(head, at, rows[row])
