"""Runs a recipe's real assignment over a dataset, and records what becomes of each box.

`measure` resizes the images and batches them. For each batch it finds every box's matches, gives the box a
verdict, and finds the cause for each box that is not covered.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.batches import Batch, Ints, ResizedDataset
from anchorkit.analysis.audit.causes import NAMES, causes_by_centre, causes_by_shape
from anchorkit.analysis.audit.matches import AnchorMatches, CandidateMatches, PositiveMatches, centres_inside
from anchorkit.analysis.match_rules import Floats, Mask, shape_iou
from anchorkit.assign.assigner import MatchRule
from anchorkit.data import Dataset
from anchorkit.geometry.coders import CoderTraits
from anchorkit.kernels import operators
from anchorkit.part import declared
from anchorkit.predictions import Predictions
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe

VERDICTS = ("covered", "fallback", "missed")
COVERED, FALLBACK, MISSED = range(3)


class _Dropping(NamedTuple):
    drop_below: float | None = None  # An assigner gives no anchor to a box with a side under so many pixels.


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The assignment's results for a dataset's G boxes, and a recipe's S cell anchors and L levels.

    Where the rule reads predictions, the counts of positives are of candidates.
    """

    rule: MatchRule  # `reads_predictions` is off if a model was run
    sides: Floats  # (G, 2) widths and heights in input pixels
    verdicts: NDArray[np.int8]  # (G,) indices into VERDICTS
    best_iou: Floats  # (G,) among the anchors that take part in training
    positives: Ints  # (G,)
    levels: Ints  # (G,) of the best anchor; -1 where the box overlaps none
    shape_iou: Floats  # (G,) with centres aligned
    centres: Ints  # (G,) cell centres inside the box, under a rule that looks for them
    causes: NDArray[np.int8]  # (G,) indices into causes.NAMES
    neighbours: Ints  # (G,) the row of the box that took this one's anchors, or -1
    sharing: Mask  # (G,) whether another box trains one of this box's anchors too
    too_large: Mask  # (G,) whether the coder can reach its edges from none of its anchors
    crowded: Mask  # (G,) whether it is one of a cluster that has more boxes than candidates
    crowded_out: Mask  # (G,) marks as many boxes of each such cluster as can get no positive
    shape_positives: Ints  # (S,)
    level_anchors: Ints  # (L,) summed over the images

    @classmethod
    def blank(cls, rule: MatchRule, sides: Floats, anchors_per_cell: tuple[int, ...]) -> "Outcomes":
        """Return empty outcomes for boxes of these (G, 2) sides."""
        count = len(sides)
        return cls(
            rule=rule,
            sides=sides,
            verdicts=np.zeros(count, np.int8),
            best_iou=np.zeros(count, np.float32),
            positives=np.zeros(count, np.int64),
            levels=np.full(count, -1),
            shape_iou=np.zeros(count, np.float32),
            centres=np.zeros(count, np.int64),
            causes=np.zeros(count, np.int8),
            neighbours=np.full(count, -1),
            sharing=np.zeros(count, bool),
            too_large=np.zeros(count, bool),
            crowded=np.zeros(count, bool),
            crowded_out=np.zeros(count, bool),
            shape_positives=np.zeros(sum(anchors_per_cell), np.int64),
            level_anchors=np.zeros(len(anchors_per_cell), np.int64),
        )


def measure(
    dataset: Dataset,
    recipe: Recipe,
    progress: Progress | None = None,
    stage: str = "Auditing",
    explain: bool = True,
    predictor: Callable[[Batch], Predictions] | None = None,
    trainer: str | None = None,
) -> Outcomes:
    """Assign every image as a batch of one. Without `explain`, fill only what a `Remedy` needs."""
    inputs = ResizedDataset(dataset, recipe, trainer)
    done = 0
    rule = replace(recipe.rule, reads_predictions=False) if predictor else recipe.rule
    outcomes = Outcomes.blank(rule, inputs.sides, recipe.generator.anchors_per_cell)
    for anchors, images in inputs.grids():
        outcomes.level_anchors[:] += [len(level) * len(images) for level in anchors.levels]
        for batch in inputs.batches(anchors, images, one_by_one=predictor is not None):
            matches: AnchorMatches = (
                CandidateMatches(recipe, batch)
                if rule.reads_predictions
                else PositiveMatches(recipe, batch, predictor(batch) if predictor else None)
            )
            verdicts = np.where(matches.passing, COVERED, np.where(matches.counts > 0, FALLBACK, MISSED))
            batch.store(outcomes.verdicts, verdicts)
            batch.store(outcomes.positives, matches.counts)
            batch.store(outcomes.best_iou, batch.best_iou)
            batch.store(outcomes.sharing, matches.sharing())
            outcomes.shape_positives[:] += matches.by_shape
            if explain:
                _describe(outcomes, recipe, batch, matches)
                _explain(outcomes, recipe, batch, matches, verdicts)
            done += len(batch.objects)
            if progress:
                progress(stage, done, len(dataset.boxes))
    dropped = inputs.sides.min(axis=1) < (declared(_Dropping, recipe.assigner).drop_below or 0)
    outcomes.causes[dropped] = NAMES.index("dropped")
    outcomes.causes[inputs.deleted] = NAMES.index("loader")
    outcomes.neighbours[dropped | inputs.deleted] = -1
    return outcomes


def _describe(outcomes: Outcomes, recipe: Recipe, batch: Batch, matches: AnchorMatches) -> None:
    """Record each box's level, shape IoU, crowding and reach, whatever its verdict."""
    starts = [level.start for level in batch.anchors.levels]
    batch.store(outcomes.levels, np.searchsorted(starts, batch.best_anchor, side="right") - 1)
    batch.store(outcomes.shape_iou, shape_iou(batch.sides[:, None], batch.shapes).max(axis=1))
    crowded, crowded_out = matches.crowding()
    batch.store(outcomes.crowded, crowded)
    batch.store(outcomes.crowded_out, crowded_out)
    if recipe.rule.test == "centre":
        batch.store(outcomes.centres, centres_inside(batch, batch.targets))
    reach = declared(CoderTraits, recipe.coder).max_distance
    if reach is not None and reach < np.inf:
        batch.store(outcomes.too_large, (matches.counts > 0) & matches.out_of_reach(reach))


def _explain(
    outcomes: Outcomes, recipe: Recipe, batch: Batch, matches: AnchorMatches, verdicts: Ints
) -> None:
    """Give a cause to each box that is not covered."""
    boxes = batch.objects[verdicts[batch.objects] != COVERED]
    if not len(boxes):
        return
    rule = recipe.rule
    rows = batch.rows[boxes]
    missed = verdicts == MISSED
    rivals = matches.rivals(missed)[boxes]
    outcomes.neighbours[rows] = np.where(rivals >= 0, batch.rows[rivals], -1)
    lost = rivals >= 0, _lost_to_border(recipe, batch, missed)[boxes]
    if rule.test == "centre":
        angles = np.zeros(len(boxes)) if batch.oriented_boxes is None else batch.oriented_boxes[boxes, 4]
        cell_sides = max(batch.anchors.levels[0].stride) * (np.abs(np.cos(angles)) + np.abs(np.sin(angles)))
        holds_centre = outcomes.centres[rows] > 0
        passed_over = holds_centre & recipe.rule.reads_predictions & (not outcomes.rule.reads_predictions)
        outcomes.causes[rows] = causes_by_centre(
            outcomes.sides[rows], cell_sides, holds_centre, passed_over, *lost
        )
    else:
        outcomes.causes[rows] = causes_by_shape(
            rule, outcomes.sides[rows], batch.shapes, batch.best_iou[boxes], *lost
        )


def _lost_to_border(recipe: Recipe, batch: Batch, missed: Mask) -> Mask:
    """Return (N,): the boxes that would have a better verdict without the border rule."""
    if batch.targets.bounds is None:
        return np.zeros_like(missed)
    rule = recipe.rule
    unbounded = batch.targets._replace(bounds=None)
    if rule.test == "centre":
        return (centres_inside(batch, batch.targets) == 0) & (centres_inside(batch, unbounded) > 0)
    best_iou = operators.best_anchors(batch.anchors.tables, unbounded)[0].numpy()
    return (best_iou > batch.best_iou) & (missed | ((best_iou >= rule.threshold) & (rule.test == "iou")))
