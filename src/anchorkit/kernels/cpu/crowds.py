"""Ignores the background anchors that lie mostly inside a crowd region."""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.floats import HALF, ZERO
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, array, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import (
    anchor_at,
    box_area,
    box_at,
    grid_slack,
    shared_area,
    usable_cells,
    window,
)
from anchorkit.kernels.types import BACKGROUND, CROWD, IGNORED, Targets


def ignore_crowds(matched: Tensor, grid: GridTables, targets: Targets) -> Tensor:
    """Compute `reference.ignore_crowds` with Numba."""
    result = array(matched).copy()
    _ignore_crowds(grid_arrays(grid), batch_arrays(targets._replace(bounds=None)), result)
    return torch.from_numpy(result)


@kernel
def _ignore_crowds(grid: GridArrays, batch: TargetArrays, matched: Array) -> None:
    spans, slack = usable_cells(grid, batch, 0), grid_slack(grid)
    for index in range(len(batch.boxes)):
        crowd = box_at(batch.boxes, index)
        image = batch.images[index]
        if batch.roles[index] == CROWD:
            for shape in range(len(spans)):
                top, bottom, left, right = window(grid, spans, slack, shape, crowd, ZERO)
                for row in range(top, bottom):
                    for column in range(left, right):
                        anchor, corners = anchor_at(grid, shape, row, column)
                        if (
                            shared_area(crowd, corners) > HALF * box_area(corners)
                            and matched[image, anchor] == BACKGROUND
                        ):
                            matched[image, anchor] = IGNORED
