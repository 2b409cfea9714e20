"""The objective of the search: a score for a set of anchors on a sample of boxes.

A box's best match q is its highest IoU on the grid. For YOLOv3 and v4 it is the IoU with centres aligned, and
for YOLOv5 the ratio of the worse side, from 0 to 1. The box's score is a weighted sum of four terms:

- Coverage rises from 0 to 1 between 90% and 110% of the assigner's threshold, so a match that barely passes
  counts half. Assigners with no threshold use an IoU of 0.5.
- q itself.
- min(q, 0.5) keeps small boxes from being abandoned. They train on their best anchor even if they cannot
  reach the threshold, as most cannot at the RPN's 0.7.
- Positives is the number of cell anchors that cover the box, up to three, divided by three.

Under a border rule, only anchors inside the image count. The objective is the mean score, weighted by
`size_weights`, less half of any rise in `imbalance` above that of the current anchors.
"""

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.anchor_search.balance import expected_positives, imbalance
from anchorkit.analysis.anchor_search.closed_form import CellPositions, Floats, MatchMeasure, match_boxes
from anchorkit.analysis.anchor_search.sample import BoxSample
from anchorkit.analysis.match_rules import shape_iou
from anchorkit.geometry.generators import GeneratorTraits, SSDPriors
from anchorkit.part import declared
from anchorkit.recipes.recipe import Recipe

# For each kind of assigner, the weights of coverage, q, min(q, 0.5) and positives.
_WEIGHTS = {
    # A box that no anchor covers still trains on its best anchor, and badly if that is a poor match.
    "iou": (1, 0.5, 1, 0.15),
    # Assigners that rank anchors give the same number of positives, whatever the anchors are.
    "none": (1, 0.5, 1, 0),
    "centre": (1, 0.5, 1, 0),
    "shape-iou": (1, 0.5, 0, 0),
    # Nearly every box passes this test, and at full weight a few stray labels would each get an anchor.
    "side-ratio": (0.25, 0.5, 0, 0),
}
_IMBALANCE_WEIGHT = 0.5
_IMBALANCE_BOXES = 2000  # The term is smooth, so a small sample is enough.
_TINY_WEIGHT = 0.05  # above zero, so that a dataset of nothing but tiny boxes is still fitted
_SOFTNESS = 0.2  # as a share of the threshold. A match that barely passes fails at another scale.
_NEIGHBOURS_COMPARED = 8  # Each box is compared with this many of the later boxes in its cell.


class Objective:
    """Scores candidates on one sample. A candidate is the (S, 2) anchor widths and heights, in pixels."""

    def __init__(self, recipe: Recipe, sample: BoxSample, survival: Floats | None = None) -> None:
        """Prepare the sample. `survival` is `survival_by_level` of the boxes that it was drawn from."""
        self.scoring = _scoring(recipe)
        self._sides = _contiguous(sample.sides)
        self._cells = _cells(recipe, sample)
        self._strides = _contiguous(np.array(recipe.generator.strides))
        self._survival = _contiguous(
            np.ones((len(self._strides), len(sample))) if survival is None else survival[:, sample.rows]
        )
        self._weights = self._current_imbalance = None
        if recipe.rule.test == "iou":  # Other assigners limit a box's positives themselves.
            self._weights = size_weights(self._sides, recipe.generator.strides[0])
            shapes, levels = shapes_of(recipe)
            self._current_imbalance = self._imbalance(shapes[None], levels)

    def matches(self, candidates: NDArray[np.floating], levels: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Return each box's best match and its score, both (P, N), for (P, S, 2) candidates."""
        qualities, scores = np.empty((2, len(candidates), self._sides.shape[1]), np.float32)
        match_boxes(
            _contiguous(candidates),
            levels,
            self._sides,
            self._cells,
            self._survival,
            self.scoring,
            qualities,
            scores,
        )
        return qualities, scores

    def __call__(self, candidates: NDArray[np.floating], levels: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the (P,) objectives of (P, S, 2) candidates, whose shapes are on these (S,) levels."""
        score = np.average(self.matches(candidates, levels)[1], 1, self._weights).astype(np.float64)
        if self._current_imbalance is not None:
            rise = self._imbalance(candidates, levels) - self._current_imbalance
            score -= _IMBALANCE_WEIGHT * rise.clip(0)
        return score

    def _imbalance(self, candidates: NDArray[np.floating], levels: NDArray[np.int64]) -> Floats:
        sides = _contiguous(self._sides[:, :_IMBALANCE_BOXES])
        threshold = self.scoring.threshold
        return imbalance(expected_positives(_contiguous(candidates), self._strides[levels], sides, threshold))


def size_weights(sides: Floats, stride: int) -> Floats:
    """Return (N,) weights for boxes of (2, N) sides. Sides and the finest `stride` are in pixels.

    A box smaller than a cell is rarely detected whatever its anchor, so anchors spent on it lower AP.
    """
    return _contiguous(np.where(sides.prod(axis=0) < stride**2, _TINY_WEIGHT, 1))


def matches_by_shape(recipe: Recipe) -> bool:
    """Return whether a box is matched by its width and height alone, as in YOLO."""
    return recipe.rule.test in ("shape-iou", "side-ratio")


def shapes_of(recipe: Recipe) -> tuple[Floats, NDArray[np.int64]]:
    """Return the recipe's own anchors as a candidate: (S, 2) sides, and (S,) levels."""
    cells = [level.cell_anchors.numpy() for level in recipe.anchors().levels]
    return 2 * np.concatenate(cells)[:, 2:], np.repeat(np.arange(len(cells)), [len(cell) for cell in cells])


def survival_by_level(recipe: Recipe, boxes: BoxSample, images: NDArray[np.int64]) -> Floats | None:
    """Return the (L, N) chances that no later box overwrites a box's anchor, or None if none ever can.

    In YOLOv3 two boxes in one cell collide if they pick the same anchor, which similar boxes tend to do.
    """
    if not matches_by_shape(recipe) or recipe.rule.shares_anchors:
        return None
    sides = _contiguous(boxes.sides.T)
    survival = np.ones((len(recipe.generator.strides), len(boxes)), np.float32)
    for chances, stride in zip(survival, recipe.generator.strides, strict=True):
        places = np.vstack([boxes.centres // stride, images])
        order = np.lexsort(places)
        for distance in range(1, _NEIGHBOURS_COMPARED + 1):
            earlier, later = order[:-distance], order[distance:]
            together = (places[:, earlier] == places[:, later]).all(axis=0)
            earlier, later = earlier[together], later[together]
            chances[earlier] *= np.interp(shape_iou(sides[earlier], sides[later]), (0.4, 1), (1, 0))
    return survival


def _scoring(recipe: Recipe) -> MatchMeasure:
    rule = recipe.rule
    threshold = 1 / rule.threshold if rule.test == "side-ratio" else rule.threshold
    bordered = recipe.border is not None and not matches_by_shape(recipe)
    numbers = map(np.float32, (threshold, _SOFTNESS * threshold, *_WEIGHTS[rule.test]))
    return MatchMeasure(rule.test == "side-ratio", bordered, *numbers)


def _cells(recipe: Recipe, sample: BoxSample) -> CellPositions:
    generator = recipe.generator
    strides = np.array(generator.strides)[:, None, None]
    counts = -(-sample.padded // strides)
    steps = np.broadcast_to(strides, counts.shape)
    traits = declared(GeneratorTraits, generator)
    if traits.infer_strides:
        steps = sample.padded / counts if isinstance(generator, SSDPriors) else sample.padded // counts
    first = (0.5 if traits.offset is None else traits.offset) * steps
    centres = sample.centres - first
    gaps = np.abs(centres - np.rint(centres / steps).clip(0, counts - 1) * steps)
    margin = recipe.border.margin if recipe.border else 0
    low, high = -margin - first, sample.unpadded + margin + recipe.plus_one - first
    if matches_by_shape(recipe):
        gaps = np.zeros_like(gaps)
    return CellPositions(*map(_contiguous, (centres, steps, counts - 1, low, high, gaps)))


def _contiguous(values: NDArray[np.number]) -> Floats:
    return np.ascontiguousarray(values, np.float32)
