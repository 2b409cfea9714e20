"""The boxes that detections are matched with."""

from dataclasses import dataclass

from anchorkit.analysis.evaluation.pairs import BoxIndex
from anchorkit.data import Dataset


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """A dataset's boxes, with the difficult ones set apart.

    Attributes:
        boxes: the boxes that a model is asked to detect.
        difficult: the boxes that VOC or DOTA marks as difficult. They count neither for nor against a model.
        labelled: the dataset with both kinds.
    """

    boxes: BoxIndex
    difficult: BoxIndex
    labelled: Dataset

    @staticmethod
    def of(dataset: Dataset) -> "GroundTruth":
        """Set a dataset's difficult boxes apart, and index both kinds."""
        scored = dataset.with_boxes(~dataset.difficult)
        difficult = dataset.with_boxes(dataset.difficult)
        return GroundTruth(BoxIndex(scored), BoxIndex(difficult), dataset)

    @property
    def dataset(self) -> Dataset:
        """The images, with the boxes that a model is asked to detect."""
        return self.boxes.dataset
