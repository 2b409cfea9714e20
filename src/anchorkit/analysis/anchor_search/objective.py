"""What a set of anchors is worth on a sample of boxes, under a recipe's own rule."""

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.anchor_search.balance import expected_positives, imbalance
from anchorkit.analysis.anchor_search.closed_form import Cells, Floats, Scoring, match_boxes
from anchorkit.analysis.anchor_search.sample import Sample
from anchorkit.analysis.match_rules import shape_iou
from anchorkit.geometry.generators import SSDPriors
from anchorkit.recipes.recipe import Recipe

# By the rule's test: the weights of coverage, the best match, that match up to one half, and positives.
_WEIGHTS = {
    # A box that no anchor covers still trains through promotion, and badly if its best anchor is far off.
    "iou": (1, 0.5, 1, 0.15),
    # Ranking rules hand out as many positives whatever the anchors are.
    "none": (1, 0.5, 1, 0),
    "centre": (1, 0.5, 1, 0),
    "shape-iou": (1, 0.5, 0, 0),
    # Nearly every box passes this test, and at full weight a few stray labels would each get an anchor.
    "side-ratio": (0.25, 0.5, 0, 0),
}
_IMBALANCE_WEIGHT = 0.5
_IMBALANCE_BOXES = 2000  # enough for so smooth a term
_TINY_WEIGHT = 0.05  # above zero, so that a dataset of nothing but tiny boxes is still fitted
_SOFTNESS = 0.2  # of the threshold: a match that barely passes is lost to the first change of scale
_CELLMATES = 8  # how many of the later boxes in its cell a box is compared with


class Objective:
    """Scores candidates on one sample. A candidate is its shapes' (S, 2) widths and heights in pixels."""

    def __init__(self, recipe: Recipe, sample: Sample, survival: Floats | None = None) -> None:
        """`survival` is `survival_by_level` for the boxes that the sample was drawn from."""
        self.scoring = _scoring(recipe)
        self._sides = _packed(sample.sides)
        self._cells = _cells(recipe, sample)
        self._strides = _packed(np.array(recipe.generator.strides))
        self._survival = _packed(
            np.ones((len(self._strides), len(sample))) if survival is None else survival[:, sample.rows]
        )
        self._weights = self._current_imbalance = None
        if recipe.rule.test == "iou":  # The other rules bound a box's positives themselves.
            self._weights = size_weights(self._sides, recipe.generator.strides[0])
            shapes, levels = shapes_of(recipe)
            self._current_imbalance = self._imbalance(shapes[None], levels)

    def matches(self, candidates: NDArray[np.floating], levels: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """Return each box's best match, from 0 to 1, and its worth: both (P, N), for (P, S, 2) candidates."""
        qualities, scores = np.empty((2, len(candidates), self._sides.shape[1]), np.float32)
        match_boxes(
            _packed(candidates),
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
        """Return (P,): the mean worth of a box, less a charge for more imbalance than the recipe has now."""
        worth = np.average(self.matches(candidates, levels)[1], 1, self._weights).astype(np.float64)
        if self._current_imbalance is not None:
            rise = self._imbalance(candidates, levels) - self._current_imbalance
            worth -= _IMBALANCE_WEIGHT * rise.clip(0)
        return worth

    def _imbalance(self, candidates: NDArray[np.floating], levels: NDArray[np.int64]) -> Floats:
        sides, threshold = _packed(self._sides[:, :_IMBALANCE_BOXES]), self.scoring.threshold
        return imbalance(expected_positives(_packed(candidates), self._strides[levels], sides, threshold))


def size_weights(sides: Floats, stride: int) -> Floats:
    """Return (N,) weights for boxes of (2, N) sides. Sides and the finest `stride` are in pixels.

    A box smaller than a cell is hardly found whatever its anchor, so anchors spent on it cost AP elsewhere.
    """
    return _packed(np.where(sides.prod(axis=0) < stride**2, _TINY_WEIGHT, 1))


def matches_by_shape(recipe: Recipe) -> bool:
    """Tell whether a box picks its anchors by its sides alone, as in YOLO, wherever it lies."""
    return recipe.rule.test in ("shape-iou", "side-ratio")


def shapes_of(recipe: Recipe) -> tuple[Floats, NDArray[np.int64]]:
    """Return the recipe's own anchors as a candidate: (S, 2) sides, and (S,) levels."""
    cells = [level.cell_anchors.numpy() for level in recipe.anchors().levels]
    return 2 * np.concatenate(cells)[:, 2:], np.repeat(np.arange(len(cells)), [len(cell) for cell in cells])


def survival_by_level(recipe: Recipe, boxes: Sample, images: NDArray[np.int64]) -> Floats | None:
    """Estimate (L, N) the chance that no later box overwrites a box's anchor. None where that cannot happen.

    In YOLOv3 two boxes in one cell collide if they pick the same shape, as alike boxes tend to.
    """
    if not matches_by_shape(recipe) or recipe.rule.shares_anchors:
        return None
    sides = _packed(boxes.sides.T)
    survival = np.ones((len(recipe.generator.strides), len(boxes)), np.float32)
    for chances, stride in zip(survival, recipe.generator.strides, strict=True):
        places = np.vstack([boxes.centres // stride, images])
        order = np.lexsort(places)
        for distance in range(1, _CELLMATES + 1):
            earlier, later = order[:-distance], order[distance:]
            together = (places[:, earlier] == places[:, later]).all(axis=0)
            earlier, later = earlier[together], later[together]
            chances[earlier] *= np.interp(shape_iou(sides[earlier], sides[later]), (0.4, 1), (1, 0))
    return survival


def _scoring(recipe: Recipe) -> Scoring:
    rule = recipe.rule
    threshold = 1 / rule.threshold if rule.test == "side-ratio" else rule.threshold
    bordered = recipe.border is not None and not matches_by_shape(recipe)
    numbers = map(np.float32, (threshold, _SOFTNESS * threshold, *_WEIGHTS[rule.test]))
    return Scoring(rule.test == "side-ratio", bordered, *numbers)


def _cells(recipe: Recipe, sample: Sample) -> Cells:
    generator = recipe.generator
    strides = np.array(generator.strides)[:, None, None]
    counts = -(-sample.padded // strides)
    steps = np.broadcast_to(strides, counts.shape)
    if getattr(generator, "infer_strides", False):
        steps = sample.padded / counts if isinstance(generator, SSDPriors) else sample.padded // counts
    first = getattr(generator, "offset", 0.5) * steps
    centres = sample.centres - first
    gaps = np.abs(centres - np.rint(centres / steps).clip(0, counts - 1) * steps)
    margin = recipe.border.margin if recipe.border else 0
    low, high = -margin - first, sample.unpadded + margin + recipe.plus_one - first
    return Cells(
        *map(_packed, (centres, steps, counts - 1, low, high, gaps * (not matches_by_shape(recipe))))
    )


def _packed(values: NDArray[np.number]) -> Floats:
    return np.ascontiguousarray(values, np.float32)
