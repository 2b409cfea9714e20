"""Holds each box's candidate anchors as small windows of the grid, rather than as a boxes × anchors mask."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from anchorkit.assign.assignment import Pairs
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets


@dataclass(frozen=True, eq=False)
class Windows:
    """The candidate anchors of N boxes: a rectangle of cells for each of the grid's S anchor shapes.

    Attributes:
        cells: (N, S, 4) int32: the start and stop of the rows, then of the columns.
    """

    cells: Tensor

    @classmethod
    def of_centres(
        cls,
        anchors: AnchorGrid,
        targets: Targets,
        *,
        inside: bool = True,
        min_side: float = 0.0,
        radius: float = math.inf,
    ) -> Self:
        """Return the anchors whose centres pass both tests. Boxes that are not `usable` get none.

        Args:
            inside: the centre lies strictly inside the box, once its sides are at least `min_side` pixels.
            radius: on each axis, the centre lies less than this many strides from the box's.
        """
        return cls(
            operators.centre_windows(anchors.tables, targets, inside, min_side, min_side, radius, False)
        )

    @property
    def counts(self) -> Tensor:
        """(N, S) int64: the number of anchors in each window."""
        return (self.cells[..., 1::2] - self.cells[..., 0::2]).clamp(min=0).prod(dim=2)

    def __and__(self, other: "Windows") -> "Windows":
        """Return the anchors that are in both."""
        starts = self.cells.maximum(other.cells)[..., 0::2]
        stops = self.cells.minimum(other.cells)[..., 1::2]
        return Windows(torch.stack([starts, stops], dim=3).flatten(2))

    def within(self, anchors: AnchorGrid) -> "Windows":
        """Return the windows clipped to the grid."""
        sizes = anchors.tables.layout[:, 2:4].repeat_interleave(2, dim=1)
        return Windows(self.cells.clamp(min=0).minimum(sizes).int())

    def pairs(self, anchors: AnchorGrid, targets: Targets) -> Pairs:
        """List every candidate as a pair, box after box. The CPU waits for a GPU to count them."""
        counts = self.counts.flatten()
        shapes = self.cells.shape[1]
        windows = torch.repeat_interleave(counts)  # the window of each candidate, and then its place in it
        places = torch.arange(len(windows), device=counts.device) - (counts.cumsum(0) - counts)[windows]
        top, _, left, right = self.cells.flatten(0, 1)[windows].long().unbind(dim=1)
        first, per_cell, _, columns = anchors.tables.layout[windows % shapes, :4].long().unbind(dim=1)
        cells = (top + places // (right - left)) * columns + left + places % (right - left)
        return Pairs(targets.images[windows // shapes], first + cells * per_cell, windows // shapes)
