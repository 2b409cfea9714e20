"""One source's detections in one split, before matching."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.matching import COCO_CAP, roomy_cap
from anchorkit.analysis.evaluation.precision import MeanAP
from anchorkit.data import Dataset
from anchorkit.detections import Detections
from anchorkit.tiling.plan import Tiling

if TYPE_CHECKING:
    from anchorkit.geometry.grid import Size
    from anchorkit.recipes.recipe import Recipe


class Setting(NamedTuple):
    """A keyword of `evaluate`, and a value for it."""

    name: Literal["max_detections", "nms_threshold", "image_size", "score_threshold", "tile"]
    value: "float | Size | str"


class Variant(NamedTuple):
    """What the source gives in the whole split when one setting is changed, and the cap that then applies."""

    setting: Setting
    detections: Detections
    cap: int


class SettingsSweep(NamedTuple):
    """The AP of a model on a sample of images, as it is and with one setting changed at a time.

    Attributes:
        images: the size of the sample.
        nms_threshold: the threshold in use, or None for a model that needs no NMS.
    """

    images: int
    nms_threshold: float | None
    current: MeanAP
    tried: dict[Setting, MeanAP]


@dataclass(frozen=True, eq=False)
class SplitDetections:
    """The detections of a model or a results file, with the dataset's image indices and labels.

    Attributes:
        dataset: the N images that are scored.
        detections: those that AP is measured on.
        deployed: those that errors are diagnosed on, if the model gives others in use. A YOLO anchor offers
            every class in validation, but only its best one in use.
        classes: the labels that the source knows.
        cap: the most detections of one image and class that count.
        cutoffs: (N,) the lowest confidence in each image where the source stopped at its own limit on
            detections, and -inf in the others.
        readable: (N,) whether the source could be run on each image.
        recipe: a model's own.
        variants: the changes of settings that are worth scoring.
        sweep: the settings that were tried, if the source is a model with a recipe.
        tiling: the tiles in which the detections were made.
    """

    dataset: Dataset
    detections: Detections
    deployed: Detections | None
    classes: NDArray[np.int64]
    cap: int
    cutoffs: NDArray[np.float64]
    readable: NDArray[np.bool_]
    recipe: "Recipe | None" = None
    variants: tuple[Variant, ...] = ()
    sweep: SettingsSweep | None = None
    tiling: Tiling | None = None

    @staticmethod
    def of_fixed(
        dataset: Dataset,
        detections: Detections,
        labels: NDArray[np.int64],
        classes: NDArray[np.int64],
        cap: int,
    ) -> "SplitDetections":
        """Wrap detections that cannot be made again under other settings, such as those of a results file.

        Args:
            detections: these still have the source's own labels.
            labels: the dataset's label for each of those, or -1.
        """
        # A round count that no image exceeds is probably the source's own limit, such as Ultralytics' 300.
        most = int(np.bincount(detections.images).max(initial=0))
        own_limit = most if most and (most % COCO_CAP == 0 or most == cap) else most + 1
        cutoffs = cutoffs_at(own_limit, detections, len(dataset))

        known = detections.renumbered(labels=labels)
        crowded = known[(np.bincount(known.images) > cap)[known.images]]
        _, counts = np.unique(crowded.images * len(dataset.class_names) + crowded.labels, return_counts=True)
        variants = []
        if counts.max(initial=0) > cap:
            enough = roomy_cap(int(counts.max()))
            variants.append(Variant(Setting("max_detections", enough), known, enough))
        readable = np.ones(len(dataset), bool)
        return SplitDetections(dataset, known, None, classes, cap, cutoffs, readable, None, tuple(variants))

    def restricted(self, images: NDArray[np.bool_], classes: NDArray[np.int64]) -> "SplitDetections":
        """Return the same for the images of an (N,) mask, with only the boxes and detections of `classes`."""
        new_indices = indices_within(images)
        labels = np.arange(len(self.dataset.class_names))
        same_labels = np.where(np.isin(labels, classes), labels, -1)

        def kept(detections: Detections) -> Detections:
            return detections.renumbered(images=new_indices, labels=same_labels)

        return replace(
            self,
            dataset=restricted_dataset(self.dataset, images, classes),
            detections=kept(self.detections),
            deployed=None if self.deployed is None else kept(self.deployed),
            classes=classes,
            cutoffs=self.cutoffs[images],
            readable=self.readable[images],
            variants=tuple(each._replace(detections=kept(each.detections)) for each in self.variants),
        )

    def upright(self) -> "SplitDetections":
        """Return the same with only the enclosing box of each detection."""
        return replace(
            self,
            detections=self.detections.upright(),
            deployed=None if self.deployed is None else self.deployed.upright(),
            variants=tuple(each._replace(detections=each.detections.upright()) for each in self.variants),
        )

    def as_one_class(self, name: str) -> "SplitDetections":
        """Return the same with every box and every detection in one class."""

        def merged(detections: Detections) -> Detections:
            return replace(detections, labels=np.zeros_like(detections.labels))

        if len(self.dataset.class_names) == 1:
            return replace(self, dataset=with_one_class(self.dataset, name))
        # Several classes on one anchor would become duplicates, so the output in use is what is scored.
        in_use = self.detections if self.deployed is None else self.deployed
        return replace(
            self,
            dataset=with_one_class(self.dataset, name),
            detections=merged(in_use),
            deployed=None,
            classes=np.zeros(1, np.int64),
            variants=(),
            sweep=None,
        )


def with_one_class(dataset: Dataset, name: str) -> Dataset:
    """Return the dataset with all its classes merged, as Ultralytics' `single_cls` trains on it."""
    return replace(
        dataset,
        labels=np.zeros_like(dataset.labels),
        crowd_labels=np.zeros_like(dataset.crowd_labels),
        class_names=(name,),
        category_ids=(0,),
    )


def restricted_dataset(dataset: Dataset, images: NDArray[np.bool_], classes: NDArray[np.int64]) -> Dataset:
    """Return the images of an (N,) mask, with only the boxes of `classes`."""
    subset = dataset if images.all() else dataset.subset(images)
    return subset.with_boxes(np.isin(subset.labels, classes))


def indices_within(images: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return each image's (N,) index among those of the mask, or -1."""
    return np.where(images, np.cumsum(images) - 1, -1)


def cutoffs_at(limit: int, detections: Detections, image_count: int) -> NDArray[np.float64]:
    """Return the (N,) lowest confidence of each image that has `limit` detections, and otherwise -inf."""
    lowest = np.full(image_count, np.inf)
    np.minimum.at(lowest, detections.images, detections.scores)
    return np.where(np.bincount(detections.images, minlength=image_count) >= limit, lowest, -np.inf)
