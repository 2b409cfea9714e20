"""The confidence interval of a difference in AP, by a paired bootstrap over images."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import FALSE_POSITIVE, TRUE_POSITIVE, MatchedDetections
from anchorkit.analysis.evaluation.precision import RECALLS, ClassRanking
from anchorkit.data import Dataset
from anchorkit.kernels.cpu.compiler import Array, kernel

_MOST_DRAWS, _FEWEST_DRAWS = 1000, 200
_DETECTION_BUDGET = 10**8  # Large inputs get fewer draws, to visit about this many detections in all.


class _RankedStates(NamedTuple):
    """Detections in the order of a `ClassRanking`, and their K distinct precision-recall curves.

    A class with few detections has the same states at most IoU thresholds, so each curve is listed once.
    """

    states: NDArray[np.int8]  # (D, T)
    images: NDArray[np.int64]  # (D,)
    offsets: NDArray[np.int64]  # (C + 1,)
    curves: NDArray[np.int64]  # (K, 3): a class, an IoU threshold, and the count of thresholds that equal it


def ap_difference_interval(
    dataset: Dataset, own: MatchedDetections, other: MatchedDetections
) -> tuple[float, float]:
    """Return the 95% confidence interval of `own`'s AP minus `other`'s. Both get the same images."""
    own_ranked, other_ranked = _ranked(dataset, own), _ranked(dataset, other)
    _, box_classes = np.unique(dataset.labels, return_inverse=True)
    detections = len(own.detections) + len(other.detections)
    draws = np.clip(_DETECTION_BUDGET // (detections + 1), _FEWEST_DRAWS, _MOST_DRAWS)
    random = np.random.default_rng(0)
    differences: list[float] = []
    while len(differences) < draws:
        repeats = np.bincount(random.integers(len(dataset), size=len(dataset)), minlength=len(dataset))
        box_counts = np.bincount(box_classes, repeats[dataset.box_images])
        if box_counts.any():
            own_ap = _resampled_ap(own_ranked, repeats, box_counts)
            differences.append(own_ap - _resampled_ap(other_ranked, repeats, box_counts))
    low, high = np.percentile(differences, (2.5, 97.5))
    return float(low), float(high)


def _ranked(dataset: Dataset, matched: MatchedDetections) -> _RankedStates:
    ranking = ClassRanking.of(dataset, matched.detections)
    states = np.ascontiguousarray(matched.states[0][:, ranking.rows].T)

    def any_in_class(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        totals = np.pad(np.cumsum(flags, axis=0), [(1, 0), (0, 0)])
        return np.asarray(np.diff(totals[ranking.offsets], axis=0) > 0)

    is_new = np.pad(any_in_class(states[:, 1:] != states[:, :-1]), [(0, 0), (1, 0)], constant_values=True)
    lengths = np.diff(np.flatnonzero(is_new), append=is_new.size)
    curves = np.column_stack([*np.nonzero(is_new), lengths])[any_in_class(states == TRUE_POSITIVE)[is_new]]
    return _RankedStates(states, matched.detections.images[ranking.rows], ranking.offsets, curves)


@kernel
def _resampled_ap(ranked: _RankedStates, repeats: Array, box_counts: Array) -> float:
    """Return mAP50-95 when each image is repeated as often as the (N,) `repeats` say.

    It sums the steps of each precision-recall curve, and so never fills in 101 points for every class.
    """
    states, images, offsets, curves = ranked
    precisions = np.empty(len(images))
    levels = np.empty(len(images), np.int64)
    total = 0.0
    for curve in range(len(curves)):
        label, step = curves[curve, 0], curves[curve, 1]
        true = false = 0.0
        count = 0
        for index in range(offsets[label], offsets[label + 1]):
            weight = repeats[images[index]]
            if states[index, step] == FALSE_POSITIVE:
                false += weight
            elif states[index, step] == TRUE_POSITIVE and weight:
                true += weight
                precisions[count] = true / (true + false)
                levels[count] = _recall_level(true / box_counts[label])
                count += 1
        best = 0.0
        for index in range(count - 1, -1, -1):
            best = max(best, precisions[index])
            total += curves[curve, 2] * best * (levels[index] - (levels[index - 1] if index else -1))
    return float(total / (np.count_nonzero(box_counts) * states.shape[1] * len(RECALLS)))


@kernel
def _recall_level(recall: float) -> int:
    """Return the index of the last of `RECALLS` that `recall` reaches, rounding as pycocotools does."""
    level = min(int(recall * (len(RECALLS) - 1) + 0.5), len(RECALLS) - 1)
    return level if RECALLS[level] <= recall else level - 1
