"""What a model or a results file has to say of a dataset, before it is judged."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import Detections
from anchorkit.data import Dataset
from anchorkit.recipes.recipe import Recipe


class Limits(NamedTuple):
    """An NMS threshold, or None without NMS, and a cap; and the AP that they give."""

    nms_threshold: float | None
    max_detections: int
    AP: float


class BestLimits(NamedTuple):
    """The limits in use and the best of those tried, on the same `images` images."""

    images: int
    current: Limits
    best: Limits


@dataclass(frozen=True, eq=False)
class Detected:
    """Detections in the images of one split.

    Attributes:
        classes: the labels that the source knows.
        cap: the most detections of an image and class that count.
        full: (N,) whether each image has as many detections as it may.
        recipe, limits: a model's own.
    """

    dataset: Dataset
    split: str
    detections: Detections
    classes: NDArray[np.int64]
    cap: int
    full: NDArray[np.bool_]
    recipe: Recipe | None = None
    limits: BestLimits | None = None

    def within(self, images: NDArray[np.bool_]) -> "Detected":
        """Return it for the images of an (N,) mask, and with only the boxes and detections of `classes`."""
        classes = self.classes
        dataset, found = self.dataset if images.all() else self.dataset.subset(images), self.detections
        kept = np.isin(dataset.labels, classes)
        dataset = replace(
            dataset,
            boxes=dataset.boxes[kept],
            labels=dataset.labels[kept],
            box_origins=dataset.box_origins[kept],
            offsets=np.append(0, np.cumsum(kept))[dataset.offsets],
        )
        found = found.take(images[found.images] & np.isin(found.labels, classes))
        found = found._replace(images=(np.cumsum(images) - 1)[found.images])
        return replace(self, dataset=dataset, detections=found, full=self.full[images])


def evaluation_splits(dataset: Dataset) -> list[str]:
    """Return the splits that have boxes: test, then val, and then "all" before any others."""
    listings = {dataset.image_listings[image] for image in np.unique(dataset.box_images).tolist()}
    labelled = [name for name in dataset.splits if any(name in listing for listing in listings)]
    usual = [name for name in ("test", "val") if name in labelled]
    whole = dataset.splits[0] if len(set(dataset.image_splits)) == 1 and dataset.splits else "all"
    return list(dict.fromkeys([*usual, whole, *labelled]))


def part_of(dataset: Dataset, split: str) -> Dataset:
    return dataset if split == "all" and split not in dataset.splits else dataset.split(split)
