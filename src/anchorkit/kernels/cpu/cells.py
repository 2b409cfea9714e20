"""Pairs each box with shapes and with the cells under its centre, as YOLOv3 to v5 do."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import HALF, ONE, ZERO
from anchorkit.kernels.cpu.views import GridArrays, TargetArrays, batch_arrays, grid_arrays
from anchorkit.kernels.cpu.windows import COLUMNS, HEIGHT, ROWS, STRIDE_X, STRIDE_Y, WIDTH, anchor_at, box_at
from anchorkit.kernels.types import OBJECT, Targets


def pair_cells(
    grid: GridTables, targets: Targets, height: int, width: int, rule: str, threshold: float, neighbours: bool
) -> Tensor:
    """Compute `reference.pair_cells` with Numba."""
    cells = np.full((targets.boxes.shape[0], grid.layout.shape[0], 5 if neighbours else 1), -1, np.int64)
    image = float32(width), float32(height)
    _pair_cells(grid_arrays(grid), batch_arrays(targets), image, rule == "iou", float32(threshold), cells)
    return torch.from_numpy(cells)


@kernel
def _pair_cells(
    grid: GridArrays, batch: TargetArrays, image: tuple[Any, Any], by_iou: bool, threshold: Any, result: Array
) -> None:
    metrics, layout = grid.metrics, grid.layout
    for index in range(len(batch.boxes)):
        if batch.roles[index] != OBJECT:
            continue
        left, top, right, bottom = box_at(batch.boxes, index)
        best, best_shape = -ONE, -1
        if by_iou:
            for shape in range(len(layout)):
                iou = _shape_iou(
                    right - left, bottom - top, metrics[shape, WIDTH], metrics[shape, HEIGHT], image
                )
                if iou > best:
                    best, best_shape = iou, shape

        for shape in range(len(layout)):
            columns = float32(layout[shape, COLUMNS])
            rows = float32(layout[shape, ROWS])
            stride_x, stride_y = metrics[shape, STRIDE_X], metrics[shape, STRIDE_Y]
            if by_iou:
                iou = _shape_iou(
                    right - left, bottom - top, metrics[shape, WIDTH], metrics[shape, HEIGHT], image
                )
                chosen = shape == best_shape or iou > threshold
            else:
                wider = _in_cells(right - left, columns, stride_x) / (metrics[shape, WIDTH] / stride_x)
                taller = _in_cells(bottom - top, rows, stride_y) / (metrics[shape, HEIGHT] / stride_y)
                chosen = max(wider, ONE / wider, taller, ONE / taller) < threshold
            x = _in_cells(HALF * (left + right), columns, stride_x)
            y = _in_cells(HALF * (top + bottom), rows, stride_y)
            rooms = x, x, y, columns - x, rows - y
            across = ZERO, -HALF, ZERO, HALF, ZERO
            down = ZERO, ZERO, -HALF, ZERO, HALF
            if chosen:
                for move in range(result.shape[2]):
                    if move == 0 or (rooms[move] > 1 and rooms[move] - np.floor(rooms[move]) < HALF):
                        row = int(min(max(y + down[move], ZERO), rows - ONE))
                        column = int(min(max(x + across[move], ZERO), columns - ONE))
                        result[index, shape, move] = anchor_at(grid, shape, row, column)[0]


@inline
def _in_cells(pixels: Any, cells: Any, stride: Any) -> Any:
    return pixels / (cells * stride) * cells


@inline
def _shape_iou(width: Any, height: Any, anchor_width: Any, anchor_height: Any, image: tuple[Any, Any]) -> Any:
    width, anchor_width = width / image[0], anchor_width / image[0]
    height, anchor_height = height / image[1], anchor_height / image[1]
    shared = min(width, anchor_width) * min(height, anchor_height)
    return shared / (width * height + anchor_width * anchor_height - shared)
