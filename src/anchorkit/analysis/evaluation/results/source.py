"""A results file as a source of detections. `EvaluatedModel` offers the same members for a model."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import detection_cap
from anchorkit.analysis.evaluation.results.classes import result_labels
from anchorkit.analysis.evaluation.results.images import place_results
from anchorkit.analysis.evaluation.split_detections import SplitDetections, indices_within
from anchorkit.data import Dataset
from anchorkit.data.results import Results
from anchorkit.data.splits import split_mask
from anchorkit.detections import Detections, stable_order
from anchorkit.tiling.plan import TileSize

if TYPE_CHECKING:
    from anchorkit.analysis.evaluation.tile_chooser import TileChooser

# Results that go below this were saved by a validator, in which a YOLO anchor offers every class above 0.001.
_VALIDATION_CONFIDENCE = 0.002


class ResultsSource:
    """Detections that were made elsewhere. Nothing is known of the model that made them."""

    recipe = None
    trainer = None
    merged_class = None
    tiling = None

    def __init__(self, results: Results, path: str | None) -> None:
        self.path = path
        self._results = results

    def prepared(
        self, chooser: "TileChooser | None", tile: TileSize | None, overlap: float | None
    ) -> "ResultsSource":
        """Return the source as it is, since its detections cannot be made again on tiles."""
        return self

    def default_cap(self, part: Dataset) -> int:
        """Return a limit on detections that holds the most crowded image."""
        return detection_cap(part)

    def find_split(self, dataset: Dataset, split: str | None) -> str:
        """Match the results' images and classes with the dataset's, and return the split that they are of."""
        self._placed = place_results(self._results, dataset, split)
        self._labels = result_labels(self._results, self._placed, dataset)
        return self._placed.split

    def trained_on(self, dataset: Dataset, split: str) -> NDArray[np.bool_]:
        """Return the (N,) images of a split that are known to have been trained on, which are none."""
        return np.zeros(split_mask(dataset, split).sum(), bool)

    def detect(self, part: Dataset, images: NDArray[np.bool_], cap: int) -> SplitDetections:
        """Return the detections in the (N,) `images` of the split that `find_split` found."""
        detections = self._placed.detections.renumbered(images=indices_within(images))
        classes = np.arange(len(part.class_names))
        fixed = SplitDetections.of_fixed(
            part if images.all() else part.subset(images), detections, self._labels, classes, cap
        )
        if detections.scores.min(initial=1) < _VALIDATION_CONFIDENCE:
            best = _without_runner_ups(detections)
            if len(best) < len(detections):
                return replace(fixed, deployed=best.renumbered(labels=self._labels))
        return fixed


def _without_runner_ups(detections: Detections) -> Detections:
    """Drop each detection that has exactly the box of a more confident one, and another class."""
    # Sorting by six keys is slow, so the image and the box are first reduced to one number.
    sums = sum(
        weight * column for weight, column in zip(np.sqrt([2, 3, 5, 7]), detections.boxes.T, strict=True)
    )
    sums = np.asarray(sums + detections.images)
    ordered = np.sort(sums)
    if (ordered[1:] != ordered[:-1]).all():
        return detections
    order = stable_order(-detections.scores)
    order = order[stable_order(sums[order])]
    ranked = detections[order]
    starts_a_box = np.ones(len(ranked), bool)
    starts_a_box[1:] = (ranked.own_boxes[1:] != ranked.own_boxes[:-1]).any(axis=1) | (
        np.diff(ranked.images) != 0
    )
    best_labels = ranked.labels[starts_a_box][np.cumsum(starts_a_box) - 1]
    return detections[np.delete(np.arange(len(detections)), order[ranked.labels != best_labels])]
