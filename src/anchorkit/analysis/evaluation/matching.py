"""COCO's greedy matching of detections with the ground truth."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.ceiling import roomy_cap
from anchorkit.analysis.evaluation.ground_truth import (
    GroundTruth,
    SortedBoxes,
    area,
    intersection,
    overlapping,
)
from anchorkit.data import ANY_CLASS, Dataset
from anchorkit.detections import Detections
from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.tiling.plan import Tiling
from anchorkit.tiling.views import occupied_tiles

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all, small, medium, large
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
COCO_CAP = 100


class MatchedDetections(NamedTuple):
    """The D detections that count, and the result of matching each."""

    detections: Detections
    states: NDArray[np.int8]  # (D, area ranges, IoU thresholds): TRUE_POSITIVE, FALSE_POSITIVE or IGNORED
    boxes: NDArray[np.int64]  # (D,) the row of the box that each is matched with at IoU 0.5, or -1

    @property
    def states_at_50(self) -> NDArray[np.int8]:
        """(D,) the states at IoU 0.5, over boxes of all sizes."""
        return self.states[:, 0, 0]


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
    """Match the `cap` most confident detections of each image and class, as pycocotools does."""
    dataset = truth.dataset
    kept = detections.top(cap, per_class=True)
    columns = kept.images, kept.boxes, kept.labels
    regions = dataset.crowd_boxes.astype(np.float64), dataset.crowd_labels, dataset.crowd_offsets
    ignored_overlaps = _ignored_overlaps(truth.difficult, *regions, *columns)
    states, boxes = _match(truth.boxes, *columns, ignored_overlaps)
    return MatchedDetections(kept, states, boxes)


@kernel
def _ignored_overlaps(
    difficult: SortedBoxes,
    regions: Array,
    region_labels: Array,
    region_offsets: Array,
    images: Array,
    boxes: Array,
    labels: Array,
) -> Array:
    """Return each detection's (D,) largest overlap with something that is ignored for its class.

    That is the IoU with a difficult box, or the share of the detection's area inside an ignore region.
    """
    places = np.empty(len(difficult.rows), np.int64)
    ious = np.empty(len(difficult.rows))
    overlaps = np.zeros(len(images))
    for index, image in enumerate(images):
        box = boxes[index]
        for near in range(overlapping(difficult, image, box, IOU_THRESHOLDS[0], places, ious)):
            if difficult.labels[places[near]] == labels[index]:
                overlaps[index] = max(overlaps[index], ious[near])
        for region in range(region_offsets[image], region_offsets[image + 1]):
            shared = intersection(box, regions[region])
            if shared > 0 and region_labels[region] in (labels[index], ANY_CLASS):
                overlaps[index] = max(overlaps[index], shared / area(box))
    return overlaps


@kernel
def _match(
    truth: SortedBoxes, images: Array, boxes: Array, labels: Array, ignored_overlaps: Array
) -> tuple[Array, Array]:
    """Return the `states` and `boxes` of `MatchedDetections`. A class's best detections come first."""
    states = np.empty((len(images), len(AREA_RANGES), len(IOU_THRESHOLDS)), np.int8)
    matched_rows = np.full(len(images), -1)
    taken = np.zeros((len(truth.rows), len(AREA_RANGES), len(IOU_THRESHOLDS)), np.bool_)
    places = np.empty(len(truth.rows), np.int64)
    ious = np.empty(len(truth.rows))
    for index, image in enumerate(images):
        count = overlapping(truth, image, boxes[index], IOU_THRESHOLDS[0], places, ious)
        own_area = area(boxes[index])
        for size in range(len(AREA_RANGES)):
            low, high = AREA_RANGES[size, 0], AREA_RANGES[size, 1]
            for step, threshold in enumerate(IOU_THRESHOLDS):
                # A box within the area range comes first, then the higher IoU, and then the later box.
                choice = -1
                best = (False, max(ignored_overlaps[index], threshold), -1)
                for near in range(count):
                    place = places[near]
                    is_free = truth.labels[place] == labels[index] and not taken[place, size, step]
                    if is_free and ious[near] >= threshold:
                        merit = low <= truth.areas[place] <= high, ious[near], truth.rows[place]
                        if merit > best:
                            choice, best = place, merit
                if choice >= 0:
                    taken[choice, size, step] = True
                    if size == 0 and step == 0:
                        matched_rows[index] = truth.rows[choice]
                if best[0]:
                    states[index, size, step] = TRUE_POSITIVE
                elif choice >= 0 or ignored_overlaps[index] >= threshold or not low <= own_area <= high:
                    states[index, size, step] = IGNORED
                else:
                    states[index, size, step] = FALSE_POSITIVE
    return states, matched_rows
