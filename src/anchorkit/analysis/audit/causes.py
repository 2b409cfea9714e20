"""Finds why a box is not covered. Each box gets the first cause that applies."""

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.match_rules import Floats, Mask, shapes_agree
from anchorkit.assign.assigner import MatchRule

CAUSES = {
    "loader": "Ultralytics' loader deletes it, as 2 px or thinner, or 100 times as long as it is wide",
    "too-small": "smaller than every anchor",
    "too-large": "larger than every anchor",
    "between-sizes": "between two anchor sizes",
    "aspect": "the wrong aspect ratio for the anchors of its size",
    "stride": "an anchor fits, but the box lies between cells",
    "neighbour": "its anchors went to a neighbouring box",
    "border": "its anchors cross the border and are ignored",
    "assigner": "an anchor fits, but the assigner did not choose it",
    "between-centres": "smaller than a cell, and between cell centres",
    "thin": "thinner than a cell, and between two rows or columns of centres",
    "edge": "it lies past the outermost cell centres",
    "level": "it contains cell centres, but not on the level for its size",
    "predictions": "it contains cell centres, but the model's predictions there are too poor",
    "dropped": "the oriented loss drops it as too thin, which Ultralytics does under 2 px",
}
NAMES = ("", *CAUSES)
"""What each code means. A covered box has code 0."""

Codes = NDArray[np.int8]


def causes_by_shape(
    rule: MatchRule,
    sides: Floats,
    shapes: Floats,
    best_iou: Floats,
    lost_to_neighbour: Mask,
    lost_to_border: Mask,
) -> Codes:
    """Return the (n,) codes of n boxes that are not covered, under a rule that compares boxes with anchors.

    Args:
        sides: (n, 2) widths and heights of the boxes, in input pixels.
        shapes: (S, 2) widths and heights of the cell anchors.
    """
    with np.errstate(divide="ignore", over="ignore"):
        fits = shapes_agree(rule, sides[:, None], shapes).any(axis=1)
    # By how much a box's area may differ from an anchor's, when their aspect and centre are the same.
    leeway = rule.threshold**2 if rule.test == "side-ratio" else 1 / rule.threshold
    relative_areas = sides.prod(axis=1)[:, None] / shapes.prod(axis=1)
    below, above = relative_areas * leeway < 1, relative_areas > leeway
    reads_the_grid = rule.test in ("iou", "none")
    tests = {
        "neighbour": lost_to_neighbour,
        "border": lost_to_border,
        "stride": fits & reads_the_grid & (best_iou < rule.threshold),
        "assigner": fits,
        "too-small": below.all(axis=1),
        "too-large": above.all(axis=1),
        "between-sizes": (below | above).all(axis=1),
    }
    return _first(tests, otherwise="aspect")


def causes_by_centre(
    sides: Floats,
    cell_sides: NDArray[np.floating],
    holds_centre: Mask,
    passed_over: Mask,
    lost_to_neighbour: Mask,
    lost_to_border: Mask,
) -> Codes:
    """Return the (n,) codes under a rule that looks for cell centres.

    Args:
        cell_sides: (n,) the extent of a finest cell along each box's axes, which rotation makes larger.
    """
    tests = {
        "neighbour": lost_to_neighbour,
        "border": lost_to_border,
        "predictions": passed_over,
        "level": holds_centre,
        "between-centres": sides.max(axis=1) <= cell_sides,
        "thin": sides.min(axis=1) <= cell_sides,
    }
    return _first(tests, otherwise="edge")


def _first(tests: dict[str, Mask], otherwise: str) -> Codes:
    codes = [NAMES.index(name) for name in tests]
    return np.select(list(tests.values()), codes, NAMES.index(otherwise)).astype(np.int8)
