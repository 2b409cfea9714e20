"""Ranks likely label errors by comparing the labels with a trained model's detections.

Each kind of error leaves a disagreement: a confident detection with no label, one with another class, one
beside its label, or a label with no detection. A model's own mistakes leave the same ones. So a disagreement
is weighed against how often this model is right at that confidence, which puts all kinds on one scale.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from anchorkit.analysis.evaluation.pairs import BoxIndex, region_shares, strongest
from anchorkit.data import Dataset
from anchorkit.detections import Detections

KINDS = {
    "missing": "a confident detection has no label",
    "wrong-class": "the model is confident of another class",
    "misplaced": "a confident detection lies beside the label",
    "spurious": "the model sees nothing where the label is",
}

_PRIOR = 0.01  # the share of labels that is assumed to have each kind of error
_SAME_OBJECT_IOU = 0.6
_MIN_SUSPICION = 0.02

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Suspects:
    """S likely label errors, the most likely first.

    Attributes:
        kinds: (S,) keys of `KINDS`.
        suspicion: (S,) from 0 to 1. It orders the suspects, and is not a calibrated probability.
        boxes: (S,) each one's row in the dataset, or -1 for a missing label.
        detections: (S,) the row of the detection that disagrees, or -1 for a spurious label.
    """

    kinds: NDArray[np.str_]
    suspicion: Floats
    boxes: Ints
    detections: Ints

    def __len__(self) -> int:
        return len(self.kinds)


def find_suspects(dataset: Dataset, detections: Detections) -> Suspects:
    """Rank the likely errors among a dataset's labels, given detections in its images and classes."""
    found, boxes, iou = BoxIndex(dataset).overlapping(detections)
    count = len(dataset.boxes)
    confidence = detections.scores[found]
    same_class = dataset.labels[boxes] == detections.labels[found]
    same_object = iou >= _SAME_OBJECT_IOU

    # A label's support is the confidence of the best detection that agrees with it.
    support, _ = strongest(boxes, np.where(same_class & same_object, confidence, 0), found, count)
    agreeing = support[support > 0]
    # A detection belongs to the label that it overlaps most. If it agrees with one, it contradicts no other.
    best_iou, owner = strongest(found, iou, boxes, len(detections))
    agrees = np.zeros(len(detections), bool)
    agrees[found[same_class & same_object]] = True
    contradicts = ~agrees[found]

    other_class, rival = strongest(
        boxes, confidence * (contradicts & same_object & ~same_class), found, count
    )
    beside, neighbour = strongest(
        boxes, confidence * (contradicts & same_class & (owner[found] == boxes)), found, count
    )
    beside_iou = np.append(best_iou, 0)[neighbour]
    response, _ = strongest(boxes, confidence * iou, found, count)

    by_label = {
        "wrong-class": _odds(other_class - support, agreeing),
        "misplaced": _odds((beside - support) * _distance_weight(beside_iou), agreeing),
        "spurious": _silence_odds(dataset, response, agreeing),
    }
    choice = np.argmax(list(by_label.values()), axis=0)
    evidence = np.choose(choice, [rival, neighbour, np.full(count, -1)])

    # A detection beside a label that has its own detection is of another object.
    is_explained = (owner >= 0) & (np.append(support, 0)[owner] < detections.scores / 2)
    is_unlabelled = (
        ~agrees & ~is_explained & (best_iou < _SAME_OBJECT_IOU) & (region_shares(dataset, detections) <= 0.5)
    )
    missing = _odds(detections.scores * is_unlabelled * (1 - best_iou), agreeing)

    odds = np.concatenate([np.max(list(by_label.values()), axis=0), missing])
    suspicion = odds / (1 + odds)
    order = np.argsort(-suspicion, kind="stable")[: np.count_nonzero(suspicion >= _MIN_SUSPICION)]
    return Suspects(
        np.concatenate([np.array(list(by_label))[choice], np.full(len(detections), "missing")])[order],
        suspicion[order],
        np.concatenate([np.arange(count), np.full(len(detections), -1)])[order],
        np.concatenate([evidence, np.arange(len(detections))])[order],
    )


def _odds(evidence: Floats, agreeing: Floats) -> Floats:
    """Return the odds that each disagreement, of this confidence, is the label's fault. No evidence gives 0.

    A faulty label would be contradicted as confidently as a sound one is confirmed. So the odds follow the
    ratio of `agreeing` confidences to disagreeing ones near each value, fitted so that it never falls.
    """
    rows = np.flatnonzero(evidence > 0)
    odds = np.zeros(len(evidence))
    if not len(rows):
        return odds
    order = np.argsort(np.concatenate([evidence[rows], agreeing]), kind="stable")
    agreeing_share = np.empty(len(order))
    agreeing_share[order] = isotonic_regression(order >= len(rows)).x
    share = agreeing_share[: len(rows)]
    # The fit is a staircase, so the evidence itself orders those on one step.
    odds[rows] = _PRIOR * share / (1 - share) * (1 + evidence[rows])
    return odds


def _silence_odds(dataset: Dataset, response: Floats, agreeing: Floats) -> Floats:
    """Return the odds that each label marks nothing, by how rare so weak a response is in its class."""
    if not len(agreeing):
        return np.zeros(len(response))
    totals = np.bincount(dataset.labels)
    # Confidences are scaled below 1, so that one sorted key serves every class.
    keys = dataset.labels + response / (1 + response.max())
    as_weak = (
        np.searchsorted(np.sort(keys), keys, side="right") - (np.cumsum(totals) - totals)[dataset.labels]
    )
    silence = (1 - response / np.median(agreeing)).clip(0) ** 4
    return _PRIOR * totals[dataset.labels] / as_weak * silence


def _distance_weight(iou: Floats) -> Floats:
    """Discount a detection that nearly agrees with its label, since models misplace boxes a little too."""
    return np.interp(iou, (0.45, _SAME_OBJECT_IOU), (1, 0.5))
