"""The reason why each box is undetected, and the kind of each false positive."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.ground_truth import GroundTruth, SortedBoxes, overlapping
from anchorkit.analysis.evaluation.matching import FALSE_POSITIVE, MatchedDetections, match
from anchorkit.detections import Detections
from anchorkit.kernels.cpu.compiler import Array, kernel

MATCHING_IOU, NEARBY_IOU = 0.5, 0.1  # as in TIDE
_NOISE_CONFIDENCE = 0.01  # An image that is filled up with detections below this had room to spare.

REASONS = {
    "low-score": "the detection is right, but its confidence is below the threshold",
    "wrong-class": "a detection is in the right place, but has another class",
    "misplaced": "a detection has the right class, but an IoU of only 0.1 to 0.5",
    "merged": "one detection covers two close objects, and was matched with the other",
    "capped": "the image reached its limit on detections with confident ones",
    "nothing": "there is no detection at any confidence",
}
KINDS = {
    "duplicate": "a more confident detection has matched the same box",
    "wrong-class": "it lies on a box of another class",
    "misplaced": "it lies near a box of its class, with an IoU of 0.1 to 0.5",
    "background": "no labelled box explains it",
}
OUTCOMES = ("found", *REASONS)
DETECTION_KINDS = ("", *KINDS)
FOUND, LOW_SCORE, WRONG_CLASS, MISPLACED, MERGED, CAPPED, NOTHING = range(len(OUTCOMES))
_IS_DUPLICATE, _IS_WRONG_CLASS, _IS_MISPLACED, _IS_BACKGROUND = range(1, len(DETECTION_KINDS))


class Explanation(NamedTuple):
    """What became of each of G boxes and D detections."""

    outcomes: NDArray[np.int8]  # (G,) indices into `OUTCOMES`
    nearest: NDArray[np.int64]  # (G,) the detection that decided each outcome, or -1
    kinds: NDArray[np.int8]  # (D,) indices into `DETECTION_KINDS`, whatever the confidence
    targets: NDArray[np.int64]  # (D,) the box that each false positive lies on or near, or -1


def explain(
    truth: GroundTruth,
    matched: MatchedDetections,
    threshold: float,
    uncapped: Detections,
    cutoffs: NDArray[np.float64],
) -> Explanation:
    """Give each box an outcome, and each false positive a kind.

    Args:
        threshold: the confidence that a detection needs.
        uncapped: the detections before the evaluation's cap was applied.
        cutoffs: (N,) the confidence at which the source's own limit cut each image off, or -inf.
    """
    detections = matched.detections
    # What a limit cut off was less confident than what it kept, so it matters only if that is confident.
    may_be_capped = cutoffs >= max(threshold, _NOISE_CONFIDENCE)
    outcomes = np.where(may_be_capped[truth.dataset.box_images], CAPPED, NOTHING).astype(np.int8)
    result = Explanation(
        outcomes, np.full(len(outcomes), -1), np.zeros(len(detections), np.int8), np.full(len(detections), -1)
    )
    columns = detections.images, detections.boxes, detections.labels
    is_false = matched.states_at_50 == FALSE_POSITIVE
    is_confident = detections.scores >= threshold
    _explain_errors(truth.boxes, *columns, is_confident, is_false, result)

    confident = uncapped[uncapped.scores >= threshold]
    if len(confident) > is_confident.sum():
        rows = match(truth, confident, len(confident)).boxes
        outcomes[rows[rows >= 0]] = CAPPED
    true = np.flatnonzero(matched.boxes >= 0)
    outcomes[matched.boxes[true]] = np.where(is_confident[true], FOUND, LOW_SCORE)
    result.nearest[matched.boxes[true]] = true
    return result


@kernel
def _explain_errors(
    truth: SortedBoxes,
    images: Array,
    boxes: Array,
    labels: Array,
    is_confident: Array,
    is_false: Array,
    result: Explanation,
) -> None:
    """Write each false positive's kind, and for each box the reason that its nearest detection implies."""
    places = np.empty(len(truth.rows), np.int64)
    ious = np.empty(len(truth.rows))
    best_claims = np.zeros(len(truth.rows))
    for index, label in enumerate(labels):
        count = overlapping(truth, images[index], boxes[index], NEARBY_IOU, places, ious)
        if is_false[index]:
            result.kinds[index], result.targets[index] = _kind(truth, label, places[:count], ious[:count])
        # A detection that another box accounts for is not an attempt at this one, unless it fits both.
        is_unclaimed = is_false[index] and result.kinds[index] != _IS_DUPLICATE
        for near in range(count):
            row = truth.rows[places[near]]
            same_class = truth.labels[places[near]] == label
            in_place = ious[near] >= MATCHING_IOU
            is_attempt = (same_class and in_place) or (is_unclaimed and (same_class or in_place))
            claim = ious[near] + is_confident[index]
            if is_attempt and claim > best_claims[row]:
                best_claims[row] = claim
                result.nearest[row] = index
                if same_class:
                    result.outcomes[row] = MERGED if in_place else MISPLACED
                else:
                    result.outcomes[row] = WRONG_CLASS


@kernel
def _kind(truth: SortedBoxes, label: int, places: Array, ious: Array) -> tuple[int, int]:
    """Return a false positive's kind and the row of its box. The tests are in TIDE's order."""
    same_class = (0.0, -1)
    other_class = (0.0, -1)
    for near, place in enumerate(places):
        candidate = ious[near], truth.rows[place]
        if truth.labels[place] == label:
            same_class = candidate if candidate > same_class else same_class  # Numba's max takes no tuples.
        else:
            other_class = candidate if candidate > other_class else other_class
    if NEARBY_IOU <= same_class[0] < MATCHING_IOU:
        return _IS_MISPLACED, same_class[1]
    if other_class[0] >= MATCHING_IOU:
        return _IS_WRONG_CLASS, other_class[1]
    if same_class[0]:
        return _IS_DUPLICATE, same_class[1]
    return _IS_BACKGROUND, other_class[1]
