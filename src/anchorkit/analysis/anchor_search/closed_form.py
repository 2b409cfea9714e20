"""Each box's best match among all the anchors of a grid, without building the grid.

The overlap of a box with a shape is a product of one factor for each axis, and each factor peaks at the
nearest cell. So a shape costs a dozen operations a box, in loops that vectorise over the boxes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.kernels.cpu.compiler import inline, kernel

Floats = NDArray[np.float32]

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_ENOUGH_POSITIVES = np.float32(3)
_NOWHERE = np.float32(1e12)  # the distance, in pixels, to an anchor that does not exist


class CellPositions(NamedTuple):
    """Where N boxes lie among the cells of L levels. Each field is (L, 2, N) float32: x, then y.

    Positions are in pixels from the centre of the level's first cell.
    """

    centres: Floats
    steps: Floats
    last: Floats  # the index of the last cell
    low: Floats  # Under a border rule, an anchor must start here or later.
    high: Floats  # Under a border rule, an anchor must end before here.
    gaps: Floats  # the distance from the box's centre to the nearest cell's


class MatchMeasure(NamedTuple):
    """How a match is measured, and the weights of the objective's terms."""

    side_ratio: bool  # measure by the worse side's ratio, from 0 to 1, rather than by IoU
    bordered: bool
    threshold: np.float32
    softness: np.float32  # coverage rises from 0 to 1 over this range around the threshold
    coverage_weight: np.float32
    quality_weight: np.float32
    nearness_weight: np.float32  # for min(best match, 0.5)
    positives_weight: np.float32  # for the number of shapes that cover the box, up to three


@kernel
def match_boxes(
    candidates: Floats,
    levels: NDArray[np.int64],
    sides: Floats,
    cells: CellPositions,
    survival: Floats,
    scoring: MatchMeasure,
    qualities: Floats,
    scores: Floats,
) -> None:
    """Fill `qualities` and `scores`, both (P, N), with each box's best match and its score.

    Args:
        candidates: (P, S, 2) widths and heights of the S shapes of P candidates, in pixels.
        levels: (S,) the level of each shape.
        sides: (2, N) the boxes' widths and heights, in pixels.
        survival: (L, N) the chance that a box keeps its anchor, if its best shape is on that level.
    """
    count = sides.shape[1]
    scratch = np.empty((5, count), np.float32)
    # Rows are taken by index. Unpacked rows lose their contiguous type, which slows the loops tenfold.
    matches, covering, kept = scratch[0], scratch[1], scratch[2]
    inner_gaps = scratch[3:]
    start = scoring.threshold - _HALF * scoring.softness
    slope = _ONE / scoring.softness
    for candidate in range(len(candidates)):
        best, score = qualities[candidate], scores[candidate]
        best[:], covering[:], kept[:] = 0, 0, 1
        for shape, level in enumerate(levels):
            width, height = candidates[candidate, shape]
            if scoring.side_ratio:
                _side_ratios(width, height, sides, matches)
            elif scoring.bordered:
                _gaps_inside(width, cells, level, 0, inner_gaps[0])
                _gaps_inside(height, cells, level, 1, inner_gaps[1])
                _ious(width, height, sides, inner_gaps, matches)
            else:
                _ious(width, height, sides, cells.gaps[level], matches)
            _keep_better(matches, survival[level], best, kept)
            for box in range(count):
                covering[box] += _ramp((matches[box] - start) * slope)
        for box in range(count):
            score[box] = kept[box] * (
                scoring.coverage_weight * _ramp((best[box] - start) * slope)
                + scoring.quality_weight * best[box]
                + scoring.nearness_weight * min(best[box], _HALF)
                + scoring.positives_weight * min(covering[box] / _ENOUGH_POSITIVES, _ONE)
            )


@inline
def _ramp(value: np.float32) -> np.float32:
    return min(max(value, _ZERO), _ONE)


@inline
def _overlap(side: np.float32, anchor_side: np.float32, gap: np.float32) -> np.float32:
    return max(min(min(side, anchor_side), _HALF * (side + anchor_side) - gap), _ZERO)


@kernel
def _ious(width: np.float32, height: np.float32, sides: Floats, gaps: Floats, out: Floats) -> None:
    widths, heights, x_gaps, y_gaps = sides[0], sides[1], gaps[0], gaps[1]
    for box in range(len(out)):
        shared = _overlap(widths[box], width, x_gaps[box]) * _overlap(heights[box], height, y_gaps[box])
        out[box] = shared / (widths[box] * heights[box] + width * height - shared)


@kernel
def _side_ratios(width: np.float32, height: np.float32, sides: Floats, out: Floats) -> None:
    widths, heights = sides[0], sides[1]
    for box in range(len(out)):
        across = min(widths[box], width) / max(widths[box], width)
        out[box] = min(across, min(heights[box], height) / max(heights[box], height))


@kernel
def _gaps_inside(side: np.float32, cells: CellPositions, level: int, axis: int, out: Floats) -> None:
    """Fill `out` with the distance to the nearest cell where an anchor of this `side` is in the image."""
    centres, steps, last = cells.centres[level, axis], cells.steps[level, axis], cells.last[level, axis]
    low, high = cells.low[level, axis], cells.high[level, axis]
    for box in range(len(out)):
        earliest = max(np.ceil((low[box] + _HALF * side) / steps[box]), _ZERO)
        latest = min(np.ceil((high[box] - _HALF * side) / steps[box]) - _ONE, last[box])
        nearest = min(max(np.rint(centres[box] / steps[box]), earliest), latest)
        gap = abs(centres[box] - nearest * steps[box])
        out[box] = gap if earliest <= latest else _NOWHERE


@kernel
def _keep_better(matches: Floats, survival: Floats, best: Floats, kept: Floats) -> None:
    for box in range(len(matches)):
        new, old = survival[box], kept[box]
        kept[box] = new if matches[box] > best[box] else old
        best[box] = max(best[box], matches[box])
