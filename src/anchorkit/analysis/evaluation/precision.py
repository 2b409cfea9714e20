"""From matches to COCO's average precision, and to the score threshold of best F1."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import AREAS, FALSE, TRUE, Matches
from anchorkit.data import Dataset
from anchorkit.kernels.cpu.compiler import Array, kernel

RECALLS = np.linspace(0, 1, 101)
_IOU_50, _IOU_75 = 0, 5
_SIZES = {"AP_small": 1, "AP_medium": 2, "AP_large": 3}


class Ranking(NamedTuple):
    """The detections class by class, the best first. Only the classes that have a box are listed."""

    classes: NDArray[np.int64]  # (C,)
    rows: NDArray[np.int64]  # in the detections
    offsets: NDArray[np.int64]  # (C + 1,) into `rows`

    @staticmethod
    def of(dataset: Dataset, images: Array, scores: Array, labels: Array) -> "Ranking":
        # pycocotools takes equal scores in the order of the images' ids.
        ids = dataset.image_ids
        order = (
            np.argsort(np.argsort(np.array(ids), kind="stable")) if None not in ids else np.arange(len(ids))
        )
        classes, rows = np.unique(dataset.labels), np.lexsort([order[images], -scores, labels])
        rows = rows[np.isin(labels[rows], classes)]
        return Ranking(classes, rows, np.append(np.searchsorted(labels[rows], classes), len(rows)))

    def curves(
        self, states: Array, labels: Array, weights: Array | None = None, box_weights: Array | None = None
    ) -> tuple[Array, Array]:
        """Return (C, T, 101) precisions at `RECALLS` and (C, T) recalls; NaN for a class without a box.

        Args:
            states, weights: (D, T) and (D,), in the order of `rows`. A weight repeats a detection.
            labels, box_weights: of the boxes that count.
        """
        boxes = np.bincount(labels, box_weights, self.classes.max(initial=0) + 1)[self.classes].astype(float)
        precision = np.zeros((len(boxes), states.shape[1], len(RECALLS)))
        recall = np.zeros(precision.shape[:2])
        weights = np.ones(len(states)) if weights is None else weights
        _interpolate(np.ascontiguousarray(states), weights, self.offsets, boxes, precision, recall)
        precision[boxes == 0], recall[boxes == 0] = np.nan, np.nan
        return precision, recall


class Operating(NamedTuple):
    """What one score threshold gives, at IoU 0.5."""

    score_threshold: float
    precision: float
    recall: float
    F1: float


def ranking_of(dataset: Dataset, matches: Matches) -> Ranking:
    return Ranking.of(
        dataset, matches.detections.images, matches.detections.scores, matches.detections.labels
    )


def coco_metrics(dataset: Dataset, matches: Matches, classes: Array) -> dict[str, Any]:
    """Return "AP", "AP50", "AP75", AP by size, "AR" and "per_class", from 0 to 1; None where there is no box.

    `classes` are the labels to list in "per_class".
    """
    ranking = ranking_of(dataset, matches)
    areas = np.prod(dataset.boxes[:, 2:].astype(float) - dataset.boxes[:, :2], axis=1)

    def curves(size: int) -> tuple[Array, Array]:
        labels = dataset.labels[(areas >= AREAS[size, 0]) & (areas <= AREAS[size, 1])]
        return ranking.curves(matches.states[ranking.rows, size], labels)

    def summary(table: Array) -> dict[str, float | None]:
        return {"AP": _mean(table), "AP50": _mean(table[:, _IOU_50]), "AP75": _mean(table[:, _IOU_75])}

    precision, recall = curves(0)
    return {
        **summary(precision),
        **{name: _mean(curves(size)[0]) for name, size in _SIZES.items()},
        "AR": _mean(recall),
        "per_class": {
            dataset.class_names[label]: summary(precision[ranking.classes == label])
            for label in classes.tolist()
        },
    }


def operating_point(scores: Array, states: Array, boxes: int, threshold: float | None = None) -> Operating:
    """Return what `threshold` gives for (D,) detections. By default it is that of best F1."""
    if threshold is None:
        threshold = _best_threshold(scores, states, boxes)
    true, false = (int((states[scores >= threshold] == state).sum()) for state in (TRUE, FALSE))
    return Operating(
        threshold, true / max(true + false, 1), true / max(boxes, 1), 2 * true / max(true + false + boxes, 1)
    )


def _best_threshold(scores: Array, states: Array, boxes: int) -> float:
    if not (states == TRUE).any():
        return min(float(scores.min(initial=0)), 0.0)
    order = np.argsort(-scores)
    scores, true, false = scores[order], np.cumsum(states[order] == TRUE), np.cumsum(states[order] == FALSE)
    following = np.append(scores[1:], -np.inf)
    best = int(np.argmax(np.where(scores > following, true / (true + false + boxes), -1)))
    # The fewest digits that make the same cut, so that what is printed can be typed.
    rounded = (math.floor(scores[best] * 10**digits) / 10**digits for digits in range(3, 16))
    return next((value for value in rounded if following[best] < value <= scores[best]), float(scores[best]))


def _mean(values: Array) -> float | None:
    measured = values[~np.isnan(values)]
    return float(measured.mean()) if measured.size else None


@kernel
def _interpolate(
    states: Array, weights: Array, offsets: Array, boxes: Array, precision: Array, recall: Array
) -> None:
    for label in range(len(boxes)):
        for step in range(states.shape[1]):
            curve, true, false, level = precision[label, step], 0.0, 0.0, 0
            for one in range(offsets[label], offsets[label + 1]):
                if states[one, step] == FALSE:
                    false += weights[one]
                elif states[one, step] == TRUE and weights[one]:
                    true += weights[one]
                    while level + 1 < len(RECALLS) and RECALLS[level + 1] <= true / boxes[label]:
                        level += 1
                    curve[level] = max(curve[level], true / (true + false))
            for lower in range(level - 1, -1, -1):
                curve[lower] = max(curve[lower], curve[lower + 1])
            recall[label, step] = true / boxes[label]
