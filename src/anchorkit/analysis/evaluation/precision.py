"""COCO's average precision, and the confidence threshold with the best F1."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import (
    AREA_RANGES,
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    MatchedDetections,
)
from anchorkit.data import Dataset
from anchorkit.detections import Detections, by_confidence

Array = NDArray[Any]

RECALLS = np.linspace(0, 1, 101)
_IOU_50, _IOU_75 = 0, 5  # in IOU_THRESHOLDS
_AREA_KEYS = {"AP_small": 1, "AP_medium": 2, "AP_large": 3}  # in AREA_RANGES


class ClassRanking(NamedTuple):
    """Detections class by class, the most confident first. It lists only the C classes that have a box."""

    classes: NDArray[np.int64]  # (C,)
    rows: NDArray[np.int64]  # indices into the detections
    offsets: NDArray[np.int64]  # (C + 1,) into `rows`

    @staticmethod
    def of(dataset: Dataset, detections: Detections) -> "ClassRanking":
        """Rank detections. Equal confidences go in the order of their images' ids, as in pycocotools."""
        image_order = np.arange(len(dataset))
        if None not in dataset.image_ids:
            image_order = np.argsort(np.argsort(np.array(dataset.image_ids), kind="stable"))
        classes = np.unique(dataset.labels)
        labels = detections.labels
        rows = by_confidence(detections.scores, labels, image_order[detections.images])
        rows = rows[np.isin(labels[rows], classes)]
        return ClassRanking(classes, rows, np.append(np.searchsorted(labels[rows], classes), len(rows)))

    def led_by(self, labels: Array, first_row: int) -> "ClassRanking":
        """Return the ranking with new detections, numbered from `first_row`, first in their classes."""
        order = np.argsort(labels)
        places = np.searchsorted(self.classes, labels[order])
        rows = np.insert(self.rows, self.offsets[places], first_row + order)
        return ClassRanking(
            self.classes, rows, self.offsets + np.searchsorted(places, range(len(self.offsets)))
        )

    def curves(self, states: Array, box_labels: Array) -> tuple[Array, Array]:
        """Return (C, T, 101) precisions at `RECALLS` and (C, T) recalls; NaN for a class with no box.

        Args:
            states: (T, D) the state of each detection at T IoU thresholds.
            box_labels: the labels of the boxes that count.
        """
        box_counts = np.bincount(box_labels, minlength=self.classes.max(initial=0) + 1)[self.classes]
        precision = np.zeros((len(box_counts), len(states), len(RECALLS)))
        recall = np.zeros((len(box_counts), len(states)))
        for step, unranked in enumerate(states):
            # A curve has its corners at the true positives, so only those are visited.
            ranked = unranked.take(self.rows, mode="clip")  # The mode spares a check of each row.
            counted = np.flatnonzero(ranked != IGNORED)
            class_starts = np.searchsorted(counted, self.offsets)
            hits = np.flatnonzero(ranked[counted] == TRUE_POSITIVE)
            first_hits = np.searchsorted(hits, class_starts)
            found = np.diff(first_hits)
            classes = np.repeat(np.arange(len(found)), found)
            true = np.arange(1, len(hits) + 1) - first_hits[classes]
            levels = np.searchsorted(RECALLS, true / box_counts[classes], "right") - 1
            corners = np.zeros((len(found), len(RECALLS)))
            np.maximum.at(
                corners.ravel(), classes * len(RECALLS) + levels, true / (hits + 1 - class_starts[classes])
            )
            precision[:, step] = np.maximum.accumulate(corners[:, ::-1], axis=1)[:, ::-1]
            recall[:, step] = found / box_counts.clip(1)
        precision[box_counts == 0] = np.nan
        recall[box_counts == 0] = np.nan
        return precision, recall


class OperatingPoint(NamedTuple):
    """What one confidence threshold gives, at IoU 0.5."""

    score_threshold: float
    precision: float
    recall: float
    F1: float


class MeanAP(NamedTuple):
    """mAP50-95 and mAP50, from 0 to 1."""

    AP: float
    AP50: float


def mean_ap(dataset: Dataset, matched: MatchedDetections) -> MeanAP:
    """Return the two headline figures of `coco_metrics` alone. The dataset must have a box."""
    precision, _ = ClassRanking.of(dataset, matched.detections).curves(matched.states[0], dataset.labels)
    return MeanAP(float(precision.mean()), float(precision[:, _IOU_50].mean()))


def coco_metrics(
    dataset: Dataset, matched: MatchedDetections, classes: Array, ranking: ClassRanking | None = None
) -> dict[str, Any]:
    """Return "AP", "AP50", "AP75", AP by size, "AR" and "per_class", from 0 to 1; None where there is no box.

    Args:
        classes: the labels to list in "per_class".
        ranking: that of the matched detections, if it is at hand.
    """
    ranked = ranking or ClassRanking.of(dataset, matched.detections)

    def curves(size: int) -> tuple[Array, Array]:
        low, high = AREA_RANGES[size]
        in_range = (matched.box_areas >= low) & (matched.box_areas <= high)
        return ranked.curves(matched.states[size], dataset.labels[in_range])

    def summary(table: Array) -> dict[str, float | None]:
        return {"AP": _mean(table), "AP50": _mean(table[:, _IOU_50]), "AP75": _mean(table[:, _IOU_75])}

    precision, recall = curves(0)
    return {
        **summary(precision),
        **{key: _mean(curves(size)[0]) for key, size in _AREA_KEYS.items()},
        "AR": _mean(recall),
        "per_class": {
            dataset.class_names[label]: summary(precision[ranked.classes == label])
            for label in classes.tolist()
        },
    }


def operating_point(
    scores: Array, states: Array, boxes: int, threshold: float | None = None
) -> OperatingPoint:
    """Return what `threshold` gives for (D,) detections of so many boxes. By default it has the best F1."""
    if threshold is None:
        threshold = _best_threshold(scores, states, boxes)
    confident = states[scores >= threshold]
    true = int((confident == TRUE_POSITIVE).sum())
    false = int((confident == FALSE_POSITIVE).sum())
    precision = true / max(true + false, 1)
    return OperatingPoint(threshold, precision, true / max(boxes, 1), 2 * true / max(true + false + boxes, 1))


def _best_threshold(scores: Array, states: Array, boxes: int) -> float:
    if not (states == TRUE_POSITIVE).any():
        return float(scores.min(initial=0))
    # F1 rises only at a true positive, so only their confidences can be the best.
    true_scores, false_scores = (
        np.sort(scores[states == state]) for state in (TRUE_POSITIVE, FALSE_POSITIVE)
    )
    cuts = true_scores[::-1]
    true = len(true_scores) - np.searchsorted(true_scores, cuts)
    false = len(false_scores) - np.searchsorted(false_scores, cuts)
    best = float(cuts[np.argmax(true / (true + false + boxes))])
    following = scores[scores < best].max(initial=-np.inf)
    # Take the fewest digits that make the same cut, so that what is printed can be typed.
    rounded = (math.floor(best * 10**digits) / 10**digits for digits in range(3, 16))
    return next((value for value in rounded if following < value <= best), best)


def _mean(values: Array) -> float | None:
    measured = values[~np.isnan(values)]
    return float(measured.mean()) if measured.size else None
