"""FCOS's assignment: each anchor takes the smallest box that may have it."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.centres import window_at
from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.floats import HALF
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, array, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import LEVEL, anchor_at, box_area, box_at
from anchorkit.kernels.types import BACKGROUND, ROUNDING_AREA, Targets


def match_smallest(
    grid: GridTables, targets: Targets, windows: Tensor, ranges: Tensor, closed: bool, round_areas: bool
) -> Tensor:
    """Compute `reference.match_smallest` with Numba."""
    matched = np.full((targets.batch_size, grid.num_anchors), BACKGROUND, np.int32)
    arguments = grid_arrays(grid), batch_arrays(targets), array(windows), array(ranges), closed, round_areas
    run(KernelJob(_match_images, len(matched), 20 * windows.numel(), (*arguments, matched)))
    return torch.from_numpy(matched)


@kernel
def _match_images(
    start: int,
    stop: int,
    grid: GridArrays,
    batch: TargetArrays,
    windows: Array,
    ranges: Array,
    closed: bool,
    round_areas: bool,
    result: Array,
) -> None:
    for image in range(start, stop):
        first, matched = batch.offsets[image], result[image]
        smallness = np.empty(batch.offsets[image + 1] - first, float32)
        for index in range(len(smallness)):
            box = box_at(batch.boxes, first + index)
            smallness[index] = float32(ROUNDING_AREA) - box_area(box) if round_areas else -box_area(box)
            for shape in range(len(grid.layout)):
                low = ranges[grid.layout[shape, LEVEL], 0]
                high = ranges[grid.layout[shape, LEVEL], 1]
                top, bottom, left, right = window_at(windows, first + index, shape)
                for row in range(top, bottom):
                    for column in range(left, right):
                        anchor, corners = anchor_at(grid, shape, row, column)
                        x = HALF * (corners[0] + corners[2])
                        y = HALF * (corners[1] + corners[3])
                        farthest = max(max(x - box[0], box[2] - x), max(y - box[1], box[3] - y))
                        in_range = low <= farthest <= high if closed else low < farthest < high
                        if in_range and (
                            matched[anchor] < 0 or smallness[index] > smallness[matched[anchor]]
                        ):
                            matched[anchor] = index
