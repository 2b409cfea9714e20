"""A dataset's boxes, arranged so that those near a detection are found without a table of IoUs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.kernels.cpu.compiler import Array, kernel


class SortedBoxes(NamedTuple):
    """G boxes, image by image, and within each image from left to right."""

    rows: NDArray[np.int64]  # (G,) each box's row in the dataset
    boxes: NDArray[np.float64]  # (G, 4) xyxy
    lefts: NDArray[np.float64]  # (G,)
    labels: NDArray[np.int64]  # (G,)
    areas: NDArray[np.float64]  # (G,) the areas that decide between small, medium and large
    offsets: NDArray[np.int64]  # (N + 1,)

    @staticmethod
    def of(dataset: Dataset) -> "SortedBoxes":
        """Sort all the boxes of a dataset."""
        rows = np.lexsort((dataset.boxes[:, 0], dataset.box_images))
        boxes = dataset.boxes[rows].astype(np.float64)
        lefts = boxes[:, 0].copy()
        return SortedBoxes(rows, boxes, lefts, dataset.labels[rows], dataset.areas[rows], dataset.offsets)


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """What detections are matched with.

    Attributes:
        dataset: the boxes that a model is asked to detect, which excludes the difficult ones.
        boxes: those boxes, sorted.
        difficult: the boxes that VOC or DOTA marks as difficult. They count neither for nor against a model.
    """

    dataset: Dataset
    boxes: SortedBoxes
    difficult: SortedBoxes

    @staticmethod
    def of(dataset: Dataset) -> "GroundTruth":
        """Set a dataset's difficult boxes apart, and sort both kinds."""
        scored = dataset.with_boxes(~dataset.difficult)
        difficult = dataset.with_boxes(dataset.difficult)
        return GroundTruth(scored, SortedBoxes.of(scored), SortedBoxes.of(difficult))


@kernel
def overlapping(truth: SortedBoxes, image: int, box: Array, least: float, places: Array, ious: Array) -> int:
    """Count an image's boxes whose IoU with `box` is at least `least`.

    Their positions in `truth` and their IoUs are written to the start of `places` and `ious`.
    """
    start = truth.offsets[image]
    lefts = truth.lefts[start : truth.offsets[image + 1]]
    # A box that starts further to the left is too wide for that IoU, or does not touch.
    first = np.searchsorted(lefts, box[0] - (box[2] - box[0]) / least)
    count = 0
    for place in range(start + first, start + np.searchsorted(lefts, box[2])):
        other = truth.boxes[place]
        shared = intersection(box, other)
        iou = shared / (area(box) + area(other) - shared) if shared > 0 else 0.0
        if iou >= least:
            places[count] = place
            ious[count] = iou
            count += 1
    return count


@kernel
def best_overlaps(truth: SortedBoxes, images: Array, boxes: Array, least: float) -> tuple[Array, Array]:
    """Return the (n,) row and IoU of the box, of any class, that each of (n, 4) `boxes` overlaps most.

    They are -1 and 0 where no IoU reaches `least`, and where the (n,) image is -1.
    """
    places = np.empty(len(truth.rows), np.int64)
    ious = np.empty(len(truth.rows))
    rows = np.full(len(images), -1)
    highest = np.zeros(len(images))
    for index in range(len(images)):
        if images[index] < 0:
            continue
        count = overlapping(truth, images[index], boxes[index], least, places, ious)
        if count:
            best = ious[:count].argmax()
            rows[index] = truth.rows[places[best]]
            highest[index] = ious[best]
    return rows, highest


@kernel
def area(box: Array) -> float:
    """Return the area of an xyxy box."""
    return float((box[2] - box[0]) * (box[3] - box[1]))


@kernel
def intersection(box: Array, other: Array) -> float:
    """Return the area that two xyxy boxes share."""
    width = min(box[2], other[2]) - max(box[0], other[0])
    height = min(box[3], other[3]) - max(box[1], other[1])
    return float(max(width, 0.0) * max(height, 0.0))
