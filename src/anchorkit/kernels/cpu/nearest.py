"""Finds each box's nearest anchors, in rings of cells that grow around it."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import (
    HEIGHT,
    LEVEL,
    STRIDE_X,
    STRIDE_Y,
    WIDTH,
    Box,
    anchor_at,
    box_at,
    grid_slack,
    has_cells,
    nearest_cell,
    usable_cells,
)
from anchorkit.kernels.types import OBJECT, Targets


def nearest_anchors(
    grid: GridTables, targets: Targets, count: int, side_weight: float, per_level: bool
) -> Tensor:
    """Compute `reference.nearest_anchors` with Numba."""
    nearest = np.full((targets.boxes.shape[0], grid.num_levels if per_level else 1, count), -1, np.int64)
    arguments = grid_arrays(grid), batch_arrays(targets), float32(side_weight), per_level, nearest
    run(KernelJob(_nearest_anchors, targets.batch_size, 100 * nearest.size, arguments))
    return torch.from_numpy(nearest)


@kernel
def _nearest_anchors(
    start: int,
    stop: int,
    grid: GridArrays,
    batch: TargetArrays,
    side_weight: Any,
    per_level: bool,
    result: Array,
) -> None:
    slack, distances = grid_slack(grid), np.empty(result.shape[1:], float32)
    for image in range(start, stop):
        spans = usable_cells(grid, batch, image)
        for index in range(batch.offsets[image], batch.offsets[image + 1]):
            distances[:] = np.inf
            box = box_at(batch.boxes, index)
            nearest = result[index]
            # Rings of cells grow around the box, until none could beat the worst of those kept.
            ring = 0
            growing = batch.roles[index] == OBJECT
            while growing:
                growing = False
                for shape in range(len(spans)):
                    group = grid.layout[shape, LEVEL] if per_level else 0
                    floor = _least_distance(grid, slack, shape, box, ring, side_weight)
                    if has_cells(spans, shape) and floor <= distances[group, -1]:
                        growing |= _visit_ring(
                            grid, spans, shape, box, ring, side_weight, distances, nearest, group
                        )
                ring += 1


@inline
def _least_distance(grid: GridArrays, slack: float, shape: int, box: Box, ring: int, side_weight: Any) -> Any:
    shift = max((ring - 0.5) * min(grid.metrics[shape, STRIDE_X], grid.metrics[shape, STRIDE_Y]) - slack, 0.0)
    wider = max(abs(box[2] - box[0] - grid.metrics[shape, WIDTH]) - slack, 0.0)
    taller = max(abs(box[3] - box[1] - grid.metrics[shape, HEIGHT]) - slack, 0.0)
    return 0.9999 * (shift * shift + side_weight * (wider * wider + taller * taller))


@inline
def _visit_ring(
    grid: GridArrays,
    spans: Array,
    shape: int,
    box: Box,
    ring: int,
    side_weight: Any,
    distances: Array,
    nearest: Array,
    group: int,
) -> bool:
    """Insert a ring's anchors among the group's nearest, which stay sorted. Return whether it had any."""
    middle_row, middle_column = nearest_cell(grid, spans, shape, box)
    any_cell = False
    for row in range(max(middle_row - ring, spans[shape, 0]), min(middle_row + ring + 1, spans[shape, 1])):
        step = 1 if abs(row - middle_row) == ring else 2 * ring
        for column in range(middle_column - ring, middle_column + ring + 1, step):
            if not spans[shape, 2] <= column < spans[shape, 3]:
                continue
            any_cell = True
            anchor, corners = anchor_at(grid, shape, row, column)
            x = HALF * (box[0] + box[2]) - HALF * (corners[0] + corners[2])
            y = HALF * (box[1] + box[3]) - HALF * (corners[1] + corners[3])
            wider = (box[2] - box[0]) - (corners[2] - corners[0])
            taller = (box[3] - box[1]) - (corners[3] - corners[1])
            entry = (x * x + y * y) + side_weight * (wider * wider + taller * taller), int(anchor)
            place = nearest.shape[1]
            while place and entry < (distances[group, place - 1], nearest[group, place - 1]):
                place -= 1
                if place + 1 < nearest.shape[1]:
                    distances[group, place + 1], nearest[group, place + 1] = (
                        distances[group, place],
                        nearest[group, place],
                    )
                distances[group, place], nearest[group, place] = entry
    return any_cell
