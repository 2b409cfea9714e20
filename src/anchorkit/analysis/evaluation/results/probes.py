"""A few confident detections, which show by the boxes beneath them how a results file is to be read."""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.pairs import MATCHING_IOU, NEARBY_IOU, BoxIndex, Indices, strongest
from anchorkit.data import Dataset
from anchorkit.data.results import Results
from anchorkit.detections import Detections, most_confident

Boxes = NDArray[np.float64]

ENOUGH_EVIDENCE = 5  # detections
_PROBES_PER_IMAGE, _MOST_PROBES = 3, 2000
_PROBES_PER_CATEGORY = 20


class Probes:
    """The most confident detections, as evidence: under the right reading they lie on labelled boxes."""

    def __init__(self, results: Results, dataset: Dataset) -> None:
        leading = most_confident(results.scores, results.images, _PROBES_PER_IMAGE)
        self.rows = leading[np.argsort(-results.scores[leading], kind="stable")[:_MOST_PROBES]]
        self.images = results.images[self.rows]
        self._results = results
        self._dataset = dataset
        self._truth = BoxIndex(dataset)

    def of_each_category(self) -> "Probes":
        """Return other probes: each category's most confident detections, so that rare ones have some."""
        results = self._results
        probes = copy(self)
        probes.rows = most_confident(results.scores, results.categories, _PROBES_PER_CATEGORY)
        probes.images = results.images[probes.rows]
        return probes

    def against(self, images: Indices, xywh: Boxes, least: float) -> tuple[Indices, NDArray[np.float64]]:
        """Return the row and the IoU of each probe's best box, if the probes are these (n, 4) boxes."""
        own = images[self.images]
        corners = pixel_corners(xywh, self._dataset.image_sizes[own], self._results.normalised)
        pairs = self._truth.overlapping(Detections(own, corners, self._results.scores[self.rows], own), least)
        ious, rows = strongest(pairs.detections, pairs.ious, pairs.boxes, len(own))
        return rows, ious

    def best_layout(self, images: Indices) -> tuple[Boxes, NDArray[np.float64]]:
        """Return the reading of the results' boxes that fits the labels best, and the probes' IoUs."""
        layouts = [self._results.boxes, *self._results.alternative_boxes]
        scored = [(boxes, self.against(images, boxes[self.rows], NEARBY_IOU)[1]) for boxes in layouts]
        return max(scored, key=lambda pair: pair[1].sum())

    def hits(self, images: Indices, xywh: Boxes) -> int:
        """Count the probes that lie on a labelled box."""
        return int((self.against(images, xywh, MATCHING_IOU)[0] >= 0).sum())


def pixel_corners(xywh: Boxes, image_sizes: NDArray[np.int64], normalised: bool) -> Boxes:
    """Return (n, 4) xyxy pixels, given each box's image's (n, 2) height and width."""
    corners = xywh.copy()
    corners[:, 2] += xywh[:, 0]
    corners[:, 3] += xywh[:, 1]
    return corners * np.tile(image_sizes[:, ::-1], 2) if normalised else corners
