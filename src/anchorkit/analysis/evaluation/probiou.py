"""The mAP that Ultralytics' validator gives oriented detections, which goes by ProbIoU and not by overlap."""

import numpy as np

from anchorkit.analysis.evaluation.matching import IOU_THRESHOLDS, claim_in_turn
from anchorkit.analysis.evaluation.pairs import MATCHING_IOU, BoxIndex, Floats, are_oriented
from anchorkit.analysis.evaluation.precision import RECALLS, ClassRanking
from anchorkit.data import Dataset
from anchorkit.detections import Detections
from anchorkit.geometry import oriented


def probiou_metrics(dataset: Dataset, detections: Detections) -> dict[str, float | None]:
    """Return "AP_probiou" and "AP50_probiou" from 0 to 1, or no keys unless both sides are oriented.

    As in Ultralytics, every detection counts, a difficult box is like any other, and no region is ignored.
    """
    if not are_oriented(dataset, detections):
        return {}
    if not len(dataset.boxes):
        return {"AP_probiou": None, "AP50_probiou": None}
    ranking = ClassRanking.of(dataset, detections)
    ranked = detections[ranking.rows]
    pairs = BoxIndex(dataset).overlapping(ranked, MATCHING_IOU, oriented.probiou)
    pairs = pairs.select(pairs.same_class(ranked, dataset))
    pairs = pairs.select(np.lexsort([pairs.boxes, -pairs.ious, pairs.detections]))

    box_counts = np.bincount(dataset.labels)[ranking.classes]
    table = np.zeros((len(box_counts), len(IOU_THRESHOLDS)))
    for step, threshold in enumerate(IOU_THRESHOLDS):
        is_true = np.zeros(len(ranked), bool)
        is_true[claim_in_turn(pairs.select(pairs.ious >= threshold), len(dataset.boxes)).detections] = True
        for label, in_class in enumerate(np.split(is_true, ranking.offsets[1:-1])):
            if in_class.any():
                found = np.cumsum(in_class)
                precision = found / np.arange(1, len(found) + 1)
                table[label, step] = _area_by_trapezoids(found / box_counts[label], precision)
    return {"AP_probiou": float(table.mean()), "AP50_probiou": float(table[:, 0].mean())}


def _area_by_trapezoids(recall: Floats, precision: Floats) -> float:
    """Integrate a curve that starts at a precision of 1 and drops to 0 at its last recall.

    The drop costs half of the last step, so that perfect detections score 0.995.
    """
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    heights = np.interp(RECALLS, np.append(0, recall), np.append(1, envelope))
    heights[recall[-1] <= RECALLS] = 0
    return float(np.trapezoid(heights, RECALLS))
