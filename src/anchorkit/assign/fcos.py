"""FCOS's assignment (Tian et al., 2019): by the anchors' centres, with a range of sizes for each level."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import msgspec

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.constants import constant
from anchorkit.geometry.generators import check_level_count
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets
from anchorkit.part import Part, Positive
from anchorkit.predictions import Predictions

_RANGE_START, _RANGE_END = 4, 8  # anchor widths
_FIRST_SPLIT = 64  # pixels; where FCOS's finest level ends


@dataclass(frozen=True)
class FCOSAssigner(Part):
    """Assigns each anchor to the smallest box that holds its centre and whose farthest edge is in range.

    Attributes:
        centre_radius: the centre must also lie less than this many anchor widths from the box's, on each
            axis. None takes the whole box.
        ranges: for each level, the (low, high) distance to that edge in pixels. By default 4 to 8 anchor
            widths, from 0 on the finest level and with no end on the coarsest.
        closed_ranges: a distance at either end is in range, as in mmdetection.
        round_areas: boxes whose areas are within about 8 px² tie, and the first wins, as in torchvision.
    """

    centre_radius: Positive | None = 1.5
    ranges: tuple[tuple[float, Annotated[float, msgspec.Meta(gt=0)]], ...] | None = None
    closed_ranges: bool = False
    round_areas: bool = True

    rule = MatchRule("centre", centre_distance=math.inf)

    def _check(self) -> None:
        if not all(low < high for low, high in self.ranges or ()):
            raise AnchorkitError(f"Each of ranges must run from low to high, unlike {self.ranges}.")

    def check_levels(self, strides: tuple[int, ...]) -> None:
        if self.ranges is not None:
            check_level_count("ranges", len(self.ranges), strides)

    def with_finer_level(self) -> Self:
        if self.ranges is None:
            return self
        (low, high), *coarser = self.ranges
        middle = max((low + high) / 2, high / 2)
        return replace(self, ranges=((low, middle), (middle, high), *coarser))

    def with_coarser_level(self) -> Self:
        if self.ranges is None:
            return self
        *finer, (low, high) = self.ranges
        middle = min(2 * low, (low + high) / 2) if low > 0 else min(high / 2, _FIRST_SPLIT)
        return replace(self, ranges=(*finer, (low, middle), (middle, high)))

    def with_levels(self, kept: slice) -> Self:
        if self.ranges is None:
            return self
        lows, highs = zip(*self.ranges[kept], strict=True)  # The outer levels take over what the others took.
        lows = self.ranges[0][0], *lows[1:]
        highs = *highs[:-1], self.ranges[-1][1]
        return replace(self, ranges=tuple(zip(lows, highs, strict=True)))

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        grid = anchors.tables
        radius = self.centre_radius or math.inf
        windows = operators.centre_windows(grid, targets, True, 0.0, 0.0, radius, True)
        ranges = constant(self.ranges or _usual_ranges(anchors), windows)
        matched = operators.match_smallest(
            grid, targets, windows, ranges, self.closed_ranges, self.round_areas
        )
        return Assignment(matched, most_positives=targets.boxes.shape[0] * _most_candidates(anchors, radius))


def _usual_ranges(anchors: AnchorGrid) -> tuple[tuple[float, float], ...]:
    widths = [level.widths[0] for level in anchors.levels]
    lows = [0, *(_RANGE_START * width for width in widths[1:])]
    highs = [*(_RANGE_END * width for width in widths[:-1]), math.inf]
    return tuple(zip(lows, highs, strict=True))


def _most_candidates(anchors: AnchorGrid, radius: float) -> int:
    """Return how many anchors can lie within `radius` of their widths from one point."""
    if radius == math.inf:
        return len(anchors)
    return sum(
        (int(2 * radius * width / level.stride[0]) + 1) * (int(2 * radius * width / level.stride[1]) + 1)
        for level in anchors.levels
        for width in level.widths
    )
