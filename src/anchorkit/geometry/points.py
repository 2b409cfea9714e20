"""Anchor points, and the coders that make boxes of them: FCOS, YOLOX and Ultralytics' YOLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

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
LEAST_ANGLE = -math.pi / 4  # A sigmoid's angles run from here through half a turn.
_MOST_BINS = 256
_FALLING_LOGITS = tuple(-0.4 * value for value in range(_MOST_BINS))

Bins = Annotated[int, msgspec.Meta(ge=1, le=_MOST_BINS)]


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

    bins: Bins = 1

    @property
    def box_channels(self) -> int:
        return 4 * self.bins

    @property
    def max_distance(self) -> float:
        """How far, in anchor sides, an edge can lie from the anchor's centre."""
        return _max_distance(self.bins)

    @property
    def initial_deltas(self) -> tuple[float, ...]:
        """A new head's deltas. They reach about two anchor sides each way, so small objects get assigned."""
        return _initial_deltas(self.bins)

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        return _deltas(_distances(boxes, anchors), self.bins)

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        centres, sides = centres_and_sides(anchors.boxes)
        distances = _predicted_distances(deltas, self.bins)
        return torch.cat([centres - distances[..., :2] * sides, centres + distances[..., 2:] * sides], dim=-1)

    def distance_loss(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, image_size: Size) -> Tensor:
        """Return (P,), a mean over the four sides: the distribution focal loss or, with one bin, L1.

        The distribution focal loss is cross-entropy on the two bins around the true distance, each weighted
        by its nearness. L1 is measured in fractions of the input's (height, width), as in YOLO26.
        """
        return _distance_loss(deltas, _distances(boxes, anchors), anchors, image_size, self.bins)


@dataclass(frozen=True)
class OrientedCoder(Part):
    """Encodes an oriented box as `DistanceCoder` does, along the box's own axes, and then its angle.

    Attributes:
        bins: as for `DistanceCoder`. The head gives 4 · `bins` outputs for the distances, and the angle last.
        angle: that last output z means (σ(z) − ¼) · π as in YOLOv8 ("sigmoid"), or z itself ("radians").
    """

    bins: Bins = 1
    angle: Literal["sigmoid", "radians"] = "radians"

    oriented = True

    @property
    def box_channels(self) -> int:
        return 4 * self.bins + 1

    @property
    def max_distance(self) -> float:
        """How far, in anchor sides, an edge can lie from the anchor's centre."""
        return _max_distance(self.bins)

    @property
    def initial_deltas(self) -> tuple[float, ...]:
        """A new head's deltas: a square of about four anchor sides."""
        return *_initial_deltas(self.bins), 0.0

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        """Return the deltas of (..., 5) boxes. Under a sigmoid, half turns bring the angle into its range."""
        output = boxes[..., 4:]
        if self.angle == "sigmoid":
            share = ((output - LEAST_ANGLE) / math.pi).remainder(1)
            boxes = torch.cat([boxes[..., :4], LEAST_ANGLE + share * math.pi], dim=-1)
            output = share.logit(eps=1e-7)
        distances = _oriented_distances(boxes, anchors)
        return torch.cat([_deltas(distances, self.bins), output.expand_as(distances[..., :1])], dim=-1)

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        """Return (..., 5) float32 boxes: cx, cy, w, h and the angle, which is not regularized."""
        centres, sides = centres_and_sides(anchors.boxes)
        distances = _predicted_distances(deltas[..., :-1], self.bins)
        near, far = distances[..., :2] * sides, distances[..., 2:] * sides
        angles = deltas[..., -1:].float()
        if self.angle == "sigmoid":
            angles = LEAST_ANGLE + angles.sigmoid() * math.pi
        # With one bin, distances may sum to less than 0. ProbIoU trains that as the same rectangle.
        extent = (near + far).abs()
        return torch.cat([centres + _turned(0.5 * (far - near), angles), extent, angles], dim=-1)

    def distance_loss(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, image_size: Size) -> Tensor:
        """Return (P,), as `DistanceCoder` does. The true distances are along the axes of the true box."""
        distances = _oriented_distances(boxes, anchors)
        return _distance_loss(deltas[..., :-1], distances, anchors, image_size, self.bins)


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


def _oriented_distances(boxes: Tensor, anchors: Anchors) -> Tensor:
    """Return (..., 4): from the anchors' centres to the (..., 5) boxes' own left, top, right and bottom.

    The unit is the anchor's width or height.
    """
    centres, sides = centres_and_sides(anchors.boxes)
    shift = _turned(boxes[..., :2] - centres, -boxes[..., 4:])
    half = 0.5 * boxes[..., 2:4]
    return torch.cat([(half - shift) / sides, (half + shift) / sides], dim=-1)


def _turned(vectors: Tensor, angles: Tensor) -> Tensor:
    """Return (..., 2) vectors turned clockwise on the screen by (..., 1) radians."""
    x, y = vectors[..., :1], vectors[..., 1:]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1)


def _max_distance(bins: int) -> float:
    return bins - 1 - LAST_BIN_MARGIN if bins > 1 else math.inf


def _initial_deltas(bins: int) -> tuple[float, ...]:
    return (2.0,) * 4 if bins == 1 else _FALLING_LOGITS[:bins] * 4


def _deltas(distances: Tensor, bins: int) -> Tensor:
    """Return the (..., 4 · bins) outputs that predict (..., 4) distances."""
    return distances if bins == 1 else _shares(distances, bins).clamp(min=1e-30).log().flatten(-2)


def _predicted_distances(deltas: Tensor, bins: int) -> Tensor:
    """Return the (..., 4) float32 distances that (..., 4 · bins) outputs predict."""
    if bins == 1:
        return deltas.float()
    return (deltas.float().unflatten(-1, (4, bins)).softmax(-1) * _bin_values(bins, deltas)).sum(-1)


def _distance_loss(
    deltas: Tensor, distances: Tensor, anchors: Anchors, image_size: Size, bins: int
) -> Tensor:
    if bins > 1:
        log_shares = deltas.unflatten(-1, (4, bins)).log_softmax(-1)
        return -(_shares(distances, bins) * log_shares).sum(-1).mean(-1)
    unit = centres_and_sides(anchors.boxes)[1] / constant(image_size[::-1], deltas)
    return ((deltas - distances).abs() * unit.repeat(1, 2)).mean(-1)


def _shares(distances: Tensor, bins: int) -> Tensor:
    """Return (..., 4, bins): each distance split between the two bins on either side of it."""
    distances = distances.clamp(0, _max_distance(bins))
    return (1 - (distances[..., None] - _bin_values(bins, distances)).abs()).relu()


def _bin_values(bins: int, like: Tensor) -> Tensor:
    return torch.arange(bins, dtype=torch.float32, device=like.device)
