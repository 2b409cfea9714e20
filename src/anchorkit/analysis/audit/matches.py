"""Finds the positives of one batch's boxes, or their candidates where positives depend on a network.

Arrays have an entry for each of the N boxes, as the batch packs them.
"""

from dataclasses import replace
from typing import Protocol

import numpy as np

from anchorkit.analysis.audit.batches import Batch, Ints, locate
from anchorkit.analysis.audit.crowding import find_crowding
from anchorkit.analysis.audit.reach import least_reach_of_pairs, windows_out_of_reach
from anchorkit.analysis.match_rules import Mask, passes
from anchorkit.assign.assigner import candidates_of
from anchorkit.assign.windows import Windows
from anchorkit.kernels.types import Targets
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe


class AnchorMatches(Protocol):
    """The anchors that each box of a batch is matched with."""

    counts: Ints  # (N,) anchors
    passing: Mask  # (N,) whether one of them passes the rule's test
    by_shape: Ints  # (S,) matches of each cell anchor

    def sharing(self) -> Mask:
        """Return the boxes that train an anchor together with another."""

    def crowding(self) -> tuple[Mask, Mask]:
        """Return the boxes in clusters with more boxes than candidates, and those left with none."""

    def out_of_reach(self, limit: float) -> Mask:
        """Return the boxes that have an edge over `limit` anchor sides from every one of their anchors."""

    def rivals(self, missed: Mask) -> Ints:
        """Return the holder of an anchor that would have given each box a better verdict, or -1."""


class PositiveMatches:
    """The pairs that the recipe's criterion trains. `predictions` are for a batch of one image."""

    def __init__(self, recipe: Recipe, batch: Batch, predictions: Predictions | None) -> None:
        self._recipe, self._batch, self._predictions = recipe, batch, predictions
        self._assignment = recipe.assign(batch.anchors, batch.targets, predictions)
        self._matched = self._assignment.matched.numpy()
        _, anchors, boxes = (column.numpy() for column in self._assignment.trained_pairs(batch.targets))
        usable = batch.targets.usable.numpy()[boxes]
        self._boxes = boxes[usable]
        shapes, self._corners = locate(batch.anchors, anchors[usable])

        self.counts = np.bincount(self._boxes, minlength=len(batch.rows))
        self.by_shape = np.bincount(shapes, minlength=len(batch.shapes))
        self.passing = np.zeros(len(batch.rows), bool)
        own_boxes = batch.boxes if batch.oriented_boxes is None else batch.oriented_boxes
        passed = passes(recipe.rule, own_boxes.take(self._boxes, axis=0), self._corners)
        self.passing[self._boxes[passed]] = True

    def sharing(self) -> Mask:
        sharing = np.zeros_like(self.passing)
        if self._assignment.shares_anchors:
            sharing[np.concatenate(self._overwritten())] = True
        return sharing

    def crowding(self) -> tuple[Mask, Mask]:
        return np.zeros_like(self.passing), np.zeros_like(self.passing)  # The verdicts already show it.

    def out_of_reach(self, limit: float) -> Mask:
        return least_reach_of_pairs(self._batch, self._boxes, self._corners) > limit

    def rivals(self, missed: Mask) -> Ints:
        batch, rule = self._batch, self._recipe.rule
        rivals = np.full(len(missed), -1)
        if rule.test == "iou":
            falls_back = rule.fallback_iou is not None and missed & (batch.best_iou >= rule.fallback_iou)
            boxes = np.flatnonzero((batch.best_iou >= rule.threshold) | falls_back)
            rivals[boxes] = batch.owners(self._matched, boxes, batch.best_anchor[boxes])
        elif rule.test in ("none", "centre"):
            # Ask the rule which anchors each box would take if it were alone.
            unassigned = missed & (batch.rows >= 0)
            for chosen, targets in batch.alone(np.flatnonzero(unassigned)):
                predictions = self._predictions and _repeated(self._predictions, len(chosen))
                images, anchors, _ = self._recipe.assign(batch.anchors, targets, predictions).pairs.numpy().T
                np.maximum.at(rivals, chosen[images], batch.owners(self._matched, chosen[images], anchors))
        elif not self._assignment.shares_anchors:
            losers, winners = self._overwritten()
            rivals[losers] = winners
        return np.where((rivals != np.arange(len(rivals))) & (batch.rows[rivals] >= 0), rivals, -1)

    def _overwritten(self) -> tuple[Ints, Ints]:
        """Return the boxes that paired with an anchor that `matched` gives to another, and those others."""
        _, anchors, boxes = (column.numpy() for column in self._assignment.every_pair(self._batch.targets))
        owners = self._batch.owners(self._matched, boxes, anchors)
        return boxes[owners != boxes], owners[owners != boxes]


class CandidateMatches:
    """The windows that the recipe's assigner will select from, once there are predictions."""

    def __init__(self, recipe: Recipe, batch: Batch) -> None:
        self._batch = batch
        windows = candidates_of(recipe.assigner, batch.anchors, batch.targets)
        windows = replace(windows, cells=windows.cells * batch.targets.usable[:, None, None])
        self._windows = windows
        self._sizes = windows.counts.numpy()

        self.counts, self.by_shape = self._sizes.sum(axis=1), self._sizes.sum(axis=0)
        if recipe.rule.test == "centre":
            windows &= Windows.of_centres(batch.anchors, batch.targets)
        self.passing = windows.counts.any(dim=1).numpy()

    def sharing(self) -> Mask:
        return np.zeros_like(self.passing)

    def crowding(self) -> tuple[Mask, Mask]:
        batch = self._batch
        return find_crowding(batch.anchors.tables, batch.targets.offsets.numpy(), self._windows, self.counts)

    def out_of_reach(self, limit: float) -> Mask:
        return windows_out_of_reach(self._batch, self._windows, self._sizes, limit)

    def rivals(self, missed: Mask) -> Ints:
        return np.full(len(missed), -1)  # Boxes do not compete for candidates.


def centres_inside(batch: Batch, targets: Targets) -> Ints:
    """Return (N,): how many cells, over all levels, have their centre inside each box."""
    counts = Windows.of_centres(batch.anchors, targets).counts.numpy()
    layout = batch.anchors.tables.layout.numpy()
    return counts[:, np.unique(layout[:, -1], return_index=True)[1]].sum(axis=1)


def _repeated(predictions: Predictions, count: int) -> Predictions:
    outputs = predictions.logits, predictions.deltas, predictions.objectness
    return Predictions(*(output.expand(count, *output.shape[1:]) for output in outputs if output is not None))
