"""Why each box went undetected, and what is wrong with each false detection."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import FALSE, Detections, Matches, Sweep, overlapping
from anchorkit.data import Dataset
from anchorkit.kernels.cpu.compiler import Array, kernel

IN_PLACE, NEARBY = 0.5, 0.1  # IoUs, as in TIDE

REASONS = {
    "low-score": "a detection is right, but scores under the threshold",
    "wrong-class": "a detection is in place, with another class",
    "misplaced": "a detection has the class, but overlaps too little: an IoU from 0.1 to 0.5",
    "merged": "its detection went to a neighbour: one box was left for two objects",
    "capped": "there is no detection, and the image has as many as it may",
    "nothing": "there is no detection, however low the score",
}
KINDS = {
    "duplicate": "a better detection has found the same box",
    "wrong-class": "it is in place on a box of another class",
    "misplaced": "it is near a box of its class, at an IoU from 0.1 to 0.5",
    "background": "no labelled box explains it",
}
OUTCOMES, DETECTION_KINDS = ("found", *REASONS), ("", *KINDS)
FOUND, LOW_SCORE, WRONG_CLASS, MISPLACED, MERGED, CAPPED, NOTHING = range(len(OUTCOMES))
# The two kinds between these have the codes of the boxes' reasons.
_DUPLICATE, _BACKGROUND = map(DETECTION_KINDS.index, ("duplicate", "background"))


class Explanation(NamedTuple):
    outcomes: NDArray[np.int8]  # (G,) codes of `OUTCOMES`
    nearest: NDArray[np.int64]  # (G,) the detection that decided each, or -1
    kinds: NDArray[np.int8]  # (D,) codes of `DETECTION_KINDS`, whatever the score
    targets: NDArray[np.int64]  # (D,) the box that each false detection is on or near, or -1


def explain(dataset: Dataset, matches: Matches, threshold: float, full: NDArray[np.bool_]) -> Explanation:
    """`full` is (N,): whether each image has as many detections as the cap allows."""
    detections, true = matches.detections, np.flatnonzero(matches.boxes >= 0)
    outcomes = np.where(full[dataset.box_images], CAPPED, NOTHING).astype(np.int8)
    count = len(matches.boxes)
    result = Explanation(outcomes, np.full(len(outcomes), -1), np.zeros(count, np.int8), np.full(count, -1))
    _explain(Sweep.of(dataset), detections, matches.states[:, 0, 0] == FALSE, float(threshold), result)
    outcomes[matches.boxes[true]] = np.where(detections.scores[true] >= threshold, FOUND, LOW_SCORE)
    result.nearest[matches.boxes[true]] = true
    return result


@kernel
def _explain(
    sweep: Sweep, detections: Detections, is_false: Array, threshold: float, result: Explanation
) -> None:
    places, ious = np.empty(len(sweep.rows), np.int64), np.empty(len(sweep.rows))
    claims = np.zeros(len(sweep.rows))
    for one in range(len(is_false)):
        label = detections.labels[one]
        count = overlapping(sweep, detections.images[one], detections.boxes[one], NEARBY, places, ious)
        if is_false[one]:
            result.kinds[one], result.targets[one] = _kind(sweep, label, places[:count], ious[:count])
        # A detection that is accounted for by another box is no attempt at this one.
        is_stray = is_false[one] and result.kinds[one] != _DUPLICATE
        for near in range(count):
            row, same, in_place = (
                sweep.rows[places[near]],
                sweep.labels[places[near]] == label,
                ious[near] >= IN_PLACE,
            )
            claim = ious[near] + (detections.scores[one] >= threshold)
            if claim > claims[row] and ((same and in_place) or (is_stray and (same or in_place))):
                claims[row], result.nearest[row] = claim, one
                result.outcomes[row] = WRONG_CLASS if not same else MERGED if in_place else MISPLACED


@kernel
def _kind(sweep: Sweep, label: int, places: Array, ious: Array) -> tuple[int, int]:
    """Return a false detection's kind and box. The tests are in TIDE's order."""
    own, other = (0.0, -1), (0.0, -1)
    for near, place in enumerate(places):
        this = ious[near], sweep.rows[place]
        if sweep.labels[place] == label:
            own = this if this > own else own  # Numba's max takes no tuples.
        else:
            other = this if this > other else other
    if NEARBY <= own[0] < IN_PLACE:
        return MISPLACED, own[1]
    if other[0] >= IN_PLACE:
        return WRONG_CLASS, other[1]
    return (_DUPLICATE, own[1]) if own[0] else (_BACKGROUND, other[1])


@kernel
def boxes_under(sweep: Sweep, images: Array, boxes: Array) -> Array:
    """Return the (n,) row of the labelled box that each of (n, 4) is in place on, of any class, or -1."""
    places, ious = np.empty(len(sweep.rows), np.int64), np.empty(len(sweep.rows))
    rows = np.full(len(images), -1)
    for one in range(len(images)):
        count = overlapping(sweep, images[one], boxes[one], IN_PLACE, places, ious) if images[one] >= 0 else 0
        if count:
            rows[one] = sweep.rows[places[ious[:count].argmax()]]
    return rows
