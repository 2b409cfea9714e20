"""What the merge does differently for upright (n, 4) xyxy boxes and for oriented (n, 5) ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from anchorkit.geometry import oriented
from anchorkit.geometry.clipping import areas_within
from anchorkit.tiling.plan import Floats, areas_of, clip_to_windows

OUTWARDS = np.array([-1, -1, 1, 1])
"""The direction in which each edge of an xyxy box moves as the box grows."""


class Shape(NamedTuple):
    """The geometry of one kind of box.

    Attributes:
        grown: given boxes and (n, 4) margins for their left, top, right and bottom, returns larger boxes.
        areas_within: given pairs of boxes and (n, 4) windows, returns their intersections and unions there.
        united: returns the one box that some pieces make.
        averaged: returns the mean of some boxes under (n,) weights that sum to 1.
    """

    grown: Callable[[Floats, Floats], Floats]
    areas_within: Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]
    united: Callable[[Floats], Floats]
    averaged: Callable[[Floats, Floats], Floats]


def _upright_grown(boxes: Floats, margins: Floats) -> Floats:
    return boxes + OUTWARDS * margins


def _upright_areas_within(first: Floats, second: Floats, windows: Floats) -> tuple[Floats, Floats]:
    first = clip_to_windows(first, windows)
    second = clip_to_windows(second, windows)
    shared = areas_of(clip_to_windows(first, second))
    return shared, areas_of(first) + areas_of(second) - shared


def _upright_united(pieces: Floats) -> Floats:
    return np.concatenate([pieces[:, :2].min(axis=0), pieces[:, 2:].max(axis=0)])


def _upright_averaged(boxes: Floats, weights: Floats) -> Floats:
    return weights @ boxes


def _oriented_grown(boxes: Floats, margins: Floats) -> Floats:
    grown = boxes.copy()
    grown[:, 2:4] += 2 * margins.max(axis=1, keepdims=True)
    return grown


def _oriented_united(pieces: Floats) -> Floats:
    return oriented.from_corners(oriented.corners(pieces).reshape(1, -1, 2))[0]


def _oriented_averaged(boxes: Floats, weights: Floats) -> Floats:
    """Write each box with the angle nearest to the first's, since a quarter turn only swaps its sides."""
    quarter_turns = np.round((boxes[:, 4] - boxes[0, 4]) / (math.pi / 2))
    aligned = np.where(quarter_turns[:, None] % 2 == 1, boxes[:, [0, 1, 3, 2, 4]], boxes)
    aligned[:, 4] -= quarter_turns * math.pi / 2
    return oriented.regularized(weights @ aligned)


UPRIGHT = Shape(_upright_grown, _upright_areas_within, _upright_united, _upright_averaged)
ORIENTED = Shape(_oriented_grown, areas_within, _oriented_united, _oriented_averaged)
