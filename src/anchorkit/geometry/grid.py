"""Anchors on a grid, stored as their edges.

An anchor's left and right edges depend only on its column, and its top and bottom only on its row. So a few
thousand numbers describe a million anchors bit for bit, and the kernels work from those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchorkit.geometry.boxes import extend
from anchorkit.geometry.constants import to_device

Size = tuple[int, int]


@dataclass(frozen=True)
class LevelEdges:
    """The edges of one level's anchors, n in each cell, in float32 pixels."""

    stride: tuple[float, float]  # between rows, between columns
    cell_anchors: NDArray[np.float32]  # (n, 4) xyxy, centred on the origin
    x: NDArray[np.float32]  # (n, columns, 2): left, right
    y: NDArray[np.float32]  # (n, rows, 2): top, bottom


class GridTables(NamedTuple):
    """A grid as the kernels see it. A *shape* is one cell anchor of one level; there are S, in anchor order.

    The anchor of a shape at (row, column) has index `first + (row * columns + column) * per_cell`. Its left
    and right edges are `edges[x_start + column]`, and its top and bottom are `edges[y_start + row]`.
    """

    edges: Tensor  # (E, 2) float32 pixels, exact
    layout: Tensor  # (S, 7) int32: first, per_cell, rows, columns, x_start, y_start, level
    metrics: Tensor  # (S, 6) float32 pixels, within rounding: first centre x, y; stride x, y; width, height
    num_anchors: int
    num_levels: int


class Anchors(NamedTuple):
    """A selection of a grid's anchors, in the form that a coder takes."""

    boxes: Tensor  # (..., 4) float32 xyxy pixels
    strides: Tensor  # (..., 2) float32 pixels between columns and between rows
    levels: Tensor  # (...) int64

    @classmethod
    def plain(cls, boxes: Tensor) -> "Anchors":
        """Wrap (..., 4) xyxy boxes that lie on no grid: their strides are 1 and their level is 0."""
        return cls(boxes, torch.ones_like(boxes[..., :2]), torch.zeros_like(boxes[..., 0], dtype=torch.int64))


@dataclass(frozen=True, eq=False)
class Level:
    """One feature map's anchors."""

    grid: "AnchorGrid"
    index: int
    grid_size: Size  # rows, columns
    stride: tuple[float, float]  # pixels between rows, and between columns
    anchors_per_cell: int
    start: int  # this level's anchors are start to stop - 1
    stop: int
    widths: tuple[float, ...]  # of its cell anchors, in pixels

    @property
    def cell_anchors(self) -> Tensor:
        """(n, 4) float32 xyxy pixels, centred on the origin."""
        return torch.tensor(self.grid._cell_anchors[self.index], device=self.grid.device)

    @property
    def boxes(self) -> Tensor:
        """(rows · columns · n, 4) float32 xyxy pixels."""
        return self.grid.boxes[self.start : self.stop]

    def __len__(self) -> int:
        return self.stop - self.start


class AnchorGrid:
    """The anchors of one input size, in the order level, row, column, cell anchor.

    `Recipe.anchors` makes these and shares them between calls, so treat their tensors as read-only.
    """

    def __init__(
        self, levels: Sequence[LevelEdges], image_size: Size, device: torch.device, plus_one: bool = False
    ) -> None:
        self.image_size = image_size
        self._plus_one = plus_one
        self._cell_anchors = [level.cell_anchors for level in levels]
        self._boxes: Tensor | None = None
        self.levels: list[Level] = []
        layout, metrics, edges = [], [], []
        start = x_start = 0
        for index, level in enumerate(levels):
            per_cell = len(level.x)
            rows = level.y.shape[1]
            columns = level.x.shape[1]
            stop = start + rows * columns * per_cell
            widths = tuple((level.cell_anchors[:, 2] - level.cell_anchors[:, 0]).tolist())
            self.levels.append(
                Level(self, index, (rows, columns), level.stride, per_cell, start, stop, widths)
            )
            edges.append(np.concatenate([level.x, level.y], axis=1).reshape(-1, 2))
            first_cell = zip(level.x[:, 0].tolist(), level.y[:, 0].tolist(), strict=True)
            for shape, ((left, right), (top, bottom)) in enumerate(first_cell):
                layout.append((start + shape, per_cell, rows, columns, x_start, x_start + columns, index))
                centre = (left + right) / 2, (top + bottom) / 2
                metrics.append((*centre, *level.stride[::-1], right - left, bottom - top))
                x_start += columns + rows
            start = stop

        # A grid that is cached during validation is reused in training, where autograd must save it.
        with torch.inference_mode(False):
            self.tables = GridTables(
                _upload(np.concatenate(edges), np.float32, device),
                _upload(layout, np.int32, device),
                _upload(metrics, np.float32, device),
                num_anchors=start,
                num_levels=len(levels),
            )
            self._stops = _upload([level.stop for level in self.levels], np.int64, device)
            self._strides = _upload([level.stride[::-1] for level in levels], np.float32, device)

    @property
    def device(self) -> torch.device:
        return self.tables.edges.device

    @property
    def boxes(self) -> Tensor:
        """(A, 4) float32 xyxy pixels, built on first use."""
        return extend(self._corners(), -self._plus_one)

    def take(self, indices: Tensor | None = None) -> Anchors:
        """Return the anchors at the (...) int64 `indices`, or all of them.

        Under a recipe with `plus_one` their right and bottom edges include the +1, as the packed targets' do.
        """
        boxes = self._corners() if indices is None else self._corners()[indices]
        if indices is None:
            indices = torch.arange(len(self), device=self.device)
        levels = torch.bucketize(indices.contiguous(), self._stops, right=True)
        return Anchors(boxes, self._strides[levels], levels)

    def inside(self, bounds: Tensor) -> Tensor:
        """Return (B, A) bool: the anchors that lie within each of the (B, 4) xyxy `bounds`.

        An anchor may touch the left and top bounds, but not the right and bottom ones.
        """
        left, top, right, bottom = bounds[:, :, None, None].unbind(1)
        masks = []
        for x, y in self._edges_by_level():
            columns = (x[..., 0] >= left) & (x[..., 1] < right)
            rows = (y[..., 0] >= top) & (y[..., 1] < bottom)
            masks.append((rows[:, :, None] & columns[:, None]).flatten(1))
        return torch.cat(masks, dim=1)

    def __len__(self) -> int:
        return self.tables.num_anchors

    def __repr__(self) -> str:
        return f"AnchorGrid({len(self)} anchors, {len(self.levels)} levels, image_size={self.image_size})"

    def _corners(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self._build_corners()
        if self._boxes is None:
            with torch.inference_mode(False):
                self._boxes = self._build_corners()
        return self._boxes

    def _build_corners(self) -> Tensor:
        boxes = []
        for x, y in self._edges_by_level():
            x, y = torch.broadcast_tensors(x[None], y[:, None])
            boxes.append(torch.stack([x[..., 0], y[..., 0], x[..., 1], y[..., 1]], dim=-1).reshape(-1, 4))
        return torch.cat(boxes)

    def _edges_by_level(self) -> list[tuple[Tensor, Tensor]]:
        """Return each level's (columns, n, 2) and (rows, n, 2) edges."""
        pairs = []
        start = 0
        for level in self.levels:
            rows, columns = level.grid_size
            stop = start + level.anchors_per_cell * (columns + rows)
            block = self.tables.edges[start:stop].view(-1, columns + rows, 2).transpose(0, 1)
            pairs.append((block[:columns], block[columns:]))
            start = stop
        return pairs


def _upload(values: object, dtype: type, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(np.asarray(values, dtype)), device)
