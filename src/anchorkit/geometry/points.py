"""Anchor points, and the coders that make boxes of them: FCOS, YOLOX and Ultralytics' YOLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec
import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.boxes import centres_and_sides, corners
from anchorkit.geometry.coders import LOOSEST_CAP
from anchorkit.geometry.constants import constant
from anchorkit.geometry.generators import Strides, coarser, finer, tile
from anchorkit.geometry.grid import Anchors, LevelEdges, Size
from anchorkit.part import Fraction, Part

LAST_BIN_MARGIN = 0.01  # A target stays this far under the last bin, so that it lies between two.


@dataclass(frozen=True)
class AnchorPoints(Part):
    """Puts one anchor point in every cell. As a box, a point is a square whose side is the stride.

    Attributes:
        strides: pixels between cells, for each level.
        offset: where the point lies in the cell, as a fraction of the stride.
        infer_strides: space the cells by ⌊image / grid⌋ on each axis, as torchvision does.
    """

    strides: Strides
    offset: Fraction = 0.5
    infer_strides: bool = False

    is_points = True

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        return (1,) * len(self.strides)

    def levels(self, image_size: Size, grid_sizes: Sequence[Size]) -> list[LevelEdges]:
        height, width = image_size
        return [
            tile(
                np.full((1, 2), float(stride)),
                (height // rows, width // columns) if self.infer_strides else (stride, stride),
                self.offset,
                (rows, columns),
            )
            for stride, (rows, columns) in zip(self.strides, grid_sizes, strict=True)
        ]

    def with_finer_level(self) -> Self:
        return replace(self, strides=finer(self.strides))

    def with_coarser_level(self) -> Self:
        return replace(self, strides=coarser(self.strides))

    def with_levels(self, kept: slice) -> Self:
        return replace(self, strides=self.strides[kept])


@dataclass(frozen=True)
class DistanceCoder(Part):
    """Encodes a box as the distances from the anchor's centre to its left, top, right and bottom edges.

    Their unit is the anchor's width or height, which for `AnchorPoints` is the stride.

    Attributes:
        bins: above 1, each distance is the mean of a softmax over the values 0 to `bins` − 1, and the head
            gives 4 · `bins` logits, side after side (Generalized Focal Loss; Li et al., 2020).
    """

    bins: Annotated[int, msgspec.Meta(ge=1, le=256)] = 1

    @property
    def box_channels(self) -> int:
        return 4 * self.bins

    @property
    def max_distance(self) -> float:
        """How far, in anchor sides, an edge can lie from the anchor's centre."""
        return self.bins - 1 - LAST_BIN_MARGIN if self.bins > 1 else math.inf

    @property
    def initial_deltas(self) -> tuple[float, ...]:
        """A new head's deltas. They reach about two anchor sides each way, so small objects get assigned."""
        return (2.0,) * 4 if self.bins == 1 else tuple(-0.4 * value for value in range(self.bins)) * 4

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        distances = _distances(boxes, anchors)
        if self.bins == 1:
            return distances
        return self._shares(distances).clamp(min=1e-30).log().flatten(-2)

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        centres, sides = centres_and_sides(anchors.boxes)
        distances = deltas.float()
        if self.bins > 1:
            distances = (distances.unflatten(-1, (4, self.bins)).softmax(-1) * self._values(deltas)).sum(-1)
        return torch.cat([centres - distances[..., :2] * sides, centres + distances[..., 2:] * sides], dim=-1)

    def distance_loss(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, image_size: Size) -> Tensor:
        """Return (P,), a mean over the four sides: the distribution focal loss or, with one bin, L1.

        The distribution focal loss is cross-entropy on the two bins around the true distance, each weighted
        by its nearness. L1 is measured in fractions of the input's (height, width), as in YOLO26.
        """
        distances = _distances(boxes, anchors)
        if self.bins > 1:
            log_shares = deltas.unflatten(-1, (4, self.bins)).log_softmax(-1)
            return -(self._shares(distances) * log_shares).sum(-1).mean(-1)
        unit = centres_and_sides(anchors.boxes)[1] / constant(image_size[::-1], deltas)
        return ((deltas - distances).abs() * unit.repeat(1, 2)).mean(-1)

    def _shares(self, distances: Tensor) -> Tensor:
        """Return (..., 4, bins): each distance split between the two bins on either side of it."""
        distances = distances.clamp(0, self.max_distance)
        return (1 - (distances[..., None] - self._values(distances)).abs()).relu()

    def _values(self, like: Tensor) -> Tensor:
        return torch.arange(self.bins, dtype=torch.float32, device=like.device)


@dataclass(frozen=True)
class CornerCoder(Part):
    """Encodes a box as YOLOX does: its centre's offset from the anchor's corner, and the log of each side.

    Their unit is the anchor's width or height, which for `AnchorPoints` is the stride.
    """

    initial_deltas = 0.5, 0.5, 1.0, 1.0

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        centres, sides = centres_and_sides(boxes)
        unit = centres_and_sides(anchors.boxes)[1]
        return torch.cat([(centres - anchors.boxes[..., :2]) / unit, (sides / unit).log()], dim=-1)

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        deltas = deltas.float()
        unit = centres_and_sides(anchors.boxes)[1]
        centres = anchors.boxes[..., :2] + deltas[..., :2] * unit
        return corners(centres, deltas[..., 2:].clamp(max=LOOSEST_CAP).exp() * unit)


def _distances(boxes: Tensor, anchors: Anchors) -> Tensor:
    centres, sides = centres_and_sides(anchors.boxes)
    return torch.cat([(centres - boxes[..., :2]) / sides, (boxes[..., 2:] - centres) / sides], dim=-1)
