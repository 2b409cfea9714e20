"""The pairs of a detection and a labelled box that overlap, found without a table of all their IoUs."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import ANY_CLASS, Dataset
from anchorkit.detections import Detections
from anchorkit.geometry import oriented

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Measure = Callable[[Floats, Floats], Floats]
"""Gives the (n,) overlaps of n detected boxes with n labelled ones."""

MATCHING_IOU, NEARBY_IOU = 0.5, 0.1  # as in TIDE
_CANDIDATES_AT_ONCE = 2**15  # The temporaries then stay in the cache.
_FARTHEST = 2**30  # pixels


class Pairs(NamedTuple):
    """P pairs, in the order of their detections."""

    detections: Indices  # (P,) rows of the detections
    boxes: Indices  # (P,) rows of the dataset
    ious: Floats  # (P,)

    def select(self, rows: NDArray[Any]) -> "Pairs":
        """Return the pairs that a mask or an array of indices selects."""
        return Pairs(self.detections[rows], self.boxes[rows], self.ious[rows])

    def same_class(self, detections: Detections, dataset: Dataset) -> NDArray[np.bool_]:
        """Return (P,) whether each detection has the class of its box."""
        return np.asarray(detections.labels[self.detections] == dataset.labels[self.boxes])

    @staticmethod
    def concatenate(parts: "list[Pairs]") -> "Pairs":
        """Join any number of parts in order."""
        empty = Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
        return Pairs(*map(np.concatenate, zip(empty, *parts, strict=True)))


def are_oriented(dataset: Dataset, detections: Detections) -> bool:
    """Tell whether both sides have angles. If only one has, its enclosing boxes are compared."""
    return dataset.oriented_boxes is not None and detections.oriented_boxes is not None


def compared_boxes(dataset: Dataset, detections: Detections) -> tuple[Floats, Floats]:
    """Return the detected and the labelled boxes: with five columns if `are_oriented`, and else with four."""
    if dataset.oriented_boxes is None or detections.oriented_boxes is None:
        return detections.boxes, dataset.boxes.astype(np.float64)
    return detections.oriented_boxes, dataset.oriented_boxes.astype(np.float64)


class BoxIndex:
    """A dataset's boxes, sorted by image and from left to right, so that neighbours form a run."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        bounds = dataset.boxes.astype(np.float64)
        if dataset.oriented_boxes is not None:
            # The rectangle that is fitted to a skewed label reaches beyond the label's own upright box.
            enclosing = oriented.enclosing(dataset.oriented_boxes)
            bounds = np.hstack([np.minimum(bounds, enclosing)[:, :2], np.maximum(bounds, enclosing)[:, 2:]])
        self._rows = np.argsort(_positions(dataset.box_images, bounds[:, 0]), kind="stable")
        lefts, self._tops, rights, self._bottoms = bounds[self._rows].T.copy()
        self._lefts = _positions(dataset.box_images, lefts)
        self._farthest_rights = np.maximum.accumulate(_positions(dataset.box_images, rights))

    def overlapping(
        self, detections: Detections, least: float = NEARBY_IOU, oriented_measure: Measure = oriented.iou
    ) -> Pairs:
        """Return the pairs, of any classes, whose IoU is at least `least`. An image of -1 has no box.

        Args:
            oriented_measure: what stands for the IoU where both sides are oriented.
        """
        detected, labelled = compared_boxes(self.dataset, detections)
        parts = []
        with np.errstate(all="ignore"):  # A model may give boxes that are not finite. They overlap nothing.
            # A box that starts further to the left than `reach` is too wide to overlap that much.
            measure: Measure = upright_iou
            reach = (detections.boxes[:, 2] - detections.boxes[:, 0]) / least
            if self.dataset.oriented_boxes is not None:
                reach = 4 * np.hypot(*(detections.boxes[:, 2:] - detections.boxes[:, :2]).T) / least
            if are_oriented(self.dataset, detections):
                measure = oriented_measure
            for rows, boxes in self._touching(detections, reach):
                ious = measure(detected.take(rows, axis=0), labelled.take(boxes, axis=0))
                parts.append(Pairs(rows, boxes, ious).select(np.flatnonzero(ious >= least)))
        return Pairs.concatenate(parts)

    def _touching(self, detections: Detections, reach: Floats) -> Iterator[tuple[Indices, Indices]]:
        """Yield rows of the detections, and rows of the boxes that may touch their enclosing boxes."""
        if not len(self._rows):
            return
        images = detections.images
        left, top, right, bottom = detections.boxes.T
        starts = np.maximum(
            np.searchsorted(self._farthest_rights, _positions(images, left)),
            np.searchsorted(self._lefts, _positions(images, left - reach)),
        )
        counts = (np.searchsorted(self._lefts, _positions(images, right), "right") - starts).clip(0)
        ends = np.cumsum(counts)
        shifts = starts - (ends - counts)
        cuts = np.searchsorted(ends, np.arange(0, counts.sum(), _CANDIDATES_AT_ONCE), "right")
        for first, stop in pairwise([*dict.fromkeys(cuts.tolist()), len(images)]):
            rows = np.repeat(np.arange(first, stop), counts[first:stop])
            places = np.arange(ends[first] - counts[first], ends[stop - 1]) + shifts[rows]
            level = np.flatnonzero((self._tops[places] < bottom[rows]) & (self._bottoms[places] > top[rows]))
            yield rows[level], self._rows[places[level]]


def strongest(groups: Indices, values: Floats, partners: Indices, count: int) -> tuple[Floats, Indices]:
    """Return each of `count` groups' highest positive value and its first partner, or else 0 and -1."""
    highest = np.zeros(count)
    np.maximum.at(highest, groups, values)
    best = np.flatnonzero((values == highest[groups]) & (values > 0))
    first = np.full(count, np.iinfo(np.int64).max)
    np.minimum.at(first, groups[best], partners[best])
    return highest, np.where(highest > 0, first, -1)


def upright_iou(first: Floats, second: Floats) -> Floats:
    """Return the (n,) IoU of (n, 4) xyxy boxes, pair by pair. The second ones must have an area."""
    shared = upright_intersection(first, second)
    return shared / (areas(first) + areas(second) - shared)


def upright_intersection(first: Floats, second: Floats) -> Floats:
    """Return the (n,) area that (n, 4) xyxy boxes share, pair by pair."""
    widths = np.minimum(first[:, 2], second[:, 2]) - np.maximum(first[:, 0], second[:, 0])
    heights = np.minimum(first[:, 3], second[:, 3]) - np.maximum(first[:, 1], second[:, 1])
    return np.asarray(np.maximum(widths, 0) * np.maximum(heights, 0))


def areas(boxes: NDArray[Any]) -> NDArray[Any]:
    """Return the (n,) areas of (n, 4) xyxy boxes or (n, 5) oriented ones."""
    if boxes.shape[1] == 5:
        return boxes[:, 2] * boxes[:, 3]
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def region_shares(dataset: Dataset, detections: Detections) -> Floats:
    """Return (D,) the largest share of each detection that lies in an ignore region for its class."""
    shares = np.zeros(len(detections))
    starts = dataset.crowd_offsets[detections.images]
    counts = dataset.crowd_offsets[detections.images + 1] - starts
    is_oriented = are_oriented(dataset, detections)
    detected, _ = compared_boxes(dataset, detections)
    rows = np.flatnonzero(counts)
    for number in range(counts.max(initial=0)):  # each image's first region, then its second, and so on
        rows = rows[counts[rows] > number]
        labels = dataset.crowd_labels[starts[rows] + number]
        applies = rows[(labels == ANY_CLASS) | (labels == detections.labels[rows])]
        boxes = detected[applies]
        regions = dataset.crowd_boxes[starts[applies] + number].astype(np.float64)
        with np.errstate(all="ignore"):
            if is_oriented:
                shared = oriented.intersection(boxes, oriented.from_upright(regions))
            else:
                shared = upright_intersection(boxes, regions)
            shares[applies] = np.fmax(shares[applies], shared / areas(boxes))
    return shares


def _positions(images: Indices, x: NDArray[np.floating[Any]]) -> Indices:
    """Return (n,) keys that sort by image, and then by the whole pixel of x."""
    pixels = np.floor(np.fmin(np.fmax(x, -_FARTHEST), _FARTHEST)).astype(np.int64)
    return images * (4 * _FARTHEST) + pixels
