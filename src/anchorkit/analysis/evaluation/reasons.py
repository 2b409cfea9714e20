"""The reason why each box is undetected, and the kind of each false positive."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import FALSE_POSITIVE, MatchedDetections, match
from anchorkit.analysis.evaluation.pairs import (
    MATCHING_IOU,
    Floats,
    Pairs,
    are_oriented,
    strongest,
    upright_iou,
)
from anchorkit.detections import Detections
from anchorkit.geometry import oriented

_NOISE_CONFIDENCE = 0.01  # An image that is filled up with detections below this had room to spare.

REASONS = {
    "low-score": "the detection is right, but its confidence is below the threshold",
    "wrong-class": "a detection is in the right place, but has another class",
    "misplaced": "a detection has the right class, but an IoU of only 0.1 to 0.5",
    "wrong-angle": "a detection has the right class, and would match if it had the box's angle",
    "merged": "one detection covers two close objects, and was matched with the other",
    "capped": "the image reached its limit on detections with confident ones",
    "nothing": "there is no detection at any confidence",
}
KINDS = {
    "duplicate": "a more confident detection has matched the same box",
    "wrong-class": "it lies on a box of another class",
    "misplaced": "it lies near a box of its class, with an IoU of 0.1 to 0.5",
    "wrong-angle": "it would match a box of its class if it had that box's angle",
    "background": "no labelled box explains it",
}
OUTCOMES = ("found", *REASONS)
DETECTION_KINDS = ("", *KINDS)
FOUND, LOW_SCORE, WRONG_CLASS, MISPLACED, WRONG_ANGLE, MERGED, CAPPED, NOTHING = range(len(OUTCOMES))
_IS_DUPLICATE, _IS_WRONG_CLASS, _IS_MISPLACED, _IS_WRONG_ANGLE, _IS_BACKGROUND = range(
    1, len(DETECTION_KINDS)
)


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
    kinds, targets = _false_positives(truth, matched)
    is_confident = detections.scores >= threshold

    # Each box takes the reason that its best attempt implies. A confident attempt beats every other.
    attempts, reasons = _attempts(truth, matched, kinds, targets)
    claims = attempts.ious + is_confident[attempts.detections]
    _, best = strongest(attempts.boxes, claims, np.arange(len(claims)), len(outcomes))
    outcomes[best >= 0] = reasons[best[best >= 0]]
    nearest = np.append(attempts.detections, -1)[best]

    if np.count_nonzero(uncapped.scores >= threshold) > is_confident.sum():
        confident = uncapped[uncapped.scores >= threshold]
        rows = match(truth, confident, len(confident)).boxes
        outcomes[rows[rows >= 0]] = CAPPED
    true = np.flatnonzero(matched.boxes >= 0)
    outcomes[matched.boxes[true]] = np.where(is_confident[true], FOUND, LOW_SCORE)
    nearest[matched.boxes[true]] = true
    return Explanation(outcomes, nearest, kinds, targets)


def _false_positives(
    truth: GroundTruth, matched: MatchedDetections
) -> tuple[NDArray[np.int8], NDArray[np.int64]]:
    """Return the `kinds` and `targets` of `Explanation`. The tests are in TIDE's order."""
    detections, dataset = matched.detections, truth.dataset
    is_false = matched.states_at_50 == FALSE_POSITIVE
    nearby = matched.nearby.select(is_false[matched.nearby.detections])
    same_class = nearby.same_class(detections, dataset)
    own_iou, own_box = _best_boxes(nearby.select(same_class), len(detections))
    other_iou, other_box = _best_boxes(nearby.select(~same_class), len(detections))
    tests = [~is_false, (own_box >= 0) & (own_iou < MATCHING_IOU), other_iou >= MATCHING_IOU, own_box >= 0]
    kinds = np.select(tests, [0, _IS_MISPLACED, _IS_WRONG_CLASS, _IS_DUPLICATE], _IS_BACKGROUND).astype(
        np.int8
    )
    targets = np.where((kinds == _IS_MISPLACED) | (kinds == _IS_DUPLICATE), own_box, other_box)

    if are_oriented(dataset, detections):
        # A thin box that lies across its label has almost no IoU with it, so it would pass for background.
        rows = np.flatnonzero((kinds == _IS_MISPLACED) | (kinds == _IS_BACKGROUND))
        astray = detections[rows]
        turned = truth.boxes.overlapping(astray, MATCHING_IOU, _iou_when_turned)
        _, boxes = _best_boxes(turned.select(turned.same_class(astray, dataset)), len(rows))
        kinds[rows[boxes >= 0]] = _IS_WRONG_ANGLE
        targets[rows[boxes >= 0]] = boxes[boxes >= 0]
    return kinds, targets


def _attempts(
    truth: GroundTruth, matched: MatchedDetections, kinds: NDArray[np.int8], targets: NDArray[np.int64]
) -> tuple[Pairs, NDArray[np.int64]]:
    """Return the pairs in which the detection is an attempt at the box, and the reason that each implies."""
    nearby = matched.nearby
    same_class = nearby.same_class(matched.detections, truth.dataset)
    in_place = nearby.ious >= MATCHING_IOU
    # A detection that another box accounts for is not an attempt at this one, unless it fits both.
    is_unclaimed = np.isin(kinds, (_IS_WRONG_CLASS, _IS_MISPLACED, _IS_BACKGROUND))[nearby.detections]
    is_attempt = (same_class & in_place) | (is_unclaimed & (same_class | in_place))
    reasons = np.select([~same_class, in_place], [WRONG_CLASS, MERGED], MISPLACED)[is_attempt]

    # A wrong angle ranks above any misplaced detection, and below any that is in place.
    rows = np.flatnonzero(kinds == _IS_WRONG_ANGLE)
    turned = Pairs(rows, targets[rows], np.full(len(rows), MATCHING_IOU))
    attempts = Pairs.concatenate([nearby.select(is_attempt), turned])
    return attempts, np.append(reasons, np.full(len(rows), WRONG_ANGLE))


def _best_boxes(pairs: Pairs, count: int) -> tuple[Floats, NDArray[np.int64]]:
    """Return the (count,) highest IoU of each detection and the last box that has it, or else 0 and -1."""
    ious, negated = strongest(pairs.detections, pairs.ious, -pairs.boxes, count)
    return ious, np.where(ious > 0, -negated, -1)


def _iou_when_turned(detected: Floats, labelled: Floats) -> Floats:
    """Return the (n,) IoU of (n, 5) boxes, if each detection's longer side lay along its label's."""
    detected, labelled = oriented.regularized(detected), oriented.regularized(labelled)
    x, y = (detected[:, :2] - labelled[:, :2]).T
    cos, sin = np.cos(labelled[:, 4]), np.sin(labelled[:, 4])
    centres = np.column_stack([x * cos + y * sin, y * cos - x * sin])  # in the label's own frame
    return upright_iou(
        np.hstack([centres - detected[:, 2:4] / 2, centres + detected[:, 2:4] / 2]),
        np.hstack([-labelled[:, 2:4] / 2, labelled[:, 2:4] / 2]),
    )
