"""COCO's greedy matching of detections with boxes. It holds no table of IoUs, so crowds cost little."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.kernels.cpu.compiler import Array, kernel

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREAS = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all, small, medium and large
TRUE, FALSE, IGNORED = 1, 0, -1


class Detections(NamedTuple):
    """D detections in a dataset's images."""

    images: NDArray[np.int64]  # (D,)
    boxes: NDArray[np.float64]  # (D, 4) xyxy in the image's pixels
    scores: NDArray[np.float64]  # (D,)
    labels: NDArray[np.int64]  # (D,) the dataset's

    def take(self, rows: Array) -> "Detections":
        return Detections(self.images[rows], self.boxes[rows], self.scores[rows], self.labels[rows])

    def best(self, cap: int, *, of_each_class: bool) -> "Detections":
        """Return at most `cap` of each image, or of each class in it: image by image, the best first."""
        groups = (
            self.images * (self.labels.max(initial=0) + 1) + self.labels if of_each_class else self.images
        )
        order = np.lexsort([-self.scores, groups])
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return self.take(order[ranks < cap])


class Sweep(NamedTuple):
    """A dataset's boxes, each image's from left to right, so that those near a detection lie together."""

    rows: NDArray[np.int64]  # (G,) in the dataset
    boxes: NDArray[np.float64]
    lefts: NDArray[np.float64]
    labels: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @staticmethod
    def of(dataset: Dataset) -> "Sweep":
        rows = np.lexsort((dataset.boxes[:, 0], dataset.box_images))
        boxes = dataset.boxes[rows].astype(np.float64)
        return Sweep(rows, boxes, boxes[:, 0].copy(), dataset.labels[rows], dataset.offsets)


class Matches(NamedTuple):
    """The D detections that count, and what became of each."""

    detections: Detections
    states: NDArray[np.int8]  # (D, areas, IoU thresholds): TRUE, FALSE or IGNORED
    boxes: NDArray[np.int64]  # (D,) the row of the box that each finds at IoU 0.5, or -1


def match(dataset: Dataset, detections: Detections, cap: int) -> Matches:
    """Match the best `cap` detections of each image and class, as pycocotools does."""
    counted = detections.best(cap, of_each_class=True)
    states = np.empty((len(counted.scores), len(AREAS), len(IOU_THRESHOLDS)), np.int8)
    boxes = np.full(len(states), -1)
    crowds = dataset.crowd_boxes.astype(np.float64), dataset.crowd_labels, dataset.crowd_offsets
    _match(Sweep.of(dataset), *crowds, counted, states, boxes)
    return Matches(counted, states, boxes)


@kernel
def overlapping(sweep: Sweep, image: int, box: Array, least: float, places: Array, ious: Array) -> int:
    """Write the places in `sweep` and the IoUs of the boxes that reach `least` with `box`. Count them."""
    start, count = sweep.offsets[image], 0
    lefts = sweep.lefts[start : sweep.offsets[image + 1]]
    # A box that starts further to the left is too wide for that IoU, or does not touch.
    first = np.searchsorted(lefts, box[0] - (box[2] - box[0]) / least)
    for place in range(start + first, start + np.searchsorted(lefts, box[2])):
        other = sweep.boxes[place]
        shared = _intersection(box, other)
        iou = shared / (_area(box) + _area(other) - shared) if shared > 0 else 0.0
        if iou >= least:
            places[count], ious[count] = place, iou
            count += 1
    return count


@kernel
def _match(
    sweep: Sweep,
    crowds: Array,
    crowd_labels: Array,
    crowd_offsets: Array,
    detections: Detections,
    states: Array,
    found: Array,
) -> None:
    taken = np.zeros((len(sweep.rows), len(AREAS), len(IOU_THRESHOLDS)), np.bool_)
    places, ious = np.empty(len(sweep.rows), np.int64), np.empty(len(sweep.rows))
    for one in range(len(states)):
        image, box, label = detections.images[one], detections.boxes[one], detections.labels[one]
        count = overlapping(sweep, image, box, IOU_THRESHOLDS[0], places, ious)
        in_crowd = 0.0
        for crowd in range(crowd_offsets[image], crowd_offsets[image + 1]):
            shared = _intersection(box, crowds[crowd])
            if crowd_labels[crowd] == label and shared > 0:
                in_crowd = max(in_crowd, shared / _area(box))

        for size in range(len(AREAS)):
            low, high = AREAS[size, 0], AREAS[size, 1]
            for step, threshold in enumerate(IOU_THRESHOLDS):
                # A box of the size in question comes first, then the higher IoU, then the later box.
                choice, best = -1, (False, max(in_crowd, threshold), -1)
                for near in range(count):
                    place = places[near]
                    if (
                        sweep.labels[place] == label
                        and ious[near] >= threshold
                        and not taken[place, size, step]
                    ):
                        merit = low <= _area(sweep.boxes[place]) <= high, ious[near], sweep.rows[place]
                        if merit > best:
                            choice, best = place, merit
                if choice >= 0:
                    taken[choice, size, step] = True
                    if size == 0 and step == 0:
                        found[one] = sweep.rows[choice]
                excused = choice >= 0 or in_crowd >= threshold or not low <= _area(box) <= high
                states[one, size, step] = TRUE if best[0] else IGNORED if excused else FALSE


@kernel
def _area(box: Array) -> float:
    return float((box[2] - box[0]) * (box[3] - box[1]))


@kernel
def _intersection(one: Array, other: Array) -> float:
    width = min(one[2], other[2]) - max(one[0], other[0])
    height = min(one[3], other[3]) - max(one[1], other[1])
    return float(max(width, 0.0) * max(height, 0.0))
