"""Holds each box's candidate anchors as small windows of the grid, rather than as a boxes × anchors mask."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anchorkit.assign.assignment import Pairs
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.reference.oriented_windows import holds
from anchorkit.kernels.types import Targets

# An outline's edges count as inside it, so its window is this many pixels larger: more than any rounding.
_MARGIN = 0.05


@dataclass(frozen=True, eq=False)
class Windows:
    """The candidate anchors of N boxes: a rectangle of cells for each of the grid's S anchor shapes.

    Attributes:
        cells: (N, S, 4) int32: the start and stop of the rows, then of the columns.
    """

    cells: Tensor

    @staticmethod
    def of_centres(
        anchors: AnchorGrid,
        targets: Targets,
        *,
        inside: bool = True,
        min_side: float = 0.0,
        radius: float = math.inf,
    ) -> "Windows":
        """Return the anchors whose centres pass both tests. Boxes that are not `usable` get none.

        Args:
            inside: the centre lies strictly inside the box, once its sides are at least `min_side` pixels.
                For oriented boxes it lies inside the rotated box or on its edge.
            radius: on each axis, the centre lies less than this many strides from the box's.
        """
        if inside and targets.oriented_boxes is not None:
            return OrientedWindows.of_outlines(anchors, targets, min_side, min_side, radius=radius)
        return Windows(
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
        return replace(other, cells=torch.stack([starts, stops], dim=3).flatten(2))

    def within(self, anchors: AnchorGrid) -> "Windows":
        """Return the windows clipped to the grid."""
        sizes = anchors.tables.layout[:, 2:4].repeat_interleave(2, dim=1)
        return replace(self, cells=self.cells.clamp(min=0).minimum(sizes).int())

    def marked(self, anchors: AnchorGrid, targets: Targets) -> Tensor:
        """Return (B, A) bool: the anchors that are candidates of some box of their image."""
        return operators.mark_windows(anchors.tables, targets, self.cells)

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


@dataclass(frozen=True, eq=False)
class OrientedWindows(Windows):
    """The candidates of N oriented boxes: the anchors of each window whose centres lie in the box's outline.

    Attributes:
        cells: the windows of the outlines' enclosing boxes. Change them with `dataclasses.replace`.
        outlines: (N, 5) float32: the boxes, with any short side widened.
        anchors, targets: the grid and the batch that the windows were made for.
    """

    outlines: Tensor
    anchors: AnchorGrid
    targets: Targets

    @staticmethod
    def of_outlines(
        anchors: AnchorGrid,
        targets: Targets,
        widen_below: float,
        min_side: float,
        *,
        drop_below: float = 0.0,
        radius: float = math.inf,
    ) -> "OrientedWindows":
        """Return the candidates of oriented targets, once each side under `widen_below` px is `min_side`.

        Args:
            drop_below: a box with a side under this many pixels gets none.
            radius: as for `of_centres`.
        """
        assert targets.oriented_boxes is not None
        outlines, enclosing = operators.outline_boxes(
            targets.oriented_boxes, widen_below, min_side, drop_below, _MARGIN
        )
        cells = operators.centre_windows(
            anchors.tables, targets._replace(boxes=enclosing), True, 0.0, 0.0, radius, False
        )
        return OrientedWindows(cells, outlines, anchors, targets)

    @property
    def counts(self) -> Tensor:
        """(N, S) int64: the number of candidates in each window."""
        return operators.scan_outlines(self.anchors.tables, self.targets, self.cells, self.outlines)[0].long()

    def __and__(self, other: Windows) -> Windows:
        """Return the anchors that are in both."""
        outlines = self.outlines
        if isinstance(other, OrientedWindows):  # Two outlines of one box differ only in their sides.
            outlines = outlines.minimum(other.outlines)
        return replace(self, cells=super().__and__(other).cells, outlines=outlines)

    def marked(self, anchors: AnchorGrid, targets: Targets) -> Tensor:
        """Return (B, A) bool: the anchors that are candidates of some box of their image."""
        return operators.scan_outlines(anchors.tables, targets, self.cells, self.outlines)[1]

    def pairs(self, anchors: AnchorGrid, targets: Targets) -> Pairs:
        """List every candidate as a pair, box after box. The CPU waits for a GPU to count them."""
        pairs = Windows(self.cells).pairs(anchors, targets)
        corners = anchors.take(pairs.anchors).boxes
        held = holds(self.outlines[pairs.boxes], 0.5 * (corners[:, :2] + corners[:, 2:]))
        return Pairs(pairs.images[held], pairs.anchors[held], pairs.boxes[held])
