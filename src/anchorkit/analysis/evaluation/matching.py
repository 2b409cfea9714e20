"""COCO's greedy matching of detections with the ground truth."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.pairs import (
    MATCHING_IOU,
    Pairs,
    are_oriented,
    areas,
    compared_boxes,
    region_shares,
)
from anchorkit.data import Dataset
from anchorkit.detections import Detections
from anchorkit.tiling.plan import Tiling
from anchorkit.tiling.views import occupied_tiles

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all, small, medium, large
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
COCO_CAP = 100


class MatchedDetections(NamedTuple):
    """The D detections that count, and the result of matching each."""

    detections: Detections
    states: NDArray[np.int8]  # (area ranges, IoU thresholds, D): TRUE_POSITIVE, FALSE_POSITIVE or IGNORED
    boxes: NDArray[np.int64]  # (D,) the row of the box that each is matched with at IoU 0.5, or -1
    box_areas: NDArray[np.float64]  # (G,) the areas that decide between small, medium and large
    nearby: Pairs  # every box, of any class, with which a detection has an IoU of at least 0.1

    @property
    def states_at_50(self) -> NDArray[np.int8]:
        """(D,) the states at IoU 0.5, over boxes of all sizes."""
        return self.states[0, 0]


def roomy_cap(boxes: int) -> int:
    """Return the first of 100, 300, 1,000, 3,000 and so on that holds this many."""
    return int(next(cap for power in range(2, 12) for cap in (10**power, 3 * 10**power) if cap >= boxes))


def detection_cap(dataset: Dataset, at_least: int | None = None) -> int:
    """Return the default limit on detections per image: one that holds the dataset's most crowded image.

    That is `at_least`, or COCO's 100, if it is enough. Otherwise it is 300, 1,000, 3,000 and so on.
    """
    usual = at_least or COCO_CAP
    most = int(np.diff(dataset.offsets).max(initial=0))
    return usual if most <= usual else roomy_cap(most)


def evaluation_caps(
    dataset: Dataset, tiling: Tiling | None, given: int | None, usual: int | None = None
) -> tuple[int, int | None]:
    """Return the most detections that an image may give when AP is measured, and the most that a tile may.

    Unless a cap is `given`, each tile has its own `detection_cap`, so that an image's grows with its tiles.
    """
    if given or tiling is None:
        return given or detection_cap(dataset, usual), None
    per_tile = detection_cap(occupied_tiles(dataset, tiling), usual)
    return per_tile * int(tiling.passes(dataset.image_sizes).max(initial=1)), per_tile


def match(truth: GroundTruth, detections: Detections, cap: int) -> MatchedDetections:
    """Match the `cap` most confident detections of each image and class, as pycocotools does.

    The IoU is that of the oriented boxes if both sides have them, and otherwise that of the enclosing ones.
    """
    dataset = truth.dataset
    kept = detections.top(cap, per_class=True)
    nearby = truth.boxes.overlapping(kept)
    pairs = nearby.select((nearby.ious >= MATCHING_IOU) & nearby.same_class(kept, dataset))
    # A detection prefers a box within the area range, then the higher IoU, and then the later box.
    pairs = pairs.select(np.lexsort([-pairs.boxes, -pairs.ious, pairs.detections]))
    ignored_overlaps = _ignored_overlaps(truth, kept)
    excused = np.flatnonzero(ignored_overlaps >= MATCHING_IOU)
    detected, labelled = compared_boxes(dataset, kept)
    own_areas = areas(detected)
    box_areas = areas(labelled) if are_oriented(dataset, kept) else dataset.areas

    states = np.empty((len(AREA_RANGES), len(IOU_THRESHOLDS), len(kept)), np.int8)
    matched_boxes = np.full(len(kept), -1)
    for size, (low, high) in enumerate(AREA_RANGES):
        in_range = (box_areas >= low) & (box_areas <= high)
        # A box outside the range is ignored too, so it competes by IoU with the other things that are.
        wishes = pairs.select(in_range[pairs.boxes] | (pairs.ious >= ignored_overlaps[pairs.detections]))
        wishes = wishes.select(np.argsort(2 * wishes.detections + ~in_range[wishes.boxes], kind="stable"))
        states[size] = np.where((own_areas >= low) & (own_areas <= high), FALSE_POSITIVE, IGNORED).astype(
            np.int8
        )
        for step, threshold in enumerate(IOU_THRESHOLDS):
            wishes = wishes.select(np.flatnonzero(wishes.ious >= threshold))
            claims = claim_in_turn(wishes, len(in_range))
            states[size, step, excused[ignored_overlaps[excused] >= threshold]] = IGNORED
            states[size, step, claims.detections] = np.where(in_range[claims.boxes], TRUE_POSITIVE, IGNORED)
            if size == 0 and step == 0:
                matched_boxes[claims.detections] = claims.boxes
    return MatchedDetections(kept, states, matched_boxes, box_areas, nearby)


def claim_in_turn(wishes: Pairs, box_count: int) -> Pairs:
    """Return the pairs that result when each detection in turn takes the first free box that it wishes for.

    All detections ask at once. A box keeps the earliest, and those that it turns away ask for their next
    wish. This deferred acceptance ends as taking turns would, and looks at each wish at most once.

    Args:
        wishes: ordered by the detections' turns, and then by their preference.
    """
    nobody = len(wishes.boxes)
    holders = np.full(box_count, nobody)
    is_first_wish = np.diff(wishes.detections, prepend=-1, append=-1) != 0
    asking = np.flatnonzero(is_first_wish[:-1])
    while len(asking):
        boxes = wishes.boxes[asking]
        before = holders[boxes]
        np.minimum.at(holders, boxes, asking)
        accepted = holders[boxes] == asking
        next_wishes = np.append(asking[~accepted], before[accepted & (before != nobody)]) + 1
        asking = next_wishes[~is_first_wish[next_wishes]]
    return wishes.select(holders[holders != nobody])


def _ignored_overlaps(truth: GroundTruth, detections: Detections) -> NDArray[np.float64]:
    """Return each detection's (D,) largest overlap with something that is ignored for its class.

    That is the IoU with a difficult box, or the share of the detection's area inside an ignore region.
    """
    overlaps = region_shares(truth.dataset, detections)
    pairs = truth.difficult.overlapping(detections, MATCHING_IOU)
    pairs = pairs.select(pairs.same_class(detections, truth.difficult.dataset))
    np.maximum.at(overlaps, pairs.detections, pairs.ious)
    return overlaps
